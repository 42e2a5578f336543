"""Answers the model's questions about sizes and values with symbolic numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchferry.capture import ops, refusals
from torchferry.capture.ops import pooling, recurrent, repeating, spectra
from torchferry.capture.symbolic import numpy_arrays, python_builtins
from torchferry.capture.symbolic.sym_node import hint, is_symbolic
from torchferry.capture.tracer import decomposition_loops, subscripts
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import torch_private

aten = torch.ops.aten


class SizeFunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        sizes, item = recorder.sizes, recorder.item
        #: Each answer may return NotImplemented, to let the function run as it is.
        self._answers: dict[Any, Callable[..., Any]] = {
            Tensor.shape.__get__: lambda x: torch.Size(sizes(x)),
            Tensor.size: lambda x, dim=None: torch.Size(sizes(x)) if dim is None else sizes(x)[dim],
            aten.sym_size.int: lambda x, dim: sizes(x)[dim],
            **dict.fromkeys([Tensor.numel, torch.numel, aten.sym_numel.default], lambda x: math.prod(sizes(x))),
            Tensor.item: item,
            Tensor.__int__: lambda x: int(item(x)),
            Tensor.__float__: lambda x: float(item(x)),
            Tensor.__index__: lambda x: NotImplemented if x.is_floating_point() else int(item(x)),
            Tensor.data.__get__: lambda x: x.detach(),
            Tensor.data.__set__: self._set_data,
            Tensor.stride: self._stride,
            Tensor.data_ptr: self._data_ptr,
            Tensor.numpy: lambda x, **_: numpy_arrays.wrap(x) if self._depends_on_inputs(x) else NotImplemented,
        }
        #: These are written in PyTorch, so the mode stays active inside them.
        self._rewrites: dict[Any, Callable[..., Any]] = {
            Tensor.__getitem__: subscripts.read,
            Tensor.__setitem__: subscripts.write,
            Tensor.tolist: lambda x: python_builtins.to_list(x) if self._depends_on_inputs(x) else NotImplemented,
            Tensor.contiguous: aten.contiguous,  # which would otherwise return early, unseen, on a contiguous example
            Tensor.new: self._new,
            Tensor.new_tensor: lambda x, data, **options: self._tensor(data, **{"dtype": x.dtype} | options),
            **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray], self._tensor),
            torch.nn.functional.scaled_dot_product_attention: self._attention,
            **{
                getattr(torch, name): functools.partial(self._by_rule, name, [])
                for name in ("hann_window", "hamming_window")
            },
            torch.linspace: functools.partial(self._by_rule, "linspace", ["start", "end", "steps"]),
            **{getattr(torch, f"max_pool{n}d"): functools.partial(self._pool, n, torch.amax) for n in (1, 2, 3)},
            **{
                getattr(torch.nn.functional, f"avg_pool{n}d"): functools.partial(self._pool, n, torch.mean)
                for n in (1, 2, 3)
            },
            torch_private.functional.pad: self._pad,
            repeating.repeat: functools.partial(decomposition_loops.record, recorder),
            torch.istft: spectra.istft,
            torch.fft.fftfreq: functools.partial(spectra.frequencies, False),
            torch.fft.rfftfreq: functools.partial(spectra.frequencies, True),
            torch_private.pad_packed_sequence: recurrent.unpack,
        }
        for name in ops.RULES:
            if "upsample" in name:
                self._rewrites[getattr(torch_private.functional, name)] = functools.partial(self._resize, name)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, NotImplemented
        if self.recorder.is_paused:
            args, kwargs = torch_private.tree_map(hint, (args, kwargs))
        elif function in self._answers:
            result = self._answers[function](*args, **kwargs)
        elif function in self._rewrites:
            with self:
                result = self._rewrites[function](*args, **kwargs)
        if result is not NotImplemented:
            return result
        return function(*[_listed(arg) for arg in args], **kwargs)

    def _aside(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.recorder.untraced():
            return function(*args)

    def _depends_on_inputs(self, value: Any) -> bool:
        return bool(self._aside(self.recorder.depends_on_inputs, value))

    def _set_data(self, x: Tensor, source: Tensor) -> None:
        with self.recorder.untraced():
            self.recorder.take_over(x, source)

    def _stride(self, x: Tensor, dim: int | None = None) -> Any:
        """Strides follow the sizes in a way that depends on the layout, so asking for one fixes them."""
        for size in self.recorder.sizes(x):
            int(size)
        return NotImplemented

    def _data_ptr(self, x: Tensor) -> Any:
        where = self.recorder.guards.here()
        if self._depends_on_inputs(x) and not (where and any(sign in where.source for sign in ("==", "!="))):
            raise refusals.raw_memory(where)
        return NotImplemented

    def _tensor(self, data: Any, *args: Any, **options: Any) -> Any:
        data = python_builtins.unwrap(data)
        if isinstance(data, Tensor) or not python_builtins.holds_symbols(data):
            return (
                data.to(options.get("dtype") or data.dtype, copy=True) if isinstance(data, Tensor) else NotImplemented
            )
        return python_builtins.tensor(data, *args, **options)

    def _new(self, x: Tensor, *args: Any, **_: Any) -> Any:
        return python_builtins.legacy_tensor(x.dtype, *args) if python_builtins.holds_symbols(args) else NotImplemented

    def _attention(self, query: Tensor, *args: Any, scale: Any = None, **options: Any) -> Any:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query * scale, *args, scale=1.0, **options) if is_symbolic(scale) else NotImplemented

    def _pool(self, rank: int, reduce: Any, *args: Any, **options: Any) -> Any:
        further = (
            ["dilation", "ceil_mode"]
            if reduce is torch.amax
            else ["ceil_mode", "count_include_pad", "divisor_override"]
        )
        given = dict(zip(["input", "kernel_size", "stride", "padding", *further], args)) | options
        window = [given["kernel_size"], given.get("stride"), given.get("padding", 0)]
        is_plain = set(torch_private.tree_leaves(given.get("dilation", 1))) == {1} and given.get(
            "count_include_pad", True
        )
        if (
            not is_plain
            or given.get("ceil_mode")
            or given.get("divisor_override")
            or not python_builtins.holds_symbols(window)
        ):
            return NotImplemented
        return pooling.pool_by_size(rank, reduce, given["input"], *window)

    def _pad(self, x: Tensor, amounts: Any, mode: str = "constant", value: Any = None) -> Any:
        return aten.constant_pad_nd(x, amounts, value) if is_symbolic(value) else NotImplemented

    def _resize(self, name: str, *args: Any) -> Any:
        return (
            self.recorder.by_rule(name, getattr(torch_private.functional, name), args, {})
            if python_builtins.holds_symbols(args[-1])
            else NotImplemented
        )

    def _by_rule(self, name: str, parameters: list[str], *args: Any, **options: Any) -> Any:
        """For an operator that declares a plain number where the model has a symbolic one."""
        args = (*args, *(options.pop(parameter) for parameter in parameters[len(args) :] if parameter in options))
        return (
            self.recorder.by_rule(name, getattr(torch, name), args, options)
            if any(map(is_symbolic, args))
            else NotImplemented
        )


def _listed(arg: Any) -> Any:
    return arg.data if isinstance(arg, python_builtins.LazyList) else arg
