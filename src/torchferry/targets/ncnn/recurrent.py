"""The rule for RNN, GRU and LSTM, in the forms that PyTorch has.

ONNX's tensors have the batch in the middle, and ncnn's have none:

    x [steps, batch, inputs]                      [steps, inputs]
    y [steps, directions, batch, hidden]          [steps, directions * hidden]
    a state [directions, batch, hidden]           [directions, hidden]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchferry.lower.builder import NoEquivalent
from torchferry.targets.ncnn import batch, tensors
from torchferry.targets.ncnn.network import Network, rules
from torchferry.targets.ncnn.tensors import BatchPosition, Operand, Tensor

_DIRECTIONS = {"forward": 0, "reverse": 1, "bidirectional": 2}
#: ncnn's gates, as indices of ONNX's. Those are (update, reset, new) and (input, output, forget, cell).
_GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 1, 3]}


@rules(*_GATE_ORDERS)
def recurrent(
    net: Network,
    x: Operand,
    input_weight: Operand,
    state_weight: Operand,
    bias: Operand | None = None,
    lengths: None = None,
    *initial_states: Operand | None,
    direction: str = "forward",
    **_: Any,
) -> Sequence[Tensor]:
    directions, _rows, hidden = state_weight.shape
    state_count = 2 if net.op_type == "LSTM" else 1
    given = [*initial_states, None, None][:state_count]
    states = [np.zeros((directions, 1, hidden), np.float32) if state is None else state for state in given]
    position = batch.common_position([x, *states])
    sequence, *states_for_one = (batch.for_one_element(net, each, position) for each in (x, *states))
    for each in (sequence, *states_for_one):
        batch.require_apart(each, [0, 2])
    steps, count, inputs = sequence.shape
    if count != 1:
        raise NoEquivalent("it takes one sequence for each element of the batch")

    blobs = [tensors.view(net, sequence.blob, (steps, inputs))]
    blobs += [tensors.view(net, state.blob, (directions, hidden)) for state in states_for_one]
    shapes = [(steps, directions * hidden)] + [(directions, hidden)] * state_count
    weights = _weights(net.op_type, input_weight, state_weight, bias)
    parameters = {"num_output": hidden, "weight_data_size": weights[0].size, "direction": _DIRECTIONS[direction]}
    y, *last_states = net.add_with_results(net.op_type, blobs, shapes, weights, **parameters)
    results = [Tensor(y, (steps, directions, 1, hidden), position and BatchPosition(2))]
    return results + [Tensor(state, (directions, 1, hidden), position) for state in last_states]


def _weights(op_type: str, input_weight: Operand, state_weight: Operand, bias: Operand | None) -> list[np.ndarray]:
    """Returns the weights for the input, the biases, and the weights for the state."""
    if isinstance(input_weight, Tensor) or isinstance(state_weight, Tensor) or isinstance(bias, Tensor):
        raise NoEquivalent("its weights must be constants")
    directions, rows, hidden = state_weight.shape
    order = _GATE_ORDERS[op_type]

    def by_gate(weight: np.ndarray) -> np.ndarray:
        return weight.reshape(directions, len(order), hidden, -1)[:, order]

    both_biases = np.zeros((directions, 2 * rows)) if bias is None else bias
    input_bias, state_bias = map(by_gate, np.split(both_biases, 2, axis=1))
    biases = input_bias + state_bias
    if op_type == "GRU":  # The reset gate multiplies only one of the new gate's two.
        biases = np.concatenate([biases[:, :2], input_bias[:, 2:], state_bias[:, 2:]], axis=1)
    return [by_gate(input_weight), biases, by_gate(state_weight)]
