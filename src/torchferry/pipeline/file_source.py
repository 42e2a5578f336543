"""An existing ONNX file as the source of a graph. That imports no torch, unless a PyTorch model is the reference."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchferry.core import state_file
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError, list_briefly
from torchferry.core.interface import Port, QuantizationError
from torchferry.graph import files
from torchferry.graph.edited_model import EditedModel
from torchferry.lower import custom_nodes
from torchferry.options.groups import Request
from torchferry.options.inputs import InputOptions
from torchferry.pipeline import original_file
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.source import Attempt, GraphSource
from torchferry.quantize import stated_error
from torchferry.runtimes.runner import Runner
from torchferry.shapes.axes import Axes, range_limits
from torchferry.shapes.domain import Domain
from torchferry.sources.inputs import feeding, images
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.sources.inputs.preprocessors import Preprocessors
from torchferry.targets import registry
from torchferry.targets.onnx.backend import LOWEST_OPSET
from torchferry.verification.call_sequences import CarriedState
from torchferry.verification.captured_graph import Baseline, CapturedGraph
from torchferry.verification.file_reference import FileReference
from torchferry.verification.probes import ProbePlan


class FileSource(GraphSource):
    """Gives a conversion the graph of an ONNX file, with the user's edits. Every attempt gets that same graph."""

    def __init__(self, edited: EditedModel, baseline: Baseline, inputs: InputOptions, diagnostics: Diagnostics) -> None:
        self.edits_may_change_values = edited.may_change_values
        self._diagnostics = diagnostics
        self._graph = CapturedGraph(
            **vars(baseline),
            model=edited.model,
            imported=True,
            nodes_in_file=edited.nodes_in_file,
            image=_image_settings(edited, inputs),
            labels=_labels(edited),
            call=_call(edited),
            precision=_precision(edited),
        )

    def capture(self, attempt: Attempt) -> CapturedGraph:
        if attempt.accepted_mismatch is None:
            return self._graph
        self._diagnostics.warn(f"The edits change the values. {attempt.accepted_mismatch.message}")
        return dataclasses.replace(self._graph, reference=None)


@contextlib.contextmanager
def open_file_source(request: Request, context: ConversionContext) -> Iterator[GraphSource]:
    """Opens the ONNX file that `convert` was given as its MODEL."""
    has_reference = request.onnx_source.reference is not None
    if not has_reference:
        _reject_model_options(request)
    context.diagnostics.stage("Loading")
    edited = EditedModel(Path(request.model.model))
    _check_quantization(edited, request.inputs, context)
    _note_change_of_opset(edited, request, context)
    _apply_input_options(edited, request.inputs)
    _report_dcn_nodes(edited, request, context.diagnostics)
    with contextlib.ExitStack() as stack:
        stack.enter_context(custom_nodes.registered_expansions(request.model.plugins, request.onnx_source.dcn_mask))
        if has_reference:
            yield stack.enter_context(_against_model(edited, request, context))
        else:
            yield stack.enter_context(open_edited_source(edited, request.inputs, context))


@contextlib.contextmanager
def open_edited_source(edited: EditedModel, inputs: InputOptions, context: ConversionContext) -> Iterator[GraphSource]:
    """Opens a graph that is to be verified against the file that it came from."""
    diagnostics = context.diagnostics
    edited.finish()
    if edited.defaults:
        diagnostics.repair(f"Inputs that have a stored value became constants: {list_briefly(edited.defaults)}.")
    inputs = _with_files_read(edited, inputs)
    with (
        Runner(registry.ONNX.runtime()) as runner,
        runner.mapping_weights(files.is_large_float_model(edited.model)),
        tempfile.TemporaryDirectory() as folder,
    ):
        reference = original_file.as_reference(edited, inputs, runner, Path(folder), diagnostics)
        plan = _probe_plan(edited, reference, diagnostics)
        if reference is not None and edited.may_change_values:
            differs = original_file.report_changes(edited, reference, context.staged_path, context.runner, diagnostics)
            if differs:
                reference = None
        baseline = Baseline(
            plan,
            reference,
            aliases=edited.aliases,
            state=_state(edited, diagnostics),
            preprocessors=Preprocessors.beside(edited.path),
        )
        yield FileSource(edited, baseline, inputs, diagnostics)


