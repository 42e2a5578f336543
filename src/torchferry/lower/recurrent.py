"""Recurrent layers as loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.graph.builder import Value
from torchferry.lower import layers  # noqa: F401  Its rule for the layout goes first.
from torchferry.lower.reductions import flipped
from torchferry.lower.rules import LoweringBuilder, T, decomposes

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@decomposes("RNN", "GRU", "LSTM")
def recurrent(op: LoweringBuilder, x: Value, *given: Value | None, direction: str = "forward", **attrs: Any) -> Any:
    if attrs.keys() & {"clip", "activation_alpha", "activation_beta"} or attrs.get("input_forget"):
        return None
    w, r, bias, lengths, h, c, peepholes = [*given, *[None] * 5][:7]
    kind, backwards = op.op_type, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    names, count = attrs.get("activations") or _ACTIVATIONS[kind] * 2, len(_ACTIVATIONS[kind])
    results = []
    for index, is_backward in enumerate(backwards):
        w_, r_, bias_, h_, c_, peepholes_ = (each and op.take(each, index) for each in (w, r, bias, h, c, peepholes))
        assert w_ and r_
        own, hidden = op.Split(bias_, num_outputs=2, outputs=2) if bias_ else (None, None)
        zeros = op.cast(op.Expand(np.float32(0), op.shape(op.size(x, 1), op.size(r_, 1))), x.dtype)
        cell = _Cell(kind, r_, hidden, peepholes_, names[index * count :], attrs.get("linear_before_reset", 0))
        states = [h_ or zeros, c_ or zeros][: 1 + (kind == "LSTM")]
        step = functools.partial(_step, cell, _affine(op, x, w_, own), lengths, is_backward)
        *last, steps = op.loop(op.size(x, 0), states, step)
        results.append([flipped(op, steps, 0) if is_backward else steps, *last])
    return [
        op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis)
        for parts, axis in zip(zip(*results), (1, 0, 0))
    ]


def _affine(op: LoweringBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    product = op.MatMul(x, op.Transpose(weight, perm=[1, 0]))
    return op.Add(product, bias) if bias else product


def _step(
    cell: _Cell,
    driven: Value,
    lengths: Value | None,
    is_backward: bool,
    op: LoweringBuilder,
    turn: Value,
    *states: Value,
) -> list[Value]:
    time = op.Sub(op.Squeeze(op.Sub(op.size(driven, 0), 1), [0]), turn) if is_backward else turn
    news = cell(op, op.take(driven, time), *states)
    if lengths is None:
        return [*news, news[0]]
    active = op.Less(time, op.Unsqueeze(op.cast(lengths, T.INT64), [1]))
    return [*(op.Where(active, new, old) for new, old in zip(news, states)), op.Where(active, news[0], 0.0)]


class _Cell:
    """One step, from the input's share of the gates and the states before."""

    def __init__(
        self, kind: str, r: Value, bias: Value | None, peepholes: Value | None, names: Sequence[str], reset_last: int
    ) -> None:
        self.kind, self.r, self.bias, self.peepholes = kind, r, bias, peepholes
        self.names, self.reset_last = names, reset_last

    def __call__(self, op: LoweringBuilder, driven: Value, h: Value, c: Value | None = None) -> list[Value]:
        def parts(gates: Value, count: int) -> Sequence[Value]:
            return list(op.Split(gates, num_outputs=count, axis=-1, outputs=count))

        fed_back, (f, *others) = _affine(op, h, self.r, self.bias), [getattr(op, name) for name in self.names]
        if self.kind == "RNN":
            return [f(op.Add(driven, fed_back))]
        if self.kind == "GRU":
            (z, r, new), (back_z, back_r, back) = parts(driven, 3), parts(fed_back, 3)
            z, r = f(op.Add(z, back_z)), f(op.Add(r, back_r))
            back = op.Mul(r, back) if self.reset_last else parts(_affine(op, op.Mul(r, h), self.r, self.bias), 3)[2]
            return [op.Add(op.Mul(op.Sub(1.0, z), others[0](op.Add(new, back))), op.Mul(z, h))]

        def gate(x: Value, index: int, state: Value | None) -> Value:
            return f(op.Add(x, op.Mul(parts(self.peepholes, 3)[index], state)) if self.peepholes else x)

        enter, leave, forget, new = parts(op.Add(driven, fed_back), 4)
        state = op.Add(op.Mul(gate(forget, 2, c), c), op.Mul(gate(enter, 0, c), others[0](new)))
        return [op.Mul(gate(leave, 1, state), others[1](state)), state]
