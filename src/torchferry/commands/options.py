"""The options that several commands share."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from torchferry.core.request import Arguments, InputOptions, ModelOptions

if TYPE_CHECKING:
    from torchferry.delivery.order import Order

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
    str | None, Option(metavar="TARGET", help="onnx, tf, tf-frozen, tflite or caffe2; by default from OUT's suffix.")
]
Opset = Annotated[int | None, Option(metavar="N", help="The ONNX opset, from 9.  [default: 18]")]
For = Annotated[
    str | None,
    Option("--for", metavar="TARGET", help="opset:N, onnxruntime, tensorrt:VERSION, or a target as --to takes it."),
]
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


Provider = Annotated[
    str | None, Option(metavar="NAME", help="Where ONNX Runtime runs it: cpu, cuda, tensorrt, openvino, ...")
]
SaveCases = Annotated[Path | None, Option(metavar="DIR", help="Keep the probes, to verify elsewhere with --cases.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a page on the outcome, also on failure.")]


def _text(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


@dataclass
class Images:
    resize: Annotated[str | None, _text("HxW|N", "Stretch an image to this size, or its shorter side to N.")] = None
    letterbox: Annotated[str | None, _text("HxW", "Fit an image into this size, and fill the rest.")] = None
    fill: Annotated[int | None, _text("0..255", "The grey level of that filling.  [default: 114]")] = None
    interpolation: Annotated[str | None, _text("NAME", "nearest, bilinear, bicubic, lanczos.  [default: bilinear]")] = (
        None
    )
    crop: Annotated[str | None, _text("HxW", "Then keep this much of its centre.")] = None
    bgr: Annotated[bool | None, Option("--bgr/--rgb", help="The order of its channels.", show_default=False)] = None
    grey: Annotated[bool | None, Option("--grey/--colour", help="One channel, or three.", show_default=False)] = None
    value_range: Annotated[str | None, _text("LOW:HIGH", "What black and white become.  [default: 0:1]")] = None
    mean: Annotated[str | None, _text("A,B,C", "Then subtract this.")] = None
    std: Annotated[str | None, _text("A,B,C", "Then divide by this.")] = None
    pad_to: Annotated[int | None, _text("N", "Pad its sides to a multiple of N.  [default: as needed]")] = None
    layout: Annotated[str | None, Option("--image-layout", metavar="nchw|nhwc|chw|hwc", help="Its axes.")] = None
    dtype: Annotated[str | None, Option("--image-dtype", metavar="float32|uint8", help="uint8 is 0 to 255.")] = None

    def settings(self) -> dict[str, Any]:
        from torchferry.options import parsers

        numeric = ("resize", "letterbox", "crop", "value_range", "mean", "std")
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | {
            name: parsers.numbers(given[name], f"--{name.replace('_', '-')}") for name in numeric if name in given
        }


@dataclass
class Given:
    inputs: Inputs = None
    dynamic: Dynamic = None
    ranges: Ranges = None
    samples: Samples = None
    input_names: InputNames = None
    output_names: OutputNames = None

    def example(self, images: Images | None = None) -> InputOptions:
        from torchferry.options import parsers

        return InputOptions(
            Arguments(*parsers.inputs(self.inputs)) if self.inputs else None,
            parsers.dynamic(self.dynamic or []),
            parsers.ranges(self.ranges or []),
            [parsers.read_sample(path) for path in self.samples or []],
            parsers.names(self.input_names or []),
            parsers.names(self.output_names or []),
            images.settings() if images else None,
        )


@dataclass
class Loading:
    weights: Weights = None
    weights_key: WeightsKey = None
    load_with: LoadWith = None
    trust_pickle: TrustPickle = False
    paths: Paths = None
    plugins: Plugins = None

    def source(self, model: str | None) -> ModelOptions:
        loading = self.weights, self.weights_key, self.load_with, self.trust_pickle
        return ModelOptions(model, None, *loading, self.paths or [], self.plugins or [])


@dataclass
class Building(Loading):
    args: Args = None
    pre: Annotated[str | None, _text("FILE.py:fn", "What turns the file's inputs into the model's.")] = None
    post: Annotated[str | None, _text("FILE.py:fn", "What turns the model's result into the file's.")] = None

    def source(self, model: str | None) -> ModelOptions:
        from torchferry.options import parsers

        arguments = functools.partial(parsers.arguments, self.args or [])
        return dataclasses.replace(super().source(model), args=arguments, pre=self.pre, post=self.post)


@dataclass
class Writing:
    output: Output
    to: To = None
    opset: Opset = None
    wanted: For = None
    channels_last: ChannelsLast = False
    device: Annotated[str | None, _text("cpu|cuda", "Where Caffe2 nets are to run.")] = None
    provider: Provider = None
    keep_ops: KeepOps = None
    accept_limits: AcceptLimits = False
    keep_unverified: KeepUnverified = False
    save_cases: SaveCases = None
    precision: Annotated[str | None, _text("fp32|fp16|int8", "For ONNX and TFLite.  [default: fp32]")] = None
    max_error: Annotated[float | None, _text("E", "The bound for that.  [default: 0.01 for fp16, 0.1 for int8]")] = None
    calibration: Annotated[Path | None, _text("DIR", "Real images, .npy or .npz, to calibrate and judge it on.")] = None

    def order(self) -> Order:
        from torchferry.delivery.order import Order
        from torchferry.quantize.settings import QuantizationSettings
        from torchferry.targets import choosing

        backend = choosing.choose(
            self.output, self.to, self.opset, self.wanted, self.channels_last, self.device, self.provider
        )
        narrower = QuantizationSettings.of(self.precision, self.max_error, self.calibration, backend)
        return Order(self.output, backend, self.accept_limits, self.keep_unverified, self.save_cases, narrower)
