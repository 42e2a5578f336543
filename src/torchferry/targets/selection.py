"""From `--to`, `--for`, `--opset` and the name of OUT to a backend. Options that contradict each other end here."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from torchferry.core.errors import UsageError
from torchferry.options.declaration import options_of
from torchferry.options.groups import TargetOptions
from torchferry.targets import registry
from torchferry.targets.target import OnnxProfile, Target

if TYPE_CHECKING:
    from torchferry.targets.backend import Backend

#: The options that only some targets take, each with the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "opset": (None,),
    "provider": (None, "cpu"),
    "channels_last": (None, False),
    "device": (None, "cpu"),
}


def choose_backend(options: TargetOptions, path: Path = Path()) -> Backend:
    """Returns the backend for a file that is to be written to `path`."""
    target = choose_target(options, path)
    _check_options_fit(options, target)
    _check_weights_file(target, path)
    if options.for_ is None or options.for_ in registry.names():
        return target.backend(options)
    profile, argument = find_profile(options.for_)
    own_runtime = profile.own_runtime()
    if own_runtime is None:
        return profile.backend(argument, target.runtime(options.provider))
    if options.provider not in _NEUTRAL_VALUES["provider"]:
        raise UsageError(f"--provider is for ONNX Runtime, and --for {profile.name} verifies in {own_runtime.name}.")
    return profile.backend(argument, own_runtime)


def find_profile(for_: str) -> tuple[OnnxProfile, str]:
    """Returns the profile that `--for` names, and its argument."""
    name, colon, argument = for_.strip().partition(":")
    for profile in registry.PROFILES:
        if profile.name == name and bool(colon) == bool(profile.argument):
            return profile, argument
    profiles = ", ".join(profile.usage for profile in registry.PROFILES)
    others = ", ".join(each.name for each in registry.TARGETS if each is not registry.ONNX)
    raise UsageError(f"--for takes {profiles} or one of {others}, not '{for_}'.")


def misleading_name(options: TargetOptions, path: Path, backend: Backend) -> str | None:
    """Returns a warning if the name of OUT does not fit its format. It is no error, as programs rely on such names."""
    target = choose_target(options, path)
    named = registry.for_output(path)
    if named is not target and path.suffix.lower() == named.suffix:
        flag = f"--to {options.to}" if options.to else f"--for {options.for_}"
        return (
            f"{flag} contradicts the name {path.name}: whatever its name says, it is written as {target.name}, and not "
            f"as {named.name}. Give it another name, or for {named.name} leave out {flag}."
        )
    if backend.suffix is not None and backend.suffix not in (each.lower() for each in path.suffixes):
        return f"Whatever its name says, {path.name} is a {backend.suffix} file. --to chooses the format."
    return None


def _check_weights_file(target: Target, path: Path) -> None:
    """`model.bin` may be a checkpoint, or the weights of another format's `model.*`. Only OUT's own are replaced."""
    if target.weights_suffix is None or path.is_dir():
        return
    weights = path.with_suffix(target.weights_suffix)
    if path.suffix.lower() == target.weights_suffix:
        raise UsageError(f"{path} is the name of the weights.", hint=f"Write to {path.stem}{target.suffix}.")
    if weights.exists() and not path.exists():
        raise UsageError(
            f"The weights of {path.name} would overwrite {weights}, which belongs to something else.",
            hint="Choose another name, or remove that file.",
        )


def choose_target(options: TargetOptions, path: Path) -> Target:
    if options.to:
        return registry.by_name(options.to)
    if options.for_ is not None:
        return _implied_target(options.for_)
    return registry.for_output(path)


def _implied_target(for_: str) -> Target:
    """`--for` names either a target, or a profile of ONNX."""
    if for_ in registry.names():
        return registry.by_name(for_)
    return registry.ONNX


def _check_options_fit(options: TargetOptions, target: Target) -> None:
    if options.for_ is not None:
        if options.opset is not None:
            raise UsageError("Give either --for or --opset.")
        implied = _implied_target(options.for_)
        if implied is not target:
            raise UsageError(f"--for {options.for_} is for {implied.name}, and the target is {target.name}.")
    for keyword, neutral in _NEUTRAL_VALUES.items():
        if getattr(options, keyword) in neutral or keyword in target.options:
            continue
        flag = options_of(options)[keyword].flag
        takers = " and ".join(each.name for each in registry.TARGETS if keyword in each.options)
        raise UsageError(f"{flag} is for {takers}, and the target is {target.name}.")
