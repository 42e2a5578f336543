"""Runs a file with state so that the error which quantization leaves in the state has had time to add up."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.interface import Interface
from torchferry.runtimes.runner import Runner
from torchferry.shapes.axes import broken_limit

#: So many calls come before the one that is judged.
LEADING_CALLS = 16


def run_after_others(runner: Runner, interface: Interface, feed: Feed, others: Sequence[Feed]) -> Outputs:
    """The model's own outputs for `feed`, once the file has gone on from its state through others of the same sizes.

    A state that grows can stop fitting inputs of one size, such as a mask over all tokens. Then it is not carried on.
    """
    own_names = [port["name"] for port in interface.own_inputs]
    alike = [other for other in others if all(other[name].shape == feed[name].shape for name in own_names)]
    state = {pair["input"]: feed[pair["input"]] for pair in interface.state}
    for other in itertools.islice(itertools.cycle(alike or [feed]), LEADING_CALLS):
        following = interface.next_state(runner.run(other | state))
        if not fits(interface, other | following):
            break
        state = following
    outputs = runner.run(feed | state)
    return {port["name"]: outputs[port["name"]] for port in interface.own_outputs}


def fits(interface: Interface, feed: Feed) -> bool:
    """Whether the sizes of a feed are among those that the file is valid for."""
    shapes = [zip(port["shape"], feed[port["name"]].shape) for port in interface.inputs]
    sizes = {label: size for shape in shapes for label, size in shape if isinstance(label, str)}
    return broken_limit(interface.valid_for, sizes) is None
