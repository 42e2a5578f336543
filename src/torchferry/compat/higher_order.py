"""Runs torch's higher-order functions, such as `cond`, `scan` and `while_loop`, as plain Python.

torch's own versions hand their bodies to dynamo, even in eager mode. That takes seconds for each shape of input, and
hides the bodies from a trace. The versions here follow torch's documentation, and all their loops go through one
method, `HigherOrderFunctions.loop`, which a trace replaces with one that records a Loop.

`associative_scan` and `flex_attention` keep torch's own code, which can do without dynamo. Their results depend on more
than a definition says, such as the order of combining, so a file is verified against the real thing.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.compat.higher_order_private import (
    higher_order_function,
    scan_restores_axis,
    tree_flatten,
    tree_unflatten,
)
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import tree_leaves, tree_map
from torchferry.core.patching import copy_of, redirected

Function = Callable[..., Any]

FLEX_ATTENTION_MODULE = "torch.nn.attention.flex_attention"


class Iteration(NamedTuple):
    """What the body of a loop returns."""

    carried: list[Any]
    #: One item for each scan output.
    outputs: Sequence[Tensor] = ()
    #: A bool, or a tensor of one element.
    continues: Any = True


#: The body of a loop. It takes the iteration's index, and the loop-carried values.
Step = Callable[[Any, list[Any]], Iteration]


class HigherOrderFunctions:
    """The plain versions, each with the signature of torch's function of that name. `Compat` owns it."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Inside the block, torch's functions lead here, however the model has imported them."""
        with contextlib.ExitStack() as stack:
            for name in ("cond", "switch", "while_loop", "scan", "map"):
                function = higher_order_function(name)
                if function is not None:
                    stack.enter_context(redirected(function, getattr(self, name)))
            function = higher_order_function("associative_scan")
            stack.enter_context(redirected(function, functools.partial(_in_generic_mode, copy_of(function))))
            if FLEX_ATTENTION_MODULE in sys.modules:
                function = sys.modules[FLEX_ATTENTION_MODULE].flex_attention
                stack.enter_context(redirected(function, functools.partial(_uncompiled, copy_of(function))))
            yield

    def loop(self, count: Any, step: Step, carried: list[Any], reads: Any) -> tuple[list[Any], list[Tensor]]:
        """Runs `step` up to `count` times, or without end for None. Returns the carried values and the scan outputs.

        `reads` leads to all else that `step` uses. A trace looks there for state that the iterations change.
        """
        rows = []
        for index in range(sys.maxsize if count is None else count):
            carried, outputs, continues = step(index, carried)
            rows.append(outputs)
            if not continues:
                break
        return carried, [torch.stack(column) for column in zip(*rows)]

    def cond(self, pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
        if pred:
            return true_fn(*operands)
        return false_fn(*operands)

    def switch(self, index: Any, branches: Sequence[Function], operands: Any = ()) -> Any:
        """An index that is out of range takes the nearest branch."""
        for position, branch in enumerate(branches[:-1]):
            if index <= position:
                return branch(*operands)
        return branches[-1](*operands)

    def while_loop(self, cond_fn: Function, body_fn: Function, carried_inputs: Any) -> Any:
        carried, structure = tree_flatten(tuple(carried_inputs))

        def step(_: Any, carried: list[Any]) -> Iteration:
            carried = tree_leaves(body_fn(*tree_unflatten(carried, structure)))
            return Iteration(carried, continues=cond_fn(*tree_unflatten(carried, structure)))

        if cond_fn(*carried_inputs):
            carried, _ = self.loop(None, step, carried, reads=(cond_fn, body_fn))
        copies = [value.clone() if isinstance(value, Tensor) else value for value in carried]
        return tree_unflatten(copies, structure)

    def scan(
        self, combine_fn: Function, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False, length: Any = None
    ) -> tuple[Any, Any]:
        tensors = tensors_in(xs)
        if tensors:
            dim = range(tensors[0].dim())[dim]
            length = _common_length([x.shape[dim] for x in tensors] + ([] if length is None else [length]))
        elif length is None:
            return init, []
        else:
            xs = None

        def to_rows(x: Tensor) -> Tensor:
            rows = x.movedim(dim, 0)
            return rows.flip(0) if reverse else rows

        def from_rows(rows: Tensor) -> Tensor:
            if reverse:
                rows = rows.flip(0)
            return rows.movedim(0, dim) if dim < rows.dim() and scan_restores_axis() else rows

        carry, stacked = self._scan_rows(combine_fn, init, _map_tensors(to_rows, xs), length, reads=combine_fn)
        return carry, _map_tensors(from_rows, stacked)

    def map(self, f: Function, xs: Any, *args: Any) -> Any:
        length = _common_length([x.shape[0] for x in tree_leaves(xs)])
        if length == 0:
            raise RuntimeError("Leading dimensions of mapped xs cannot be 0.")
        _, stacked = self._scan_rows(lambda _, row: ((), f(row, *args)), (), xs, length, reads=(f, args))
        return stacked

    def _scan_rows(self, combine: Function, init: Any, xs: Any, length: Any, reads: Any) -> tuple[Any, Any]:
        """A scan along the first axis. `init`, `xs` and what `combine` returns may be nested containers."""
        if length == 0:  # only a call can show the shapes of the outputs
            _, output = combine(init, _map_tensors(lambda x: x.new_zeros(x.shape[1:]), xs))
            return init, _map_tensors(lambda y: y.new_zeros((0, *y.shape)), output)
        carried, structure = tree_flatten(init)
        latest_output = None

        def step(index: Any, carried: list[Any]) -> Iteration:
            nonlocal latest_output
            row = _map_tensors(lambda x: x.select(0, index), xs)
            carry, latest_output = combine(tree_unflatten(carried, structure), row)
            return Iteration(tree_leaves(carry), tensors_in(latest_output))

        carried, stacked = self.loop(length, step, carried, reads=(reads, xs))
        remaining = iter(stacked)
        return tree_unflatten(carried, structure), _map_tensors(lambda _: next(remaining), latest_output)


def _map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def _common_length(lengths: Sequence[Any]) -> Any:
    first, *others = lengths
    # Sizes that differ make this fail, and a trace notes that as a shape constraint.
    torch.stack([torch.empty(length, 0) for length in (first, *others)])
    return first


def _in_generic_mode(
    associative_scan: Function, combine_fn: Function, xs: Any, dim: int, reverse: bool = False, combine_mode: str = ""
) -> Any:
    """Both of torch's modes combine the elements in the same order, but only the generic one does without dynamo."""
    return associative_scan(combine_fn, xs, dim, reverse, "generic")


def _uncompiled(function: Function, *args: Any, **kwargs: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return function(*args, **kwargs)
