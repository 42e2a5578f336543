"""The sizes of each operator's results, as formulas that hold wherever the node runs.

Capture's rules assume what PyTorch guarantees: that no axis is empty, and that no computed size asks a Reshape to copy
or infer one. Those that hold without that are reused here, and the others are written anew. A rule returns a shape
for each output, in which None is an unknown size. It returns None to leave the node to ONNX's own inference.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchferry.capture.ir import shape_arithmetic
from torchferry.capture.ir.shape_inference import RULES as CAPTURE_RULES
from torchferry.capture.ir.values import Value as Tensor
from torchferry.graph import operators
from torchferry.optimize.cleanup.size_symbols import SizeSymbols, is_positive
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym

Shapes = list[Sequence[Sym]] | None
Rule = Callable[..., Shapes]

RULES: dict[str, Rule] = {}

#: The operators that broadcast all their inputs against each other.
BROADCASTING = frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or Pow Sub Sum Where Xor""".split()  # noqa: SIM905
)
_EXACT_IN_CAPTURE = """Cast Clip ConstantOfShape Cos CumSum Erf Flatten Gather GatherElements Gelu Gemm
    GlobalAveragePool Identity IsNaN Neg Not Pad Reciprocal ReduceMean ReduceSum Relu Roll Sigmoid Sin Softmax Sqrt
    Tanh Tile Transpose Unsqueeze""".split()  # noqa: SIM905


