"""Lists the contents of a pair of Caffe2 nets, without Caffe2 and without loading the weights."""

from __future__ import annotations

import math

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.core.protobuf_wire import Message, fields, parse, text, texts
from torchferry.targets.listing import Listing, named

# Field numbers from caffe2.proto, each named after its message and its field.
_NET_OP = 2
_NET_ARG = 6
_NET_EXTERNAL_INPUT = 7
_NET_EXTERNAL_OUTPUT = 8
_OPERATOR_INPUT = 1
_OPERATOR_OUTPUT = 2
_OPERATOR_NAME = 3
_OPERATOR_TYPE = 4
_OPERATOR_ARG = 5
_OPERATOR_DEBUG_INFO = 10
_ARGUMENT_STRING = 4
_ARGUMENT_INTS = 6


def read(init: memoryview, predict: memoryview) -> Listing:
    """The inputs are the external inputs that the init net does not fill. If it fills all, the first is the input."""
    net = parse(predict)
    weights = _weights(parse(init))
    external_inputs = texts(net[_NET_EXTERNAL_INPUT])
    unfilled = [name for name in external_inputs if name not in weights]
    metadata = text(_find_argument(net[_NET_ARG], METADATA_KEY)[_ARGUMENT_STRING])
    return Listing(
        inputs=named(unfilled or external_inputs[:1]),
        outputs=named(texts(net[_NET_EXTERNAL_OUTPUT])),
        nodes=[_node(parse(operator), weights) for operator in net[_NET_OP]],
        parameters=sum(_element_count(weight) for weight in weights.values()),
        metadata=metadata or None,
    )


def _weights(init: Message) -> dict[str, Port]:
    """Returns the blobs that the init net fills. In place of a dtype, each has the operator that fills it."""
    weights = {}
    for fill in map(parse, init[_NET_OP]):
        name = text(fill[_OPERATOR_OUTPUT])
        shape = _find_argument(fill[_OPERATOR_ARG], "shape")[_ARGUMENT_INTS]
        weights[name] = Port(name=name, shape=shape, dtype=text(fill[_OPERATOR_TYPE]))
    return weights


def _element_count(weight: Port) -> int:
    return math.prod(size for size in weight["shape"] if isinstance(size, int))


def _node(operator: Message, weights: dict[str, Port]) -> Node:
    return Node(
        name=text(operator[_OPERATOR_NAME]) or text(operator[_OPERATOR_OUTPUT]),
        op_type=text(operator[_OPERATOR_TYPE]),
        inputs=named(texts(operator[_OPERATOR_INPUT]), weights),
        outputs=named(texts(operator[_OPERATOR_OUTPUT])),
        where=text(operator[_OPERATOR_DEBUG_INFO]) or None,
    )


def _find_argument(arguments: list[memoryview], name: str) -> Message:
    """Returns the argument with this name, or an empty message.

    An argument's name is its first field. Only that is read of the others, which may hold millions of numbers.
    """
    for argument in arguments:
        first_field = next(fields(argument), None)
        if first_field is not None and first_field.value == name.encode():
            return parse(argument)
    return parse(None)
