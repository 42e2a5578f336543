"""What programs may rely on. `public.json` only ever gains entries."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import typer
from helpers import command

import torchferry
from torchferry.cli.main import make_app
from torchferry.core import job_results, result
from torchferry.jobs import edit, load

PINNED = Path(__file__).with_name("public.json")


def _parameters(function):
    listed = enumerate(inspect.signature(function).parameters.values())
    return [
        f"{'*' if each.kind == each.KEYWORD_ONLY else place} {each.name}"
        + ("" if each.default is each.empty else f"={each.default!r}")
        for place, each in listed
    ]


def _fields(kind, prefix=""):
    if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind):
        for name, inner in typing.get_type_hints(kind).items():
            yield from [prefix + name, *_fields(inner, f"{prefix}{name}.")]
    for inner in typing.get_args(kind):
        yield from _fields(inner, prefix)


def surface():
    found = {"names": torchferry.__all__}
    found |= {name: _parameters(getattr(torchferry, name)) for name in torchferry.__all__ if name != "Result"}
    for kind in edit.Editor, load.Loaded:
        found |= {
            f"{kind.__name__}.{name}": _parameters(each)
            for name, each in vars(kind).items()
            if inspect.isfunction(each) and name[0] != "_"
        }
    for name, each in typer.main.get_command(make_app()).commands.items():
        found[f"torchferry {name}"] = [flag for parameter in each.params for flag in parameter.opts if flag[0] == "-"]
    kinds = (
        result.Result,
        job_results.Review,
        job_results.Runs,
        job_results.Contents,
        job_results.Diagnosis,
        job_results.Timings,
    )
    return found | {f"JSON of {kind.__name__}": list(_fields(kind)) for kind in kinds}


def _in_any_order(entries):
    return {name: sorted(listed) for name, listed in entries.items()}


def test_the_public_surface_is_the_pinned_one():
    """No program can depend on the order of flags or keywords. A positional parameter's entry holds its position."""
    pinned = json.loads(PINNED.read_text(encoding="utf-8"))
    assert _in_any_order(surface()) == _in_any_order(pinned)


def test_exit_statuses_and_the_fields_of_an_error(tmp_path):
    start = ["convert", "torch.nn:Softmax", "--arg", "dim=1", "--input", "2x3", "--json", "-o", tmp_path / "m.onnx"]
    ended = (
        command(*start),
        command("verify", tmp_path / "m.onnx", "torch.nn:ReLU", "--json"),
        command(*start, "--opset=1"),
    )
    assert [done.returncode for done in ended] == [0, 1, 2]
    assert json.loads(ended[2].stdout).keys() == {"files", "verified", "error"}
    assert json.loads(ended[2].stdout)["error"].keys() == {"message", "where", "hint"}
