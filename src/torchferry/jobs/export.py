"""`export`: a conversion to ONNX with the signature of `torch.onnx.export`, both the old and the new one.

It lets a script switch by changing one name. `record` also reads a script's own call of `torch.onnx.export` with it.
"""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, suggest
from torchferry.core.result import Result
from torchferry.options.groups import OutputOptions, Request, TargetOptions
from torchferry.options.inputs import Arguments, InputOptions
from torchferry.options.model import ModelOptions
from torchferry.pipeline import conversion
from torchferry.pipeline.model_source import open_model_source
from torchferry.shapes.axes import LARGEST_SIZE
from torchferry.sources import binding, pytree
from torchferry.sources.wrappers import unwrapped

#: These tune torch's own exporters, and ask for nothing that we do not do anyway. They are accepted without a warning.
_OPTIONS_WITHOUT_EFFECT = {
    "dynamo", "external_data", "report", "optimize", "verify", "profile", "dump_exported_program", "artifacts_dir",
    "fallback", "autograd_inlining", "example_outputs", "strip_doc_string", "enable_onnx_checker", "_retain_param_name",
    "use_external_data_format", "propagate",
}  # fmt: skip
#: The switches that came before `operator_export_type`.
_OLD_EXPORT_TYPES = ("aten", "export_raw_ir")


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
    _reject_unknown_options(options)
    # `training` is a bool in the oldest releases, and a `TrainingMode` after those.
    is_training = training is True or getattr(training, "name", None) == "TRAINING"
    if not export_params or is_training:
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
        "custom_opsets": custom_opsets,
        "operator_export_type": operator_export_type not in (None, torch.onnx.OperatorExportTypes.ONNX),
        **{name: options.get(name) for name in _OLD_EXPORT_TYPES},
    }
    for name, value in ignored.items():
        if value:
            diagnostics.warn(f"`{name}` has no effect here.")
    for text in diagnostics.warnings:  # a script that was written for torch does not look at the result
        warnings.warn(text, stacklevel=2)
    inputs = input_options(model, args, kwargs, input_names, output_names, dynamic_axes, dynamic_shapes)
    return _convert(model, inputs, opset_version, f, diagnostics)


def _reject_unknown_options(options: Mapping[str, Any]) -> None:
    unknown = options.keys() - {*_OPTIONS_WITHOUT_EFFECT, *_OLD_EXPORT_TYPES}
    if unknown:
        name = min(unknown)
        known = [*_OPTIONS_WITHOUT_EFFECT, *export.__annotations__]
        raise UsageError(f"export has no option '{name}'.", hint=suggest(name, known))


def _convert(model: Any, inputs: InputOptions, opset: int | None, file: Any, diagnostics: Diagnostics) -> Result:
    """`file` is a path or a binary file. Verification needs a path, so the latter is filled from a temporary one."""

    def convert_to(path: Path) -> Result:
        request = Request(
            model=ModelOptions(model),
            inputs=inputs,
            target=TargetOptions(to="onnx", opset=opset),
            output=OutputOptions(path),
        )
        return conversion.convert(request, open_model_source, diagnostics)

    if isinstance(file, str | os.PathLike):
        return convert_to(Path(file))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        result = convert_to(path)
        if len(result.files) > 1:
            raise UsageError("A model of over 2 GB needs a second file for its weights, so `f` must be a path.")
        file.write(path.read_bytes())
    result.files = []
    return result


