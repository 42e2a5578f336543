// Generates greedily with transformers.js from a local folder, and prints the text. `transformers_js.py` runs this.
//
//     node transformers_js.mjs FOLDER PROMPT NEW_TOKENS

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";

// Unlike `import`, `require` looks in NODE_PATH.
const transformers = createRequire(import.meta.url)("@huggingface/transformers");
const [folder, prompt, newTokens] = process.argv.slice(2);
transformers.env.allowRemoteModels = false;
transformers.env.useFSCache = false;
transformers.env.localModelPath = path.dirname(folder);

const name = path.basename(folder);
const isEncoderDecoder = JSON.parse(readFileSync(path.join(folder, "config.json"))).is_encoder_decoder;
const modelClass = isEncoderDecoder ? transformers.AutoModelForSeq2SeqLM : transformers.AutoModelForCausalLM;
const tokenizer = await transformers.AutoTokenizer.from_pretrained(name, { local_files_only: true });
const model = await modelClass.from_pretrained(name, { local_files_only: true, dtype: "fp32" });

const inputs = tokenizer(prompt);
const output = await model.generate({ ...inputs, do_sample: false, max_new_tokens: Number(newTokens) });
const [tokens] = output.tolist();
const promptLength = isEncoderDecoder ? 0 : inputs.input_ids.dims[1];
console.log(JSON.stringify(tokenizer.decode(tokens.slice(promptLength), { skip_special_tokens: true })));
await model.dispose();
