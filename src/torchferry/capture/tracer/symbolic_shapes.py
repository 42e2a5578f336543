"""Shows symbolic sizes to autograd and to `vmap`, which work in C++, before the recorder sees any operator.

The backward pass is more operators for the recorder. But autograd saves sizes for it:

    y = x.mean(0)       # x is [batch, 3] = [2, 3]. Its gradient would be recorded as `grad.expand(2, 3) / 2`.

So wherever a tensor has a dynamic size, the model gets a `SymbolicShapeTensor`, which wraps the real one. Autograd then
saves `batch`, and the gradient is `grad.expand(batch, 3) / batch`. C++ code that needs a plain number either adds a
guard or throws, so no size is frozen in silence. An operator passes through these layers, from the top down:

    ShapeFunctionMode       wraps the arguments, and replaces the functions whose C++ code needs plain sizes
    SizeFunctionMode        as in any trace
    vmap and autograd       torch's own
    ShapeDispatchMode       unwraps the arguments, and wraps the results
    Recorder                as in any trace: it sees real tensors only

A wrapper claims to be contiguous, whatever its real tensor is, because true strides would need a guard for each size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchferry.capture import refusals
from torchferry.capture.symbolic.sym_node import expression, hint
from torchferry.capture.tracer import differentiable_forms
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.capture.tracer.operator_call import Args, Kwargs
from torchferry.compat import autograd_private, torch_private
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import SymbolicShapeTensor, tree_map_only
from torchferry.core.origin import Origin
from torchferry.shapes import algebra as sym
from torchferry.shapes.expr import Expr

aten = torch.ops.aten

#: These ask about memory, which only the real tensor has.
_ON_REAL_TENSOR = {
    Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous, Tensor.data_ptr, Tensor.untyped_storage, Tensor.tolist,
    Tensor.data.__set__,
}  # fmt: skip
_SIZE_ACCESSORS = {Tensor.shape.__get__, Tensor.size, Tensor.numel}
#: These give a view or a copy, depending on the strides.
_VIEW_OR_COPY = {Tensor.contiguous, Tensor.reshape, torch.reshape, Tensor.reshape_as, Tensor.flatten, torch.flatten}
#: The gradient of these follows the true strides.
_BY_STRIDES = {Tensor.as_strided, torch.as_strided, Tensor.as_strided_}
#: These broadcast their arguments, as the pointwise operators do.
_ALSO_BROADCAST = (aten.expand, aten.copy_, aten.linalg_cross)
#: These make a tensor without a history, and take `requires_grad`. Our handlers for them know nothing of either.
_LEAF_FACTORIES = {torch.tensor, Tensor.new_tensor, torch.linspace}


def real_tensors(tree: Any) -> Any:
    """Replaces each `SymbolicShapeTensor` by its real tensor."""
    return tree_map_only(SymbolicShapeTensor, SymbolicShapeTensor.real_tensor, tree)


def _needs_autograd(function: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call may be differentiated or mapped. `detach_` is carried out by autograd itself."""
    if autograd_private.is_mapping_or_pushing_forward() or function is Tensor.detach_:
        return True
    return torch.is_grad_enabled() and any(x.is_floating_point() or x.is_complex() for x in tensors_in((args, kwargs)))


