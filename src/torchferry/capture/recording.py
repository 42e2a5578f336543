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

from torchferry.capture import arrays, custom, idioms, joining, private, refusals, script
from torchferry.capture.memory import DTYPES, Memory
from torchferry.capture.recorder import Recorder
from torchferry.capture.rewriting import Rewriter
from torchferry.capture.surface import Surface
from torchferry.capture.tape import FLOAT, Tape, Untranslatable
from torchferry.capture.terms import INPUT, Node, Term
from torchferry.capture.trail import Choice, Ending, Endless, Frame, Requirement, Trail
from torchferry.compat.kernels import Kernel
from torchferry.core import algebra as sym
from torchferry.core import origin
from torchferry.core.contract import Axes
from torchferry.core.errors import MismatchError
from torchferry.core.expr import Expr
from torchferry.core.interface import Sizes
from torchferry.core.patching import patched
from torchferry.core.reference import Feed, Outputs, Rejected
from torchferry.sources import trees
from torchferry.sources.subject import Subject, to_numpy

_EMPTY = re.compile(r"non-empty (TensorList|list of Tensors)|numel\(\) == 0|non-zero size|with size 0|of 0 elements")
_REWRITES = 8  # rounds of rewriting before a recording is taken as it is


@dataclass(frozen=True)
class Manner:
    """How to record. The defaults suit nearly every model; the pipeline tries others when a file does not match."""

    #: Whether torch tells the model that it is being exported.
    exporting: bool = True
    #: Axes for which size 1 is recorded on its own: whether a view shares memory can depend on that.
    ones: tuple[str, ...] = ()

    @classmethod
    def after(cls, error: MismatchError, axes: Axes) -> list[Manner]:
        """The manners to try after a mismatch."""
        ones = tuple(name for name, size in (error.sizes or {}).items() if (size == 1) != (axes.example[name] == 1))
        return [cls(exporting=False), *([cls(exporting=False, ones=ones)] if ones else [])]


@dataclass
class Recording:
    sizes: Sizes
    feed: Feed
    root: Frame
    diverted: bool
    values: Outputs = field(default_factory=dict)
    kept: list[custom.Kept] = field(default_factory=list)
    error: BaseException | None = None
    #: The values of the sizes and numbers that follow the data, and those of them that were pretended.
    known: Mapping[Expr, object] = field(default_factory=dict)
    counts: Mapping[Expr, int] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Term]:
        return self.root.ending.results

    @property
    def failed_in_python(self) -> bool:
        """Then the guards alone decided it. An operator may fail for reasons of its own."""
        return not origin.is_ours(self._traceback()[-1].tb_frame.f_code.co_filename) and not any(
            entry.tb_frame.f_code is Recorder._run.__code__ for entry in self._traceback()
        )

    @property
    def failed_on_purpose(self) -> bool:
        """Or as PyTorch does wherever there is nothing to stack or to take the greatest of."""
        is_in_recipe = any(entry.tb_frame.f_code is Recorder.record_as.__code__ for entry in self._traceback())
        if 0 in self.counts.values() and not is_in_recipe and _EMPTY.search(str(self.error)):
            return True
        if isinstance(self.error, Endless):
            return True
        if not self.counts and self.failed_in_python and type(self.error) is ZeroDivisionError:
            return True  # by a plain number, such as the count of a loop that made no turn
        last = self._traceback()[-1]
        return self.failed_in_python and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"

    def _traceback(self) -> list[Any]:
        entries, entry = [], self.error.__traceback__ if self.error else None
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        return entries


