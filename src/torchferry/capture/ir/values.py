"""What a recording computes, as immutable terms. The same computation is the same object in every recording."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.core.origin import Origin
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym

Dims = tuple[Sym, ...]

# Nodes that are no ONNX operators.
INPUT = "Input"
CONSTANT = "Constant"
SIZES = "Sizes"  # a small tensor whose elements are expressions
JOIN = "Join"  # the result of a module call that has branches inside; `target` says what it stands for
CARRIED = "Carried"  # inside a Loop: the number of the turn, then the state that the turn begins with
RANDOM = "Draw"  # noise, of the shape that its first input gives; the others are the turns of the Loops around it
REFUSED = "Refused"  # cannot be translated, which matters only if an output depends on it

#: These keep the order of the elements.
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten"})


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple[Value | None, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    domain: str = ""
    outputs: list[Value] = field(default_factory=list)
    #: What the sizes must meet for the node to run.
    conditions: list[Expr] = field(default_factory=list)
    #: False where not even the rank of the results is the same for every input.
    has_static_rank: bool = True


@dataclass(eq=False, repr=False)
class Value:
    node: Node
    dtype: ir.DataType
    dims: Dims
    #: The numbers of a constant, or the expressions of a `SIZES` node as an object array.
    content: np.ndarray | None = None
    name: str | None = None
    target: Value | None = None

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def const_value(self) -> np.ndarray | None:
        return self.content if self.node.op == CONSTANT else None

    @property
    def first_input(self) -> Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    def as_list(self) -> list[Sym] | None:
        return None if self.content is None else self.content.reshape(-1).tolist()

    def __repr__(self) -> str:
        return f"{self.node.op}<{self.dtype.name} {list(self.dims)}>"


def unbacked_size(term: Value, axis: int) -> Expr:
    """A size that follows no formula we know."""
    return expr.make("dim", int, term, axis)


def resolved(term: Value) -> Value:
    while term.target is not None:
        term = term.target
    return term


def operands(node: Node) -> Iterator[Value]:
    """What the node reads whenever it runs. What is inside an If or a Loop is not among that."""
    yield from filter(None, node.inputs)
    if node.op == SIZES:
        data_dependent = filter(expr.is_data_dependent, node.outputs[0].as_list() or [])
        yield from (
            part.args[0]
            for part in expr.subexpressions(*data_dependent)
            if isinstance(part, Expr) and part.op in ("dim", "item")
        )


def subgraph_results(node: Node) -> list[Value]:
    """The results of an If's two sides, or of a Loop's body."""
    parts = {"If": ("then", "else"), "Loop": ("body",)}.get(node.op, ()) if not node.domain else ()
    return [term for part in parts for term in node.attrs.get(part, ())]


def topological_order(roots: Iterable[Value], follow: Callable[[Value], Value] = resolved) -> list[Node]:
    """Every node that the terms may need, each after those that it reads."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(follow(term).node, False) for term in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(follow(term).node, False) for term in reversed([*operands(node), *subgraph_results(node)])]
    return order
