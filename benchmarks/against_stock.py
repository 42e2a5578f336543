"""Our time to convert, and our files' latency and size, against the stock exporters'. Every figure is a ratio.

Both converters are timed in one process, after each has converted a small model, so imports count for neither.
Latency is the median CPU time of alternating rounds on one thread. Ours is timed twice, which shows the noise.
"""

import argparse
import contextlib
import copy
import gc
import io
import logging
import signal
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import cases
import numpy as np
import onnx
import onnxruntime
import onnxslim
import torch

import torchferry
from torchferry.pipeline import stages

PATIENCE = 120  # seconds for one stock export


def timed(function):
    gc.collect()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def ours(case, path, **options):
    """The seconds in all, and those until the graph is ready to be written."""
    plain, ready = stages.write_and_verify, []
    stages.write_and_verify = lambda *args: (ready.append(time.perf_counter()), plain(*args))[1]
    try:
        total = timed(lambda: torchferry.convert(case.model, case.samples[0], path, dynamic=case.dynamic, **options))
    finally:
        stages.write_and_verify = plain
    return total, total - (time.perf_counter() - ready[0])


def stock(case, path, dynamo):
    """The seconds, or None if it fails. One that is stopped counts with the time that it had."""
    model, example = copy.deepcopy(case.model), case.samples[0]
    axes = {"dynamic_shapes" if dynamo else "dynamic_axes": case.dynamic}
    options = {"kwargs": example, "input_names": list(example), "opset_version": 18, "dynamo": dynamo, **axes}
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.alarm(PATIENCE)
    try:
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            return timed(lambda: torch.onnx.export(model, (), path, verbose=False, external_data=False, **options))
    except SystemExit:
        return PATIENCE
    finally:
        signal.alarm(0)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def rivals(paths, feed, expected):
    """Each stock file with and without onnxslim, where it loads and gives our values."""
    for path in paths:
        with contextlib.suppress(Exception):
            onnx.save(onnxslim.slim(str(path)), path.with_suffix(".slim"), format="protobuf")
        for each in path, path.with_suffix(".slim"):
            with contextlib.suppress(Exception):
                if np.allclose(session(each).run(None, feed)[0], expected, atol=1e-3 * np.abs(expected).max()):
                    yield each


def latencies(paths, feed, seconds):
    sessions = [session(path) for path in paths]
    times, end = [[] for _ in paths], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 9:
        for index in np.random.default_rng(len(times[0])).permutation(len(paths)):
            sessions[index].run(None, feed) if times[index] and times[index][-1] < 0.005 else None  # warms the caches
            start = time.thread_time()
            sessions[index].run(None, feed)
            times[index].append(time.thread_time() - start)
    return [statistics.median(each[1:]) for each in times]


def nodes(path):
    def count(graph):
        return sum(1 + sum(count(each.g) for each in node.attribute) for node in graph.node)

    return count(onnx.load(path, format="protobuf").graph)


def measure(name, folder, seconds):
    case, own, fused = cases.load(name), folder / "ours.onnx", folder / "fused.onnx"
    total, recording = ours(case, own)
    theirs = {path: stock(case, path, path.stem == "new") for path in (folder / "new.onnx", folder / "old.onnx")}
    feed = {key: tensor.numpy() for key, tensor in case.samples[0].items()}
    others = list(rivals([path for path in theirs if theirs[path]], feed, session(own).run(None, feed)[0]))
    row, is_text = {}, name.startswith("text:")
    if base := theirs[folder / "new.onnx"]:
        row |= {"converting": total / base, "recording": recording / base}
    if others:
        ours(case, fused, for_="onnxruntime") if is_text else None
        first, again, *rest = latencies([own, own, *others, *[fused] * is_text], feed, seconds)
        best = min(rest[: len(others)])
        row |= {"latency": first / best, "twice": again / first} | ({"fused": rest[-1] / best} if is_text else {})
    if slimmed := [path for path in others if path.suffix == ".slim"]:
        row |= {"nodes": nodes(own), "stock nodes": nodes(slimmed[0])}
    print(f"{name:42}", *(f"{key} {value:.4g}" for key, value in row.items()), sep="  ", flush=True)
    return row


def zoo(names, seconds):
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, Path(folder), seconds))
    for key in ("converting", "recording", "latency", "twice", "fused"):
        if column := [row[key] for row in rows if key in row]:
            mean = statistics.geometric_mean(column)
            print(f"{key}: {mean:.3f} over {len(column)} models, from {min(column):.2f} to {max(column):.2f}")
    print("nodes:", *(sum(row.get(key, 0) for row in rows) for key in ("nodes", "stock nodes")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=cases.ZOO)
    parser.add_argument("--seconds", type=float, default=4, help="of timing for each model")
    parser.add_argument("--only", choices=["zoo", "depth", "memory", "int8"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        path, small = Path(name, "model.onnx"), cases.text("bert", 1)
        ours(small, path), stock(small, path, True)
        if options.only in (None, "zoo"):
            zoo(options.names, options.seconds)
        if options.only in (None, "depth"):
            few, many = (ours(cases.text("llama", layers), path)[0] for layers in (20, 200))
            print(f"200 layers against 20: {many / few:.1f}")
        if options.only in (None, "memory"):
            import peak_memory

            peak_memory.main()
        if options.only in (None, "int8"):
            import int8_resnet

            int8_resnet.main()


if __name__ == "__main__":
    main()
