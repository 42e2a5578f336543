"""The options about a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchferry.options import parsers
from torchferry.options.declaration import (
    WITH_VERIFY,
    list_of,
    option,
    switch,
)


@dataclass
class Arguments:
    """Positional and keyword arguments together, for an example that has both."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _parse_inputs(texts: Sequence[str]) -> Arguments:
    return Arguments(*parsers.inputs(texts))


@dataclass
class InputOptions:
    """The example input, and what the user says about inputs and outputs."""

    TITLE: ClassVar = "Inputs and outputs"

    inputs: Any = option(
        "--input",
        "NAME=SPEC",
        "An example input: 1x3x224x224, 2x16:int64, an image, a .npy file, a literal or str:TEXT.",
        repeated=True,
        parse=_parse_inputs,
        commands=(*WITH_VERIFY, "edit", "bench", "run"),
    )
    dynamic: Mapping[str, Any] | str | None = option(
        "--dynamic",
        "NAME=AXES",
        "The axes that may vary, as in x=batch,_,height,width, or auto for all that can.",
        repeated=True,
        parse=parsers.dynamic_or_auto,
        commands=WITH_VERIFY,
    )
    ranges: Mapping[str, tuple[int, int]] | None = option(
        "--range",
        "AXIS=LOW:HIGH",
        "The sizes that a dynamic axis will have.",
        repeated=True,
        parse=parsers.ranges,
        commands=WITH_VERIFY,
    )
    samples: Sequence[Any] | None = option(
        "--sample",
        "FILE.npz",
        "More inputs to verify on.",
        type=Path,
        repeated=True,
        parse=parsers.samples,
        commands=(*WITH_VERIFY, "edit"),
    )
    input_names: Sequence[str] | None = option(
        "--input-names",
        "A,B",
        "Names for the file's inputs.",
        repeated=True,
        parse=parsers.names,
        commands=WITH_VERIFY,
    )
    output_names: Sequence[str] | None = option(
        "--output-names",
        "A,B",
        "Names for the file's outputs.",
        repeated=True,
        parse=parsers.names,
        commands=WITH_VERIFY,
    )
    keep_outputs: Sequence[str | int] | None = option(
        "--keep-outputs",
        "A,B",
        "Keep only these outputs, by name or position.",
        repeated=True,
        parse=parsers.names,
        check=list_of(str, int),
        commands=WITH_VERIFY,
    )
    variables: Sequence[str] | None = option(
        "--variable",
        "NAME",
        "A Python number among the arguments, which becomes a 0-d input.",
        repeated=True,
        parse=parsers.names,
        check=list_of(str),
        commands=(*WITH_VERIFY, "bench"),
    )
    stateful: bool = switch("--stateful", "What one call leaves for the next becomes inputs and outputs.")
    #: A script's names for all the model's outputs, before any are dropped.
    model_output_names: Sequence[str] | None = None
    #: The `ImageOptions` that were given, by keyword. Python callers pass this one dict in place of those flags.
    image: Mapping[str, Any] | None = None