def _probe_plan(edited: EditedModel, reference: FileReference | None, diagnostics: Diagnostics) -> ProbePlan:
    """Its limits are those that the file states, and those of `--range`."""
    limits = list(edited.limits)
    if reference is None:
        return ProbePlan(Domain(Axes(), {}), limits, [], keeps_learned_limits=False)
    limits += [limit for limit in range_limits(reference.axes) if limit not in limits]
    shapes = {name: array.shape for name, array in reference.example.items()}
    has_freed_axes = original_file.check_changed_axes(edited, reference, diagnostics)
    return ProbePlan(Domain(reference.axes, shapes), limits, [], keeps_learned_limits=has_freed_axes)


@contextlib.contextmanager
def _against_model(edited: EditedModel, request: Request, context: ConversionContext) -> Iterator[GraphSource]:
    """Opens a graph that is to be verified against the model that `--reference` names."""
    from torchferry.pipeline.model_source import open_model_baseline

    edited.finish()
    interface = files.interface(edited.model, edited.path)
    model = dataclasses.replace(request.model, model=request.onnx_source.reference)
    # Names and dynamic axes were given for the file, and are in its interface by now.
    inputs = dataclasses.replace(request.inputs, dynamic=None, input_names=None, output_names=None)
    with open_model_baseline(interface, model, inputs, context.diagnostics) as baseline:
        yield FileSource(edited, baseline, inputs, context.diagnostics)


def _reject_model_options(request: Request) -> None:
    if request.model.weights is not None or request.model.paths:
        raise UsageError("With an ONNX file, --weights and --path are for the model that --reference names.")
    if request.model.method is not None:
        raise UsageError("--method is for a PyTorch model, and not for an ONNX file.")
    if request.inputs.stateful:
        hint = "A file that was written with it keeps its state without the option."
        raise UsageError("--stateful is for a PyTorch model, and not for an ONNX file.", hint=hint)
    if request.model.pre or request.model.post:
        raise UsageError("--pre and --post are recorded with a PyTorch model, and cannot be added to an ONNX file.")
    if request.model.dtype is not None or request.inputs.variables or request.inputs.keep_outputs is not None:
        raise UsageError(
            "--dtype, --variable and --keep-outputs are for a PyTorch model, and not for an ONNX file.",
            hint="`torchferry edit` cuts a file to some of its outputs, and --precision fp16 halves it.",
        )


def _note_change_of_opset(edited: EditedModel, request: Request, context: ConversionContext) -> None:
    """Someone who only wants a smaller file may not expect that it needs another runtime."""
    target = context.backend.lowering_target
    is_default = request.target.opset is None and request.target.for_ is None
    if not is_default or target is None or context.backend.suffix != registry.ONNX.suffix:
        return
    opset = edited.model.opset_imports[""]
    if LOWEST_OPSET <= opset < target.opset:
        context.diagnostics.note(f"The opset rose from {opset} to {target.opset}. Pass --opset {opset} to keep it.")


def _check_quantization(edited: EditedModel, inputs: InputOptions, context: ConversionContext) -> None:
    if context.quantization is None:
        return
    if edited.original.precision:
        raise UsageError(f"{edited.path} is {edited.original.precision['kind']} already. Quantize the float file.")
    if not context.quantization.files and not inputs.samples and inputs.inputs is None:
        risk = "larger ones may overflow fp16"
        if context.quantization.is_of_weights:
            risk = "the error may be another on real ones"
        context.diagnostics.warn(f"The inputs were made up, and {risk}. Give a real one with --input.")


def _apply_input_options(edited: EditedModel, inputs: InputOptions) -> None:
    """For a file, `--input-names`, `--output-names` and `--dynamic` are edits."""
    if isinstance(inputs.dynamic, str):
        raise UsageError(
            f"--dynamic {inputs.dynamic} is for a PyTorch model. An ONNX file keeps the dynamic axes that it declares.",
            hint="Name any further ones, as in --dynamic x=batch,_,height,width.",
        )
    _rename_in_order(edited, files.inputs(edited.model), inputs.input_names or ())
    _rename_in_order(edited, files.outputs(edited.model), inputs.output_names or ())
    new_names = {old: new for new, old in edited.aliases.items()}
    for name, labels in (inputs.dynamic or {}).items():
        edited.set_axes(new_names.get(name, name), labels)


