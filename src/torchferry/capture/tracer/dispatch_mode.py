"""The dispatch mode, which sees every aten operator that the model runs and decides how to record it.

torch has thousands of operators, and only the common ones have a rule of ours. So the `Recorder` tries these in order:

1. Our decomposition, which is plain PyTorch that is traced in the operator's place.
2. Our rule, and then onnxscript's torch_lib, which both write ONNX nodes. See `translation.py`.
3. torch's own definition of the operator in terms of others, in C++ or in Python, traced like a decomposition.
4. A refused value, which is an error only if an output depends on it.

An operator that writes to an argument is first turned into one that does not. See `mutation.py`. For example:

    mask = torch.ones(3, 3).tril()      # Nothing depends on the inputs, so this only runs. The result is a constant.
    y = x * mask                        # This runs, and the rule for `mul` gives y the value Mul(x, constant).
    y.relu_()                           # This is recorded as `relu`, and the result is assigned to y.

The recorder keeps these things true:

- The model gets real tensors with real contents, so any Python code can go on with them.
- Every tensor that depends on the inputs has a value in the alias tracker, even if that is a refused one.
- An operator is never decomposed inside its own decomposition by torch, so the fallbacks cannot recurse forever.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import ops, refusals
from torchferry.capture.ir import value_ranges
from torchferry.capture.ir.builder import BOOL, DOUBLE, FLOAT, INT64, GraphBuilder, RandomOperator, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import RANDOM, Node, Value
from torchferry.capture.ops import random_ops
from torchferry.capture.symbolic.guards import GuardRecorder
from torchferry.capture.symbolic.sym_node import SymNode, expression, hint, is_symbolic, wrap
from torchferry.capture.tracer import jagged_tensors, mutation, sparse_tensors, strides, subclasses
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.operator_call import Args, Kwargs, OperatorCall
from torchferry.capture.tracer.quantized_tensors import QuantizedTensors
from torchferry.capture.tracer.translation import Rule, Translator
from torchferry.compat import autograd_private, torch_private
from torchferry.compat.kernels import Kernels
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import SymbolicShapeTensor, tree_map
from torchferry.core.errors import ConversionError
from torchferry.core.patching import patched
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym

#: These only check something or set a flag. They compute nothing, so they run without being recorded.
_NOT_RECORDED = {
    "detach_", "requires_grad_", "record_stream",
    "_assert_tensor_metadata", "_assert_async", "_assert_scalar", "_linalg_check_errors",
}  # fmt: skip

#: How deep decompositions may be nested before torch's are no longer tried.
_MAX_DECOMPOSITION_DEPTH = 12

#: The dtype that holds each kind of Python number that `item()` returns.
_ITEM_DTYPES = {bool: BOOL, int: INT64, float: DOUBLE}


class Recorder(torch_private.DispatchMode):
    """The dispatch mode of one trace. The trace session makes a new one for each trace.

    It also leads the rest of the tracer to the graph builder, the guards and the alias tracker.
    """

    def __init__(self, builder: GraphBuilder, guards: GuardRecorder, aliases: AliasTracker, kernels: Kernels) -> None:
        super().__init__()
        self.builder = builder
        self.guards = guards
        self.aliases = aliases
        self.kernels = kernels
        self.translator = Translator(builder, guards, aliases)
        self.sparse = sparse_tensors.SparseTracker(self)
        self.quantized = QuantizedTensors(self)
        #: The session sets this. Decompositions in Python run under it, so that they get symbolic sizes.
        self.function_mode: Any = contextlib.nullcontext()
        #: The session sets this too. It is called before each operator, to show progress.
        self.on_operator: Callable[[], None] = lambda: None
        self.is_paused = False
        #: Whether random ops are recorded with replayed noise. Otherwise they are refused.
        self.replays_noise = False
        #: The vectors that are known to be strictly ascending.
        self.ascending_values: set[Value] = set()
        self.seeds = random_ops.SeedWatch()
        #: Whether the model takes derivatives, and how many of its backward passes have added to a `.grad` so far.
        self.uses_autograd = False
        self.accumulating_passes = 0
        #: The operators whose decompositions are running, outermost first.
        self._decomposing: list[Any] = []
        #: Whether operators are being called by C++ code that must get `SymbolicShapeTensor`s back.
        self._returns_symbolic_shapes = False

        # The builder serves all traces of the session, and reports to this one from here on.
        builder.require = guards.require
        builder.origin = guards.current_origin
        builder.specialize = lambda value: guards.specialize(value, guards.hints(value))

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        """Switches all of torch's modes off inside the block, for the tracer's own work on tensors."""
        with torch_private.no_function_modes(), torch_private.no_dispatch_modes():
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Records nothing inside the block, and lets symbolic numbers act as plain ones.

        Unlike `untraced`, it leaves torch's stack of modes alone, so it need not nest with the model's own blocks.
        """
        with patched(self, "is_paused", True), patched(self.guards, "active", False):
            yield

    def depends_on_inputs(self, value: Any) -> bool:
        """Whether a tensor or a number can differ from one input to another."""
        if isinstance(value, Tensor):
            return self.aliases.depends_on_inputs(value)
        return is_symbolic(value) and value.node.is_symbolic()

    def symbolic_number(self, value: Sym, known: Any = None) -> Any:
        """Returns the number that the model gets for an expression. `known` is its hint, if the caller has that."""
        if known is None:
            known = self.guards.hints(value)
        return wrap(SymNode(self.guards, value, known))

    def sizes(self, tensor: Tensor) -> list[Any]:
        """Returns the tensor's sizes as the model gets them: a symbolic number for each that is dynamic."""
        with self.untraced():
            if autograd_private.is_wrapper(tensor):
                return list(map(_from_cpp, tensor.shape))
            dims = self.aliases.dims(tensor)
            real_shape = tensor.shape
        return [
            self.symbolic_number(size, real) if isinstance(size, Expr) else real for size, real in zip(dims, real_shape)
        ]

    def item(self, tensor: Tensor) -> Any:
        """Returns `tensor.item()`, as a symbolic number if the tensor depends on the inputs."""
        with self.untraced():
            real = tensor.item()
            if not self.aliases.depends_on_inputs(tensor):
                return real
            scalar = self.builder.reshape(self.aliases.value_of(tensor), [])
            scalar = self.builder.cast(scalar, _ITEM_DTYPES.get(type(real), DOUBLE))

        # If the tensor was computed from sizes, the builder knows its content as an expression.
        item = value_ranges.item_of(scalar, type(real)) if scalar.content is None else scalar.content.item()
        if expr.is_data_dependent(item):
            real = self.guards.forced_sizes.get(item, real)
            self.guards.hints.known[item] = real
        return self.symbolic_number(item, real)

    def refused(self, result: Any, args: Args, error: ConversionError) -> Any:
        """Returns the result of a call on `args`, bound so that an output which depends on it raises the error."""
        self.translator.bind_refused(result, args, error)
        return result

    def record_by_rule(self, name: str, function: Callable[..., Tensor], args: Args, kwargs: Kwargs) -> Tensor:
        """Runs a function and records it by the rule of this name, without going through the dispatcher.

        This is for an operator that declares a plain number where the model passes a symbolic one, which the
        dispatcher would specialize.
        """
        with self.untraced():
            result = function(*tree_map(hint, args), **kwargs)
            self.builder.dtype = DTYPES[result.dtype]
            value = ops.RULES[name](self.builder, *tree_map(self.translator.operand, args), **kwargs)
            self.aliases.bind(result, self.translator.fit_to_real(value, result))
        return result

    def record_as(self, operator: Any, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Traces a Python function in the operator's place, with both modes switched on again.

        `Trace` looks for this method in a traceback, to tell that an error came from inside a decomposition.
        """
        self._decomposing.append(operator)
        try:
            with torch_private.function_modes_enabled(), self.function_mode, self:
                return function(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused and jagged_tensors.are_involved(types):
            return NotImplemented  # Their own dispatch needs a mode on the stack, once one has been there.
        if self.is_paused:
            self.guards.count_untraced_step()
            return operator(*tree_map(hint, args), **tree_map(hint, kwargs))

        # The flag is about this operator's caller. Operators that are traced below this one have another.
        returns_symbolic_shapes = self._returns_symbolic_shapes
        self._returns_symbolic_shapes = False
        try:
            with torch_private.no_function_modes():
                plain_args, plain_kwargs = tree_map(_from_cpp, (args, kwargs))
                call = OperatorCall(operator, torch_private.name_of(operator), plain_args, plain_kwargs)
                if jagged_tensors.are_involved(types):
                    return jagged_tensors.record(self, call)
                result = self._record(call)
                if returns_symbolic_shapes:
                    return tree_map(self.with_symbolic_shape, result)
                return result
        finally:
            self._returns_symbolic_shapes = returns_symbolic_shapes

    def _record(self, call: OperatorCall) -> Any:
        """Carries out and records one call, and returns what the model gets."""
        self.on_operator()
        result = subclasses.record(self, call)
        if result is NotImplemented:
            result = self._record_special_case(call)
        if result is not NotImplemented:
            return result

        is_random = _is_random(call)
        if is_random and self.replays_noise and self.seeds.admit_random_op():
            args = (self._make_noise, call.name, *call.args)
            result = self.record_as(call.operator, random_ops.decompose, args, call.kwargs)
            if result is not NotImplemented:
                return result

        # Noise differs from run to run, so it is no more a constant than an input is.
        depends_on_inputs = is_random or any(map(self.depends_on_inputs, call.leaves))
        if call.written_parameters():
            if "::" in call.name and call.operator not in self._decomposing:  # It has no functional form.
                body = ops.DECOMPOSITIONS.get(call.name) or torch_private.custom_op_body(call.operator)
                if body is not None:
                    return self.record_as(call.operator, body, call.args, call.kwargs)
            return mutation.record(self.translator, self.record_as, call, depends_on_inputs, is_random)
        if call.name in ops.DECOMPOSITIONS and (depends_on_inputs or call.name in ops.VIEW_DECOMPOSITIONS):
            result = self._record_our_decomposition(call)
            if result is not NotImplemented:
                return result

        result = self.run_operator(call, ops.RULES.get(call.name))
        if not depends_on_inputs:
            self.translator.bind_constants(call, result)
            return result
        if is_random:
            return self._refuse_random(call, result)
        return self._translate_or_fall_back(call, result)

    def _record_special_case(self, call: OperatorCall) -> Any:
        """Handles custom kernels, `item()`, quantization and what computes nothing. Else returns NotImplemented."""
        if "::" in call.name and call.operator not in self._decomposing:
            kernel = self.kernels.for_operator(call.name, call.operator)
            if kernel is not None:
                return self.record_as(call.operator, kernel, call.args, call.kwargs)
        if call.name in _NOT_RECORDED or call.name.startswith("profiler::"):
            return call.operator(*tree_map(hint, call.args), **call.kwargs)
        if call.name in ("item", "_local_scalar_dense"):
            return self.item(call.args[0])
        if sparse_tensors.is_involved(call):
            return self.sparse.record(call)
        if call.name == "as_strided" and any(map(self.depends_on_inputs, call.leaves)):
            return strides.record_as_strided(self.translator, call)
        return self.quantized.record(call)

    def _record_our_decomposition(self, call: OperatorCall) -> Any:
        """Traces the operator's entry in `ops.DECOMPOSITIONS`. Returns NotImplemented if that declines."""
        if call.name in ops.CHECKED_DECOMPOSITIONS:
            # The real operator raises for some values, and its decomposition does not. An `_ex` operator reports
            # failure in a result instead.
            if self.guards.is_caught() and not call.name.endswith("_ex"):
                raise refusals.caught_operator_error(call.name, self.guards.current_origin())
            self.run_operator(call, None)
        full_call = call.with_defaults()
        result = self.record_as(call.operator, ops.DECOMPOSITIONS[call.name], full_call.args, full_call.kwargs)
        if call.name == "_unique2":
            self.ascending_values.add(self.aliases.value_of(result[0]))
        return result

    def run_operator(self, call: OperatorCall, rule: Rule | None) -> Any:
        """Runs the real operator.

        `Trace` looks for this method in a traceback, to tell that an operator raised and not the model's Python code.
        """
        try:
            return call.run()
        except Exception:
            # Translating the operator notes its shape constraints, which tell what other sizes would fail as well.
            with contextlib.suppress(Exception):
                tensors = tensors_in(call.args)
                likely_dtype = tensors[0].dtype if tensors else torch.get_default_dtype()
                self.translator.build(call, rule, likely_dtype)
            raise

    def _translate_or_fall_back(self, call: OperatorCall, result: Any) -> Any:
        try:
            return self.translator.translate(call, result)
        except Untranslatable as reason:
            if isinstance(reason, RandomOperator) and not self.replays_noise:
                return self._refuse_random(call, result)
            decomposed = self._record_torch_decomposition(call)
            if decomposed is not NotImplemented:
                return decomposed
            return self._refuse_missing(call, result, reason)

    def _refuse_random(self, call: OperatorCall, result: Any) -> Any:
        return self.refused(result, call.args, refusals.random_numbers(call.name, self.guards.current_origin()))

    def _refuse_missing(self, call: OperatorCall, result: Any, reason: Untranslatable) -> Any:
        error = refusals.missing_operator(call.name, str(reason), self.guards.current_origin())
        if not tensors_in(result):
            raise error  # A plain result cannot carry the error until it is known whether an output needs it.
        data_dependent_shape = call.has_tag(torch.Tag.dynamic_output_shape)
        self.translator.bind_refused(result, call.args, error, data_dependent_shape)
        return result

    def _record_torch_decomposition(self, call: OperatorCall) -> Any:
        """Traces torch's own definition of the operator. Returns NotImplemented if there is none that works."""
        if call.operator in self._decomposing or len(self._decomposing) >= _MAX_DECOMPOSITION_DEPTH:
            return NotImplemented
        composite = torch_private.composite_of(call.operator)
        if composite is not None:
            return self.record_composite(call, composite)
        decomposition = torch_private.decomposition_of(call.operator)
        if decomposition is not None:
            with contextlib.suppress(RuntimeError, TypeError, NotImplementedError, AssertionError):
                return self.record_as(call.operator, decomposition, call.args, call.kwargs)
        return NotImplemented

    def record_composite(self, call: OperatorCall, composite: Callable[..., Any]) -> Any:
        """Traces the operator's definition in C++.

        That code reads sizes without asking the function mode. So it is given tensors whose own sizes are symbolic,
        and if it cannot work with those, all sizes of its arguments are specialized.
        """
        dims = [size for x in tensors_in((call.args, call.kwargs)) for size in self.aliases.dims(x)]
        self._decomposing.append(call.operator)
        try:
            if any(isinstance(size, Expr) for size in dims):
                args, kwargs = tree_map(self.with_symbolic_shape, (call.args, call.kwargs))
                try:
                    self._returns_symbolic_shapes = True
                    with self:
                        return tree_map(_from_cpp, composite(*args, **kwargs))
                except RuntimeError:
                    for size in dims:
                        self.builder.specialize(size)
                finally:
                    self._returns_symbolic_shapes = False
            with self:
                return composite(*call.args, **call.kwargs)
        finally:
            self._decomposing.pop()

    def with_symbolic_shape(self, value: Any) -> Any:
        """Wraps a tensor so that C++ sees its symbolic sizes, and contiguous strides. `_from_cpp` undoes that."""
        if not isinstance(value, Tensor):
            return value
        sizes = list(map(self.symbolic_number, self.aliases.dims(value)))
        steps = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        return SymbolicShapeTensor(value, sizes, steps)

    def _make_noise(self, kind: str, shape: Sequence[Any]) -> Tensor:
        """Returns replayed uniform or normal noise, bound to a random node. Random ops are decomposed into this."""
        frame = self.guards.frames[-1]
        frame.noise_count += 1
        dims = [expression(size) for size in shape]
        # Inside a Loop, the node takes the iteration number as an input, as each iteration has noise of its own.
        iterations = [outer.iteration for outer in self.guards.frames if outer.iteration is not None]
        with self.untraced():
            inputs = (self.builder.literal(dims, INT64), *iterations)
            node = Node(
                RANDOM, inputs, {"kind": kind, "offset": random_ops.table_offset()}, self.guards.current_origin()
            )
            noise = random_ops.replayed_noise(kind, [hint(size) for size in shape])
            # The key is the same for this point of the program in every trace, and differs between any two points.
            key = (RANDOM, frame.history, frame.noise_count, *inputs)
            [value] = self.builder.intern_node(key, node, [(FLOAT, dims)])
            self.aliases.bind(noise, value)
        return noise


def _is_random(call: OperatorCall) -> bool:
    """Whether the operator may use random numbers and has no translation, like dropout's, that knows better."""
    may_be_random = call.has_tag(torch.Tag.nondeterministic_seeded)
    return may_be_random and not ops.has_translation(call.name.removesuffix("_"))


def _from_cpp(value: Any) -> Any:
    """Returns the real tensor behind a `SymbolicShapeTensor`, and our own number for a `torch.SymInt` from C++."""
    if isinstance(value, SymbolicShapeTensor):
        return value.real_tensor()
    if is_symbolic(value):
        return wrap(value.node)
    return value
