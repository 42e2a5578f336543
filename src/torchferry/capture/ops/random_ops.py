"""Random numbers. Every draw is made from uniform or normal noise, which a file gets from its runtime.

A runtime's generator cannot be matched. So for verification, both the model and a twin of the file read their noise
from one table, each line of the model at a place of its own.
"""

from __future__ import annotations

import functools
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry.compat import torch_private
from torchferry.core import origin
from torchferry.core.arrays import Feed, Outputs
from torchferry.verification.tolerance import differing_outputs

UNIFORM, NORMAL = "Uniform", "Normal"
#: From a kind and a shape, noise in float32.
Noise = Callable[[str, Sequence[Any]], Tensor]
_TABLE = 8191  # a prime, so that no axis of a tensor is in step with it
_SEEDS = 8  # that may all give one result before the model counts as having a seed of its own


@functools.cache
def noise_table(kind: str) -> np.ndarray:
    random = np.random.default_rng(0)
    return random.random(_TABLE, np.float32) if kind == UNIFORM else random.standard_normal(_TABLE, np.float32)


def table_offset() -> int:
    """Where in the table the running line of the model reads."""
    frame: Any = sys._getframe()
    while frame.f_back and not origin.is_user_code(frame.f_code.co_filename):
        frame = frame.f_back
    return zlib.crc32(f"{frame.f_code.co_name}:{frame.f_lineno}".encode()) % _TABLE


def replayed_noise(kind: str, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.resize(np.roll(noise_table(kind), -table_offset()), math.prod(shape))).view(list(shape))


def _new(kind: str, noise: Noise, size: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return noise(kind, size).to(device, dtype or torch.get_default_dtype())


def _like(kind: str, noise: Noise, x: Tensor, *, dtype: Any = None, **_: Any) -> Tensor:
    return noise(kind, x.shape).to(x.device, dtype or x.dtype)


def _whole(noise: Noise, *given: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    (low, high), size = (0, *given)[-3:-1], given[-1]
    return ((noise(UNIFORM, size) * (high - low)).long().clamp_max(high - low - 1) + low).to(
        device, dtype or torch.int64
    )


def _normal(noise: Noise, mean: Any = 0.0, deviation: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return mean + deviation * _new(NORMAL, noise, size, **options)
    return mean + deviation * _like(NORMAL, noise, mean + deviation)


def _uniform(noise: Noise, x: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return low + (high - low) * _like(UNIFORM, noise, x)


def _bernoulli(noise: Noise, x: Tensor, p: Any, **_: Any) -> Tensor:
    return (noise(UNIFORM, x.shape).to(x.device) < p).to(x.dtype)


def _exponential(noise: Noise, x: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    return -noise(UNIFORM, x.shape).clamp(2**-32, 1 - 2**-24).log().to(x) / rate


def _multinomial(noise: Noise, weights: Tensor, count: Any, replacement: bool = False, **_: Any) -> Tensor:
    """A race of exponential clocks, each as quick as its weight."""
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / _exponential(noise, weights)
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices


def _rrelu(noise: Noise, x: Tensor, _: Tensor, low: float = 1 / 8, high: float = 1 / 3, *rest: Any) -> Tensor:
    return torch.where(x >= 0, x, x * (_uniform(noise, x, low, high) if rest and rest[0] else (low + high) / 2))


#: For an operator whose name ends in an underscore, what it writes.
DRAWS: dict[str, Callable[..., Tensor]] = {
    "rand": functools.partial(_new, UNIFORM),
    "randn": functools.partial(_new, NORMAL),
    "rand_like": functools.partial(_like, UNIFORM),
    "randn_like": functools.partial(_like, NORMAL),
    "randint": _whole,
    "randint_like": lambda noise, x, *bounds, dtype=None, **_: _whole(noise, *bounds, x.shape).to(
        x.device, dtype or x.dtype
    ),
    "randperm": lambda noise, n, dtype=None, device=None, **_: (
        noise(UNIFORM, [n]).argsort(stable=True).to(device, dtype)
    ),
    "normal": _normal,
    "normal_": lambda noise, x, mean=0.0, deviation=1.0, **_: mean + deviation * _like(NORMAL, noise, x),
    "uniform_": _uniform,
    "bernoulli": lambda noise, x, p=None, **_: _bernoulli(noise, x, x if p is None else p),
    "bernoulli_": lambda noise, x, p=0.5, **_: _bernoulli(noise, x, p),
    "exponential_": _exponential,
    "multinomial": _multinomial,
    "rrelu_with_noise": _rrelu,
}


def decompose(noise: Noise, name: str, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented for a draw from the model's own generator, whose very numbers may matter."""
    if name not in DRAWS or kwargs.get("generator") is not None or "out" in kwargs:
        return NotImplemented
    result = DRAWS[name](noise, *args, **kwargs)
    return args[0].copy_(result) if name.endswith("_") else result


class Replay(torch_private.DispatchMode):
    """Inside it, a plain run takes its noise from the table."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = decompose(replayed_noise, torch_private.name_of(operator), *args, **kwargs or {})
        return operator(*args, **kwargs or {}) if result is NotImplemented else result


def follows_global_seed(run: Callable[[Feed], Outputs], feed: Feed) -> bool:
    """Whether the draws follow torch's seed. If the model sets that itself, they are part of what it computes."""
    results = []
    with torch.random.fork_rng():
        for seed in range(1001, 1001 + _SEEDS):
            torch.manual_seed(seed)
            results.append(run(feed))
            if torch.initial_seed() != seed or differing_outputs(results[-1], results[0]):
                return torch.initial_seed() == seed
    return False
