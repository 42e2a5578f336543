"""Records one run of the model."""

from __future__ import annotations

import contextlib
import dis
import re
import sys
import threading
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import onnx_ir as ir
import torch

from torchferry.capture import refusals
from torchferry.capture.ir.builder import FLOAT, GraphBuilder, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import INPUT, Node, Value
from torchferry.capture.rewrite.function_rewriter import Rewriter
from torchferry.capture.symbolic import numpy_arrays, python_builtins
from torchferry.capture.symbolic.guards import CallExit, CallFrame, EndlessLoop, Guard, GuardRecorder, ShapeConstraint
from torchferry.capture.tracer import custom_ops, join_points, torchscript
from torchferry.capture.tracer.aliasing import AliasTracker
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.capture.tracer.function_mode import SizeFunctionMode
from torchferry.compat import torch_private
from torchferry.compat.kernels import Kernel
from torchferry.core import origin
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected, MismatchError
from torchferry.core.interface import Sizes
from torchferry.core.patching import patched
from torchferry.shapes import algebra as sym
from torchferry.shapes.axes import Axes
from torchferry.shapes.expr import Expr
from torchferry.sources import pytree
from torchferry.sources.bound_model import BoundModel, to_numpy

_EMPTY = re.compile(r"non-empty (TensorList|list of Tensors)|numel\(\) == 0|non-zero size|with size 0|of 0 elements")
_REWRITES = 8  # rounds of rewriting before a recording is taken as it is


@dataclass(frozen=True)
class TraceOptions:
    """How to record. The defaults suit nearly every model; the pipeline tries others when a file does not match."""

    #: Whether torch tells the model that it is being exported.
    exporting: bool = True
    #: Axes for which size 1 is recorded on its own: whether a view shares memory can depend on that.
    ones: tuple[str, ...] = ()

    @classmethod
    def after(cls, error: MismatchError, axes: Axes) -> list[TraceOptions]:
        """The manners to try after a mismatch."""
        ones = tuple(name for name, size in (error.sizes or {}).items() if (size == 1) != (axes.example[name] == 1))
        return [cls(exporting=False), *([cls(exporting=False, ones=ones)] if ones else [])]


@dataclass
class Trace:
    sizes: Sizes
    feed: Feed
    root: CallFrame
    was_forced: bool
    values: Outputs = field(default_factory=dict)
    kept: list[custom_ops.KeptCall] = field(default_factory=list)
    error: BaseException | None = None
    #: The values of the sizes and numbers that follow the data, and those of them that were pretended.
    known: Mapping[Expr, object] = field(default_factory=dict)
    forced_sizes: Mapping[Expr, int] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Value]:
        return self.root.call_exit.results

    @property
    def failed_in_python(self) -> bool:
        """Then the guards alone decided it. An operator may fail for reasons of its own."""
        return not origin.is_own_code(self._traceback()[-1].tb_frame.f_code.co_filename) and not any(
            entry.tb_frame.f_code is Recorder._run.__code__ for entry in self._traceback()
        )

    @property
    def failed_on_purpose(self) -> bool:
        """Or as PyTorch does wherever there is nothing to stack or to take the greatest of."""
        is_in_recipe = any(entry.tb_frame.f_code is Recorder.record_as.__code__ for entry in self._traceback())
        if 0 in self.forced_sizes.values() and not is_in_recipe and _EMPTY.search(str(self.error)):
            return True
        if isinstance(self.error, EndlessLoop):
            return True
        if not self.forced_sizes and self.failed_in_python and type(self.error) is ZeroDivisionError:
            return True  # by a plain number, such as the count of a loop that made no turn
        last = self._traceback()[-1]
        return self.failed_in_python and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"

    def _traceback(self) -> list[Any]:
        entries, entry = [], self.error.__traceback__ if self.error else None
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        return entries


