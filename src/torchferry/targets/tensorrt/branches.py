"""Repairs an If whose sides have different shapes.

Before 10.1, TensorRT needs one shape. Where the sizes of the inputs decide the side and both shapes, each side is
padded to the larger, and the result is cut back afterwards. Only the side that is taken runs, as before:

    y = If(h > 64, then: a[h // 2], else: b[h])

becomes

    most = Max(h // 2, h)
    y = Slice(If(h > 64, then: Pad(a, to most), else: Pad(b, to most)), 0, Where(h > 64, h // 2, h))

Where values decide, the length of that Slice would depend on data, and the If is refused.

TensorRT-RTX takes different shapes, but its builder fails an assertion if they also share a dynamic size. There each
side gives a flat vector, which gets its shape back after the If.

`compare_sides` must run before lowering, while the graph has all the shapes that capture knew. The restrictions and
the repairs read what it found.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx_ir as ir

from torchferry.graph import editing, files
from torchferry.graph.builder import SIZE_FORMULAS, Value, entries, is_size, shape_of
from torchferry.lower import EngineTarget
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.restrictions import no_remedy
from torchferry.lower.target import PendingNode, Restriction
from torchferry.optimize.patterns import nodes_of
from torchferry.shapes.expr import Expr, Sym
from torchferry.targets.tensorrt import rewiring
from torchferry.targets.tensorrt.size_formulas import SizeFormulas

_SIDES = ("then_branch", "else_branch")
#: A key in the `meta` of an If's first side: the axes of each output whose sides differ, by its index.
_DIFFERENCES = "differences"
#: The size at which the shapes of a file are inferred. It is large enough for most strides and kernels.
_TRIAL_SIZE = 256


class _Axis(NamedTuple):
    """An axis of one output of an If."""

    differs: bool
    #: The size on each side, or None if the inputs' sizes do not tell.
    sizes: tuple[Sym, Sym]

    @property
    def is_known(self) -> bool:
        return all(size is not None for size in self.sizes)


def compare_sides(model: ir.Model) -> None:
    """Notes on each If where its sides are known to differ. A size of which nothing is known counts as equal."""
    conditionals = nodes_of(model, "If")
    if not conditionals:
        return
    formulas = SizeFormulas(model.graph)
    trials = conditionals
    if SIZE_FORMULAS not in model.graph.meta:
        trials = nodes_of(_at_trial_size(model), "If")

    for node, trial in zip(conditionals, trials):
        differences = {}
        trial_sizes = _sizes_of_sides(trial)
        for output, pairs in _sizes_of_sides(node).items():
            axes = []
            for (first, second), in_trial in zip(pairs, trial_sizes.get(output, pairs)):
                differs = _differ(first, second) or _differ(*in_trial)
                axes.append(_Axis(differs, (formulas.of(first), formulas.of(second))))
            if any(axis.differs for axis in axes):
                differences[output] = axes
        _sides(node)[0].meta[_DIFFERENCES] = differences


def _sides(node: ir.Node) -> list[ir.Graph]:
    return [node.attributes[side].as_graph() for side in _SIDES]


def _at_trial_size(model: ir.Model) -> ir.Model:
    """A file does not say how its sizes follow from its inputs'. With those fixed, ONNX's inference shows them."""
    fixed = model.clone()
    for x in fixed.graph.inputs:
        if x.shape is not None:
            x.shape = ir.Shape([size if isinstance(size, int) else _TRIAL_SIZE for size in x.shape])
    files.infer_shapes(fixed, outputs_too=True)
    return fixed


def _sizes_of_sides(node: ir.Node) -> dict[int, list[tuple[Any, Any]]]:
    """Returns both sides' sizes on each axis, for each output whose ranks agree."""
    sizes = {}
    for output, results in enumerate(zip(*(side.outputs for side in _sides(node)))):
        first, second = map(shape_of, results)
        if first is not None and second is not None and len(first) == len(second):
            sizes[output] = list(zip(first, second))
    return sizes


def _differ(first: Any, second: Any) -> bool:
    return first is not None and second is not None and first != second


# The restrictions


