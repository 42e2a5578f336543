"""Runs the model once under the tracer, and returns what it did as a `Trace`.

A `TraceSession` holds what all the traces of a model share. Above all that is the graph builder, which makes equal
computations the same `Value` in every trace, so that traces are cheap to compare and to merge. A `_TraceRun` holds the
state of a single run, and patches torch for as long as that lasts.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import onnx_ir as ir
import torch

from torchferry.capture import refusals
from torchferry.capture.higher_order import operators, torchscript
from torchferry.capture.ir.builder import FLOAT, GraphBuilder, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import INPUT, Node, Value
from torchferry.capture.loops.plans import Replan, Retrace
from torchferry.capture.rewrite.function_rewriter import Rewriter
from torchferry.capture.symbolic import numpy_arrays, numpy_views, python_data
from torchferry.capture.symbolic.guards import CallExit, CallFrame, GuardRecorder, ShapeConstraint
from torchferry.capture.trace import Trace
from torchferry.capture.tracer import custom_ops, fast_paths, join_points, scale_factors, strides, traced_writes
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.capture.tracer.function_mode import SizeFunctionMode
from torchferry.capture.tracer.gradients import GradientTracer
from torchferry.capture.tracer.view_tree import MayAlias
from torchferry.compat import autograd_private, torch_private
from torchferry.compat.kernels import Kernel
from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError, InputRejected, MismatchError
from torchferry.core.interface import Sizes, describe_sizes
from torchferry.core.patching import patched
from torchferry.shapes import algebra as sym
from torchferry.shapes.axes import Axes
from torchferry.shapes.expr import Expr
from torchferry.sources import pytree
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.change_watcher import ChangeWatcher
from torchferry.sources.file_tensors import to_numpy

_MAX_REWRITE_ROUNDS = 8  # runs that each find more functions to rewrite, before a trace is taken as it is
_MAX_RETRACES = 256  # runs that each learn something about a loop


@dataclass(frozen=True)
class TraceOptions:
    """How to trace. The defaults suit nearly every model; the pipeline tries others when a file does not match."""

    #: Whether torch tells the model that it is being exported.
    exporting: bool = True
    #: Axes for which size 1 is a path of its own, since whether a view shares memory can depend on that.
    branch_on_size_one: tuple[str, ...] = ()
    #: Whether the model's first branch becomes an If around all that follows it, whose sides share no tail.
    keeps_first_branch_whole: bool = False
    #: Given the traces so far and sizes on unexplored paths, it returns inputs by label that resizing would not find.
    real_inputs: Callable[[Sequence[Trace], Sequence[Sizes]], Mapping[str, Feed]] | None = None


class TraceSession:
    """What all the traces of one model share. The explorer owns it."""

    def __init__(self, bound_model: BoundModel, axes: Axes, trace_options: TraceOptions) -> None:
        self.bound_model = bound_model
        #: For progress messages: how often the model has been traced, and why it is being traced now.
        self.run_count = 0
        self.purpose = ""
        self.axes = axes
        self.trace_options = trace_options
        self.builder = GraphBuilder()
        self.rewriter = Rewriter()
        self.derivative_order = bound_model.gradient_use.order
        self.watches_changes = True
        #: Numbers the histories of calls and guard outcomes, so that equal ones are recognized across traces.
        self.histories: dict[Hashable, int] = {}
        model = bound_model.model
        self.module_names = {id(module): name for name, module in model.named_modules()}
        self.weight_names = {
            torch_private.tensor_identity(tensor): name
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        #: The inputs of the graph, with symbolic sizes on their dynamic axes.
        self.inputs = self._make_inputs()

    def between_traces(self, traced_paths: int, open_paths: int) -> None:
        """Forgets the last trace's purpose, and lets a slow exploration say how far it has got."""
        self.purpose = ""
        step = "proving that no size takes another path"
        if open_paths:
            step = f"{traced_paths} of at least {traced_paths + open_paths} paths are traced"
        self.bound_model.diagnostics.working_on(lambda: f"Capturing: {step}")

    def _make_inputs(self) -> list[Value]:
        symbols = {name: self.axes.symbol(name) for name in self.axes.example}
        inputs = []
        for name, array in self.bound_model.example.items():
            dtype = ir.DataType.from_numpy(array.dtype)
            dims = self.axes.shape(name, array.shape, symbols)
            [value] = self.builder.intern_node((INPUT, name), Node(INPUT), [(dtype, dims)])
            value.name = name
            inputs.append(value)
        return inputs

    def trace(
        self,
        feed: Feed,
        forced_outcomes: Mapping[Expr, bool] | None = None,
        forced_sizes: Mapping[Expr, int] | None = None,
        *,
        runs_untraced: bool,
    ) -> Trace:
        """Traces the model on one input. An error of the model is returned in the trace, and not raised.

        A function that specialized a size is rewritten to use interceptors, and the model is then run again.
        `runs_untraced` says that plain PyTorch accepts the input. An error is then the tracer's fault, so the functions
        that it passed through are rewritten too.
        """
        loop_plans = self.rewriter.interceptors.plans
        for _ in range(_MAX_REWRITE_ROUNDS):
            run, trace = self._run_until_loops_fit(feed, forced_outcomes or {}, forced_sizes or {})
            suspects = run.guards.specializing_functions
            if runs_untraced and trace.error is not None:
                suspects = suspects | _user_functions_in_traceback(trace.error)
            if not self.rewriter.add(suspects):
                break
        loop_plans.mark_in_use()
        return trace

    def _run_until_loops_fit(
        self, feed: Feed, forced_outcomes: Mapping[Expr, bool], forced_sizes: Mapping[Expr, int]
    ) -> tuple[_TraceRun, Trace]:
        """Repeats a run that has learnt something about a loop which leaves the earlier traces valid."""
        loop_plans = self.rewriter.interceptors.plans
        for _ in range(_MAX_RETRACES):
            run = _TraceRun(self, feed, forced_outcomes, forced_sizes)
            loop_plans.deleted_temporaries.clear()
            with contextlib.suppress(Retrace):
                trace = run.run()
                if run.aliases.change_watcher.has_missed_a_change:  # paths may have joined that differ
                    self.watches_changes = False
                    continue
                if self.bound_model.gradient_use.order > self.derivative_order:  # on another path than the first
                    self.derivative_order = self.bound_model.gradient_use.order
                    raise Replan
                loop_plans.learn_from(trace.error)
                if run.guards.forced_loop is None:
                    return run, trace
                loop_plans.cut_short.add(run.guards.forced_loop)  # its untraced iterations failed, on made-up values
        raise ConversionError(f"The state of the model's loops is still not known after {_MAX_RETRACES} traces.")


