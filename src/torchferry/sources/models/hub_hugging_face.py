"""Builds a model of Hugging Face's transformers, from a repo or a local folder.

The configuration, the weights, the code and the image processor all come from one `Repo`. The class is the one that
the model was saved from, with its head. transformers leaves a tensor random if the checkpoint lacks it, and only logs
that; here it is an error, unless the tensor is a pooler's or is not used.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchferry.compat import torch_private
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, list_briefly
from torchferry.sources import mapped_weights
from torchferry.sources.models import image_processors
from torchferry.sources.models.built_model import (
    DEFAULT_IMAGE_SIDE,
    BuiltModel,
    HubRequest,
    PreprocessingAndLabels,
    import_library,
    random_images,
)

#: The numbers of tokens in a text model's example. They differ, so that the two lengths cannot be confused.
_EXAMPLE_TOKENS = 16
_EXAMPLE_DECODER_TOKENS = 8
#: One second of speech.
_TRIAL_AUDIO_SAMPLES = 16000
#: The arguments of `from_pretrained` that say which files to read, and how to get them.
_LOCATION_ARGUMENTS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download", "proxies")
#: The configuration takes these away, and the model needs them too.
_SHARED_ARGUMENTS = ("dtype", "gguf_file")
_TRUST_HINT = "If you trust that code, add --arg trust_remote_code=True."


@dataclass(frozen=True)
class Repo:
    """Where a model's files are, and whether its own code may run."""

    name: str
    #: The user's values of `_LOCATION_ARGUMENTS`.
    location: dict[str, Any]
    #: None if the user has not said.
    is_trusted: bool | None
    code_revision: str | None

    def auto_arguments(self) -> dict[str, Any]:
        """For `from_pretrained` of an Auto class. With no answer on trust, that would ask on the terminal."""
        arguments = self.location | {"trust_remote_code": bool(self.is_trusted)}
        if self.code_revision:
            arguments["code_revision"] = self.code_revision
        return arguments


def build(request: HubRequest) -> BuiltModel:
    transformers = import_library("transformers")
    args = dict(request.args)
    if "torch_dtype" in args:  # its older name
        args["dtype"] = args.pop("torch_dtype")
    repo = _take_repo(request.name, args)
    own_classes = own_model_classes(repo)
    config, other_args = transformers.AutoConfig.from_pretrained(
        repo.name, return_unused_kwargs=True, **repo.auto_arguments(), **args
    )
    if "use_cache" not in args:
        config.use_cache = False
    saved_class = _saved_class(repo, config, own_classes)
    # transformers adds entries of its own to the unused arguments.
    model_args = {name: value for name, value in args.items() if name in other_args or name in _SHARED_ARGUMENTS}

    if request.pretrained:
        options = {"dtype": torch.float32, "output_loading_info": True} | model_args
        options |= repo.location if saved_class else repo.auto_arguments()
        model, report = (saved_class or transformers.AutoModel).from_pretrained(repo.name, config=config, **options)
        _read_into_memory(model)
        _check_unused_tensors(model, repo, sorted(report["unexpected_keys"]), request.diagnostics)
        misshapen = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
        if request.checkpoint is None:
            _check_missing_tensors(model, repo, sorted([*report["missing_keys"], *misshapen]), request.diagnostics)
    else:
        dtype = model_args.pop("dtype", torch.float32)
        if saved_class:
            model = saved_class(config, **model_args)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False, **model_args)
        if dtype != "auto":
            model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    request.diagnostics.note(f"Class: {type(model).__name__}.")
    return BuiltModel(model, _example(model), repo)


def _read_into_memory(model: torch.nn.Module) -> None:
    """transformers maps weights from their file. A snapshot would copy those, and compare them after each run."""
    with mapped_weights.DropReadPages():
        for parameter in filter(mapped_weights.has_foreign_memory, model.parameters()):
            parameter.data = parameter.data.clone()


def _take_repo(name: str, args: dict[str, Any]) -> Repo:
    """Takes the arguments that describe the repo out of `args`."""
    is_trusted = args.pop("trust_remote_code", None)
    if is_trusted not in (None, True, False):  # the text "false" would count as true
        raise UsageError(f"trust_remote_code is True or False, not {is_trusted!r}.")
    location = {key: args.pop(key) for key in _LOCATION_ARGUMENTS if key in args}
    for key in ("revision", "subfolder"):
        if isinstance(location.get(key), int | float):  # as the command line reads `subfolder=500`
            location[key] = str(location[key])
    name = os.path.expanduser(name)
    if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
        raise UsageError(f"There is no folder {name}.", hint="After hf: comes a repo, or a folder with a config.json.")
    subfolder = Path(name, location.get("subfolder") or "")
    if location.get("subfolder") and any(subfolder.glob("*.py")):  # transformers seeks code only at a repo's top
        name = str(subfolder)
        del location["subfolder"]
    return Repo(name, location, is_trusted, args.pop("code_revision", None))