def _differing_axes(node: PendingNode) -> list[_Axis]:
    differences = node.attrs[_SIDES[0]].meta.get(_DIFFERENCES, {})
    return [axis for axes in differences.values() for axis in axes if axis.differs]


def _cannot_be_padded(node: PendingNode) -> bool:
    axes = _differing_axes(node)
    return bool(axes) and not (is_size(node.x) and all(axis.is_known for axis in axes))


def _have_different_ranks(node: PendingNode) -> bool:
    pairs = zip(*(node.attrs[side].outputs for side in _SIDES))
    return any(a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape) for a, b in pairs)


_ONE_SHAPE = "both its sides must have one shape before TensorRT 10.1"
DIFFERENT_RANKS = Restriction(["If"], "both its sides must have one rank", _have_different_ranks, no_remedy)
UNEQUAL_FOR_GOOD = Restriction(["If"], _ONE_SHAPE, _cannot_be_padded, no_remedy)
UNEQUAL = Restriction(["If"], _ONE_SHAPE, _differing_axes)
PARTLY_EQUAL = Restriction(["If"], "its sides may not differ in only some sizes", _differing_axes, is_certain=False)


# The repairs


def repair(node: ir.Node, formulas: SizeFormulas, target: EngineTarget) -> None:
    """Repairs a lowered If that the restrictions have let through."""
    for output, axes in _sides(node)[0].meta.pop(_DIFFERENCES, {}).items():
        shares_dynamic_size = any(not axis.differs and isinstance(axis.sizes[0], Expr) for axis in axes)
        if UNEQUAL in target.restrictions:
            for index, axis in enumerate(axes):
                if axis.differs:
                    _pad(node, output, index, _computed_sizes(node, axis, formulas, target), target)
        elif PARTLY_EQUAL in target.restrictions and shares_dynamic_size and all(axis.is_known for axis in axes):
            _flatten(node, output, [_computed_sizes(node, axis, formulas, target) for axis in axes], target)


def _computed_sizes(node: ir.Node, axis: _Axis, formulas: SizeFormulas, target: EngineTarget) -> list[Value]:
    """Writes the size that the axis has on each side, in front of the If."""
    op = LoweringBuilder(node, target)
    return [formulas.compute(op, formula) for formula in axis.sizes]


def _size_taken(node: ir.Node, sizes: list[Value], target: EngineTarget) -> Any:
    op = LoweringBuilder(node, target)
    if all(size.const_value is not None for size in sizes) and entries(sizes[0]) == entries(sizes[1]):
        return sizes[0]
    return op.Where(op.Reshape(node.inputs[0], [1]), *sizes)


def _pad(node: ir.Node, output: int, axis: int, sizes: list[Value], target: EngineTarget) -> None:
    op = LoweringBuilder(node, target)
    largest = op.Max(*sizes)
    for side, size in zip(_sides(node), sizes):
        padding = op.shape(0, op.Sub(largest, size))
        inner = rewiring.at_output(side, output, node, target)
        padded = inner.Pad(inner.anchor.inputs[0], padding, None, [axis])
        _forget_size(inner.anchor.outputs[0], axis)
        editing.replace(inner.anchor, [padded])

    result = node.outputs[output]
    after = rewiring.behind(result, target)
    _forget_size(result, axis)
    editing.replace(after.anchor, [after.Slice(result, [0], _size_taken(node, sizes, target), [axis])])


def _flatten(node: ir.Node, output: int, sizes_by_axis: list[list[Value]], target: EngineTarget) -> None:
    for side in _sides(node):
        rewiring.flatten_output(side, output, node, target)

    result = node.outputs[output]
    after = rewiring.behind(result, target)
    result.shape = ir.Shape([None])
    shape = after.shape(*(_size_taken(node, sizes, target) for sizes in sizes_by_axis))
    editing.replace(after.anchor, [after.Reshape(result, shape, allowzero=1)])


def _forget_size(value: Value, axis: int) -> None:
    if value.shape is not None:
        value.shape = ir.Shape([None if other == axis else size for other, size in enumerate(value.shape)])
