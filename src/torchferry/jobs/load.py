"""`load`: run a converted file, with no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchferry.core.errors import UsageError, suggest
from torchferry.core.interface import describe_sizes
from torchferry.options.groups import FilePath
from torchferry.runtimes.runner import Runner
from torchferry.shapes.axes import broken_limit
from torchferry.sources.inputs import feeding, images
from torchferry.targets import registry


class Loaded:
    """Call it with arrays or the `Path`s of images, by name or in order. It returns each output's array by name."""

    def __init__(self, path: Path, provider: str | None = None, image: Mapping[str, Any] | None = None) -> None:
        self._runner = Runner(registry.runtime_of(path, provider))
        self._interface = interface = registry.of_file(path).open(path, self._runner)
        self.inputs, self.outputs, self.valid_for = interface.inputs, interface.outputs, interface.valid_for
        layout = {"layout": "nhwc"} if interface.channels_last else None
        self._preparation = images.ImagePreprocessing.of(interface.image, layout, image)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        feeds, paddings = self._feeds(args, kwargs)
        results = self._runner.run(feeds)
        outputs = {port["name"]: results[port["name"]] for port in self.outputs}
        return {name: feeding.unpadded(array, *paddings[0]) for name, array in outputs.items()} if paddings else outputs

    def _feeds(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], list[Any]]:
        """And for each image, how it was padded."""
        ports = {port["name"]: port for port in self.inputs}
        given = dict(zip(ports, args)) | dict(kwargs)
        if unknown := [name for name in kwargs if name not in ports]:
            raise UsageError(f"The file has no input '{unknown[0]}'.", hint=suggest(unknown[0], ports))
        if len(args) + len(kwargs) != len(ports) or len(given) != len(ports):
            raise UsageError(f"The file takes each of these inputs once: {', '.join(ports)}.")
        paddings, sizes = [], dict[str, int]()

        def read(name: str, path: Path) -> np.ndarray:
            preparation = self._preparation.for_port(ports[name])
            pixels, padding = feeding.fit_image(path, preparation, ports[name], self.valid_for)
            paddings.append((padding, preparation.layout))
            return pixels

        feeds = {
            name: feeding.fit_array(ports[name], value, sizes) for name, value in images.read_files(given, read).items()
        }
        if limit := broken_limit(self.valid_for, sizes):
            raise UsageError(
                f"The file is valid only where {limit['text']}, and these inputs have {describe_sizes(sizes)}."
            )
        return feeds, paddings

    def close(self) -> None:
        """Ends the runtime's process. That also happens when the object is no longer used."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(path: FilePath, *, provider: str | None = None, image: Mapping[str, Any] | None = None) -> Loaded:
    """Opens a file in its real runtime. Inputs outside the file's `valid_for` are refused."""
    return Loaded(Path(path), provider, image)
