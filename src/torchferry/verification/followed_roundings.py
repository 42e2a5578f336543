"""Compares a file with a deep quantized model one rounding at a time.

One rounding that goes to the other level changes many in the next layer. After twenty layers, two right files can
differ by a large share of the output, and the tolerance from `quantization_noise` is then too wide to show a fault.

So the file is run with its 8-bit tensors laid open, and the model *follows* it. Wherever the model rounds, it takes
the file's levels in place of its own, provided that they differ only as two right roundings may:

    the model's levels    the file's       the model goes on with
    12  40   7  99        12  41   7  99   12  41   7  99
    12  40   7  99        12  43   5  99   12  40   7  99    and this is the first rounding that was not followed

No difference is passed on then, so a right file gives the outputs of that run almost exactly. Tensors are paired by
value. A wrong pairing cannot excuse a fault, as the model never takes more than one step on a share of the elements.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry.compat import packed_weights, quantized_operators
from torchferry.core import origin
from torchferry.verification.divergence import layouts
from torchferry.verification.quantization_noise import LARGEST_SHARE, RoundingMode, given_scale

#: This many elements may differ on top of their share, which says little in a tiny tensor.
_FEW_ELEMENTS = 2


class FollowedRoundings(RoundingMode):
    """The dispatch mode of one run that follows the tensors of a file."""

    def __init__(self, file_tensors: Iterable[np.ndarray]) -> None:
        super().__init__()
        self._levels_by_size: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        for array in file_tensors:
            if array.dtype in (np.int8, np.uint8):
                self._levels_by_size[array.size].append(array.astype(np.int32))
        #: `FollowedRun` describes these two.
        self.saw_all = True
        self.first_unfollowed: tuple[str, origin.Origin | None] | None = None

    def changed_result(self, name: str, args: Any, result: Any) -> Any:
        if quantized_operators.is_fake(name):
            return self._followed_floats(name, args, result)
        if isinstance(result, Tensor) and result.is_quantized and result.qscheme() == torch.per_tensor_affine:
            return packed_weights.with_levels(result, self._followed_levels(name, result.int_repr()))
        if quantized_operators.gives_levels(name) and not result.is_floating_point():
            return self._followed_levels(name, result)
        if quantized_operators.rounds(name) or name == "round":
            self.saw_all = False
        return result

    def _followed_floats(self, name: str, args: Any, result: Any) -> Any:
        """Most forms of fake quantization return a mask as well."""
        if isinstance(result, tuple):
            return self._followed_floats(name, args, result[0]), *result[1:]
        scale = given_scale(name, args)
        if not torch.as_tensor(scale).all():  # It is switched off.
            return result
        steps = (result / scale).round()
        return (steps + self._moves(name, steps)).mul(scale).to(result.dtype)

    def _followed_levels(self, name: str, levels: Tensor) -> Tensor:
        bounds = torch.iinfo(levels.dtype)
        return (levels.int() + self._moves(name, levels)).clamp(bounds.min, bounds.max).to(levels.dtype)

    def _moves(self, name: str, levels: Tensor) -> Tensor:
        """Returns -1, 0 or 1 for each level, which takes it to that of the file's closest tensor."""
        own = levels.int().numpy(force=True)
        moves = np.zeros_like(own)
        if not own.size:
            return torch.as_tensor(moves, device=levels.device)
        candidates = self._levels_by_size[own.size]
        differences = (_difference(each, own) for array in candidates for each in layouts(array, own.shape))
        close = [difference for difference in differences if _is_rounding(difference)]
        if close:
            moves = min(close, key=np.count_nonzero)
        elif not candidates:
            self.saw_all = False
        elif self.first_unfollowed is None:
            self.first_unfollowed = (name, origin.of_caller())
        return torch.as_tensor(moves, device=levels.device)


def _difference(theirs: np.ndarray, own: np.ndarray) -> np.ndarray:
    """A shift of all levels is left out, since the file may have another zero point. The model never follows it."""
    difference = theirs - own
    return difference - round(difference.mean())


def _is_rounding(difference: np.ndarray) -> bool:
    are_few = np.count_nonzero(difference) <= LARGEST_SHARE * difference.size + _FEW_ELEMENTS
    return bool(are_few and np.abs(difference).max() <= 1)
