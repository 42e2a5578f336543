"""Measures our time to convert, and our files' latency and size, as ratios to those of `torch.onnx.export`.

    python benchmarks/against_stock.py
    python benchmarks/against_stock.py torchvision:resnet18 text:bert
    python benchmarks/against_stock.py --stock-files FOLDER

Both converters are timed in one process, after each has converted a small model, so imports count for neither.
Latency is the median CPU time of shuffled rounds on one thread. The columns for each model are:

    converting   our whole conversion, with verification, against the stock export (dynamo)
    capturing    the same, up to where our graph is ready to be written
    latency      our file against the fastest stock file: of either exporter, with or without onnxslim
    twice        our file against itself, which shows the noise
    fused        as latency, for a text model or a vision transformer that is converted with `--for onnxruntime`

torch's exporters take most of the time. `--stock-files` keeps their files in a folder, and a later run uses those that
it finds there. It still times the stock export again, unless `--latency-only` is given. `against_onnxslim.py` reads
that folder too.
"""

import argparse
import contextlib
import copy
import gc
import io
import logging
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import cases
import numpy as np
import onnx
import onnxslim
import torch
from judging import Feed, open_session

import torchferry
from torchferry.pipeline import stages

STOCK_TIMEOUT_SECONDS = 120
FEWEST_ROUNDS = 9
#: A run that is shorter than this is timed after another run has warmed the caches.
SHORT_RUN_SECONDS = 0.005
RATIOS = ("converting", "capturing", "latency", "twice", "fused")
#: The architectures that `fused` is measured on beside the text models. The zoo's hybrids are mostly convolutions.
VISION_TRANSFORMERS = ("vit_b", "swin", "levit", "pvt", "coat", "xcit", "eva02", "davit", "crossvit")


@dataclass
class ConversionTime:
    total: float
    #: The seconds until the graph is ready to be written.
    capturing: float


class StockTimeout(BaseException):
    """Stops a stock export. It is no `Exception`, because the exporter catches those and tries another way."""


def convert_with_torchferry(case: cases.Case, path: Path, **options: Any) -> ConversionTime:
    write_and_verify = stages.write_and_verify
    ready_times = []

    def note_time_and_write(*args: Any) -> Any:
        ready_times.append(time.perf_counter())
        return write_and_verify(*args)

    with mock.patch.object(stages, "write_and_verify", note_time_and_write):
        gc.collect()
        start = time.perf_counter()
        torchferry.convert(case.model, case.example, path, dynamic=case.dynamic, **options)
        return ConversionTime(time.perf_counter() - start, ready_times[0] - start)


def export_with_torch(case: cases.Case, path: Path, dynamo: bool) -> float | None:
    """Returns the seconds, or None if the export fails. One that is stopped counts with the time that it had."""
    model = copy.deepcopy(case.model)
    options = {"kwargs": case.example, "input_names": list(case.example), "opset_version": 18, "dynamo": dynamo}
    options["dynamic_shapes" if dynamo else "dynamic_axes"] = case.dynamic
    try:
        with time_limit(STOCK_TIMEOUT_SECONDS), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            gc.collect()
            start = time.perf_counter()
            torch.onnx.export(model, (), path, verbose=False, external_data=False, **options)
            return time.perf_counter() - start
    except StockTimeout:
        return STOCK_TIMEOUT_SECONDS
    except Exception:
        return None


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise StockTimeout

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def write_stock_files(case: cases.Case, folder: Path) -> float | None:
    """Fills a new folder with the example, and the stock files before and after onnxslim. Returns dynamo's time."""
    folder.mkdir(parents=True)
    np.savez(folder / "feed.npz", **{key: tensor.numpy() for key, tensor in case.example.items()})
    seconds = export_with_torch(case, folder / "dynamo.onnx", dynamo=True)
    export_with_torch(case, folder / "torchscript.onnx", dynamo=False)
    for path in list(folder.glob("*.onnx")):
        with contextlib.suppress(Exception):
            onnx.save(onnxslim.slim(str(path)), path.with_suffix(".slim"), format="protobuf")
    return seconds


def usable_stock_files(folder: Path, feed: Feed, expected: np.ndarray) -> list[Path]:
    """Returns those that load, and give our first output."""
    usable = []
    for name in ("dynamo.onnx", "dynamo.slim", "torchscript.onnx", "torchscript.slim"):
        with contextlib.suppress(Exception):
            output = open_session(folder / name).run(None, feed)[0]
            if np.allclose(output, expected, atol=1e-3 * np.abs(expected).max()):
                usable.append(folder / name)
    return usable


