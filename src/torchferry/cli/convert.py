"""`torchferry convert`."""

from __future__ import annotations

import atexit
import gc
from typing import Annotated, Any

from typer import Argument

from torchferry.cli import execution, explicit_command
from torchferry.cli.parameters import Debug, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.result import Result

_MODEL_HELP = (
    "FILE.py:Name, package.module:Name, torchvision:NAME, timm:NAME, hf:REPO, a .pt, .pt2 or .onnx file, "
    "or a checkpoint."
)
#: How many collections of younger objects come before one of all. Imports cause about 100. The default is 10.
_FULL_COLLECTION_THRESHOLD = 200

EXAMPLES = r"""A model from a hub, for any batch and image size:
  torchferry convert timm:resnet18.a1_in1k -o resnet18.onnx \
      --dynamic x=batch,_,height,width

A checkpoint, and the repo that it was trained with:
  torchferry convert net.pth --repo ./the-repo --dynamic auto -o net.onnx

A class and its checkpoint, for an old runtime:
  torchferry convert models.py:Net --arg width=16 --weights net.pth \
      --input x=1x3x64x64 --opset 11 -o net.onnx

An existing ONNX file, as TFLite with NHWC inputs and outputs:
  torchferry convert model.onnx --channels-last -o model.tflite
"""


def convert(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)],
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Convert a model, and write the file once it has been shown to match."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.jobs.convert import run

        return explicit_command.completing(lambda: run(read_request(flags, model), diagnostics), model)

    _avoid_full_collections()
    execution.run_with_report(job, flags["report"], as_json, debug)


def _avoid_full_collections() -> None:
    """Importing torch and a model's library makes a million objects that live until the process ends.

    Python would search them all for cycles many times, and again as it exits, which takes about two seconds.
    """
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, _FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)
