"""Matrix products, normalization layers and attention.

GroupNorm, RMSNorm and Attention are operators of our own (see `graph/operators.py`), which are lowered for each target.
"""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.ir.builder import BOOL, GraphBuilder, RandomOperator
from torchferry.capture.ir.values import Value
from torchferry.capture.ops.registry import decomposition, translates
from torchferry.graph.operators import einsum_subscripts
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr, Sym

# Without an `eps`, `rms_norm` takes the machine epsilon of the type in which it accumulates.
_FLOAT32_EPSILON = 2.0**-23
_FLOAT64_EPSILON = 2.0**-52

# The `mask_type` with which the fused operators get a mask of [batch, keys]. Other masks broadcast with the scores.
_KEY_PADDING_MASK = 1


@translates("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul")
def matmul(op: GraphBuilder, a: Value, b: Value) -> Value:
    if b.rank == 1 and a.node.op == "Transpose":
        # ONNX Runtime fuses the two, and then misreads `a` if `b` is a vector.
        return op.Squeeze(op.MatMul(a, op.Unsqueeze(b, [1])), [a.rank - 1])
    return op.MatMul(a, b)


@translates("linear")
def linear(op: GraphBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype.is_floating_point():
        return op.Gemm(x, weight, bias, transB=1)
    if weight.rank == 2:
        weight = op.Transpose(weight, perm=[1, 0])
    product = op.MatMul(x, weight)
    return product if bias is None else op.Add(product, bias)


@translates("addmm", "baddbmm", "addmv")
def addmm(op: GraphBuilder, bias: Value, a: Value, b: Value, *, beta: Sym, alpha: Sym) -> Value:
    product = op.Mul(op.MatMul(a, b), alpha)
    if beta == 0:  # PyTorch then ignores the bias, even a NaN in it.
        return product
    return op.Add(product, op.Mul(bias, beta))


@decomposition("einsum", view=True)
def einsum_as_view(equation: str, operands: Sequence[Tensor], **_: Any) -> Tensor:
    """With one operand and no sum, the result is a view. So `einsum("ii->i", x).zero_()` clears the diagonal of `x`."""
    if len(operands) != 1:
        return NotImplemented
    x = operands[0]
    [letters], output = einsum_subscripts(equation, [x.dim()])
    if sorted(set(letters)) != sorted(output):
        return NotImplemented
    for letter in output:
        while letters.count(letter) > 1:
            first = letters.index(letter)
            second = letters.index(letter, first + 1)
            x = x.diagonal(0, first, second)
            letters = letters.replace(letter, "", 2) + letter
    return x.permute([letters.index(letter) for letter in output])


@translates("einsum")
def einsum(op: GraphBuilder, equation: str, operands: Sequence[Value], **_: Any) -> Value:
    """Spells the equation out, with lower-case letters, no ellipsis, and an explicit output."""
    inputs, output = einsum_subscripts(equation, [x.rank for x in operands])
    letters_in_order = dict.fromkeys("".join(inputs))
    to_lower_case = str.maketrans(dict(zip(letters_in_order, string.ascii_lowercase)))
    explicit = f"{','.join(inputs)}->{output}"
    return op.Einsum(*map(op.cast, operands), equation=explicit.translate(to_lower_case))


def _scale_and_shift(
    op: GraphBuilder, dims: Sequence[Sym], weight: Value | None, bias: Value | None
) -> tuple[Value, Value]:
    """Returns the affine parameters of a normalization, with ones and zeros for those that the layer lacks."""
    return op.cast(weight or op.full(dims, 1)), op.cast(bias or op.full(dims, 0))


@translates("batch_norm")
def batch_norm(
    op: GraphBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    _momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    scale, shift = _scale_and_shift(op, x.dims[1:2], weight, bias)
    if not training:
        return op.BatchNormalization(
            x, scale, shift, op.cast(running_mean), op.cast(running_variance), epsilon=float(eps)
        )
    axes = [0, *range(2, x.rank)]
    per_channel = [-1, *[1] * (x.rank - 2)]
    centered = op.Sub(x, op.ReduceMean(x, axes))
    variance = op.ReduceMean(op.Mul(centered, centered), axes)
    normalized = op.Div(centered, op.Sqrt(op.Add(variance, eps)))
    return op.Add(op.Mul(normalized, op.reshape(scale, per_channel)), op.reshape(shift, per_channel))


@decomposition("native_batch_norm")
def batch_norm_with_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the batch's mean and inverse deviation. Outside training, the CPU's kernel leaves both empty."""
    output = torch.batch_norm(x, weight, bias, running_mean, running_variance, training, momentum, eps, False)
    if not training:
        return output, x.new_empty(0), x.new_empty(0)
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    return output, mean, (variance + eps).rsqrt()


def _normalize_in_training(
    normalize: Callable[..., Tensor],
    statistics: Callable[[Tensor], tuple[Tensor, Tensor]],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Any:
    """Batch norm and instance norm then write to the running statistics, though their schemas do not say so."""
    if not training or running_mean is None or running_variance is None:
        return NotImplemented
    output = normalize(x, weight, bias, None, None, True, momentum, eps, False)
    variance, mean = statistics(x.to(running_mean.dtype))
    running_mean.lerp_(mean, momentum)
    running_variance.lerp_(variance, momentum)
    return output


def _batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(x, [0, *range(2, x.dim())])


def _instance_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The average of each instance's own variance and mean."""
    variance, mean = torch.var_mean(x, list(range(2, x.dim())))
    return variance.mean(0), mean.mean(0)


decomposition("batch_norm")(functools.partial(_normalize_in_training, torch.batch_norm, _batch_statistics))
decomposition("instance_norm")(functools.partial(_normalize_in_training, torch.instance_norm, _instance_statistics))


@translates("instance_norm")
def instance_norm(
    op: GraphBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    use_input_statistics: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    if not use_input_statistics:
        return batch_norm(op, x, weight, bias, running_mean, running_variance, False, momentum, eps)
    scale, shift = _scale_and_shift(op, x.dims[1:2], weight, bias)
    return op.InstanceNormalization(x, scale, shift, epsilon=float(eps))


@translates("layer_norm")
def layer_norm(
    op: GraphBuilder, x: Value, shape: Sequence[Sym], weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    scale, shift = _scale_and_shift(op, shape, weight, bias)
    return op.LayerNormalization(x, scale, shift, axis=-len(shape), epsilon=float(eps))


@translates("group_norm")
def group_norm(
    op: GraphBuilder, x: Value, groups: Sym, weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    op.require(sym.eq(sym.mod(x.dims[1], groups), 0))
    scale, shift = _scale_and_shift(op, x.dims[1:2], weight, bias)
    return op.GroupNorm(x, scale, shift, num_groups=groups, epsilon=float(eps))


@decomposition("native_group_norm")
def group_norm_with_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _batch: int,
    _channels: int,
    _pixels: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(x.reshape(x.shape[0], groups, -1), 2, correction=0)
    return torch.group_norm(x, groups, weight, bias, eps), mean, (variance + eps).rsqrt()


@translates("rms_norm")
def rms_norm(op: GraphBuilder, x: Value, shape: Sequence[Sym], weight: Value | None, eps: float | None) -> Value:
    if eps is None:
        eps = _FLOAT64_EPSILON if x.dtype.bitwidth == 64 else _FLOAT32_EPSILON
    scale, _ = _scale_and_shift(op, shape, weight, None)
    return op.RMSNorm(x, scale, axis=-len(shape), epsilon=float(eps))


@translates("scaled_dot_product_attention")
def attention(
    op: GraphBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    if dropout:
        raise RandomOperator
    if enable_gqa:
        key = _repeat_heads(op, key, query.dims[-3])
        value = _repeat_heads(op, value, query.dims[-3])
    if is_causal:
        mask = op.LessOrEqual(op.arange(key.dims[-2]), op.Unsqueeze(op.arange(query.dims[-2]), [1]))
    head_size = query.dims[-1]
    if scale is None and isinstance(head_size, Expr):  # The scale is an attribute, and so cannot be symbolic.
        query = op.Div(query, sym.function("sqrt", head_size))
        scale = 1.0
    if mask is not None:
        mask = _before_broadcast(mask)
        if mask.dtype != BOOL:
            mask = op.cast(mask)
    if scale is None:
        scale = 1 / math.sqrt(head_size)
    return op.Attention(query, key, value, mask, scale=float(scale))


def _before_broadcast(mask: Value) -> Value:
    """Skips the nodes that only expand the leading axes of a mask, as Attention broadcasts those anyway."""
    while mask.node.op in ("Expand", "Identity") and mask.first_input.dims[-1:] == mask.dims[-1:]:
        mask = mask.first_input
    return mask


def _repeat_heads(op: GraphBuilder, x: Value, query_heads: Sym) -> Value:
    """Repeats each head of the keys or values for the group of query heads that shares it."""
    *batch, heads, length, head_size = x.dims
    grouped = op.Unsqueeze(x, [x.rank - 2])
    repeated = op.expand(grouped, [*batch, heads, sym.floordiv(query_heads, heads), length, head_size])
    return op.reshape(repeated, [*batch, query_heads, length, head_size])


# The fused operators that torch's transformer modules run in inference. See `tracer/fast_paths.py`.


@translates("_native_multi_head_attention")
def fused_attention(
    op: GraphBuilder,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    output_weight: Value,
    output_bias: Value,
    mask: Value | None = None,
    need_weights: bool = False,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> list[Value]:
    """Takes tensors of [batch, length, width]. Returns the result, and the attention weights if they are needed."""
    head_size = width // heads
    projections = []
    for index, x in enumerate((query, key, value)):
        projected = op.slice(linear(op, x, qkv_weight, qkv_bias), 2, index * width, (index + 1) * width)
        projections.append(op.Transpose(op.reshape(projected, [*x.dims[:2], heads, head_size]), perm=[0, 2, 1, 3]))
    queries, keys, values = projections
    bias = None if mask is None else _hiding_bias(op, mask, mask_type)
    scale = 1 / math.sqrt(head_size)

    further_results = []
    if need_weights:
        scores = op.MatMul(op.Mul(queries, scale), op.Transpose(keys, perm=[0, 1, 3, 2]))
        weights = op.Softmax(scores if bias is None else op.Add(scores, bias), axis=-1)
        attended = op.MatMul(weights, values)
        further_results.append(op.ReduceMean(weights, [1], keepdims=0) if average_weights else weights)
    else:
        attended = op.Attention(queries, keys, values, bias, scale=scale, hidden_rows_are_nan=True)
    merged = op.reshape(op.Transpose(attended, perm=[0, 2, 1, 3]), query.dims)
    return [linear(op, merged, output_weight, output_bias), *further_results]


def _hiding_bias(op: GraphBuilder, mask: Value, mask_type: int | None) -> Value:
    """What to add to the scores. The fused operators hide a key wherever the mask is not zero, even a float mask."""
    if mask_type == _KEY_PADDING_MASK:
        mask = op.Unsqueeze(mask, [1, 2])
    return op.Where(op.cast(_before_broadcast(mask), BOOL), op.cast(-math.inf), op.cast(0))


@translates("_transformer_encoder_layer_fwd")
def fused_encoder_layer(
    op: GraphBuilder,
    x: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    output_weight: Value,
    output_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Value,
    norm1_bias: Value,
    norm2_weight: Value,
    norm2_bias: Value,
    linear1_weight: Value,
    linear1_bias: Value,
    linear2_weight: Value,
    linear2_bias: Value,
    mask: Value | None,
    mask_type: int | None,
) -> Value:
    def attend(y: Value) -> Value:
        parameters = (qkv_weight, qkv_bias, output_weight, output_bias)
        return fused_attention(op, y, y, y, width, heads, *parameters, mask, mask_type=mask_type)[0]

    def feed_forward(y: Value) -> Value:
        hidden = linear(op, y, linear1_weight, linear1_bias)
        hidden = op.Gelu(hidden, approximate="none") if use_gelu else op.Relu(hidden)
        return linear(op, hidden, linear2_weight, linear2_bias)

    for block, weight, bias in ((attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)):
        if norm_first:
            x = op.Add(x, block(layer_norm(op, x, [width], weight, bias, eps)))
        else:
            x = layer_norm(op, op.Add(x, block(x)), [width], weight, bias, eps)
    return x