def median_latencies(paths: dict[str, Path], feed: Feed, seconds: float) -> dict[str, float]:
    sessions = {label: open_session(path) for label, path in paths.items()}
    timings: dict[str, list[float]] = {label: [] for label in paths}
    end = time.perf_counter() + seconds
    rounds = 0
    while rounds < FEWEST_ROUNDS or time.perf_counter() < end:
        for label in np.random.default_rng(rounds).permutation(list(paths)):
            if rounds and timings[label][-1] < SHORT_RUN_SECONDS:
                sessions[label].run(None, feed)
            start = time.thread_time()
            sessions[label].run(None, feed)
            timings[label].append(time.thread_time() - start)
        rounds += 1
    # A session's first run also allocates its memory.
    return {label: statistics.median(times[1:]) for label, times in timings.items()}


def latency_ratios(
    ours: Path, fused: Path | None, stock_files: Sequence[Path], feed: Feed, seconds: float
) -> dict[str, float]:
    paths = {"ours": ours, "again": ours} | {path.name: path for path in stock_files}
    if fused:
        paths["fused"] = fused
    latencies = median_latencies(paths, feed, seconds)
    best = min(latencies[path.name] for path in stock_files)
    ratios = {"latency": latencies["ours"] / best, "twice": latencies["again"] / latencies["ours"]}
    if fused:
        ratios["fused"] = latencies["fused"] / best
    return ratios


def count_nodes(graph: onnx.GraphProto) -> int:
    """Counts those of subgraphs too."""
    nested = sum(count_nodes(attribute.g) for node in graph.node for attribute in node.attribute)
    return len(graph.node) + nested


def measure_model(name: str, folder: Path, options: argparse.Namespace) -> dict[str, float]:
    """Returns the figures for which there is a stock file to compare with."""
    case = cases.load(name)
    ours = folder / "ours.onnx"
    stock_folder = (options.stock_files or folder) / name.replace(":", "_")
    figures = {}

    our_time = convert_with_torchferry(case, ours)
    stock_seconds = None
    if not stock_folder.exists():
        stock_seconds = write_stock_files(case, stock_folder)
    elif not options.latency_only:
        stock_seconds = export_with_torch(case, folder / "timed.onnx", dynamo=True)
    figures["seconds"] = our_time.total
    if stock_seconds:
        figures["stock seconds"] = stock_seconds
        figures["converting"] = our_time.total / stock_seconds
        figures["capturing"] = our_time.capturing / stock_seconds

    feed = {key: tensor.numpy() for key, tensor in case.example.items()}
    stock_files = usable_stock_files(stock_folder, feed, open_session(ours).run(None, feed)[0])
    if stock_files:
        fused = None
        library, _, architecture = name.partition(":")
        if library == "text" or architecture.startswith(VISION_TRANSFORMERS):
            fused = folder / "fused.onnx"
            convert_with_torchferry(case, fused, for_="onnxruntime")
        figures |= latency_ratios(ours, fused, stock_files, feed, options.seconds)

    slimmed = [path for path in stock_files if path.suffix == ".slim"]
    if slimmed:
        figures["nodes"] = count_nodes(onnx.load(ours).graph)
        figures["stock nodes"] = count_nodes(onnx.load(slimmed[0], format="protobuf").graph)
    return figures


def measure_zoo(options: argparse.Namespace) -> None:
    rows = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            row = measure_model(name, Path(folder), options)
        print(f"{name:42}", *(f"{key} {value:.4g}" for key, value in row.items()), sep="  ", flush=True)
        rows.append(row)
    for key in RATIOS:
        column = [row[key] for row in rows if key in row]
        if column:
            mean = statistics.geometric_mean(column)
            print(f"{key}: {mean:.3f} over {len(column)} models, from {min(column):.2f} to {max(column):.2f}")
    our_nodes = sum(row.get("nodes", 0) for row in rows)
    stock_nodes = sum(row.get("stock nodes", 0) for row in rows)
    print(f"nodes: {our_nodes} against {stock_nodes}")


def warm_up() -> None:
    """Has both converters import what they need."""
    case = cases.text_case("bert", layers=1)
    with tempfile.TemporaryDirectory() as folder:
        convert_with_torchferry(case, Path(folder, "ours.onnx"))
        export_with_torch(case, Path(folder, "stock.onnx"), dynamo=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=cases.ZOO)
    parser.add_argument("--seconds", type=float, default=4, help="of timing for each model")
    parser.add_argument("--stock-files", type=Path, metavar="FOLDER", help="where torch's files are kept between runs")
    parser.add_argument("--latency-only", action="store_true", help="do not time exports whose files are kept")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    warm_up()
    measure_zoo(options)


if __name__ == "__main__":
    main()
