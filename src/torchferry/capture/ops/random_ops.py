"""Random ops, and a way to verify a model that has them.

Every random op is decomposed into arithmetic on uniform or normal noise, which the written file gets from its runtime:

    torch.randint(3, 10, size)   becomes   3 + floor(7 * uniform noise)
    torch.bernoulli(p)           becomes   uniform noise < p

No runtime's generator gives the same numbers as PyTorch's, so the outputs of that file cannot be compared with the
model's. For verification, the noise is therefore *replayed* from a fixed table. The model reads the table under
`Replay`, and a stand-in graph, which is the same graph but for its noise nodes, reads it too. The place at which a
random op starts to read depends only on the lines of the model that led to it. So the two sides agree without counting
calls, whatever branches and loops come before.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry.compat import torch_private
from torchferry.core import origin
from torchferry.sources.bound_model import running_frames

# The kinds of noise.
UNIFORM = "Uniform"
NORMAL = "Normal"
#: A source of noise. It takes a kind and a shape, and returns a float32 tensor.
Noise = Callable[[str, Sequence[Any]], Tensor]

#: The table repeats to fill a large tensor. Its size is a prime, so that the tensor's rows are not in step with it.
_TABLE_SIZE = 8191
#: The first of the seeds that `SeedWatch` sets. It is arbitrary, so that no model sets it too.
_FIRST_MARK = 0x5D1F_93A7_C4E2_08B6
#: The names that Python gives to the frames of comprehensions.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


@functools.cache
def noise_table(kind: str) -> np.ndarray:
    """Returns the fixed table of one kind of noise, which is the same in every process."""
    generator = np.random.default_rng(0)
    if kind == UNIFORM:
        return generator.random(_TABLE_SIZE, np.float32)
    return generator.standard_normal(_TABLE_SIZE, np.float32)


def table_offset() -> int:
    """Returns where in the table the running call in the model reads, from a hash of its place and its callers'.

    So a helper gets other noise at each place that calls it. The iterations of a loop read the same noise, which only
    weakens the comparison: in the written file, each has its own.
    """
    places = []
    for frame in running_frames():
        # A call is known by its span in the source. Its instruction moves once Python has specialized the code.
        places.append((frame.f_code.co_name, origin.running_span(frame)))
        if frame.f_code.co_name in _COMPREHENSIONS or frame.f_code.co_flags & inspect.CO_GENERATOR:
            break  # Rewritten code may run these from another place than the model does.
    return zlib.crc32(repr(places).encode()) % _TABLE_SIZE


def replayed_noise(kind: str, shape: Sequence[int]) -> Tensor:
    """Reads noise from the table, starting at the running call's offset and wrapping around at the end."""
    table = np.roll(noise_table(kind), -table_offset())
    return torch.from_numpy(np.resize(table, math.prod(shape))).view(list(shape))


