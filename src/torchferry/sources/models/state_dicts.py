"""Loads one state dict into a model, as `load_state_dict` does, and says what does not fit.

A state dict holds more than tensors. Its metadata has each layer's version, by which a layer upgrades the weights of
an older self, and `get_extra_state` may add any object. Both reach the layers as they were saved.
"""

from __future__ import annotations

import collections
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchferry.compat import torch_private
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import MisfitError, UsageError, describe_exception, list_briefly
from torchferry.core.interface import describe_shape
from torchferry.sources.models import pickles

StateDict = dict[str, Any]
#: What is stored about each layer, by its dotted path.
LayerVersions = Mapping[str, Any]

#: The buffers in which batch norm, weight averaging and the profiler thop count.
_COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")
_ARGUMENTS_HINT = "Check that the constructor's arguments (--arg) are those that the checkpoint was trained with."
_QUANTIZED_HINT = (
    "The checkpoint is of a quantized model. Write a function that builds the model and quantizes it in the same way, "
    "and pass that as MODEL. It needs no calibration, as the checkpoint has the scales."
)


@dataclass
class SavedWeights:
    """A state dict from a file, under the model's own keys."""

    #: The file and the entry, for messages.
    source: str
    state: StateDict
    #: Empty if the file has none.
    versions: LayerVersions


