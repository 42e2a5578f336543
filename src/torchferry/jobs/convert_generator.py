"""`convert --generate`: checks the options, before torch and transformers are imported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.packages import require_package
from torchferry.core.result import Result
from torchferry.generation import folder
from torchferry.graph import files
from torchferry.options.declaration import options_of
from torchferry.options.groups import Request
from torchferry.pipeline.ahead import Opened
from torchferry.quantize.settings import quantization_settings
from torchferry.targets.selection import choose_backend

#: The options that would change the inputs and outputs, which the folder's layout fixes, or that are for one file.
_NOT_FOR_A_FOLDER = {
    "method",
    "stateful",
    "pre",
    "post",
    "samples",
    "input_names",
    "output_names",
    "keep_outputs",
    "variables",
    "channels_last",
    "keep_ops",
    "save_cases",
    "reference",
}


def convert_generator(request: Request, diagnostics: Diagnostics, opened: Opened[Any] | None) -> Result:
    check_options(request)
    require_package("transformers", "transformers", extra="transformers")
    from torchferry.pipeline import generating

    return generating.convert(request, diagnostics, opened)


def check_options(request: Request) -> None:
    if files.is_onnx(request.model.model):
        raise UsageError("--generate is for a PyTorch model of transformers, and not for an ONNX file.")
    for group in vars(request).values():
        for keyword, declared in options_of(group).items():
            if keyword in _NOT_FOR_A_FOLDER and getattr(group, keyword) not in (None, False, (), []):
                raise UsageError(f"{declared.flag} does not go with --generate.")
    path = Path(request.output.path)
    if path.suffix.lower() == ".onnx":
        raise UsageError(f"--generate writes a folder, and {path} is named like a file.", hint=f"Try -o {path.stem}.")
    backend = choose_backend(request.target, Path(folder.DECODER_ONLY_FILE))
    if backend.suffix != ".onnx":
        raise UsageError("--generate writes ONNX, and no other format.")
    quantization_settings(request.quantization, backend, is_generating=True)
    if any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin")):
        message = f"{path} holds a model's weights, and its config and tokenizer would be written over."
        raise UsageError(message, hint="Name a folder of its own.")
