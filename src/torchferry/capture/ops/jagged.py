"""The operators on jagged nested tensors, written with dense ones.

A jagged tensor of shape [batch, ragged, 4] is the rows of all its items as `values`, of shape [rows, 4], and the
`offsets` at which the items begin. Most operators act on the values alone. One that works along the ragged axis pads
the items to the longest:

    values [a, b, c], offsets [0, 1, 3]     padded [[a, 0], [b, c]]     sum(1) [a, b + c]

Each function takes the operator and its arguments, with a `Jagged` for each nested tensor. It returns the result if
that is dense, and else the result's values. It returns None to decline. `tracer/jagged_tensors.py` calls them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.symbolic.pieces import Pieces

Handler = Callable[..., Any]


class Jagged:
    """A nested tensor with no gaps between its items. Axis `ragged_axis` of it is axis `ragged_axis - 1` of `values`.

    `default_length` gives the length to which `to_padded_tensor` pads unless it is told one.
    """

    def __init__(self, values: Tensor, offsets: Tensor, ragged_axis: int, default_length: Callable[[], Any]) -> None:
        self.values = values
        self.offsets = offsets.long().clamp(max=values.shape[ragged_axis - 1])  # as the bounds of a slice are
        self.ragged_axis = ragged_axis
        self.default_length = default_length
        self.rank = values.dim() + 1

    def pieces(self) -> Pieces:
        return Pieces(self.values, self.ragged_axis - 1, self.offsets[:-1], self.offsets[1:] - self.offsets[:-1])

    def padded(self, filler: float) -> Tensor:
        """The items, filled up to the longest. They get one place even if all are empty, for a maximum to be taken."""
        pieces = self.pieces()
        return pieces.padded(filler, length=pieces.sizes.max().clamp_min(1).item())

    def unpadded(self, batch: Tensor) -> Tensor:
        """The values that a padded batch holds. A row before the first item or after the last gets the nearest."""
        items = self.item_of_each_row()
        places = torch.arange(items.shape[0], device=items.device) - self.offsets[items]
        places = places.clamp(0, batch.shape[self.ragged_axis] - 1)
        return batch.movedim(self.ragged_axis, 1)[items, places].movedim(0, self.ragged_axis - 1)

    def item_of_each_row(self) -> Tensor:
        rows = torch.arange(self.values.shape[self.ragged_axis - 1], device=self.offsets.device)
        return (rows[:, None] >= self.offsets[1:-1]).sum(1)

    def dense_axis(self, dim: int) -> int | None:
        """The axis of the values for an axis of the nested tensor. None for the batch axis and the ragged one."""
        dim %= self.rank
        return None if dim in (0, self.ragged_axis) else dim - 1


def elementwise(operator: Any, *args: Any, **options: Any) -> Any:
    like = next(arg for arg in args if isinstance(arg, Jagged))
    return operator(*[_broadcastable(arg, like) for arg in args], **options)


def _broadcastable(operand: Any, like: Jagged) -> Any:
    """An operand that goes with the values of `like`. A dense one with a batch axis gives each item its own row."""
    if isinstance(operand, Jagged):
        return operand.values
    if not isinstance(operand, Tensor) or operand.dim() < like.rank:
        return operand
    per_item = operand.expand(like.offsets.shape[0] - 1, *operand.shape[1:]).squeeze(like.ragged_axis)
    return per_item[like.item_of_each_row()].movedim(0, like.ragged_axis - 1)


def _on_last_axis(operator: Any, x: Any, *args: Any, **options: Any) -> Any:
    """For an operator that treats each row alone, and has no other jagged operand."""
    if not isinstance(x, Jagged) or x.ragged_axis == x.rank - 1 or any(isinstance(arg, Jagged) for arg in args):
        return None
    return operator(x.values, *args, **options)


def _layer_norm(operator: Any, x: Jagged, shape: Sequence[int], *args: Any) -> Any:
    if len(shape) >= x.rank - x.ragged_axis:
        return None
    return operator(x.values, shape, *args)


def _embedding(operator: Any, table: Tensor, ids: Jagged, *args: Any) -> Any:
    return operator(table, ids.values, *args)


def _matmul(operator: Any, a: Any, b: Any) -> Any:
    """A matrix that all items share multiplies the values. Otherwise the items are padded with zeros."""
    if not isinstance(a, Jagged):
        return None
    is_inner_ragged = a.ragged_axis == a.rank - 1
    if isinstance(b, Jagged):
        if not is_inner_ragged or (b.rank, b.ragged_axis) != (a.rank, a.rank - 2):
            return None
        return operator(a.pieces().padded(0), b.pieces().padded(0))
    if b.dim() == a.rank and not is_inner_ragged:
        return a.unpadded(operator(a.padded(0), b))
    if b.dim() != 2:
        return None
    return _on_last_axis(operator, a, b)


def _softmax(operator: Any, x: Jagged, dim: int, *args: Any) -> Any:
    if x.dense_axis(dim) is not None:
        return operator(x.values, x.dense_axis(dim), *args)
    return x.unpadded(operator(x.padded(-math.inf), dim, *args))


def _reduce(filler: float, operator: Any, x: Jagged, dim: Any = None, *args: Any, **options: Any) -> Any:
    """`filler` is what pads the items without changing the result."""
    if dim is None:
        return operator(x.values, **options)
    axes = [axis % x.rank for axis in dim] if isinstance(dim, list) else [dim % x.rank]
    if 0 in axes or not axes:
        return None
    if x.ragged_axis not in axes:
        return operator(
            x.values, [axis - 1 for axis in axes] if isinstance(dim, list) else axes[0] - 1, *args, **options
        )
    if filler:
        if not x.values.is_floating_point():
            return None
        # PyTorch pads with the extreme finite number, so that is its result for an empty item.
        filler = math.copysign(torch.finfo(x.values.dtype).max, filler)
    return operator(x.padded(filler), dim, *args, **options)


def _mean(operator: Any, x: Jagged, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if dim is None or x.ragged_axis not in [axis % x.rank for axis in dim]:
        return _reduce(0, operator, x, dim, keepdim, **options)
    if len(dim) > 1:
        return None
    total = x.pieces().padded(0).sum(dim, keepdim, **options)
    return total / x.pieces().sizes.view(-1, *[1] * (total.dim() - 1))


def _along_dense_axis(position: int, operator: Any, x: Jagged, *args: Any) -> Any:
    """For an operator whose axis is the argument at `position` after the tensor."""
    axis = x.dense_axis(args[position])
    if axis is None:
        return None
    return operator(x.values, *args[:position], axis, *args[position + 1 :])


def _unsqueeze(operator: Any, x: Jagged, dim: int) -> Any:
    dim %= x.rank + 1
    return operator(x.values, dim - 1) if dim > 0 else None


def _select(operator: Any, x: Jagged, dim: int, index: Any) -> Any:
    if dim % x.rank == 0:
        return x.pieces()[index]
    return _along_dense_axis(0, operator, x, dim, index)


def _unbind(operator: Any, x: Jagged, dim: int) -> Any:
    return x.pieces().data if dim % x.rank == 0 else None


def _cat(operator: Any, tensors: Sequence[Any], dim: int) -> Any:
    if not all(isinstance(x, Jagged) for x in tensors) or tensors[0].dense_axis(dim) is None:
        return None
    return operator([x.values for x in tensors], tensors[0].dense_axis(dim))


def _transpose(operator: Any, x: Jagged, first: int, second: int) -> Any:
    if 0 in (first % x.rank, second % x.rank):
        return None
    return operator(x.values, first % x.rank - 1, second % x.rank - 1)


def _view(operator: Any, x: Jagged, shape: Sequence[Any]) -> Any:
    """PyTorch keeps the batch axis and the ragged one, so only the sizes after them count."""
    if x.ragged_axis != 1:
        return None
    return operator(x.values, [x.values.shape[0], *shape[2:]])


def _flatten(operator: Any, input: Jagged, start_dim: int = 0, end_dim: int = -1) -> Any:
    if start_dim % input.rank <= input.ragged_axis:
        return None
    return input.values.flatten(start_dim % input.rank - 1, end_dim % input.rank - 1)


def _to_padded(operator: Any, x: Jagged, padding: float, output_size: Sequence[Any] | None) -> Any:
    length = x.default_length() if output_size is None else output_size[x.ragged_axis]
    return x.pieces().padded(padding, length=length)


def _attention(
    operator: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Each item attends to its own keys. The operands have the shape [batch, heads, ragged, size]."""
    if attn_mask is not None or dropout_p or is_causal:
        return None
    if not all(isinstance(x, Jagged) and (x.rank, x.ragged_axis) == (4, 2) for x in (query, key, value)):
        return None
    _, is_key = key.pieces().positions()
    padded = [x.pieces().padded(0) for x in (query, key, value)]
    return query.unpadded(operator(*padded, is_key[:, None, None], **options))


