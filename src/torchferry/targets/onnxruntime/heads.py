"""The two layouts of attention's tensors, which `fusions.py` explains, and a builder that moves between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from torchferry.graph.builder import Builder, Value
from torchferry.optimize.patterns import made_by

DOMAIN = "com.microsoft"

# The axes of a tensor that is split into heads.
BATCH, HEADS, LENGTH, WIDTH = range(4)
#: Transposes between (batch, length, heads, width) and (batch, heads, length, width).
_SWAP_HEADS_AND_LENGTH = [0, 2, 1, 3]


def sizes_of(x: Value) -> list[Any]:
    """Returns each size as an int or a symbolic dimension. The list is empty if the rank is unknown."""
    return list(x.shape or ())


def has_fixed_heads(x: Value) -> bool:
    sizes = sizes_of(x)
    return len(sizes) == 4 and isinstance(sizes[HEADS], int) and isinstance(sizes[WIDTH], int)


def before_swap(x: Value) -> Value | None:
    """If `x` comes from a Transpose that swaps heads and length, returns that node's input."""
    transpose = made_by(x, "Transpose")
    if transpose is None or list(transpose.attributes.get_ints("perm")) != _SWAP_HEADS_AND_LENGTH:
        return None
    return transpose.inputs[0]


def flat_source(x: Value) -> Value | None:
    """Returns the flat tensor that was split into these heads, if there is one."""
    reshape = made_by(before_swap(x), "Reshape")
    if reshape is None:
        return None
    source = reshape.inputs[0]
    if source.shape is None or sizes_of(source) != _flat_sizes(x):
        return None
    return source


def _flat_sizes(x: Value) -> list[Any]:
    batch, heads, length, width = sizes_of(x)
    return [batch, length, heads * width]


class FusionBuilder(Builder):
    """Writes the nodes of one fusion, in front of the node that it replaces."""

    def fused(self, op_type: str, inputs: Sequence[Value | None], like: Sequence[Value], **attrs: Any) -> list[Value]:
        """Inserts one of ONNX Runtime's operators. ONNX cannot infer its outputs' types, so `like` gives them."""
        node = self.like_anchor(op_type, inputs, attrs, len(like))
        self.anchor.prepend(node)
        node.domain = DOMAIN
        for output, pattern in zip(node.outputs, like):
            output.type = pattern.type
            output.shape = pattern.shape
        return list(node.outputs)

    def merge_heads(self, x: Value) -> Value:
        """Returns `x` as a flat tensor. That takes new nodes only if it was not split from one."""
        source = flat_source(x)
        if source is not None:
            return source
        sizes = _flat_sizes(x)
        swapped = before_swap(x) or self.Transpose(x, perm=_SWAP_HEADS_AND_LENGTH)
        flat = self.Reshape(swapped, [0, 0, sizes[-1]])
        flat.shape = ir.Shape(sizes)
        return flat

    def split_heads(self, flat: Value, like: Value) -> Value:
        _, heads, _, width = sizes_of(like)
        x = self.Transpose(self.Reshape(flat, [0, 0, heads, width]), perm=_SWAP_HEADS_AND_LENGTH)
        x.shape = like.shape
        return x

    def length(self, x: Value) -> Value:
        """The length of a tensor that is split into heads, as a vector of one element.

        It is read off the flat tensor where there is one, so that nothing keeps the split one alive. Lengths of one
        name are read once, so that all layers share what is computed from them.
        """
        size = sizes_of(x)[LENGTH]
        key = (self.anchor.graph, size)
        if key not in self._cache or size == ir.SymbolicDim(None):
            flat = flat_source(x)
            source, axis = (x, LENGTH) if flat is None else (flat, 1)
            self._cache[key] = [self.Shape(source, start=axis, end=axis + 1)]
        return self._cache[key][0]
