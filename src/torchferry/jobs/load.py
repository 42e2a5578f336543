"""`load`: runs a converted file in its real runtime, with no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from torchferry.core import state_file
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import UsageError, suggest
from torchferry.core.interface import Sizes, describe_sizes
from torchferry.options.declaration import FilePath
from torchferry.runtimes.runner import Runner
from torchferry.shapes.axes import broken_limit
from torchferry.sources.inputs import feeding, images
from torchferry.targets import registry


class _PaddedImage(NamedTuple):
    """How an input image was padded, so that the padding can be cut off the outputs again."""

    padding: feeding.Padding
    layout: str


@dataclass
class PreparedInputs:
    """The arrays for one run, and how each image among them was padded."""

    feed: Feed
    images: list[_PaddedImage]


class FileSession:
    """A file of any target that is open in its runtime. It owns the runner, and whoever makes it closes it.

    `run` and `bench` use it directly. Users get it wrapped in a `Loaded`.
    """

    def __init__(
        self, path: Path, provider: str | None = None, image: Mapping[str, Any] | None = None, huge_pages: bool = False
    ) -> None:
        runtime = registry.runtime_of(path, provider)
        if huge_pages:
            runtime = runtime.with_huge_pages()
        self.runner = Runner(runtime)
        self.interface = registry.of_file(path).open(path, self.runner)
        self.input_ports = {port["name"]: port for port in self.interface.inputs}
        self._first_state = state_file.read(path, self.interface)
        #: What the next call is fed besides its own inputs.
        self.state = self._first_state
        layout = {"layout": "nhwc"} if self.interface.channels_last else None
        #: The settings that the file stores, overridden by the caller's.
        self.preprocessing = images.ImagePreprocessing.of(self.interface.image, layout, image)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outputs:
        """Runs the file. If the first image among the inputs was padded, that padding is cut off the outputs."""
        inputs = self.prepare(args, kwargs)
        results = self.runner.run(inputs.feed)
        self.state = self.interface.next_state(results)
        outputs = {port["name"]: results[port["name"]] for port in self.interface.own_outputs}
        if not inputs.images:
            return outputs
        padding, layout = inputs.images[0]
        return {name: feeding.unpadded(array, padding, layout) for name, array in outputs.items()}

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PreparedInputs:
        """Reads the paths among the inputs. Raises UsageError for inputs that the file is not valid for."""
        valid_for = self.interface.valid_for
        padded_images = []

        def read_image(name: str, path: Path) -> np.ndarray:
            port = self.input_ports[name]
            preprocessing = self.preprocessing.for_port(port)
            pixels, padding = feeding.fit_image(path, preprocessing, port, valid_for)
            padded_images.append(_PaddedImage(padding, preprocessing.layout))
            return pixels

        values = images.read_files(self._by_name(args, kwargs), read_image)
        sizes: Sizes = {}
        feed = {name: feeding.fit_array(self.input_ports[name], value, sizes) for name, value in values.items()}
        limit = broken_limit(valid_for, sizes)
        if limit:
            hint = "The state has its sizes from the calls before. To start anew, call reset()." if self.state else None
            raise UsageError(
                f"The file is valid only where {limit['text']}, and these inputs have {describe_sizes(sizes)}.",
                hint=hint,
            )
        return PreparedInputs(feed, padded_images)

    def reset(self) -> None:
        self.state = self._first_state

    def close(self) -> None:
        self.runner.close()

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the state to the inputs. A part of it that the caller gives by name goes before the carried one."""
        for name in kwargs:
            if name not in self.input_ports:
                raise UsageError(f"The file has no input '{name}'.", hint=suggest(name, self.input_ports))
        names = [port["name"] for port in self.interface.own_inputs]
        own = {name: value for name, value in kwargs.items() if name not in self.state}
        named = bind_inputs(names, args, own)
        missing = [f"'{name}'" for name in names if name not in named]
        if missing:
            raise UsageError(f"No value was given for {', '.join(missing)}. {_describe_inputs(names)}")
        return named | self.state | dict(kwargs)


def bind_inputs(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the positional inputs their names. Raises UsageError for too many, and for one that is named as well."""
    if len(args) > len(names):
        raise UsageError(f"Too many inputs were given: {len(args)} without a name. {_describe_inputs(names)}")
    positional = dict(zip(names, args))
    for name in positional:
        if name in kwargs:
            raise UsageError(f"'{name}' was given twice, by position and by name. {_describe_inputs(names)}")
    return positional | dict(kwargs)


def _describe_inputs(names: Sequence[str]) -> str:
    return f"The file takes each of these inputs once: {', '.join(names)}."


class Loaded:
    """A file that `load` has opened.

    Call it with arrays or the `Path`s of images, by name or in order. It returns each output's array by name.
    The state of a file that has some is carried from each call to the next, and is among neither.
    """

    def __init__(self, path: Path, provider: str | None = None, image: Mapping[str, Any] | None = None) -> None:
        self._session = FileSession(path, provider, image)
        self.inputs = self._session.interface.own_inputs
        self.outputs = self._session.interface.own_outputs
        self.valid_for = self._session.interface.valid_for

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        return self._session.run(args, kwargs)

    def reset(self) -> None:
        """Makes the next call a first call again. For a file without state, every call is."""
        self._session.reset()

    def close(self) -> None:
        """Ends the runtime's process. That also happens when the object is no longer used."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(path: FilePath, *, provider: str | None = None, image: Mapping[str, Any] | None = None) -> Loaded:
    """Opens a file in its real runtime. Inputs outside the file's `valid_for` are refused."""
    return Loaded(Path(path), provider, image)
