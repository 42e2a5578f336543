"""Converts a PyTorch model, and judges the file against eager PyTorch.

torchferry verifies what it writes, but no verdict here rests on that. The file is converted from the case's first
sample, and then run on all its samples: an ONNX file in ONNX Runtime directly, and any other through `torchferry.load`.
It is right if each output has PyTorch's shape and dtype, and values within `TOLERANCE`.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import sweeps
import torch
from cases import Case, Sample
from sweeps import Outcome, Verdict
from torch.utils import _pytree as pytree

import torchferry

#: A share of an output's largest finite magnitude, or of 1 if that is more. Integers and booleans must be equal.
TOLERANCE = 1e-4
DEFAULT_OPSET = 18

_FILE_NAMES = {
    "onnx": "model.onnx",
    "tf": "saved_model",
    "tf-frozen": "model.pb",
    "tflite": "model.tflite",
    "caffe2": "model",
}

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Conversion:
    """How a sweep converts its cases."""

    #: `torchferry`, or `torch` for `torch.onnx.export`.
    converter: str
    to: str
    #: None for a format other than ONNX.
    opset: int | None

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Conversion":
        if options.to == "onnx":
            return cls(options.converter, "onnx", options.opset or DEFAULT_OPSET)
        if options.opset or options.converter == "torch":
            raise SystemExit("--opset and --with torch are for ONNX.")
        return cls(options.converter, options.to, None)

    @property
    def target(self) -> str:
        """As `--for` spells it: `opset:11`, or `tflite`."""
        return f"opset:{self.opset}" if self.opset else self.to

    def known_failures(self, sweep: str) -> dict[str, str] | None:
        """Only torchferry is held to a list."""
        if self.converter != "torchferry":
            return None
        return sweeps.known_failures(sweep, self.target)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", choices=_FILE_NAMES, default="onnx")
    parser.add_argument("--opset", type=int, help=f"for ONNX; by default {DEFAULT_OPSET}")
    parser.add_argument(
        "--with",
        dest="converter",
        choices=["torchferry", "torch"],
        default="torchferry",
        help="torch is torch.onnx.export, which is measured but held to no list",
    )


def judge(case: Case, conversion: Conversion, folder: Path) -> Outcome:
    # PyTorch's results are taken first, in case converting changes the model.
    with torch.no_grad():
        references = [arrays_in(case.model(**copy_tensors(sample))) for sample in case.samples]
    feeds = [_feed(sample) for sample in case.samples]
    path = folder / _FILE_NAMES[conversion.to]

    if conversion.converter == "torch":
        refusal = _export_with_torch(case, conversion, path)
    else:
        refusal = _convert_with_torchferry(case, conversion, path)
    if refusal is not None:
        return Outcome(Verdict.REFUSED, refusal)

    try:
        results = _run_file(path, conversion, feeds)
    except Exception as error:
        return Outcome(Verdict.WRONG, f"The file is invalid or does not run: {error}")
    for index, (outputs, expected) in enumerate(zip(results, references, strict=True)):
        difference = find_difference(outputs, expected)
        if difference:
            return Outcome(Verdict.WRONG, f"On sample {index}, {difference}.")
    return Outcome(Verdict.RIGHT)


def find_difference(
    outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float = TOLERANCE
) -> str | None:
    """Describes the first output that is not as expected. NaNs and infinities must be in the same places."""
    if len(outputs) != len(expected):
        return f"there are {len(outputs)} outputs, not {len(expected)}"
    for index, (got, wanted) in enumerate(zip(outputs, expected)):
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            return f"output {index} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        if wanted.dtype.kind == "f":
            scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            matches = np.isclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
        else:
            matches = got == wanted
        if not matches.all():
            return f"output {index} has {got[~matches][0]} where {wanted[~matches][0]} is expected"
    return None


def arrays_in(tree: Any) -> list[np.ndarray]:
    """Returns the tensors in nested containers, in order, as arrays of their own."""
    return [leaf.numpy(force=True).copy() for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def copy_tensors(tree: Any) -> Any:
    """A model may write to its inputs, so each call gets copies."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def _feed(sample: Sample) -> Feed:
    return {f"input_{index}": array for index, array in enumerate(arrays_in(sample))}


def _convert_with_torchferry(case: Case, conversion: Conversion, path: Path) -> str | None:
    """Returns the reason, if the case is refused."""
    try:
        torchferry.convert(
            case.model,
            copy_tensors(case.example),
            path,
            to=conversion.to,
            opset=conversion.opset,
            dynamic=case.dynamic,
            input_names=list(_feed(case.example)),
        )
    except torchferry.ConversionError as error:
        return error.message
    return None


def _export_with_torch(case: Case, conversion: Conversion, path: Path) -> str | None:
    """Returns the reason, if the export fails. Any exception counts as a refusal."""
    # Unlike a named axis, `Dim.DYNAMIC` lets the exporter narrow the range of sizes, so it fails less often.
    dynamic_shapes = {name: dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for name, axes in case.dynamic.items()}
    try:
        torch.onnx.export(
            case.model,
            (),
            path,
            kwargs=copy_tensors(case.example),
            opset_version=conversion.opset,
            dynamic_shapes=dynamic_shapes or None,
            input_names=list(_feed(case.example)),
            verbose=False,
        )
    except Exception as error:
        return str(error.__cause__ or error)
    return None


def _run_file(path: Path, conversion: Conversion, feeds: Sequence[Feed]) -> list[list[np.ndarray]]:
    """Returns the outputs for each feed. A file need not have the inputs that the model ignores."""
    if conversion.to != "onnx":
        with torchferry.load(path) as loaded:
            names = [port["name"] for port in loaded.inputs]
            return [list(loaded(**_only(names, feed)).values()) for feed in feeds]
    _check_onnx(path, conversion.opset)
    session = open_session(path)
    names = [port.name for port in session.get_inputs()]
    return [session.run(None, _only(names, feed)) for feed in feeds]


def _only(names: Sequence[str], feed: Feed) -> Feed:
    return {name: feed[name] for name in names}


def _check_onnx(path: Path, opset: int) -> None:
    """Raises unless the file is valid ONNX of that opset, with no operator that only some runtimes have."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    versions = {entry.domain: entry.version for entry in model.opset_import}
    if versions.get("") != opset:
        raise ValueError(f"its opset is {versions.get('')}, not {opset}")
    domains = {"", *(function.domain for function in model.functions)}
    for node in model.graph.node:
        if node.domain not in domains:
            raise ValueError(f"{node.domain}.{node.op_type} is not a standard operator")


def open_session(path: Path) -> onnxruntime.InferenceSession:
    """Opens a file in ONNX Runtime, on one thread of the CPU and without its log."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
