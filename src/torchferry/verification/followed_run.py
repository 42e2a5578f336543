"""Judges a file by a run of the model that took over the file's roundings. `followed_roundings` makes such a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from torchferry.core.arrays import Outputs
from torchferry.core.errors import MismatchError
from torchferry.core.origin import Origin
from torchferry.verification.tolerance import Verdict, distance

#: A tolerance above this share of an output's largest magnitude is more than a few steps.
_WIDE = 0.03
#: The error that is left for the float layers after the last rounding, as a share of the output's largest magnitude.
#: It is a quarter of the finest step that 8 bits can have.
_FLOAT_ERROR = 1e-3


class FollowedRun(NamedTuple):
    """What came of the run. The outputs include the inputs, since an input may be an output too."""

    outputs: Outputs
    #: False if the model has a rounding whose levels cannot be seen, such as one inside a dynamic layer.
    saw_all: bool
    #: The operator and the source line of the first rounding to which no tensor of the file came close.
    first_unfollowed: tuple[str, Origin | None] | None

    def first_differing_output(self, got: Outputs, names: Iterable[str]) -> str | None:
        for name in names:
            expected = self.outputs[name]
            tolerance = _FLOAT_ERROR * _largest_magnitude(expected)
            if got[name].shape != expected.shape or (distance(got[name], expected) > tolerance).any():
                return name
        return None

    def mismatch(self, probe_label: str, output: str) -> MismatchError:
        message = (
            f"The file does not match the model on {probe_label}: '{output}' differs even when the model takes over "
            "each of the file's roundings that is at most a quantization step from its own."
        )
        if self.first_unfollowed is None:
            return MismatchError(message)
        name, where = self.first_unfollowed
        return MismatchError(f"{message} The first that is further off is the result of {name}.", where)


def widely_tolerated(verdicts: Mapping[str, Verdict], got: Outputs) -> list[str]:
    """Returns the outputs that needed more than a few steps of tolerance."""
    return [
        name
        for name, verdict in verdicts.items()
        if verdict.quantization and verdict.quantization > _WIDE * _largest_magnitude(got[name])
    ]


def _largest_magnitude(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
