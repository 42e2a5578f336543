"""Which call of which model a file stands for. A file stores this in its metadata, under `call`, and `replay` reads it.

For `vae.decode({"z": z}, scale=2)`, the class is `VAE`, the method `decode`, the file's first input is the argument at
`latents.z`, and the file holds the constant `scale=2`. Another call has the same *argument form* if it differs only in
its tensors.
"""

from __future__ import annotations

import enum
import functools
import inspect
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from torchferry.core.errors import UsageError, describe_exception
from torchferry.sources import access_paths, binding, fingerprint, methods, pytree, result_form, state_places
from torchferry.sources.access_paths import AccessPath
from torchferry.sources.bound_model import BoundModel
from torchferry.sources.fingerprint import Fingerprint
from torchferry.sources.models.processing import Processed

_VERSION = 1
#: A longer text is stored as its checksum. So is a path, as a file that travels names no folder.
_LONGEST_TEXT = 40


@dataclass
class CallForm:
    """One way to call one method of one module."""

    class_name: str
    method: str
    fingerprint: Fingerprint
    #: For each input of the file, in order, the dotted path of its argument.
    inputs: list[str]
    #: The dtype of the first floating-point tensor among them, if there is one.
    float_dtype: str | None
    #: Those of the paths at which the model takes a Python number.
    variables: list[str]
    #: The text of each other argument, by its dotted path. One that has its default is left out.
    constants: dict[str, str]
    result: result_form.Form
    #: The arguments that the model changes in place, which the file does not.
    changed_arguments: list[str]
    #: For a file with state: where the model keeps that, a digest of it before any call, and the parameters in it.
    state: list[state_places.StoredPath] = field(default_factory=list)
    first_state: str | None = None
    carried_arguments: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.class_name}.{self.method}"

    def add_state(self, bound_model: BoundModel, paths: Sequence[AccessPath], carried: Sequence[str]) -> None:
        """Notes where a file's state is kept. The `carried` parameters are part of that, and so are no inputs."""
        self.state = state_places.to_json(paths)
        self.first_state = state_places.digest(self.state, methods.owner_of(bound_model.model), bound_model.call.values)
        self.carried_arguments = list(carried)
        self.inputs = [path for path in self.inputs if path.partition(".")[0] not in carried]
        self.constants = {path: text for path, text in self.constants.items() if path.partition(".")[0] not in carried}
        carried_inputs = [name for name, path in zip(bound_model.example, bound_model.paths) if path[0] in carried]
        self.changed_arguments = [name for name in self.changed_arguments if name not in (*carried, *carried_inputs)]

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self), "fingerprint": self.fingerprint._asdict()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], file: object) -> CallForm:
        try:
            fields = dict(stored)
            if fields.pop("version") > _VERSION:
                raise UsageError(f"{file} describes its call in a newer format.", hint="Upgrade torchferry.")
            fields["fingerprint"] = Fingerprint(**fields["fingerprint"])
            return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"The torchferry metadata in {file} is damaged: {describe_exception(error)}") from error


def of(bound_model: BoundModel) -> CallForm | None:
    """Returns None where the file is no call of a module: for a plain function, and with --pre or --post."""
    entry = bound_model.model
    if isinstance(entry, Processed | methods.Function):
        return None
    owner = methods.owner_of(entry)
    call = bound_model.call
    return CallForm(
        class_name=methods.class_name(owner),
        method=methods.name_of(entry),
        fingerprint=fingerprint.of(owner, in_eval_mode=True),
        inputs=[dotted(path) for path in bound_model.paths],
        float_dtype=_float_dtype(bound_model),
        variables=[dotted(path) for path in call.variables],
        constants=constants_of(entry, call.constants()),
        result=bound_model.selection.form,
        changed_arguments=list(bound_model.changed_arguments),
    )


def _float_dtype(bound_model: BoundModel) -> str | None:
    for name, array in bound_model.example.items():
        if array.dtype.kind == "f" and name not in bound_model.variables:
            return "bfloat16" if name in bound_model.bfloat16_names else array.dtype.name
    return None


def dotted(path: pytree.Path) -> str:
    return ".".join(map(str, path))


def constants_of(entry: torch.nn.Module, leaves: Sequence[tuple[pytree.Path, Any]]) -> dict[str, str]:
    """Describes the arguments that are no inputs, so that `f(x)` and `f(x, mode=DEFAULT)` come out alike."""
    given = {dotted(path): _text_of(leaf) for path, leaf in leaves}
    for parameter in binding.parameters(entry):
        if parameter.default is parameter.empty:
            continue
        default_leaves = pytree.leaves(parameter.default, pytree.attributes, (parameter.name,))
        default = {dotted(path): _text_of(leaf) for path, leaf in default_leaves}
        own = {path: text for path, text in given.items() if path.partition(".")[0] == parameter.name}
        if own == default:
            given = {path: text for path, text in given.items() if path not in own}
    return given


def _text_of(constant: Any) -> str:
    """Of an object whose text would hold an address, only the name counts. A device counts for nothing."""
    if isinstance(constant, np.generic):
        constant = constant.item()
    if isinstance(constant, str) and (len(constant) > _LONGEST_TEXT or "/" in constant or "\\" in constant):
        return f"<text {_checksum(constant)}>"
    if isinstance(constant, int | float | complex | str | range | slice | enum.Enum | torch.dtype | None):
        return repr(constant)
    if isinstance(constant, set | frozenset):
        return f"<set {_checksum(repr(sorted(map(_text_of, constant))))}>"
    if isinstance(constant, functools.partial):
        leaves = pytree.leaves([constant.func, constant.args, constant.keywords])
        return f"<partial {_checksum(repr([(path, _text_of(leaf)) for path, leaf in leaves]))}>"
    if inspect.isfunction(constant) and "<" in constant.__qualname__:
        return f"<function {_checksum(repr(_definition_of(constant)))}>"
    return f"<{getattr(constant, '__name__', type(constant).__name__)}>"


def _definition_of(function: FunctionType) -> list[Any]:
    """A name does not say what a lambda or a nested function computes. Its code and the values that it reads do."""
    code = function.__code__
    values = [*code.co_consts, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values += [access_paths.contents_of(cell) for cell in function.__closure__ or ()]
    values += [function.__globals__.get(name) for name in code.co_names]
    # A function may refer to itself, so one among the values counts only by its name.
    texts = [_name_or_text_of(value) for value in values if not isinstance(value, CodeType)]
    return [code.co_code, code.co_names, texts]


def _name_or_text_of(value: Any) -> str:
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return _text_of(value)


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
