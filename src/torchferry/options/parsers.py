"""Turns the text of a flag into the value that a Python caller would give.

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
#: The most that NumPy 1 allows.
_MAX_AXES = 32
#: All that `ast.literal_eval` raises for a text that is no literal.
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
_SPEC_HINT = (
    "A SPEC is a shape (1x3x224x224, 2x16:int64), an image or .npy file, a literal ([0.1], tensor:3, True), "
    "or text (str:fast)."
)
_TEXT_PREFIX = "str:"

# The numbers in these have a bounded length, since `int` refuses very long ones.
_SHAPE = re.compile(r"(?P<sizes>\d{1,30}(?:x\d{1,30})*)(?::(?P<dtype>\w+))?", re.ASCII | re.IGNORECASE)
#: The value of `dynamic` that asks for every axis that the model lets vary.
AUTO = "auto"

_RANGE = re.compile(r"\s*(\d{1,15}):(\d{1,15})\s*")
_STARTS_WITH_NAME = re.compile(r"[\w./:-]+\s*=")


def assignments(texts: Sequence[str], option: str, form: str) -> dict[str, str]:
    """Splits each `NAME=VALUE`. The flag `option` and the `form` that it takes are for error messages."""
    values: dict[str, str] = {}
    for text in texts:
        name, equals_sign, value = text.partition("=")
        name = name.strip()
        if not equals_sign or not name:
            raise UsageError(f"{option} takes {form}, not '{text}'.")
        if name in values:
            raise UsageError(f"{option} names '{name}' twice.")
        values[name] = value
    return values


# --input


def inputs(texts: Sequence[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and the named inputs. A SPEC with no `NAME=` in front is positional.

    A shape becomes an array of random values, which are the same in every run. A file stays a path.
    """
    import numpy as np

    positional = []
    named = []
    for text in texts:
        # Text, and the name of a file, may have an equals sign too.
        if _STARTS_WITH_NAME.match(text) and not text.startswith(_TEXT_PREFIX) and not os.path.exists(text):
            named.append(text)
        else:
            positional.append(text)

    random = np.random.default_rng(0)
    args = tuple(_input_value(spec, random) for spec in positional)
    named_specs = assignments(named, "--input", "NAME=SPEC")
    kwargs = {name: _input_value(spec, random) for name, spec in named_specs.items()}
    return args, kwargs


def _hint_for_spec(spec: str) -> str:
    """Says what an unreadable SPEC was likely meant to be, and then lists the forms."""
    if spec.capitalize() in ("True", "False", "None"):
        return f"Did you mean {spec.capitalize()}? {_SPEC_HINT}"
    if spec.isidentifier():
        return f"For that text, write {_TEXT_PREFIX}{spec}. {_SPEC_HINT}"
    if re.match(r"[\w.]+\[.*=", spec):
        return "Name an item of an argument with dots, as in data.left.0=1x3x8x8."
    return _SPEC_HINT


def _input_value(spec: str, random: np.random.Generator) -> Any:
    """Reads a SPEC as text, else as a shape, else as a literal, else as a path."""
    if spec.lstrip().startswith(_TEXT_PREFIX):
        return spec.lstrip().removeprefix(_TEXT_PREFIX)
    spec = spec.strip()
    match = _SHAPE.fullmatch(spec)
    # A number alone is a literal. A shape of one axis needs its dtype, as in `16:float32`.
    if match and not spec.isdigit():
        shape = [int(size) for size in match["sizes"].lower().split("x")]
        return _random_array(shape, match["dtype"] or "float32", random)
    try:
        value = ast.literal_eval(spec.removeprefix("tensor:"))
    except _LITERAL_ERRORS:
        if not os.path.exists(spec):
            hint = _hint_for_spec(spec)
            raise UsageError(f"'{spec}' is neither a shape, a literal nor an existing file.", hint=hint) from None
        return Path(spec)
    if spec.startswith(("tensor:", "[")):
        return _literal_array(value, spec)
    return value


def _literal_array(value: Any, spec: str) -> np.ndarray:
    """A plain list is always float32. After `tensor:`, integers and bools keep their kind."""
    import numpy as np

    try:
        array = np.array(value)
        if spec.startswith("tensor:") and array.dtype.kind in "bi":
            return array
        return array.astype(np.float32)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"'{spec}' is not a tensor of numbers.", hint=_SPEC_HINT) from error