def _rename_in_order(edited: EditedModel, ports: Sequence[Port], names: Sequence[str]) -> None:
    if len(names) > len(ports):
        raise UsageError(f"{len(names)} names were given for {len(ports)} tensors.")
    edited.rename({port["name"]: name for port, name in zip(ports, names)})


def _report_dcn_nodes(edited: EditedModel, request: Request, diagnostics: Diagnostics) -> None:
    if not any(custom_nodes.is_dcn(node) for node in edited.model.graph.all_nodes()):
        return
    diagnostics.repair("Wrote each DCNv2 plugin node in standard operators.")
    if request.onnx_source.dcn_mask is None and request.onnx_source.reference is None:
        diagnostics.warn(
            "DCNv2's mask was taken to need its sigmoid still. If it has it, pass --dcn-mask probabilities."
        )


def _with_files_read(edited: EditedModel, inputs: InputOptions) -> InputOptions:
    """Reads the images and arrays among the inputs, to fit the inputs of the original file."""
    ports = list(edited.original_inputs.values())
    port_by_position_or_name = dict(enumerate(ports)) | edited.original_inputs
    preprocessing = ImagePreprocessing.of(_image_settings(edited, inputs))

    def read_image(key: Any, path: Path) -> Any:
        port = port_by_position_or_name.get(key, ports[0])
        pixels, _ = feeding.fit_image(path, preprocessing.for_port(port), port, edited.limits)
        return pixels

    return dataclasses.replace(inputs, inputs=images.read_files(inputs.inputs, read_image))


def _image_settings(edited: EditedModel, inputs: InputOptions) -> dict[str, Any]:
    """The original's settings hold for as long as the graph keeps all its inputs."""
    keeps_inputs = _keeps_all(edited, edited.original.inputs, files.inputs(edited.model))
    stored = edited.original.image if keeps_inputs else None
    return ImagePreprocessing.of(stored, inputs.image).settings()


def _labels(edited: EditedModel) -> Sequence[str]:
    """The original's names of classes hold for as long as the graph keeps all its outputs."""
    if _keeps_all(edited, edited.original.outputs, files.outputs(edited.model)):
        return edited.original.labels
    return ()


def _call(edited: EditedModel) -> Mapping[str, Any] | None:
    """The graph stands for the original's call for as long as it has the same inputs and outputs, in their order."""
    ports = [*files.inputs(edited.model), *files.outputs(edited.model)]
    old_names = [edited.aliases.get(port["name"], port["name"]) for port in ports]
    if old_names == [port["name"] for port in (*edited.original.inputs, *edited.original.outputs)]:
        return edited.original.call
    return None


def _precision(edited: EditedModel) -> QuantizationError | None:
    """The original's stated error holds for as long as the graph computes the same from the same inputs."""
    original = edited.original
    inputs = files.inputs(edited.model)
    ports = [*inputs, *files.outputs(edited.model)]
    old_names = {edited.aliases.get(port["name"], port["name"]) for port in ports}
    has_same_ports = old_names == {port["name"] for port in (*original.inputs, *original.outputs)}
    if not original.precision or edited.may_change_values or not has_same_ports:
        return None
    if "ranges" not in original.precision:
        return original.precision
    new_names = {edited.aliases.get(port["name"], port["name"]): port["name"] for port in inputs}
    return stated_error.with_inputs_renamed(original.precision, new_names)


def _state(edited: EditedModel, diagnostics: Diagnostics) -> CarriedState | None:
    """The original's state is carried for as long as the graph keeps all the inputs and outputs that hold it."""
    pairs = edited.original.state
    if not pairs:
        return None
    ports = [*files.inputs(edited.model), *files.outputs(edited.model)]
    kept = {edited.aliases.get(port["name"], port["name"]) for port in ports}
    if not kept.issuperset(name for pair in pairs for name in pair.values()):
        diagnostics.warn("The edits cut the file's state, so what is left of that are plain inputs and outputs.")
        return None
    return CarriedState(pairs, state_file.read(edited.path, edited.original))


def _keeps_all(edited: EditedModel, old_ports: Sequence[Port], new_ports: Sequence[Port]) -> bool:
    kept = {edited.aliases.get(port["name"], port["name"]) for port in new_ports}
    return all(port["name"] in kept for port in old_ports)