class _TraceRun:
    """The state of one run of the model under the tracer."""

    def __init__(
        self, session: TraceSession, feed: Feed, forced_outcomes: Mapping[Expr, bool], forced_sizes: Mapping[Expr, int]
    ) -> None:
        self.session = session
        self.bound_model = session.bound_model
        self.feed = feed
        self.sizes = session.axes.sizes(feed)
        self.guards = GuardRecorder(self.sizes, session.histories, forced_outcomes)
        watcher = ChangeWatcher(self.bound_model.snapshot, session.watches_changes)
        self.aliases = AliasTracker(session.builder, watcher, session.weight_names, self._guard_on_sharing)
        self.recorder = Recorder(session.builder, self.guards, self.aliases, self.bound_model.compat.kernels)
        self.recorder.function_mode = SizeFunctionMode(self.recorder)
        self.recorder.on_operator = functools.partial(self.bound_model.diagnostics.working_on, self._describe_progress)
        self.recorder.replays_noise = self.bound_model.replay_noise is not None
        self.recorder.uses_autograd = session.derivative_order > 0
        self.gradients = GradientTracer(self.recorder, session.derivative_order, has_dynamic_axes=bool(self.sizes))
        self.guards.forced_sizes = forced_sizes
        self.guards.was_forced = bool(forced_sizes)
        self.guards.hints.known |= forced_sizes
        self.kept_calls: list[custom_ops.KeptCall] = []
        #: The patches are global, so they must let the calls of other threads through.
        self._thread = threading.get_ident()

    def _describe_progress(self) -> str:
        """As in `Capturing: trace 7 at height=65, for the other side of net.py:12, now at net.py:40 in Net.forward`."""
        heading = f"Capturing: trace {self.session.run_count}"
        if self.sizes:
            heading += f" at {describe_sizes(self.sizes)}"
        line = self.guards.current_origin()
        position = f"now at {line.place}" if line else ""
        return ", ".join(filter(None, [heading, self.session.purpose, position]))

    def run(self) -> Trace:
        self.session.run_count += 1
        root = self.guards.frames[0]
        error = None
        self.guards.base_frame = sys._getframe()  # searches of the stack for the model's lines stop at this frame
        try:
            with self.bound_model.isolated_run(), self.gradients.autograd_mode():
                tensors = self._bind_inputs()
                with self._tracing(), self.aliases.change_watcher.watching():
                    result = self.bound_model.invoke(self.gradients.inputs_for_model(tensors))
                root.call_exit = CallExit((), self._output_values(result))
                _drop_broken_constraints(root, self.guards)
                traced_writes.report_writes(self.bound_model, self.recorder, self.feed, tensors)
        except InputRejected as rejection:
            error = rejection.__cause__
        except Untranslatable as reason:
            error = reason
        finally:
            self.guards.active = False
            self.aliases.close()
            self.bound_model.is_quantized |= self.recorder.quantized.rounds_activations
            self.session.builder.require = lambda condition: None
        if isinstance(error, Untranslatable):
            raise refusals.missing_operator("this step", str(error), origin.of_exception(error)) from error
        trace = Trace(
            sizes=self.sizes,
            feed=self.feed,
            root=root,
            was_forced=self.guards.was_forced,
            kept_calls=self.kept_calls,
            error=error,
            hints=self.guards.hints.known,
            forced_sizes=self.guards.forced_sizes,
        )
        if error is None:
            _check_output_count(trace, len(self.bound_model.output_names))
        return trace

    def _bind_inputs(self) -> list[torch.Tensor]:
        """Makes the input tensors, binds them to the graph's inputs, and adds the guards that the options ask for."""
        session = self.session
        tensors = self.bound_model.tensors(self.feed)
        for tensor, value in zip(tensors, session.inputs):
            self.aliases.bind(tensor, session.builder.cast(value, DTYPES[tensor.dtype]))
        for name in set(session.trace_options.branch_on_size_one) & self.sizes.keys():
            self.guards.branch_on(sym.eq(session.axes.symbol(name), 1), self.sizes[name] == 1)
        return tensors

    def _output_values(self, result: Any) -> list[Value]:
        """The graph's values for what the model returned. NumPy has no bfloat16, so that becomes float32."""
        tensors = [torch.as_tensor(leaf) for _, leaf in pytree.output_tensors(_arrays_as_tensors(result))]
        values = [self.aliases.value_of(tensor) for tensor in tensors]
        for index, value in enumerate(values):
            if value.dtype == ir.DataType.BFLOAT16:
                values[index] = self.session.builder.cast(value, FLOAT)
        for tensor in tensors:
            # This refuses what no runtime can return, such as a sparse tensor on a forced path.
            to_numpy(autograd_private.innermost(tensor))
        return values

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Installs the tracer's two modes, and the patches for what those modes cannot see."""
        module_call = self._traced_module_call(torch.nn.Module.__call__)
        new_parameter = self._traced_new_parameter(torch.nn.Parameter.__new__)
        deepcopy = self._traced_deepcopy(torch.Tensor.__deepcopy__)
        tensor_repr = self._untraced_repr(torch.Tensor.__repr__)
        rewriter = self.session.rewriter
        with (
            torch_private.exporting() if self.session.trace_options.exporting else contextlib.nullcontext(),
            torch_private.python_functions_entered(),
            numpy_views.copies_reported(self._note_copied_view),
            numpy_arrays.numpy_interop(),
            self.recorder.seeds.watching() if self.recorder.replays_noise else contextlib.nullcontext(),
            torchscript.interpreted(self.recorder, rewriter.interceptors),
            operators.traced(self.bound_model.compat.higher_order, self.recorder, rewriter.interceptors.plans),
            fast_paths.taken(),
            scale_factors.as_floats(),
            rewriter.applied(),
            patched(rewriter.interceptors, "recorder", self.recorder),
            patched(self.bound_model.compat.kernels, "interceptor", self._call_kernel),
            patched(torch.nn.Module, "__call__", module_call),
            patched(torch.nn.Parameter, "__new__", staticmethod(new_parameter)),
            patched(torch.Tensor, "__deepcopy__", deepcopy),
            patched(torch.Tensor, "__repr__", tensor_repr),
            torch.backends.opt_einsum.flags(enabled=False),  # it would order the products by the example's sizes
            self.recorder.function_mode,
            self.recorder,
            self.gradients.tracing(),
        ):
            yield

    def _guard_on_sharing(self, may_alias: MayAlias) -> None:
        strides.guard_on_view_or_copy(self.recorder.translator, may_alias)

    def _note_copied_view(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        with self.recorder.untraced():
            self.aliases.copied_views.add(source, copy)

    def _traced_module_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Gives each module call a frame for its guards, and joins the paths through it at its return."""

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread or self.recorder.is_paused:
                return original(module, *args, **kwargs)
            caller_name = self.guards.frames[-1].module
            frame = self.guards.enter(self.session.module_names.get(id(module), caller_name))
            start_time = next(self.aliases.clock)
            earlier_writes = len(self.aliases.written_roots)
            try:
                result = original(module, *args, **kwargs)
                if frame.has_guards:
                    with self.recorder.untraced():
                        frame.call_exit = join_points.join_at_return(
                            self.recorder, frame, result, [args, kwargs], start_time, earlier_writes
                        )
                return result
            finally:
                self.guards.leave(frame)
                with self.recorder.untraced():
                    self.aliases.sweep()

        return call

    def _traced_new_parameter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """`nn.Parameter(x)` needs a tensor that nothing else holds, and the tracer holds all that it sees."""

        def new_parameter(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
            with self.recorder.untraced():
                data = data if data is None else autograd_private.innermost(data)
                parameter = original(cls, data, *args, **kwargs)
                if threading.get_ident() == self._thread and data is not None:
                    self.aliases.rebind(parameter, data)
            return parameter

        return new_parameter

    def _traced_deepcopy(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A deep copy of a tensor that depends on the inputs is traced as a clone."""

        def deepcopy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
            with self.recorder.untraced():
                if threading.get_ident() != self._thread or not self.aliases.depends_on_inputs(tensor):
                    return original(tensor, memo)
            return tensor.clone()

        return deepcopy

    def _untraced_repr(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Printing a tensor reads its sizes and values, which must not leave guards behind."""

        def tensor_repr(tensor: torch.Tensor, **options: Any) -> Any:
            with self.recorder.untraced():
                is_traced = threading.get_ident() == self._thread and not self.recorder.is_paused
                is_traced &= not torch_private.is_choosing_overload(sys._getframe(1))
                if is_traced and self.aliases.depends_on_inputs(tensor):
                    self.guards.refuse_unless_message(sys._getframe(1))
                return original(autograd_private.innermost(tensor), **options)

        return tensor_repr

    def _call_kernel(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Traces a custom kernel through its PyTorch equivalent, or as a custom node if the user keeps it."""
        if not kernel.is_kept_op or self.recorder.is_paused:
            return kernel.run_equivalent(args, kwargs)
        with patched(kernel.owner, "interceptor", None), patched(self.session.rewriter.interceptors, "recorder", None):
            result, call = custom_ops.record_kept_call(self.recorder, kernel, args, kwargs, len(self.kept_calls))
        self.kept_calls.append(call)
        return result


def _user_functions_in_traceback(error: BaseException) -> set[CodeType]:
    frames = traceback.walk_tb(error.__traceback__)
    return {frame.f_code for frame, _ in frames if origin.is_user_code(frame.f_code.co_filename)}


def _check_output_count(trace: Trace, expected: int) -> None:
    if len(trace.outputs) == expected:
        return
    guards = trace.guards()
    if not guards:
        raise MismatchError("The model returns another number of tensors while it is traced.")
    last = guards[-1]
    raise refusals.unexplored_branch(last.expression, last.origin, "its sides return different numbers of tensors")


def _arrays_as_tensors(result: Any) -> Any:
    """Finds the outputs as an untraced run does: in a result that holds no tensor, they are the NumPy arrays."""
    leaves = [leaf for _, leaf in pytree.leaves(result)]
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves) or not any(map(python_data.is_traced_array, leaves)):
        return result
    arrays = [leaf for leaf in leaves if python_data.is_traced_array(leaf) or pytree.is_array(leaf)]
    return [torch.as_tensor(python_data.unwrap(array)) for array in arrays]


def _drop_broken_constraints(frame: CallFrame, guards: GuardRecorder) -> None:
    """Removes the shape constraints that a successful run broke. Each belongs to an error that the model caught."""
    frame.steps = [step for step in frame.steps if not isinstance(step, ShapeConstraint) or guards.hints(step.test)]
    for step in frame.steps:
        if isinstance(step, CallFrame):
            _drop_broken_constraints(step, guards)
