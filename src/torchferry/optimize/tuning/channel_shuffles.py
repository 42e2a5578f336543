"""Removes channel shuffles, by giving each convolution its channels straight from the layers that made them.

A ShuffleNet block copies all its channels three times: it joins two halves, interleaves them, and splits them again.
Yet a convolution takes its input channels in any order, if its weights are in that order too:

    kept, x = Split(shuffle(Concat(a, b)))            a0, a1 = Split(a)
    y = Conv(x, W)                            ->      b0, b1 = Split(b)
                                                      y = Conv(Concat(a1, b1), W[:, order])

Here `a0` and `b0` wait for the later blocks that read `kept`. A *route* lists, for each channel of a value, the tensor
and the channel that it is a copy of. A value is *bypassed* if only convolutions and other bypassed values need it.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Builder, Value, constant_value, shape_of
from torchferry.graph.operators import attribute_values, given_inputs
from torchferry.optimize import convolutions
from torchferry.optimize.convolutions import channels_of
from torchferry.optimize.patterns import is_private, made_by, nodes_of

#: Swaps the two axes into which a shuffle has split the channels.
_SHUFFLE_PERM = [0, 2, 1, 3, 4]
#: A Concat of many thin pieces is slower than the copies that it replaces. ShuffleNet V2 needs up to nine.
_MOST_PIECES = 16


class _Copy(NamedTuple):
    """A value whose channels are `Concat(*inputs)[:, channels]`."""

    inputs: list[Value]
    channels: list[int]
    #: The node that reads the inputs.
    reader: ir.Node
    is_shuffle: bool = False


class _Channel(NamedTuple):
    """One entry of a route: the tensor that really holds a channel, and where."""

    source: Value
    position: int


class _Piece(NamedTuple):
    """Channels that lie side by side in their source."""

    source: Value
    start: int
    stop: int


class _Rewiring(NamedTuple):
    """The new input of a convolution: its pieces, and for each channel of those, the position that it had before."""

    conv: ir.Node
    pieces: list[_Piece]
    order: list[int]


def remove_channel_shuffles(model: ir.Model) -> None:
    if not any(map(_as_shuffle, nodes_of(model, "Reshape"))):
        return
    for graph in (model.graph, *model.graph.subgraphs()):
        copies = {value: copy for node in graph for value, copy in _copies(node)}
        rewirings = _plan(graph, _shuffled_routes(_bypassed(copies)))
        if all(len(rewiring.pieces) <= _MOST_PIECES for rewiring in rewirings):
            _rewire(rewirings)


def _copies(node: Any) -> list[tuple[Value, _Copy]]:
    """The outputs of a node, if all it does is to copy whole channels."""
    if node.op_type == "Reshape":
        shuffle = _as_shuffle(node)
        return [(node.outputs[0], shuffle)] if shuffle else []
    if node.op_type not in ("Concat", "Split") or node.attributes.get_int("axis") != 1:
        return []
    inputs = list(node.inputs if node.op_type == "Concat" else node.inputs[:1])
    if not all(map(channels_of, [*inputs, *node.outputs])):
        return []
    if node.op_type == "Split" and any(constant_value(sizes) is None for sizes in given_inputs(node)[1:]):
        return []
    copies = []
    start = 0
    for output in node.outputs:
        stop = start + output.shape[1]
        copies.append((output, _Copy(inputs, list(range(start, stop)), node)))
        start = stop
    return copies


def _as_shuffle(reshape: Any) -> _Copy | None:
    """Matches `x.view(n, groups, -1, h, w).transpose(1, 2).reshape(x.shape)` at its last node."""
    transpose = made_by(reshape.inputs[0], "Transpose")
    if not transpose or attribute_values(transpose).get("perm") != _SHUFFLE_PERM:
        return None
    grouping = made_by(transpose.inputs[0], "Reshape")
    if not grouping:
        return None
    if not convolutions.only_reader(grouping.outputs[0]) or not convolutions.only_reader(transpose.outputs[0]):
        return None
    x = grouping.inputs[0]
    shape = shape_of(x)
    grouped_shape = shape_of(grouping.outputs[0])
    if not shape or not grouped_shape or None in shape or shape != shape_of(reshape.outputs[0]):
        return None
    batch, groups, width = grouped_shape[:3]
    if batch != shape[0] or not isinstance(groups, int) or not isinstance(width, int):
        return None
    if groups * width != channels_of(x):
        return None
    channels = np.arange(groups * width).reshape(groups, width).T.reshape(-1)
    return _Copy([x], channels.tolist(), grouping, is_shuffle=True)


def _bypassed(copies: dict[Value, _Copy]) -> dict[Value, _Copy]:
    """Those of the copies that no node would need, once the convolutions read from the sources."""
    results_of = collections.defaultdict(list)
    for value, copy in copies.items():
        results_of[copy.reader].append(value)
    bypassed: set[Value] = set()

    def can_do_without(reader: ir.Node) -> bool:
        if reader in results_of:
            return bypassed.issuperset(results_of[reader])
        return _layers_to_reorder(reader) is not None

    for value in reversed(copies):
        readers = value.consumers()
        is_local = not value.is_graph_output() and all(reader.graph is value.graph for reader in readers)
        if is_local and all(map(can_do_without, readers)):
            bypassed.add(value)
    # A Split that stays for one of its results gives the others at no further cost.
    return {value: copy for value, copy in copies.items() if bypassed.issuperset(results_of[copy.reader])}


def _layers_to_reorder(conv: Any) -> list[Any] | None:
    """The layers whose weights follow the order of a convolution's input: any depthwise ones, and then a dense one."""
    if not convolutions.is_plain_conv(conv):
        return None
    groups = conv.attributes.get_int("group", 1)
    if groups == 1:
        return [conv]
    if tuple(conv.inputs[1].shape[:2]) != (groups, 1):
        return None
    [result] = conv.outputs
    if not is_private(result):
        return None
    [next_layer] = [reader for reader in result.consumers() if reader.op_type != "Shape"]
    later = _layers_to_reorder(next_layer)
    return None if later is None else [conv, *later]


