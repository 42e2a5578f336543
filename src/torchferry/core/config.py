"""The config object that a discovered command passes to a constructor such as `Net(args)` or `Net(cfg)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Config(dict[str, Any]):
    """Settings that read as attributes or as items, at any depth: `cfg.model.width`, or `cfg["model"]["width"]`.

    It stands in for an `argparse.Namespace`, a dict, or the config class of a library.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__({name: _with_configs(value) for name, value in settings.items()})

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The config has no '{name}'.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def _with_configs(value: Any) -> Any:
    if type(value) is dict:
        return Config(value)
    if type(value) is list:
        return [_with_configs(item) for item in value]
    return value
