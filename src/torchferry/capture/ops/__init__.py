"""Our own translations of aten operators, one family a file."""

from torchferry.capture.ops import (  # noqa: F401  Importing them registers their rules.
    complex_numbers,
    counting,
    creation,
    elementwise,
    indexing,
    layers,
    linear_algebra,
    movement,
    ordering,
    pooling,
    recurrent,
    reductions,
    resizing,
    scans,
    special,
    spectra,
    vision,
)
from torchferry.capture.ops.registry import (
    CHECKED_DECOMPOSITIONS,
    COMPLEX_RULES,
    DECOMPOSITIONS,
    INVERSES,
    RULES,
    VIEW_DECOMPOSITIONS,
    functional_form,
    has_translation,
)

__all__ = [
    "CHECKED_DECOMPOSITIONS",
    "COMPLEX_RULES",
    "DECOMPOSITIONS",
    "INVERSES",
    "RULES",
    "VIEW_DECOMPOSITIONS",
    "functional_form",
    "has_translation",
]
