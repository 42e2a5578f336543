"""Expands the custom nodes of an existing file into standard operators.

Users register an expansion with `@torchferry.expands`, usually in a file that they pass as `--plugin`. One expansion is
built in: that of the `Plugin` node which stands for DCNv2, a modulated deformable convolution.
"""

from __future__ import annotations

import contextlib
import json
import runpy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.core import origin
from torchferry.core.errors import ConversionError, UsageError, describe_exception
from torchferry.core.patching import LOCK
from torchferry.graph import operators
from torchferry.graph.builder import Value
from torchferry.lower.builder import LoweringBuilder, NoEquivalent
from torchferry.lower.registry import Rule


class _Expansion(NamedTuple):
    """A rule that writes one type of custom node in standard operators."""

    #: The type of the custom node, alone or as `domain::Type`.
    op_type: str
    rule: Rule


#: They are tried from the last to the first, so that a later registration overrides an earlier one.
_registered: list[_Expansion] = []


def expands(op_type: str) -> Callable[[Rule], Rule]:
    """Declares how a custom node of an existing file is written in standard operators.

    `op_type` is its type, alone or as `domain::Type`. The function gets a builder of opset 18 nodes, the node's inputs,
    and its attributes as keywords. It returns the outputs, or None to leave the node alone.
    """

    def register(rule: Rule) -> Rule:
        _registered.append(_Expansion(op_type, rule))
        return rule

    return register


@contextlib.contextmanager
def registered_expansions(plugins: Sequence[Any], dcn_mask: str | None) -> Iterator[None]:
    """Registers the built-in expansion and those in the plugin files, until the block ends. The user's take priority.

    `dcn_mask` says what the mask of a DCNv2 node holds: "logits", the default, or "probabilities".
    """
    if dcn_mask not in (None, "logits", "probabilities"):
        raise UsageError(f"--dcn-mask is 'logits' or 'probabilities', not {dcn_mask!r}.")

    def expand_dcn(op: LoweringBuilder, *inputs: Value, name: str = "", info: str = "{}", **_: Any) -> Value | None:
        if name != "DCNv2":
            return None
        return _dcn_v2(op, inputs, json.loads(info), mask_is_logits=dcn_mask != "probabilities")

    with LOCK:
        previous = list(_registered)
        try:
            _registered.insert(0, _Expansion("Plugin", expand_dcn))
            for file in plugins:
                _load_plugin(file)
            yield
        finally:
            _registered[:] = previous


def _load_plugin(file: Any) -> None:
    try:
        runpy.run_path(str(Path(file)))
    except Exception as error:
        message = f"Cannot load the plugin {file}. {describe_exception(error)}"
        raise UsageError(message, origin.of_exception(error)) from error


def expand_node(op: LoweringBuilder, node: ir.Node) -> list[Value] | None:
    """Returns the outputs of the first registered expansion that takes the node, or None if none does."""
    names = (node.op_type, f"{node.domain}::{node.op_type}")
    for expansion in reversed(_registered):
        if expansion.op_type in names:
            results = apply_expansion(expansion.rule, op, node)
            if results is not None:
                return results
    return None


def apply_expansion(rule: Rule, op: LoweringBuilder, node: ir.Node) -> list[Value] | None:
    """Calls a user's function on a node, and reports a mistake in that function as a UsageError."""
    try:
        results = rule(op, *operators.given_inputs(node), **operators.attribute_values(node))
    except (NoEquivalent, ConversionError):
        raise
    except Exception as error:
        message = f"Cannot rewrite the node '{node.name}'. {describe_exception(error)}"
        hint = "Write each step as a node, such as op.Mul(x, 2.0)."
        raise UsageError(message, origin.of_exception(error), hint) from error
    if results is None:
        return None
    if isinstance(results, Value):
        results = [results]
    if any(output.uses() or output.is_graph_output() for output in node.outputs[len(results) :]):
        raise UsageError(f"The node '{node.name}' has {len(node.outputs)} outputs, and its replacement {len(results)}.")
    return list(results)


def is_dcn(node: ir.Node) -> bool:
    return node.op_type == "Plugin" and node.attributes.get_string("name") == "DCNv2"


def _dcn_v2(op: LoweringBuilder, inputs: Sequence[Value], settings: dict[str, Any], mask_is_logits: bool) -> Value:
    """Writes a DCNv2 node as DeformConv. Its second input is two thirds offsets, followed by the mask."""
    x, offset_and_mask, weight, *optional = inputs
    bias = optional[0] if optional else None
    assert weight.shape is not None
    kernel_height, kernel_width = weight.shape.numpy()[2:4]
    groups = _pair_setting(settings, "deformable_groups", 1)[0]
    third = groups * kernel_height * kernel_width
    offset = op.Slice(offset_and_mask, [0], [2 * third], [1])
    mask = op.Slice(offset_and_mask, [2 * third], [3 * third], [1])
    if mask_is_logits:
        mask = op.Sigmoid(mask)
    return op.DeformConv(
        x,
        weight,
        offset,
        bias,
        mask,
        offset_group=groups,
        strides=_pair_setting(settings, "stride", 1),
        pads=_pair_setting(settings, "padding", 0) * 2,
        dilations=_pair_setting(settings, "dilation", 1),
    )


def _pair_setting(settings: dict[str, Any], key: str, default: int) -> list[int]:
    """Reads a setting for height and width, which is given as a number or as a list of one or two."""
    value = settings.get(key, default)
    if not isinstance(value, list):
        return [value, value]
    if len(value) == 1:
        return value * 2
    return value[:2]
