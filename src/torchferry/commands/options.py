"""The options that several commands share."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from torchferry.core.request import Arguments, Example, Source

Texts = list[str] | None
Files = list[Path] | None

File = Annotated[Path, Argument(metavar="FILE", help="A converted file, made by any tool.")]
Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="FILE.py:Name, package.module:Name, torchvision:NAME, timm:NAME, hf:REPO, or a .pt, .pt2 or .onnx file.",
    ),
]
Args = Annotated[
    Texts, Option("--arg", metavar="KEY=VALUE", help="A constructor argument. KEY:=EXPR evaluates Python.")
]
Weights = Annotated[Path | None, Option(metavar="FILE", help="A checkpoint to load.")]
WeightsKey = Annotated[str | None, Option(metavar="KEY", help="Which entry of the checkpoint, where several fit.")]
LoadWith = Annotated[str | None, Option(metavar="METHOD", help="The model's own method that reads --weights.")]
TrustPickle = Annotated[bool, Option("--trust-pickle", help="Let a pickled file run its code.")]
Paths = Annotated[
    Files, Option("--path", metavar="DIR", help="A folder to import from, instead of the one that is found.")
]
Plugins = Annotated[Files, Option("--plugin", metavar="FILE.py", help="What stands for custom operators or nodes.")]

Inputs = Annotated[
    Texts,
    Option(
        "--input",
        metavar="NAME=SPEC",
        help="An argument of forward: 1x3x224x224, 2x16:int64, an image, a .npy or a literal.",
    ),
]
Dynamic = Annotated[Texts, Option(metavar="NAME=AXES", help="The axes that may vary, as in x=batch,_,height,width.")]
Ranges = Annotated[Texts, Option("--range", metavar="AXIS=LOW:HIGH", help="The sizes that an axis will have.")]
Samples = Annotated[Files, Option("--sample", metavar="FILE.npz", help="More inputs to verify on.")]
InputNames = Annotated[Texts, Option(metavar="A,B", help="Names for the file's inputs.")]
OutputNames = Annotated[Texts, Option(metavar="A,B", help="Names for the file's outputs.")]

Output = Annotated[Path, Option("--output", "-o", metavar="OUT", help="The file to write.")]
To = Annotated[
    str | None, Option(metavar="TARGET", help="onnx, tf, tf-frozen or tflite; by default from OUT's suffix.")
]
Opset = Annotated[int | None, Option(metavar="N", help="The ONNX opset, from 9.  [default: 18]")]
For = Annotated[str | None, Option("--for", metavar="TARGET", help="opset:N, or a target as --to takes it.")]
ChannelsLast = Annotated[bool, Option("--channels-last", help="The file's inputs and outputs of four axes are NHWC.")]
KeepOps = Annotated[Texts, Option("--keep-op", metavar="NAME", help="Keep a custom operator as a custom node.")]
AcceptLimits = Annotated[
    bool, Option("--accept-limits", help="Where a size cannot stay dynamic, write a file that fails on others.")
]
KeepUnverified = Annotated[
    bool, Option("--keep-unverified", help="Write the file even if it does not match, marked so.")
]

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks, and what the model prints.")]


def example(
    inputs: Texts, dynamic: Texts, ranges: Texts, samples: Files, input_names: Texts, output_names: Texts
) -> Example:
    from torchferry.sources import specs

    positional, named = specs.inputs(inputs or [])
    parsed: list[Any] = [
        specs.dynamic(dynamic or []),
        specs.ranges(ranges or []),
        [specs.read_sample(path) for path in samples or []],
        specs.names(input_names or []),
        specs.names(output_names or []),
    ]
    return Example(Arguments(positional, named) if inputs else None, *parsed)


def source(
    model: str | None,
    args: Texts,
    weights: Path | None,
    key: str | None,
    load_with: str | None,
    trust: bool,
    paths: Files,
    plugins: Files,
) -> Source:
    from torchferry.sources import specs

    return Source(
        model,
        functools.partial(specs.arguments, args or []),
        weights,
        key,
        load_with,
        trust,
        paths or [],
        plugins or [],
    )
