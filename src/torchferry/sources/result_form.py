"""The containers around a model's outputs, as JSON, so that they can be built again around a file's outputs.

    return {"boxes": boxes, "extra": (scores, None)}

    {"kind": "mapping", "class": ["builtins", "dict"], "items": [
        ["boxes", {"kind": "output", "index": 0, "type": "tensor", "dtype": "float32"}],
        ["extra", {"kind": "tuple", "class": ["builtins", "tuple"], "items": [...]}]]}

A form is read from a file, so building it imports nothing: it uses only classes that the script already has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from torchferry.core.errors import ConversionError
from torchferry.sources import pytree

Form = dict[str, Any]
#: Makes the value of an `output` node.
OutputMaker = Callable[[Form], Any]


def describe(result: Any, output_paths: Sequence[pytree.Path]) -> Form:
    """`output_paths` are where the file's outputs are in the result, in the file's order."""
    indices = {path: index for index, path in enumerate(output_paths)}
    around_outputs = {path[:length] for path in output_paths for length in range(len(path))}

    def form_of(value: Any, path: pytree.Path, ancestors: tuple[int, ...]) -> Form:
        if path in indices:
            return {"kind": "output", "index": indices[path], **_output_type(value)}
        if _is_literal(value):
            return {"kind": "constant", "value": value}
        items = pytree.attributes(value) if path in around_outputs else pytree.children(value)
        if items is None or id(value) in ancestors or not all(_is_literal(key) for key, _ in items):
            return {"kind": "absent", "type": type(value).__name__}
        inside = [[key, form_of(item, (*path, key), (*ancestors, id(value)))] for key, item in items]
        return {"kind": _kind_of(value), "class": [type(value).__module__, type(value).__qualname__], "items": inside}

    return form_of(result, (), ())


def _is_literal(value: Any) -> bool:
    """Whether JSON holds it exactly."""
    return type(value) in (type(None), bool, int, str) or (type(value) is float and bool(np.isfinite(value)))


def _output_type(value: Any) -> Form:
    if isinstance(value, torch.Tensor) and value.is_quantized:  # The file gives the floats that it stands for.
        return {"type": "tensor", "dtype": "float32"}
    if isinstance(value, torch.Tensor):
        return {"type": "tensor", "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, np.ndarray):
        return {"type": "array", "dtype": value.dtype.name}
    return {"type": "number"}


def _kind_of(container: Any) -> str:
    for kind, cls in (("mapping", Mapping), ("list", list), ("tuple", tuple)):
        if isinstance(container, cls):
            return kind
    return "object"


def nodes(form: Form, path: pytree.Path = ()) -> Iterator[tuple[pytree.Path, Form]]:
    """Yields a form and all those inside it, each with its path."""
    yield path, form
    for key, item in form.get("items", ()):
        yield from nodes(item, (*path, key))


def describe_path(path: pytree.Path) -> str:
    return "result" + "".join(f"[{key!r}]" for key in path)


def build(form: Form, make_output: OutputMaker, path: pytree.Path = ()) -> Any:
    """Builds a result. An object of the user's class gets its attributes directly, as its constructor may compute."""
    kind = form["kind"]
    if kind == "output":
        return make_output(form)
    if kind == "constant":
        return form["value"]
    if kind == "absent":
        return Absent(f"{describe_path(path)} ({form['type']})")
    items = {key: build(item, make_output, (*path, key)) for key, item in form["items"]}
    cls = _find_class(*form["class"], kind)
    if kind == "tuple" and hasattr(cls, "_fields"):
        return tuple.__new__(cls, items.values())
    if kind in ("tuple", "list"):
        return cls(list(items.values()))
    if kind == "mapping" and not issubclass(cls, dict):
        return cls(items)
    container = cls.__new__(cls)
    for key, item in items.items():
        if kind == "mapping":
            container[key] = item
        else:
            object.__setattr__(container, key, item)
    return container


@functools.cache
def _find_class(module: str, name: str, kind: str) -> Any:
    """A file of the user's has one name when a script imports it, and perhaps another when `convert` did."""
    base = {"tuple": tuple, "list": list}.get(kind, object)
    found = {cls for cls in _subclasses(base) if cls.__qualname__ == name}
    if kind == "mapping":
        found = {cls for cls in found if issubclass(cls, Mapping)}
    in_same_module = {cls for cls in found if cls.__module__ == module}
    in_same_file = {cls for cls in found if str(cls.__module__).rpartition(".")[2] == module.rpartition(".")[2]}
    candidates = in_same_module or in_same_file or found
    if not candidates:
        raise ConversionError(
            f"The model returned a {name} when it was converted, and the script has no class of that name.",
            hint="Convert the model that this script uses, as with `torchferry record`.",
        )
    return min(candidates, key=lambda cls: str(cls.__module__))


def _subclasses(base: type) -> list[type]:
    found = [base]
    seen = {id(base)}
    for cls in found:  # the list grows as it is read
        subclasses: list[type] = type.__subclasses__(cls)
        new = [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, new))
        found += new
    return found


class Absent:
    """Stands for a part of the result that the file does not compute. A script may pass it around, but not use it."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return f"<{self._description}, which the file does not compute>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConversionError(
            f"The script uses {self._description}, which is not among the file's outputs.",
            hint="If it is a tensor or a number, convert again with it in --keep-outputs.",
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as when NumPy or `copy` asks what it supports
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __iter__ = __len__ = __bool__ = __float__ = __index__ = __array__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __matmul__ = __rmatmul__ = _refuse
