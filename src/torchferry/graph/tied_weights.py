"""Finds the weights that a graph holds more than once, so that a file can store each of them once.

A language model looks tokens up in its embedding matrix, and multiplies by the same matrix to get the logits. Constants
are folded as the graph is built, so the graph has that matrix twice, in two layouts:

    x = Gather(embedding, ids)                          x = Gather(embedding, ids)
    y = MatMul(hidden, embedding_transposed)    ->      y = MatMul(hidden, Transpose(embedding))

Every pass before the writer can thus rely on a layer's weight being a constant. Only the writers undo the copies, each
in the way that costs its runtime no time. Ties are found by comparing bytes, so it does not matter how they came about.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Builder, Value, constant

#: A smaller copy takes about as much room as the node that would replace it.
_SMALLEST_WEIGHT = 256
#: Two weights are first compared at about this many places, which tells nearly all of them apart.
_SAMPLE_SIZE = 64
#: How many orders of a weight's axes are tried. These are all the orders of four axes.
_MOST_PERMS = 24
#: Runtimes fuse quantized weights with their scales, and only if they are stored as they are read.
_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
#: Every runtime lets the operands of these be computed. Some want the kernel of a convolution to be stored.
_TAKING_COMPUTED_WEIGHTS = ("MatMul", "Gemm", "Einsum", "Gather", "Cast")


class Tie(NamedTuple):
    """Says that `copy` is `original.transpose(perm).reshape(copy.shape)`."""

    copy: Value
    original: Value
    perm: tuple[int, ...]

    @property
    def is_transposed(self) -> bool:
        return list(self.perm) != sorted(self.perm)

    @property
    def is_identical(self) -> bool:
        return not self.is_transposed and _bits(self.copy).shape == _bits(self.original).shape


def find(graph: ir.Graph, can_be_copy: Callable[[Value], bool] = lambda _: True) -> list[Tie]:
    """Returns the ties among a graph's weights. Those that fail `can_be_copy` are the first choice for an original."""
    originals: dict[Hashable, list[Value]] = collections.defaultdict(list)
    ties = []
    for weight in sorted(filter(_is_weight, graph.initializers.values()), key=can_be_copy):
        bits = _bits(weight)
        # No order of the axes moves the first or the last element.
        candidates = originals[weight.dtype, bits.size, bits.flat[0], bits.flat[-1]]
        tie = next((tie for original in candidates for tie in _ties_between(weight, original)), None)
        if tie is not None and (tie.is_identical or can_be_copy(weight)):
            ties.append(tie)
        else:
            candidates.append(weight)
    return ties


def merge_identical(graph: ir.Graph) -> None:
    """Gives the readers of equal weights one of them, and drops the others."""
    for tie in find(graph, can_be_copy=lambda _: False):
        tie.copy.replace_all_uses_with(tie.original)
        del graph.initializers[str(tie.copy.name)]


def transposed_operands(graph: ir.Graph, op_type: str, index: int) -> list[tuple[ir.Node, Value]]:
    """Returns the nodes of this type whose input at `index` is another weight transposed, each with that weight.

    Only copies count that nothing else reads. So a writer that makes these nodes read the other weight is rid of them.
    """

    def is_only_such_an_input(weight: Value) -> bool:
        return all(use.node.op_type == op_type and use.idx == index for use in weight.uses())

    found = []
    for tie in find(graph, can_be_copy=is_only_such_an_input):
        if tie.perm == (1, 0) and _bits(tie.copy).shape == _bits(tie.original).T.shape:
            found += [(reader, tie.original) for reader in tie.copy.consumers()]
    return found


@contextlib.contextmanager
def stored_once(graph: ir.Graph) -> Iterator[None]:
    """Inside the block, an ONNX graph computes each copy from its original. Runtimes do that once, as they load it."""
    with contextlib.ExitStack() as stack:
        for tie in find(graph, _may_be_computed):
            stack.enter_context(_computed(graph, tie))
        yield


def _is_weight(value: Value) -> bool:
    if value.const_value is None or value.is_graph_input() or value.is_graph_output() or not value.uses():
        return False
    return value.const_value.dtype in _DTYPES and value.const_value.size >= _SMALLEST_WEIGHT


def _may_be_computed(weight: Value) -> bool:
    return all(reader.op_type in _TAKING_COMPUTED_WEIGHTS for reader in weight.consumers())


def _bits(weight: Value) -> np.ndarray:
    """The elements as integers, so that a NaN equals itself, and the two zeros differ."""
    assert weight.const_value is not None
    array = weight.const_value.numpy()
    return array.view(f"u{array.itemsize}")


def _ties_between(copy: Value, original: Value) -> Iterator[Tie]:
    wanted = _bits(copy)
    source = _bits(original)
    for perm in itertools.islice(itertools.permutations(range(source.ndim)), _MOST_PERMS):
        if _have_same_elements(source.transpose(perm), wanted):
            yield Tie(copy, original, perm)


def _have_same_elements(first: np.ndarray, second: np.ndarray) -> bool:
    """Compares two arrays of one size in row-major order."""
    step = first.size // _SAMPLE_SIZE + 1
    if not np.array_equal(first.flat[::step], second.flat[::step]):
        return False
    is_same_view = first.ctypes.data == second.ctypes.data and first.strides == second.strides
    if is_same_view and first.shape == second.shape:
        return True
    return np.array_equal(first.reshape(second.shape), second)


@contextlib.contextmanager
def _computed(graph: ir.Graph, tie: Tie) -> Iterator[None]:
    """Puts nodes in the place of the copy, and takes them away again after the block."""
    name = str(tie.copy.name)
    shape = _bits(tie.copy).shape
    op = Builder(tie.copy.consumers()[0])
    nodes = []
    new_shape = None
    result = tie.original
    if tie.is_transposed:
        nodes.append(op.like_anchor("Transpose", [result], {"perm": list(tie.perm)}))
        result = nodes[-1].outputs[0]
    if _bits(tie.original).transpose(tie.perm).shape != shape:
        new_shape = constant(np.array(shape, np.int64))
        new_shape.name = f"{name}/tied/shape"
        graph.register_initializer(new_shape)
        nodes.append(op.like_anchor("Reshape", [result, new_shape]))
        result = nodes[-1].outputs[0]
    for node in nodes:
        node.name = f"{name}/tied/{node.op_type}"
        node.outputs[0].name = node.name
    # They go into the main graph even if a subgraph reads them, so that no Loop repeats them.
    graph.insert_before(graph[0], nodes)
    uses = list(tie.copy.uses())
    tie.copy.replace_all_uses_with(result)
    del graph.initializers[name]
    try:
        yield
    finally:
        graph.register_initializer(tie.copy)
        for reader, index in uses:
            reader.replace_input_with(index, tie.copy)
        graph.remove(nodes, safe=True)
        if new_shape is not None:
            del graph.initializers[str(new_shape.name)]
