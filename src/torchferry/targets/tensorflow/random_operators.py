"""The translation of random operators. The engines draw from [0, 1) or the standard normal, which is then scaled.

A node's seed is left out. It could not give ONNX Runtime's numbers, and with one, LiteRT would start again from the
same numbers whenever an input is resized.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.graph.builder import Value, constant
from torchferry.lower.builder import NoEquivalent
from torchferry.targets.translation import EngineBuilder, Rules, T, int32

rules = Rules()


@rules("RandomUniform", "RandomUniformLike")
def uniform(
    tf: EngineBuilder,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    low: float = 0,
    high: float = 1,
    **_: Any,
) -> Value:
    return _scaled(tf, _draw(tf, "RandomUniform", like, shape), high - low, low)


@rules("RandomNormal", "RandomNormalLike")
def normal(
    tf: EngineBuilder,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    mean: float = 0,
    scale: float = 1,
    **_: Any,
) -> Value:
    return _scaled(tf, _draw(tf, "RandomStandardNormal", like, shape), scale, mean)


def _draw(tf: EngineBuilder, op_type: str, like: Value | None, shape: Sequence[int]) -> Value:
    if tf.result.dtype != T.FLOAT:
        raise NoEquivalent("it draws only float32")
    sizes = constant(int32(shape)) if like is None else tf.Shape(like, dtype=T.INT32, shape=[tf.rank(like)])
    return tf.call(op_type, sizes, dtype=T.FLOAT, shape=tf.result.shape)


def _scaled(tf: EngineBuilder, x: Value, factor: float, offset: float) -> Value:
    if factor != 1:
        x = tf.Mul(x, factor)
    if offset != 0:
        x = tf.Add(x, offset)
    return x
