"""Our own translations of aten operators into ONNX, one family of operators to a file.

Read `registry.py` first: it explains the kinds of translation and how to add one. `elementwise.py` has the simplest
rules. An operator that has no translation here goes to onnxscript's `torch_lib`, and then to torch's decompositions.

Some files register nothing. `repeating.py` gives decompositions a loop, `factoring.py` holds the matrix algorithms
behind `linear_algebra.py`, and `random_ops.py` has a table of its own, which the tracer consults for random ops.
`grouped_convolution.py` serves `convolution.py`, and `sparse_entries.py` the decompositions in `sparse.py`.
`constraints.py` lets a decomposition note a shape constraint.
"""

from torchferry.capture.ops import (  # noqa: F401  Importing them registers their rules.
    activations,
    backward,
    complex_numbers,
    convolution,
    counting,
    creation,
    elementwise,
    filters,
    grouped_products,
    indexing,
    layers,
    linear_algebra,
    losses,
    movement,
    ordering,
    pooling,
    quantization,
    quantized_dynamic,
    recurrent,
    reductions,
    resizing,
    sampling_backward,
    scans,
    scattering,
    slicing,
    sparse,
    sparse_products,
    sparse_slicing,
    special,
    spectra,
    views,
    vision,
)
from torchferry.capture.ops.registry import (
    CHECKED_DECOMPOSITIONS,
    COMPLEX_RULES,
    DECOMPOSITIONS,
    INVERSES,
    RULES,
    SPARSE_DECOMPOSITIONS,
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
    "SPARSE_DECOMPOSITIONS",
    "VIEW_DECOMPOSITIONS",
    "functional_form",
    "has_translation",
]
