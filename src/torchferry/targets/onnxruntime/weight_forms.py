"""Writes quantized weights in ONNX Runtime's own MatMulNBits and GatherBlockQuantized.

Unlike the standard form, these keep the weights small in memory everywhere: inside an If or a Loop, and in an
embedding. Both read 4-bit levels as bytes that hold two each, with the first in the lower half. So a tied embedding
needs no second layout.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torchferry.graph.builder import Value
from torchferry.quantize.rounding import BLOCK_SIZE, padded_to_multiple
from torchferry.quantize.weights import Form, Role, Weight
from torchferry.targets.onnx.weight_forms import OnnxWeights, Stored, named_constants
from torchferry.targets.onnxruntime.heads import DOMAIN

#: The kernel may round each block of its input to 8 bits. ONNX Runtime's own fusion of the standard form does so too.
_ACCURACY_LEVEL = 4
#: In 8 bits, all blocks of a row have one scale, so the largest that fits is used, which is the quickest.
_BLOCK_SIZES_FOR_8_BITS = (128, 64, 32, 16)
#: MatMulNBits takes unsigned levels, and by default this zero point for 8 bits.
_MIDDLE_LEVEL = 128


class OnnxRuntimeWeights(OnnxWeights):
    """The writer for ONNX Runtime. What its own operators do not cover keeps the standard form."""

    def product(self, x: Value, weight: Weight, form: Form) -> Value:
        rows, columns = weight.matrix.shape
        attrs = {"K": columns, "N": rows, "accuracy_level": _ACCURACY_LEVEL}
        if self._is_packed(weight, form):
            packed = self._packed(weight)
            return self.at_call("MatMulNBits", x, *packed, domain=DOMAIN, bits=4, block_size=BLOCK_SIZE, **attrs)
        block_size = next((size for size in _BLOCK_SIZES_FOR_8_BITS if columns % size == 0), None)
        if form is not Form.INT8 or block_size is None:
            return super().product(x, weight, form)
        levels, scales, _ = self.once((weight, "unsigned"), lambda: self._unsigned_blocks(weight, block_size))
        return self.at_call("MatMulNBits", x, levels, scales, domain=DOMAIN, bits=8, block_size=block_size, **attrs)

    def lookup(self, indices: Value, weight: Weight, form: Form) -> Value:
        if not self._is_packed(weight, form):
            return super().lookup(indices, weight, form)
        _, columns = weight.matrix.shape
        levels, scales, zero_points = self.once((weight, "table"), lambda: self._table(weight))
        inputs = [levels, indices, scales, zero_points]
        found = self.at_call("GatherBlockQuantized", *inputs, domain=DOMAIN, bits=4, block_size=BLOCK_SIZE)
        if columns % (2 * BLOCK_SIZE) == 0:
            return found
        return self.at_call("Slice", found, np.array([0]), np.array([columns]), np.array([-1]))

    def _is_packed(self, weight: Weight, form: Form) -> bool:
        """A weight that some reader needs whole has the standard form, so that it is not stored twice."""
        return form is Form.INT4 and not weight.has_reader(Role.OTHER)

    def _packed(self, weight: Weight) -> Stored:
        return self.once((weight, "packed"), lambda: _packed_constants(weight))

    def _table(self, weight: Weight) -> Stored:
        """Gives each row an even number of blocks, as ONNX Runtime 1.24 misreads the zero points of other rows."""
        rows, _ = weight.matrix.shape
        levels, scales, zero_points = self._packed(weight)
        levels = self.reshaped(levels, (rows, -1))
        _, block_count = weight.blocks.scales.shape
        if block_count % 2:
            levels = self.at_load("Pad", levels, np.array([0, 0, 0, BLOCK_SIZE // 2]))
            scales = self.at_load("Pad", scales, np.array([0, 0, 0, 1]))
        return Stored(levels, scales, zero_points)

    def _unsigned_blocks(self, weight: Weight, block_size: int) -> Stored:
        """Derives the kernel's layout from the standard one, as the file is loaded."""
        rows, columns = weight.matrix.shape
        block_count = columns // block_size
        levels, scales, _ = self.by_rows(weight, Form.INT8)
        levels = self.at_load("Add", self.at_load("Cast", levels, to=ir.DataType.INT32), np.array(_MIDDLE_LEVEL, "i4"))
        levels = self.reshaped(self.at_load("Cast", levels, to=ir.DataType.UINT8), (rows, block_count, block_size))
        return Stored(levels, self.at_load("Expand", scales, np.array([rows, block_count])))


def _packed_constants(weight: Weight) -> Stored:
    levels, scales, zero_points = weight.blocks
    levels = _in_pairs(padded_to_multiple(levels, BLOCK_SIZE)).reshape(*scales.shape, BLOCK_SIZE // 2)
    return named_constants(weight, [levels, scales, _in_pairs(padded_to_multiple(zero_points, 2))])


def _in_pairs(levels: np.ndarray) -> np.ndarray:
    return levels[:, ::2] | levels[:, 1::2] << 4