def _random_array(shape: list[int], dtype: str, random: np.random.Generator) -> np.ndarray:
    import numpy as np

    if dtype not in _DTYPES:
        raise UsageError(f"There is no dtype '{dtype}'.", hint=suggest(dtype, _DTYPES))
    if len(shape) > _MAX_AXES or math.prod(max(size, 1) for size in shape) > ELEMENTS:
        raise UsageError(
            f"An input may have {_MAX_AXES} axes and {ELEMENTS:,} elements, and one of shape {shape} has more."
        )
    if dtype.startswith("float"):
        return random.random(shape, np.float32).astype(dtype)
    if dtype == "uint8":
        return random.integers(0, 256, shape, np.uint8)
    # Zeros and ones are valid both as a mask and as indices. The first of each row is one, so no row is wholly masked.
    values = random.integers(0, 2, shape)
    values[..., :1] = 1
    return values.astype(dtype)


# Other flags on inputs


def samples(paths: Sequence[Path]) -> list[dict[str, np.ndarray]]:
    """Reads the files of `--sample`."""
    from torchferry.core import arrays

    hint = "A sample is a .npz with one array for each input, under its name."
    return [arrays.read(path, hint) for path in paths]


def numbers(text: str, option: str) -> list[float]:
    """Reads a list of numbers, such as `224x224`, `0.5,0.5,0.5` or `-1:1`. Those of digits alone become ints."""
    parts = re.split("[x,:]", text.lower())
    try:
        return [int(part) if part.strip().isdigit() else float(part) for part in parts]
    except ValueError:
        raise UsageError(f"{option} takes numbers, not '{text}'.") from None


def dynamic_or_auto(texts: Sequence[str]) -> dict[str, dict[int, str]] | str:
    if AUTO not in texts:
        return dynamic(texts)
    if set(texts) != {AUTO}:
        raise UsageError(
            "--dynamic auto chooses the axes of all inputs, so it takes no other --dynamic.",
            hint="Give it alone. The summary lists its choice as options, which you can then change.",
        )
    return AUTO


def dynamic(texts: Sequence[str], option: str = "--dynamic") -> dict[str, dict[int, str]]:
    """Reads `x=batch,_,height` as `{"x": {0: "batch", 2: "height"}}`."""
    axes = {}
    for name, text in assignments(texts, option, "NAME=batch,_,height,width").items():
        labels = [label.strip() for label in text.split(",")]
        axes[name] = {axis: label for axis, label in enumerate(labels) if label not in ("", "_")}
    return axes


def ranges(texts: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Reads `batch=1:8` as `{"batch": (1, 8)}`."""
    bounds = {}
    for name, text in assignments(texts, "--range", "AXIS=LOWEST:HIGHEST").items():
        match = _RANGE.fullmatch(text)
        if match is None:
            raise UsageError(f"--range takes AXIS=LOWEST:HIGHEST, not '{name}={text}'.")
        bounds[name] = (int(match[1]), int(match[2]))
    return bounds


def names(texts: Sequence[str]) -> list[str] | None:
    """Joins lists such as `a,b` into one. Returns None if there is no text."""
    if not texts:
        return None
    return [name.strip() for text in texts for name in text.split(",")]


# --arg


def arguments(texts: Sequence[str]) -> dict[str, Any]:
    """In `KEY=VALUE`, the value is a Python literal, or else a string. In `KEY:=EXPR`, it is evaluated."""
    values = {}
    for key, text in assignments(texts, "--arg", "KEY=VALUE or KEY:=EXPR").items():
        if key.endswith(":"):
            values[key.removesuffix(":")] = _evaluate(text)
        else:
            values[key] = _literal_or_string(text)
    return values


def _literal_or_string(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except _LITERAL_ERRORS:
        return text


def _evaluate(text: str) -> Any:
    """Evaluates an expression such as `torch.nn.ReLU()`, after importing the modules that it names."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
        scope: dict[str, Any] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name | ast.Attribute):
                _import_modules(ast.unparse(node), scope)
        return eval(compile(tree, "<--arg>", "eval"), scope)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot evaluate '{text}'. {describe_exception(error)}") from error


def _import_modules(dotted_name: str, scope: dict[str, Any]) -> None:
    """Imports a dotted name as far as it names modules, and puts the outermost of them into the scope."""
    parts = dotted_name.split(".")
    for index, part in enumerate(parts):
        module_name = ".".join(parts[: index + 1])
        if not part.isidentifier() or importlib.util.find_spec(module_name) is None:
            return
        module = importlib.import_module(module_name)
        scope.setdefault(parts[0], module)
        if not hasattr(module, "__path__"):  # only a package has modules inside it
            return
