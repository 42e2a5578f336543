"""Recurrent layers and cells, and packed sequences.

A stack of PyTorch layers becomes one ONNX LSTM, GRU or RNN node for each layer. ONNX orders the gates differently, and
stacks the two directions in one tensor, so the weights are rearranged.

ONNX has no packed sequences: it takes a padded batch and the lengths. A packed batch is converted to that and back with
a [time, batch] mask. For sequences of the lengths [3, 1], `batch_sizes` is [2, 1, 1] and the mask is
[[1, 1], [1, 0], [1, 0]]. The packed rows are the mask's true elements in order, so its running count indexes them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from torchferry.capture.ir.builder import BOOL, INT64, GraphBuilder, RandomOperator, Untranslatable
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.constraints import require_equal
from torchferry.capture.ops.elementwise import INT32
from torchferry.capture.ops.registry import as_list, decomposition, translates
from torchferry.capture.symbolic.sym_node import hint


@dataclass(frozen=True)
class _Kind:
    """How one kind of recurrent layer is written in ONNX."""

    op_type: str
    #: For each of ONNX's gates, its position among PyTorch's.
    gate_order: tuple[int, ...]
    #: These two are ONNX's attributes, and None leaves one at its default.
    linear_before_reset: int | None = None
    activation: str | None = None


_KINDS = {
    "lstm": _Kind("LSTM", (0, 3, 1, 2)),
    "gru": _Kind("GRU", (1, 0, 2), linear_before_reset=1),
    "rnn_tanh": _Kind("RNN", (0,)),
    "rnn_relu": _Kind("RNN", (0,), activation="Relu"),
}

# The order of PyTorch's parameters for one direction of one layer.
_INPUT_WEIGHT, _HIDDEN_WEIGHT, _INPUT_BIAS, _HIDDEN_BIAS = range(4)


class _Stack(NamedTuple):
    """The arguments that describe a stack of layers, in the order in which the aten operators take them."""

    #: The initial hidden state. For an LSTM, it is a list of that and the initial cell state.
    state: Value | Sequence[Value]
    parameters: Sequence[Value]
    has_biases: bool
    layer_count: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False

    @property
    def states(self) -> list[Value]:
        return as_list(self.state)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def parameters_per_direction(self) -> int:
        return 4 if self.has_biases else 2

    @property
    def hidden_size(self) -> int:
        return self.states[0].dims[2]


def recurrent_layers(kind: _Kind, op: GraphBuilder, x: Value, *args: Any) -> list[Value]:
    """Returns the output and the final states. The overload for a packed batch has `batch_sizes` in front of `args`."""
    is_padded = isinstance(args[2], bool)  # That is where the padded overload has `has_biases`.
    if is_padded:
        return _padded_layers(kind, op, x, None, _Stack(*args))
    return _packed_layers(kind, op, x, args[0], _Stack(*args[1:]))


for _name, _kind in _KINDS.items():
    translates(_name)(functools.partial(recurrent_layers, _kind))


def _packed_layers(kind: _Kind, op: GraphBuilder, x: Value, batch_sizes: Value, stack: _Stack) -> list[Value]:
    batch = stack.states[0].dims[1]
    mask = op.cast(op.Less(op.arange(batch), op.Unsqueeze(batch_sizes, [1])), INT64)
    flat_mask = op.reshape(mask, [-1])
    # A padding position repeats the row before it, which the layer ignores.
    rows = op.Gather(x, op.Sub(op.CumSum(flat_mask, op.literal(0)), 1))
    lengths = op.Cast(op.ReduceSum(mask, [0], keepdims=0), to=INT32)
    padded = op.reshape(rows, [*mask.dims, x.dims[1]])

    y, *final_states = _padded_layers(kind, op, padded, lengths, stack)

    features = y.dims[2]
    output_rows = op.reshape(y, [flat_mask.dims[0], features])
    used_rows = op.Gather(op.NonZero(op.cast(flat_mask, BOOL)), 0)
    packed = op.Gather(output_rows, used_rows)
    return [op.with_dims(packed, [x.dims[0], features]), *final_states]


def _padded_layers(kind: _Kind, op: GraphBuilder, x: Value, lengths: Value | None, stack: _Stack) -> list[Value]:
    if stack.dropout and stack.train:
        raise RandomOperator
    if len(stack.parameters) != stack.layer_count * stack.directions * stack.parameters_per_direction:
        raise Untranslatable("an LSTM with projections")
    if stack.batch_first:
        x = op.Transpose(x, perm=[1, 0, 2])
    states_by_layer = []
    for layer in range(stack.layer_count):
        x, *states = _one_layer(kind, op, x, lengths, stack, layer)
        states_by_layer.append(states)
    if stack.batch_first:
        x = op.Transpose(x, perm=[1, 0, 2])
    final_states = [op.Concat(*layers, axis=0) for layers in zip(*states_by_layer)]
    return [x, *final_states]


def _one_layer(
    kind: _Kind, op: GraphBuilder, x: Value, lengths: Value | None, stack: _Stack, layer: int
) -> list[Value]:
    """Takes x as [time, batch, features], and returns the output in that layout, followed by the final states."""
    parameter = functools.partial(_onnx_parameter, kind, op, stack, layer)
    directions = stack.directions
    bias = None
    if stack.has_biases:
        bias = op.Concat(parameter(_INPUT_BIAS), parameter(_HIDDEN_BIAS), axis=1)
    initial_states = [op.slice(state, 0, layer * directions, (layer + 1) * directions) for state in stack.states]
    y, *final_states = op.call(
        kind.op_type,
        x,
        parameter(_INPUT_WEIGHT),
        parameter(_HIDDEN_WEIGHT),
        bias,
        lengths,
        *initial_states,
        hidden_size=stack.hidden_size,
        direction="bidirectional" if stack.bidirectional else "forward",
        linear_before_reset=kind.linear_before_reset,
        activations=[kind.activation] * directions if kind.activation else None,
        outputs=1 + len(initial_states),
    )
    # ONNX gives [time, direction, batch, hidden], and PyTorch joins the directions along the last axis.
    y = op.reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [*x.dims[:2], directions * stack.hidden_size])
    return [y, *final_states]


def _onnx_parameter(kind: _Kind, op: GraphBuilder, stack: _Stack, layer: int, which: int) -> Value:
    """Returns one weight or bias of a layer, with its gates in ONNX's order and its directions stacked."""
    size = stack.hidden_size
    reordered = []
    for direction in range(stack.directions):
        first = (layer * stack.directions + direction) * stack.parameters_per_direction
        parameter = stack.parameters[first + which]
        gates = [op.slice(parameter, 0, gate * size, (gate + 1) * size) for gate in kind.gate_order]
        reordered.append(op.Concat(*gates, axis=0))
    return op.Concat(*(op.Unsqueeze(parameter, [0]) for parameter in reordered), axis=0)


