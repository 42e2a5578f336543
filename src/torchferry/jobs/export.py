"""`export`: the signature of `torch.onnx.export`, old and new."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, suggest
from torchferry.core.result import Result
from torchferry.options.groups import Arguments, InputOptions, ModelOptions, OutputOptions, Request, TargetOptions
from torchferry.pipeline import conversion
from torchferry.pipeline.model_source import open_model_source
from torchferry.sources import binding, pytree
from torchferry.sources.wrappers import unwrapped

#: These tune the stock exporters, and ask for nothing that we do not do anyway.
_WITHOUT_EFFECT = {
    "dynamo", "external_data", "report", "optimize", "verify", "profile", "dump_exported_program", "artifacts_dir",
    "fallback", "autograd_inlining", "example_outputs", "strip_doc_string", "enable_onnx_checker", "_retain_param_name",
    "use_external_data_format", "aten", "export_raw_ir", "propagate",
}  # fmt: skip


def export(
    model: Any,
    args: Any = (),
    f: Any = None,
    export_params: bool = True,
    verbose: bool | None = None,
    training: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    operator_export_type: Any = None,
    opset_version: int | None = None,
    do_constant_folding: bool = True,
    dynamic_axes: Mapping[str, Any] | None = None,
    keep_initializers_as_inputs: bool | None = None,
    custom_opsets: Mapping[str, int] | None = None,
    export_modules_as_functions: Any = False,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    custom_translation_table: Any = None,
    **options: Any,
) -> Result:
    """Does what `convert` does, for a call that was written for `torch.onnx.export`. `f` is a path or a binary file."""
    if unknown := options.keys() - _WITHOUT_EFFECT:
        raise UsageError(
            f"export has no option '{min(unknown)}'.",
            hint=suggest(min(unknown), [*_WITHOUT_EFFECT, *export.__annotations__]),
        )
    if not export_params or training is True or getattr(training, "name", None) == "TRAINING":
        raise UsageError(
            "A file without its weights, or in training mode, cannot be verified.",
            hint="Leave out `export_params` and `training`.",
        )
    if f is None:
        raise UsageError("export needs `f`, the file to write.")
    diagnostics = Diagnostics()
    ignored = {
        "keep_initializers_as_inputs": keep_initializers_as_inputs,
        "export_modules_as_functions": export_modules_as_functions,
        "custom_translation_table": custom_translation_table,
    }
    for name in filter(ignored.get, ignored):
        diagnostics.warn(f"`{name}` has no effect here.")
    example = example_of(model, args, kwargs, input_names, output_names, dynamic_axes, dynamic_shapes)
    is_path = isinstance(f, str | os.PathLike)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(f) if is_path else Path(folder, "model.onnx")
        request = Request(
            model=ModelOptions(model),
            inputs=example,
            target=TargetOptions(to="onnx", opset=opset_version),
            output=OutputOptions(path),
        )
        result = conversion.convert(request, open_model_source, diagnostics)
        if not is_path:
            if len(result.files) > 1:
                raise UsageError("A model of over 2 GB needs a second file for its weights, so `f` must be a path.")
            f.write(path.read_bytes())
            result.files = []
    return result


def example_of(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> InputOptions:
    """What a call of the stock exporter says about the inputs."""
    module = unwrapped(model) if isinstance(model, torch.nn.Module) else None
    inputs = _arguments(module, args, kwargs) if module is not None or args or kwargs else None
    outputs = set(output_names or ()) - set(input_names or ())
    example = InputOptions(inputs, {name: axes for name, axes in (dynamic_axes or {}).items() if name not in outputs})
    example.input_names, example.output_names = input_names, output_names
    if module is not None and inputs is not None:
        call = binding.bind(module, inputs)
        paths = [path for path, _ in call.tensors()]
        # Old scripts name the weights too, after the inputs.
        example.input_names = binding.choose_names(
            pytree.unique_names(paths, "input"), list(input_names or ())[: len(paths)], "input"
        )
        if dynamic_shapes is not None:
            _read_dynamic_shapes(example, call, dict(zip(example.input_names, paths)), dynamic_shapes)
    return example


def _arguments(model: torch.nn.Module | None, args: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
    if (
        model is not None
        and isinstance(args, list)
        and sum(p.default is p.empty for p in binding.parameters(model)) > 1
    ):
        args = tuple(args)
    positional = args if isinstance(args, tuple) and not hasattr(args, "_fields") else (args,)
    # In the old form, a dict at the end holds the keyword arguments.
    if kwargs is None and model is not None and positional and isinstance(positional[-1], Mapping):
        declared = binding.parameters(model)[len(positional) - 1 :]
        takes_any = declared and all(p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in declared)
        if takes_any or set(positional[-1]) <= {p.name for p in declared}:
            return Arguments(positional[:-1], dict(positional[-1]))
    return Arguments(positional, dict(kwargs or {}))


def _read_dynamic_shapes(example: InputOptions, call: binding.Call, paths: dict[str, pytree.Path], shapes: Any) -> None:
    by_name = shapes if isinstance(shapes, Mapping) else dict(zip(call.values, shapes))
    if unknown := [key for key in by_name if key not in call.values and key not in paths]:
        raise UsageError(
            f"`dynamic_shapes` names '{unknown[0]}', which is no input.", hint=suggest(str(unknown[0]), call.values)
        )
    dynamic, ranges = dict(example.dynamic or {}), {}
    for name, path in paths.items():
        spec = by_name.get(path[0], by_name.get(name))
        for key in path[1:] if path[0] in by_name else ():
            spec = spec and (
                spec.get(key)
                if isinstance(spec, Mapping)
                else getattr(spec, key)
                if isinstance(key, str)
                else spec[key]
            )
        for index, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
            if dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC:
                continue
            label = dim if isinstance(dim, str) else getattr(dim, "__name__", f"{name}_axis_{index}")
            dynamic.setdefault(name, {})[index] = label
            lowest, highest = getattr(dim, "min", None), getattr(dim, "max", None)
            if isinstance(highest, int):
                ranges[label] = (max(lowest or 1, 1), highest)
    example.dynamic, example.ranges = dynamic, ranges
