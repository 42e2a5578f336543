"""From `--to`, `--for`, `--opset` and the name of OUT to a backend. Options that contradict each other end here."""

from __future__ import annotations

from pathlib import Path

from torchferry.core.errors import UsageError
from torchferry.options.declaration import options_of
from torchferry.options.groups import TargetOptions
from torchferry.targets import registry
from torchferry.targets.backend import Backend
from torchferry.targets.target import Target

#: The options that only some targets take, each with the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "opset": (None,),
    "provider": (None, "cpu"),
    "channels_last": (None, False),
    "device": (None, "cpu"),
}


def choose_backend(options: TargetOptions, path: Path = Path()) -> Backend:
    """Returns the backend for a file that is to be written to `path`."""
    target = _choose_target(options, path)
    _check_options_fit(options, target)
    if options.for_ is None or options.for_ in registry.names():
        return target.backend(options)
    name, colon, argument = options.for_.strip().partition(":")
    for profile in registry.PROFILES:
        if profile.name == name and bool(colon) == bool(profile.argument):
            return profile.backend(argument, target.runtime(options.provider))
    profiles = ", ".join(profile.usage for profile in registry.PROFILES)
    others = ", ".join(each.name for each in registry.TARGETS if each is not registry.ONNX)
    raise UsageError(f"--for takes {profiles} or one of {others}, not '{options.for_}'.")


def _choose_target(options: TargetOptions, path: Path) -> Target:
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
