"""The encoder, and one step of the decoder, as modules from plain tensors to plain tensors, which can be captured.

A step builds a cache of transformers from its arguments, calls the model as `generate` does, and returns what the
cache holds afterwards. Every layer keeps all its keys, even with a sliding window. The model's own mask hides the old
ones, and so one formula holds at every length.

A file's input that follows from the others, such as a mask of `past + length` columns, cannot be an input here, where
each axis varies by itself. So the step computes it, and returns it beside its outputs. `ports.py` then makes it an
input of the graph, and verification feeds the file with what the step returned.
"""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from torchferry.generation import folder
from torchferry.generation.own_generate import CallingConvention, LayerShape, as_input
from torchferry.generation.prompts import PromptMaker
from torchferry.options.inputs import InputOptions
from torchferry.shapes.axes import LARGEST_SIZE

#: The sizes of a step's example. They differ, so that no two axes can be confused.
_ROWS = 2
_LENGTH = 3
_PAST_LENGTH = 5
_ENCODER_LENGTH = 7
_PAST_RANGE = {folder.PAST_LENGTH: (0, LARGEST_SIZE)}


class _Layer(cache_utils.DynamicLayer, types.SimpleNamespace):
    """A layer of a cache that holds the step's own arguments, and makes no test of whether they are empty.

    The tracer looks into a namespace, but into no other class of ours. It must, to see that two paths through a block
    leave the same cache, and so join again.
    """

    def __init__(self, keys: Tensor | None = None, values: Tensor | None = None) -> None:
        super().__init__()
        self.keys = keys
        self.values = values
        self.is_initialized = keys is not None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.is_initialized:
            keys = torch.cat([self.keys, keys], dim=2)
            values = torch.cat([self.values, values], dim=2)
        self.keys = keys
        self.values = values
        self.is_initialized = True
        return keys, values

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]


class _CachePorts:
    """The inputs and outputs for the cache of one kind of attention."""

    def __init__(self, shapes: Sequence[LayerShape], infix: str) -> None:
        """`infix` goes between the layer's number and `key`."""
        self._shapes = shapes
        self._infix = infix

    def build(self, past: Mapping[str, Tensor] | None) -> Any:
        """Returns a cache that holds these inputs, or with None an empty one."""
        cache = cache_utils.DynamicCache()
        cache.layers = [_Layer() for _ in range(self._shapes[-1].number + 1)]
        if past is not None:
            for shape in self._shapes:
                cache.layers[shape.number] = _Layer(past[self._name(shape, "key")], past[self._name(shape, "value")])
        return cache

    def outputs(self, cache: Any) -> dict[str, Tensor]:
        outputs = {}
        for shape in self._shapes:
            outputs[folder.present_name(self._name(shape, "key"))] = cache.layers[shape.number].keys
            outputs[folder.present_name(self._name(shape, "value"))] = cache.layers[shape.number].values
        return outputs

    def example(self, length: int) -> dict[str, Tensor]:
        random = torch.Generator().manual_seed(0)
        example = {}
        for shape in self._shapes:
            for kind, (heads, size) in {"key": shape.key, "value": shape.value}.items():
                values = torch.randn(_ROWS, heads, length, size, generator=random)
                example[self._name(shape, kind)] = values.to(shape.dtype)
        return example

    def _name(self, shape: LayerShape, kind: str) -> str:
        return f"{folder.PAST}.{shape.number}{self._infix}{kind}"


class Step(torch.nn.Module):
    """A part of the model that becomes one file. It takes its inputs as one dict."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def _options(self, example: Mapping[str, Tensor], dynamic: Any, **others: Any) -> InputOptions:
        on_device = {name: tensor.to(self.model.device) for name, tensor in example.items()}
        return InputOptions((on_device,), dynamic, input_names=list(example), **others)


class DecoderStep(Step):
    """One step of a decoder. With a `max_length`, it rejects longer texts, so that capture need not cover them."""

    def __init__(self, model: Any, convention: CallingConvention, max_length: int | None) -> None:
        super().__init__(model)
        self._convention = convention
        self._max_length = max_length

    def _check_length(self, length: int) -> None:
        """This is a constraint on a shape. An `if` would be a branch, whose other side has to be traced."""
        if self._max_length is not None:
            torch.zeros(self._max_length).narrow(0, 0, length)

    def _output_names(self, example: Mapping[str, Tensor]) -> list[str]:
        cache = [folder.present_name(name) for name in example if name.startswith(folder.PAST)]
        return ["logits", *cache]


class DecoderOnlyStep(DecoderStep):
    """Both the prompt and the later steps of a decoder-only model. They differ only in their sizes."""

    def __init__(self, model: Any, convention: CallingConvention, max_length: int | None) -> None:
        super().__init__(model, convention, max_length)
        self._cache = _CachePorts(convention.self_attention, ".")

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        cache = self._cache.build(inputs)
        mask = torch.cat([inputs["past_mask"], inputs["new_mask"]], dim=1)
        self._check_length(mask.shape[1])
        arguments = {"input_ids": inputs["input_ids"], "attention_mask": mask, self._convention.cache_keyword: cache}
        if self._convention.takes_positions:
            arguments["position_ids"] = inputs["position_ids"]
        logits = self.model(**arguments, use_cache=True, return_dict=True).logits
        return {"logits": logits, **self._cache.outputs(cache), "attention_mask": mask}

    def input_options(self, maker: PromptMaker) -> InputOptions:
        """The example's second row is padded on the left."""
        past = self._cache.example(_PAST_LENGTH)
        mask = torch.ones(_ROWS, _PAST_LENGTH + _LENGTH, dtype=torch.int64)
        mask[1, :2] = 0
        new = {
            "input_ids": torch.from_numpy(maker.tokens(_ROWS, _LENGTH)),
            "position_ids": mask.cumsum(1)[:, _PAST_LENGTH:] - 1,
        }
        example = new | past | {"past_mask": mask[:, :_PAST_LENGTH], "new_mask": mask[:, _PAST_LENGTH:]}
        dynamic = {name: {0: folder.BATCH, 1: folder.LENGTH} for name in (*new, "new_mask")}
        dynamic |= {name: {0: folder.BATCH, 2: folder.PAST_LENGTH} for name in past}
        dynamic["past_mask"] = {0: folder.BATCH, 1: folder.PAST_LENGTH}
        output_names = [*self._output_names(example), "attention_mask"]
        return self._options(example, dynamic, ranges=_PAST_RANGE, output_names=output_names)


