"""The options that say which model to build, and with which weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchferry.options import parsers
from torchferry.options.declaration import (
    FilePath,
    is_path,
    list_of,
    one_of,
    option,
    switch,
)

#: The commands that build a model from a MODEL string. `record` gets its model from a script instead.
_BUILDING_A_MODEL = ("convert", "verify", "bench")
_LOADING_WEIGHTS = (*_BUILDING_A_MODEL, "record")
_RUNNING_USERS_CODE = (*_LOADING_WEIGHTS, "replay")


@dataclass(frozen=True)
class ArgumentTexts:
    """The values of --arg. `KEY:=EXPR` may import from the model's repo, so parsing waits until that is importable."""

    texts: Sequence[str]

    def __call__(self) -> Mapping[str, Any]:
        return parsers.arguments(self.texts)


def _is_float_dtype(flag: str, dtype: Any) -> None:
    one_of("float32", "float64", "float16", "bfloat16")(flag, str(dtype).removeprefix("torch."))


def _is_names(flag: str, value: Any) -> None:
    if not isinstance(value, str):
        list_of(str)(flag, value)


@dataclass
class ModelOptions:
    """A model, and all that is needed to build it."""

    TITLE: ClassVar = "The model"

    #: A module, or a MODEL string.
    model: Any = None
    args: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = option(
        "--arg",
        "KEY=VALUE",
        "A constructor argument. KEY:=EXPR evaluates Python.",
        repeated=True,
        parse=ArgumentTexts,
        commands=_BUILDING_A_MODEL,
    )
    repo: FilePath | None = option(
        "--repo",
        "DIR",
        "The code in which to find the class and the arguments that a checkpoint was saved from.",
        type=Path,
        check=is_path,
        commands=_BUILDING_A_MODEL,
    )
    method: str | Sequence[str] | None = option(
        "--method",
        "NAME",
        "A method or a submodule, dotted, in place of forward. With several, OUT is a folder.",
        repeated=True,
        check=_is_names,
        commands=_LOADING_WEIGHTS,
    )
    weights: FilePath | None = option(
        "--weights", "FILE", "A checkpoint to load.", type=Path, commands=_LOADING_WEIGHTS
    )
    weights_key: str | None = option(
        "--weights-key", "KEY", "Which entry of the checkpoint, where several fit.", commands=_LOADING_WEIGHTS
    )
    ignore_keys: Sequence[str] = option(
        "--ignore-key",
        "NAME",
        "A tensor or a module that the checkpoint has, and the model does not need.",
        repeated=True,
        default=(),
        commands=_LOADING_WEIGHTS,
    )
    load_with: str | None = option(
        "--load-with", "METHOD", "The model's own method that reads --weights.", commands=_LOADING_WEIGHTS
    )
    trust_pickle: bool = switch("--trust-pickle", "Let a pickled file run its code.", commands=_RUNNING_USERS_CODE)
    dtype: Any = option(
        "--dtype",
        "DTYPE",
        "Cast the model and its example to float32, float64, float16 or bfloat16.",
        check=_is_float_dtype,
        commands=_LOADING_WEIGHTS,
    )
    paths: Sequence[FilePath] = option(
        "--path",
        "DIR",
        "A folder to import from, instead of the one that is found.",
        type=Path,
        repeated=True,
        default=(),
        commands=_RUNNING_USERS_CODE,
    )
    plugins: Sequence[FilePath] = option(
        "--plugin",
        "FILE.py",
        "A file that says what custom operators or nodes compute.",
        type=Path,
        repeated=True,
        default=(),
        commands=(*_RUNNING_USERS_CODE, "check"),
    )
    #: In Python, `pre` and `post` may also be callables.
    pre: Any = option(
        "--pre", "FILE.py:fn", "A function from the file's inputs to the model's.", commands=_BUILDING_A_MODEL
    )
    post: Any = option(
        "--post", "FILE.py:fn", "A function from the model's result to the file's.", commands=_BUILDING_A_MODEL
    )

    @property
    def method_names(self) -> list[str]:
        return [self.method] if isinstance(self.method, str) else list(self.method or ())

    @property
    def dtype_name(self) -> str | None:
        """In Python, `dtype` may also be a `torch.dtype`."""
        return None if self.dtype is None else str(self.dtype).removeprefix("torch.")
