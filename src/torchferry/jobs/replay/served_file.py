"""Runs one file in place of one call: tensors go to the runtime as arrays, and come back in the model's containers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, list_briefly
from torchferry.core.interface import Port, describe_shape, permute_ports
from torchferry.core.job_results import ServedCalls
from torchferry.jobs.load import FileSession
from torchferry.jobs.replay.carried_state import CarriedState
from torchferry.shapes.axes import is_fixed_size
from torchferry.sources import binding, call_form, methods, pytree, result_form
from torchferry.sources.call_form import CallForm
from torchferry.sources.file_tensors import to_numpy
from torchferry.verification import tolerance

#: The error between outputs of different shapes, or between a number and NaN. JSON has no infinity.
_INCOMPARABLE = sys.float_info.max
_ABSENT = object()


class OtherCallError(ConversionError):
    """A call has other arguments than the one that a file stands for, whatever its tensors are."""


class ServedFile:
    """A file that is open in its runtime, with the count and the error of the calls that it has answered."""

    def __init__(self, path: Path, provider: str | None, diagnostics: Diagnostics) -> None:
        self.path = path
        self.calls = 0
        self.max_abs_error: float | None = None
        self._diagnostics = diagnostics
        self._session = FileSession(path.absolute(), provider)
        self._interface = self._session.interface
        if self._interface.call is None:
            self.close()
            raise UsageError(
                f"{path} does not say which call of which module it stands for.",
                hint="Convert the module or its method with this release, and without --pre or --post. A plain "
                "function, or a file that was cut or comes from another tool, cannot be replayed.",
            )
        self.form = CallForm.from_json(self._interface.call, path)
        self._ports = permute_ports(self._interface.own_inputs, self._interface.to_model)
        self._state = None
        if self._interface.state:
            self._state = CarriedState(path, self.form, self._session.state, diagnostics)

    def close(self) -> None:
        self._session.close()

    def summary(self) -> ServedCalls:
        return ServedCalls(file=str(self.path), call=self.form.name, calls=self.calls, max_abs_error=self.max_abs_error)

    def feed_for(self, entry: torch.nn.Module, call: binding.Call) -> Feed:
        """Returns the file's inputs for a call. Raises ConversionError if the file does not stand for that call."""
        arguments = call.values
        own = {name: value for name, value in arguments.items() if name not in self.form.carried_arguments}
        call = _with_defaults(entry, replace(call, values=own), self.form.variables)
        given = {call_form.dotted(path): tensor for path, tensor in call.tensors()}
        constants = []
        for path, leaf in call.constants():
            if call_form.dotted(path) in self.form.variables and pytree.is_number(leaf):
                given[call_form.dotted(path)] = np.asarray(leaf)
            else:
                constants.append((path, leaf))
        if given.keys() != set(self.form.inputs):
            raise OtherCallError(
                f"{self.path} takes {list_briefly(self.form.inputs)}, and this call has tensors at "
                f"{list_briefly(given)}.",
                hint="`torchferry record --all` writes a file for each way in which a script calls its model.",
            )
        self._check_constants(call_form.constants_of(entry, constants))
        feed = {}
        for port, argument in zip(self._ports, self.form.inputs):
            array = to_numpy(given[argument])
            self._check_input(port, array, is_variable=argument in self.form.variables)
            feed[port["name"]] = _permuted(array, self._interface.to_file)
        if self._state is not None:
            self._session.state = self._state.before_call(methods.owner_of(entry), arguments)
        try:
            self._session.prepare((), feed)
        except UsageError as error:
            hint = "Convert again with a wider --range, or record a script that makes such a call."
            raise ConversionError(f"{self.path} cannot serve this call. {error.message}", hint=hint) from error
        return feed

    def _check_constants(self, constants: dict[str, str]) -> None:
        for path in constants | self.form.constants:
            held = self.form.constants.get(path, "its default")
            passed = constants.get(path, "its default")
            if held != passed:
                raise OtherCallError(
                    f"{self.path} holds '{path}' as {held}, and this call passes {passed}.",
                    hint="A number becomes an input with --variable. `torchferry record --all` writes a file for each "
                    "way in which a script calls its model.",
                )

    def _check_input(self, port: Port, array: np.ndarray, is_variable: bool) -> None:
        """A model may treat integers and floats differently, as when it scales bytes. So only the width may differ."""
        name = port["name"]
        if array.dtype.kind != np.dtype(port["dtype"]).kind and not is_variable:
            raise ConversionError(f"{self.path} takes '{name}' as {port['dtype']}, and this call has {array.dtype}.")
        if array.ndim != len(port["shape"]):
            shapes = f"{describe_shape(port['shape'])}, and this call has {describe_shape(array.shape)}"
            raise ConversionError(f"{self.path} takes '{name}' as {shapes}.")
        for axis, (declared, size) in enumerate(zip(port["shape"], array.shape)):
            if is_fixed_size(declared) and declared != size:
                raise ConversionError(
                    f"In {self.path}, axis {axis} of '{name}' is fixed at {declared}, and this call has {size}: "
                    f"the file takes {describe_shape(port['shape'])}, and not {describe_shape(array.shape)}.",
                    hint="Convert again with that axis in --dynamic.",
                )

    def answer(
        self, module: torch.nn.Module, call: binding.Call, feed: Feed, in_pytorch: Callable[[], Any], compares: bool
    ) -> Any:
        """Returns the file's result for the call that `feed_for` was last given. `in_pytorch` makes the real call."""
        result = self._run(feed, call)
        if self._state is None and not compares:
            return result
        expected = in_pytorch()
        if compares:
            result = self._compare(result, expected)
        if self._state is None:
            return result
        self._state.after_call(module, call.values, self._session.state)
        # A model may hand its cache back, for the script to pass to the next call.
        caches = [call.values.get(name) for name in self.form.carried_arguments]
        absent = [path for path, form in result_form.nodes(self.form.result) if form["kind"] == "absent"]
        returned = {path: cache for path in absent for cache in caches if _item_at(expected, path) is cache}
        return pytree.with_leaves(result, returned)

    @property
    def has_state(self) -> bool:
        return self._state is not None

    def try_out(self, feed: Feed) -> list[np.ndarray]:
        """Returns the file's outputs, and counts no call."""
        return [np.array(array) for array in self._session.run((), feed).values()]

    def _run(self, feed: Feed, call: binding.Call) -> Any:
        arrays = [_permuted(array, self._interface.to_model) for array in self._session.run((), feed).values()]
        tensors = [array for array in call.arrays_as_given() if isinstance(array, torch.Tensor)]
        device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
        float_types = self._float_types(call)

        def make_output(form: result_form.Form) -> Any:
            array = arrays[form["index"]]
            if form["type"] == "number":
                return array.item()
            if form["type"] == "array":
                return array.astype(form["dtype"])
            dtype = float_types.get(form["dtype"], getattr(torch, form["dtype"]))
            return torch.from_numpy(np.array(array, order="C")).to(device, dtype)

        self.calls += 1
        return result_form.build(self.form.result, make_output)

    def _float_types(self, call: binding.Call) -> dict[str | None, torch.dtype]:
        """A script that feeds halves to a float32 file expects halves back. This maps the one type to the other."""
        tensors = {call_form.dotted(path): tensor for path, tensor in call.tensors()}
        for argument in self.form.inputs:
            if argument in tensors and tensors[argument].is_floating_point():
                return {self.form.float_dtype: tensors[argument].dtype}
        return {}

    def _compare(self, result: Any, expected: Any) -> Any:
        """Takes the error of a result against PyTorch's. Returns it without the constants that turn out to vary."""
        stale = {}
        for path, form in result_form.nodes(self.form.result):
            if form["kind"] == "absent":
                continue
            truth = _item_at(expected, path)
            if form["kind"] == "output" and (pytree.is_array(truth) or pytree.is_number(truth)):
                self._add_error(path, _as_array(_item_at(result, path)), _as_array(truth))
            elif form["kind"] == "constant":
                if pytree.is_array(truth) or truth != form["value"]:
                    is_in_size = isinstance(_item_at(result, path[:-1]), torch.Size)  # That holds only integers.
                    stale_path = path[:-1] if is_in_size else path
                    stale[stale_path] = result_form.Absent(result_form.describe_path(stale_path))
            elif not _has_same_keys(truth, form):
                raise ConversionError(
                    f"In this call, PyTorch's {result_form.describe_path(path)} has another form than {self.path} "
                    "was converted with.",
                    hint="`torchferry record` converts the model as the script has set it up.",
                )
        return pytree.with_leaves(result, stale)

    def _add_error(self, path: pytree.Path, got: np.ndarray, expected: np.ndarray) -> None:
        error = np.inf
        if got.shape == expected.shape:
            error = float(tolerance.distance(got, expected).max(initial=0))
        if error == np.inf:
            how = "an infinity or a NaN" if got.shape == expected.shape else "its shape"
            self._diagnostics.warn(
                f"In some calls, {result_form.describe_path(path)} of {self.path} differs from PyTorch's in {how}."
            )
        self.max_abs_error = max(min(error, _INCOMPARABLE), self.max_abs_error or 0.0)

    def warn_of_limits(self, compares: bool) -> None:
        """Says what the script may get otherwise than from PyTorch, without any error showing it."""
        if not self._interface.verified:
            self._diagnostics.warn(f"{self.path} was not verified when it was converted.")
        if self.form.changed_arguments:
            effect = "The script sees PyTorch's changes" if compares else "With --no-compare, the script sees none"
            self._diagnostics.warn(
                f"{self.form.name} changes {list_briefly(self.form.changed_arguments)} in place, and {self.path} does "
                f"not. {effect}."
            )
        nodes = result_form.nodes(self.form.result)
        numbers = [path for path, form in nodes if form["kind"] == "constant" and form["value"] is not None]
        if numbers and not compares:
            listed = list_briefly(map(result_form.describe_path, numbers))
            self._diagnostics.warn(f"{self.path} does not compute {listed}. The script got the example's values.")


def _with_defaults(entry: torch.nn.Module, call: binding.Call, variables: Sequence[str]) -> binding.Call:
    """An argument that the file takes as an input needs a value even where the script leaves it out."""
    needed = {path.partition(".")[0] for path in variables} - call.values.keys()
    defaults = {
        parameter.name: parameter.default for parameter in binding.parameters(entry) if parameter.name in needed
    }
    return replace(call, values=call.values | defaults)


def _permuted(array: np.ndarray, order: Sequence[int]) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(order)) if array.ndim == 4 else array


def _as_array(value: Any) -> np.ndarray:
    return to_numpy(value) if pytree.is_array(value) else np.asarray(value)


def _item_at(value: Any, path: pytree.Path) -> Any:
    for key in path:
        value = dict(pytree.attributes(value) or ()).get(key, _ABSENT)
    return value


def _has_same_keys(value: Any, form: result_form.Form) -> bool:
    items = pytree.attributes(value)
    return "items" in form and items is not None and {key for key, _ in items} == {key for key, _ in form["items"]}
