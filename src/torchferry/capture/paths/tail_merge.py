"""Makes one graph of the two sides of a branch, with an If around no more than what differs.

A trace does not show where an `if` statement ends. Each side runs on to the return of its module, so both hold a copy
of everything after the statement:

    then:  relu(conv(pool(x)))
    else:  relu(conv(x))

An If around all of that would duplicate the rest of the module. So, like tail merging in a compiler, this walks up both
sides together from their results for as long as they apply the same operator, and writes those nodes once:

    relu(conv(If(test, then=pool(x), else=x)))

The If is made as a node whose attributes list the results of each side. `to_onnx` decides which nodes go inside it.

Invariant: each merged value equals the then side's value where the test holds, and the else side's elsewhere. Sharing a
node never turns a weight or a setting into a computed value, nor a known shape into the result of an If.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchferry.capture.ir.builder import BOOL, GraphBuilder
from torchferry.capture.ir.values import CONSTANT, RANDOM, RESHAPES, SIZES, Node, Value, resolved, subgraph_results
from torchferry.capture.paths.region import Region
from torchferry.core.origin import Origin
from torchferry.graph.operators import hashable_attributes
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym, is_data_dependent

# These bound the search for extra nodes on one side. A shifted attention window has a few: two rolls, or a mask that
# is added between two reshapes.
_MAX_EXTRA_NODES = 4
_LOOKAHEAD = 3  # nodes for which both sides must agree again above the extra ones


class _Pair(NamedTuple):
    """The values that the two sides have in the same place."""

    then_value: Value
    else_value: Value


def _resolved_pair(then_value: Value, else_value: Value) -> _Pair:
    return _Pair(resolved(then_value), resolved(else_value))


class TailMerger:
    """Merges the two sides of one decision. The `Merger` makes one for each, and calls `merge` once."""

    def __init__(
        self, builder: GraphBuilder, test: Expr, origin: Origin | None, then_region: Region, else_region: Region
    ) -> None:
        self.builder = builder
        self.test = test
        self.origin = origin
        self.then_region = then_region
        self.else_region = else_region
        #: The one value that replaces each pair.
        self._merged: dict[_Pair, Value] = {}
        #: For a pair that `_align` has changed, the pair that is merged in its place.
        self._aligned: dict[_Pair, _Pair] = {}
        #: The results of the one node that replaces a node of each side.
        self._shared_nodes: dict[tuple[Node, Node], list[Value]] = {}

    def merge(self, then_results: Sequence[Value], else_results: Sequence[Value]) -> list[Value]:
        """One value for each result of the two sides."""
        results = list(map(_resolved_pair, then_results, else_results))
        shared, differing = self._partition(results)
        self._merge_differing(differing)
        for pair in shared:
            self._merged[pair] = self._merge_shared(pair)
        return [self._merged_value(*pair) for pair in results]

    def select(self, then_results: Sequence[Value], else_results: Sequence[Value]) -> list[Value]:
        """As `merge`, but no tail is shared: the results come straight from the If."""
        results = list(map(_resolved_pair, then_results, else_results))
        self._merge_differing([pair for pair in dict.fromkeys(results) if pair.then_value is not pair.else_value])
        return [self._merged_value(*pair) for pair in results]

    def _partition(self, results: Sequence[_Pair]) -> tuple[list[_Pair], list[_Pair]]:
        """The pairs that one node can compute, operands first; and the pairs that the If has to choose between."""
        shared = []
        differing = []
        seen = set()
        pending = [(pair, False) for pair in results]
        while pending:
            pair, operands_done = pending.pop()
            if operands_done:
                shared.append(pair)
                continue
            if pair.then_value is pair.else_value or pair in seen:
                continue
            seen.add(pair)
            if _can_share_node(*pair):
                pending.append((pair, True))
                operands = zip(pair.then_value.node.inputs, pair.else_value.node.inputs)
                pending += [(_resolved_pair(x, y), False) for x, y in operands if x and y]
                continue
            aligned = self._align(pair)
            if aligned is None:
                differing.append(pair)
            else:
                self._aligned[pair] = aligned
                pending.append((aligned, False))
        return shared, differing

    # Making the merged nodes.

    def _merge_differing(self, pairs: Sequence[_Pair]) -> None:
        """Makes the If, with a result for each pair. True against False needs none, since that is the test itself."""
        selected = []
        for pair in pairs:
            if all(map(_is_bool_constant, pair)):
                is_true = self.test if pair.then_value.const_value else sym.negate(self.test)
                self._merged[pair] = self.builder.literal(is_true)
            else:
                selected.append(pair)
        sides = {"then": [pair.then_value for pair in selected], "else": [pair.else_value for pair in selected]}
        node = Node("If", (self.builder.literal(self.test),), sides, self.origin)
        node.has_static_rank = all(x.rank == y.rank for x, y in selected)
        self._merged.update(zip(selected, self._add_node(node, selected)))

    def _merge_shared(self, pair: _Pair) -> Value:
        """The value for a pair that one node can compute. Its operands must have been merged already."""
        x, y = pair
        if x.content is not None:
            return self._merge_sizes(x, y)
        if (x.node, y.node) not in self._shared_nodes:
            operands = zip(x.node.inputs, y.node.inputs)
            inputs = tuple(self._merged_value(left, right) if left and right else None for left, right in operands)
            node = Node(x.node.op, inputs, x.node.attrs, x.node.origin, x.node.domain)
            node.counts_from_end = x.node.counts_from_end or y.node.counts_from_end
            outputs = list(map(_Pair, x.node.outputs, y.node.outputs))
            self._shared_nodes[x.node, y.node] = self._add_node(node, outputs)
        return self._shared_nodes[x.node, y.node][x.node.outputs.index(x)]

    def _merge_sizes(self, x: Value, y: Value) -> Value:
        """Two tensors of sizes become one with the elements `where(test, x, y)`, which stay symbolic."""
        assert x.content is not None and y.content is not None
        select = np.frompyfunc(lambda then_size, else_size: sym.where(self.test, then_size, else_size), 2, 1)
        return self.builder.literal(select(x.content.astype(object), y.content.astype(object)), x.dtype)

    def _merged_value(self, then_value: Value, else_value: Value) -> Value:
        pair = _resolved_pair(then_value, else_value)
        pair = self._aligned.get(pair, pair)
        if pair.then_value is pair.else_value:
            return pair.then_value
        return self._merged[pair]

    def _add_node(self, node: Node, outputs: Sequence[_Pair]) -> list[Value]:
        """Gives a new node one result for each pair that it replaces."""
        types = [(x.dtype, self._merged_dims(x, y)) for x, y in outputs]
        return self.builder.intern_node(node, node, types)

    def _merged_dims(self, x: Value, y: Value) -> list[Sym | None]:
        """The sizes of the value that replaces a pair. The builder makes an unbacked size for each None."""
        if x.rank != y.rank:
            return [None] * x.rank
        dims: list[Sym | None] = []
        for then_size, else_size in zip(x.dims, y.dims):
            if then_size == else_size:
                dims.append(then_size)
            elif any(map(is_data_dependent, (then_size, else_size, self.test))):
                dims.append(None)
            else:
                dims.append(sym.where(self.test, then_size, else_size))
        return dims

    # Keeping the two sides in step.

    def _align(self, pair: _Pair) -> _Pair | None:
        """Where one side only has an extra Roll or Add, gives the other side the same nodes, rolling or adding by zero.

        Without this, `if shift: x = roll(x, shift)` would end the walk, and the If would hold all that comes before.
        """
        if self.test.data_dependent:
            return None
        else_value = self._with_extra_nodes(pair.then_value, pair.else_value, self.else_region)
        if else_value is not None:
            return _Pair(pair.then_value, else_value)
        then_value = self._with_extra_nodes(pair.else_value, pair.then_value, self.then_region)
        if then_value is not None:
            return _Pair(then_value, pair.else_value)
        return None

    def _with_extra_nodes(self, longer: Value, shorter: Value, shorter_region: Region) -> Value | None:
        """`shorter`, followed by neutral copies of the extra nodes that end in `longer`. None if that does not help."""
        extra = _extra_nodes(longer, shorter, shorter_region)
        if extra is None:
            return None
        for original in reversed(extra):
            shorter = self._neutral_copy(original, shorter)
        return shorter if _can_share_node(longer, shorter) else None

    def _neutral_copy(self, original: Value, operand: Value) -> Value:
        """Applies the node of `original` to another operand: a reshape as it is, a Roll or an Add with zero."""
        node = original.node
        others = node.inputs[1:]
        if node.op not in RESHAPES and others[0]:
            amount = others[0]
            zero = self.builder.constant(np.zeros([1] * amount.rank, amount.dtype.numpy()))
            if node.op == "Add":
                # Behind an Identity the zero does not count as a weight, so the If may choose between it and a tensor.
                zero = self.builder.with_dims(zero, zero.dims)
            others = (zero,)
        copy = Node(node.op, (operand, *others), node.attrs, node.origin, node.domain)
        copy.counts_from_end = node.counts_from_end
        [result] = self.builder.intern_node(copy, copy, [(original.dtype, original.dims)])
        return result


def _extra_nodes(longer: Value, shorter: Value, shorter_region: Region) -> list[Value] | None:
    """The results of the nodes that only `longer` has, last first. None unless they are few and worth copying."""
    extra: list[Value] = []
    while True:
        if len(extra) == _MAX_EXTRA_NODES or not _can_be_neutral(longer, shorter_region):
            return None
        extra.append(longer)
        longer = resolved(longer.first_input)
        if longer.dims == shorter.dims and _are_in_step(longer, shorter):
            break
    op_types = {value.node.op for value in extra}
    if "Roll" in op_types:
        return extra
    # If the sides meet right above an Add, the If around that Add is already as small as it can be.
    if "Add" in op_types and longer is not shorter:
        return extra
    return None


def _can_be_neutral(value: Value, region: Region) -> bool:
    """Whether the value's node has a version that runs in the region and leaves the elements as they are."""
    node = value.node
    if node.op in RESHAPES:
        return region.all_hold(node.shape_constraints)
    return node.op in ("Roll", "Add") and bool(node.inputs) and value.dims == value.first_input.dims


