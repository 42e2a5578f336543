"""Reads how a repo of sentence-transformers makes its embedding.

Its `modules.json` lists the steps, each with a folder of settings and weights:

    Transformer -> Pooling (1_Pooling/config.json) -> Dense (2_Dense/config.json, model.safetensors) -> Normalize

The file is verified against the head that is built here, so a misread setting would go unnoticed. Therefore every
module and every setting must be a known one. Anything else raises `NotReproducible`.
"""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import describe_exception, list_briefly
from torchferry.sources.models import checkpoints
from torchferry.sources.models.built_model import import_library
from torchferry.sources.models.hub_hugging_face import Repo
from torchferry.sources.models.sentence_pooling import POOLING_MODES, Dense, Normalize, SentenceHead

Settings = dict[str, Any]

#: The library's names for the transformer's result and for the pooled one.
_TOKENS = "token_embeddings"
EMBEDDING = "sentence_embedding"

#: Older releases save a flag for each mode, and concatenate the results in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ROUTING = ("module_input_name", "module_output_name")
#: The modules that may follow the transformer, each with the settings that it may have.
_KNOWN_SETTINGS = {
    "Pooling": ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_POOLING_FLAGS),
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual", *_ROUTING),
    "Normalize": _ROUTING,
    "LayerNorm": ("dimension",),
    "Dropout": ("dropout",),
}
#: The library takes the transformer's settings from the first `sentence_NAME_config.json` that there is.
_TRANSFORMER_FILE_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
#: These settings of the transformer say how a text becomes tokens, which is not part of the file.
_TOKENIZER_SETTINGS = (
    "max_seq_length", "do_lower_case", "query_length", "document_length", "processing_kwargs", "processor_kwargs",
    "tokenizer_args", "tokenizer_name_or_path",
)  # fmt: skip
_LAST_HIDDEN_STATE = {"method": "forward", "method_output_name": "last_hidden_state"}
_HUB_ARGUMENTS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


class NotReproducible(Exception):
    """Says why the library's embedding cannot be computed here, as the end of a sentence."""


class SentenceModel(NamedTuple):
    """What a repo adds to its transformer."""

    head: SentenceHead
    #: Its steps, for the summary.
    steps: list[str]
    #: What the library does to a text before the transformer gets it, which the user has to do too.
    preparation: list[str]
    #: Whether the library leaves the tokens of a prompt out of the pooling.
    excludes_prompts: bool


@dataclass(frozen=True)
class _Folder:
    """A folder of a repo, which is on the hub or on this machine."""

    repo: Repo
    path: str

    def __truediv__(self, name: str) -> _Folder:
        path = posixpath.normpath(posixpath.join(self.path, name))
        if posixpath.isabs(path) or path.split("/")[0] == "..":
            raise NotReproducible(f"its module '{name}' is outside the repo")
        return _Folder(self.repo, path)

    def file(self, name: str) -> Path | None:
        """Returns None only if the file is known not to be there."""
        path = (self / name).path
        if os.path.isdir(self.repo.name):
            local = Path(self.repo.name, path)
            return local if local.is_file() else None
        hub = import_library("huggingface_hub")
        arguments = {key: value for key, value in self.repo.location.items() if key in _HUB_ARGUMENTS}
        try:
            return Path(hub.hf_hub_download(self.repo.name, path, **arguments))
        except hub.errors.LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if response is not None and response.status_code == HTTPStatus.NOT_FOUND:
                return None  # A mirror's answer lacks the header by which the library knows a missing file.
            # The hub gave no answer. The cache may remember that it once said that there is no such file.
            cache_dir = arguments.get("cache_dir")
            if hub.try_to_load_from_cache(self.repo.name, path, cache_dir, arguments.get("revision")) is None:
                raise NotReproducible(f"its {path}, if it has one, is not in the cache") from error
            return None
        except hub.errors.EntryNotFoundError:
            return None
        except OSError as error:
            raise NotReproducible(f"its {path} could not be read ({describe_exception(error)})") from error

    def json(self, name: str) -> Any:
        file = self.file(name)
        if file is None:
            return None
        try:
            return json.loads(file.read_bytes())
        except ValueError as error:
            raise NotReproducible(f"its {(self / name).path} is not JSON") from error


def read(repo: Repo, diagnostics: Diagnostics) -> SentenceModel | None:
    """Returns None for a repo that adds nothing to its transformer."""
    transformer = _Folder(repo, ".") / (repo.location.get("subfolder") or ".")
    root = transformer
    modules = root.json("modules.json")
    if modules is None and transformer.path != ".":  # Old repos have the transformer in a folder of its own.
        root = transformer / ".."
        modules = root.json("modules.json")
    if modules is None:
        return None
    try:
        return _read_modules(root, transformer, modules, diagnostics)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise NotReproducible(f"the settings of its modules are malformed ({describe_exception(error)})") from error


