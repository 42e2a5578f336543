"""Stores the weights of a large SavedModel as variables, in a checkpoint beside the graph. It runs in the worker.

A constant is a part of the GraphDef, which TensorFlow copies dozens of times as it imports and optimizes a graph. With
400 MB of constants, it takes half a minute to get to the first result. A variable is read from its checkpoint once.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tensorflow as tf

from torchferry.targets.tensorflow.names import STORAGE_SCOPE, valid_name

#: Grappler can fold a smaller weight into its neighbours at little cost.
_SMALLEST_VARIABLE_BYTES = 2**16

v1 = tf.compat.v1


class Variables:
    """The variables for those of some weights that are large floats, in TensorFlow's default graph."""

    def __init__(self, weights: Iterable[ir.Value]) -> None:
        self._weights = [weight for weight in weights if weight.uses() and _is_large_float(weight)]
        with tf.name_scope(f"{STORAGE_SCOPE}/"):
            self._variables = [_variable_for(weight) for weight in self._weights]

    def read(self) -> dict[ir.Value, tf.Tensor]:
        """Reads each variable in the main graph, where branches and loops can use it too."""
        return {
            weight: tf.raw_ops.ReadVariableOp(
                resource=variable.handle, dtype=variable.dtype, name=valid_name(weight.name)
            )
            for weight, variable in zip(self._weights, self._variables)
        }

    def saver_def(self) -> Any:
        """Adds the nodes by which a loader restores the variables, and returns their description."""
        if not self._variables:
            return None
        with tf.name_scope(f"{STORAGE_SCOPE}/"):
            return v1.train.Saver(dict(zip(self._keys(), self._variables))).as_saver_def()

    def save(self, folder: Path) -> None:
        """Writes the checkpoint straight from the weights. It must be called outside the graph, so that it runs."""
        if not self._variables:
            return
        (folder / "variables").mkdir(parents=True, exist_ok=True)
        tf.raw_ops.SaveV2(
            prefix=str(folder / "variables" / "variables"),
            tensor_names=self._keys(),
            shape_and_slices=[""] * len(self._weights),
            tensors=[tf.constant(_tensor_of(weight).numpy()) for weight in self._weights],
        )

    def _keys(self) -> list[str]:
        return [variable.name.removeprefix(f"{STORAGE_SCOPE}/").removesuffix(":0") for variable in self._variables]


def _tensor_of(weight: ir.Value) -> ir.TensorProtocol:
    assert weight.const_value is not None
    return weight.const_value


def _is_large_float(weight: ir.Value) -> bool:
    tensor = _tensor_of(weight)
    return tensor.dtype.is_floating_point() and tensor.nbytes >= _SMALLEST_VARIABLE_BYTES


def _variable_for(weight: ir.Value) -> tf.Variable:
    """A variable must have an initial value. It is never used, and zeros take no room."""
    tensor = _tensor_of(weight)
    shape = tensor.shape.numpy()
    dtype = tf.as_dtype(tensor.dtype.numpy())
    return v1.Variable(lambda: tf.zeros(shape, dtype), trainable=False, name=valid_name(weight.name), use_resource=True)
