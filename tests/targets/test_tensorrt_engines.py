"""Files that TensorRT itself is asked about. TensorRT-RTX builds without a GPU, and a stand-in runs the engines."""

import importlib.util
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from helpers import ROWS, Apply, assert_matches, prepend_to_python_path
from layers import MODELS
from tensorrt_models import RANGES, REPAIRED, review
from torch import nn

import torchferry

HAS_RTX = importlib.util.find_spec("tensorrt_rtx") is not None
needs_rtx = pytest.mark.skipif(not HAS_RTX, reason='pip install ".[tensorrt-rtx]"')


def convert(folder, model, release="rtx", **options):
    if not isinstance(model, nn.Module):
        model = Apply(model)
    options = {"dynamic": ROWS, "ranges": RANGES} | options
    return torchferry.convert(model, torch.randn(2, 6), folder / "m.onnx", for_=f"tensorrt:{release}", **options)


def outcome(result):
    return next(note for note in result.notes if "To build one" in note)


@pytest.mark.skipif(HAS_RTX, reason="it is installed")
def test_without_rtx_the_user_is_told_how_to_install_it(tmp_path):
    result = convert(tmp_path, torch.sin)
    assert "no engine was built" in outcome(result)
    assert any("pip install tensorrt-rtx-cu12" in warning for warning in result.warnings)


@needs_rtx
@pytest.mark.parametrize("name", REPAIRED)
def test_rtx_builds_what_was_repaired(tmp_path, name):
    result = convert(tmp_path, REPAIRED[name])
    assert "built an engine for batch=1:4, length=2:20" in outcome(result)


@needs_rtx
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["convolutions", "movements"])
def test_rtx_builds_each_kind_of_layer(tmp_path, name):
    build, shapes, options = MODELS[name]
    result = torchferry.convert(build(), torch.randn(shapes[0]), tmp_path / "m.onnx", for_="tensorrt:rtx", **options)
    assert "built an engine" in outcome(result)


@needs_rtx
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_rtx_builds_a_quantized_file(tmp_path, precision):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Flatten(), nn.Linear(144, 5))
    samples = [torch.randn(1, 3, 8, 8) for _ in range(12)]
    path = tmp_path / "m.onnx"
    result = torchferry.convert(model, samples[0], path, for_="tensorrt:rtx", precision=precision, samples=samples)
    assert result.precision["kind"] == precision
    assert "built an engine" in outcome(result)


def sorts_too_much(x):
    y = x.repeat(1, 1000).sin()
    return y.sort().values.cos()


def nested_on_values(x):
    y = x.tanh()
    if y.sum() > 0:
        y = y.sin()
        if y.amax() > 0.5:
            y = y.cos()
        y = y.exp()
    return y.abs()


@needs_rtx
@pytest.mark.parametrize(
    ("function", "line", "op_type"),
    [pytest.param(sorts_too_much, 2, "TopK", id="named"), pytest.param(nested_on_values, 2, "If", id="by bisection")],
)
def test_a_rejection_by_the_builder_names_the_line(tmp_path, function, line, op_type):
    where = f"test_tensorrt_engines.py:{function.__code__.co_firstlineno + line}"
    with pytest.raises(torchferry.ConversionError, match="builds no engine") as refusal:
        convert(tmp_path, function)
    assert where in refusal.value.where
    assert op_type in refusal.value.where
    assert not list(tmp_path.iterdir())


@needs_rtx
def test_check_asks_the_parser_too(tmp_path):
    text = """
        <ir_version: 7, opset_import: ["": 13]>
        main (float[n] x) => (int64[1, k] y) { [fine] z = Relu(x) [culprit] y = NonZero(z) }
    """
    onnx.save(onnx.parser.parse_model(text), tmp_path / "bad.onnx")
    checked = review(tmp_path / "bad.onnx", "rtx")
    assert "does not parse" in checked.problems[0]
    assert [node["name"] for finding in checked.findings for node in finding["nodes"]] == ["culprit"]

    convert(tmp_path, torch.sin)
    checked = review(tmp_path / "m.onnx", "rtx")
    assert not checked.problems
    assert any("built an engine" in note for note in checked.notes)


@pytest.fixture
def stand_in(tmp_path_factory, monkeypatch):
    """Installs the stand-in for TensorRT 10.3, and returns a function that sets its fault."""
    folder = tmp_path_factory.mktemp("packages")
    shutil.copy(Path(__file__).with_name("stand_in_tensorrt.py"), folder / "tensorrt.py")
    monkeypatch.syspath_prepend(folder)
    prepend_to_python_path(monkeypatch, folder)
    return lambda fault: monkeypatch.setenv("FAULT", fault)


def linear(folder, release="10.3", **options):
    model = Apply(lambda x, layer: layer(x), layer=nn.Linear(6, 8))
    result = convert(folder, model, release, dynamic={"x": {0: "batch"}}, ranges={"batch": (1, 3)}, **options)
    return model, result


def test_an_engine_is_run_on_the_probes_within_its_profile(tmp_path, stand_in):
    result = convert(tmp_path, torch.sin, "10.3", ranges={"batch": (1, 3)})
    assert "for batch=1:3, length=6, which was run on a stand-in. It matches the model" in outcome(result)
    assert any(each["sizes"]["length"] != 6 for each in result.checks)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_wrong_engine_is_refused(tmp_path, stand_in, precision):
    assert "was run on a stand-in" in outcome(linear(tmp_path, precision=precision)[1])
    (tmp_path / "m.onnx").unlink()
    stand_in("wrong for one row")
    with pytest.raises(torchferry.ConversionError, match="engine"):
        linear(tmp_path, precision=precision)
    assert not list(tmp_path.iterdir())


def test_a_crash_of_the_builder_is_a_refusal(tmp_path, stand_in):
    stand_in("crash")
    with pytest.raises(torchferry.ConversionError, match="TensorRT crashed"):
        linear(tmp_path)


@pytest.mark.parametrize(
    ("fault", "release", "level", "reason"),
    [
        ("no load", "10.3", "which was not run", "out of memory"),
        ("no GPU", "10", "no engine was built", "needs a GPU"),
        ("", "8.6", "no engine was built", "not the release"),
    ],
)
def test_a_step_that_is_left_out_gets_a_warning(tmp_path, stand_in, fault, release, level, reason):
    stand_in(fault)
    model, result = linear(tmp_path, release)
    assert level in outcome(result)
    assert any(reason in warning for warning in result.warnings)
    assert_matches(tmp_path / "m.onnx", model, torch.randn(3, 6))
