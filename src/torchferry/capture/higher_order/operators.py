"""Traces torch's higher-order operators, whose plain versions are in `compat/higher_order.py`.

A trace runs those same versions, but with loops that can be captured. So

    state, outputs = scan(cell, state, x)

becomes one Loop over the rows of `x`, whose body is what `cell` did. `cond` needs nothing, as it is a Python branch.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.higher_order import flex_attention
from torchferry.capture.loops.functional import FunctionalLoop, site_at
from torchferry.capture.loops.plans import LoopPlans
from torchferry.capture.tracer.decomposition_loops import MAX_UNROLLED_ITERATIONS
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import higher_order_private
from torchferry.compat.higher_order import Function, HigherOrderFunctions, Step
from torchferry.compat.torch_private import tree_leaves, tree_map
from torchferry.core.patching import patched, redirected


@contextlib.contextmanager
def traced(plain: HigherOrderFunctions, recorder: Recorder, plans: LoopPlans) -> Iterator[None]:
    """Inside the block, the higher-order operators that this thread calls are recorded."""
    associative_scan = higher_order_private.higher_order_function("associative_scan")
    flat_operators: dict[str, Function] = {
        "cond": plain.cond,
        "while_loop": functools.partial(_flat_while_loop, plain),
        "scan": functools.partial(_flat_scan, plain),
        "map_impl": functools.partial(_flat_map, plain),
        "associative_scan": functools.partial(_flat_associative_scan, plain),
        "flex_attention": functools.partial(flex_attention.attend, recorder),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(plain, "loop", functools.partial(_loop, recorder, plans)))
        stack.enter_context(redirected(associative_scan, functools.partial(_associative_scan, plain)))
        stack.enter_context(flex_attention.lazy_block_masks(recorder))
        for name, replacement in flat_operators.items():
            operator_class = higher_order_private.higher_order_class(name)
            stack.enter_context(patched(operator_class, "__call__", _in_this_thread(replacement, operator_class)))
        yield


def _in_this_thread(replacement: Function, operator_class: type) -> Callable[..., Any]:
    thread = threading.get_ident()
    original = operator_class.__call__

    def call(operator: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(operator, *args, **kwargs)
        return replacement(*args, **kwargs)

    return call


def _loop(
    recorder: Recorder, plans: LoopPlans, count: Any, step: Step, carried: list[Any], reads: Any
) -> tuple[list[Any], list[Tensor]]:
    """Takes the place of `HigherOrderFunctions.loop`."""
    where = recorder.guards.current_origin()
    file, line = (where.file, where.line) if where else ("", 0)
    is_long = type(count) is int and count > MAX_UNROLLED_ITERATIONS
    site = site_at(file, line, number=int(is_long), can_exit_early=count is None)
    if is_long:
        plans.requested.add(site)
    return FunctionalLoop(recorder, plans, site, count, step).run(carried, reads)


def _associative_scan(
    plain: HigherOrderFunctions, combine_fn: Function, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    """Combines the elements one by one. torch does so in a tree, whose depth would specialize the length."""
    dim = range(tree_leaves(xs)[0].dim())[dim]
    rows = tree_map(lambda x: x.movedim(dim, 0), xs)
    if reverse:
        rows = tree_map(lambda x: x.flip(0), rows)
    if tree_leaves(rows)[0].shape[0] == 0:
        return xs
    first_rows = tree_map(lambda x: x[0], rows)
    is_first = torch.arange(tree_leaves(rows)[0].shape[0]) == 0
    _, totals = plain.scan(functools.partial(_accumulate, combine_fn), first_rows, (rows, is_first))
    if reverse:
        totals = tree_map(lambda x: x.flip(0), totals)
    return tree_map(lambda x: x.movedim(0, dim), totals)


def _accumulate(combine_fn: Function, total: Any, item: tuple[Any, Tensor]) -> tuple[Any, Any]:
    """The first row goes through the Loop too, which saves a branch on there being only one."""
    row, is_first = item
    row_leaves, structure = higher_order_private.tree_flatten(row)
    combined = tree_leaves(combine_fn(total, row))
    leaves = [torch.where(is_first, own, new) for own, new in zip(row_leaves, combined, strict=True)]
    total = higher_order_private.tree_unflatten(leaves, structure)
    return total, total


# An exported program calls the operators themselves. Their bodies take and return flat sequences of tensors, and take
# what they would have closed over as `additional` arguments.


def _flat_while_loop(
    plain: HigherOrderFunctions, test: Function, body: Function, carried: Any, additional: Sequence[Any], **_: Any
) -> Any:
    return plain.while_loop(
        lambda *values: test(*values, *additional), lambda *values: body(*values, *additional), carried
    )


def _flat_scan(
    plain: HigherOrderFunctions, body: Function, init: Any, xs: Any, additional: Sequence[Any], **_: Any
) -> Any:
    def combine(carried: list[Tensor], row: list[Tensor]) -> tuple[Any, Any]:
        results = body(*carried, *row, *additional)
        return results[: len(init)], results[len(init) :]

    carried, stacked = plain.scan(combine, list(init), list(xs))
    return (*carried, *stacked)


def _flat_map(plain: HigherOrderFunctions, body: Function, xs: Any, additional: Sequence[Any], **_: Any) -> Any:
    return plain.map(lambda row: body(*row, *additional), list(xs))


def _flat_associative_scan(plain: HigherOrderFunctions, body: Function, xs: Any, additional_inputs: Any) -> Any:
    return _associative_scan(plain, lambda total, row: body(*total, *row, *additional_inputs), list(xs), dim=0)
