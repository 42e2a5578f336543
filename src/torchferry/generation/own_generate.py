"""Runs the model's own `generate`, and watches each call that it makes of the model.

This is the reference for verification. It is also how we learn to call the model without knowing its architecture:
the calls show the name of its cache argument, the shapes in that cache, whether it takes positions, and with which
tokens an encoder-decoder starts its text.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import cache_utils, logging

from torchferry.compat.scope import Compat
from torchferry.core import origin
from torchferry.core.errors import ConversionError, describe_exception
from torchferry.core.patching import patched
from torchferry.generation import token_rules
from torchferry.generation.prompts import STEPS, Prompt
from torchferry.sources import pytree
from torchferry.sources.snapshot import Snapshot

#: Each step must choose freely, so the text may not end, and there is room for one more token than is watched.
SETTINGS = {"min_new_tokens": STEPS + 1, "max_new_tokens": STEPS + 1}
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
#: The settings that make `generate` take other steps, or keep another kind of cache, for the same tokens.
_STRATEGIES = ("cache_implementation", "prefill_chunk_size", "penalty_alpha", "prompt_lookup_num_tokens", "max_length")
#: The layers of a cache that hold keys and values, and nothing else. A subclass may hold more.
_KEY_VALUE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_NO_CACHE_HINT = (
    "--generate is for models that keep keys and values. Without it, the file computes the logits of a whole text: "
    "add --dynamic auto, and run it again for each token."
)


class LayerShape(NamedTuple):
    """One layer of a cache. Its keys are `[batch, heads, length, size]`, and so are its values."""

    number: int
    #: The heads and the size.
    key: tuple[int, int]
    value: tuple[int, int]
    dtype: torch.dtype


@dataclass
class CallingConvention:
    """How `generate` calls the model."""

    cache_keyword: str
    takes_positions: bool
    self_attention: list[LayerShape]
    cross_attention: list[LayerShape]
    #: The class in which it passes the encoder's result. None for a decoder-only model.
    encoder_output_type: type | None


@dataclass
class OwnRun:
    """What `generate` did for one prompt."""

    prompt: Prompt
    #: For each step, the tokens that the decoder was given, `[batch, length]`, and its last logits.
    tokens: list[np.ndarray] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)
    #: The lengths of the texts that it ran without a cache beforehand, to let the model choose the token after each.
    trial_lengths: list[int] = field(default_factory=list)
    #: The length after which it threw its cache away, if it did.
    cache_dropped_after: int | None = None
    convention: CallingConvention | None = None


class _Enough(Exception):
    """Ends `generate` from inside a hook."""


def run(model: Any, prompt: Prompt, compat: Compat) -> OwnRun:
    """Generates greedily, with the model's own generation config otherwise. The model is left as it was."""
    watcher = _Watcher(OwnRun(prompt))
    inputs = {name: as_input(array, model) for name, array in prompt.inputs.items()}
    if prompt.decoder_tokens is not None:
        inputs["decoder_input_ids"] = as_input(prompt.decoder_tokens, model)
    try:
        with (
            evaluating(model),
            patched(model, "generation_config", _greedy_config(model.generation_config)),
            model.register_forward_hook(watcher.note_call, with_kwargs=True),
            compat.running(),
            _without_advice(),
            contextlib.suppress(_Enough),
        ):
            model.generate(**inputs, **_GREEDY, **SETTINGS)
    except ConversionError:
        raise
    except Exception as error:
        message = f"The model's own `generate` fails on {prompt.label}. {describe_exception(error)}"
        raise ConversionError(message, origin.of_exception(error)) from error
    if watcher.own.convention is None:
        raise ConversionError(f"{type(model).__name__} generates with no cache of transformers.", hint=_NO_CACHE_HINT)
    return watcher.own