@decomposition("_pack_padded_sequence", checked=True)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Returns the packed rows and `batch_sizes`. The lengths are in descending order."""
    if batch_first:
        x = x.transpose(0, 1)
    times = torch.arange(lengths[0].item())
    mask = times[:, None] < lengths
    rows = x[times][mask]
    # PyTorch's layers read their batch size from `batch_sizes[0]`. That is always the whole batch, and is written as
    # such, so that it stays a size and does not become data-dependent.
    batch_sizes = torch.cat([torch.tensor([lengths.shape[0]]), mask.sum(1)[1:]])
    return rows, batch_sizes


def pad_packed_sequence(
    rows: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Any
) -> tuple[Tensor, Tensor]:
    """Returns the padded batch and the lengths. The function mode calls this in place of `_pad_packed_sequence`."""
    sequences = torch.arange(batch_sizes[0].item())
    mask = sequences < pad(batch_sizes, (0, total_length - batch_sizes.shape[0]))[:, None]
    row_indices = (mask.flatten().cumsum(0) - 1).view(mask.shape)
    feature_axes = [1] * (rows.dim() - 1)
    padded = rows[row_indices].masked_fill(~mask.view(*mask.shape, *feature_axes), padding_value)
    if batch_first:
        padded = padded.transpose(0, 1)
    return padded, mask.sum(0)


def _require_states_fit(x: Tensor, states: Sequence[Tensor], w_hh: Tensor) -> bool:
    """Notes that each state of a cell must be [batch, hidden], and returns whether that holds in this run.

    PyTorch checks it, whereas the cell's arithmetic would broadcast a size of 1. Where it does not hold, the cell
    declines, so that the real operator raises.
    """
    wanted = [x.shape[0], w_hh.shape[1]]
    for state in states:
        require_equal(state.shape[:2], wanted)
        if list(map(hint, state.shape[:2])) != list(map(hint, wanted)):
            return False
    return True


@decomposition("lstm_cell")
def lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    if not _require_states_fit(x, state, w_hh):
        return NotImplemented
    hidden, cell = state
    gates = linear(x, w_ih, b_ih) + linear(hidden, w_hh, b_hh)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


@decomposition("gru_cell")
def gru_cell(x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    if not _require_states_fit(x, [hidden], w_hh):
        return NotImplemented
    reset_x, update_x, candidate_x = linear(x, w_ih, b_ih).chunk(3, -1)
    reset_h, update_h, candidate_h = linear(hidden, w_hh, b_hh).chunk(3, -1)
    candidate = torch.tanh(candidate_x + torch.sigmoid(reset_x + reset_h) * candidate_h)
    return (hidden - candidate) * torch.sigmoid(update_x + update_h) + candidate


def rnn_cell(
    activation: Callable[[Tensor], Tensor], x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> Any:
    if not _require_states_fit(x, [hidden], w_hh):
        return NotImplemented
    return activation(linear(hidden, w_hh, b_hh) + linear(x, w_ih, b_ih))


decomposition("rnn_tanh_cell")(functools.partial(rnn_cell, torch.tanh))
decomposition("rnn_relu_cell")(functools.partial(rnn_cell, torch.relu))