class EncoderStep(Step):
    """The encoder of an encoder-decoder."""

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.model.get_encoder()(**inputs, return_dict=True)[0]

    def input_options(self, example: Mapping[str, np.ndarray], dynamic: Any, ranges: Any) -> InputOptions:
        tensors = {name: as_input(array, self.model) for name, array in example.items()}
        return self._options(tensors, dynamic, ranges=ranges, output_names=["last_hidden_state"])


class MergedDecoderStep(DecoderStep):
    """Both the first step of an encoder-decoder and the later ones, which become the two sides of one If.

    The first step reads no cache, and computes cross-attention's keys and values. The later ones read those, and
    return empty tensors in their place, to save a copy.
    """

    def __init__(self, model: Any, convention: CallingConvention, max_length: int | None) -> None:
        super().__init__(model, convention, max_length)
        self._self_attention = _CachePorts(convention.self_attention, ".decoder.")
        self._cross_attention = _CachePorts(convention.cross_attention, folder.CROSS_ATTENTION)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        past_length = self._self_attention.build(inputs).layers[-1].get_seq_length()
        self._check_length(past_length + inputs["input_ids"].shape[1])
        has_past = bool(past_length > 0)
        past = inputs if has_past else None
        cache = cache_utils.EncoderDecoderCache(self._self_attention.build(past), self._cross_attention.build(past))
        assert self._convention.encoder_output_type is not None
        arguments = {
            "decoder_input_ids": inputs["input_ids"],
            "encoder_outputs": self._convention.encoder_output_type(last_hidden_state=inputs["encoder_hidden_states"]),
            self._convention.cache_keyword: cache,
        }
        if "encoder_attention_mask" in inputs:
            arguments["attention_mask"] = inputs["encoder_attention_mask"]
        logits = self.model(**arguments, use_cache=True, return_dict=True).logits

        present = self._self_attention.outputs(cache.self_attention_cache)
        for name, tensor in self._cross_attention.outputs(cache.cross_attention_cache).items():
            present[name] = tensor[:, :, :0] if has_past else tensor
        return {"logits": logits, **present, "use_cache_branch": torch.tensor([has_past])}

    def input_options(self, maker: PromptMaker, encoded: np.ndarray, has_mask: bool) -> InputOptions:
        """`encoded` is an output of the encoder, from which the example takes its values."""
        states = np.resize(encoded, (_ROWS, _ENCODER_LENGTH, encoded.shape[-1]))
        example = {
            "input_ids": torch.from_numpy(maker.tokens(_ROWS, _LENGTH)),
            "encoder_hidden_states": torch.from_numpy(states).to(self.model.dtype),
        }
        if has_mask:
            example["encoder_attention_mask"] = torch.ones(_ROWS, _ENCODER_LENGTH, dtype=torch.int64)
            example["encoder_attention_mask"][1, -2:] = 0
        dynamic = {name: {0: folder.BATCH, 1: folder.ENCODER_LENGTH} for name in example}
        dynamic["input_ids"] = {0: folder.BATCH, 1: folder.LENGTH}

        own_past = self._self_attention.example(_PAST_LENGTH)
        cross_past = self._cross_attention.example(_ENCODER_LENGTH)
        dynamic |= {name: {0: folder.BATCH, 2: folder.PAST_LENGTH} for name in own_past}
        dynamic |= {name: {0: folder.BATCH, 2: folder.ENCODER_LENGTH} for name in cross_past}
        example |= own_past | cross_past
        output_names = [*self._output_names(example), "use_cache_branch"]
        return self._options(example, dynamic, ranges=_PAST_RANGE, output_names=output_names)
