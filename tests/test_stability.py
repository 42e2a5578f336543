"""What programs may rely on: names, parameters, flags, JSON fields and exit statuses.

`public.json` lists all but the last. It only ever gains entries.
"""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import typer
from helpers import command_json

import torchferry
from torchferry.cli.main import make_app
from torchferry.core import job_results, result
from torchferry.jobs import edit, load

PUBLIC = Path(__file__).with_name("public.json")
#: The classes whose objects the public functions return, and whose methods are therefore public.
RETURNED_CLASSES = (edit.Editor, load.Loaded)
#: What the commands print with `--json`.
JSON_TYPES = (
    result.Result,
    job_results.Review,
    job_results.Runs,
    job_results.Contents,
    job_results.Diagnosis,
    job_results.Timings,
    job_results.Replay,
    job_results.Generated,
    result.Results,
    job_results.CheckpointContents,
    job_results.Batch,
)


def describe_parameters(function):
    """Gives entries such as `0 model` and `* opset=None`: the position, or a star if there is none, then the name."""
    entries = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "*" if parameter.kind == parameter.KEYWORD_ONLY else position
        entry = f"{place} {parameter.name}"
        if parameter.default is not parameter.empty:
            entry += f"={parameter.default!r}"
        entries.append(entry)
    return entries


def json_fields(annotation, prefix=""):
    """Yields the dotted path of every field, at any depth."""
    if dataclasses.is_dataclass(annotation) or typing.is_typeddict(annotation):
        for name, field_annotation in typing.get_type_hints(annotation).items():
            yield prefix + name
            yield from json_fields(field_annotation, f"{prefix}{name}.")
    for argument in typing.get_args(annotation):
        yield from json_fields(argument, prefix)


def public_surface():
    """Returns what `public.json` should hold, read from the code."""
    surface = {"names": torchferry.__all__}
    for name in torchferry.__all__:
        if name != "Result":
            surface[name] = describe_parameters(getattr(torchferry, name))
    for cls in RETURNED_CLASSES:
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                surface[f"{cls.__name__}.{name}"] = describe_parameters(member)
    for name, subcommand in typer.main.get_command(make_app()).commands.items():
        spellings = [spelling for parameter in subcommand.params for spelling in parameter.opts]
        surface[f"torchferry {name}"] = [spelling for spelling in spellings if spelling.startswith("-")]
    for json_type in JSON_TYPES:
        surface[f"JSON of {json_type.__name__}"] = list(json_fields(json_type))
    return surface


def entries_of(surface):
    return {(name, entry) for name, entries in surface.items() for entry in entries}


def test_the_public_surface_is_the_listed_one():
    """No program can depend on the order of flags or keywords. A positional parameter's entry holds its position."""
    listed = json.loads(PUBLIC.read_text(encoding="utf-8"))
    surface = public_surface()
    assert entries_of(listed) - entries_of(surface) == set(), "Released entries are gone."
    assert entries_of(surface) - entries_of(listed) == set(), "Add the new entries to public.json."
    assert surface.keys() == listed.keys()


def convert_softmax(path, *options):
    return command_json("convert", "torch.nn:Softmax", "--arg", "dim=1", "--input", "2x3", "-o", path, *options)


def test_a_success_exits_with_0_and_a_mismatch_with_1(tmp_path):
    status, _ = convert_softmax(tmp_path / "m.onnx")
    assert status == 0
    status, _ = command_json("verify", tmp_path / "m.onnx", "torch.nn:ReLU")
    assert status == 1


def test_a_usage_error_exits_with_2_and_prints_the_fields_of_an_error(tmp_path):
    status, report = convert_softmax(tmp_path / "m.onnx", "--opset=1")
    assert status == 2
    assert report.keys() == {"files", "verified", "error"}
    assert report["error"].keys() == {"message", "where", "hint"}
