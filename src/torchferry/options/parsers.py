"""From the text of a flag to the value that a Python caller would give.

NumPy is imported only inside the functions that need it, as `--help` and `doctor` import this module.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchferry.core.errors import UsageError, describe_exception, suggest
from torchferry.core.resource_limits import ELEMENTS

if TYPE_CHECKING:
    import numpy as np

_DTYPES = ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
_NO_LITERAL = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
_SHAPE = re.compile(r"(\d{1,30}(?:x\d{1,30})+)(?::(\w+))?|(\d{1,30}):(\w+)", re.ASCII | re.IGNORECASE)
_SPECS = "A SPEC is a shape (1x3x224x224, 2x16:int64), an image or .npy file, or a literal ([0.1], tensor:3, True)."


def assignments(texts: Sequence[str], option: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, sign, value = text.partition("=")
        if not sign or not name.strip():
            raise UsageError(f"{option} takes {form}, not '{text}'.")
        if name.strip() in found:
            raise UsageError(f"{option} names '{name.strip()}' twice.")
        found[name.strip()] = value
    return found


def inputs(texts: Sequence[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and named inputs. A SPEC with no `NAME=` in front is positional, and a file stays a path."""
    import numpy as np

    named = [text for text in texts if re.match(r"[\w./:-]+\s*=", text) and not os.path.exists(text)]
    random = np.random.default_rng(0)
    return (
        tuple(_value(text.strip(), random) for text in texts if text not in named),
        {name: _value(spec.strip(), random) for name, spec in assignments(named, "--input", "NAME=SPEC").items()},
    )


def _value(spec: str, random: np.random.Generator) -> Any:
    import numpy as np

    if match := _SHAPE.fullmatch(spec):
        shape = [int(size) for size in (match[1] or match[3]).lower().split("x")]
        return _random_array(shape, match[2] or match[4] or "float32", random)
    try:
        value = ast.literal_eval(spec.removeprefix("tensor:"))
    except _NO_LITERAL:
        if not os.path.exists(spec):
            raise UsageError(f"'{spec}' is neither a shape, a literal nor an existing file.", hint=_SPECS) from None
        return Path(spec)
    if not spec.startswith(("tensor:", "[")):
        return value
    try:
        array = np.array(value)
        return array.astype(np.float32 if spec.startswith("[") or array.dtype.kind not in "bi" else array.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"'{spec}' is not a tensor of numbers.", hint=_SPECS) from error


def _random_array(shape: list[int], dtype: str, random: np.random.Generator) -> np.ndarray:
    import numpy as np

    if dtype not in _DTYPES:
        raise UsageError(f"There is no dtype '{dtype}'.", hint=suggest(dtype, _DTYPES))
    if len(shape) > 32 or math.prod(max(size, 1) for size in shape) > ELEMENTS:
        raise UsageError(f"An input may have 32 axes and {ELEMENTS:,} elements, and one of shape {shape} has more.")
    if dtype.startswith("float"):
        return random.random(shape, np.float32).astype(dtype)
    if dtype == "uint8":
        return random.integers(0, 256, shape, np.uint8)
    # Zeros and ones are valid both as a mask and as indices. The first of each row is one, so no row is wholly masked.
    values = random.integers(0, 2, shape)
    values[..., :1] = 1
    return values.astype(dtype)


def samples(paths: Sequence[Path]) -> list[dict[str, np.ndarray]]:
    from torchferry.core import arrays

    hint = "A sample is a .npz with one array for each input, under its name."
    return [arrays.read(path, hint) for path in paths]


def numbers(text: str, option: str) -> list[float]:
    """As in 224x224, 0.5,0.5,0.5 and -1:1."""
    try:
        return [int(part) if part.strip().isdigit() else float(part) for part in re.split("[x,:]", text.lower())]
    except ValueError:
        raise UsageError(f"{option} takes numbers, not '{text}'.") from None


def dynamic(texts: Sequence[str], option: str = "--dynamic") -> dict[str, dict[int, str]]:
    return {
        name: {index: label.strip() for index, label in enumerate(labels.split(",")) if label.strip() not in ("", "_")}
        for name, labels in assignments(texts, option, "NAME=batch,_,height,width").items()
    }


def ranges(texts: Sequence[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for name, bounds in assignments(texts, "--range", "AXIS=LOWEST:HIGHEST").items():
        if not (match := re.fullmatch(r"\s*(\d{1,15}):(\d{1,15})\s*", bounds)):
            raise UsageError(f"--range takes AXIS=LOWEST:HIGHEST, not '{name}={bounds}'.")
        found[name] = int(match[1]), int(match[2])
    return found


def names(texts: Sequence[str]) -> list[str] | None:
    return [name.strip() for text in texts for name in text.split(",")] or None


def arguments(texts: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` is a Python literal, else a string. `KEY:=EXPR` is evaluated."""
    return {
        key.removesuffix(":"): _evaluate(value) if key.endswith(":") else _literal(value)
        for key, value in assignments(texts, "--arg", "KEY=VALUE or KEY:=EXPR").items()
    }


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except _NO_LITERAL:
        return text


def _evaluate(text: str) -> Any:
    """Imports each dotted name in the expression as far as it names a module."""
    try:
        tree, scope = ast.parse(text.strip(), mode="eval"), dict[str, Any]()
        for node in ast.walk(tree):
            parts = ast.unparse(node).split(".") if isinstance(node, ast.Name | ast.Attribute) else []
            for count in range(1, len(parts) + 1):
                if not parts[count - 1].isidentifier() or not importlib.util.find_spec(name := ".".join(parts[:count])):
                    break
                module = importlib.import_module(name)
                scope.setdefault(parts[0], module)
                if not hasattr(module, "__path__"):
                    break
        return eval(compile(tree, "<--arg>", "eval"), scope)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot evaluate '{text}'. {describe_exception(error)}") from error
