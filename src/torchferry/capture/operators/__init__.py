"""Our own translations of aten operators, one family a file."""

from torchferry.capture.operators import (  # noqa: F401  Importing them registers their rules.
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
from torchferry.capture.operators.registry import (
    CHECKED_RECIPES,
    COMPLEX_RULES,
    INVERSES,
    RECIPES,
    RULES,
    VIEW_RECIPES,
    knows,
    pure_form,
)

__all__ = ["CHECKED_RECIPES", "COMPLEX_RULES", "INVERSES", "RECIPES", "RULES", "VIEW_RECIPES", "knows", "pure_form"]
