"""`torchferry edit`."""

import ast
import re
from typing import Annotated, Any

from typer import Option

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.result import Result


def edit(
    file: o.File,
    output: o.Output,
    replace: Annotated[
        o.Texts, Option(metavar="NODES=OP", help="By name, type or pattern, as in 'Relu=LeakyRelu(alpha=0.1)'.")
    ] = None,
    remove: Annotated[o.Texts, Option(metavar="NODES", help="Bypass these nodes.")] = None,
    cut_inputs: Annotated[o.Texts, Option(metavar="A,B", help="Start the graph at these tensors.")] = None,
    cut_outputs: Annotated[o.Texts, Option(metavar="A,B", help="End the graph at these tensors.")] = None,
    add_outputs: Annotated[o.Texts, Option(metavar="A,B", help="Make these tensors outputs too.")] = None,
    axes: Annotated[
        o.Texts, Option(metavar="NAME=AXES", help="Fix or free an input's axes, as in x=batch,_,416,416.")
    ] = None,
    rename: Annotated[o.Texts, Option(metavar="OLD=NEW", help="Rename an input or an output.")] = None,
    inputs: o.Inputs = None,
    samples: o.Samples = None,
    provider: o.Provider = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Edit a graph. The edits are made in the order of the options below, then checked against the original."""

    def job(diagnostics: Diagnostics) -> Result:
        from torchferry.api.editor import Editor
        from torchferry.delivery.order import Order
        from torchferry.options import parsers
        from torchferry.runtimes.runtime import onnx_runtime
        from torchferry.targets.onnx.backend import Onnx

        editor = Editor(file)
        for selector, spelled in parsers.assignments(replace or [], "--replace", "NODES=OP").items():
            op_type, attributes = _operator(spelled)
            editor.replace(selector, op_type, **attributes)
        for selector in remove or []:
            editor.remove(selector)
        if cut_inputs or cut_outputs:
            editor.cut(parsers.names(cut_inputs or []) or [], parsers.names(cut_outputs or []) or [])
        editor.add_outputs(*parsers.names(add_outputs or []) or [])
        for name, sizes in parsers.dynamic(axes or [], "--axes").items():
            editor.set_axes(
                name, {axis: int(size) if re.fullmatch(r"-?\d+", size) else size for axis, size in sizes.items()}
            )
        editor.rename(parsers.assignments(rename or [], "--rename", "OLD=NEW"))
        return editor._save(
            Order(output, Onnx(None, onnx_runtime(provider))), o.Given(inputs, samples=samples).example(), diagnostics
        )

    running.run(job, as_json, debug)


def _operator(spelled: str) -> tuple[str, dict[str, Any]]:
    try:
        match ast.parse(spelled.strip(), mode="eval").body:
            case ast.Name(id=name):
                return name, {}
            case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords):
                return name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
    except (SyntaxError, ValueError):
        pass
    raise UsageError(f"--replace takes an operator such as LeakyRelu(alpha=0.1), not '{spelled}'.")
