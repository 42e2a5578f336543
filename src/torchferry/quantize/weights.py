"""The weights of a graph, as the precisions that need no calibration see them: `int8-dynamic` and `int4`.

Here the search chooses a *form* for each weight, and not for each layer. Every *reader* of a weight sees it as a matrix
whose rows are its output channels. Readers whose matrices are equal share one weight, which is then stored once:

    x = Gather(embedding, ids)                     reads `embedding`, with a row for each token
    y = MatMul(hidden, embedding_transposed)       reads the same matrix, with a row for each logit

So a tied embedding, a layer that is called twice, and the two sides of a merged decoder's If all need no special case.
A target's `WeightWriter` finds the readers among its own operators, and rewrites them.
"""

from __future__ import annotations

import abc
import collections
import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from torchferry.core.interface import Interface
from torchferry.graph import editing
from torchferry.quantize import rounding
from torchferry.quantize.fp16 import LARGEST_FP16
from torchferry.quantize.quantizer import layer_key

#: A smaller weight saves less than its scales and nodes take.
_FEWEST_ELEMENTS = 256
#: So does a shorter row, in 8 bits and in 4.
_FEWEST_COLUMNS = 8
_FEWEST_COLUMNS_FOR_BLOCKS = 16


class Form(enum.Enum):
    """How a weight is stored. The value describes it in messages."""

    FP16 = "in float16"
    INT8 = "in 8 bits with float inputs"
    #: With these two, a product rounds its input to 8 bits at each call, and multiplies integers.
    DYNAMIC_ROWS = "in 8 bits with a scale for each row of the input"
    DYNAMIC = "in 8 bits with one scale for the input"
    INT4 = "in 4 bits"

    @property
    def is_dynamic(self) -> bool:
        return self in (Form.DYNAMIC_ROWS, Form.DYNAMIC)


class Role(enum.Enum):
    """What a reader does with its weight, which decides the forms that it gains from."""

    #: The reader multiplies its input by the weight, and the target has an integer kernel for that.
    PRODUCT = enum.auto()
    #: It selects rows, so only those need to become floats.
    LOOKUP = enum.auto()
    #: It needs the whole weight in float32.
    OTHER = enum.auto()


class Reader(NamedTuple):
    """One input of one node. It is valid for every copy of the graph."""

    layer_key: str
    position: int
    role: Role
    #: The shape in which the node takes the weight.
    shape: tuple[int, ...]


class Reading(NamedTuple):
    """A reader with the matrix that it sees, and the name of the constant that this comes from."""

    reader: Reader
    matrix: np.ndarray
    name: str


@dataclass(eq=False)
class Weight:
    """One matrix with all its readers. The search owns it, so that each form is rounded only once."""

    name: str
    matrix: np.ndarray
    readers: list[Reader] = field(default_factory=list)
    _rows: dict[bool, rounding.Rows] = field(default_factory=dict)

    def has_reader(self, role: Role) -> bool:
        return any(reader.role is role for reader in self.readers)

    def can_take(self, form: Form) -> bool:
        if form.is_dynamic:
            return self.has_reader(Role.PRODUCT)
        return form is not Form.INT4 or self.matrix.shape[1] >= _FEWEST_COLUMNS_FOR_BLOCKS

    def rows(self, bounds_pairs: bool = False) -> rounding.Rows:
        if bounds_pairs not in self._rows:
            self._rows[bounds_pairs] = rounding.round_rows(self.matrix, bounds_pairs)
        return self._rows[bounds_pairs]

    @functools.cached_property
    def blocks(self) -> rounding.Blocks:
        return rounding.round_blocks(self.matrix)


class WeightWriter(abc.ABC):
    """Rewrites one copy of a target's final graph in place. The search makes a new one for each choice of forms."""

    #: For each precision, the forms that a weight may take instead of float32, from the most exact on.
    FORMS: ClassVar[Mapping[str, Sequence[Form]]]

    def __init__(self, model: ir.Model) -> None:
        self.model = model

    @abc.abstractmethod
    def readings(self) -> Iterator[Reading]:
        """Yields the readers of float32 constants, also inside an If or a Loop."""

    @abc.abstractmethod
    def rewrite(self, node: ir.Node, reader: Reader, weight: Weight, form: Form) -> None:
        """Makes one reader use the weight in this form. It is called in the graph's order."""

    def weights(self) -> list[Weight]:
        """Returns those that are worth quantizing, in the order in which the graph first reads them."""
        order = {layer_key(node): index for index, node in enumerate(self.model.graph.all_nodes())}
        readings = sorted(self.readings(), key=lambda reading: order[reading.reader.layer_key])
        return [weight for weight in _merged(readings) if _can_be_rounded(weight)]

    def quantize(self, forms: Mapping[Weight, Form]) -> ir.Model:
        """Returns the model. The weights that have no form stay in float32."""
        by_layer = collections.defaultdict(list)
        for weight in forms:
            for reader in weight.readers:
                by_layer[reader.layer_key].append((reader, weight))
        # Rewriting renames results, so all keys are read first.
        keys = {node: layer_key(node) for node in self.model.graph.all_nodes()}
        for node, key in keys.items():
            for reader, weight in by_layer[key]:
                self.rewrite(node, reader, weight, forms[weight])
        editing.clean_up(self.model)
        return self.model


@dataclass(frozen=True)
class WeightQuantization:
    """How one backend writes quantized weights. The last two fields are those of `Quantization`."""

    writer: type[WeightWriter]
    final_graph: Callable[[ir.Model], ir.Model]
    save: Callable[[ir.Model, Path, Interface], None]


def _merged(readings: Iterable[Reading]) -> list[Weight]:
    """Returns a weight for each distinct matrix that is large enough."""
    by_first_row: dict[Hashable, list[Weight]] = collections.defaultdict(list)
    weights = []
    for reader, matrix, name in readings:
        if matrix.size < _FEWEST_ELEMENTS or matrix.shape[1] < _FEWEST_COLUMNS:
            continue
        candidates = by_first_row[matrix.shape, matrix[0].tobytes()]
        weight = next((each for each in candidates if np.array_equal(each.matrix, matrix)), None)
        if weight is None:
            weight = Weight(name, matrix)
            candidates.append(weight)
            weights.append(weight)
        weight.readers.append(reader)
    return weights


def _can_be_rounded(weight: Weight) -> bool:
    """Some constants are no learned weights, and must stay exact in places that no probe may reach.

    Those are masks, with their huge values, and tables of whole numbers, which may go on to be indices.
    """
    matrix = weight.matrix
    if not -LARGEST_FP16 <= matrix.min() <= matrix.max() <= LARGEST_FP16:
        return False
    return not all(np.array_equal(row, np.rint(row)) for row in matrix)
