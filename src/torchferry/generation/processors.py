"""A folder's tokenizer and feature extractor, for running it. They are transformers' own, loaded without torch."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchferry.core.errors import UsageError, describe_exception
from torchferry.core.packages import require_package

#: transformers imports these wherever they are installed, which takes seconds, though it does without them here.
_UNWANTED_PACKAGES = ("torch", "torchvision", "torchaudio")
#: What a tokenizer puts for the bytes of a character that the next token will complete.
_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"
#: So many tokens of the prompt are decoded with the new ones, for a tokenizer that drops the first token's space.
_CONTEXT_TOKENS = 4


def load_tokenizer(folder: Path) -> Any:
    return _load("AutoTokenizer", folder, "tokenizer")


def load_feature_extractor(folder: Path) -> Any:
    return _load("AutoFeatureExtractor", folder, "feature extractor")


def _load(auto_name: str, folder: Path, kind: str) -> Any:
    """No code in the folder is run."""
    require_package("transformers", "transformers", extra="transformers")
    with _hidden(_UNWANTED_PACKAGES):
        auto_class = getattr(importlib.import_module("transformers"), auto_name)
        try:
            return auto_class.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # the tokenizers' library raises the base class
            raise UsageError(f"Cannot load the {kind} in {folder}. {describe_exception(error)}") from error


@contextlib.contextmanager
def _hidden(packages: Sequence[str]) -> Iterator[None]:
    """Makes these packages look absent, unless one of them is imported already. transformers remembers that."""
    hidden = [] if any(name in sys.modules for name in packages) else packages
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


class TextStream:
    """Turns the tokens of one text into its pieces, as they come.

    A token alone is no text: it may be part of a character, or lose its space. So all tokens so far are decoded, and
    the new piece is what that adds.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = list(prompt[-_CONTEXT_TOKENS:])
        self._context_length = len(self._decoded())
        self._shown = ""

    @property
    def text(self) -> str:
        """All that comes after the prompt."""
        return self._decoded()[self._context_length :]

    def add(self, token: int) -> str:
        """Returns the piece to show now, which may be empty. A space waits, as punctuation may take it back."""
        self._tokens.append(token)
        return self._beyond_shown(self.text.rstrip(f" {_INCOMPLETE_CHARACTER}"))

    def finish(self) -> str:
        """Returns what was held back."""
        return self._beyond_shown(self.text)

    def _beyond_shown(self, text: str) -> str:
        piece = text[len(os.path.commonprefix([self._shown, text])) :]  # noqa: RUF071  These are no paths.
        if piece:
            self._shown = text
        return piece

    def _decoded(self) -> str:
        return str(self._tokenizer.decode(self._tokens, skip_special_tokens=True))
