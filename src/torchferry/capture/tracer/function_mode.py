"""The function mode, which sees calls to torch's Python API before they reach the dispatcher.

The dispatch mode alone would miss two kinds of call. Some never become an operator, and return a plain number. Others
lose a symbolic number on their way to the dispatcher, in C++:

    n, _, h, w = x.shape            # No operator runs. This mode answers with symbolic numbers.
    torch.tensor([h, w])            # C++ would read plain numbers. This mode builds the tensor from operators.
    x[:, :, :32]                    # C++ would skip the slice if h were 32. This mode always slices.

The mode keeps this true: a size or an element that depends on the inputs reaches the model as a symbolic number, or
else under a guard. It records little itself. Every call that it has no handler for runs as it is, and the dispatch mode
records the operators.
"""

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
from torchferry.capture.symbolic import lazy_lists, numpy_arrays, python_data
from torchferry.capture.symbolic.sym_node import hint, is_symbolic
from torchferry.capture.tracer import decomposition_loops, jagged_tensors, mutation, scale_factors, strides, subscripts
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import torch_private, wrapper_tensors

aten = torch.ops.aten

#: Handlers, by the torch function whose arguments they take. One returns NotImplemented to let the function run.
Handlers = dict[Any, Callable[..., Any]]

_WINDOW_PARAMETERS = ["window_length", "periodic", "alpha", "beta"]
_MAX_POOL_PARAMETERS = ["input", "kernel_size", "stride", "padding", "dilation", "ceil_mode"]
_AVG_POOL_PARAMETERS = [
    "input", "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override",
]  # fmt: skip


