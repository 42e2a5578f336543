"""Our own translations of aten operators, one family a file."""

from torchferry.capture.operators import (  # noqa: F401  Importing them registers their rules.
    creation,
    elementwise,
    indexing,
    layers,
    movement,
    pooling,
    recurrent,
    reductions,
    resizing,
    spectra,
    vision,
)
from torchferry.capture.operators.registry import (
    COMPLEX_RULES,
    INVERSES,
    RECIPES,
    RULES,
    VIEW_RECIPES,
    knows,
    pure_form,
)

__all__ = ["COMPLEX_RULES", "INVERSES", "RECIPES", "RULES", "VIEW_RECIPES", "knows", "pure_form"]
