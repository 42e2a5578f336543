"""The model that is being converted, with its example: the one place from which it is called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchferry.compat.scope import Compat
from torchferry.core import origin
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import ConversionError, InputRejected, UsageError, describe_exception
from torchferry.core.interface import describe_shape
from torchferry.core.request import InputOptions
from torchferry.core.resource_limits import ELEMENTS
from torchferry.sources import binding, pytree
from torchferry.sources.call_log import CallLog
from torchferry.sources.snapshot import Snapshot


class BoundModel:
    """Every run starts from one snapshot, in eval mode, and leaves the model as the user had it."""

    def __init__(self, model: torch.nn.Module, given: InputOptions, compat: Compat) -> None:
        self.model, self.compat, self.diagnostics = unwrapped(model), compat, compat.diagnostics
        self.call = binding.bind(self.model, given.inputs)
        found = self.call.tensors()
        if not found:
            raise UsageError("The example holds no tensor, so a file would have no input.")
        self.paths = [path for path, _ in found]
        names = binding.choose_names(pytree.names(self.paths, "input"), given.input_names, "input")
        tensors = dict(zip(names, (tensor for _, tensor in found)))
        _check_tensors(self.model, tensors)
        self._devices = [tensor.device for tensor in tensors.values()]
        #: The inputs and outputs that are bfloat16 for the model, and float32 for a file.
        self.bfloats = {name for name, tensor in tensors.items() if tensor.dtype == torch.bfloat16}
        self.example: Feed = {name: to_numpy(tensor) for name, tensor in tensors.items()}
        self.axes = binding.bind_axes(tensors, self.paths, given.dynamic, given.ranges)
        self.samples: list[Feed] = []
        self.add_samples(given.samples)
        #: Inputs for which somebody else ran the model, with the outputs that they got.
        self.observed_calls: list[tuple[Feed, Outputs]] = []
        self.snapshot = self._as_given = Snapshot(self.model)
        self.changes_itself = False
        #: Makes the context in which a plain run's random numbers are the same each time.
        self.replay: Callable[[], Any] | None = None
        #: For the file's metadata: how an image is prepared, and the names of the classes.
        self.image: dict[str, Any] = {}
        self.labels: list[str] = []
        self.output_names: list[str] = []
        #: The functions that the example goes through.
        self.called = CallLog()
        self.expected = self._first_run(given.output_names)

    def add_samples(self, samples: Sequence[Any] | None) -> None:
        if not isinstance(samples, list | tuple | None):
            raise UsageError("`samples` must be a list, of inputs in the form of the example.")
        self.samples += [self._sample(number, sample) for number, sample in enumerate(samples or [], 1)]

    def takes(self, feed: Feed) -> bool:
        """Whether a file with these axes and ranges can be fed these tensors."""
        try:
            self._sample(0, feed)
        except UsageError:
            return False
        return True

    @contextlib.contextmanager
    def fresh(self) -> Iterator[None]:
        try:
            with contextlib.suppress(NotImplementedError):  # an exported program has one mode only
                self.model.eval()
            with torch.no_grad(), self.compat.running():
                yield
        finally:
            self.changes_itself |= self.snapshot.restore()

    def warm_up(self) -> None:
        """From now on, runs start from the state in which the example leaves the model."""
        with self.fresh():
            self.evaluate(self.example)
            self.snapshot = Snapshot(self.model)
        with self.fresh(), self.called.watched():
            self.evaluate(self.example)

    def close(self) -> None:
        self._as_given.restore()

    def tensors(self, feed: Feed) -> list[torch.Tensor]:
        """A copy of each input, on the device that the example's was on."""
        copies = [torch.tensor(array, device=device) for array, device in zip(feed.values(), self._devices)]
        return [
            x.bfloat16() if name in self.bfloats and x.dtype == torch.float32 else x for name, x in zip(feed, copies)
        ]

    def invoke(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Calls the model on these very tensors. For use inside `fresh`."""
        arguments = self.call.with_tensors(tensors)
        try:
            return self.model(*arguments.args, **arguments.kwargs)
        except ConversionError:
            raise
        except (Exception, SystemExit) as error:
            raise InputRejected(describe_exception(error)) from error

    def evaluate(self, feed: Feed) -> Outputs:
        """The model's outputs on copies of the inputs. For use inside `fresh`."""
        with self.replay() if self.replay else contextlib.nullcontext():
            return self._named(self.invoke(self.tensors(feed)))

    def run(self, feed: Feed) -> Outputs:
        with self.fresh():
            return self.evaluate(feed)

    def _named(self, result: Any) -> Outputs:
        found = [leaf for _, leaf in pytree.results(result)]
        if len(found) != len(self.output_names):
            raise ConversionError(
                (
                    f"The model returns {len(self.output_names)} tensors for the example, and {len(found)} "
                    "for another input."
                ),
                hint="A file has a fixed number of outputs. Fix the axis on which that number depends.",
            )
        return {name: to_numpy(leaf) for name, leaf in zip(self.output_names, found)}

    def _first_run(self, output_names: Sequence[str] | None) -> Outputs:
        try:
            with self.fresh():
                with self.called.watched():
                    result = self.invoke(self.tensors(self.example))
                self._name_outputs(result, output_names)
                return self._named(result)
        except InputRejected as rejection:
            cause = rejection.__cause__ or rejection
            if self.compat.repair_after(cause):
                return self._first_run(output_names)
            shapes = ", ".join(f"{name}: {describe_shape(t.shape)} {t.dtype}" for name, t in self.example.items())
            hint = f"The example is {shapes}. Give one that the model accepts."
            raise UsageError(f"The model rejects the example. {rejection}", origin.of_exception(cause), hint) from cause

    def _name_outputs(self, result: Any, given: Sequence[str] | None) -> None:
        paths = [path for path, _ in pytree.results(result)]
        if not paths:
            raise UsageError(f"The model returns no tensor, but {type(result).__name__}.")
        for path, leaf in pytree.leaves(result):
            if leaf is not None and not any(kept[: len(path)] == path for kept in paths):
                place = "".join(f"[{key!r}]" for key in path)
                self.diagnostics.warn(f"result{place} is no tensor but {type(leaf).__name__}, so it is not an output.")
        inputs = list(self.example)
        self.output_names = binding.choose_names(pytree.names(paths, "output", inputs), given, "output", inputs)
        self.bfloats |= {
            name for name, (_, x) in zip(self.output_names, pytree.results(result)) if x.dtype == torch.bfloat16
        }
        if self.bfloats:
            self.diagnostics.note("Runtimes take and return no bfloat16, so such inputs and outputs are float32.")

    def _sample(self, number: int, sample: Any) -> Feed:
        flat = (
            isinstance(sample, Mapping)
            and set(sample) == set(self.example)
            and all(map(pytree.is_array, sample.values()))
        )
        if flat:  # keyed by the file's input names, as in a .npz
            feed = {name: to_numpy(sample[name]) for name in self.example}
        else:
            try:
                call = binding.bind(self.model, sample)
            except UsageError as error:
                raise UsageError(f"Sample {number}: {error.message}", hint=error.hint) from error
            if [path for path, _ in call.tensors()] != self.paths:
                raise UsageError(
                    f"Sample {number} must hold the same tensors as the example: {', '.join(self.example)}."
                )
            fixed = dict(self.call.constants())
            for path, value in call.constants():
                if isinstance(value, int | float | str | None) and value != fixed.get(path, value):
                    message = (
                        f"Sample {number} has {path[0]}={value!r}, but the file holds the example's {fixed[path]!r}."
                    )
                    raise UsageError(message, hint="Only tensors become inputs of a file.")
            feed = dict(zip(self.example, (to_numpy(tensor) for _, tensor in call.tensors())))
        for name, tensor in feed.items():
            like = self.example[name]
            shape = self.axes.shape(name, like.shape, {label: label for label in self.axes.example})
            fits = tensor.ndim == len(shape) and all(isinstance(n, str) or n == m for n, m in zip(shape, tensor.shape))
            if not fits or tensor.dtype != like.dtype:
                raise UsageError(
                    f"In sample {number}, '{name}' is {describe_shape(tensor.shape)} {tensor.dtype}, but the "
                    f"file takes {describe_shape(shape)} {like.dtype}.",
                    hint="Samples have the example's dtypes, and differ from it only on dynamic axes.",
                )
        for label, size in self.axes.sizes(feed).items():
            if not self.axes.bounds(label)[0] <= size <= self.axes.bounds(label)[1]:
                raise UsageError(f"Sample {number} has {label}={size}, outside the range of that axis.")
        return feed


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Looks through DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def _check_tensors(model: torch.nn.Module, example: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(f"The model's '{name}' has no values yet.", hint="Load its weights, or run it once.")
    for name, tensor in example.items():
        if tensor.numel() > ELEMENTS:
            raise UsageError(f"The input '{name}' has more than {ELEMENTS:,} elements.", hint="Give a smaller example.")
        if tensor.layout != torch.strided or tensor.is_complex():
            raise ConversionError(
                (
                    f"The input '{name}' is a {tensor.layout} tensor of {_dtype_name(tensor)}, which a "
                    "runtime cannot be fed."
                ),
                hint="Wrap the model in one that takes dense float32 tensors.",
            )


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(value: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value.copy()
    if value.layout != torch.strided:
        raise ConversionError(
            f"An output is a {value.layout} tensor of {_dtype_name(value)}, which a runtime cannot return.",
            hint="Wrap the model in one that returns dense float32 tensors.",
        )
    return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True), order="C")