def _broadcasts(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or operator.overloadpacket in _ALSO_BROADCAST


class SymbolicShapes:
    """The wrappers of one trace, and the two modes that make them."""

    def __init__(self, recorder: Recorder, is_higher_order: bool) -> None:
        self.recorder = recorder
        #: Whether the model may differentiate a backward pass.
        self.is_higher_order = is_higher_order
        self.are_shown = False
        #: The wrappers for real tensors that the model holds, such as a loop's variables. Each gets only one, because
        #: that is where autograd keeps the tensor's history.
        self._wrappers: dict[int, Tensor] = {}
        #: The line of the model that made each node of autograd's graph, by the node's number.
        self.forward_lines: dict[int | None, Origin | None] = {}

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Switches both modes on for the block."""
        self.are_shown = True
        try:
            with ShapeFunctionMode(self), ShapeDispatchMode(self), self.refusing_plain_sizes():
                yield
        finally:
            self.are_shown = False

    @contextlib.contextmanager
    def refusing_plain_sizes(self) -> Iterator[None]:
        """Turns the error of C++ code that cannot take symbolic sizes into a refusal."""
        try:
            yield
        except RuntimeError as error:
            if not autograd_private.needs_plain_sizes(error):
                raise
            raise refusals.needs_plain_sizes(self.recorder.guards.current_origin()) from error

    def note_forward_line(self) -> None:
        """For the start of each operator."""
        node = autograd_private.newest_node_number()
        if node not in self.forward_lines:
            self.forward_lines[node] = self.recorder.guards.current_origin()

    def guard_on_broadcast(self, operands: Sequence[Tensor], result: Tensor) -> None:
        """Branches on whether an operand's dynamic size is 1, where that would broadcast it to another size.

        The gradient is then a sum over that axis. Left alone, autograd takes a symbolic size to be other than 1.
        """
        guards = self.recorder.guards
        with self.recorder.untraced():
            result_dims = self.recorder.aliases.dims(result)
            operand_dims = [self.recorder.aliases.dims(x) for x in operands if x.is_floating_point() or x.is_complex()]
        for dims in operand_dims:
            for size, result_size in zip(reversed(dims), reversed(result_dims)):
                if isinstance(size, Expr) and size != result_size:
                    test = sym.eq(size, 1)
                    guards.broadcast_tests.add(test)
                    guards.branch_on(test, guards.hints(test))

    def is_dynamic(self, tensor: Tensor) -> bool:
        """Whether it is a dense tensor with a dynamic size. A wrapper cannot stand for any other kind."""
        with self.recorder.untraced():
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                return False
            return any(isinstance(size, Expr) for size in self.recorder.aliases.dims(tensor))

    def wrap(self, tensor: Tensor) -> Tensor:
        """Returns a new wrapper. Like a view of a weight, it need not be an inference tensor in inference mode."""
        with torch.inference_mode(tensor.is_inference()):
            return self.recorder.with_symbolic_shape(tensor)

    def update_sizes(self, wrapper: Tensor) -> None:
        """For after a write such as `unsqueeze_`, which may have given the real tensor other sizes."""
        if not isinstance(wrapper, SymbolicShapeTensor):
            return
        with self.recorder.untraced():
            real = wrapper.real_tensor()
            if tuple(map(expression, wrapper.shape)) != tuple(self.recorder.aliases.dims(real)):
                wrapper.data = self.wrap(real)

    def wrap_held(self, tensor: Tensor) -> Tensor:
        """Returns what autograd and `vmap` are to see for a tensor that the model holds."""
        if autograd_private.is_wrapper(tensor) or not self.is_dynamic(tensor):
            return tensor
        identity = torch_private.tensor_identity(tensor)
        if identity not in self._wrappers:
            with self.recorder.untraced(), autograd_private.outside_transforms():
                if tensor.grad_fn is not None:  # Its history has plain sizes.
                    raise refusals.needs_plain_sizes(self.recorder.guards.current_origin())
                self._wrappers[identity] = self.wrap(tensor)
                self._wrappers[identity].requires_grad = tensor.requires_grad
        return self._wrappers[identity]

    def wrap_arguments(self, value: Any) -> Any:
        """Applies `wrap_held` inside plain lists and tuples. Other containers may be lazy, and stay as they are."""
        if isinstance(value, Tensor):
            return self.wrap_held(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.wrap_arguments, value))
        return value


class ShapeFunctionMode(TorchFunctionMode):
    """Prepares each call of torch's Python API for autograd and `vmap`."""

    def __init__(self, shapes: SymbolicShapes) -> None:
        super().__init__()
        self.shapes = shapes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_paused = self.shapes.recorder.is_paused
        if function == Tensor.data.__set__ and not is_paused:
            function(*real_tensors(args))
            self.shapes.update_sizes(args[0])
            return None
        if function in _ON_REAL_TENSOR or (is_paused and function in _SIZE_ACCESSORS):
            return function(*real_tensors(args), **kwargs)
        if is_paused:
            return function(*args, **kwargs)

        args = self.shapes.wrap_arguments(args)
        kwargs = {name: self.shapes.wrap_arguments(value) for name, value in kwargs.items()}
        with self.shapes.refusing_plain_sizes():
            result = self._call(function, args, kwargs)
        if function in _LEAF_FACTORIES:
            result = self.shapes.wrap_held(result).detach()
            result.requires_grad = kwargs.get("requires_grad", False)
        return result

    def _call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if not _needs_autograd(function, args, kwargs):
            # Such a call reaches the recorder whole, as it does in a model that takes no gradient.
            with autograd_private.below_autograd():
                return function(*args, **kwargs)
        if function in _BY_STRIDES and args and isinstance(args[0], SymbolicShapeTensor) and args[0].requires_grad:
            raise refusals.needs_plain_sizes(self.shapes.recorder.guards.current_origin())
        if function in _VIEW_OR_COPY and args and isinstance(args[0], SymbolicShapeTensor):
            args = (self._view_or_copy(function, args, kwargs), *args[1:])
        is_elementary = self.shapes.is_higher_order or autograd_private.is_mapping_or_pushing_forward()
        return differentiable_forms.call(function, args, kwargs, is_elementary)

    def _view_or_copy(self, function: Any, args: Args, kwargs: Kwargs) -> Tensor:
        """Returns a copy of the first argument if the real call would copy it, and else a view of it.

        The wrapper looks contiguous, so the call itself never copies. That would show after a write in place.
        """
        recorder = self.shapes.recorder
        x = args[0]
        real = x.real_tensor()
        with recorder.untraced(), autograd_private.outside_transforms():
            may_alias = recorder.aliases.may_have_gaps(real)
            if real.is_contiguous() and not may_alias:
                return x
            plain_args, plain_kwargs = torch_private.tree_map(hint, real_tensors((args, kwargs)))
            real_result = function(*plain_args, **plain_kwargs)
            is_view = torch_private.shares_memory(real_result, real)
        result = aten.alias(x) if is_view else x.clone(memory_format=torch.contiguous_format)
        if may_alias:
            memory_format = kwargs.get("memory_format", torch.contiguous_format)
            with recorder.untraced():
                recorder.aliases.note_may_alias(x, result, memory_format if function is Tensor.contiguous else None)
        return result


class ShapeDispatchMode(torch_private.DispatchMode):
    """Hands each operator on to the recorder with real tensors, and wraps the results that have a dynamic size."""

    def __init__(self, shapes: SymbolicShapes) -> None:
        super().__init__()
        self.shapes = shapes

    def __torch_dispatch__(self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        recorder = self.shapes.recorder
        self.shapes.note_forward_line()
        arguments = tensors_in((args, kwargs))
        wrappers = {id(x.real_tensor()): x for x in arguments if isinstance(x, SymbolicShapeTensor)}
        if wrappers and operator in (aten.view.default, aten._unsafe_view.default):
            operator = aten.reshape.default  # The real tensor may have strides that allow no view.
        if operator is aten._efficientzerotensor.default:
            operator = aten.zeros.default  # Forward-mode autograd's zeros have no memory, which a constant needs.
        if operator is aten._has_same_storage_numel.default:
            return True  # It asks this before it shares a tangent's memory, which no traced operator looks at.

        def wrap(result: Tensor) -> Tensor:
            if id(result) in wrappers:
                if not recorder.is_paused:
                    self.shapes.update_sizes(wrappers[id(result)])
                return wrappers[id(result)]
            if recorder.is_paused or any(result is x for x in arguments) or not self.shapes.is_dynamic(result):
                return result
            return self.shapes.wrap(result)

        with torch_private.no_function_modes():
            results = operator(*real_tensors(args), **real_tensors(kwargs or {}))
            may_be_differentiated = recorder.uses_autograd and torch.is_grad_enabled() and not recorder.is_paused
            if may_be_differentiated and wrappers and _broadcasts(operator) and isinstance(results, Tensor):
                self.shapes.guard_on_broadcast(real_tensors(arguments), results)
            return tree_map_only(Tensor, wrap, results)
