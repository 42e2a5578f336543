"""Finds the tokenizer or the feature extractor that belongs to a model. Nothing is loaded until one is asked for."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchferry.core.errors import UsageError, describe_exception
from torchferry.core.packages import require_package

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
_FEATURE_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")
#: For a place that the user did not name: no hub is asked, and no code is run.
_OFFLINE = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Preprocessors:
    """Where transformers may find a model's preprocessors. By default there is no such place."""

    #: A repo or a folder.
    place: str | None = None
    #: For `from_pretrained`.
    arguments: Mapping[str, Any] = field(default_factory=lambda: _OFFLINE)

    @classmethod
    def of_modules(cls, modules: Iterable[Any]) -> Preprocessors:
        """A model of transformers remembers where it was loaded from, also as a part of the user's own module."""
        names = (vars(module).get("name_or_path") for module in modules)
        places = {name for name in names if name and isinstance(name, str)}
        if len(places) != 1:
            return cls()
        return cls(places.pop())

    @classmethod
    def beside(cls, file: Path) -> Preprocessors:
        """Exporters save them in the file's folder, or above it if that is called `onnx`."""
        folder = file.absolute().parent
        folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
        for each in folders:
            if _holds_any(each, (*_TOKENIZER_FILES, *_FEATURE_EXTRACTOR_FILES)):
                return cls(str(each))
        return cls()

    def tokenizer(self) -> Any:
        """Returns None if the model is not known to have one."""
        return self._load("AutoTokenizer", "tokenizer", _TOKENIZER_FILES)

    def feature_extractor(self) -> Any:
        return self._load("AutoFeatureExtractor", "feature extractor", _FEATURE_EXTRACTOR_FILES)

    def _load(self, auto_name: str, kind: str, file_names: Iterable[str]) -> Any:
        if self.place is None:
            return None
        # From a folder with only a config, transformers would make a tokenizer that knows no word.
        folder = Path(self.place, self.arguments.get("subfolder") or "")
        if folder.is_dir() and not _holds_any(folder, file_names):
            return None
        require_package("transformers", "transformers", extra="transformers")
        auto_class = getattr(importlib.import_module("transformers"), auto_name)
        try:
            return auto_class.from_pretrained(self.place, **self.arguments)
        except Exception as error:  # the tokenizers' library raises the base class
            message = f"Cannot load the {kind} of {self.place}. {describe_exception(error)}"
            raise UsageError(message, hint="Run it yourself, and give a folder of its results as .npz.") from error


def _holds_any(folder: Path, names: Iterable[str]) -> bool:
    return any((folder / name).is_file() for name in names)
