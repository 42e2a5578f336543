"""Traces `torch.autograd.functional.jacobian`, and with it `hessian`, for results of any size.

torch runs one backward pass for each element of the result, in a Python loop. That would specialize a dynamic size.
So there, all rows come from one pass, under `vmap`:

    y = f(x)                    # [batch, 3]
    rows = vmap(lambda row: grad(y, x, row))(eye(3 * batch))

A result of a fixed size keeps its passes unless the model asks otherwise, since `vmap` cannot map every backward
operator, and a hook would see the difference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.symbolic.sym_node import is_symbolic


def jacobian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Takes torch's arguments. `strict` only raises, which the untraced run has already shown that it does not."""
    if strategy == "forward-mode":
        positions = tuple(range(len(inputs))) if isinstance(inputs, tuple) else 0
        return torch.func.jacfwd(func, positions)(*_as_tuple(inputs))
    with torch.enable_grad():
        xs = [_variable(x, create_graph) for x in _as_tuple(inputs)]
        outputs = func(*xs)
        blocks = [_blocks(y, xs, create_graph, vectorize) for y in _as_tuple(outputs)]
    by_output = tuple(row if isinstance(inputs, tuple) else row[0] for row in blocks)
    return by_output if isinstance(outputs, tuple) else by_output[0]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _variable(x: Tensor, keeps_history: bool) -> Tensor:
    """A tensor of its own to differentiate by, as `x` may also be another argument, or be in a closure."""
    if keeps_history and x.requires_grad:
        return x.view_as(x)
    return x.detach().requires_grad_()


def _blocks(y: Tensor, xs: Sequence[Tensor], create_graph: bool, vectorize: bool) -> tuple[Tensor, ...]:
    """Returns the derivative of `y` by each of `xs`, with the axes of `y` first."""
    if not y.requires_grad:
        return tuple(x.new_zeros([*y.shape, *x.shape]) for x in xs)
    count = math.prod(y.shape)
    flat = y.reshape(count)

    def gradients(weights: Tensor) -> list[Tensor]:
        found = torch.autograd.grad(flat, xs, weights, retain_graph=True, create_graph=create_graph, allow_unused=True)
        return [torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(xs, found)]

    identity = torch.eye(count, dtype=y.dtype, device=y.device)
    if vectorize or is_symbolic(count):
        tables = torch.vmap(gradients)(identity)
    else:
        tables = [torch.stack(rows) for rows in zip(*map(gradients, identity))]
    return tuple(table.reshape([*y.shape, *x.shape]) for table, x in zip(tables, xs))