def _read_modules(
    root: _Folder, transformer: _Folder, modules: list[Settings], diagnostics: Diagnostics
) -> SentenceModel | None:
    general = root.json("config_sentence_transformers.json") or {}
    kinds = [_kind(module["type"]) for module in modules]
    model_type = general.get("model_type", "SentenceTransformer")
    if model_type == "CrossEncoder" and kinds == ["Transformer"]:
        return None
    if model_type != "SentenceTransformer":
        raise NotReproducible(f"it is a {model_type}")
    if kinds[:1] != ["Transformer"] or root / modules[0]["path"] != transformer:
        raise NotReproducible("its first module is not this transformer")
    if kinds.count("Pooling") != 1:
        raise NotReproducible(f"it has {kinds.count('Pooling')} Pooling modules among {list_briefly(kinds)}")
    preparation = _check_transformer(transformer)

    layers: dict[str, list[torch.nn.Module]] = {_TOKENS: [], EMBEDDING: []}
    current = _TOKENS
    steps = []
    for module, kind in zip(modules[1:], kinds[1:]):
        if kind not in _KNOWN_SETTINGS:
            raise NotReproducible(f"it has a module of the kind {kind}")
        folder = root / module["path"]
        settings = folder.json("config.json") or {}
        _check_known(kind, settings, _KNOWN_SETTINGS[kind])
        if kind == "Pooling":
            modes = _pooling_modes(settings)
            excludes_prompts = not settings.get("include_prompt", True)
            current = EMBEDDING
            steps.append(f"{' and '.join(modes)} pooling")
        else:
            _check_routing(kind, settings, current)
            layers[current].append(_layer(kind, settings, folder, diagnostics))
            steps.append(kind)

    kept_width = general.get("truncate_dim")
    if kept_width is not None:
        steps.append(f"the first {kept_width} elements")
    prompts = general.get("prompts") or {}
    default_prompt = prompts.get(general.get("default_prompt_name"))
    if default_prompt and excludes_prompts:
        raise NotReproducible("it puts a prompt before each text, and leaves that out of the pooling")
    if default_prompt:
        preparation.append(f"the prompt {default_prompt!r} before each text")
    head = SentenceHead(layers[_TOKENS], modes, layers[EMBEDDING], kept_width)
    return SentenceModel(head, steps, preparation, excludes_prompts)


def _kind(class_path: str) -> str:
    """The name of one of the library's own classes, which have moved between releases. Any other keeps its path."""
    if class_path.startswith("sentence_transformers."):
        return class_path.rpartition(".")[2]
    return class_path


def _check_known(kind: str, settings: Settings, known: Collection[str]) -> None:
    unknown = [name for name, value in settings.items() if name not in known and value not in (None, {})]
    if unknown:
        raise NotReproducible(f"its {kind} module has the setting {list_briefly(unknown)}")


def _check_routing(kind: str, settings: Settings, current: str) -> None:
    """A layer must replace the latest result: the tokens before the pooling, and the embedding after it."""
    reads = settings.get("module_input_name", EMBEDDING)
    writes = settings.get("module_output_name") or reads
    if reads != current or writes != current:
        raise NotReproducible(f"its {kind} module makes '{writes}' of '{reads}'")


def _check_transformer(folder: _Folder) -> list[str]:
    """Checks that the tokens are the transformer's last hidden state. Returns the settings for the tokenizer."""
    files = (folder.json(f"sentence_{name}_config.json") for name in _TRANSFORMER_FILE_NAMES)
    settings: Settings = dict(next(filter(None, files), {}))
    preparation = [f"{name}={settings[name]!r}" for name in _TOKENIZER_SETTINGS if settings.get(name)]
    modalities: Mapping[str, Settings] = settings.pop("modality_config", {"text": _LAST_HIDDEN_STATE})
    if "message" in modalities:
        preparation.append("the tokenizer's chat template")
    task = settings.pop("transformer_task", "feature-extraction")
    result = settings.pop("module_output_name", _TOKENS)
    calls = [modalities[name] for name in ("text", "message") if name in modalities]
    takes_hidden_state = bool(calls) and all(_LAST_HIDDEN_STATE.items() <= call.items() for call in calls)
    if task != "feature-extraction" or result != _TOKENS or not takes_hidden_state:
        raise NotReproducible("it does not pool its transformer's last hidden state")
    _check_known("Transformer", settings, (*_TOKENIZER_SETTINGS, "unpad_inputs"))
    return preparation


def _pooling_modes(settings: Settings) -> list[str]:
    if not settings:
        raise NotReproducible("its Pooling module has no config.json")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    named = settings.get("pooling_mode", flagged or "mean")
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not POOLING_MODES.keys() >= set(modes):
        raise NotReproducible(f"it pools by {named!r}")
    return modes


def _layer(kind: str, settings: Settings, folder: _Folder, diagnostics: Diagnostics) -> torch.nn.Module:
    if kind == "Dropout":
        return torch.nn.Identity()
    if kind == "Normalize":
        return Normalize()
    layer: torch.nn.Module
    if kind == "LayerNorm":
        layer = torch.nn.Sequential()
        layer.add_module("norm", torch.nn.LayerNorm(settings["dimension"]))
    else:
        activation = _activation(settings.get("activation_function", "torch.nn.Tanh"))
        has_bias = settings.get("bias", True)
        has_residual = settings.get("use_residual", False)
        layer = Dense(settings["in_features"], settings["out_features"], has_bias, activation, has_residual)
    weights = folder.file("model.safetensors") or folder.file("pytorch_model.bin")
    if weights is None:
        raise NotReproducible(f"its {kind} module has no weights")
    checkpoints.load_weights(layer, weights, diagnostics, key=None, trust=False)
    return layer


def _activation(class_path: str) -> torch.nn.Module:
    """Builds one of torch's own modules. Importing any other class would run code that the repo chose."""
    found = getattr(torch.nn, class_path.rpartition(".")[2], None)
    is_module_class = isinstance(found, type) and issubclass(found, torch.nn.Module)
    if found is None or not is_module_class or not class_path.startswith("torch.nn."):
        raise NotReproducible(f"its Dense module has the activation {class_path}")
    activation: torch.nn.Module = found()
    return activation