def start_of(own: OwnRun, settings: Mapping[str, Any]) -> list[list[int]]:
    """Returns `Manifest.start`.

    A token that the model chose in a trial is one of a table in the generation config, such as that of its languages.
    """
    start = [[token] for token in own.tokens[0][0].tolist()]
    tables = [list(value.values()) for value in settings.values() if isinstance(value, dict)]
    for position in own.trial_lengths:
        if position < len(start):
            [token] = start[position]
            start[position] = next((sorted(table) for table in tables if token in table), [token])
    return start


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Sets the model up for inference, and puts it back as it was after the block."""
    snapshot = Snapshot(model)
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        snapshot.restore()


def as_input(array: np.ndarray, model: Any) -> torch.Tensor:
    """Returns a copy on the model's device, and if it holds floats in the model's dtype."""
    tensor = torch.tensor(array, device=model.device)
    return tensor.to(model.dtype) if tensor.is_floating_point() else tensor


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """`generate` logs advice on its arguments, which are ours and not the user's."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _greedy_config(config: Any) -> Any:
    greedy = copy.deepcopy(config)
    for name in (*_STRATEGIES, *token_rules.unsupported_in(config.to_dict())):
        setattr(greedy, name, None)
    return greedy


class _Watcher:
    """Fills in an `OwnRun`, as a forward hook of the model."""

    def __init__(self, own: OwnRun) -> None:
        self.own = own

    def note_call(self, model: Any, _: Any, kwargs: dict[str, Any], output: Any) -> None:
        own = self.own
        tokens = kwargs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"].numpy(force=True)
        if own.tokens and tokens.shape[1] > 1:
            own.cache_dropped_after = tokens.shape[1] - 1
            raise _Enough
        keyword = next((name for name, value in kwargs.items() if isinstance(value, cache_utils.Cache)), None)
        if keyword is None and not own.tokens:
            own.trial_lengths.append(tokens.shape[1])
            return
        if keyword is not None and own.convention is None:
            own.convention = _convention(model, keyword, kwargs)
        own.tokens.append(tokens.copy())
        own.logits.append(output.logits[:, -1].float().numpy(force=True).copy())
        if len(own.tokens) == STEPS:
            raise _Enough


def _convention(model: Any, keyword: str, kwargs: Mapping[str, Any]) -> CallingConvention:
    """`kwargs` are those of a call that has returned, so the cache is filled."""
    cache = kwargs[keyword]
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        self_attention = _layer_shapes(model, cache.self_attention_cache)
        cross_attention = _layer_shapes(model, cache.cross_attention_cache)
        return CallingConvention(keyword, False, self_attention, cross_attention, type(kwargs["encoder_outputs"]))
    takes_positions = kwargs.get("position_ids") is not None
    return CallingConvention(keyword, takes_positions, _layer_shapes(model, cache), [], None)


def _layer_shapes(model: Any, cache: Any) -> list[LayerShape]:
    """Raises ConversionError for a cache that holds anything but keys and values."""
    others = [cache]
    if type(cache) is cache_utils.DynamicCache:
        # A layer without tensors stands for a block without attention.
        others = [layer for layer in cache.layers if type(layer) not in _KEY_VALUE_LAYERS and _holds_tensors(layer)]
    if others:
        message = f"{type(model).__name__} keeps more than keys and values in its cache: a {type(others[0]).__name__}."
        raise ConversionError(message, hint=_NO_CACHE_HINT)
    shapes = []
    for index, layer in enumerate(cache.layers):
        keys = getattr(layer, "keys", None)
        if keys is not None and keys.dim() == 4:
            values = layer.values
            shapes.append(
                LayerShape(index, (keys.shape[1], keys.shape[3]), (values.shape[1], values.shape[3]), keys.dtype)
            )
    if not shapes:
        raise ConversionError(f"{type(model).__name__} keeps no keys and values in its cache.", hint=_NO_CACHE_HINT)
    return shapes


def _holds_tensors(layer: Any) -> bool:
    return any(torch.is_tensor(leaf) for _, leaf in pytree.leaves(vars(layer)))
