"""Learns a limit on an axis by trial, after the reference has rejected a size that was thought to be valid.

Capture finds most limits from the model's shape constraints. It cannot find all, and there is no capture when the
reference is a file. So if the example has h=64 and the reference rejects h=81, we try more sizes to choose between
"h is a multiple of 32" and "h is at most 80". A limit that is learned this way rests on those few runs only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchferry.core.interface import Limit

#: The total strides that networks commonly have, and so the numbers that a size may have to be a multiple of.
_COMMON_STRIDES = (2, 4, 8, 16, 32, 64)


def learn_limit(
    name: str, accepted: int, rejected: int, candidates: Sequence[int], runs_at: Callable[[int], bool]
) -> Limit:
    """Returns a limit on the axis `name` that explains why the reference runs at one size and not at another.

    Args:
        name: The axis.
        accepted: Its size in the example.
        rejected: The size at which the reference failed.
        candidates: The sizes that may be tried, in ascending order. They include `rejected`.
        runs_at: Runs the reference with the axis at a size, and returns whether that worked.
    """
    stride = _required_stride(accepted, rejected, candidates, runs_at)
    if stride is not None:
        return Limit(text=f"{name} is a multiple of {stride}", condition=["eq", ["mod", name, stride], 0])
    if rejected < accepted:
        lowest = _last_accepted([size for size in reversed(candidates) if rejected <= size <= accepted], runs_at)
        return Limit(text=f"{name} is at least {lowest}", condition=["le", lowest, name])
    highest = _last_accepted([size for size in candidates if accepted <= size <= rejected], runs_at)
    return Limit(text=f"{name} is at most {highest}", condition=["le", name, highest])


def with_limit(limits: Sequence[Limit], learned: Limit) -> list[Limit]:
    """Returns the limits with a learned one. It replaces those that differ only in their number, as it is stricter."""
    others = [limit for limit in limits if _without_number(limit) != _without_number(learned)]
    return [*others, learned]


def _without_number(limit: Limit) -> str:
    """Turns "h is at most 80" into "h is at most"."""
    return limit["text"].rpartition(" ")[0]


def _required_stride(
    accepted: int, rejected: int, candidates: Sequence[int], runs_at: Callable[[int], bool]
) -> int | None:
    """Finds a stride that explains the rejection: a whole stride past the example works, and half a stride fails."""
    for stride in _COMMON_STRIDES:
        explains_rejection = (rejected - accepted) % stride != 0
        if explains_rejection and accepted + stride in candidates and runs_at(accepted + stride):
            halfway = accepted + stride // 2
            if accepted % stride == 0 and halfway in candidates and not runs_at(halfway):
                return stride
            return None
    return None


def _last_accepted(sizes: Sequence[int], runs_at: Callable[[int], bool]) -> int:
    """Bisects a list of sizes whose first is accepted and whose last is rejected."""
    good = 0
    bad = len(sizes) - 1
    while bad - good > 1:
        middle = (good + bad) // 2
        if runs_at(sizes[middle]):
            good = middle
        else:
            bad = middle
    return sizes[good]