def _rule_for(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _assume(constraint: Sym) -> None:
    """A node's constraints hold wherever it runs, and nothing is claimed for other sizes."""


def _from_capture(op_type: str) -> Rule:
    def rule(symbols: SizeSymbols, *inputs: Tensor | None, **attrs: Any) -> Shapes:
        shape = CAPTURE_RULES[op_type](_assume, *inputs, **attrs)
        return None if shape is None else [shape]

    return rule


RULES.update({op_type: _from_capture(op_type) for op_type in _EXACT_IN_CAPTURE})


@_rule_for("BatchNormalization", "GroupNorm", "InstanceNormalization", "LayerNormalization", "RMSNorm")
def _normalization(symbols: SizeSymbols, x: Tensor, *_: Any, training_mode: int = 0, **__: Any) -> Shapes:
    return None if training_mode else [x.dims]


@_rule_for(*BROADCASTING)
def _elementwise(symbols: SizeSymbols, *inputs: Tensor, **_: Any) -> Shapes:
    return [symbols.broadcast(*(x.dims for x in inputs))]


@_rule_for("Expand")
def _expand(symbols: SizeSymbols, x: Tensor, shape: Tensor) -> Shapes:
    target = shape.as_list()
    if target is None:
        return None
    return [symbols.broadcast(x.dims, [symbols.as_size(size) for size in target])]


@_rule_for("Concat")
def _concat(symbols: SizeSymbols, *parts: Tensor, axis: int) -> Shapes:
    """ONNX Runtime lets an empty part have any other sizes, and programs do feed an empty cache with a batch of 1."""
    never_empty = [part for part in parts if is_positive(part.dims[axis])]
    result = []
    for sizes in zip(*(part.dims for part in never_empty or parts)):
        if len(set(sizes)) == 1:
            result.append(sizes[0])
        elif never_empty:  # Their sizes must be equal, so any will do, and a number is best.
            numbers = [size for size in sizes if not isinstance(size, Expr)]
            result.append((numbers or sizes)[0])
        else:
            result.append(symbols.keyed((sizes, *(part.dims[axis] for part in parts))))
    result[axis] = sym.total(*(part.dims[axis] for part in parts))
    return [result]


@_rule_for("MatMul", "MatMulInteger")
def _matmul(symbols: SizeSymbols, a: Tensor, b: Tensor, *_: Any) -> Shapes:
    columns = b.dims[-1:] if b.rank > 1 else ()
    return [[*symbols.broadcast(a.dims[:-2], b.dims[:-2]), *a.dims[-2:-1], *columns]]


@_rule_for("Einsum")
def _einsum(symbols: SizeSymbols, *inputs: Tensor, equation: str) -> Shapes:
    """Runtimes broadcast the axes that share a letter, where ONNX's inference takes the first one's size."""
    operand_letters, result_letters = operators.einsum_subscripts(equation, [x.rank for x in inputs])
    sizes = collections.defaultdict(list)
    for letters, x in zip(operand_letters, inputs):
        for letter, size in zip(letters, x.dims):
            sizes[letter].append(size)
    return [[symbols.broadcast_sizes(sizes[letter]) for letter in result_letters]]


@_rule_for("Attention")
def _attention(symbols: SizeSymbols, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **_: Any) -> Shapes:
    mask_rows = () if mask is None else mask.dims[:-1]
    rows = symbols.broadcast(q.dims[:-1], (*k.dims[:-2], 1), (*v.dims[:-2], 1), mask_rows)
    return [[*rows, v.dims[-1]]]


@_rule_for("Reshape")
def _reshape(symbols: SizeSymbols, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Shapes:
    target = shape.as_list()
    if target is None:
        return None
    sizes = []
    for axis, size in enumerate(target):
        if size == 0 and not allowzero:
            sizes.append(x.dims[axis])
        elif isinstance(size, Expr) and not is_taken_literally(symbols, size, x.dims, axis, allowzero):
            sizes.append(symbols.keyed((x.dims, tuple(target), axis, allowzero)))
        else:
            sizes.append(size)
    return [shape_arithmetic.resolve_reshape(_assume, x.dims, sizes)]


def is_taken_literally(symbols: SizeSymbols, size: Sym, dims: Sequence[Sym], axis: int, allowzero: int) -> bool:
    """Whether a Reshape of `dims` gives `axis` this size wherever it runs. -1 means "infer", and 0 means "copy".

    Beyond the axes of `dims` there is nothing to copy, so the Reshape fails on a 0 there.
    """
    if sym.bounds(size)[0] < 0:
        return False
    return bool(allowzero) or axis >= len(dims) or symbols.vanishes_with(dims[axis], size)


@_rule_for("Slice")
def _slice(symbols: SizeSymbols, x: Tensor, starts: Tensor, *others: Tensor | None) -> Shapes:
    if isinstance(starts.dims[0], Expr):  # Not even the number of sliced axes is known.
        return [[None] * x.rank]
    return _from_capture("Slice")(symbols, x, starts, *others)


@_rule_for("Squeeze")
def _squeeze(symbols: SizeSymbols, x: Tensor, axes: Tensor | None = None) -> Shapes:
    """Without axes, or with an empty list of them, the rank depends on which sizes are 1."""
    removed = shape_arithmetic.constant_axes(axes, x.rank)
    if removed:
        return [shape_arithmetic.reduced_dims(x.dims, removed, keepdims=0)]
    if axes is None and not any(isinstance(size, Expr) for size in x.dims):
        return [[size for size in x.dims if size != 1]]
    return []


@_rule_for("Split")
def _split(symbols: SizeSymbols, x: Tensor, split: Tensor | None = None, *, axis: int = 0, **_: Any) -> Shapes:
    lengths = None if split is None else split.as_list()
    if not lengths:
        return None
    axis %= x.rank
    return [[*x.dims[:axis], length, *x.dims[axis + 1 :]] for length in lengths]


@_rule_for("Range")
def _range(symbols: SizeSymbols, start: Tensor, limit: Tensor, delta: Tensor) -> Shapes:
    first, end, step = (bound.as_list() for bound in (start, limit, delta))
    if not start.dtype.is_integer() or not first or not end or not step or not is_positive(step[0]):
        return None
    length = sym.ceildiv(sym.sub(end[0], first[0]), step[0])
    return [[sym.maximum(length, 0)]]


@_rule_for("Conv")
def _conv(symbols: SizeSymbols, x: Tensor, weight: Tensor, *_: Any, **attrs: Any) -> Shapes:
    """A convolution fails unless its kernel fits, so no axis of its result's images is empty."""
    counts = shape_arithmetic.window_counts(_assume, x.dims[2:], weight.dims[2:], attrs)
    if counts is None:
        return None
    for axis, count in enumerate(counts):
        if isinstance(count, Expr) and count != x.dims[2 + axis]:
            counts[axis] = symbols.keyed(("windows", count), lowest=1)
    return [[x.dims[0], weight.dims[0], *counts]]


@_rule_for("AveragePool", "LpPool", "MaxPool")
def _pool(symbols: SizeSymbols, x: Tensor, *, kernel_shape: Sequence[int], **attrs: Any) -> Shapes:
    """Runtimes and opsets disagree on a window that does not fit, and on one that would start in the padding."""
    counts = shape_arithmetic.window_counts(_assume, x.dims[2:], kernel_shape, attrs)
    if counts is None:
        return None
    overhang = max(attrs.get("pads", [0])) + max(attrs.get("strides", [1])) - min(kernel_shape)
    may_start_in_padding = attrs.get("ceil_mode") and overhang > 0
    for axis, count in enumerate(counts):
        is_certain = count == x.dims[2 + axis] or (not isinstance(count, Expr) and count > 0)
        if may_start_in_padding or not is_certain:
            counts[axis] = None
    return [[*x.dims[:2], *counts]] * 2  # MaxPool may give its indices too.


@_rule_for("Resize")
def _resize(
    symbols: SizeSymbols,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **attrs: Any,
) -> Shapes:
    is_cropped = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if "axes" in attrs or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch" or is_cropped:
        return None
    if sizes is not None and sizes.dims != (0,):
        return [sizes.as_list() or [None] * x.rank]
    if scales is None or scales.const_value is None:
        return None
    return [[_scaled(size, factor) for size, factor in zip(x.dims, scales.const_value, strict=True)]]


def _scaled(size: Sym, factor: np.float32) -> Sym:
    if factor == 1:
        return size
    if isinstance(size, Expr):
        return None
    return int(np.float32(size) * factor)
