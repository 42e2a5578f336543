"""The inputs that a narrower file is calibrated and judged on."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from torchferry.core import arrays
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, suggest
from torchferry.core.interface import Sizes, permute_ports
from torchferry.quantize.settings import QuantizationSettings
from torchferry.runtimes.runner import RuntimeFailure
from torchferry.sources.inputs import feeding, images
from torchferry.verification import probe_values
from torchferry.verification.verifier import Verifier

_FEW = 6


def gather(wanted: QuantizationSettings, verifier: Verifier, diagnostics: Diagnostics) -> tuple[list[Feed], list[Feed]]:
    """For calibration, and for judging: every third of the real ones. Without real ones, fp16 takes the probes."""
    probes, folder = [trial.probe for trial in verifier.probe_results], _Folder(verifier)
    example, *others = map(verifier.file_feed, probes)
    real = [verifier.file_feed(probe) for probe in probes if probe.is_given] + list(map(folder.read, wanted.files))
    if not real and wanted.kind == "int8":
        hint = "Give a folder of images or .npz files with --calibration DIR. A few dozen will do."
        raise UsageError("int8 needs real inputs beside the example, to calibrate on and to be judged on.", hint=hint)
    if not real:
        return [example], others or [example]
    calibration = [feed for index, feed in enumerate(real) if index % 3] or [example]
    if wanted.kind == "int8" and len(real) < _FEW:
        diagnostics.warn(f"With so few real inputs ({len(real)}), the error of int8 says little. Give a few dozen.")
    for name in [name for name, array in example.items() if array.dtype.kind == "f" and wanted.kind == "int8"]:
        if name in folder.made_up or (real[1:] and all(np.array_equal(feed[name], real[0][name]) for feed in real)):
            diagnostics.warn(
                f"int8 may be far off unless '{name}' stays near its values in calibration, {span(name, calibration)}. "
                "To cover more, give .npz files that vary it."
            )
    return calibration, real[::3]


def span(name: str, feeds: list[Feed]) -> str:
    numbers = np.concatenate([feed[name].reshape(-1) for feed in feeds])
    return f"from {numbers.min():.3g} to {numbers.max():.3g}" if numbers.size else "empty"


class _Folder:
    """Reads calibration files, which are in the model's layout, like samples."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier, self.interface = verifier, verifier.interface
        self.ports = {port["name"]: port for port in permute_ports(self.interface.inputs, self.interface.to_model)}
        #: The inputs that some file lacked.
        self.made_up: set[str] = set()

    def read(self, path: Path) -> Feed:
        """Inputs that it lacks get the example's values, in the sizes that go with its own."""
        verifier, given = self.verifier, self._given(path)
        self.made_up |= self.ports.keys() - given.keys()
        axes, example = verifier.plan.domain.axes, verifier.reference.example
        sizes = axes.example | {
            label: array.shape[index]
            for name, array in given.items()
            for index, label in axes.labels.get(verifier.inputs[name], {}).items()
        }
        rest = verifier.reference.expected | probe_values.repeated(example, axes, sizes)
        feed = {name: verifier.to_file_layout(given.get(name, rest[ours])) for name, ours in verifier.inputs.items()}
        try:
            verifier.runner.run(feed)
        except RuntimeFailure as failure:
            raise UsageError(f"The float file rejects {path} as '{', '.join(given)}'. {failure.message}") from failure
        return feed

    def _given(self, path: Path) -> Feed:
        """An image or a .npy is for the input that has the most axes."""
        port = max(self.ports.values(), key=lambda each: len(each["shape"]))
        if path.suffix.lower() == ".npz":
            named = arrays.read(path)
        elif images.is_image(path):
            preparation = images.ImagePreprocessing.of(self.interface.image).for_port(port)
            named = {port["name"]: feeding.fit_image(path, preparation, port, self.interface.valid_for)[0]}
        else:
            named = {port["name"]: images.read_array(path)}
        if unknown := [name for name in named if name not in self.ports]:
            raise UsageError(f"{path} holds '{unknown[0]}', which is no input.", hint=suggest(unknown[0], self.ports))
        sizes: Sizes = {}
        try:
            return {name: feeding.fit_array(self.ports[name], array, sizes) for name, array in named.items()}
        except UsageError as error:
            raise UsageError(f"{path} does not fit. {error.message}") from error
