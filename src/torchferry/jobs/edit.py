"""`edit`: graph surgery on an existing ONNX file.

    edit("model.onnx").replace("Relu", "LeakyRelu", alpha=0.1).cut(outputs=["features"]).save("edited.onnx")

`Editor` is the public face of an `EditedModel`, which holds the graph and how it relates to the original. Saving goes
through the same pipeline as a conversion, with the original file as the reference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import onnx
import onnx_ir as ir

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, suggest
from torchferry.core.result import Result
from torchferry.graph import editing, operators, surgery
from torchferry.graph.edited_model import EditedModel
from torchferry.lower import OpsetTarget, custom_nodes
from torchferry.lower.builder import LoweringBuilder, NoEquivalent
from torchferry.options.declaration import FilePath
from torchferry.options.groups import Request
from torchferry.pipeline import conversion
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.file_source import open_edited_source
from torchferry.pipeline.source import GraphSource

#: Bounds the search for the first opset that has an operator.
_BEYOND_ALL_OPSETS = 1000


class Editor:
    """Collects edits of one file. Each method returns the editor; nothing is written before `save`.

    A selector is a node's name, its type, the name of its result, or a pattern of names such as `head/*`.
    """

    def __init__(self, path: Path) -> None:
        self._edited = EditedModel(path)
        self._graph = self._edited.model.graph

    def replace(self, selector: str, by: str | Callable[..., Any], /, **attributes: Any) -> Self:
        """Replaces each selected node.

        `by` is a standard operator, which gets the node's inputs and these attributes, or a function as for `expands`.
        """
        if isinstance(by, str):
            _require_standard_operator(by)
        target = OpsetTarget(self._edited.model.opset_imports[""])
        for node in surgery.nodes(self._graph, selector):
            results = _build_replacement(node, by, attributes, target)
            if results is not None:
                editing.replace(node, results, keep_types=False)
                self._edited.may_change_values = True
        return self

    def remove(self, selector: str) -> Self:
        """Removes each selected node. The nodes that read its result read its input instead."""
        for node in surgery.nodes(self._graph, selector):
            surgery.bypass(node)
        self._edited.may_change_values = True
        return self

    def cut(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Self:
        """Keeps the part between these tensors. Either end may be left as it is."""
        surgery.cut(self._edited.model, _as_list(inputs), _as_list(outputs))
        return self

    def add_outputs(self, *names: str) -> Self:
        """Makes these tensors outputs too."""
        flattened = []
        for name in names:
            flattened += _as_list(name)
        surgery.add_outputs(self._graph, flattened)
        return self

    def rename(self, names: Mapping[str, str]) -> Self:
        """Renames inputs and outputs. `names` maps each old name to the new one."""
        self._edited.rename(names)
        return self

    def set_axes(self, name: str, sizes: Mapping[int, int | str]) -> Self:
        """Fixes or frees axes of an input: `{0: "batch", 2: 416}`."""
        self._edited.set_axes(name, sizes)
        return self

    def save(
        self, path: FilePath, inputs: Any = None, samples: Sequence[Any] | None = None, *, provider: str | None = None
    ) -> Result:
        """Checks the result, compares it with the original, and writes it. `inputs` are for the original file."""
        request = Request.from_keywords(path=path, inputs=inputs, samples=samples, provider=provider)
        return run(self, request, Diagnostics())


def edit(path: FilePath) -> Editor:
    """Opens an ONNX file for surgery."""
    return Editor(Path(path))


def run(editor: Editor, request: Request, diagnostics: Diagnostics) -> Result:
    """Writes the editor's graph, whatever the suffix of the path, as ONNX of the opset that it has."""

    def open_source(request: Request, context: ConversionContext) -> AbstractContextManager[GraphSource]:
        context.backend.lowering_target = None
        return open_edited_source(editor._edited, request.inputs, context)

    request.target.to = "onnx"
    return conversion.convert(request, open_source, diagnostics)


def _as_list(names: Sequence[str]) -> list[str]:
    """Lets a caller pass one name in place of a list, and the other way round."""
    if isinstance(names, str):
        return [names]
    return list(names)


def _require_standard_operator(op_type: str) -> None:
    known = [schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain]
    if op_type not in known:
        raise UsageError(f"There is no standard operator '{op_type}'.", hint=suggest(op_type, known))


def _build_replacement(
    node: ir.Node, by: str | Callable[..., Any], attributes: dict[str, Any], target: OpsetTarget
) -> Sequence[ir.Value] | None:
    """Inserts the replacement in front of the node, and returns its results. A function may decline with None."""
    try:
        op = LoweringBuilder(node, target)
        if isinstance(by, str):
            return _build_operator(op, node, by, attributes)
        return custom_nodes.apply_expansion(by, op, node)
    except NoEquivalent as reason:
        raise ConversionError(f"The replacement of '{node.name}' does not fit {target}, as {reason}.") from None


def _build_operator(op: LoweringBuilder, node: ir.Node, op_type: str, attributes: dict[str, Any]) -> Sequence[ir.Value]:
    """Applies another operator to the node's inputs.

    The operator has its signature at the file's opset. If it is newer, it has its first one, and is then lowered.
    """
    opset = next(opset for opset in range(op.target.opset, _BEYOND_ALL_OPSETS) if onnx.defs.has(op_type, opset))
    schema = operators.schema(op_type, opset)
    input_names = [parameter.name for parameter in schema.inputs]
    # What was an attribute once may be an input at this opset, as Clip's bounds are. Users may give both by name.
    settable = [*schema.attributes, *input_names[1:]]
    for name in attributes:
        if name not in settable:
            raise UsageError(f"{op_type} has no attribute '{name}'.", hint=suggest(name, settable))

    attrs = _merged_attributes(node, schema, attributes)
    inputs = operators.given_inputs(node)[: schema.max_input]
    if any(name not in schema.attributes for name in attributes):
        by_name = dict(zip(input_names, inputs)) | attributes
        inputs = op.operands(op_type, [by_name.get(name) for name in input_names], opset)

    output_count = min(len(node.outputs), schema.max_output)
    loses_used_output = any(output.uses() or output.is_graph_output() for output in node.outputs[output_count:])
    if len(inputs) < schema.min_input or loses_used_output:
        raise UsageError(
            f"The inputs and outputs of '{node.name}' do not fit {op_type}.",
            hint="In Python, replace it with a function.",
        )
    return op.call_at_opset(op_type, inputs, attrs, output_count, opset)


def _merged_attributes(node: ir.Node, schema: onnx.defs.OpSchema, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the node's attributes that the new operator has too, overridden by the user's."""
    attrs = {name: value for name, value in operators.attribute_values(node).items() if name in schema.attributes}
    for name, value in given.items():
        if name not in schema.attributes:
            continue
        is_float = schema.attributes[name].type == onnx.defs.OpSchema.AttrType.FLOAT
        attrs[name] = float(value) if is_float else value
    return attrs
