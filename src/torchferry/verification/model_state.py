"""Detects models that change when they are called. A file keeps no state, so it has to stand for one state of them."""

from __future__ import annotations

import numpy as np

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected, list_briefly
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import probe_values
from torchferry.verification.tolerance import differing_outputs


def check_for_state(bound_model: BoundModel) -> None:
    """Warns if the model's outputs depend on its earlier calls, and chooses the state that the file stands for.

    We call the model three times in a row: on the example, on another input, and on the example again.

    - If the example's outputs change, the model keeps state, as a counter does. The file computes its first call.
    - If only the other input's outputs differ from those of a first call on it, the model initializes itself from
      its first input, as ActNorm does. The file stands for the state in which the example leaves it.
    """
    if not bound_model.mutates_state:
        return
    other_feed, other_as_first_call = _other_run(bound_model)

    with bound_model.isolated_run():
        try:
            bound_model.evaluate(bound_model.example)
            other_as_second_call = bound_model.evaluate(other_feed)
            example_as_third_call = bound_model.evaluate(bound_model.example)
            drifting = differing_outputs(example_as_third_call, bound_model.expected)
        except InputRejected:
            drifting = bound_model.output_names

    if drifting:
        bound_model.diagnostics.warn(
            f"The model keeps state: a later call gives another {list_briefly(drifting)}. The file computes "
            f"its first call."
        )
    elif differing_outputs(other_as_second_call, other_as_first_call):
        bound_model.warm_up()
        bound_model.diagnostics.warn(
            "The model sets itself up from its first input. The file holds it as the example leaves it."
        )


def _other_run(bound_model: BoundModel) -> tuple[Feed, Outputs]:
    """Returns an input of the example's sizes with other values, if the model accepts one, and its outputs."""
    axes = bound_model.axes
    for feed in probe_values.resized(bound_model.example, axes, axes.example, np.random.default_rng(4)):
        try:
            return feed, bound_model.run(feed)
        except InputRejected:
            continue
    return bound_model.example, bound_model.expected