def is_counter(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTERS


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == torch_private.EXTRA_STATE_NAME


def has_other_shape(key: str, saved: Any, wanted: Any) -> bool:
    """Two single numbers pass whatever their ranks, as old releases of torch saved a scalar with the shape [1]."""
    if is_extra_state(key) or not torch.is_tensor(saved) or not torch.is_tensor(wanted):
        return False
    if torch.nn.parameter.is_lazy(wanted):
        return False
    return saved.shape != wanted.shape and not saved.numel() == wanted.numel() == 1


def load_into(model: torch.nn.Module, weights: SavedWeights, ignored: Sequence[str], diagnostics: Diagnostics) -> None:
    """Loads the weights, and raises unless they are exactly those that the model needs.

    `ignored` names the keys, or the modules, that the checkpoint may have although the model has not.
    """
    for key, value in weights.state.items():
        if pickles.holds_inert(value):
            message = f"{weights.source} holds a pickled object under {key}, and loading it runs code."
            raise UsageError(message, hint="If you trust the file, add --trust-pickle.")
    try:
        extra = _load(model, weights, weights.versions, ignored)
    except UsageError:
        if weights.versions:
            raise
        # With no versions PyTorch takes every layer for its oldest. As those do not fit, the layers are not that old.
        extra = _load(model, weights, torch_private.layer_versions(model.state_dict()), ignored)
    if extra:
        diagnostics.note(f"Left out, as the model has no place for them: {list_briefly(extra)}.")
    _warn_of_changed_tensors(model, weights, diagnostics)


def _load(model: torch.nn.Module, weights: SavedWeights, versions: LayerVersions, ignored: Sequence[str]) -> list[str]:
    """Returns the keys that were left out."""
    state = collections.OrderedDict(weights.state)
    torch_private.set_layer_versions(state, versions)
    hint = _ARGUMENTS_HINT
    if _has_quantized_layers(state) and not _has_quantized_layers(model.state_dict()):
        hint = _QUANTIZED_HINT
    try:
        unloaded, extra = model.load_state_dict(state, strict=False)
    except Exception as error:  # a layer's own code for loading can raise anything
        cause = list_briefly(_describe_misshapen(weights.state, model.state_dict()), 3) or describe_exception(error)
        raise MisfitError(f"{weights.source} does not fit the model: {cause}.", hint=hint) from error

    # safetensors stores tied weights under only one of their names, so the others are not missing.
    model_state = model.state_dict()
    loaded_memory = {_memory_of(value) for key, value in model_state.items() if key in weights.state} - {None}
    missing = [key for key in unloaded if _memory_of(model_state.get(key)) not in loaded_memory]
    missing = [key for key in missing if not _is_unread_counter(model, key)]
    unexplained = [key for key in extra if not is_counter(key) and not _is_under(key, ignored)]

    causes = []
    if missing:
        causes.append(f"{len(missing)} missing ({list_briefly(missing)})")
    if unexplained:
        causes.append(f"{len(unexplained)} extra ({list_briefly(unexplained)})")
    if unexplained and not missing:
        flags = " ".join(f"--ignore-key {shlex.quote(name)}" for name in _foreign_parts(unexplained, model_state))
        hint = f"If the model does not need the extra tensors, add {flags}. {_ARGUMENTS_HINT}"
    if causes:
        raise MisfitError(f"{weights.source} does not fit the model. Its tensors: {' and '.join(causes)}.", hint=hint)
    return list(extra)


def _has_quantized_layers(state: StateDict) -> bool:
    return any(key.endswith("zero_point") for key in state)


def _describe_misshapen(state: StateDict, model_state: StateDict) -> list[str]:
    return [
        f"{key} has shape {describe_shape(value.shape)}, not {describe_shape(model_state[key].shape)}"
        for key, value in state.items()
        if has_other_shape(key, value, model_state.get(key))
    ]


def _memory_of(value: Any) -> tuple[Any, ...] | None:
    """What is the same for two names of one tensor. None for anything but a dense tensor with elements."""
    if not torch.is_tensor(value) or torch.nn.parameter.is_lazy(value):
        return None
    if value.layout != torch.strided or not value.numel():
        return None
    return value.data_ptr(), value.shape, value.stride()


def _is_unread_counter(model: torch.nn.Module, key: str) -> bool:
    """torch's own layers read no counter in inference. Any other layer may, whatever the counter is called."""
    owner = dict(model.named_modules(remove_duplicate=False)).get(key.rpartition(".")[0])
    return is_counter(key) and owner is not None and type(owner).forward.__module__.startswith("torch.")


def _is_under(key: str, names: Sequence[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _foreign_parts(keys: Sequence[str], model_state: StateDict) -> list[str]:
    """The shortest start of each key under which the model has nothing: `aux` for `aux.conv.weight`."""
    known = {start for key in model_state for start in _starts_of(key)}
    parts = [next((start for start in _starts_of(key) if start not in known), key) for key in keys]
    return list(dict.fromkeys(parts))


def _starts_of(key: str) -> list[str]:
    names = key.split(".")
    return [".".join(names[:end]) for end in range(1, len(names) + 1)]


def _warn_of_changed_tensors(model: torch.nn.Module, weights: SavedWeights, diagnostics: Diagnostics) -> None:
    """Warns in the two cases where the model may, without an error, hold other values than were meant."""
    model_state = model.state_dict()
    uses = collections.Counter(_memory_of(value) for value in model_state.values())
    upgrading = []
    if not weights.versions:
        versions = torch_private.layer_versions(model_state)
        upgrading = [path for path, stored in versions.items() if stored.get("version", 1) > 1]

    overwritten = []
    upgraded = []
    for key, saved in weights.state.items():
        memory = _memory_of(model_state.get(key))
        if memory is None or is_extra_state(key):
            continue
        if uses[memory] > 1 and not _holds(model_state[key], saved):
            overwritten.append(key)
        elif ("" in upgrading or _is_under(key, upgrading)) and not _holds(model_state[key], saved):
            upgraded.append(key)
    if overwritten:
        diagnostics.warn(
            f"The model ties {list_briefly(overwritten)} to other weights, which differ in {weights.source} and "
            f"were loaded over them. {_ARGUMENTS_HINT}"
        )
    if upgraded:
        diagnostics.warn(
            f"{weights.source} does not say which versions its layers have. As in PyTorch, they were taken for the "
            f"oldest, and that changed {list_briefly(upgraded)}. `torch.save(model.state_dict())` keeps the versions."
        )


def _holds(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    if tensor.numel() != saved.numel():
        return False
    if tensor.is_quantized:
        return True
    return torch.allclose(tensor.cpu().flatten(), saved.to(tensor.dtype).flatten(), rtol=0, atol=0, equal_nan=True)