def own_model_classes(repo: Repo) -> dict[str, str]:
    """The model classes in the repo's own code, each as `module.Class` under the name of its Auto class."""
    saved_config, _ = import_library("transformers").PretrainedConfig.get_config_dict(repo.name, **repo.location)
    auto_map = saved_config.get("auto_map") or {}
    classes = {auto_name: reference for auto_name, reference in auto_map.items() if auto_name.startswith("AutoModel")}
    if repo.is_trusted is None and (classes or "AutoConfig" in auto_map):
        code = list_briefly(dict.fromkeys(classes.values())) or auto_map["AutoConfig"]
        raise UsageError(
            f"{repo.name} defines its model in code of its own ({code}), and loading it runs that code.",
            hint=f"{_TRUST_HINT} For the class that transformers has built in, add --arg trust_remote_code=False.",
        )
    return classes if repo.is_trusted else {}


def _saved_class(repo: Repo, config: Any, own_classes: Mapping[str, str]) -> Any:
    """The class that the model was saved from, or None if that is unknown. `AutoModel` would leave out its head."""
    saved_name = (config.architectures or [""])[0]
    if not own_classes:
        return getattr(import_library("transformers"), saved_name, None)

    references = list(dict.fromkeys(own_classes.values()))
    names = [reference.rpartition(".")[2] for reference in references]
    if saved_name in names:
        return _import_own_class(repo, references[names.index(saved_name)])
    if saved_name:  # `auto_map` need not list every class of a module
        for module in dict.fromkeys(reference.rpartition(".")[0] for reference in references):
            with contextlib.suppress(AttributeError):
                found = _import_own_class(repo, f"{module}.{saved_name}")
                if found is not None:
                    return found
    if len(references) == 1:
        return _import_own_class(repo, references[0])
    raise UsageError(
        f"{repo.name} has the classes {list_briefly(names)}, and does not say which of them it was saved from.",
        hint=f"Choose one, as in {_architecture_flag(names[-1])}.",
    )


def _import_own_class(repo: Repo, reference: str) -> Any:
    """None if the repo's module has merely imported that class from transformers."""
    dynamic_modules = importlib.import_module("transformers.dynamic_module_utils")
    found = dynamic_modules.get_class_from_dynamic_module(
        reference, repo.name, code_revision=repo.code_revision, **repo.location
    )
    if found.__module__.startswith("transformers."):
        return None
    found.register_for_auto_class()  # this is how transformers knows a class for a repo's own
    return found


def _architecture_flag(class_name: str) -> str:
    return f"""--arg "architectures=['{class_name}']\""""


def _check_unused_tensors(model: Any, repo: Repo, unused: Sequence[str], diagnostics: Diagnostics) -> None:
    built_name = type(model).__name__
    saved_names = model.config.architectures or [built_name]
    if built_name in saved_names:
        if unused:
            diagnostics.warn(f"{built_name} does not use these weights of {repo.name}: {list_briefly(unused)}.")
        return
    problem = f"{repo.name} was saved from {saved_names[0]}, which is not available."
    if unused:
        raise UsageError(
            f"{problem} {built_name} would leave out {list_briefly(unused)}.",
            hint=f"Name the class to convert, as in {_architecture_flag(built_name)}, or give FILE.py:Name as MODEL.",
        )
    diagnostics.warn(f"{problem} {built_name} has the same weights, and was converted instead.")


