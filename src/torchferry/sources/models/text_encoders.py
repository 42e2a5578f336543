"""Gives a text model of Hugging Face the inputs and outputs that its users expect of a file.

    input_ids, attention_mask                    ->  last_hidden_state, pooler_output
    input_ids, attention_mask, token_type_ids    ->  last_hidden_state, pooler_output, sentence_embedding

The file then takes all that the tokenizer returns, and gives what `SentenceTransformer.encode` does.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import describe_exception
from torchferry.sources.models import hub_hugging_face, sentence_modules
from torchferry.sources.models.built_model import import_library
from torchferry.sources.models.hub_hugging_face import Repo
from torchferry.sources.models.sentence_modules import EMBEDDING, NotReproducible, SentenceModel

_TOKEN_TYPES = "token_type_ids"
#: The input and the output that can be added.
EXTRA_PORTS = (_TOKEN_TYPES, EMBEDDING)
#: A tokenizer gives these one shape. transformers pads or cuts a mask of another length, so trials would not show that.
TOKENIZER_OUTPUTS = ("input_ids", "attention_mask", _TOKEN_TYPES)


def with_extra_ports(
    model: Any, example: Any, repo: Repo, wanted: Collection[str], diagnostics: Diagnostics
) -> tuple[torch.nn.Module, Any]:
    """Returns the model and its example, with those of the `wanted` ports that the repo calls for."""
    if model.main_input_name != "input_ids":
        return model, example
    if EMBEDDING in wanted:
        model = _with_embedding(model, repo, diagnostics)
    if _TOKEN_TYPES in wanted and example is not None and _needs_token_types(model, repo, diagnostics):
        example = example | {_TOKEN_TYPES: _example_token_types(model, example["input_ids"])}
    return model, example


def _needs_token_types(model: Any, repo: Repo, diagnostics: Diagnostics) -> bool:
    if _TOKEN_TYPES not in inspect.signature(model.forward).parameters:
        return False
    try:
        tokenizer = import_library("transformers").AutoTokenizer.from_pretrained(repo.name, **repo.auto_arguments())
    except Exception as error:  # a tokenizer may lack files or packages, and each class fails in its own way
        diagnostics.warn(
            f"The tokenizer of {repo.name} does not load, so the file takes no {_TOKEN_TYPES}. If the tokenizer makes "
            f"them, give all the inputs with --input. {describe_exception(error)}"
        )
        return False
    return _TOKEN_TYPES in tokenizer.model_input_names


def _example_token_types(model: Any, token_ids: torch.Tensor) -> torch.Tensor:
    """The types of a pair of texts, if the model knows two types."""
    types = torch.zeros_like(token_ids)
    if getattr(model.config, "type_vocab_size", None) != 1:
        types[:, token_ids.shape[1] // 2 :] = 1
    return types


def _with_embedding(model: Any, repo: Repo, diagnostics: Diagnostics) -> Any:
    try:
        sentence_model = sentence_modules.read(repo, diagnostics)
        if sentence_model is None:
            return model
        encoder = _encoder_of(model, repo)
    except NotReproducible as reason:
        diagnostics.warn(
            f"The file has no {EMBEDDING}, and its outputs are not what sentence-transformers gives for {repo.name}, "
            f"as {reason}. To get that, give FILE.py:Name as MODEL, with a module that calls that library."
        )
        return model
    _add_head(encoder, sentence_model.head)
    _describe(sentence_model, diagnostics)
    return encoder


def _encoder_of(model: Any, repo: Repo) -> Any:
    """The part of the model that sentence-transformers builds. It leaves out a head that the model was saved with."""
    transformers = import_library("transformers")
    encoder = model.base_model
    if "decoder_input_ids" in inspect.signature(encoder.forward).parameters:
        raise NotReproducible("its transformer has a decoder")
    own_class = hub_hugging_face.own_model_classes(repo).get("AutoModel")
    if own_class:
        expected_names = [own_class.rpartition(".")[2]]
    else:
        mappings = (transformers.MODEL_MAPPING, transformers.MODEL_FOR_TEXT_ENCODING_MAPPING)
        classes = [mapping[type(model.config)] for mapping in mappings if type(model.config) in mapping]
        expected_names = [each.__name__ for each in classes if isinstance(each, type)]
    if type(encoder).__name__ not in expected_names:
        raise NotReproducible(f"that library does not build it as {type(encoder).__name__}")
    return encoder


def _add_head(encoder: Any, head: torch.nn.Module) -> None:
    """A hook adds the output, so that the model keeps its signature, its kind of result, and its weights' names."""
    signature = inspect.signature(encoder.forward)

    def add_embedding(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        mask = signature.bind(*args, **kwargs).arguments.get("attention_mask")
        embedding = module.sentence_head(result[0], mask)
        if not isinstance(result, Mapping):  # as with return_dict=False
            return (*result, embedding)
        result[EMBEDDING] = embedding  # type: ignore[index]
        return result

    encoder.sentence_head = head.to(encoder.device, encoder.dtype)
    encoder.register_forward_hook(add_embedding, with_kwargs=True)


def _describe(sentence_model: SentenceModel, diagnostics: Diagnostics) -> None:
    diagnostics.note(f"{EMBEDDING} is that of sentence-transformers: {', then '.join(sentence_model.steps)}.")
    if sentence_model.preparation:
        diagnostics.note(f"Tokenize as that library does, with {', '.join(sentence_model.preparation)}.")
    if sentence_model.excludes_prompts:
        diagnostics.warn(
            f"sentence-transformers leaves the tokens of a prompt out of this model's pooling, and the file cannot "
            f"know them. So {EMBEDDING} is right only for a text without a prompt."
        )