#: They treat each element alone, although torch does not tag them so.
_ELEMENTWISE = (
    "_to_copy", "alias", "clone", "contiguous", "detach", "dropout", "gelu", "ones_like", "silu", "to", "type_as",
    "where", "zeros_like", "masked_fill", "masked_fill_",
)  # fmt: skip

#: By the name of the aten operator. Those with torch's `pointwise` tag go to `elementwise` too.
HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(_ELEMENTWISE, elementwise),
    **dict.fromkeys(["matmul", "bmm"], _matmul),
    **dict.fromkeys(["layer_norm", "rms_norm"], _layer_norm),
    **dict.fromkeys(["softmax", "_softmax", "log_softmax", "_log_softmax"], _softmax),
    **dict.fromkeys(["to_padded_tensor", "nested_to_padded_tensor"], _to_padded),
    **dict.fromkeys(["view", "reshape", "_unsafe_view"], _view),
    **dict.fromkeys(["slice", "squeeze", "unflatten"], functools.partial(_along_dense_axis, 0)),
    **dict.fromkeys(["chunk", "split", "split_with_sizes"], functools.partial(_along_dense_axis, 1)),
    "_nested_get_values": lambda operator, x: x.values.detach(),
    "amax": functools.partial(_reduce, -math.inf),
    "amin": functools.partial(_reduce, math.inf),
    "cat": _cat,
    "embedding": _embedding,
    "flatten": _flatten,
    "linear": _on_last_axis,
    "max": functools.partial(_reduce, -math.inf),
    "mean": _mean,
    "min": functools.partial(_reduce, math.inf),
    "scaled_dot_product_attention": _attention,
    "select": _select,
    "sum": functools.partial(_reduce, 0),
    "transpose": _transpose,
    "unbind": _unbind,
    "unsqueeze": _unsqueeze,
    "values": lambda operator, x: x.values.detach(),
}