def _shuffled_routes(bypassed: dict[Value, _Copy]) -> dict[Value, list[_Channel]]:
    """The routes of the bypassed values that a shuffle leads to."""
    routes: dict[Value, list[_Channel]] = {}
    shuffled: dict[Value, list[_Channel]] = {}
    for value, copy in bypassed.items():
        joined: list[_Channel] = []
        for x in copy.inputs:
            joined += routes.get(x) or [_Channel(x, position) for position in range(channels_of(x) or 0)]
        routes[value] = [joined[channel] for channel in copy.channels]
        if copy.is_shuffle or any(x in shuffled for x in copy.inputs):
            shuffled[value] = routes[value]
    return shuffled


def _plan(graph: ir.Graph, routes: dict[Value, list[_Channel]]) -> list[_Rewiring]:
    rewirings = []
    for node in graph:
        if node.op_type == "Conv" and node.inputs[0] in routes:
            rewirings.append(_Rewiring(node, *_in_pieces(routes[node.inputs[0]])))
    return rewirings


def _in_pieces(route: list[_Channel]) -> tuple[list[_Piece], list[int]]:
    """Sorts the channels by their source, and joins neighbours."""
    sources = dict.fromkeys(channel.source for channel in route)
    ranks = {source: rank for rank, source in enumerate(sources)}
    order = sorted(range(len(route)), key=lambda index: (ranks[route[index].source], route[index].position))
    pieces: list[_Piece] = []
    for source, position in (route[index] for index in order):
        if pieces and pieces[-1].source is source and pieces[-1].stop == position:
            pieces[-1] = pieces[-1]._replace(stop=position + 1)
        else:
            pieces.append(_Piece(source, position, position + 1))
    return pieces, order


def _rewire(rewirings: list[_Rewiring]) -> None:
    """Splits each source once, at every channel where some convolution's piece of it starts or stops."""
    cuts: dict[Value, set[int]] = {}
    for rewiring in rewirings:
        for source, start, stop in rewiring.pieces:
            cuts.setdefault(source, {0, channels_of(source) or 0}).update((start, stop))
    parts: dict[Value, dict[int, Value]] = {}
    joined: dict[tuple[_Piece, ...], Value] = {}
    for conv, pieces, order in rewirings:
        op = Builder(conv)
        operands = []
        for source, start, stop in pieces:
            if source not in parts:
                parts[source] = _split(op, source, sorted(cuts[source]))
            operands += [part for first, part in parts[source].items() if start <= first < stop]
        if tuple(pieces) not in joined:
            joined[tuple(pieces)] = op.Concat(*operands, axis=1) if len(operands) > 1 else operands[0]
        conv.replace_input_with(0, joined[tuple(pieces)])
        _reorder_weights(conv, order)


def _split(op: Builder, source: Value, cuts: list[int]) -> dict[int, Value]:
    """The parts between the cuts, by their first channel."""
    if len(cuts) == 2:
        return {0: source}
    widths = [stop - start for start, stop in itertools.pairwise(cuts)]
    return dict(zip(cuts, op.Split(source, widths, axis=1, outputs=len(widths))))


def _reorder_weights(conv: ir.Node, order: list[int]) -> None:
    *depthwise_layers, dense = _layers_to_reorder(conv) or []
    for layer in depthwise_layers:
        for index, old in enumerate(given_inputs(layer)[1:], 1):
            array: Any = constant_value(old)
            layer.replace_input_with(index, convolutions.in_place_of(old, array[order]))
        # The result has its channels in a new order, so it must not be taken for the tensor of that name.
        layer.outputs[0].name = None
    reordered = convolutions.weights_of(dense).take(order, axis=1)
    dense.replace_input_with(1, convolutions.in_place_of(dense.inputs[1], reordered))
