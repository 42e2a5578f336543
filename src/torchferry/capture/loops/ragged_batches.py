"""Substitutes for the functions that cut a tensor into a dynamic number of pieces, or pad such pieces into a batch.

    pieces = x.split(lengths.tolist())              a lazy list of `Pieces`
    pad_sequence([f(piece) for piece in pieces])    a Loop, and then one Gather

torch's own functions take a real list, which would specialize its length. On one, a substitute calls the original.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from torchferry.capture.loops.lists import LoopList, sizes_along
from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.pieces import Pieces
from torchferry.capture.symbolic.sym_node import expression, is_symbolic
from torchferry.compat import nested_private


def substitute(function: Any) -> Callable[..., Any] | None:
    """What to call in place of `function`, or None if it is none of those that this module knows."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, Tensor) and function.__name__ in _METHODS:
        return functools.partial(_call, function, functools.partial(_METHODS[function.__name__], owner))
    # The search is by identity, since the model may call an object that is not hashable.
    for original, lazy_function in _FUNCTIONS.items():
        if original is function:
            return functools.partial(_call, function, lazy_function)
    return None


def _call(original: Callable[..., Any], lazy_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = lazy_function(*args, **kwargs)
    if result is not None:
        return result
    args = tuple(python_data.materialized(arg) for arg in args)
    return original(*args, **{name: python_data.materialized(arg) for name, arg in kwargs.items()})


def _as_pieces(items: Any) -> Pieces | None:
    """The items as pieces along their first axis, if they are a lazy list of tensors that differ on no other."""
    if not isinstance(items, Pieces | LoopList) or not items.is_lazy:
        return None
    pieces = items if isinstance(items, Pieces) else items.as_pieces()
    return pieces if pieces.axis == 0 else None


# Each of the following takes the arguments of the function that it replaces, and returns None to decline.


def _split(tensor: Tensor, sizes: Any = None, dim: int = 0, **by_keyword: Any) -> Pieces | None:
    """The sizes have another keyword in each of torch's spellings."""
    sizes = next(iter(by_keyword.values()), sizes)
    if not isinstance(sizes, python_data.LazyList) or not sizes.is_lazy:
        return None
    return Pieces.in_a_row(tensor, dim, python_data.tensor(sizes, torch.int64, tensor.device))


def _tensor_split(input: Tensor, cuts: Any = None, dim: int = 0, **by_keyword: Any) -> Pieces | None:
    cuts = next(iter(by_keyword.values()), cuts)
    if isinstance(cuts, python_data.LazyList) and cuts.is_lazy:
        cuts = python_data.tensor(cuts, torch.int64)
    if not isinstance(cuts, Tensor) or cuts.dim() != 1 or not is_symbolic(cuts.shape[0]):
        return None
    size = input.shape[dim]
    cuts = torch.where(cuts < 0, cuts + size, cuts).clamp(0, size)  # as the bounds of a slice are read
    starts = torch.cat([cuts.new_zeros(1), cuts])
    ends = torch.cat([cuts, cuts.new_full([1], size)])
    return Pieces(input, dim, starts, (ends - starts).clamp_min(0))


def _vstack(tensors: Any, **others: Any) -> Tensor | None:
    rank = _rank_of_items(tensors)
    if not rank or others:
        return None
    return tensors.joined(torch.stack if rank == 1 else torch.cat, 0)


def _hstack(tensors: Any, **others: Any) -> Tensor | None:
    rank = _rank_of_items(tensors)
    if not rank or others:
        return None
    return tensors.joined(torch.cat, 0 if rank == 1 else 1)


def _rank_of_items(items: Any) -> int | None:
    """The rank of the tensors in a lazy list. None for any other list."""
    if not isinstance(items, Pieces | LoopList) or not items.is_lazy:
        return None
    if isinstance(items, Pieces):
        return items.source.dim()
    return items.common_rank()


def _pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor | None:
    pieces = _as_pieces(sequences)
    if pieces is None:
        return None
    batch = pieces.padded(padding_value, pads_left=padding_side == "left")
    return batch if batch_first else batch.transpose(0, 1).contiguous()


def _pack_sequence(sequences: Any, enforce_sorted: bool = True) -> rnn.PackedSequence | None:
    pieces = _as_pieces(sequences)
    if pieces is None:
        return None
    return rnn.pack_padded_sequence(pieces.padded(0), pieces.sizes, batch_first=True, enforce_sorted=enforce_sorted)


def _unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> Pieces | None:
    if not is_symbolic(lengths.shape[0]):
        return None
    if not batch_first:
        padded_sequences.transpose_(0, 1)  # PyTorch, too, changes its argument
    is_inside = torch.arange(padded_sequences.shape[1], device=lengths.device) < lengths[:, None]
    return Pieces.in_a_row(padded_sequences[is_inside], 0, is_inside.sum(1))


def _nested_tensor(
    items: Any = None, dtype: Any = None, device: Any = None, layout: Any = None, **others: Any
) -> Tensor | None:
    """PyTorch would compare the sizes of all the items with each other, and each comparison would be a branch.

    The older, strided layout hides its sizes from a tracer. The same items are traced as a jagged tensor in its place.
    """
    if others:
        return None
    pieces = _as_pieces(items)
    if pieces is not None:
        values = pieces.joined(torch.cat, 0)
        sizes = pieces.sizes
    elif _differ_in_first_size_only(items):
        values = torch.cat(items)
        sizes = sizes_along(items, 0)
    else:
        return None
    longest: Any = sizes.max().item()
    return torch.nested.nested_tensor_from_jagged(values.to(device, dtype), lengths=sizes, max_seqlen=longest)


def _differ_in_first_size_only(items: Any) -> bool:
    if not isinstance(items, list | tuple) or not all(isinstance(x, Tensor) and x.dim() for x in items):
        return False
    return len({(x.dtype, *map(expression, x.shape[1:])) for x in items}) == 1


def _unbind(input: Tensor, dim: int = 0) -> Pieces | None:
    """The items of a jagged nested tensor."""
    if not nested_private.is_jagged_type(type(input)) or dim != 0 or not is_symbolic(input.size(0)):
        return None
    offsets = input.offsets().long()
    return Pieces(input.values(), nested_private.ragged_axis_of(input) - 1, offsets[:-1], offsets.diff())


_METHODS: dict[str, Callable[..., Any]] = {
    "split": _split,
    "split_with_sizes": _split,
    "tensor_split": _tensor_split,
    "unbind": _unbind,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.split: _split,
    torch.split_with_sizes: _split,
    torch.tensor_split: _tensor_split,
    torch.unbind: _unbind,
    torch.vstack: _vstack,
    torch.hstack: _hstack,
    torch.nested.nested_tensor: _nested_tensor,
    torch.nested.as_nested_tensor: _nested_tensor,
    rnn.pack_sequence: _pack_sequence,
    rnn.pad_sequence: _pad_sequence,
    rnn.unpad_sequence: _unpad_sequence,
}
