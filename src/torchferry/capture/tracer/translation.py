"""Gives the results of an operator their graph values, after the real operator has run.

For `y = aten.slice(x, 1, 0, w // 2)`, with `x` of shape [n, w] = [2, 8], the translator

1. calls the operator's rule, or else torch_lib, with the value of `x` and the expression `w // 2`;
2. checks the resulting shape [n, w // 2] against the real one, [2, 4];
3. binds `y` to the value and, since `y` shares the memory of `x`, notes how to take the view again after a write.

So a translation whose shape is wrong for this run is never used. A result that cannot be translated gets a *refused*
value instead, whose error is raised only if an output depends on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import ops, refusals
from torchferry.capture.ir.builder import BOOL, FLOAT, GraphBuilder, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import REFUSED, Node, Value
from torchferry.capture.ops.views import reshape_back
from torchferry.capture.symbolic.guards import GuardRecorder
from torchferry.capture.symbolic.sym_node import expression, is_symbolic
from torchferry.capture.tracer import torch_lib
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.operator_call import Args, OperatorCall
from torchferry.capture.tracer.view_tree import View
from torchferry.compat import torch_private
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import tree_leaves, tree_map
from torchferry.core.errors import ConversionError
from torchferry.shapes.expr import Expr, Sym

#: A function that writes an operator's ONNX nodes. See `capture/ops/registry.py`.
Rule = Callable[..., Any]

#: These return memory that is not initialized.
_UNINITIALIZED = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}

#: These return a view or a copy, depending on the strides of their argument.
_VIEW_OR_COPY = {"contiguous", "reshape", "flatten"}


class Translator:
    """Binds the results of operators to values. The `Recorder` owns one, and calls it with the tracer's modes off."""

    def __init__(self, builder: GraphBuilder, guards: GuardRecorder, aliases: AliasTracker) -> None:
        self.builder = builder
        self.guards = guards
        self.aliases = aliases
        self._refusal_numbers = itertools.count()

    def translate(self, call: OperatorCall, result: Any) -> Any:
        """Binds each tensor of the real result to its value, and returns what the model gets.

        Raises Untranslatable if neither a rule nor torch_lib gives values that fit the result.
        """
        outputs = tensors_in(result)
        values = self._checked_values(call, outputs)

        may_alias = call.name in _VIEW_OR_COPY and self.aliases.may_have_gaps(call.args[0])
        if call.args and result is call.args[0]:
            if values[0] is self.aliases.value_of(result) and not may_alias:
                return result
            # The operator returned its argument, but only at these sizes. The result needs a tensor of its own.
            result = torch.ops.aten.alias(result)
            outputs = [result]

        for index, (output, value) in enumerate(zip(outputs, values)):
            if value is None:
                error = refusals.missing_operator(f"result {index} of {call.name}", "", self.guards.current_origin())
                self.bind_refused(output, call.args, error)
            else:
                self.aliases.bind(output, value, self._view_of(call, output, index))
        if may_alias:
            memory_format = None
            if call.name == "contiguous":
                memory_format = call.kwargs.get("memory_format") or torch.contiguous_format
            self.aliases.note_may_alias(call.args[0], result, memory_format)
        return result

    def bind_constants(self, call: OperatorCall, result: Any) -> None:
        """Tracks the results of an operator whose arguments are all constants. It needs no node."""
        if call.name in _UNINITIALIZED:
            result.zero_()  # Otherwise garbage could end up in the file.
        for index, output in enumerate(tensors_in(result)):
            if not any(output is arg for arg in tree_leaves(call.args)):
                self.aliases.bind(output, None, self._view_of(call, output, index))

    def bind_refused(self, result: Any, args: Args, error: ConversionError, data_dependent_shape: bool = False) -> None:
        """Binds each tensor of a result to a refused value.

        The result's sizes are taken as static only if nothing could change them. Otherwise they are unbacked sizes
        of the refused value, so that using one of them is refused too.
        """
        is_dynamic = data_dependent_shape or any(map(self._is_dynamic, tree_leaves(args)))
        for output in tensors_in(result):
            if is_dynamic:
                value = self.refused_value(error, output, [None] * output.dim())
                self.guards.hints.known.update(zip(value.dims, output.shape))
            else:
                value = self.refused_value(error, output, output.shape)
            self.aliases.bind(output, value, self._untranslated_view(output, args))

    def _untranslated_view(self, output: Tensor, args: Args) -> View | None:
        """For a result that shares an argument's memory in a way that no rule describes. No write may pass through."""
        storage = torch_private.storage_identity(output)
        for arg in tensors_in(args):
            if arg is not output and storage is not None and torch_private.storage_identity(arg) == storage:
                return View(self.aliases.state_of(arg), _refuse_write_through_view, None)
        return None

    def refused_value(self, error: ConversionError, real: Tensor, dims: Sequence[Sym]) -> Value:
        """Returns a value that raises the error if an output depends on it."""
        key = (REFUSED, str(error), next(self._refusal_numbers), tuple(dims))
        node = Node(REFUSED, attrs={"error": error})
        [value] = self.builder.intern_node(key, node, [(DTYPES.get(real.dtype, FLOAT), dims)])
        return value

    def _is_dynamic(self, arg: Any) -> bool:
        """Whether an argument is a symbolic number, or a tensor with a symbolic size."""
        if isinstance(arg, Tensor):
            return any(isinstance(size, Expr) for size in self.aliases.dims(arg))
        return is_symbolic(arg)

    def _checked_values(self, call: OperatorCall, outputs: list[Tensor]) -> list[Value | None]:
        """Returns the value of each output, or None for an output that the rule does not compute."""
        if not outputs:
            raise Untranslatable("")
        values = self.build(call, ops.RULES.get(call.name), outputs[0].dtype)
        if len(values) != len(outputs):
            raise Untranslatable("")
        for value, output in zip(values, outputs):
            if value is not None:
                self.apply_forced_sizes(value, output)
        return [None if value is None else self.fit_to_real(value, output) for value, output in zip(values, outputs)]

    def apply_forced_sizes(self, value: Value, real: Tensor) -> None:
        """Truncates a new tensor, or pads it with zeros, where this trace forces one of its unbacked sizes."""
        if value.rank != real.dim():
            return
        for axis, size in enumerate(value.dims):
            forced = self.guards.forced_sizes.get(size, real.shape[axis])
            if forced != real.shape[axis]:
                zeros = real.new_zeros(*real.shape[:axis], forced, *real.shape[axis + 1 :])
                real.data = torch.cat([real, zeros], axis).narrow(axis, 0, forced).clone()

    def fit_to_real(self, value: Value, real: Tensor) -> Value:
        """Checks a value's shape against the real result, and returns the value cast to the real dtype.

        Each size that cannot be evaluated yet, such as a new unbacked one, gets the real size as its hint.
        """
        if value.rank != real.dim():
            raise _wrong_shape(value)
        hints = self.guards.hints
        for size, real_size in zip(value.dims, real.shape):
            try:
                expected = hints(size)
            except KeyError:
                hints.known[size] = real_size
                continue
            # Once something has been forced, the hints need not agree with the real tensors.
            if expected != real_size and not self.guards.was_forced:
                raise _wrong_shape(value)
        return self.builder.cast(value, DTYPES[real.dtype])

    def operand(self, arg: Any) -> Any:
        """Returns an argument as rules take it: a value for a tensor, and an expression for a symbolic number."""
        if isinstance(arg, Tensor):
            return self.aliases.value_of(arg)
        return expression(arg)

    def build(self, call: OperatorCall, rule: Rule | None, dtype: torch.dtype, first: Value | None = None) -> list[Any]:
        """Builds the operator's nodes, by the rule if there is one that accepts the call, and else by torch_lib.

        `dtype` is that of the operator's first result. If `first` is given, it replaces the first argument.
        """
        if dtype not in DTYPES:
            raise Untranslatable(f"a tensor of {dtype}")
        is_complex = dtype.is_complex or any(x.is_complex() for x in tensors_in(call.args))
        if is_complex:
            rule = ops.COMPLEX_RULES.get(call.name, rule)

        full_call = call if rule is None else call.with_defaults()
        if first is None:
            operands = tree_map(self.operand, list(full_call.args))
        else:
            operands = [first, *tree_map(self.operand, list(full_call.args[1:]))]
        options = tree_map(self.operand, full_call.kwargs)
        self.builder.dtype = DTYPES[dtype]
        self.builder.is_channels_last = bool(call.args) and _is_channels_last(call.args[0])

        values = None
        if rule is not None:
            values = rule(self.builder, *operands, **options)
        if values is None:
            if is_complex:
                raise Untranslatable("complex numbers")
            return self._build_with_torch_lib(call, dtype, first)
        if isinstance(values, list | tuple):
            return list(values)
        return [values]

    def _build_with_torch_lib(self, call: OperatorCall, dtype: torch.dtype, first: Value | None) -> list[Value]:
        function = torch_private.torch_lib_function(call.operator)
        if function is None:
            raise Untranslatable("")

        operands = tree_map(self.operand, list(call.args))
        if call.has_tag(torch.Tag.pointwise) and dtype.is_floating_point:
            # torch_lib expects type promotion to have been done.
            for index, operand in enumerate(operands):
                if isinstance(operand, Value) and operand.dtype != BOOL:
                    operands[index] = self.builder.cast(operand)
        if first is not None:
            operands[0] = first

        options = tree_map(self.operand, call.kwargs)
        if "dtype" in options or not tensors_in(call.args):
            options["dtype"] = dtype
        return torch_lib.translate(self.builder, function, operands, options)

    def _view_of(self, call: OperatorCall, output: Tensor, index: int) -> View | None:
        """Describes result number `index` as a view of an argument. Returns None if they share no memory."""
        if not call.args:
            return None
        source = call.args[0]
        if not isinstance(source, Tensor) or not torch_private.shares_memory(output, source):
            return self._untranslated_view(output, call.args[1:])
        is_constant = not self.aliases.depends_on_inputs(source) and not any(map(is_symbolic, tree_leaves(call.args)))
        if is_constant and call.name not in ops.RULES:
            return self._view_by_gather(call, index)
        return self._view_by_translation(call, output.dtype, index)

    def _view_by_translation(self, call: OperatorCall, dtype: torch.dtype, index: int) -> View:
        """Returns a view that is read by translating the operator again, and written through its inverse, if any."""
        rule = ops.RULES.get(call.name)
        inverse = ops.INVERSES.get(call.name)
        parent = self.aliases.state_of(call.args[0])
        # The view must not refer to the parent's real tensor, or no sweep could release that.
        placeholder = torch.empty(0, dtype=call.args[0].dtype)
        template = OperatorCall(call.operator, call.name, [placeholder, *call.args[1:]], call.kwargs)

        def read(parent_value: Value) -> Value:
            return self.build(template, rule, dtype, first=parent_value)[index]

        def write(old_parent: Value, new_view: Value) -> Value:
            assert inverse is not None
            other_args = tree_map(expression, template.with_defaults().args[1:])
            return inverse(self.builder, old_parent, new_view, *other_args)

        return View(parent, read, write if inverse else None, is_reshape=inverse is reshape_back, call=template)

    def _view_by_gather(self, call: OperatorCall, index: int) -> View:
        """Returns a view of a constant, for an operator that has no rule.

        It is read only after a value that depends on the inputs has been written to the constant. The shape is static,
        so running the real operator on the flat indices tells which elements the view has.
        """
        shape = call.args[0].shape

        def read(parent_value: Value) -> Value:
            flat_indices = torch.arange(shape.numel()).view(shape)
            selected = tree_leaves(call.operator(flat_indices, *call.args[1:], **call.kwargs))[index]
            return self.builder.Gather(self.builder.reshape(parent_value, [-1]), self.aliases.constant(selected))

        return View(self.aliases.state_of(call.args[0]), read, None)


def _is_channels_last(arg: Any) -> bool:
    if not isinstance(arg, Tensor) or arg.layout != torch.strided or arg.is_nested or arg.dim() != 4:
        return False
    return arg.is_contiguous(memory_format=torch.channels_last) and not arg.is_contiguous()


def _wrong_shape(value: Value) -> Untranslatable:
    return Untranslatable(f"its translation has the shape {value.dims}")


def _refuse_write_through_view(_: Value) -> Value:
    """A view is taken again only for a write to it, or after one to its parent."""
    raise Untranslatable("a write to memory that this kind of view shares")
