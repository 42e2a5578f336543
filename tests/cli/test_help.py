"""`--help` answers at once, and leads a newcomer through the options."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from helpers import command
from processes import run_python


@pytest.fixture(scope="module")
def convert_help():
    done = command("convert", "--help")
    assert done.returncode == 0
    return done.stdout


def sections_of(text):
    """Maps each heading to the text below it. Only a heading ends with a colon and has no indentation."""
    _, *parts = re.split(r"^(\S.*):\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("words", [[], ["convert"], ["record"]], ids=["torchferry", "convert", "record"])
def test_help_does_not_import_torch(words):
    done = run_python("-X", "importtime", "-m", "torchferry", *words, "--help", fresh=True)
    imported = [line.split("|")[-1].strip() for line in done.stderr.splitlines()]
    assert "Usage" in done.stdout
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("heading", "option"),
    [
        ("Arguments", "MODEL"),
        ("What is written", "-o, --output"),
        ("The model", "--weights"),
        ("Inputs and outputs", "--dynamic"),
        ("The target", "--opset"),
        ("Quantization", "--precision"),
        ("When MODEL is an ONNX file", "--reference"),
        ("An image as an input, in the order of these steps", "--resize"),
        ("Other options", "--json"),
    ],
)
def test_converts_options_are_in_sections(convert_help, heading, option):
    assert re.search(f"^  {option} ", sections_of(convert_help)[heading], re.MULTILINE)


def test_converts_help_ends_with_four_examples_that_use_only_its_flags(convert_help):
    sections = sections_of(convert_help)
    assert list(sections)[-1] == "Examples"
    examples = sections.pop("Examples").replace("\\\n", "").strip().split("\n\n")
    flags = set(re.findall(r"-[\w-]+", "".join(sections.values())))
    assert len(examples) == 4
    for example in examples:
        title, line = example.splitlines()
        words = shlex.split(line)
        assert title.endswith(":")
        assert words[:2] == ["torchferry", "convert"]
        assert {word for word in words if word.startswith("-")} <= flags


def test_no_commands_summary_is_cut_off():
    listed = sections_of(command("--help").stdout)["Commands"]
    assert "..." not in listed
    assert "and convert the model that it calls." in " ".join(listed.split())


def test_the_version_is_the_projects():
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    done = command("--version")
    assert done.returncode == 0
    assert done.stdout == f"torchferry {pyproject['project']['version']}\n"


def test_only_check_offers_webgpu(convert_help):
    assert "webgpu" not in convert_help.partition("--for TARGET")[2].partition("--channels-last")[0]
    assert "webgpu" in command("check", "--help").stdout.partition("--for TARGET")[2].partition("as --to")[0]


def test_every_interpolation_is_offered(convert_help):
    offered = convert_help.partition("--interpolation")[2].partition("--crop")[0]
    assert all(name in offered for name in ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"))
