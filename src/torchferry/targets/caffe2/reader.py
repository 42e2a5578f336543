"""The contents of a pair of Caffe2 nets, by the field numbers of caffe2.proto."""

from __future__ import annotations

import itertools
import math

from torchferry.core.interface import METADATA_KEY, Port
from torchferry.core.job_results import Node
from torchferry.targets import protobuf_wire
from torchferry.targets.listing import Listing, named


def _argument(arguments: list[memoryview], name: str) -> dict[int, list]:
    """The name comes first, so the weights in other arguments are never walked."""
    fitting = (
        each for each in arguments for _, own in itertools.islice(protobuf_wire.fields(each), 1) if own == name.encode()
    )
    return protobuf_wire.message(next(fitting, None))


def read(init: memoryview, predict: memoryview) -> Listing:
    weights, net = {}, protobuf_wire.message(predict)
    for fill in map(protobuf_wire.message, protobuf_wire.message(init)[2]):
        name, shape = protobuf_wire.text(fill[2]), _argument(fill[5], "shape")[6]
        weights[name] = Port(name=name, shape=shape, dtype=protobuf_wire.text(fill[4]))
    nodes = [
        Node(
            name=protobuf_wire.text(op[3]) or protobuf_wire.text(op[2]),
            op_type=protobuf_wire.text(op[4]),
            inputs=named((protobuf_wire.text([each]) for each in op[1]), weights),
            outputs=named(protobuf_wire.text([each]) for each in op[2]),
            where=protobuf_wire.text(op[10]) or None,
        )
        for op in map(protobuf_wire.message, net[2])
    ]
    inputs, outputs = ([protobuf_wire.text([each]) for each in net[end]] for end in (7, 8))
    parameters = sum(math.prod(size for size in port["shape"] if isinstance(size, int)) for port in weights.values())
    fed, metadata = (
        [name for name in inputs if name not in weights],
        protobuf_wire.text(_argument(net[6], METADATA_KEY)[4]),
    )
    return Listing(named(fed or inputs[:1]), named(outputs), nodes, parameters, metadata or None)
