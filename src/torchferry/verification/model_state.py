"""Models whose calls change them. A file has no memory, so it has to stand for one state."""

from __future__ import annotations

import contextlib

import numpy as np

from torchferry.core.errors import InputRejected, list_briefly
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import probe_values
from torchferry.verification.tolerance import differing_outputs


def check_for_state(bound_model: BoundModel) -> None:
    """A model that sets itself up from its first input is taken as that leaves it. Other state gets a warning."""
    if not bound_model.changes_itself:
        return
    other, alone = bound_model.example, bound_model.expected
    for feed in probe_values.resized(
        bound_model.example, bound_model.axes, bound_model.axes.example, np.random.default_rng(4)
    ):
        with contextlib.suppress(InputRejected):
            other, alone = feed, bound_model.run(feed)
            break
    with bound_model.fresh():
        try:
            _, after, again = (bound_model.evaluate(feed) for feed in (bound_model.example, other, bound_model.example))
            drifting = differing_outputs(again, bound_model.expected)
        except InputRejected:
            drifting = bound_model.output_names
    if drifting:
        bound_model.diagnostics.warn(
            f"The model keeps state: a later call gives another {list_briefly(drifting)}. The file computes "
            f"its first call."
        )
    elif differing_outputs(after, alone):
        bound_model.warm_up()
        bound_model.diagnostics.warn(
            "The model sets itself up from its first input. The file holds it as the example leaves it."
        )
