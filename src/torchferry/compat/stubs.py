"""Stand-ins for what is not installed. They let code import and log, and fail by name when it computes with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torchferry.core import origin
from torchferry.core.errors import UsageError


class StandIn:
    """A missing module, or anything that was taken from one."""

    def __init__(self, path: str, missing: str, supply: Callable[[str], Any]) -> None:
        """`supply` gives the real thing for a dotted path, or None."""
        vars(self).update(_path=path, _missing=missing, _supply=supply, __all__=[])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        path = f"{self._path}.{name}"
        return self._supply(path) or StandIn(path, self._missing, self._supply)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Given a tensor or a layer, it was meant to compute or to change something.
        if any(_holds_data(value) for value in (*args, *kwargs.values())):
            self._fail()
        return StandIn(self._path, self._missing, self._supply)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        def absent(_: object, name: str) -> Any:
            return getattr(self, name)

        return (
            type("StandIn", (), {"__init__": lambda *_, **__: None, "__getattr__": absent, "__call__": self.__call__}),
        )

    def __getitem__(self, key: Any) -> Any:
        return self

    def __or__(self, other: Any) -> Any:  # in an annotation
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
        values = [
            part
            for value in (*args, *(kwargs or {}).values())
            for part in (value if isinstance(value, list | tuple) else [value])
        ]
        StandIn._fail(next(value for value in values if isinstance(value, cls)))

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"The code really uses {self._path}, and '{self._missing}' is not installed.",
            origin.of_caller(),
            f"Install or build it. If it is a compiled kernel, you can give its PyTorch equivalent instead: decorate "
            f'that with @torchferry.replaces("{self._path}") and pass its file as --plugin.',
        )

    __bool__ = __int__ = __float__ = __index__ = __iter__ = __len__ = __array__ = __neg__ = __fspath__ = _fail
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _fail
    __lt__ = __le__ = __gt__ = __ge__ = __floordiv__ = __rfloordiv__ = __matmul__ = __rmatmul__ = _fail


def _holds_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_data, value))
    return isinstance(value, torch.Tensor | torch.nn.Module)