def _check_missing_tensors(model: Any, repo: Repo, missing: Sequence[str], diagnostics: Diagnostics) -> None:
    """Raises if the model needs a tensor that the checkpoint lacks, and warns of any other."""
    if not missing:
        return
    state = model.state_dict()
    # Tensors of integers are counters and indices, which a model sets itself.
    random = [key for key in missing if key not in state or state[key].is_floating_point()]
    pooler = [key for key in random if "pooler" in key.split(".")]
    others = [key for key in random if key not in pooler]

    needed = []
    if others and _outputs_that_need(model, others) != set():
        needed += others
    if pooler and model.base_model is not model:  # a task's head may read the pooler
        outputs = _outputs_that_need(model, pooler)
        if outputs is None or outputs - {"pooler_output"}:
            needed += pooler
    if needed:
        raise UsageError(
            f"{repo.name} lacks weights that {type(model).__name__} needs, so they would be random: "
            f"{list_briefly(needed)}.",
            hint="Check the revision and the arguments (--arg), or pass a complete checkpoint with --weights.",
        )
    if pooler:
        diagnostics.warn(
            f"{repo.name} has no weights for the pooler ({list_briefly(pooler)}), so any pooler_output is random."
        )
    if others:
        diagnostics.warn(f"{repo.name} lacks {list_briefly(others)}, left random as a plain call does not use it.")


def _outputs_that_need(model: Any, keys: Sequence[str]) -> set[str] | None:
    """The outputs that change when these tensors are NaN. None if a trial run cannot tell.

    It cannot tell for a layer that it does not reach, as other inputs may be routed there.
    """
    inputs = _example(model)
    if model.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(1, _TRIAL_AUDIO_SAMPLES)}
    if inputs is None:
        return None
    try:
        with torch.no_grad():
            with _watching_calls(model) as called:
                before = model(**inputs, return_dict=True)
            with _filled_with_nan(model, keys):
                after = model(**inputs, return_dict=True)
        changed = {name for name in before if not _are_equal(before[name], after[name])}
    except Exception:  # the model may need other inputs, or reject NaN in any way
        return None
    if not all(key.rpartition(".")[0] in called for key in keys):
        return None
    return changed


@contextlib.contextmanager
def _watching_calls(model: torch.nn.Module) -> Iterator[set[str]]:
    """Collects the paths of the modules that are called in the block."""
    called: set[str] = set()
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, path=path: called.add(path)))
        yield called


@contextlib.contextmanager
def _filled_with_nan(model: torch.nn.Module, keys: Sequence[str]) -> Iterator[None]:
    state = model.state_dict()
    originals = {key: state[key].clone() for key in keys}
    try:
        for key in keys:
            state[key].fill_(torch.nan)
        yield
    finally:
        for key, original in originals.items():
            state[key].copy_(original)


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(torch_private.tree_leaves(first), torch_private.tree_leaves(second), strict=True)
    return all(torch.equal(one, other) for one, other in pairs if torch.is_tensor(one))


def _example(model: Any) -> dict[str, torch.Tensor] | None:
    """An example for a model of images or of text. There is none for any other kind."""
    config = model.config
    if model.main_input_name == "pixel_values":
        vision = getattr(config, "vision_config", None) or config
        size = getattr(vision, "image_size", DEFAULT_IMAGE_SIDE)
        return {"pixel_values": random_images(getattr(vision, "num_channels", 3), size)}
    if model.main_input_name != "input_ids":
        return None
    vocabulary_size = getattr(config, "vocab_size", None) or getattr(config.get_text_config(), "vocab_size", None)
    if vocabulary_size is None:
        return None
    token_ids = torch.randint(vocabulary_size, (1, _EXAMPLE_TOKENS))
    example = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    if getattr(config, "is_encoder_decoder", False):
        example["decoder_input_ids"] = token_ids[:, :_EXAMPLE_DECODER_TOKENS]
    return example


def describe(model: Any, repo: Repo) -> PreprocessingAndLabels:
    if "pixel_values" not in (model.main_input_name, *inspect.signature(model.forward).parameters):
        return PreprocessingAndLabels({}, [])
    labels = []
    if model.main_input_name == "pixel_values":
        labels = [str(label) for _, label in sorted((model.config.id2label or {}).items())]
    transformers = import_library("transformers")
    try:
        saved, _ = transformers.ImageProcessingMixin.get_image_processor_dict(repo.name, **repo.location)
    except OSError:
        saved = {}
    unknown = PreprocessingAndLabels({"approximate": True} if saved else {}, labels)
    if saved.get("auto_map", {}).keys() & {"AutoImageProcessor", "AutoFeatureExtractor"} and repo.is_trusted is None:
        return unknown  # transformers would take a built-in class for the repo's own
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(repo.name, **repo.auto_arguments())
    except (OSError, ValueError, ImportError):
        return unknown
    return PreprocessingAndLabels(image_processors.settings_of(processor), labels)
