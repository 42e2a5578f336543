"""The operators behind `quantize_dynamic`: floats go in and come out, and the weights are packed integers.

A linear layer spreads the range of each input over its levels, multiplies integers, and scales the product back.
ONNX's DynamicQuantizeLinear always uses 8 bits, whereas PyTorch mostly uses 7, so the scale is computed by nodes.

A recurrent layer quantizes its whole input sequence at once, but its hidden state anew at each step. ONNX's LSTM and
GRU cannot do that, so it becomes a Loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType
from torch import Tensor
from torch.nn import functional

from torchferry.capture.ir.builder import FLOAT, GraphBuilder
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import recurrent
from torchferry.capture.ops.quantization import Grid, grid_of, quantize
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.capture.ops.repeating import repeat
from torchferry.compat import packed_weights

#: PyTorch's smallest scale, and the one that it gives a tensor of zeros.
_SMALLEST_SCALE = 6.1e-5
_SCALE_OF_ZEROS = 0.1

#: Takes the projections of the input and of the hidden state, and then the states. Returns the next states.
Gates = Callable[..., list[Tensor]]


def dynamic_grid(op: GraphBuilder, x: Value, low: int, high: int, reduce_range: bool) -> Grid:
    """The grid that PyTorch chooses for a tensor. With `reduce_range`, its range takes only half of the levels."""
    first, last = (int(low / 2), int(high / 2)) if reduce_range else (low, high)
    least = op.Min(op.ReduceMin(x, keepdims=0), 0.0)
    width = op.Sub(op.Max(op.ReduceMax(x, keepdims=0), 0.0), least)
    has_width = op.Greater(width, 0.0)
    scale = op.Where(has_width, op.Div(width, last - first), op.literal(_SCALE_OF_ZEROS, FLOAT))
    zero_point = op.Clip(op.Round(op.Sub(first, op.Div(least, scale))), first, last)
    return Grid(op.Max(scale, _SMALLEST_SCALE), zero_point, low, high)


@translates("quantized::linear_dynamic")
def linear(op: GraphBuilder, x: Value, packed: Any, reduce_range: bool) -> Value:
    weight, bias = packed_weights.unpack_linear(packed)
    reduce_range = reduce_range and torch.backends.quantized.engine != "qnnpack"  # QNNPACK ignores it.
    grid = dynamic_grid(op, x, 0, 255, reduce_range)
    levels = op.cast(quantize(op, x, grid), DataType.UINT8)

    weight_grid = grid_of(op, weight)
    weight_levels = np.ascontiguousarray(weight.int_repr().numpy().T)
    weight_zero_point = op.cast(weight_grid.zero_point, DataType.INT8)
    if not reduce_range:  # With 8 bits and signed weights, sums saturate on x86 without VNNI.
        weight_levels = (weight_levels.astype(np.int16) + 128).astype(np.uint8)
        weight_zero_point = op.cast(op.Add(weight_grid.zero_point, 128), DataType.UINT8)

    zero_point = op.cast(grid.zero_point, DataType.UINT8)
    product = op.MatMulInteger(levels, op.constant(weight_levels), zero_point, weight_zero_point)
    y = op.Mul(op.cast(product, FLOAT), op.Mul(grid.scale, weight_grid.scale))
    return y if bias is None else op.Add(y, op.constant(bias.detach().numpy(), is_immutable=False))


@translates("quantized::linear_relu_dynamic")
def linear_relu(op: GraphBuilder, x: Value, packed: Any, reduce_range: bool) -> Value:
    return op.Relu(linear(op, x, packed, reduce_range))


@decomposition("quantized::linear_dynamic_fp16")
def linear_fp16(x: Tensor, packed: Any) -> Tensor:
    """Only the weights were rounded to float16. The arithmetic is in float32."""
    return functional.linear(x, *packed_weights.unpack_linear(packed))


@decomposition("quantized::linear_relu_dynamic_fp16")
def linear_relu_fp16(x: Tensor, packed: Any) -> Tensor:
    return linear_fp16(x, packed).relu()


# Embeddings


@decomposition("quantized::embedding_byte")
def embedding(packed: Any, indices: Tensor, _is_pruned: bool) -> Any:
    """Each row has a scale and a zero point of its own. Only the rows that are looked up become floats."""
    levels, scales, zero_points = packed_weights.unpack_embedding(packed)
    if levels.dim() != 2:  # a table of 4 bits, which this operator misreads
        return NotImplemented
    rows = functional.embedding(indices, levels).float()
    return rows * functional.embedding(indices, scales) + functional.embedding(indices, -zero_points * scales)


@decomposition("quantized::embedding_4bit")
def embedding_4bit(packed: Any, indices: Tensor, _is_pruned: bool) -> Tensor:
    return functional.embedding(indices, packed_weights.embedding_table(packed))


@decomposition("quantized::embedding_bag_byte", "quantized::embedding_bag_4bit")
def embedding_bag(
    packed: Any,
    indices: Tensor,
    offsets: Tensor | None,
    _scale_grad: bool,
    _mode: int,
    is_pruned: bool,
    weights: Tensor | None,
    _mapping: Tensor | None,
    include_last_offset: bool,
) -> Any:
    """PyTorch sums each bag, whatever the mode."""
    if is_pruned:
        return NotImplemented
    table = packed_weights.embedding_table(packed)
    return functional.embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=include_last_offset
    )


# Recurrent layers


def _lstm_gates(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _gru_gates(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    reset_x, update_x, candidate_x = from_input.chunk(3, -1)
    reset_h, update_h, candidate_h = from_hidden.chunk(3, -1)
    candidate = torch.tanh(candidate_x + torch.sigmoid(reset_x + reset_h) * candidate_h)
    return [(hidden - candidate) * torch.sigmoid(update_x + update_h) + candidate]


def _project(x: Tensor, packed: Any, reduce_range: bool) -> Tensor:
    weight, _ = packed_weights.unpack_linear(packed)
    if weight.is_quantized:
        return torch.ops.quantized.linear_dynamic(x, packed, reduce_range)
    return linear_fp16(x, packed)


def _cell(gates: Gates, x: Tensor, state: Any, input_weights: Any, hidden_weights: Any, *_: Any) -> Any:
    """A cell always uses 7 bits. The biases that follow are in the packed weights too."""
    states = [state] if isinstance(state, Tensor) else state
    states = gates(_project(x, input_weights, True), _project(states[0], hidden_weights, True), *states)
    return states[0] if isinstance(state, Tensor) else tuple(states)


def _direction(
    gates: Gates, x: Tensor, is_valid: Tensor | None, states: list[Tensor], parameters: Any, is_reversed: bool
) -> Sequence[Tensor]:
    """Returns the output and the final states. `x` is [time, batch, features], and `is_valid` [time, batch, 1].

    Every range includes zero, so padding that is zero has no effect on a scale.
    """
    input_weights, hidden_weights, reduce_range = packed_weights.unpack_cell(parameters)
    valid_steps = x if is_valid is None else x * is_valid
    from_input = _project(valid_steps, input_weights, reduce_range)
    length = x.shape[0]

    def step(index: Tensor, output: Tensor, *old: Tensor) -> list[Tensor]:
        position = length - 1 - index if is_reversed else index
        time = position.view(1)
        hidden = old[0]
        is_active = None
        if is_valid is not None:
            is_active = is_valid.index_select(0, time)[0]
            hidden = hidden * is_active
        new = gates(from_input.index_select(0, time)[0], _project(hidden, hidden_weights, reduce_range), *old)
        if is_active is not None:
            new = [torch.where(is_active, after, before) for after, before in zip(new, old)]
        return [output.index_put((time,), new[0][None]), *new]

    return repeat(length, step, x.new_zeros(length, x.shape[1], states[0].shape[1]), *states)


def _padded_layers(
    gates: Gates, x: Tensor, is_valid: Tensor | None, state: Any, parameters: Sequence[Any], bidirectional: bool
) -> list[Tensor]:
    states = [state] if isinstance(state, Tensor) else state
    directions = 2 if bidirectional else 1
    final_states = []
    for first in range(0, len(parameters), directions):
        outputs = []
        for index in range(first, first + directions):
            initial = [each[index] for each in states]
            output, *final = _direction(gates, x, is_valid, initial, parameters[index], is_reversed=index > first)
            outputs.append(output)
            final_states.append(final)
        x = torch.cat(outputs, 2)
    return [x, *(torch.stack(each) for each in zip(*final_states))]


def _layers(gates: Gates, x: Tensor, *args: Any, **_: Any) -> Any:
    """The overload for a packed batch has `batch_sizes` in front of `args`, and no `batch_first` at their end."""
    is_padded = isinstance(args[2], bool)  # That is where the padded overload has `has_biases`.
    state, parameters, _has_biases, _count, dropout, train, bidirectional = args[:7] if is_padded else args[1:]
    if dropout and train:
        return NotImplemented
    if is_padded:
        batch_first = args[7]
        if batch_first:
            x = x.transpose(0, 1)
        y, *states = _padded_layers(gates, x, None, state, parameters, bidirectional)
        if batch_first:
            y = y.transpose(0, 1)
        return y, *states

    batch_sizes = args[0]
    padded, _lengths = recurrent.pad_packed_sequence(x, batch_sizes, False, 0.0, batch_sizes.shape[0])
    is_valid = torch.arange(padded.shape[1]) < batch_sizes[:, None]
    y, *states = _padded_layers(gates, padded, is_valid[:, :, None], state, parameters, bidirectional)
    return y[is_valid], *states


decomposition("quantized_lstm")(functools.partial(_layers, _lstm_gates))
decomposition("quantized_gru")(functools.partial(_layers, _gru_gates))

_CELLS: dict[str, Gates] = {
    "lstm": _lstm_gates,
    "gru": _gru_gates,
    "rnn_tanh": lambda from_input, from_hidden, _: [torch.tanh(from_input + from_hidden)],
    "rnn_relu": lambda from_input, from_hidden, _: [torch.relu(from_input + from_hidden)],
}
for _name, _gates in _CELLS.items():
    decomposition(f"quantized::quantized_{_name}_cell_dynamic")(functools.partial(_cell, _gates))
