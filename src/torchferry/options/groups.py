"""The options, in the groups that `--help` shows. Each group is also the object that the stages read them from.

The larger groups have files of their own, beside this one. To add an option, add one field to a group:

    seed: int | None = option("--seed", "N", "The seed of the probes.", type=int, check=above_zero)

`convert` and `record` then take `--seed N`, and `torchferry.convert` takes `seed=`. A job reads it as, say,
`request.output.seed`, and a stage as `context.output.seed`. `commands=` names the commands that take it, if those are
not just these two. docs/architecture.md has the remaining steps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torchferry.options.declaration import (
    CONVERTING,
    WITH_VERIFY,
    FilePath,
    Option,
    above_zero,
    check_options,
    is_path,
    one_of,
    option,
    options_of,
    switch,
)
from torchferry.options.images import ImageOptions
from torchferry.options.inputs import InputOptions
from torchferry.options.model import ModelOptions


@dataclass
class TargetOptions:
    """Which kind of file to write. The help's `{targets}` and `{profiles}` are filled in from the registry."""

    TITLE: ClassVar = "The target"

    to: str | None = option("--to", "TARGET", "One of {targets}. By default it follows from OUT's suffix.")
    opset: int | None = option("--opset", "N", "The ONNX opset, from 9.  [default: 18]", type=int)
    for_: str | None = option(
        "--for", "TARGET", "ONNX for {profiles}; or a target as --to takes it.", commands=(*CONVERTING, "check")
    )
    channels_last: bool = switch(
        "--channels-last", "The file's inputs and outputs of four axes are NHWC.", commands=WITH_VERIFY
    )
    device: str | None = option("--device", "cpu|cuda", "Where Caffe2 nets are to run.", check=one_of("cpu", "cuda"))
    provider: str | None = option(
        "--provider",
        "NAME",
        "Where ONNX Runtime runs the file: cpu, cuda, tensorrt, openvino and others.",
        commands=(*WITH_VERIFY, "check", "edit", "bench", "run", "replay"),
    )


@dataclass
class QuantizationOptions:
    """Whether to quantize the verified float file, and how far from it the result may be."""

    TITLE: ClassVar = "Quantization"

    precision: str | None = option(
        "--precision",
        "NAME",
        "fp32, fp16, int8, or with no calibration int8-dynamic or int4.  [default: fp32]",
        check=one_of("fp32", "fp16", "int8", "int8-dynamic", "int4"),
    )
    max_error: float | None = option(
        "--max-error",
        "E",
        "The error that it may add.  [default: fp16 0.01, int8 0.1, int8-dynamic 0.2, int4 0.25]",
        type=float,
        check=above_zero,
    )
    calibration: FilePath | None = option(
        "--calibration",
        "PATH",
        "Real inputs to calibrate and judge it on: a folder of images, WAV, .npy or .npz files, a text file, or cases.",
        type=Path,
        check=is_path,
    )


@dataclass
class OutputOptions:
    """Where to write, and which files the user is willing to take."""

    TITLE: ClassVar = "What is written"

    path: FilePath = option(
        "--output -o", "OUT", "The file to write.", type=Path, required=True, commands=(*CONVERTING, "edit")
    )
    generate: bool = switch(
        "--generate", "Write a folder that generates text, for a model of transformers.", commands=("convert",)
    )
    keep_ops: Sequence[str] = option(
        "--keep-op", "NAME", "Keep a custom operator as a custom node.", repeated=True, default=()
    )
    optimize: bool = switch(
        "--optimize/--no-optimize", "Whether to fold and fuse the graph's nodes.  [default: optimize]", default=True
    )
    accept_limits: bool = switch(
        "--accept-limits", "Where a size cannot stay dynamic, write a file that fails on other sizes."
    )
    keep_unverified: bool = switch("--keep-unverified", "Write the file even if it does not match, marked so.")
    save_cases: FilePath | None = option(
        "--save-cases", "DIR", "Keep the probes, to verify elsewhere with --cases.", type=Path, commands=WITH_VERIFY
    )
    report: FilePath | None = option(
        "--report", "FILE.html", "Write a page on the outcome, also on failure.", type=Path, commands=WITH_VERIFY
    )


@dataclass
class OnnxSourceOptions:
    """For converting an existing ONNX file, in place of a PyTorch model."""

    TITLE: ClassVar = "When MODEL is an ONNX file"

    reference: Any = option(
        "--reference", "MODEL", "Verify against this PyTorch model, not the original.", commands=("convert",)
    )
    dcn_mask: str | None = option(
        "--dcn-mask", "KIND", "What a DCNv2 node's mask holds: logits or probabilities.", commands=("convert",)
    )


@dataclass
class ScriptOptions:
    """How `record` watches a script."""

    TITLE: ClassVar = "The script"

    module: str | None = option(
        "--module", "NAME", "The class or the path of the module to convert.", commands=("record",)
    )
    norm_stats: str | None = option(
        "--norm-stats",
        "running|input",
        "For a script in train mode: which statistics its normalisation layers use.",
        check=one_of("running", "input"),
        commands=("record",),
    )
    all_models: bool = switch(
        "--all", "Convert every model and method that the script calls. OUT is a folder.", commands=("record",)
    )
    calls: int | None = option(
        "--calls",
        "N",
        "Stop the script after this many calls of each model.  [default: 8; with --all, its end]",
        type=int,
        check=above_zero,
        commands=("record",),
    )


@dataclass
class SavedCasesOptions:
    """For `verify` without the model, or without the file."""

    TITLE: ClassVar = "Saved cases"

    cases: FilePath | None = option(
        "--cases", "DIR", "Saved cases, in place of MODEL.", type=Path, commands=("verify",)
    )
    outputs: FilePath | None = option(
        "--outputs", "GOT", "What an engine made of them, in place of FILE.", type=Path, commands=("verify",)
    )


#: In the order of the help.
GROUPS: list[Any] = [
    OutputOptions,
    ModelOptions,
    ScriptOptions,
    SavedCasesOptions,
    InputOptions,
    TargetOptions,
    QuantizationOptions,
    OnnxSourceOptions,
    ImageOptions,
]


def options_for(command: str, group: Any) -> dict[str, Option]:
    """Returns the options of a group that a command takes, by keyword."""
    return {keyword: each for keyword, each in options_of(group).items() if command in each.commands}


@dataclass
class Request:
    """All that the user asks of one job. Python and the command line both make one, and hand it to `jobs/`."""

    model: ModelOptions = field(default_factory=ModelOptions)
    inputs: InputOptions = field(default_factory=InputOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    quantization: QuantizationOptions = field(default_factory=QuantizationOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    onnx_source: OnnxSourceOptions = field(default_factory=OnnxSourceOptions)
    script: ScriptOptions = field(default_factory=ScriptOptions)
    saved_cases: SavedCasesOptions = field(default_factory=SavedCasesOptions)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Request:
        """Puts each keyword into the group that has a field of its name, and checks the values."""
        request = cls()
        for group in vars(request).values():
            for each in dataclasses.fields(group):
                if each.name in keywords:
                    setattr(group, each.name, keywords.pop(each.name))
            check_options(group)
        assert not keywords, f"No group has the options {list(keywords)}."
        return request