def input_options(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_axes: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> InputOptions:
    """Translates what a call of `torch.onnx.export` says about inputs and outputs."""
    # The dynamic axes of outputs follow from those of the inputs.
    only_outputs = set(output_names or ()) - set(input_names or ())
    dynamic = {name: axes for name, axes in (dynamic_axes or {}).items() if name not in only_outputs}
    options = InputOptions(dynamic=dynamic, input_names=input_names, output_names=output_names)
    if not isinstance(model, torch.nn.Module):
        if args or kwargs:
            options.inputs = Arguments(_as_positional(args), dict(kwargs or {}))
        return options

    module = unwrapped(model)
    options.inputs = _example_arguments(module, args, kwargs)
    call = binding.bind(module, options.inputs)
    paths = [path for path, _ in call.tensors()]
    # Old scripts name the weights too, after the inputs.
    given_names = list(input_names or ())[: len(paths)]
    options.input_names = binding.choose_names(pytree.unique_names(paths, "input"), given_names, "input")
    if dynamic_shapes is not None:
        _add_dynamic_shapes(options, call, dict(zip(options.input_names, paths)), dynamic_shapes)
    return options


def _as_positional(args: Any) -> tuple[Any, ...]:
    """A plain tuple holds the arguments. Anything else, a named tuple included, is the only argument."""
    if isinstance(args, tuple) and not hasattr(args, "_fields"):
        return args
    return (args,)


def _example_arguments(module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
    if isinstance(args, list):
        required = [parameter for parameter in binding.parameters(module) if parameter.default is parameter.empty]
        if len(required) > 1:  # the list cannot be the only argument
            args = tuple(args)
    positional = _as_positional(args)
    if kwargs is None and _ends_in_keywords(module, positional):
        return Arguments(positional[:-1], dict(positional[-1]))
    return Arguments(positional, dict(kwargs or {}))


def _ends_in_keywords(module: torch.nn.Module, positional: tuple[Any, ...]) -> bool:
    """Whether a dict at the end holds keyword arguments, as in the old signature, and is not an argument itself."""
    if not positional or not isinstance(positional[-1], Mapping):
        return False
    remaining = binding.parameters(module)[len(positional) - 1 :]
    are_optional = all(
        parameter.default is not parameter.empty or parameter.kind == parameter.VAR_KEYWORD for parameter in remaining
    )
    if remaining and are_optional:
        return True
    return set(positional[-1]) <= {parameter.name for parameter in remaining}


def _add_dynamic_shapes(
    options: InputOptions, call: binding.Call, paths: Mapping[str, pytree.Path], dynamic_shapes: Any
) -> None:
    """Turns `dynamic_shapes` into dynamic axes and ranges. `paths` says where each input is among the arguments.

    `{"x": {0: Dim("batch", max=8)}}` gives the axis `{"x": {0: "batch"}}` and the range `{"batch": (1, 8)}`.
    """
    specs = dynamic_shapes if isinstance(dynamic_shapes, Mapping) else dict(zip(call.values, dynamic_shapes))
    for key in specs:
        if key not in call.values and key not in paths:
            raise UsageError(f"`dynamic_shapes` names '{key}', which is no input.", hint=suggest(str(key), call.values))

    assert isinstance(options.dynamic, Mapping)
    dynamic = dict(options.dynamic)
    ranges = {}
    for name, path in paths.items():
        for axis, dim in _dynamic_dims(_spec_of(name, path, specs)):
            # `Dim.AUTO` and `Dim.DYNAMIC` have no name.
            label = dim if isinstance(dim, str) else getattr(dim, "__name__", f"{name}_axis_{axis}")
            # This makes a new dict, since the one from `dynamic_axes` is the caller's.
            dynamic[name] = binding.axis_labels(name, dynamic.get(name, {})) | {axis: label}
            bounds = _range_of(dim)
            if bounds is not None:
                ranges[label] = bounds
    options.dynamic = dynamic
    options.ranges = ranges


def _range_of(dim: Any) -> tuple[int, int] | None:
    """Returns the lowest and the highest size of a `Dim`, or None if it allows any size."""
    lowest = max(getattr(dim, "min", None) or 1, 1)
    highest = getattr(dim, "max", None)
    if isinstance(highest, int):  # Without a maximum, it is None or torch's own infinity.
        return lowest, highest
    if lowest > 1:
        return lowest, LARGEST_SIZE
    return None


def _spec_of(name: str, path: pytree.Path, specs: Mapping[Any, Any]) -> Any:
    """Finds the spec of one tensor: within that of its parameter, which is nested like the argument, or by its name."""
    parameter, *keys = path
    if parameter not in specs:
        return specs.get(name)
    spec = specs[parameter]
    for key in keys:
        if not spec:
            return None
        if isinstance(spec, Mapping):
            spec = spec.get(key)
        elif isinstance(key, str):
            spec = getattr(spec, key)
        else:
            spec = spec[key]
    return spec


def _dynamic_dims(spec: Any) -> Iterator[tuple[int, Any]]:
    """Yields each dynamic axis of one tensor with its `Dim` or name. The spec is a dict by axis, a sequence or None."""
    dims = spec.items() if isinstance(spec, Mapping) else enumerate(spec or ())
    for axis, dim in dims:
        is_static = dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC
        if not is_static:
            yield axis, dim