class SizeFunctionMode(TorchFunctionMode):
    """The function mode of one trace. The trace session makes one for each `Recorder`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self._accessors = self._accessor_handlers()
        self._replacements = self._replacement_handlers()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = NotImplemented
        if self.recorder.is_paused:
            args, kwargs = torch_private.tree_map(hint, (args, kwargs))
        elif jagged_tensors.are_involved(types) and function is not Tensor.__getitem__:
            return jagged_tensors.call_function(self.recorder, function, args, kwargs)
        elif function in self._accessors:
            result = self._accessors[function](*args, **kwargs)
        elif any(map(wrapper_tensors.wrapper_handles_functions, types)):
            return NotImplemented  # torch then calls the class's own handler, with this mode on.
        elif function in self._replacements:
            with self:  # torch switches a mode off while it handles a call.
                result = self._replacements[function](*args, **kwargs)
        if result is not NotImplemented:
            return result
        return function(*[python_data.materialized(arg) for arg in args], **kwargs)

    def _accessor_handlers(self) -> Handlers:
        """Returns the handlers that access a tensor's sizes, elements or memory. They run with this mode off."""
        return {
            Tensor.shape.__get__: self._size,
            Tensor.size: self._size,
            aten.sym_size.int: self._size,
            Tensor.numel: self._numel,
            torch.numel: self._numel,
            aten.sym_numel.default: self._numel,
            Tensor.item: self.recorder.item,
            Tensor.__int__: lambda x: int(self.recorder.item(x)),
            Tensor.__float__: lambda x: float(self.recorder.item(x)),
            Tensor.__index__: self._index,
            Tensor.data.__get__: lambda x: x.detach(),
            Tensor.data.__set__: self._set_data,
            Tensor.nbytes.__get__: lambda x: self._numel(x) * x.element_size(),
            Tensor.stride: self._stride,
            Tensor.storage_offset: self._storage_offset,
            Tensor.data_ptr: self._data_ptr,
            Tensor.numpy: self._numpy,
            numpy_arrays.run_ufunc: self._unknown_ufunc,
            Tensor.is_pinned: self._is_pinned,
        }

    def _replacement_handlers(self) -> Handlers:
        """Returns the handlers that do a function's work in PyTorch. They run with this mode on, like model code."""
        handlers: Handlers = {
            Tensor.__getitem__: subscripts.read,
            Tensor.__setitem__: subscripts.write,
            Tensor.tolist: self._tolist,
            # On an example that is contiguous, the method would return early, and no operator would be seen.
            Tensor.contiguous: aten.contiguous,
            Tensor.new: _new,
            Tensor.new_tensor: _new_tensor,
            torch.tensor: _tensor,
            torch.as_tensor: _as_tensor,
            torch.asarray: _asarray,
            torch.nn.functional.scaled_dot_product_attention: _attention,
            torch.hann_window: functools.partial(self._record_by_rule, "hann_window", _WINDOW_PARAMETERS[:2]),
            torch.hamming_window: functools.partial(self._record_by_rule, "hamming_window", _WINDOW_PARAMETERS),
            torch.linspace: functools.partial(self._record_by_rule, "linspace", ["start", "end", "steps"]),
            torch_private.functional.pad: _pad,
            repeating.repeat: functools.partial(decomposition_loops.record, self.recorder),
            torch.triu_indices: functools.partial(_triangle_indices, torch.triu),
            torch.tril_indices: functools.partial(_triangle_indices, torch.tril),
            torch.istft: spectra.istft,
            **self.recorder.sparse.handlers(),
            torch.fft.fftfreq: functools.partial(spectra.fft_frequencies, False),
            torch.fft.rfftfreq: functools.partial(spectra.fft_frequencies, True),
            torch_private.pad_packed_sequence: recurrent.pad_packed_sequence,
        }
        for rank in (1, 2, 3):
            max_pool = getattr(torch, f"max_pool{rank}d")
            avg_pool = getattr(torch.nn.functional, f"avg_pool{rank}d")
            handlers[max_pool] = functools.partial(_pool, rank, torch.amax, _MAX_POOL_PARAMETERS)
            handlers[avg_pool] = functools.partial(_pool, rank, torch.mean, _AVG_POOL_PARAMETERS)
        for name in ops.RULES:
            if "upsample" in name:
                upsample = scale_factors.with_float_factors(getattr(torch_private.functional, name))
                handlers[upsample] = functools.partial(self._upsample, name)
        return handlers

    def _depends_on_inputs(self, x: Tensor) -> bool:
        with self.recorder.untraced():
            return self.recorder.depends_on_inputs(x)

    def _size(self, x: Tensor, dim: int | None = None) -> Any:
        sizes = self.recorder.sizes(x)
        return torch.Size(sizes) if dim is None else sizes[dim]

    def _numel(self, x: Tensor) -> Any:
        return math.prod(self.recorder.sizes(x))

    def _index(self, x: Tensor) -> Any:
        if x.is_floating_point():
            return NotImplemented  # torch raises its usual error.
        return int(self.recorder.item(x))

    def _set_data(self, x: Tensor, source: Tensor) -> None:
        with self.recorder.untraced():
            mutation.set_data(self.recorder.aliases, x, source)

    def _stride(self, x: Tensor, dim: int | None = None) -> Any:
        layout = self._layout(x)
        if layout is None:
            return NotImplemented
        steps = tuple(map(self.recorder.symbolic_number, layout.strides))
        return steps if dim is None else steps[dim]

    def _storage_offset(self, x: Tensor) -> Any:
        layout = self._layout(x)
        return NotImplemented if layout is None else self.recorder.symbolic_number(layout.offset)

    def _layout(self, x: Tensor) -> strides.Layout | None:
        """Where the layout is not known, this specializes the sizes of the tensor and of those that it is a view of."""
        with self.recorder.untraced():
            layout = strides.layout_of(self.recorder.translator, x)
            if layout is not None:
                return layout
            aliases = self.recorder.aliases
            values = [state.value for state in aliases.state_of(x).lineage() if state.value is not None]
        for value in values:
            for size in value.dims:
                self.recorder.builder.specialize(size)
        return None

    def _data_ptr(self, x: Tensor) -> Any:
        """Refuses to give out the address of a traced tensor, unless it is only compared with another tensor's."""
        if not self._depends_on_inputs(x):
            return NotImplemented
        if not self.recorder.guards.is_comparing_addresses():
            raise refusals.raw_memory(self.recorder.guards.current_origin())
        with self.recorder.untraced():
            self.recorder.aliases.guard_on_sharing(x)
        return NotImplemented

    def _is_pinned(self, x: Tensor) -> bool:
        with self.recorder.untraced():
            return x.is_pinned()

    def _numpy(self, x: Tensor, **_: Any) -> Any:
        if self._depends_on_inputs(x):
            return numpy_arrays.wrap(x.detach())  # The array keeps its shape if that of `x` is changed in place.
        return NotImplemented

    def _unknown_ufunc(self, ufunc: Any, *operands: Any, **options: Any) -> Any:
        error = refusals.unknown_ufunc(ufunc.__name__, self.recorder.guards.current_origin())
        with self.recorder.untraced():
            return self.recorder.refused(numpy_arrays.run_ufunc(ufunc, *operands, **options), operands, error)

    def _tolist(self, x: Tensor) -> Any:
        if not self._depends_on_inputs(x):
            return NotImplemented
        if self.recorder.guards.flow(as_text=False).is_message:
            with self.recorder.untraced():
                return x.tolist()
        return lazy_lists.to_list(x)

    def _upsample(self, name: str, *args: Any) -> Any:
        """Handles symbolic scale factors, which are the last argument, and which the operator declares as floats."""
        if not python_data.holds_symbols(args[-1]):
            return NotImplemented
        return self.recorder.record_by_rule(name, getattr(torch_private.functional, name), args, {})

    def _record_by_rule(self, name: str, positional_names: list[str], *args: Any, **options: Any) -> Any:
        """Handles a symbolic argument of `torch.<name>` for which the operator declares a plain number.

        `positional_names` are the parameters that the rule takes by position, but the model may pass by keyword.
        """
        for parameter in positional_names[len(args) :]:
            if parameter in options:
                args = (*args, options.pop(parameter))
        if not any(map(is_symbolic, args)):
            return NotImplemented
        return self.recorder.record_by_rule(name, getattr(torch, name), args, options)


