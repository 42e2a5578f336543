"""The files beside the graphs: the two configurations, and the tokenizer and processor of the model's own repo."""

from __future__ import annotations

import contextlib
import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import describe_exception
from torchferry.generation import folder
from torchferry.sources.models.hub_hugging_face import Repo

#: Given a folder without its files, transformers may build a tokenizer that knows no word. This text shows that.
_TRIAL_TEXT = "one 1"


@dataclass
class Processors:
    """What makes a model's inputs, and reads its tokens. Each is None if the repo has none."""

    tokenizer: Any = None
    #: For sound or for pictures.
    extractor: Any = None


def repo_of(model: Any, release: Any) -> Repo | None:
    """A model that the user loaded remembers where from. They named no hub to us, so only files on disk are read."""
    if isinstance(release, Repo):
        return release
    if not model.name_or_path:
        return None
    return Repo(model.name_or_path, {"local_files_only": True}, is_trusted=None, code_revision=None)


def load_processors(model: Any, repo: Repo | None, diagnostics: Diagnostics) -> Processors:
    processors = Processors()
    reason = ""
    if repo is not None:
        try:
            processors.tokenizer = _load_tokenizer(repo)
        except ImportError as error:
            reason = f" {describe_exception(error)}"
        processors.extractor = _load_extractor(repo, model.main_input_name)
    if processors.tokenizer is None:
        diagnostics.warn(
            f"No tokenizer was found for the model, so the folder has none, and `run` cannot use it.{reason}"
        )
    return processors


def _load_tokenizer(repo: Repo) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(repo.name, **repo.auto_arguments())
        tokens = tokenizer.encode(_TRIAL_TEXT)
        knows_words = any(map(str.isalnum, tokenizer.decode(tokens, skip_special_tokens=True)))
    except ImportError:
        raise
    except Exception:  # each class of tokenizer fails in its own way where its files are missing
        return None
    return tokenizer if knows_words else None


def _load_extractor(repo: Repo, input_name: str) -> Any:
    if input_name == "input_ids":
        return None
    auto_name = "AutoImageProcessor" if input_name == "pixel_values" else "AutoFeatureExtractor"
    with contextlib.suppress(OSError, ValueError, ImportError):
        return getattr(transformers, auto_name).from_pretrained(repo.name, **repo.auto_arguments())
    return None


def generation_settings(model: Any) -> dict[str, Any]:
    """Returns the contents of `generation_config.json`."""
    return dict(json.loads(model.generation_config.to_json_string()), use_cache=True)


def write(path: Path, model: Any, processors: Processors) -> None:
    config = copy.deepcopy(model.config)
    config.use_cache = True
    (path / folder.CONFIG_FILE).write_text(config.to_json_string(), encoding="utf-8")
    settings = json.dumps(generation_settings(model), indent=2)
    (path / folder.GENERATION_CONFIG_FILE).write_text(settings, encoding="utf-8")
    if processors.tokenizer is not None:
        # transformers.js looks for a chat template only in the tokenizer's config.
        processors.tokenizer.save_pretrained(path, save_jinja_files=False)
    if processors.extractor is not None:
        processors.extractor.save_pretrained(path)
