"""The list of targets. `--to`, `--for`, suffixes, `load`, `inspect`, `check`, `bench` and `doctor` all read it."""

from __future__ import annotations

from pathlib import Path

from torchferry.core.errors import UsageError, list_briefly, suggest
from torchferry.core.staging import head_of
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.caffe2.target import Caffe2Target
from torchferry.targets.ncnn.target import NcnnTarget
from torchferry.targets.onnx.target import OnnxTarget, OpsetProfile
from torchferry.targets.onnxruntime.target import OnnxRuntimeProfile
from torchferry.targets.opencv.target import OpenCvProfile
from torchferry.targets.openvino.target import OpenVinoTarget
from torchferry.targets.target import Entry, OnnxProfile, Target
from torchferry.targets.tensorflow.target import FrozenGraphTarget, SavedModelTarget
from torchferry.targets.tensorrt.target import TensorRtProfile
from torchferry.targets.tflite.target import TFLiteTarget
from torchferry.targets.web.target import WebGpuProfile, WebProfile

#: The target where nothing names another. It is also the one format that we convert from.
ONNX = OnnxTarget()

TARGETS: list[Target] = [
    ONNX,
    SavedModelTarget(),
    FrozenGraphTarget(),
    TFLiteTarget(),
    Caffe2Target(),
    OpenVinoTarget(),
    NcnnTarget(),
]
PROFILES: list[OnnxProfile] = [
    OpsetProfile(),
    OnnxRuntimeProfile(),
    TensorRtProfile(),
    OpenCvProfile(),
    WebProfile(),
    WebGpuProfile(),
]

#: Enough for the mark at the start of any format.
_HEAD_BYTES = 8


def register(target: Target) -> None:
    """Adds a target that is defined outside this package."""
    if target.name in names():
        raise UsageError(f"There is a target '{target.name}' already.")
    TARGETS.append(target)


def names() -> list[str]:
    return [target.name for target in TARGETS]


def with_runtimes() -> list[Entry]:
    """Returns all that `doctor` tries: the targets, and after ONNX those of its profiles that run elsewhere.

    It loads no runtime, since `doctor` must work where NumPy does not import.
    """
    entries: list[Entry] = []
    for target in TARGETS:
        entries.append(target)
        if target is ONNX:
            entries += [profile for profile in PROFILES if profile.package or profile.is_installable]
    return entries


def by_name(name: str) -> Target:
    for target in TARGETS:
        if target.name == name:
            return target
    for profile in PROFILES:
        if profile.name == str(name).partition(":")[0]:
            raise UsageError(f"There is no target '{name}'.", hint=f"That reads ONNX. Use --for {profile.usage}.")
    raise UsageError(f"There is no target '{name}'.", hint=suggest(str(name), names()))


def for_output(path: Path) -> Target:
    """Returns the target that the name of a file to be written asks for."""
    for target in TARGETS:
        if path.suffix.lower() == target.suffix or path.name.lower().endswith(tuple(target.output_endings)):
            return target
    return ONNX


def of_file(path: Path) -> Target:
    """Returns the target of an existing file. Its content goes before its name, as three formats share `.pb`."""
    head = head_of(path, _HEAD_BYTES) if path.is_file() else b""
    for target in TARGETS:
        if target.recognizes(path, head):
            return target
    if path.is_dir():
        raise _folder_error(path)
    head = head_of(path, _HEAD_BYTES)  # For a path that is no file, this raises with the system's reason.
    for target in TARGETS:
        if path.suffix.lower() == target.suffix:
            return target
    for target in TARGETS:
        if target.resembles(head):
            return target
    return ONNX


def _folder_error(folder: Path) -> UsageError:
    """Names the converted files in a folder and in its subfolders, where `--generate` and `--method` put them."""
    suffixes = {target.suffix for target in TARGETS if target.suffix}
    paths = [*sorted(folder.glob("*")), *sorted(folder.glob("*/*"))]
    files = [str(path) for path in paths if path.suffix.lower() in suffixes]
    if not files:
        return UsageError(f"{folder} is a folder, and holds no saved_model.pb.", hint="Name a converted file.")
    return UsageError(f"{folder} is a folder, and no SavedModel.", hint=f"Name a file in it: {list_briefly(files)}.")


def runtime_of(path: Path, provider: str | None = None) -> Runtime:
    """Returns the runtime for an existing file. ONNX runs where it was verified, unless a provider is named."""
    target = of_file(path)
    if target is ONNX and provider is None:
        written_for = ONNX.written_for(path)
        for profile in PROFILES:
            if profile.name == written_for:
                return profile.own_runtime() or target.runtime()
    if "provider" in target.options:
        return target.runtime(provider)
    if provider not in (None, "cpu"):
        raise UsageError(f"A provider is for ONNX files, and {path} is a {target.name} file.")
    return target.runtime()
