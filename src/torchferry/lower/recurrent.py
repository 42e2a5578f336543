"""Writes RNN, GRU and LSTM as loops, for engines that lack them.

Each direction becomes one Loop over time. The input's share of the gates does not depend on the state, so it is
computed for all time steps in front of the loop. For a plain RNN:

    input_gates = x @ W.T + Wb
    for t in range(len(x)):
        h = tanh(input_gates[t] + h @ R.T + Rb)

A sequence that is shorter than the batch's longest keeps its state past its end, and its outputs there are zero.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import DataType

from torchferry.graph.builder import Value
from torchferry.lower.builder import LoweringBuilder
from torchferry.lower.registry import decomposes
from torchferry.lower.slicing import flip

#: The activations of one direction, unless the node names its own.
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}

#: For each value of `direction`, whether each of its passes runs backward in time.
_RUNS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

#: The inputs that have a batch axis for `layout` to move: X, initial_h and initial_c.
_BATCHED_INPUTS = (0, 5, 6)


@decomposes("RNN", "GRU", "LSTM", before=14)
def batch_first_as_time_first(
    op: LoweringBuilder, *inputs: Value | None, layout: int = 0, **attrs: Any
) -> list[Value] | None:
    """Removes `layout=1`, which came with opset 14. This rule must be tried before the next, which ignores `layout`."""
    if not layout:
        return None
    time_first = list(inputs)
    for index, x in enumerate(inputs):
        if x is not None and index in _BATCHED_INPUTS:
            time_first[index] = op.Transpose(x, perm=[1, 0, 2])
    sequence, *states = op.call(op.op_type, *time_first, outputs=max(op.output_count, 2), **attrs)
    sequence = op.Transpose(sequence, perm=[2, 0, 1, 3])
    return [sequence, *(op.Transpose(state, perm=[1, 0, 2]) for state in states)]


@decomposes("RNN", "GRU", "LSTM")
def recurrent_as_loops(
    op: LoweringBuilder,
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str = "forward",
    **attrs: Any,
) -> list[Value] | None:
    if attrs.keys() & {"clip", "activation_alpha", "activation_beta"} or attrs.get("input_forget"):
        return None
    defaults = _DEFAULT_ACTIVATIONS[op.op_type]
    activations = attrs.get("activations") or defaults * 2
    linear_before_reset = bool(attrs.get("linear_before_reset"))

    outputs_by_direction = []
    for index, is_backward in enumerate(_RUNS_BACKWARD[direction]):
        parameters = _Parameters(
            weight=op.take(weight, index),
            recurrence=op.take(recurrence, index),
            bias=_take_optional(op, bias, index),
            initial_h=_take_optional(op, initial_h, index),
            initial_c=_take_optional(op, initial_c, index),
            peepholes=_take_optional(op, peepholes, index),
            activations=activations[index * len(defaults) :],
            linear_before_reset=linear_before_reset,
        )
        outputs_by_direction.append(_run_direction(op, x, lengths, parameters, is_backward))

    # The axis for the direction is the second of the output sequence, and the first of each final state.
    sequences, *final_states = zip(*outputs_by_direction)
    return [_stack(op, sequences, axis=1), *(_stack(op, states, axis=0) for states in final_states)]


@dataclass
class _Parameters:
    """The inputs and attributes of a recurrent node that belong to one direction."""

    weight: Value
    recurrence: Value
    #: The bias of the input's gates, followed by that of the state's.
    bias: Value | None
    initial_h: Value | None
    initial_c: Value | None
    peepholes: Value | None
    #: Operator names. The first is for the gates, the second for the candidate state, and the third for LSTM's output.
    activations: Sequence[str]
    linear_before_reset: bool


def _take_optional(op: LoweringBuilder, x: Value | None, index: int) -> Value | None:
    return None if x is None else op.take(x, index)


def _stack(op: LoweringBuilder, parts: Sequence[Value], axis: int) -> Value:
    return op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis)


def _run_direction(
    op: LoweringBuilder, x: Value, lengths: Value | None, parameters: _Parameters, is_backward: bool
) -> list[Value]:
    """Writes the Loop of one direction. Returns the output sequence, followed by the final states."""
    input_bias = None
    hidden_bias = None
    if parameters.bias is not None:
        input_bias, hidden_bias = op.Split(parameters.bias, num_outputs=2, outputs=2)
    state_shape = op.shape(op.size(x, 1), op.size(parameters.recurrence, 1))
    zeros = op.cast(op.Expand(np.float32(0), state_shape), x.dtype)
    initial_states = [parameters.initial_h or zeros]
    if op.op_type == "LSTM":
        initial_states.append(parameters.initial_c or zeros)

    input_gates = _linear(op, x, parameters.weight, input_bias)
    cell = _Cell(op.op_type, parameters, hidden_bias)
    body = functools.partial(_loop_body, cell=cell, input_gates=input_gates, lengths=lengths, is_backward=is_backward)
    *final_states, sequence = op.loop(op.size(x, 0), initial_states, body)
    if is_backward:
        sequence = flip(op, sequence, axis=0)
    return [sequence, *final_states]


def _loop_body(
    op: LoweringBuilder,
    iteration: Value,
    *states: Value,
    cell: _Cell,
    input_gates: Value,
    lengths: Value | None,
    is_backward: bool,
) -> list[Value]:
    """Returns the next states, followed by the output of this time step."""
    time = iteration
    if is_backward:
        last_time = op.Squeeze(op.Sub(op.size(input_gates, 0), 1), [0])
        time = op.Sub(last_time, iteration)
    next_states = cell.step(op, op.take(input_gates, time), *states)
    output = next_states[0]
    if lengths is not None:
        is_active = op.Less(time, op.Unsqueeze(op.cast(lengths, DataType.INT64), [1]))
        next_states = [op.Where(is_active, new, old) for new, old in zip(next_states, states)]
        output = op.Where(is_active, output, 0.0)
    return [*next_states, output]


@dataclass
class _Cell:
    """Writes one time step of one direction, by the equations of the ONNX specification."""

    op_type: str
    parameters: _Parameters
    hidden_bias: Value | None

    def step(self, op: LoweringBuilder, input_gates: Value, *states: Value) -> list[Value]:
        """Computes the next states from the input's share of the gates and the states so far: h, and for LSTM, c."""
        hidden_gates = self._hidden_gates(op, states[0])
        if self.op_type == "GRU":
            return self._gru(op, input_gates, hidden_gates, states[0])
        gates = op.Add(input_gates, hidden_gates)
        if self.op_type == "LSTM":
            return self._lstm(op, gates, states[1])
        return [op.call(self.parameters.activations[0], gates)]

    def _hidden_gates(self, op: LoweringBuilder, h: Value) -> Value:
        return _linear(op, h, self.parameters.recurrence, self.hidden_bias)

    def _gru(self, op: LoweringBuilder, input_gates: Value, hidden_gates: Value, h: Value) -> list[Value]:
        gate_activation, candidate_activation, *_ = self.parameters.activations
        input_update, input_reset, input_candidate = _split_gates(op, input_gates, 3)
        hidden_update, hidden_reset, hidden_candidate = _split_gates(op, hidden_gates, 3)
        update = op.call(gate_activation, op.Add(input_update, hidden_update))
        reset = op.call(gate_activation, op.Add(input_reset, hidden_reset))
        if self.parameters.linear_before_reset:
            hidden_candidate = op.Mul(reset, hidden_candidate)
        else:
            hidden_candidate = _split_gates(op, self._hidden_gates(op, op.Mul(reset, h)), 3)[2]
        candidate_share = op.Sub(1.0, update)
        candidate = op.call(candidate_activation, op.Add(input_candidate, hidden_candidate))
        return [op.Add(op.Mul(candidate_share, candidate), op.Mul(update, h))]

    def _lstm(self, op: LoweringBuilder, gates: Value, c: Value) -> list[Value]:
        gate_activation, candidate_activation, output_activation, *_ = self.parameters.activations
        peepholes = self.parameters.peepholes
        # ONNX orders the gates, and their peepholes, as input, output and forget. The candidate state comes last.
        parts = _split_gates(op, gates, 4)

        def gate(name: str, cell_state: Value) -> Value:
            index = ("input", "output", "forget").index(name)
            x = parts[index]
            if peepholes is not None:
                x = op.Add(x, op.Mul(_split_gates(op, peepholes, 3)[index], cell_state))
            return op.call(gate_activation, x)

        kept = op.Mul(gate("forget", c), c)
        added = op.Mul(gate("input", c), op.call(candidate_activation, parts[3]))
        next_c = op.Add(kept, added)
        next_h = op.Mul(gate("output", next_c), op.call(output_activation, next_c))
        return [next_h, next_c]


def _linear(op: LoweringBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    product = op.MatMul(x, op.Transpose(weight, perm=[1, 0]))
    return product if bias is None else op.Add(product, bias)


def _split_gates(op: LoweringBuilder, gates: Value, count: int) -> Sequence[Value]:
    return op.Split(gates, num_outputs=count, axis=-1, outputs=count)
