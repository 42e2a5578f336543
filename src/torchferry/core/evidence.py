"""What verification has seen, beyond its verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from torchferry.core.interface import Interface

if TYPE_CHECKING:
    import numpy as np


class Check(TypedDict):
    """One probe, and the error in it that came closest to its limit."""

    probe: str
    sizes: dict[str, int]
    output: str
    error: float
    limit: float


@dataclass
class Activation:
    """One tensor in a run. `parents` are the places, in the same list, of the steps that it was computed from."""

    array: np.ndarray
    #: The path of its module, or the name of its node.
    name: str
    operation: str = ""
    where: str | None = None
    parents: list[int] = field(default_factory=list)
    #: The outputs that it is.
    outputs: list[str] = field(default_factory=list)


@dataclass
class LayerComparison:
    """A step of the reference beside its counterpart in the file. The error is a share of the step's scale."""

    module: str
    operation: str
    node: str
    error: float
    is_right: bool


class Divergence(TypedDict):
    """Where the values of a file and its reference first part. There are several modules where the file fuses them."""

    modules: list[str]
    where: str | None
    node: str | None
    error_before: float
    error_after: float | None


@dataclass
class Evidence:
    #: Whether to gather it when all goes well too, which takes time.
    is_wanted: bool = False
    interface: Interface | None = None
    runtime: str | None = None
    checks: list[Check] = field(default_factory=list)
    #: The probe that the rest is from: the one that failed, or else the example.
    probe: str | None = None
    layers: list[LayerComparison] = field(default_factory=list)
    #: For each output, the reference's array and the file's.
    outputs: dict[str, tuple[Any, Any]] = field(default_factory=dict)
