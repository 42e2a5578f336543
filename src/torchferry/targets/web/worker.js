// The child process that runs ONNX files in onnxruntime-web, on its WebAssembly provider.
//
// It answers the requests that runtimes/serving.py lists, in the format of runtimes/protocol.py: a line of JSON, and
// the arrays' elements. Its argument is the folder of the package onnxruntime-web.
"use strict";

const fs = require("fs");
const path = require("path");

// Whatever the runtime prints must stay out of the replies.
console.log = console.info = console.debug = console.error;

const packageFolder = process.argv[2];
const ort = require(require.resolve("onnxruntime-web", { paths: [packageFolder] }));
// A page gets more than one thread only if it is cross-origin isolated.
ort.env.wasm.numThreads = Number(process.env.TORCHFERRY_THREADS) || 1;

// For each of the runtime's types: NumPy's code, and the array that holds its elements.
const TYPES = {
  bool: ["|b1", Uint8Array],
  float16: ["<f2", Uint16Array],
  float32: ["<f4", Float32Array],
  float64: ["<f8", Float64Array],
  int8: ["|i1", Int8Array],
  int16: ["<i2", Int16Array],
  int32: ["<i4", Int32Array],
  int64: ["<i8", BigInt64Array],
  uint8: ["|u1", Uint8Array],
  uint16: ["<u2", Uint16Array],
  uint32: ["<u4", Uint32Array],
  uint64: ["<u8", BigUint64Array],
};

function tensorFromBytes(code, dims, bytes) {
  const type = Object.keys(TYPES).find((name) => TYPES[name][0] === code);
  if (type === undefined) {
    throw new Error(`It takes no array of the type ${code}.`);
  }
  const aligned = new Uint8Array(bytes);
  return new ort.Tensor(type, new TYPES[type][1](aligned.buffer), dims);
}

// A code ends with the bytes of one element. For text, as in "<U3", it counts characters of four bytes.
function byteLength(code, dims) {
  const width = Number(code.match(/\d+/)[0]);
  const elementBytes = code[1] === "U" ? 4 * width : width;
  return dims.reduce((product, size) => product * size, elementBytes);
}

// Messages

// Reads lines and counted bytes from the requests. Once the runner has gone, it ends the process.
class RequestReader {
  chunks = process.stdin[Symbol.asyncIterator]();
  pending = Buffer.alloc(0);

  async nextChunk() {
    const { value, done } = await this.chunks.next();
    if (done) {
      process.exit(0);
    }
    return value;
  }

  async bytes(count) {
    const parts = [this.pending];
    for (let length = this.pending.length; length < count; length += parts.at(-1).length) {
      parts.push(await this.nextChunk());
    }
    const joined = Buffer.concat(parts);
    this.pending = joined.subarray(count);
    return joined.subarray(0, count);
  }

  async line() {
    while (!this.pending.includes("\n")) {
      this.pending = Buffer.concat([this.pending, await this.nextChunk()]);
    }
    return (await this.bytes(this.pending.indexOf("\n") + 1)).toString();
  }
}

// `tensors` is a list of names and tensors. Sequences and strings are left out.
function send(header, tensors = []) {
  const numeric = tensors.filter(([, tensor]) => tensor.type in TYPES);
  const descriptions = numeric.map(([name, { type, dims }]) => [name, TYPES[type][0], dims]);
  process.stdout.write(`${JSON.stringify([header, descriptions])}\n`);
  for (const [, { data }] of numeric) {
    process.stdout.write(new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice());
  }
}

async function receive(reader) {
  const [header, descriptions] = JSON.parse(await reader.line());
  const arrays = [];
  for (const [name, code, dims] of descriptions) {
    arrays.push([name, code, dims, await reader.bytes(byteLength(code, dims))]);
  }
  return [header, arrays];
}

// Running files

// In protobuf: the key "location" of a tensor's external data, and the tag of its value.
const LOCATION_KEY = Buffer.from("\x0a\x08location\x12", "latin1");

// The runtime sees no file system, so the files that hold a model's weights must be handed to it.
function externalData(model, folder) {
  const names = new Set();
  for (let at = model.indexOf(LOCATION_KEY); at >= 0; at = model.indexOf(LOCATION_KEY, at + 1)) {
    const lengthAt = at + LOCATION_KEY.length;
    const isLong = model[lengthAt] >= 128; // The length is a varint, with seven bits in each byte.
    const length = isLong ? model[lengthAt] - 128 + model[lengthAt + 1] * 128 : model[lengthAt];
    const start = lengthAt + (isLong ? 2 : 1);
    names.add(model.toString("utf8", start, start + length));
  }
  const files = [];
  for (const name of names) {
    const file = path.resolve(folder, name);
    if (file.startsWith(path.join(folder, path.sep)) && fs.existsSync(file)) {
      files.push({ path: name, data: fs.readFileSync(file) });
    }
  }
  return files;
}

function createSession(file) {
  const model = fs.readFileSync(file);
  const options = { executionProviders: ["wasm"], externalData: externalData(model, path.dirname(path.resolve(file))) };
  return ort.InferenceSession.create(model, options);
}

async function outputsOf(session, feed) {
  const results = await session.run(feed);
  return session.outputNames.map((name) => [name, results[name]]);
}

async function medianTime(session, feed, seconds) {
  const times = [];
  for (let total = 0; total < seconds; total += times.at(-1)) {
    const start = performance.now();
    await session.run(feed);
    times.push((performance.now() - start) / 1000);
  }
  return times.sort((a, b) => a - b)[times.length >> 1];
}

let openSession = null;

async function answer(header, arrays) {
  const feed = Object.fromEntries(arrays.map(([name, ...array]) => [name, tensorFromBytes(...array)]));
  if ("open" in header) {
    await openSession?.release();
    openSession = null;
    openSession = await createSession(header.open);
    send({ note: `It ran in onnxruntime-web ${ort.env.versions.web}, on the provider "wasm".` });
  } else if ("trace" in header) {
    const session = await createSession(header.trace);
    send({}, await outputsOf(session, feed).finally(() => session.release()));
  } else if ("time" in header) {
    send({ median: await medianTime(openSession, feed, header.time) });
  } else if ("costs" in header) {
    send({});
  } else {
    send({}, await outputsOf(openSession, feed));
  }
}

async function serve() {
  const reader = new RequestReader();
  for (;;) {
    const request = await receive(reader);
    // An exception from C++ arrives as a number.
    await answer(...request).catch((error) => send({ error: error.message ?? `exception ${error}` }));
  }
}

serve();
