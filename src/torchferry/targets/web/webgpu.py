"""`check --for webgpu`: lists the nodes that onnxruntime-web's WebGPU provider leaves to the CPU.

Each costs a copy from the GPU and one back. The facts are from the provider's own table, which is generated from its
kernels and comes with the npm package, so they are those of the installed release. A row reads:

    | Conv | ai.onnx(1-10,11+); com.ms.internal.nhwc(1-10,11+) | conv3d is not supported |
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from torchferry.core.errors import UsageError, list_briefly
from torchferry.core.job_results import Finding, Place, Review
from torchferry.graph import files
from torchferry.graph.builder import is_size
from torchferry.graph.origins import source_line

_TABLE = "docs/webgpu-operators.md"
#: The runtime removes these when it loads a file.
_REMOVED_OPS = ("Constant", "Identity", "Dropout")
#: The GPU's shading language has neither type.
_WIDE_DTYPES = (ir.DataType.INT64, ir.DataType.DOUBLE)


@dataclass
class _Row:
    """One operator of one domain."""

    #: The first and the last opset of each of its kernels.
    opsets: list[tuple[int, float]]
    comment: str


def review_fallbacks(model: ir.Model, package: Path, review: Review) -> None:
    """Adds the findings for a model to the review. `package` is the folder of onnxruntime-web."""
    table = _read_table(package / _TABLE)
    model = files.normalize(model)
    review.target = "WebGPU"
    findings: dict[tuple[str, str], Finding] = {}
    on_gpu = []
    for node in _computed_nodes(model):
        lack = _what_is_lacking(node, model.opset_imports.get(node.domain, 1), table)
        if lack is None:
            on_gpu.append(node)
            continue
        reason = f"it falls back to the CPU, as {lack}"
        finding = Finding(op_type=node.op_type, reason=reason, repairable=False, nodes=[])
        place = Place(name=node.name or node.outputs[0].name or "", where=source_line(node))
        findings.setdefault((node.op_type, reason), finding)["nodes"].append(place)
    review.findings = list(findings.values())

    for op_type, domain in sorted({(node.op_type, node.domain) for node in on_gpu}):
        for remark in table[domain, op_type].comment.split(";"):
            if "not supported" in remark:
                review.notes.append(f"The table says of {op_type}: {remark.strip()}.")
    wide = [node for node in on_gpu if node.outputs[0].dtype in _WIDE_DTYPES and not is_size(node.outputs[0])]
    if wide:
        names = list_briefly(str(node.name) for node in wide)
        review.notes.append(f"The table lists no types. These give 64-bit numbers, and may fall back too: {names}.")


def _computed_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Leaves out the nodes that the runtime removes, or folds since all their inputs are constants."""
    folded: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        inputs = [x for x in node.inputs if x is not None]
        has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        is_constant = all(x.is_initializer() or x in folded for x in inputs)
        if is_constant and not has_body and not node.op_type.startswith("Random"):
            folded.update(node.outputs)
        elif node.op_type not in _REMOVED_OPS:
            yield node


def _what_is_lacking(node: ir.Node, opset: int, table: dict[tuple[str, str], _Row]) -> str | None:
    row = table.get((node.domain, node.op_type))
    if row is None:
        return "the provider has no kernel for it"
    # A kernel is chosen by the opset in which the operator last changed.
    if onnx.defs.has(node.op_type, opset, node.domain):
        opset = onnx.defs.get_schema(node.op_type, opset, node.domain).since_version
    if any(first <= opset <= last for first, last in row.opsets):
        return None
    return f"the provider has no kernel for its form of opset {opset}"


def _read_table(path: Path) -> dict[tuple[str, str], _Row]:
    """Returns the rows by domain and operator."""
    table = {}
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    for op_type, domains, comment in re.findall(r"^\| (\w+) \| (.*?) \|(.*)\|$", text, re.MULTILINE):
        for domain, spans in re.findall(r"([\w.]+)\(([\d,+-]+)\)", domains):
            opsets = [_read_span(span) for span in spans.split(",")]
            table[domain.removeprefix("ai.onnx"), op_type] = _Row(opsets, comment)
    if not table:
        raise UsageError(f"This release of onnxruntime-web has no table of operators in {path}.")
    return table


def _read_span(span: str) -> tuple[int, float]:
    """Reads `13`, `7-12` or `14+`."""
    if span.endswith("+"):
        return int(span[:-1]), math.inf
    first, _, last = span.partition("-")
    return int(first), int(last or first)
