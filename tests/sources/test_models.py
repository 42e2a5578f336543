"""Models are loaded from source files, saved programs and hubs; their arguments and inputs are parsed from text."""

import sys

import numpy as np
import pytest
import torch
from helpers import assert_matches, write
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchferry
from torchferry.core.errors import UsageError
from torchferry.options import parsers

REPO = {
    "repo/utils/numbers.py": "FACTOR = {factor}",
    "repo/models/parts.py": "from utils.numbers import FACTOR",
    "repo/models/net.py": """
        import torch
        from .parts import FACTOR

        class Net(torch.nn.Module):
            def __init__(self, shift, gain=1, **rest):
                super().__init__()
                self.shift = shift

            def forward(self, x):
                return x * FACTOR + self.shift

        def build():
            return Net(0)

        ready = Net(0)
    """,
}


def make_repo(folder, factor):
    write(folder, {name: text.replace("{factor}", str(factor)) for name, text in REPO.items()})
    return folder / "repo"


def convert(model, folder, **options):
    return torchferry.convert(model, torch.ones(1), folder / "m.onnx", **options)


def output_at_one(result):
    """What the converted Net gives for x = 1, which is FACTOR + shift."""
    return torchferry.load(result.files[0])(x=[1.0])["output"].item()


def test_two_repos_with_the_same_module_names_stay_apart(tmp_path):
    path_before = list(sys.path)
    doubling = make_repo(tmp_path / "ünï côde 2", factor=2)
    tripling = make_repo(tmp_path / "ünï côde 3", factor=3)
    assert output_at_one(convert(f"{doubling}/models/net.py:build", tmp_path)) == 2
    assert output_at_one(convert(f"{tripling}/models/net.py:ready", tmp_path)) == 3
    assert output_at_one(convert("models.net:build", tmp_path, paths=[tripling])) == 3
    assert sys.path == path_before
    assert "models.net" not in sys.modules


def test_all_constructor_arguments_are_shown_and_a_stray_one_is_named(tmp_path):
    repo = make_repo(tmp_path, factor=2)
    result = convert(f"{repo}/models/net.py:Net", tmp_path, args={"shift": 5, "gian": 2})
    assert output_at_one(result) == 7
    assert "Net(shift=5, gain=1, gian=2)" in result.notes[0]
    assert "'gian'" in result.warnings[0]


@pytest.mark.parametrize(
    ("suffix", "message"), [(":Nett", "Did you mean 'Net'"), (":Net", "--arg shift="), ("", "Say which model")]
)
def test_a_wrong_model_string_says_how_to_mend_it(tmp_path, suffix, message):
    repo = make_repo(tmp_path, factor=2)
    with pytest.raises(UsageError, match=message):
        convert(f"{repo}/models/net.py{suffix}", tmp_path)


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 1)

    def forward(self, x):
        return self.conv(x).view(x.size(0), -1) / x.size(2)


def save_scripted(model, x, path):
    torch.jit._script.script(model).save(path)


def save_traced(model, x, path):
    torch.jit._trace.trace(model, x).save(path)


def save_exported(model, x, path):
    axes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=(axes,)), path)


SAVERS = {"scripted.pt": save_scripted, "traced.pt": save_traced, "exported.pt2": save_exported}


@pytest.mark.parametrize("name", SAVERS)
def test_saved_programs_keep_their_axes_dynamic(tmp_path, name):
    model = Flat().eval()
    x = torch.randn(2, 2, 5)
    path = tmp_path / name
    SAVERS[name](model, x, str(path))
    example = None if path.suffix == ".pt2" else x  # an exported program holds its own example
    result = torchferry.convert(path, example, tmp_path / "m.onnx", dynamic={"x": {0: "n", 2: "t"}})
    assert_matches(result.files[0], model, torch.randn(3, 2, 9))


def test_a_pickled_model_of_torchs_own_layers_needs_no_trust(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    torch.save(model, tmp_path / "layers.pt")
    result = convert(tmp_path / "layers.pt", tmp_path)
    assert_matches(result.files[0], model, torch.randn(1))


def test_a_pickled_model_of_a_users_class_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, sys.modules[__name__])
    path = tmp_path / "own.pt"
    torch.save(Flat(), path)
    with pytest.raises(UsageError, match="--trust-pickle"):
        torchferry.convert(path, torch.ones(1, 2, 3), tmp_path / "m.onnx")
    assert torchferry.convert(path, torch.ones(1, 2, 3), tmp_path / "m.onnx", trust_pickle=True).verified


def test_a_torchvision_model_is_built_by_name_with_arguments(tmp_path):
    args = {"pretrained": False, "num_classes": 7}
    result = torchferry.convert("torchvision:squeezenet1_1", None, tmp_path / "m.onnx", args=args)
    assert result.outputs[0]["shape"] == [1, 7]


@pytest.mark.parametrize(
    ("spec", "shape", "dtype"),
    [
        ("1x3", (1, 3), "float32"),
        ("2x4:int64", (2, 4), "int64"),
        ("5:float32", (5,), "float32"),
        ("[0.1]", (1,), "float32"),
        ("tensor:3", (), "int64"),
    ],
)
def test_an_input_spec_gives_an_array(spec, shape, dtype):
    _, named = parsers.inputs([f"x={spec}"])
    assert isinstance(named["x"], np.ndarray)
    assert named["x"].shape == shape
    assert named["x"].dtype.name == dtype


def test_a_scalar_input_spec_stays_a_python_value():
    _, named = parsers.inputs(["count=3", "flag=True", "mask=None"])
    assert list(named.values()) == [3, True, None]
    assert not any(isinstance(value, np.ndarray) for value in named.values())


def test_a_constructor_argument_is_a_literal_a_string_or_an_expression():
    values = parsers.arguments(["a=[1, 2]", "b=relu", "c:=argparse.Namespace(n=os.path.basename('x/y'))"])
    assert values["a"] == [1, 2]
    assert values["b"] == "relu"
    assert values["c"].n == "y"


@given(st.text("0123x:=[],.- tensorfla_N\0'", max_size=9))
def test_any_spec_is_parsed_or_refused(text):
    for parse in (parsers.inputs, parsers.dynamic, parsers.ranges):
        try:
            assert parse([f"x={text}"])
        except UsageError as error:
            assert error.message


@pytest.mark.parametrize("name", ["net.PY", "net.v2.py", "random.py"])
def test_a_file_that_an_import_statement_cannot_name_is_loaded(tmp_path, name):
    path = tmp_path / name
    path.write_bytes("\ufeffimport torch  # Größe\r\nNet = torch.nn.Tanh\r\n".encode())
    result = torchferry.convert(f"{path}:Net", torch.ones(2), tmp_path / "m.onnx")
    assert_matches(result.files[0], nn.Tanh(), torch.randn(2))
