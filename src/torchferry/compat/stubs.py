"""Stand-ins for packages that are not installed.

Research code often imports packages that only its training needs. A stand-in lets such code be imported, and lets it
configure and log, but it fails by name as soon as something is computed with it:

    import wandb                 # a StandIn
    wandb.init(project="x")      # another StandIn; nothing happens
    y = wandb.something(tensor)  # UsageError: The code really uses wandb.something, and 'wandb' is not installed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from torchferry.core import origin
from torchferry.core.errors import UsageError


class StandIn:
    """A missing module, or anything that was taken from one."""

    def __init__(self, path: str, missing: str, supply: Callable[[str], Any], warn: Callable[[str], None]) -> None:
        """`path` is the dotted name that it stands for, and `missing` is the module that could not be imported.

        `supply` returns a working replacement for a dotted name, or None. `warn` tells the user of a doubtful use.
        """
        vars(self).update(_path=path, _missing=missing, _supply=supply, _warn=warn, __all__=[])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        path = f"{self._path}.{name}"
        return self._supply(path) or StandIn(path, self._missing, self._supply, self._warn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Given a tensor or a layer, it was meant to compute or to change something.
        if any(_holds_data(value) for value in (*args, *kwargs.values())):
            self._fail()
        # An array is most often shown or saved, but it may be drawn on, as by `cv2.circle(mask, ...)`.
        if any(isinstance(value, np.ndarray) for value in (*args, *kwargs.values())):
            self._warn(
                f"{self._path} was given an array and did nothing, as '{self._missing}' is not installed. If it "
                "changes an array that the model uses, install it."
            )
        return StandIn(self._path, self._missing, self._supply, self._warn)

    def __eq__(self, other: object) -> bool:
        """In `config.mode == "fast"`, either answer could build another model."""
        if isinstance(other, str | int | float):
            self._fail()
        return self is other

    __hash__ = object.__hash__

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        """Lets a class derive from a stand-in. What the class does not define itself is a stand-in again."""

        def accept_anything(*args: Any, **kwargs: Any) -> None:
            return None

        def missing_attribute(instance: object, name: str) -> Any:
            return getattr(self, name)

        members = {"__init__": accept_anything, "__getattr__": missing_attribute, "__call__": self.__call__}
        return (type("StandIn", (), members),)

    def __getitem__(self, key: Any) -> Any:
        return self

    def __or__(self, other: Any) -> Any:
        """Lets it appear in a type annotation."""
        return self

    __ror__ = __or__

    def __setitem__(self, key: Any, value: Any) -> None:
        """Settings of a package that is not there change nothing."""

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __repr__(self) -> str:
        return f"<{self._path}, which is not installed>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Fails when a stand-in is passed to one of torch's functions, alone or in a list."""
        operands: list[Any] = []
        for argument in (*args, *(kwargs or {}).values()):
            if isinstance(argument, list | tuple):
                operands.extend(argument)
            else:
                operands.append(argument)
        stand_in = next(operand for operand in operands if isinstance(operand, cls))
        stand_in._fail()

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"The code really uses {self._path}, and '{self._missing}' is not installed.",
            origin.of_caller(),
            f"Install or build it. If it is a compiled kernel, you can give its PyTorch equivalent instead: decorate "
            f'that with @torchferry.replaces("{self._path}") and pass its file as --plugin.',
        )

    # Each of these needs a real value, so any answer could silently change what the model computes.
    __bool__ = __int__ = __float__ = __index__ = __iter__ = __len__ = __array__ = __neg__ = __fspath__ = _fail
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _fail
    __lt__ = __le__ = __gt__ = __ge__ = __floordiv__ = __rfloordiv__ = __matmul__ = __rmatmul__ = _fail


def _holds_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_data, value))
    return isinstance(value, torch.Tensor | torch.nn.Module)
