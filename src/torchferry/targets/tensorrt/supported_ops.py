"""Turns the table in releases.toml into a target for the legaliser.

Each release in that file lists what changed since the one before: operators under the types that they take, and the
names of the restrictions that it gains or loses. This file adds up the releases.
"""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Collection
from importlib import resources
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir import DataType as T

from torchferry.core.errors import UsageError
from torchferry.lower import restrictions as shared
from torchferry.lower.target import BEYOND_ANY_OPSET, EngineTarget, Restriction, kernel_table
from torchferry.targets.tensorrt.restrictions import RESTRICTIONS

#: The version that names TensorRT-RTX.
RTX = "rtx"

#: The words that the table's keys are made of. The operators under `float_int` take the types of both words.
_TYPE_GROUPS = {
    "float": {T.FLOAT, T.FLOAT16},
    "int": {T.INT32, T.INT64},
    "bool": {T.BOOL},
    "uint8": {T.UINT8},
    "quantised": {T.FLOAT, T.FLOAT16, T.INT8},
}

#: A limit of TensorRT itself.
_HIGHEST_RANK = 8

#: Later opsets bring only fused operators, which TensorRT takes in few forms, and which it also finds by itself.
_NEWEST_WRITTEN_OPSET = 20

#: A version may be this many major releases newer than the table. Beyond that it is taken for a typo, as 86 for 8.6.
_FUTURE_MAJOR_RELEASES = 5


@functools.cache
def _releases() -> dict[str, dict[str, Any]]:
    """Returns the table's entries by version, the oldest first."""
    return tomllib.loads(resources.files(__package__).joinpath("releases.toml").read_text(encoding="utf-8"))


def target_for_version(version: str) -> EngineTarget:
    """Returns what we write for the newest release in the table that is not newer than `version`."""
    return _target(version, _NEWEST_WRITTEN_OPSET)


def all_that_it_reads(version: str) -> EngineTarget:
    """The same with the newest opset that the release reads, to check a file from elsewhere."""
    return _target(version, BEYOND_ANY_OPSET)


def _target(version: str, highest_opset: int) -> EngineTarget:
    releases = _releases_up_to(version)
    if not releases:
        raise UsageError(f"There are no facts on TensorRT '{version}'.", hint=f"Choose from: {', '.join(_releases())}.")
    supported: dict[str, Collection[ir.DataType]] = {}
    restriction_names: set[str] = set()
    for release in releases.values():
        supported |= _kernels_of(release)
        for op_type in release.get("lacks", "").split():
            del supported[op_type]
        restriction_names.update(release.get("gains", ()))
        restriction_names.difference_update(release.get("loses", ()))
    newest = list(releases)[-1]
    opset = min(releases[newest]["opset"], highest_opset)
    supported = {op_type: dtypes for op_type, dtypes in supported.items() if onnx.defs.has(op_type, opset)}
    name = "TensorRT-RTX" if newest == RTX else f"TensorRT {newest}"
    return EngineTarget(opset, name, supported, _restrictions_for(supported, restriction_names))


def _major_and_minor(version: str) -> tuple[int, int]:
    major, minor, *_ = f"{version}.0".split(".")
    return int(major), int(minor)


def _releases_up_to(version: str) -> dict[str, dict[str, Any]]:
    """Returns the entries that are not newer than `version`, and none if that is not a plausible version."""
    if version == RTX:
        return _releases()
    if not re.fullmatch(r"\d{1,3}(\.\d{1,3}){0,3}", version):
        return {}
    numbered = {name: release for name, release in _releases().items() if name != RTX}
    major, minor = _major_and_minor(version)
    newest_major, _ = max(_major_and_minor(name) for name in numbered)
    if major > newest_major + _FUTURE_MAJOR_RELEASES:
        return {}
    return {name: release for name, release in numbered.items() if _major_and_minor(name) <= (major, minor)}


def _kernels_of(release: dict[str, Any]) -> dict[str, Collection[ir.DataType]]:
    """Returns the operators that one entry lists, each with its types."""
    groups = []
    for key, op_types in release.items():
        words = key.split("_")
        if words[0] in _TYPE_GROUPS:
            groups.append((op_types, {dtype for word in words for dtype in _TYPE_GROUPS[word]}))
    return kernel_table(*groups)


def _restrictions_for(supported: dict[str, Collection[ir.DataType]], names: set[str]) -> list[Restriction]:
    """Returns the named restrictions, together with those of every release."""
    too_many_axes = Restriction(
        supported, f"it takes at most {_HIGHEST_RANK} axes", lambda node: node.rank > _HIGHEST_RANK, shared.no_remedy
    )
    integer_product = Restriction(
        ["ReduceProd"], "it takes floats", lambda node: node.x.dtype not in supported["ReduceProd"], is_certain=False
    )
    named = [restriction for name in sorted(names) for restriction in RESTRICTIONS[name]]
    named = [restriction for restriction in named if not supported.keys().isdisjoint(restriction.op_types)]
    # Only the first that a node violates counts. A Loop is repaired after lowering, so its refusals must not be hidden.
    named.sort(key=lambda restriction: restriction.remedy is not shared.no_remedy)
    return [too_many_axes, shared.ROUNDED_SIZE, *named, integer_product]
