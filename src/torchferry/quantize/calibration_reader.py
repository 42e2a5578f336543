"""Turns the files for calibration into feeds: images, sounds, texts, arrays and saved cases.

Like samples, they are in the model's layout, and may lack some inputs. Each feed is shown to run in the float file.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchferry.core import arrays
from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, suggest
from torchferry.core.interface import Port, Sizes, permute_ports
from torchferry.quantize import calibration_files, sequence_inputs, stateful_runs
from torchferry.quantize.calibration_files import ARRAY_SUFFIXES, SOUND_SUFFIXES
from torchferry.runtimes.runner import RuntimeFailure
from torchferry.shapes.axes import broken_limit
from torchferry.sources.inputs import feeding, images
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.verification import cases, port_matching, probe_values
from torchferry.verification.verifier import Verifier, permute_4d

#: Calibration holds every tensor of a run in memory. So a larger photograph is cut to this, unless the example is too.
_LONGEST_SIDE = 1024

#: Some of the inputs of one call, with the words for where they are from.
_Given = tuple[str, Feed]


class CalibrationReader:
    """Reads the files of one conversion. The verifier's runner must have the float file open."""

    def __init__(self, verifier: Verifier, diagnostics: Diagnostics) -> None:
        self._verifier = verifier
        self._diagnostics = diagnostics
        self._interface = verifier.interface
        ports = permute_ports(self._interface.own_inputs, self._interface.to_model)
        self._ports = {port["name"]: port for port in ports}
        #: The inputs that some file lacked.
        self.made_up_inputs: set[str] = set()
        #: For a file with state: that of its first call, and what the last of the files has left.
        self._first_state = verifier.first_state()
        self._state = self._first_state

    def read(self, files: Sequence[Path]) -> list[Feed]:
        """`files` is what `calibration_files.find` returned."""
        if not files:
            return []
        return [self._whole_feed(origin, self._checked(origin, named)) for origin, named in self._read_all(files)]

    # From files to arrays

    def _read_all(self, files: Sequence[Path]) -> Iterator[_Given]:
        if files[0].is_dir():
            return self._read_cases(files[0])
        files = calibration_files.choose(files, self._diagnostics)
        if files[0].suffix.lower() not in (*ARRAY_SUFFIXES, *SOUND_SUFFIXES, *feeding.image_suffixes()):
            return self._read_texts(files)
        return self._read_signals(calibration_files.at_most_enough(files, bool(self._state), self._diagnostics))

    def _read_cases(self, folder: Path) -> Iterator[_Given]:
        """The cases may have been saved for another file, with other names and another layout."""
        saved = cases.SavedCases(folder)
        ordinary = [case for _, case in saved.ordinary_cases()]
        real = [case for case in ordinary if case.is_real]
        if not real:
            self._diagnostics.warn(
                f"The cases in {folder} hold no sample and no call of a script, but only inputs that were made up from "
                "the example. The error on real ones may be far larger."
            )
        saved_names = [port["name"] for port in saved.interface.own_inputs]
        names = port_matching.match_ports(list(self._ports.values()), saved_names, "input")
        for case in real or ordinary:
            feed = {
                name: permute_4d(case.feed[saved_name], saved.interface.to_model) for name, saved_name in names.items()
            }
            yield f"the case of {case.label} in {folder}", feed

    def _read_texts(self, files: Sequence[Path]) -> Iterator[_Given]:
        texts = [each for file in files for each in sequence_inputs.read_lines(file, self._diagnostics).items()]
        encoder = sequence_inputs.TextEncoder(self._verifier.preprocessors, self._interface)
        for origin, text in calibration_files.at_most_enough(texts, bool(self._state), self._diagnostics):
            yield origin, self._with_full_batch(encoder.encode(text))

    def _read_signals(self, files: Sequence[Path]) -> Iterator[_Given]:
        """A .npz names its inputs. An image or a .npy holds one input, and does not."""
        sounds = [file for file in files if file.suffix.lower() in SOUND_SUFFIXES]
        if sounds:
            preprocessors = self._verifier.preprocessors
            encoder = sequence_inputs.SoundEncoder(preprocessors, self._interface, sounds, self._diagnostics)
        for file in files:
            if file in sounds:
                yield str(file), self._with_full_batch(encoder.encode(file))
            elif file.suffix.lower() == ".npz":
                yield str(file), arrays.read(file)
            elif images.is_image(file):
                yield str(file), self._with_full_batch(self._read_image(file))
            else:
                yield str(file), {self._port_for_unnamed_array()["name"]: images.read_array(file)}

    def _read_image(self, path: Path) -> Feed:
        port = self._port_for_unnamed_array()
        preprocessing = ImagePreprocessing.of(self._interface.image).for_port(port)
        is_sized = preprocessing.resize or preprocessing.letterbox or preprocessing.crop or preprocessing.longest_side
        if not (is_sized or preprocessing.canvas) and images.layout_of(port["shape"], preprocessing.layout):
            preprocessing = self._with_sizing(preprocessing, port, path)
        if preprocessing.layout.startswith("n"):
            port = port | {"shape": [None, *port["shape"][1:]]}
        pixels, _ = feeding.fit_image(path, preprocessing, port, self._interface.valid_for)
        return {port["name"]: pixels}

    def _with_sizing(self, preprocessing: ImagePreprocessing, port: Port, path: Path) -> ImagePreprocessing:
        """For a file that does not say how its images are sized: resizes one that does not fit, or cuts a huge one."""
        declared = [port["shape"][preprocessing.layout.index(axis)] for axis in "hw"]
        own_sides = preprocessing.sides(preprocessing.read(path))
        if any(isinstance(size, int) for size in declared):
            pairs = list(zip(declared, own_sides))
            padding = preprocessing.pad_to
            if all(not isinstance(size, int) or size == side + -side % padding for size, side in pairs):
                return preprocessing
            self._diagnostics.note(
                f"Images for calibration were resized to fit '{port['name']}'. If your program sizes them otherwise, "
                "say so with --resize, --crop or --letterbox."
            )
            return replace(preprocessing, resize=tuple(self._resized_side(size, side) for size, side in pairs))
        sides = [self._longest_side(label, side) for label, side in zip(declared, own_sides)]
        if tuple(sides) == own_sides:
            return preprocessing
        self._diagnostics.note("Of images for calibration that are very large, only the middle was taken.")
        return replace(preprocessing, crop=tuple(sides))

    def _resized_side(self, declared: int | str | None, side: int) -> int:
        """A dynamic side beside a fixed one gets the example's size."""
        if isinstance(declared, int):
            return declared
        return self._interface.example.get(str(declared), side)

    def _longest_side(self, label: object, side: int) -> int:
        """Returns `side`, or less if that is too costly or beyond every size that the file is valid for."""
        in_example = self._interface.example.get(str(label), 0)
        side = min(side, max(_LONGEST_SIDE, in_example))
        limits = self._interface.valid_for
        if side > in_example > 0 and all(broken_limit(limits, {str(label): size}) for size in range(side, 2 * side)):
            return in_example
        return side

    def _port_for_unnamed_array(self) -> Port:
        """Returns the first of the inputs that have the most axes. Where there is a choice, the user is told."""
        most_axes = max(len(port["shape"]) for port in self._ports.values())
        candidates = [port for port in self._ports.values() if len(port["shape"]) == most_axes]
        taken = f"The images and .npy files for calibration were taken as '{candidates[0]['name']}'"
        rest = "The other inputs keep the example's values. To name the inputs, give .npz files."
        if len(candidates) > 1:
            self._diagnostics.warn(f"{taken}, though '{candidates[1]['name']}' has as many axes. {rest}")
        elif len(self._ports) > 1:
            self._diagnostics.note(f"{taken}, the input with the most axes. {rest}")
        return candidates[0]

    def _with_full_batch(self, named: Feed) -> Feed:
        """Repeats a batch of one for a file whose batch is fixed at another size."""
        full = dict(named)
        for name, array in named.items():
            shape = self._ports[name]["shape"]
            batch = shape[0] if len(shape) == array.ndim > 1 else None
            if isinstance(batch, int) and len(array) == 1:
                full[name] = array.repeat(batch, axis=0)
        return full

    # From arrays to feeds

    def _checked(self, origin: str, named: Feed) -> Feed:
        """Returns the arrays, checked against the declared inputs and cast to their dtypes."""
        for name in named:
            if name not in self._ports:
                raise UsageError(f"{origin} holds '{name}', which is no input.", hint=suggest(name, self._ports))
        sizes: Sizes = {}
        try:
            return {name: feeding.fit_array(self._ports[name], array, sizes) for name, array in named.items()}
        except UsageError as error:
            raise UsageError(f"{origin} does not fit. {error.message}") from error

    def _whole_feed(self, origin: str, given: Feed) -> Feed:
        self.made_up_inputs |= self._ports.keys() - given.keys()
        feed = self._completed(given) | self._state
        if not stateful_runs.fits(self._interface, feed):
            feed |= self._first_state
        try:
            self._state = self._interface.next_state(self._verifier.runner.run(feed))
        except RuntimeFailure as failure:
            message = f"The float file rejects {origin} as '{', '.join(given)}'. {failure.message}"
            raise UsageError(message) from failure
        return feed

    def _completed(self, given: Feed) -> Feed:
        """Fills in the inputs that are not given with the example's values, repeated to the sizes of the others."""
        verifier = self._verifier
        axes = verifier.plan.domain.axes
        sizes = dict(axes.example)
        for name, array in given.items():
            for index, label in axes.labels.get(verifier.inputs[name], {}).items():
                sizes[label] = array.shape[index]
        # A graph that was cut starts at tensors that are outputs of its reference.
        defaults = verifier.reference.expected | probe_values.repeated(verifier.reference.example, axes, sizes)

        feed = {}
        for name, reference_name in verifier.inputs.items():
            feed[name] = verifier.to_file_layout(given.get(name, defaults[reference_name]))
        return feed