def _are_in_step(x: Value, y: Value) -> bool:
    """Whether the two sides can share the next few nodes up their first operands, or meet before that."""
    for _ in range(_LOOKAHEAD):
        if x is y:
            return True
        if x.content is not None or not _can_share_node(x, y):
            return False
        x = resolved(x.first_input)
        y = resolved(y.first_input)
    return True


def _can_share_node(x: Value, y: Value) -> bool:
    """Whether one node can compute both values, once its operands have been merged."""
    if x.dtype != y.dtype or x.rank != y.rank:
        return False
    if x.content is not None or y.content is not None:
        return _are_mergeable_sizes(x, y)
    if not x.node.inputs or subgraph_results(x.node) or x.node.op == RANDOM:
        return False  # the operands of these do not determine their results
    if not (x.node.has_static_rank and y.node.has_static_rank):
        return False
    is_same_operation = (
        (x.node.op, x.node.domain) == (y.node.op, y.node.domain)
        and hashable_attributes(x.node.attrs) == hashable_attributes(y.node.attrs)
        and x.node.outputs.index(x) == y.node.outputs.index(y)
        and len(x.node.inputs) == len(y.node.inputs)
    )
    if not is_same_operation:
        return False
    return all(_can_merge_operands(x.node.op, left, right) for left, right in zip(x.node.inputs, y.node.inputs))


def _can_merge_operands(op_type: str, x: Value | None, y: Value | None) -> bool:
    """Whether a shared node may take either operand. Weights and settings must stay constant, and shapes known."""
    if x is None or y is None:
        return x is y
    x = resolved(x)
    y = resolved(y)
    if x is y:
        return True
    if x.content is None and y.content is None:
        return x.dtype == y.dtype and x.rank == y.rank
    constant_may_vary = op_type in RESHAPES or op_type == "Roll"
    has_constant = CONSTANT in (x.node.op, y.node.op)
    return _are_mergeable_sizes(x, y) and (constant_may_vary or not has_constant)


def _are_mergeable_sizes(x: Value, y: Value) -> bool:
    """Whether these are tensors of sizes (one may be constant) of one shape, with no data-dependent element."""
    if x.content is None or y.content is None or x.dims != y.dims or SIZES not in (x.node.op, y.node.op):
        return False
    elements = [*x.content.flat, *y.content.flat]
    return not any(map(is_data_dependent, elements))


def _is_bool_constant(value: Value) -> bool:
    return value.const_value is not None and value.dtype == BOOL and value.rank == 0