class Studio:
    """What all the recordings of one model share."""

    def __init__(self, subject: Subject, axes: Axes, manner: Manner) -> None:
        self.subject, self.axes, self.manner = subject, axes, manner
        self.tape, self.rewriter = Tape(), Rewriter()
        self.histories: dict[Hashable, int] = {}
        model = subject.model
        self.modules = {id(module): name for name, module in model.named_modules()}
        self.weights = {
            private.identity(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        symbols = {name: axes.symbol(name) for name in axes.example}
        self.inputs = []
        for name, tensor in subject.example.items():
            [term] = self.tape.special(
                (INPUT, name),
                Node(INPUT),
                [(ir.DataType.from_numpy(tensor.dtype), axes.shape(name, tensor.shape, symbols))],
            )
            term.name = name
            self.inputs.append(term)

    def record(
        self, feed: Feed, forced: Mapping[Expr, bool], accepted: bool, counts: Mapping[Expr, int] | None = None
    ) -> Recording:
        """`accepted` says that a plain run succeeds, so that a failure is ours, and a rewrite may mend it."""
        for _ in range(_REWRITES):
            take = _Take(self, feed, forced)
            take.trail.counts, take.trail.diverted = counts or {}, bool(counts)
            take.trail.hints.known |= take.trail.counts
            self.rewriter.hooks.plans.deleted.clear()
            recording = take.run()
            self.rewriter.hooks.plans.learn_from(recording.error)
            suspects = take.trail.pinning | (_passed_through(recording.error) if accepted else set())
            if not self.rewriter.add(suspects):
                break
        return recording


def _passed_through(error: BaseException | None) -> set[CodeType]:
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    return {frame.f_code for frame, _ in frames if origin.is_users(frame.f_code.co_filename)}


class _Take:
    def __init__(self, studio: Studio, feed: Feed, forced: Mapping[Expr, bool]) -> None:
        self.studio, self.subject, self.feed = studio, studio.subject, feed
        self.sizes = studio.axes.sizes(feed)
        self.trail = Trail(self.sizes, studio.histories, forced)
        self.memory = Memory(studio.tape, self.subject.snapshot, studio.weights, self.trail.test)
        self.recorder = Recorder(studio.tape, self.trail, self.memory, self.subject.compat.kernels)
        self.recorder.surface = Surface(self.recorder)
        self.recorder.replays = self.subject.replay is not None
        self.kept: list[custom.Kept] = []

    def run(self) -> Recording:
        root, values, error = self.trail.frames[0], {}, None
        self.trail.base = sys._getframe()
        try:
            with self.subject.fresh(), torch.inference_mode():
                tensors = self.subject.tensors(self.feed)
                for tensor, term in zip(tensors, self.studio.inputs):
                    self.memory.bind(tensor, self.studio.tape.cast(term, DTYPES[tensor.dtype]))
                for name in set(self.studio.manner.ones) & self.sizes.keys():
                    self.trail.decide(sym.eq(self.studio.axes.symbol(name), 1), self.sizes[name] == 1)
                with self._watching():
                    result = self.subject.invoke(tensors)
                outputs = [torch.as_tensor(leaf) for _, leaf in trees.results(_without_arrays(result))]
                terms = [self.memory.term(output) for output in outputs]
                widened = [self.studio.tape.cast(x, FLOAT) if x.dtype == ir.DataType.BFLOAT16 else x for x in terms]
                root.ending = Ending((), widened)
                values = dict(zip(self.subject.output_names, map(to_numpy, outputs)))
                _drop_broken_requirements(root, self.trail)
        except Rejected as rejection:
            error = rejection.__cause__
        except Untranslatable as reason:
            error = reason
        finally:
            self.trail.active = False
            self.studio.tape.need = lambda condition: None
        if isinstance(error, Untranslatable):
            raise refusals.missing("this step", str(error), origin.raising(error)) from error
        if not error and len(root.ending.results) != len(self.subject.output_names):
            last = [step for step in root.flat() if isinstance(step, Choice)][-1:]
            if not last:
                raise MismatchError("The model returns another number of tensors while it is recorded.")
            raise refusals.unexplored(last[0].subject, last[0].origin, "its sides return different numbers of tensors")
        trail = self.trail
        return Recording(
            self.sizes, self.feed, root, trail.diverted, values, self.kept, error, trail.hints.known, trail.counts
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        thread, plain_call, plain_repr = threading.get_ident(), torch.nn.Module.__call__, torch.Tensor.__repr__
        plain_parameter, plain_deepcopy = torch.nn.Parameter.__new__, torch.Tensor.__deepcopy__

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or self.recorder.is_resting:
                return plain_call(module, *args, **kwargs)
            frame = self.trail.enter(self.studio.modules.get(id(module), self.trail.frames[-1].module))
            start, writes = next(self.memory.clock), len(self.memory.written)
            try:
                result = plain_call(module, *args, **kwargs)
                if frame.branches:
                    with self.recorder.aside():
                        frame.ending = joining.ending(self.recorder, frame, result, [args, kwargs], start, writes)
                return result
            finally:
                self.trail.leave(frame)
                with self.recorder.aside():
                    self.memory.sweep()

        def parameter(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
            """`nn.Parameter(x)` needs a tensor that nothing else holds, and we hold all that we see."""
            with self.recorder.aside():
                result = plain_parameter(cls, data, *args, **kwargs)
                if threading.get_ident() == thread and data is not None:
                    self.memory.rebind(result, data)
            return result

        def deepcopy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
            with self.recorder.aside():
                if threading.get_ident() != thread or not self.memory.is_live(tensor):
                    return plain_deepcopy(tensor, memo)
            return tensor.clone()

        def shown(tensor: torch.Tensor, **options: Any) -> Any:
            with self.recorder.aside():
                return plain_repr(tensor, **options)

        kernels, rewriter = self.subject.compat.kernels, self.studio.rewriter
        with (
            private.exporting() if self.studio.manner.exporting else contextlib.nullcontext(),
            private.python_functions_entered(),
            arrays.understood(),
            script.interpreted(),
            rewriter.applied(),
            patched(rewriter.hooks, "recorder", self.recorder),
            patched(kernels, "interceptor", self._kernel),
            patched(torch.nn.Module, "__call__", call),
            patched(torch.nn.Parameter, "__new__", staticmethod(parameter)),
            patched(torch.Tensor, "__deepcopy__", deepcopy),
            patched(torch.Tensor, "__repr__", shown),
            torch.backends.opt_einsum.flags(enabled=False),  # it would order the products by the example's sizes
            self.recorder.surface,
            self.recorder,
        ):
            yield

    def _kernel(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not kernel.keep or self.recorder.is_resting:
            return kernel.run_equivalent(args, kwargs)
        with patched(kernel.owner, "interceptor", None), patched(self.studio.rewriter.hooks, "recorder", None):
            result, kept = custom.keep(self.recorder, kernel, args, kwargs, len(self.kept))
        self.kept.append(kept)
        return result


def _without_arrays(result: Any) -> Any:
    """As the plain run saw it: with no tensor beside them, the arrays are the outputs."""
    leaves = [leaf for _, leaf in trees.leaves(result)]
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves) or not any(map(idioms.is_array, leaves)):
        return result
    return [torch.as_tensor(idioms.unwrap(leaf)) for leaf in leaves if idioms.is_array(leaf) or trees.is_array(leaf)]


def _drop_broken_requirements(frame: Frame, trail: Trail) -> None:
    """The run succeeded, so one that it broke belongs to an error that the model caught."""
    frame.steps = [step for step in frame.steps if not isinstance(step, Requirement) or trail.hints(step.test)]
    for step in frame.steps:
        if isinstance(step, Frame):
            _drop_broken_requirements(step, trail)