def _new_noise(kind: str, noise: Noise, size: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return noise(kind, size).to(device, dtype or torch.get_default_dtype())


def _noise_like(kind: str, noise: Noise, x: Tensor, *, dtype: Any = None, **_: Any) -> Tensor:
    return noise(kind, x.shape).to(x.device, dtype or x.dtype)


def _randint(noise: Noise, *args: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    """The arguments are (high, size) or (low, high, size)."""
    if len(args) == 2:
        args = (0, *args)
    low, high, size = args
    # The product can round up to `high - low`, which is out of range.
    offsets = (noise(UNIFORM, size) * (high - low)).long().clamp_max(high - low - 1)
    return (offsets + low).to(device, dtype or torch.int64)


def _randint_like(noise: Noise, x: Tensor, *bounds: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _randint(noise, *bounds, x.shape).to(x.device, dtype or x.dtype)


def _randperm(noise: Noise, n: int, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return noise(UNIFORM, [n]).argsort(stable=True).to(device, dtype)


def _normal(noise: Noise, mean: Any = 0.0, deviation: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return mean + deviation * _new_noise(NORMAL, noise, size, **options)
    # One or both are tensors. Their sum has the shape and dtype of the result.
    return mean + deviation * _noise_like(NORMAL, noise, mean + deviation)


def _normal_like(noise: Noise, x: Tensor, mean: float = 0.0, deviation: float = 1.0, **_: Any) -> Tensor:
    return mean + deviation * _noise_like(NORMAL, noise, x)


def _uniform_like(noise: Noise, x: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return low + (high - low) * _noise_like(UNIFORM, noise, x)


def _bernoulli_like(noise: Noise, x: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
    return (noise(UNIFORM, x.shape).to(x.device) < p).to(x.dtype)


def _bernoulli(noise: Noise, x: Tensor, p: Tensor | float | None = None, **_: Any) -> Tensor:
    """Without `p`, the probabilities are `x` itself."""
    return _bernoulli_like(noise, x, x if p is None else p)


def _exponential_like(noise: Noise, x: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    """The noise is kept away from 0 and 1, so that the result is neither infinite nor zero."""
    return -noise(UNIFORM, x.shape).clamp(2**-32, 1 - 2**-24).log().to(x) / rate


def _multinomial(noise: Noise, weights: Tensor, count: Any, replacement: bool = False, **_: Any) -> Tensor:
    """Divides each weight by exponential noise. A quotient is the largest with a chance in proportion to its weight.

    The `count` largest are a sample without replacement. With replacement, each sample has noise of its own.
    """
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    scores = weights / _exponential_like(noise, weights)
    if replacement:
        return scores.argmax(-1)
    # Weights of zero would tie, and `topk` orders ties differently in each runtime.
    positions = torch.arange(weights.shape[-1], device=weights.device)
    return torch.where(weights > 0, scores, -1.0 - positions).topk(count).indices


def _rrelu(
    noise: Noise, x: Tensor, _slopes: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, *_: Any
) -> Tensor:
    is_nonnegative = x >= 0
    slope = _uniform_like(noise, x, low, high) if training else (low + high) / 2
    return torch.where(is_nonnegative, x, x * slope)


#: The decomposition of each random op. It takes a source of noise, and then the operator's arguments, in which the
#: defaults are not filled in. For an in-place operator, it returns what is to be written.
_DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "rand": functools.partial(_new_noise, UNIFORM),
    "randn": functools.partial(_new_noise, NORMAL),
    "rand_like": functools.partial(_noise_like, UNIFORM),
    "randn_like": functools.partial(_noise_like, NORMAL),
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": _randperm,
    "normal": _normal,
    "normal_": _normal_like,
    "uniform_": _uniform_like,
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli_like,
    "exponential_": _exponential_like,
    "multinomial": _multinomial,
    "rrelu_with_noise": _rrelu,
}


def decompose(noise: Noise, name: str, *args: Any, **kwargs: Any) -> Any:
    """Computes the operator `name` from `noise`, or returns NotImplemented if it has no such decomposition.

    It also declines a call with `out=`, and one with the model's own generator, whose exact numbers may matter.
    """
    if name not in _DECOMPOSITIONS or kwargs.get("generator") is not None or "out" in kwargs:
        return NotImplemented
    result = _DECOMPOSITIONS[name](noise, *args, **kwargs)
    if name.endswith("_"):
        return args[0].copy_(result)
    return result


class Replay(torch_private.DispatchMode):
    """A dispatch mode in which random ops read the noise table. A `BoundModel` enters it to run a random model."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = decompose(replayed_noise, torch_private.name_of(operator), *args, **kwargs)
        if result is NotImplemented:
            return operator(*args, **kwargs)
        return result


class SeedWatch:
    """Notices that a traced model has seeded torch's generator, or rewound it as `fork_rng` does.

    The numbers that follow are then part of what the model computes, and a runtime's noise cannot take their place.
    Replayed noise does not use the generator, so its seed is free to serve as a mark. Each random op checks the mark
    that the one before it left, and leaves a new one. A recorder owns this.
    """

    def __init__(self) -> None:
        self._mark = _FIRST_MARK

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._mark)
            yield

    def admit_random_op(self) -> bool:
        """Returns whether the model has left the generator alone since the last random op."""
        if torch.initial_seed() != self._mark:
            return False
        self._mark += 1
        torch.default_generator.manual_seed(self._mark)
        return True
