"""What verification has seen, beyond its verdict. The summary and the HTML report are made from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from torchferry.core.interface import Interface

if TYPE_CHECKING:
    import numpy as np


class Check(TypedDict):
    """One probe, with the error in it that came closest to its tolerance. `limit` is that tolerance."""

    probe: str
    sizes: dict[str, int]
    output: str
    error: float
    limit: float
    #: What was not compared on this probe, or proves little, and why.
    skipped: NotRequired[str]


@dataclass(frozen=True)
class LargestError:
    """How far a file's float outputs were from the reference's, at worst."""

    absolute: float = 0.0
    #: An output's largest error, divided by the largest magnitude in that output.
    relative: float = 0.0
    #: Whether some of it is due to the model's own quantization.
    has_quantization_steps: bool = False

    def combined(self, other: LargestError) -> LargestError:
        has_steps = self.has_quantization_steps or other.has_quantization_steps
        return LargestError(max(self.absolute, other.absolute), max(self.relative, other.relative), has_steps)


@dataclass
class Activation:
    """One intermediate tensor in a run of a model or of a file."""

    array: np.ndarray
    #: The path of the module that computed it, or the name of its node.
    name: str
    operation: str = ""
    where: str | None = None
    #: The activations that it was computed from, as indices into the list that holds it.
    parents: list[int] = field(default_factory=list)
    #: The names of the outputs that are this very tensor.
    outputs: list[str] = field(default_factory=list)


@dataclass
class LayerComparison:
    """An activation of the reference beside its counterpart in the file. The error is relative to its scale."""

    module: str
    operation: str
    node: str
    error: float
    is_right: bool


class Divergence(TypedDict):
    """The first layer at which a file differs from its reference. `modules` has several where the file fuses them."""

    modules: list[str]
    where: str | None
    node: str | None
    error_before: float
    error_after: float | None


@dataclass
class Evidence:
    """Filled in by verification. The job's `Diagnostics` owns it."""

    #: Whether to compare the layers when all goes well too. That takes time, so only a report asks for it.
    is_wanted: bool = False
    interface: Interface | None = None
    runtime: str | None = None
    checks: list[Check] = field(default_factory=list)
    largest_error: LargestError | None = None
    #: The probe that `layers` and `outputs` are from: the one that failed, or else the example.
    probe: str | None = None
    layers: list[LayerComparison] = field(default_factory=list)
    #: For each output, the reference's array and the file's.
    outputs: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    #: For a job with several files: the evidence for each, by its name.
    parts: dict[str, Evidence] = field(default_factory=dict)
