"""Shares out the options of a job among its several files.

A name in an option may start with the name of one file, and is then for that file alone. Without that, it is for each
file that has such a name:

    --dynamic encode.x=batch      the input `x` of `encode`
    --dynamic x=batch             every input `x`

In Python, `{"encode": {"x": ...}}` means the same as `{"encode.x": ...}`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchferry.core.errors import UsageError, suggest
from torchferry.options.inputs import Arguments, InputOptions


@dataclass
class Scopes:
    """The files of one job."""

    #: For each file's name, the names of its parameters and inputs.
    known: Mapping[str, Collection[str]]

    def options_of(self, file: str, given: InputOptions) -> InputOptions:
        """Returns the options for one file. Its ranges are left to `ranges_of`, which needs its axes."""
        dynamic = given.dynamic
        if isinstance(dynamic, Mapping):
            dynamic = self._entries("--dynamic", file, dynamic) or None
        samples = given.samples
        if isinstance(samples, list | tuple):
            samples = [self._example("--sample", file, sample) for sample in samples]
            samples = [sample for sample in samples if sample is not None]
        return replace(
            given,
            inputs=self._example("--input", file, given.inputs),
            dynamic=dynamic,
            samples=samples,
            variables=list(self._entries("--variable", file, dict.fromkeys(given.variables or ()))) or None,
            input_names=self._listed("--input-names", file, given.input_names),
            output_names=self._listed("--output-names", file, given.output_names),
            keep_outputs=self._listed("--keep-outputs", file, given.keep_outputs),
        )

    def ranges_of(self, file: str, ranges: Mapping[str, Any] | None, axes: Collection[str] | None) -> dict[str, Any]:
        """`axes` are the file's dynamic axes, or None where those have yet to be chosen."""
        own = {}
        for key, bounds in (ranges or {}).items():
            owner, axis = self._split(key)
            if owner == file or (owner is None and (axes is None or axis in axes)):
                own[axis] = bounds
        return own

    def _example(self, flag: str, file: str, example: Any) -> Any:
        if example is None:
            return None
        if isinstance(example, Arguments) and not example.args:
            example = example.kwargs
        if not isinstance(example, Mapping):
            raise UsageError(
                f"With several files, each {flag} needs a name.", hint=f"Write it as {next(iter(self.known))}.ARG."
            )
        if self._is_whole(file) and file in example:
            return example[file]
        return self._entries(flag, file, example) or None

    def _entries(self, flag: str, file: str, given: Mapping[str, Any]) -> dict[str, Any]:
        shared = {}
        own: dict[str, Any] = {}
        for key, value in given.items():
            owner, name = self._split(key)
            if self._is_whole(key):
                if key == file and isinstance(value, Mapping):
                    own.update(value)
            elif owner == file:
                own[name] = value
            elif owner is None and file in self._files_with(flag, name):
                shared[name] = value
        return shared | own

    def _listed(self, flag: str, file: str, names: Sequence[Any] | None) -> list[str] | None:
        """These options go by position, or name outputs, which are not known yet. So each item says whose it is."""
        own = []
        for item in names or ():
            owner, name = self._split(item)
            if owner is None:
                hint = f"Write it as {next(iter(self.known))}.{item}."
                raise UsageError(f"With several files, {flag} must say whose '{item}' it means.", hint=hint)
            if owner == file:
                own.append(name)
        return own or None

    def _is_whole(self, key: str) -> bool:
        """Whether the key stands for all that a file is given, and not for a parameter of the same name."""
        return key in self.known and not any(key in names for names in self.known.values())

    def _split(self, key: Any) -> tuple[str | None, str]:
        """Returns the file that a key starts with, if any, and the rest. A file's name may have dots in it."""
        owners = [file for file in self.known if str(key).startswith(f"{file}.")]
        if not owners:
            return None, str(key)
        owner = max(owners, key=len)
        return owner, key.removeprefix(f"{owner}.")

    def _files_with(self, flag: str, name: str) -> list[str]:
        files = [file for file, names in self.known.items() if name in names or name.partition(".")[0] in names]
        if not files:
            choices = [f"{file}.{each}" for file, names in self.known.items() for each in names]
            raise UsageError(f"{flag} names '{name}', which none of the files takes.", hint=suggest(name, choices))
        return files


def without_prefix(name: str, given: InputOptions) -> InputOptions:
    """With a single --method, `NAME.ARG` means `ARG`."""

    def short(key: Any) -> Any:
        return key.removeprefix(f"{name}.") if isinstance(key, str) else key

    def shortened(value: Any) -> Any:
        if isinstance(value, Arguments):
            return Arguments(value.args, shortened(value.kwargs))
        if type(value) is dict:
            return {short(key): item for key, item in value.items()}
        return value

    variables = given.variables and [short(each) for each in given.variables]
    return replace(given, inputs=shortened(given.inputs), dynamic=shortened(given.dynamic), variables=variables)
