"""Models whose calls change them. A file has no memory, so it has to stand for one state."""

from __future__ import annotations

import contextlib

import numpy as np

from torchferry.core.errors import shorten
from torchferry.core.reference import Rejected
from torchferry.sources.subject import Subject
from torchferry.verification import values
from torchferry.verification.tolerance import differing


def settle(subject: Subject) -> None:
    """A model that sets itself up from its first input is taken as that leaves it. Other state gets a warning."""
    if not subject.changes_itself:
        return
    other, alone = subject.example, subject.expected
    for feed in values.resized(subject.example, subject.axes, subject.axes.example, np.random.default_rng(4)):
        with contextlib.suppress(Rejected):
            other, alone = feed, subject.run(feed)
            break
    with subject.fresh():
        try:
            _, after, again = (subject.evaluate(feed) for feed in (subject.example, other, subject.example))
            drifting = differing(again, subject.expected)
        except Rejected:
            drifting = subject.output_names
    if drifting:
        subject.journal.warn(
            f"The model keeps state: a later call gives another {shorten(drifting)}. The file computes its first call."
        )
    elif differing(after, alone):
        subject.warm_up()
        subject.journal.warn(
            "The model sets itself up from its first input. The file holds it as the example leaves it."
        )
