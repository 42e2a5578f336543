"""Rules that join two nodes which move elements into one, or fold such a node into the layer that reads it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchferry.capture.ir.shape_arithmetic import END
from torchferry.graph.builder import Value, constant_value
from torchferry.optimize.cleanup.rewriter import Rewriter, integers, private_producer, producer, simplifies
from torchferry.optimize.cleanup.size_symbols import is_positive
from torchferry.shapes.expr import Expr

_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
_NO_AUTO_PAD = ("NOTSET", "VALID")


@simplifies("Transpose")
def transpose_chain(op: Rewriter, x: Value, *, perm: Sequence[int] | None = None) -> Value | None:
    if perm is None:
        dims = op.shapes.dims(x)
        if not dims:
            return None
        return op.Transpose(x, perm=list(reversed(range(len(dims)))))
    if list(perm) == sorted(perm):
        return x
    earlier = producer(x, "Transpose")
    if earlier is None or "perm" not in earlier.attributes:
        return None
    combined = [earlier.attributes.get_ints("perm")[axis] for axis in perm]
    if combined == sorted(combined):
        return earlier.inputs[0]
    return op.Transpose(earlier.inputs[0], perm=combined)


@simplifies("Reshape")
def transposed_keys(op: Rewriter, x: Value, shape: Value, **_: Any) -> Value | None:
    """torch's exporter swaps the last axes of attention's keys by way of three axes, where one Transpose will do.

    A computed zero in the last shape does no harm: for the batch it copies a zero, and for the length it is an error.
    """
    swap = producer(x, "Transpose")
    merge = swap and producer(swap.inputs[0], "Reshape")
    if not merge or tuple(swap.attributes.get_ints("perm", ())) != (0, 2, 1):
        return None
    keys = merge.inputs[0]
    dims = op.shapes.dims(keys)
    if dims is None or len(dims) != 4:
        return None
    batch, heads, length, width = dims
    if not is_positive(heads) or not is_positive(width) or op.shapes.elements(merge.inputs[1]) != [-1, length, width]:
        return None
    if op.shapes.elements(shape) != [batch, heads, width, length]:
        return None
    return op.Transpose(keys, perm=[0, 1, 3, 2])


@simplifies("Concat")
def concat_chain(op: Rewriter, *parts: Value, axis: int) -> Value | None:
    """Drops the parts that are always empty, and takes in those of an earlier Concat along the same axis."""
    if not op.result_dims:
        return None
    rank = len(op.result_dims)
    flat: list[Value] = []
    for part in parts:
        earlier = private_producer(part, "Concat")
        dims = op.shapes.dims(part)
        if earlier and earlier.attributes.get_int("axis") % rank == axis % rank:
            flat += earlier.inputs
        elif dims is None or dims[axis] != 0:
            flat.append(part)
    if not flat or flat == list(parts):
        return None
    return op.Concat(*flat, axis=axis)


class _Span(NamedTuple):
    """What a Slice takes of one axis."""

    start: int
    end: int
    step: int


def _spans(op: Rewriter, node: Any) -> dict[int, _Span] | None:
    """The bounds of a Slice by their axes, if they are constants. Axes that it takes whole are left out."""
    dims = op.shapes.dims(node.inputs[0])
    if dims is None or any(x is not None and x.const_value is None for x in node.inputs[1:]):
        return None
    bounds: list[Any] = [integers(x) for x in (*node.inputs[1:], None, None)]
    starts, ends, axes, steps = bounds[:4]
    axes = axes or range(len(starts))
    steps = steps or [1] * len(starts)
    spans = {}
    for axis, start, end, step in zip(axes, starts, ends, steps):
        size = dims[axis]
        reaches_end = end == END or (not isinstance(size, Expr) and end >= size)
        if (start, step) != (0, 1) or not reaches_end:
            spans[axis % len(dims)] = _Span(start, end, step)
    return spans


@simplifies("Slice")
def whole_slice(
    op: Rewriter, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value | None:
    is_forward = steps is None or min(integers(steps) or [0]) > 0
    return x if is_forward and op.keeps_shape_of(x) else None


@simplifies("Slice")
def slice_chain(op: Rewriter, x: Value, *bounds: Value | None) -> Value | None:
    """Takes in an earlier Slice of other axes. Steps of 1 are left out, as the passes that look for slices expect."""
    spans = _spans(op, op.anchor)
    if not spans:
        return None
    earlier = private_producer(x, "Slice")
    earlier_spans = earlier and _spans(op, earlier)
    source = x
    if earlier_spans and earlier_spans.keys().isdisjoint(spans):
        source = earlier.inputs[0]
        spans |= earlier_spans
    axes = sorted(spans)
    operands = [[spans[axis].start for axis in axes], [spans[axis].end for axis in axes], axes]
    if any(span.step != 1 for span in spans.values()):
        operands.append([spans[axis].step for axis in axes])
    if source is x and operands == [integers(bound) for bound in bounds]:
        return None
    return op.Slice(source, *operands)


@simplifies("Squeeze")
def squeezed_slice(op: Rewriter, x: Value, axes: Value | None = None) -> Value | None:
    """`x[:, 2:3].squeeze(1)` is `x[:, 2]`. Not on the last axis, where Gather copies element by element."""
    earlier = private_producer(x, "Slice")
    spans = earlier and _spans(op, earlier)
    dims = op.shapes.dims(x)
    if not spans or not dims or len(spans) > 1:
        return None
    [(axis, span)] = spans.items()
    is_single = span.step == 1 and span.start >= 0 and span.end == span.start + 1
    if not is_single or axis == len(dims) - 1 or not _is_only_axis(axes, axis, len(dims)):
        return None
    return op.Gather(earlier.inputs[0], span.start, axis=axis)


@simplifies("Squeeze")
def unbound_piece(op: Rewriter, x: Value, axes: Value | None = None) -> Value | None:
    """`unbind` is a Split whose pieces are all squeezed, or a Gather for each, which is what capture writes."""
    split = producer(x, "Split")
    dims = split and op.shapes.dims(split.inputs[0])
    if not dims:
        return None
    axis = split.attributes.get_int("axis", 0) % len(dims)
    if axis == len(dims) - 1 or not _is_only_axis(axes, axis, len(dims)):
        return None
    for piece in split.outputs:
        is_squeezed = not piece.is_graph_output() and all(reader.op_type == "Squeeze" for reader in piece.consumers())
        if not is_squeezed or op.shapes.dims(piece) != (*dims[:axis], 1, *dims[axis + 1 :]):
            return None
    return op.Gather(split.inputs[0], x.index(), axis=axis)


@simplifies("Unsqueeze")
def unsqueezed_gather(op: Rewriter, x: Value, axes: Value) -> Value | None:
    """`x[:, 2].unsqueeze(1)` is `x[:, [2]]`."""
    earlier = private_producer(x, "Gather")
    if earlier is None:
        return None
    index = constant_value(earlier.inputs[1])
    if index is None or index.ndim or not op.result_dims:
        return None
    axis = earlier.attributes.get_int("axis", 0)
    if not _is_only_axis(axes, axis, len(op.result_dims)):
        return None
    return op.Gather(earlier.inputs[0], index.reshape(1), axis=axis)


def _is_only_axis(axes: Value | None, axis: int, rank: int) -> bool:
    """Whether a constant list of axes names this one alone. Either may count from the end."""
    listed = integers(axes) or []
    return len(listed) == 1 and listed[0] % rank == axis % rank


@simplifies("Unsqueeze")
def unsqueezed_reduction(op: Rewriter, x: Value, axes: Value) -> Value | None:
    """Putting back the axes that a reduction dropped is `keepdims=1`."""
    earlier = private_producer(x, *_REDUCTIONS)
    if not earlier or earlier.attributes.get_int("keepdims", 1) or len(earlier.inputs) < 2:
        return None
    dims = op.shapes.dims(earlier.inputs[0])
    reduced = integers(earlier.inputs[1])
    inserted = integers(axes)
    if not dims or not reduced or not inserted or len(reduced) != len(inserted):
        return None
    if {axis % len(dims) for axis in reduced} != {axis % len(dims) for axis in inserted}:
        return None
    return op.call(earlier.op_type, *earlier.inputs)


@simplifies(*_REDUCTIONS)
def axes_from_the_front(op: Rewriter, x: Value, axes: Value | None = None, **attrs: Any) -> Value | None:
    """Capture counts axes so, and the passes that look for a reduction expect it."""
    dims = op.shapes.dims(x)
    reduced = integers(axes)
    if not dims or not reduced or min(reduced) >= 0:
        return None
    return op.call(op.anchor.op_type, x, sorted(axis % len(dims) for axis in reduced), **attrs)


@simplifies("Conv")
def padded_conv(op: Rewriter, x: Value, *weights: Value | None, **attrs: Any) -> Value | None:
    """A convolution pads its images with zeros by itself."""
    pad = producer(x, "Pad")
    if not pad or pad.attributes.get_string("mode", "constant") != "constant" or len(pad.inputs) > 3:
        return None
    amounts = integers(pad.inputs[1])
    pads_with_zeros = all(value is None or integers(value) == [0] for value in pad.inputs[2:])
    if not amounts or min(amounts) < 0 or not pads_with_zeros:
        return None
    if attrs.get("auto_pad", "NOTSET") not in _NO_AUTO_PAD:
        return None
    rank = len(amounts) // 2
    if any(amounts[:2]) or any(amounts[rank : rank + 2]):
        return None
    added = amounts[2:rank] + amounts[rank + 2 :]
    own = attrs.get("pads") or [0] * len(added)
    attrs |= {"pads": [one + other for one, other in zip(added, own)], "auto_pad": None}
    return op.Conv(pad.inputs[0], *weights, **attrs)
