"""`torchferry edit`."""

from __future__ import annotations

import ast
import re
from typing import Annotated, Any

from typer import Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, File, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.result import Result
from torchferry.options import parsers


def _repeated(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="The edits, in the order in which they are made")


Texts = list[str] | None


def edit(
    file: File,
    replace: Annotated[Texts, _repeated("NODES=OP", "By name, type or pattern: 'Relu=LeakyRelu(alpha=0.1)'.")] = None,
    remove: Annotated[Texts, _repeated("NODES", "Bypass these nodes.")] = None,
    cut_inputs: Annotated[Texts, _repeated("A,B", "Start the graph at these tensors.")] = None,
    cut_outputs: Annotated[Texts, _repeated("A,B", "End the graph at these tensors.")] = None,
    add_outputs: Annotated[Texts, _repeated("A,B", "Make these tensors outputs too.")] = None,
    axes: Annotated[Texts, _repeated("NAME=AXES", "Fix or free an input's axes, as in x=batch,_,416,416.")] = None,
    rename: Annotated[Texts, _repeated("OLD=NEW", "Rename an input or an output.")] = None,
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Edit an ONNX graph, and check the result against the original."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.jobs.edit import Editor, run

        editor = Editor(file)
        for selector, text in parsers.assignments(replace or [], "--replace", "NODES=OP").items():
            op_type, attributes = _parse_operator(text)
            editor.replace(selector, op_type, **attributes)
        for selector in remove or []:
            editor.remove(selector)
        if cut_inputs or cut_outputs:
            editor.cut(_parse_names(cut_inputs), _parse_names(cut_outputs))
        editor.add_outputs(*_parse_names(add_outputs))
        for name, sizes in parsers.dynamic(axes or [], "--axes").items():
            editor.set_axes(name, {axis: _number_or_name(size) for axis, size in sizes.items()})
        editor.rename(parsers.assignments(rename or [], "--rename", "OLD=NEW"))
        return run(editor, read_request(flags), diagnostics)

    execution.run(job, as_json, debug)


def _parse_names(texts: Texts) -> list[str]:
    return parsers.names(texts or []) or []


def _number_or_name(size: str) -> int | str:
    return int(size) if re.fullmatch(r"-?\d+", size) else size


def _parse_operator(text: str) -> tuple[str, dict[str, Any]]:
    """Reads `Relu` or `LeakyRelu(alpha=0.1)` as an operator and its attributes."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(id=name):
                return name, {}
            case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords):
                return name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
    except (SyntaxError, ValueError):
        pass
    raise UsageError(f"--replace takes an operator such as LeakyRelu(alpha=0.1), not '{text}'.")
