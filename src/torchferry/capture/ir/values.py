"""The values and nodes that traces record.

A model is traced several times, at different sizes and down different paths, and the traces have to be merged into
one graph. For that, it must be cheap to see what two traces have in common. So a value is not owned by a trace or a
graph. It refers to the node that computes it, and the node to its inputs. Tracing `x.relu().flatten(1)` gives:

    Input<FLOAT [n, 3, h]>  <-  Relu<FLOAT [n, 3, h]>  <-  Reshape<FLOAT [n, 3 * h]>

The sizes are expressions, so a trace at another `n` or `h` builds the same chain, and the `GraphBuilder` gives it the
very same objects. Values and nodes are therefore compared and hashed by identity, and are not changed once they are
built. The exception is the `target` of a join placeholder, which is set when the traces are merged.

The graph of some outputs is whatever they reach, so there is never dead code to remove.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.core.origin import Origin
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym

Dims = tuple[Sym, ...]
#: The dtype and sizes of a value that is about to be made. None stands for a size that no formula gives.
ValueType = tuple[ir.DataType, Sequence[Sym]]

# The kinds of node that are not ONNX operators.

#: An input of the graph.
INPUT = "Input"
#: A tensor of known numbers, which are its value's `content`.
CONSTANT = "Constant"
#: A small tensor whose elements are size expressions, such as the shape for a Reshape.
SIZES = "Sizes"
#: Placeholders for the results of a module call or a loop body that has branches inside. See `Value.target`.
JOIN = "Join"
#: The inputs of a Loop's body: the index of the iteration, and then the loop-carried values.
CARRIED = "Carried"
#: Noise, of the shape that its first input gives. Its other inputs are the iteration indices of the Loops around it.
RANDOM = "Draw"
#: An operation that cannot be translated. That is an error only if an output depends on it.
REFUSED = "Refused"

#: The operators that change only the shape, and keep the order of the elements.
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten"})
#: The attributes in which a control-flow node holds the results of its subgraphs.
_SUBGRAPH_ATTRIBUTES = {"If": ("then", "else"), "Loop": ("body",)}


@dataclass(eq=False, repr=False)
class Node:
    """One application of an operator. An optional input that is left out is None."""

    op: str
    inputs: tuple[Value | None, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    #: The line of the model that first computed it.
    origin: Origin | None = None
    domain: str = ""
    outputs: list[Value] = field(default_factory=list)
    #: The shape constraints that must hold for the node to run.
    shape_constraints: list[Expr] = field(default_factory=list)
    #: False where not even the rank of the results is the same for every input.
    has_static_rank: bool = True
    #: For a Gather: whether PyTorch takes negative indices there. It does in `x[i]`, but not in an embedding.
    counts_from_end: bool = False


@dataclass(eq=False, repr=False)
class Value:
    """One result of a node. Each of its `dims` is an int or a size expression."""

    node: Node
    dtype: ir.DataType
    dims: Dims
    #: The numbers of a constant, or the expressions of a `SIZES` node as an object array.
    content: np.ndarray | None = None
    #: The name of an input, or of the parameter or buffer that a constant comes from.
    name: str | None = None
    #: For a join placeholder, the value that it stands for, once the paths have been merged.
    target: Value | None = None

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def const_value(self) -> np.ndarray | None:
        """The numbers of a constant. It is None for any other value, even one whose elements are known as sizes."""
        return self.content if self.node.op == CONSTANT else None

    @property
    def first_input(self) -> Value:
        """The first input of the node that computes this value."""
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    def as_list(self) -> list[Sym] | None:
        """The elements as a flat list of numbers and size expressions, or None if they are not known."""
        if self.content is None:
            return None
        return self.content.reshape(-1).tolist()

    def __repr__(self) -> str:
        return f"{self.node.op}<{self.dtype.name} {list(self.dims)}>"


def unbacked_size(value: Value, axis: int) -> Expr:
    """The symbol for a size that no formula gives, and that the graph has to read from the value itself."""
    return expr.make("dim", int, value, axis)


def declared_dims(value: Value) -> Dims:
    """The sizes as a `ValueType` gives them, with None for each unbacked size that the value itself introduces."""
    dims = list(value.dims)
    for axis, size in enumerate(value.dims):
        if isinstance(size, Expr) and size is unbacked_size(value, axis):
            dims[axis] = None
    return tuple(dims)


def resolved(value: Value) -> Value:
    """The value that a join placeholder stands for in the end, or else the value itself."""
    while value.target is not None:
        value = value.target
    return value


def operands(node: Node) -> Iterator[Value]:
    """The values that the node reads whenever it runs, which leaves out the subgraphs of an If or a Loop.

    A `SIZES` node has no inputs, but reads the values from which its data-dependent sizes are taken.
    """
    for value in node.inputs:
        if value is not None:
            yield value
    if node.op == SIZES:
        data_dependent = [size for size in node.outputs[0].as_list() or [] if expr.is_data_dependent(size)]
        for part in expr.subexpressions(*data_dependent):
            if isinstance(part, Expr) and part.op in ("dim", "item"):
                yield part.args[0]


def subgraph_results(node: Node) -> list[Value]:
    """The results of an If's two branches, or of a Loop's body. Any other node has none."""
    if node.domain:
        return []
    attributes = _SUBGRAPH_ATTRIBUTES.get(node.op, ())
    return [value for attribute in attributes for value in node.attrs.get(attribute, ())]


def topological_order(roots: Iterable[Value], follow: Callable[[Value], Value] = resolved) -> list[Node]:
    """Every node that the roots may need, subgraphs included, each after the nodes that it reads.

    `follow` is applied to each value on the way. The walk keeps its own stack, as a graph is too deep for recursion.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(follow(root).node, False) for root in reversed(list(roots))]
    while stack:
        node, inputs_are_done = stack.pop()
        if inputs_are_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            dependencies = [*operands(node), *subgraph_results(node)]
            stack += [(follow(value).node, False) for value in reversed(dependencies)]
    return order
