"""Gathers the inputs that calibrate a quantized file, that choose its layers, and that measure its error.

*Real* inputs are the user's samples, a script's calls and what `--calibration` holds, each counted once. Every third,
from the first on, is held out. Of seven, the numbers 1, 2, 4 and 5 calibrate and choose, and 0, 3 and 6 measure.

Without real inputs, fp16 is calibrated on the example. That and half of the other probes choose, and the other half
measures. int8 is refused, since its scales would fit only values that were made up.

No held-out input equals one that calibrates or chooses. Where that leaves none, the list is empty.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from torchferry.core.arrays import Feed
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.interface import Interface
from torchferry.quantize.calibration_files import ENOUGH_INPUTS
from torchferry.quantize.calibration_reader import CalibrationReader
from torchferry.quantize.settings import QuantizationSettings
from torchferry.verification.verifier import Verifier

#: One real input in this many is held out.
_HELD_OUT_PERIOD = 3
#: Each choice of layers runs on all selection inputs, so they are only as many as the held-out ones, or this many.
_FEWEST_SELECTION_INPUTS = 8


@dataclass
class CalibrationData:
    """Inputs with the file's names and layout."""

    #: These give each tensor its range. There is at least one.
    calibration: list[Feed]
    #: These choose the layers. There is at least one.
    selection: list[Feed]
    #: These measure the error.
    held_out: list[Feed]
    #: Whether the held-out inputs are the user's data.
    is_real: bool = False


def gather(settings: QuantizationSettings, verifier: Verifier, diagnostics: Diagnostics) -> CalibrationData:
    """Reads and splits the inputs. The verifier's runner must have the float file open."""
    probes = [result.probe for result in verifier.probe_results]
    example, *other_probes = _distinct([verifier.file_feed(probe) for probe in probes])
    reader = CalibrationReader(verifier, diagnostics)
    real = [verifier.file_feed(probe) for probe in probes if probe.is_given]
    real += reader.read(settings.files)
    real = _distinct(real)

    if not real:
        if settings.kind == "int8":
            raise UsageError(
                "int8 needs real inputs beside the example, to calibrate on and to be judged on.",
                hint="Give --calibration a folder of images, WAV or .npz files, or a text file. A few dozen will do.",
            )
        return CalibrationData([example], selection=[example, *other_probes[1::2]], held_out=other_probes[::2])

    calibration = [feed for index, feed in enumerate(real) if index % _HELD_OUT_PERIOD]
    held_out = real[::_HELD_OUT_PERIOD]
    if not calibration:
        calibration = [example]
        held_out = _distinct([example, *held_out])[1:]
    if settings.kind == "int8":
        if len(real) < ENOUGH_INPUTS:
            diagnostics.warn(f"With so few real inputs ({len(real)}), the error of int8 says little. Give a few dozen.")
        for name in own_float_inputs(example, verifier.interface):
            if name in reader.made_up_inputs or _never_varies(name, real):
                diagnostics.warn(
                    f"int8 may be far off unless '{name}' stays near its values in calibration, "
                    f"{describe_range(name, calibration)}. To cover more, give .npz files that vary it."
                )
    selection = calibration[: max(len(held_out), _FEWEST_SELECTION_INPUTS)]
    return CalibrationData(calibration, selection, held_out, is_real=True)


def _distinct(feeds: list[Feed]) -> list[Feed]:
    """Leaves out each feed that equals an earlier one."""
    by_content: dict[bytes, Feed] = {}
    for feed in feeds:
        digest = hashlib.sha256()
        for array in feed.values():
            digest.update(str(array.shape).encode())
            digest.update(array.tobytes())
        by_content.setdefault(digest.digest(), feed)
    return list(by_content.values())


def at_sizes_of(probe: Feed, values: Feed) -> Feed:
    """Returns the probe with each float input replaced by that of `values`, which is cut or repeated to its shape."""
    feed = dict(probe)
    for name in float_inputs(probe):
        array = values[name]
        if not array.size:
            continue
        for axis, size in enumerate(probe[name].shape):
            array = array.take(np.arange(size), axis, mode="wrap")
        feed[name] = array
    return feed


def float_inputs(feed: Feed) -> list[str]:
    return [name for name, array in feed.items() if array.dtype.kind == "f"]


def own_float_inputs(feed: Feed, interface: Interface) -> list[str]:
    return float_inputs({port["name"]: feed[port["name"]] for port in interface.own_inputs})


def input_ranges(feeds: list[Feed], interface: Interface) -> dict[str, list[float]]:
    """Returns the least and the greatest value of each of the model's own float inputs, where those are finite."""
    ranges = {}
    for name in own_float_inputs(feeds[0], interface):
        arrays = [feed[name] for feed in feeds if feed[name].size]
        if arrays and all(np.isfinite(array).all() for array in arrays):
            ranges[name] = [min(float(array.min()) for array in arrays), max(float(array.max()) for array in arrays)]
    return ranges


def describe_range(name: str, feeds: list[Feed]) -> str:
    """Describes the values that one input has over the feeds, as in `from -2.1 to 2.6`."""
    values = np.concatenate([feed[name].reshape(-1) for feed in feeds])
    if not values.size:
        return "empty"
    return f"from {values.min():.3g} to {values.max():.3g}"


def _never_varies(name: str, feeds: list[Feed]) -> bool:
    """Whether there are several feeds, and this input is the same in all of them."""
    return len(feeds) > 1 and all(np.array_equal(feed[name], feeds[0][name]) for feed in feeds)
