"""Custom nodes in existing files, and the standard operators that stand for them."""

from __future__ import annotations

import contextlib
import json
import runpy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from torchferry.core import origin
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.patching import LOCK
from torchferry.graph import operators
from torchferry.graph.builder import Value
from torchferry.lower.rules import LoweringBuilder, NoEquivalent, Rule

_registered: list[tuple[str, Rule]] = []


def expands(op_type: str) -> Callable[[Rule], Rule]:
    """Declares how a custom node of an existing file is written in standard operators.

    `op_type` is its type, alone or as `domain::Type`. The function gets a builder of opset 18 nodes, the node's inputs,
    and its attributes as keywords. It returns the outputs, or None to leave the node alone.
    """

    def register(rule: Rule) -> Rule:
        _registered.append((op_type, rule))
        return rule

    return register


@contextlib.contextmanager
def expansions(plugins: Sequence[Any], dcn_mask: str | None) -> Iterator[None]:
    """Ours and those in these files hold inside the block. The user's go first."""
    if dcn_mask not in (None, "logits", "probabilities"):
        raise UsageError(f"--dcn-mask is 'logits' or 'probabilities', not {dcn_mask!r}.")
    with LOCK:
        before = list(_registered)
        try:
            _registered.insert(
                0, ("Plugin", lambda op, *inputs, **attrs: _dcn_v2(op, dcn_mask != "probabilities", *inputs, **attrs))
            )
            for file in plugins:
                try:
                    runpy.run_path(str(Path(file)))
                except Exception as error:
                    raise UsageError(
                        f"Cannot load the plugin {file}. {describe_exception(error)}", origin.of_exception(error)
                    ) from error
            yield
        finally:
            _registered[:] = before


def is_dcn(node: ir.Node) -> bool:
    return node.op_type == "Plugin" and node.attributes.get_string("name") == "DCNv2"


def expanded(op: LoweringBuilder, node: ir.Node) -> list[Value] | None:
    for name, rule in reversed(_registered):
        if name in (node.op_type, f"{node.domain}::{node.op_type}"):
            results = apply_expansion(rule, op, node)
            if results is not None:
                return results
    return None


def apply_expansion(rule: Rule, op: LoweringBuilder, node: ir.Node) -> list[Value] | None:
    """What a function of the user's makes of a node."""
    try:
        results = rule(op, *operators.given_inputs(node), **operators.attribute_values(node))
    except (NoEquivalent, ConversionError):
        raise
    except Exception as error:
        hint = "Write each step as a node, such as op.Mul(x, 2.0)."
        raise UsageError(
            f"Cannot rewrite the node '{node.name}'. {describe_exception(error)}", origin.of_exception(error), hint
        ) from error
    results = [results] if isinstance(results, Value) else results
    if results is not None and any(each.uses() or each.is_graph_output() for each in node.outputs[len(results) :]):
        raise UsageError(f"The node '{node.name}' has {len(node.outputs)} outputs, and its replacement {len(results)}.")
    return None if results is None else list(results)


def _dcn_v2(
    op: LoweringBuilder, sigmoid: bool, *inputs: Value, name: str = "", info: str = "{}", **_: Any
) -> Value | None:
    if name != "DCNv2":
        return None
    x, offset_mask, weight, *bias = inputs
    settings = json.loads(info)

    def pair(key: str, default: int) -> list[int]:
        value = settings.get(key, default)
        return (list(value) * 2)[:2] if isinstance(value, list) else [value] * 2

    assert weight.shape is not None
    groups = pair("deformable_groups", 1)[0]
    third = groups * weight.shape.numpy()[2] * weight.shape.numpy()[3]
    offset, mask = op.Slice(offset_mask, [0], [2 * third], [1]), op.Slice(offset_mask, [2 * third], [3 * third], [1])
    window = {"strides": pair("stride", 1), "pads": pair("padding", 0) * 2, "dilations": pair("dilation", 1)}
    return op.DeformConv(
        x, weight, offset, next(iter(bias), None), op.Sigmoid(mask) if sigmoid else mask, offset_group=groups, **window
    )