def _tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    """Handles `torch.tensor`, which always copies, on a tensor or on data with symbolic parts."""
    data = python_data.unwrap(data)
    if isinstance(data, Tensor):
        return data.to(device or data.device, dtype or data.dtype, copy=True)
    if python_data.holds_symbols(data):
        return python_data.tensor(data, dtype, device)
    return NotImplemented


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    """Handles `torch.as_tensor`, which shares the memory of a tensor or an array unless it has to convert it."""
    if python_data.is_traced_array(data):
        data = data.tensor.detach()
    if isinstance(data, Tensor):
        return data.to(device or data.device, dtype or data.dtype)
    return _tensor(data, dtype, device)


def _asarray(obj: Any, *, dtype: Any = None, device: Any = None, copy: bool | None = None, **_: Any) -> Any:
    if copy:
        return _tensor(obj, dtype, device)
    return _as_tensor(obj, dtype, device)


def _new_tensor(x: Tensor, data: Any, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    return _tensor(data, dtype or x.dtype, device or x.device)


def _new(x: Tensor, *args: Any, **_: Any) -> Any:
    if python_data.holds_symbols(args):
        return python_data.legacy_tensor(x.dtype, *args)
    return NotImplemented


def _attention(query: Tensor, *args: Any, scale: Any = None, **options: Any) -> Any:
    """Handles a symbolic scale, which the operator declares as a float, by scaling the query instead."""
    if not is_symbolic(scale):
        return NotImplemented
    return torch.nn.functional.scaled_dot_product_attention(query * scale, *args, scale=1.0, **options)


def _pad(x: Tensor, amounts: Any, mode: str = "constant", value: Any = None) -> Any:
    """Handles a symbolic fill value, which `pad` declares as a float, but `constant_pad_nd` accepts."""
    if not is_symbolic(value):
        return NotImplemented
    return aten.constant_pad_nd(x, amounts, value)


def _triangle_indices(
    triangle: Callable[..., Tensor], row: Any, col: Any, offset: Any = 0, *, dtype: Any = torch.int64, **options: Any
) -> Any:
    """Handles symbolic sizes, as for the pairs among a dynamic number of atoms. The operators declare plain ints."""
    if not python_data.holds_symbols([row, col, offset]):
        return NotImplemented
    return triangle(torch.ones(row, col, **options), offset).nonzero().T.to(dtype).contiguous()


def _pool(rank: int, reduce: Callable[..., Tensor], parameters: list[str], *args: Any, **options: Any) -> Any:
    """Handles a symbolic window, as in `avg_pool2d(x, x.shape[2:])`, if the further options have their defaults."""
    given = dict(zip(parameters, args)) | options
    window = [given["kernel_size"], given.get("stride"), given.get("padding", 0)]
    is_dilated = set(torch_private.tree_leaves(given.get("dilation", 1))) != {1}
    if is_dilated or not given.get("count_include_pad", True):
        return NotImplemented
    if given.get("ceil_mode") or given.get("divisor_override"):
        return NotImplemented
    if not python_data.holds_symbols(window):
        return NotImplemented
    return pooling.pool_with_symbolic_window(rank, reduce, given["input"], *window)
