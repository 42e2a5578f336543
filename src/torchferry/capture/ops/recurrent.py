"""Recurrent layers and cells."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder, RandomOperator, Untranslatable
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.elementwise import INT32
from torchferry.capture.ops.registry import decomposition, translates

#: For each layer: its operator, where ONNX's gates are among PyTorch's, and further attributes.
_KINDS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


def layers(kind: str, op: GraphBuilder, x: Value, *given: Any) -> list[Value]:
    if isinstance(given[2], bool):
        return _padded_layers(kind, op, x, None, *given)
    batch_sizes, state, *rest = given
    batch = (state[0] if kind == "lstm" else state).dims[1]
    is_used = op.cast(op.Less(op.arange(batch), op.Unsqueeze(batch_sizes, [1])), INT64)
    flat = op.reshape(is_used, [-1])
    rows = op.Gather(x, op.Sub(op.CumSum(flat, op.literal(0)), 1))
    lengths = op.Cast(op.ReduceSum(is_used, [0], keepdims=0), to=INT32)
    y, *final = _padded_layers(kind, op, op.reshape(rows, [*is_used.dims, x.dims[1]]), lengths, state, *rest, False)
    packed = op.Gather(op.reshape(y, [flat.dims[0], y.dims[2]]), op.Gather(op.NonZero(op.cast(flat, BOOL)), 0))
    return [op.with_dims(packed, [x.dims[0], y.dims[2]]), *final]


def _padded_layers(
    kind: str,
    op: GraphBuilder,
    x: Value,
    lengths: Value | None,
    state: Any,
    weights: Sequence[Value],
    biased: bool,
    *options: Any,
) -> list[Value]:
    count, dropout, train, both_ways, batch_first = options
    if dropout and train:
        raise RandomOperator
    op_type, gates, attrs = _KINDS[kind]
    states, ways, each = list(state) if kind == "lstm" else [state], 1 + both_ways, 2 + 2 * biased
    if len(weights) != count * ways * each:
        raise Untranslatable("an LSTM with projections")
    width = states[0].dims[2]
    attrs = {name: value * ways if name == "activations" else value for name, value in attrs.items()}

    def stacked(layer: int, part: int) -> Value:
        own = [weights[(layer * ways + way) * each + part] for way in range(ways)]
        ordered = [
            op.Concat(*(op.slice(w, 0, gate * width, (gate + 1) * width) for gate in gates), axis=0) for w in own
        ]
        return op.Concat(*(op.Unsqueeze(w, [0]) for w in ordered), axis=0)

    x, finals = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, []
    for layer in range(count):
        bias = op.Concat(stacked(layer, 2), stacked(layer, 3), axis=1) if biased else None
        initial = [op.slice(whole, 0, layer * ways, (layer + 1) * ways) for whole in states]
        steps, *final = op.call(
            op_type, x, stacked(layer, 0), stacked(layer, 1), bias, lengths, *initial, hidden_size=width,
            direction="bidirectional" if both_ways else "forward", outputs=1 + len(states), **attrs,
        )  # fmt: skip
        x = op.reshape(op.Transpose(steps, perm=[0, 2, 1, 3]), [*x.dims[:2], ways * width])
        finals.append(final)
    return [op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, *(op.Concat(*each, axis=0) for each in zip(*finals))]


for _kind in _KINDS:
    translates(_kind)(functools.partial(layers, _kind))


@decomposition("_pack_padded_sequence", checked=True)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The first step holds the whole batch, and is written so: the layers take their batch size from there."""
    x, steps = x.transpose(0, 1) if batch_first else x, torch.arange(lengths[0].item())
    is_used = steps[:, None] < lengths
    return x[steps][is_used], torch.cat([torch.tensor([lengths.shape[0]]), is_used.sum(1)[1:]])


def unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, length: Any) -> tuple[Tensor, Tensor]:
    is_used = torch.arange(batch_sizes[0].item()) < pad(batch_sizes, (0, length - batch_sizes.shape[0]))[:, None]
    places = (is_used.flatten().cumsum(0) - 1).view(is_used.shape)
    padded = data[places].masked_fill(~is_used.view(*is_used.shape, *[1] * (data.dim() - 1)), filler)
    return padded.transpose(0, 1) if batch_first else padded, is_used.sum(0)


@decomposition("lstm_cell")
def lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any
) -> tuple[Tensor, Tensor]:
    enter, forget, new, leave = (linear(x, w_x, b_x) + linear(state[0], w_h, b_h)).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


@decomposition("gru_cell")
def gru_cell(x: Tensor, state: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any, b_h: Any) -> Tensor:
    given, kept = linear(x, w_x, b_x).chunk(3, -1), linear(state, w_h, b_h).chunk(3, -1)
    new = torch.tanh(given[2] + torch.sigmoid(given[0] + kept[0]) * kept[2])
    return (state - new) * torch.sigmoid(given[1] + kept[1]) + new
