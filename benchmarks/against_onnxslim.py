"""Compares `torchferry convert a.onnx -o b.onnx` with onnxslim, on the files that torch's two exporters write.

    python benchmarks/against_onnxslim.py
    python benchmarks/against_onnxslim.py FOLDER --only resnet18 --seconds 2

Without a folder, the zoo is exported first. FOLDER is one that `against_stock.py --stock-files` has filled, and
nothing is written there. The columns for each file are:

    nodes      ours against onnxslim's, with those of subgraphs
    size       the same for the bytes
    latency    our file against the original
    slimmed    our file against onnxslim's
    twice      our file against itself, which shows the noise

Latency is measured as in `against_stock.py`, and `--seconds 0` leaves it out. A file that was converted without
optimizing counts as it is. One that is refused counts with the original's figures.
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import cases
import numpy as np
import onnx
import onnxslim
from against_stock import count_nodes, export_with_torch, median_latencies

import torchferry

EXPORTERS = ("dynamo", "torchscript")
RATIOS = ("nodes", "size", "latency", "slimmed", "twice")


def exported_zoo(only: list[str]) -> Iterator[Path]:
    """Yields a folder for each model in turn, and deletes it afterwards."""
    for name in cases.ZOO:
        if not is_chosen(name, only):
            continue
        case = cases.load(name)
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent, name.replace(":", "_"))
            folder.mkdir()
            np.savez(folder / "feed.npz", **{key: tensor.numpy() for key, tensor in case.example.items()})
            for exporter in EXPORTERS:
                export_with_torch(case, folder / f"{exporter}.onnx", dynamo=exporter == "dynamo")
            yield folder


def is_chosen(name: str, only: list[str]) -> bool:
    return not only or any(word in name for word in only)


def slimmed_file(stock: Path, scratch: Path) -> Path | None:
    """None if onnxslim fails on the file."""
    if stock.with_suffix(".slim").exists():
        return stock.with_suffix(".slim")
    try:
        onnx.save(onnxslim.slim(str(stock)), scratch / "slimmed.onnx")
    except Exception:
        return None
    return scratch / "slimmed.onnx"


def measure_file(stock: Path, scratch: Path, seconds: float) -> tuple[dict[str, float], str]:
    """Returns the figures, and what went wrong on the way."""
    slimmed = slimmed_file(stock, scratch)
    if slimmed is None:
        return {}, "onnxslim fails on it"
    graph = onnx.load(stock).graph
    example = np.load(stock.with_name("feed.npz"))
    feed = {port.name: example[port.name] for port in graph.input}
    ours = scratch / "ours.onnx"
    try:
        result = torchferry.convert(stock, feed, ours)
    except torchferry.ConversionError as error:
        ours = stock
        remark = f"refused: {error.message}"
    else:
        remark = " ".join(result.repairs if result.verified else result.warnings)

    our_nodes, slimmed_nodes = (count_nodes(onnx.load(path, format="protobuf").graph) for path in (ours, slimmed))
    figures = {"original": count_nodes(graph), "ours": our_nodes, "onnxslim": slimmed_nodes}
    figures |= {"nodes": our_nodes / slimmed_nodes, "size": ours.stat().st_size / slimmed.stat().st_size}
    if seconds and ours != stock and result.verified:
        times = median_latencies({"ours": ours, "again": ours, "stock": stock, "slimmed": slimmed}, feed, seconds)
        figures["latency"] = times["ours"] / times["stock"]
        figures["slimmed"] = times["ours"] / times["slimmed"]
        figures["twice"] = times["again"] / times["ours"]
    return figures, remark


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORD", help="the models with one of these in the name"
    )
    parser.add_argument("--seconds", type=float, default=2, help="of timing for each file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    if options.folder is None:
        folders = exported_zoo(options.only)
    else:
        folders = (folder for folder in sorted(options.folder.iterdir()) if is_chosen(folder.name, options.only))
    rows = []
    for folder in folders:
        for stock in filter(Path.exists, (folder / f"{exporter}.onnx" for exporter in EXPORTERS)):
            with tempfile.TemporaryDirectory() as scratch:
                row, remark = measure_file(stock, Path(scratch), options.seconds)
            figures = [f"{key} {value:.4g}" for key, value in row.items()]
            print(f"{folder.name + ' ' + stock.stem:54}", *figures, remark, sep="  ", flush=True)
            rows.append(row)
    for key in RATIOS:
        column = [row[key] for row in rows if key in row]
        if column:
            mean = statistics.geometric_mean(column)
            print(f"{key}: {mean:.3f} over {len(column)} files, from {min(column):.2f} to {max(column):.2f}")


if __name__ == "__main__":
    main()