class TraceSession:
    """What all the recordings of one model share."""

    def __init__(self, bound_model: BoundModel, axes: Axes, trace_options: TraceOptions) -> None:
        self.bound_model, self.axes, self.trace_options = bound_model, axes, trace_options
        self.builder, self.rewriter = GraphBuilder(), Rewriter()
        self.histories: dict[Hashable, int] = {}
        model = bound_model.model
        self.modules = {id(module): name for name, module in model.named_modules()}
        self.weights = {
            torch_private.tensor_identity(tensor): name
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        symbols = {name: axes.symbol(name) for name in axes.example}
        self.inputs = []
        for name, tensor in bound_model.example.items():
            [term] = self.builder.intern_node(
                (INPUT, name),
                Node(INPUT),
                [(ir.DataType.from_numpy(tensor.dtype), axes.shape(name, tensor.shape, symbols))],
            )
            term.name = name
            self.inputs.append(term)

    def record(
        self, feed: Feed, forced: Mapping[Expr, bool], accepted: bool, counts: Mapping[Expr, int] | None = None
    ) -> Trace:
        """`accepted` says that a plain run succeeds, so that a failure is ours, and a rewrite may mend it."""
        for _ in range(_REWRITES):
            take = _TraceRun(self, feed, forced)
            take.guards.forced_sizes, take.guards.was_forced = counts or {}, bool(counts)
            take.guards.hints.known |= take.guards.forced_sizes
            self.rewriter.interceptors.plans.deleted.clear()
            trace = take.run()
            self.rewriter.interceptors.plans.learn_from(trace.error)
            suspects = take.guards.specializing_functions | (_passed_through(trace.error) if accepted else set())
            if not self.rewriter.add(suspects):
                break
        return trace


def _passed_through(error: BaseException | None) -> set[CodeType]:
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    return {frame.f_code for frame, _ in frames if origin.is_user_code(frame.f_code.co_filename)}


class _TraceRun:
    def __init__(self, session: TraceSession, feed: Feed, forced: Mapping[Expr, bool]) -> None:
        self.session, self.bound_model, self.feed = session, session.bound_model, feed
        self.sizes = session.axes.sizes(feed)
        self.guards = GuardRecorder(self.sizes, session.histories, forced)
        self.aliases = AliasTracker(session.builder, self.bound_model.snapshot, session.weights, self.guards.test)
        self.recorder = Recorder(session.builder, self.guards, self.aliases, self.bound_model.compat.kernels)
        self.recorder.function_mode = SizeFunctionMode(self.recorder)
        self.recorder.replays = self.bound_model.replay is not None
        self.kept: list[custom_ops.KeptCall] = []

    def run(self) -> Trace:
        root, values, error = self.guards.frames[0], {}, None
        self.guards.base = sys._getframe()
        try:
            with self.bound_model.fresh(), torch.inference_mode():
                tensors = self.bound_model.tensors(self.feed)
                for tensor, term in zip(tensors, self.session.inputs):
                    self.aliases.bind(tensor, self.session.builder.cast(term, DTYPES[tensor.dtype]))
                for name in set(self.session.trace_options.ones) & self.sizes.keys():
                    self.guards.branch_on(sym.eq(self.session.axes.symbol(name), 1), self.sizes[name] == 1)
                with self._watching():
                    result = self.bound_model.invoke(tensors)
                outputs = [torch.as_tensor(leaf) for _, leaf in pytree.results(_without_arrays(result))]
                terms = [self.aliases.value_of(output) for output in outputs]
                widened = [self.session.builder.cast(x, FLOAT) if x.dtype == ir.DataType.BFLOAT16 else x for x in terms]
                root.call_exit = CallExit((), widened)
                values = dict(zip(self.bound_model.output_names, map(to_numpy, outputs)))
                _drop_broken_requirements(root, self.guards)
        except InputRejected as rejection:
            error = rejection.__cause__
        except Untranslatable as reason:
            error = reason
        finally:
            self.guards.active = False
            self.session.builder.require = lambda condition: None
        if isinstance(error, Untranslatable):
            raise refusals.missing_operator("this step", str(error), origin.of_exception(error)) from error
        if not error and len(root.call_exit.results) != len(self.bound_model.output_names):
            last = [step for step in root.flat() if isinstance(step, Guard)][-1:]
            if not last:
                raise MismatchError("The model returns another number of tensors while it is recorded.")
            raise refusals.unexplored_branch(
                last[0].expression, last[0].origin, "its sides return different numbers of tensors"
            )
        guards = self.guards
        return Trace(
            self.sizes,
            self.feed,
            root,
            guards.was_forced,
            values,
            self.kept,
            error,
            guards.hints.known,
            guards.forced_sizes,
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        thread, plain_call, plain_repr = threading.get_ident(), torch.nn.Module.__call__, torch.Tensor.__repr__
        plain_parameter, plain_deepcopy = torch.nn.Parameter.__new__, torch.Tensor.__deepcopy__

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or self.recorder.is_paused:
                return plain_call(module, *args, **kwargs)
            frame = self.guards.enter(self.session.modules.get(id(module), self.guards.frames[-1].module))
            start, writes = next(self.aliases.clock), len(self.aliases.written)
            try:
                result = plain_call(module, *args, **kwargs)
                if frame.branches:
                    with self.recorder.untraced():
                        frame.call_exit = join_points.join_at_return(
                            self.recorder, frame, result, [args, kwargs], start, writes
                        )
                return result
            finally:
                self.guards.leave(frame)
                with self.recorder.untraced():
                    self.aliases.sweep()

        def parameter(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
            """`nn.Parameter(x)` needs a tensor that nothing else holds, and we hold all that we see."""
            with self.recorder.untraced():
                result = plain_parameter(cls, data, *args, **kwargs)
                if threading.get_ident() == thread and data is not None:
                    self.aliases.rebind(result, data)
            return result

        def deepcopy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
            with self.recorder.untraced():
                if threading.get_ident() != thread or not self.aliases.depends_on_inputs(tensor):
                    return plain_deepcopy(tensor, memo)
            return tensor.clone()

        def shown(tensor: torch.Tensor, **options: Any) -> Any:
            with self.recorder.untraced():
                return plain_repr(tensor, **options)

        kernels, rewriter = self.bound_model.compat.kernels, self.session.rewriter
        with (
            torch_private.exporting() if self.session.trace_options.exporting else contextlib.nullcontext(),
            torch_private.python_functions_entered(),
            numpy_arrays.numpy_interop(),
            torchscript.interpreted(),
            rewriter.applied(),
            patched(rewriter.interceptors, "recorder", self.recorder),
            patched(kernels, "interceptor", self._kernel),
            patched(torch.nn.Module, "__call__", call),
            patched(torch.nn.Parameter, "__new__", staticmethod(parameter)),
            patched(torch.Tensor, "__deepcopy__", deepcopy),
            patched(torch.Tensor, "__repr__", shown),
            torch.backends.opt_einsum.flags(enabled=False),  # it would order the products by the example's sizes
            self.recorder.function_mode,
            self.recorder,
        ):
            yield

    def _kernel(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not kernel.keep or self.recorder.is_paused:
            return kernel.run_equivalent(args, kwargs)
        with patched(kernel.owner, "interceptor", None), patched(self.session.rewriter.interceptors, "recorder", None):
            result, kept = custom_ops.record_kept_call(self.recorder, kernel, args, kwargs, len(self.kept))
        self.kept.append(kept)
        return result


def _without_arrays(result: Any) -> Any:
    """As the plain run saw it: with no tensor beside them, the arrays are the outputs."""
    leaves = [leaf for _, leaf in pytree.leaves(result)]
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves) or not any(map(python_builtins.is_traced_array, leaves)):
        return result
    return [
        torch.as_tensor(python_builtins.unwrap(leaf))
        for leaf in leaves
        if python_builtins.is_traced_array(leaf) or pytree.is_array(leaf)
    ]


def _drop_broken_requirements(frame: CallFrame, guards: GuardRecorder) -> None:
    """The run succeeded, so one that it broke belongs to an error that the model caught."""
    frame.steps = [step for step in frame.steps if not isinstance(step, ShapeConstraint) or guards.hints(step.test)]
    for step in frame.steps:
        if isinstance(step, CallFrame):
            _drop_broken_requirements(step, guards)
