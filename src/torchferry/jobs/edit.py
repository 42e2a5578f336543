"""`edit`: graph surgery on an existing file."""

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
from torchferry.options.groups import FilePath, Request
from torchferry.pipeline import conversion
from torchferry.pipeline.context import ConversionContext
from torchferry.pipeline.file_source import open_edited_source
from torchferry.pipeline.source import GraphSource


class Editor:
    """Collects edits of one file. Each method returns the editor; nothing is written before `save`.

    A selector is a node's name, its type, the name of its result, or a pattern of names such as `head/*`.
    """

    def __init__(self, path: Path) -> None:
        self._draft = EditedModel(path)
        self._graph = self._draft.model.graph

    def replace(self, selector: str, by: str | Callable[..., Any], /, **attributes: Any) -> Self:
        """`by` is an operator, which gets the node's inputs and these attributes, or a function as for `expands`."""
        known = [schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain]
        if isinstance(by, str) and by not in known:
            raise UsageError(f"There is no standard operator '{by}'.", hint=suggest(by, known))
        target = OpsetTarget(self._draft.model.opset_imports[""])
        for node in surgery.nodes(self._graph, selector):
            try:
                op = LoweringBuilder(node, target)
                results = (
                    _as_operator(op, node, by, attributes)
                    if isinstance(by, str)
                    else custom_nodes.apply_expansion(by, op, node)
                )
            except NoEquivalent as reason:
                raise ConversionError(f"The replacement of '{node.name}' does not fit {target}, as {reason}.") from None
            if results is not None:
                editing.replace(node, results, keep_types=False)
                self._draft.may_change_values = True
        return self

    def remove(self, selector: str) -> Self:
        """What read each node's result reads its input instead."""
        for node in surgery.nodes(self._graph, selector):
            surgery.bypass(node)
        self._draft.may_change_values = True
        return self

    def cut(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Self:
        """Keeps the part between these tensors. Either end may be left as it is."""
        surgery.cut(self._draft.model, _listed(inputs), _listed(outputs))
        return self

    def add_outputs(self, *names: str) -> Self:
        surgery.add_outputs(self._graph, [name for each in names for name in _listed(each)])
        return self

    def rename(self, names: Mapping[str, str]) -> Self:
        """Inputs and outputs, from the old name to the new."""
        self._draft.rename(names)
        return self

    def set_axes(self, name: str, sizes: Mapping[int, int | str]) -> Self:
        """Fixes or frees axes of an input: `{0: "batch", 2: 416}`."""
        self._draft.set_axes(name, sizes)
        return self

    def save(
        self, path: FilePath, inputs: Any = None, samples: Sequence[Any] | None = None, *, provider: str | None = None
    ) -> Result:
        """Checks the result, compares it with the original, and writes it. `inputs` are for the original file."""
        request = Request.from_keywords(path=path, inputs=inputs, samples=samples, provider=provider)
        return run(self, request, Diagnostics())


def run(editor: Editor, request: Request, diagnostics: Diagnostics) -> Result:
    """Writes the editor's graph, whatever the suffix of the path, as ONNX of the opset that it has."""

    def open_source(request: Request, context: ConversionContext) -> AbstractContextManager[GraphSource]:
        context.backend.lowering_target = None
        return open_edited_source(editor._draft, request.inputs, context)

    request.target.to = "onnx"
    return conversion.convert(request, open_source, diagnostics)


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _as_operator(op: LoweringBuilder, node: ir.Node, op_type: str, attributes: dict[str, Any]) -> Sequence[ir.Value]:
    """In the signature of the file's opset where the operator exists there."""
    opset = next(each for each in range(op.target.opset, 1000) if onnx.defs.has(op_type, each))
    schema = operators.schema(op_type, opset)
    formal = [each.name for each in schema.inputs]
    if unknown := [name for name in attributes if name not in schema.attributes and name not in formal[1:]]:
        hint = suggest(unknown[0], [*schema.attributes, *formal[1:]])
        raise UsageError(f"{op_type} has no attribute '{unknown[0]}'.", hint=hint)
    floats = {name for name, each in schema.attributes.items() if each.type == each.type.FLOAT}
    attrs = {name: value for name, value in operators.attribute_values(node).items() if name in schema.attributes}
    attrs |= {
        name: float(value) if name in floats else value
        for name, value in attributes.items()
        if name in schema.attributes
    }
    inputs, count = operators.given_inputs(node)[: schema.max_input], min(len(node.outputs), schema.max_output)
    if attributes.keys() - schema.attributes.keys():  # what was an attribute once, such as Clip's bounds
        given = dict(zip(formal, inputs)) | attributes
        inputs = op.operands(op_type, [given.get(name) for name in formal], opset)
    if len(inputs) < schema.min_input or any(
        output.uses() or output.is_graph_output() for output in node.outputs[count:]
    ):
        raise UsageError(
            f"The inputs and outputs of '{node.name}' do not fit {op_type}.",
            hint="In Python, replace it with a function.",
        )
    return op.call_at_opset(op_type, inputs, attrs, count, opset)


def edit(path: FilePath) -> Editor:
    """Opens an ONNX file for surgery."""
    return Editor(Path(path))
