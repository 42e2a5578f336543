"""What a recording computes, as immutable terms. The same computation is the same object in every recording."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from torchferry.core import expr
from torchferry.core.expr import Expr, Sym
from torchferry.core.origin import Origin

Dims = tuple[Sym, ...]

# Nodes that are no ONNX operators.
INPUT = "Input"
CONSTANT = "Constant"
SIZES = "Sizes"  # a small tensor whose elements are expressions
JOIN = "Join"  # the result of a module call that has branches inside; `target` says what it stands for
CARRIED = "Carried"  # inside a Loop: the number of the turn, then the state that the turn begins with
DRAW = "Draw"  # noise, of the shape that its first input gives; the others are the turns of the Loops around it
REFUSED = "Refused"  # cannot be translated, which matters only if an output depends on it

#: These keep the order of the elements.
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten"})


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple[Term | None, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    domain: str = ""
    outputs: list[Term] = field(default_factory=list)
    #: What the sizes must meet for the node to run.
    conditions: list[Expr] = field(default_factory=list)
    #: False where not even the rank of the results is the same for every input.
    shaped: bool = True


@dataclass(eq=False, repr=False)
class Term:
    node: Node
    dtype: ir.DataType
    dims: Dims
    #: The numbers of a constant, or the expressions of a `SIZES` node as an object array.
    content: np.ndarray | None = None
    name: str | None = None
    target: Term | None = None

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def fixed(self) -> np.ndarray | None:
        return self.content if self.node.op == CONSTANT else None

    @property
    def source(self) -> Term:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    def listed(self) -> list[Sym] | None:
        return None if self.content is None else self.content.reshape(-1).tolist()

    def __repr__(self) -> str:
        return f"{self.node.op}<{self.dtype.name} {list(self.dims)}>"


def size_of(term: Term, axis: int) -> Expr:
    """A size that follows no formula we know."""
    return expr.make("dim", int, term, axis)


def resolved(term: Term) -> Term:
    while term.target is not None:
        term = term.target
    return term


def operands(node: Node) -> Iterator[Term]:
    """What the node reads whenever it runs. What is inside an If or a Loop is not among that."""
    yield from filter(None, node.inputs)
    if node.op == SIZES:
        opaque = filter(expr.is_opaque, node.outputs[0].listed() or [])
        yield from (
            part.args[0] for part in expr.parts(*opaque) if isinstance(part, Expr) and part.op in ("dim", "item")
        )


def nested(node: Node) -> list[Term]:
    """The results of an If's two sides, or of a Loop's body."""
    parts = {"If": ("then", "else"), "Loop": ("body",)}.get(node.op, ()) if not node.domain else ()
    return [term for part in parts for term in node.attrs.get(part, ())]


def ordered(roots: Iterable[Term], follow: Callable[[Term], Term] = resolved) -> list[Node]:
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
            pending += [(follow(term).node, False) for term in reversed([*operands(node), *nested(node)])]
    return order
