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


def output(model, folder, **options):
    result = torchferry.convert(model, torch.ones(1), folder / "m.onnx", **options)
    return torchferry.load(result.files[0])(x=[1.0])["output"].item(), result


def test_two_repos_with_the_same_module_names(tmp_path):
    path = list(sys.path)
    for factor, name in (2, "build"), (3, "ready"):
        repo = make_repo(tmp_path / f"ünï côde {factor}", factor)
        assert output(f"{repo}/models/net.py:{name}", tmp_path)[0] == factor
    assert output("models.net:build", tmp_path, paths=[repo])[0] == 3
    assert sys.path == path and "models.net" not in sys.modules


def test_all_arguments_are_shown_and_a_stray_one_is_named(tmp_path):
    value, result = output(f"{make_repo(tmp_path, 2)}/models/net.py:Net", tmp_path, args={"shift": 5, "gian": 2})
    assert value == 7 and "Net(shift=5, gain=1, gian=2)" in result.notes[0] and "'gian'" in result.warnings[0]


@pytest.mark.parametrize(
    ("name", "words"), [(":Nett", "Did you mean 'Net'"), (":Net", "--arg shift="), ("", "Say which model")]
)
def test_a_wrong_model_string(tmp_path, name, words):
    with pytest.raises(UsageError, match=words):
        output(f"{make_repo(tmp_path, 2)}/models/net.py{name}", tmp_path)


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 1)

    def forward(self, x):
        return self.conv(x).view(x.size(0), -1) / x.size(2)


SAVERS = {
    "scripted.pt": lambda model, x, path: torch.jit._script.script(model).save(path),
    "traced.pt": lambda model, x, path: torch.jit._trace.trace(model, x).save(path),
    "exported.pt2": lambda model, x, path: torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)),
        path,
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_saved_programs_keep_their_axes_dynamic(tmp_path, name):
    model, x = Flat().eval(), torch.randn(2, 2, 5)
    SAVERS[name](model, x, str(tmp_path / name))
    result = torchferry.convert(
        tmp_path / name, None if "pt2" in name else x, tmp_path / "m.onnx", dynamic={"x": {0: "n", 2: "t"}}
    )
    assert_matches(result.files[0], model, torch.randn(3, 2, 9))


def test_a_whole_model_needs_trust_only_for_its_own_classes(tmp_path, monkeypatch):
    layers = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    torch.save(layers, tmp_path / "layers.pt")
    assert_matches(
        torchferry.convert(tmp_path / "layers.pt", torch.ones(1), tmp_path / "m.onnx").files[0], layers, torch.randn(1)
    )
    monkeypatch.setitem(sys.modules, __name__, sys.modules[__name__])
    torch.save(Flat(), tmp_path / "own.pt")
    with pytest.raises(UsageError, match="--trust-pickle"):
        torchferry.convert(tmp_path / "own.pt", torch.ones(1, 2, 3), tmp_path / "m.onnx")
    assert torchferry.convert(tmp_path / "own.pt", torch.ones(1, 2, 3), tmp_path / "m.onnx", trust_pickle=True).verified


def test_torchvision_by_name(tmp_path):
    result = torchferry.convert(
        "torchvision:squeezenet1_1", None, tmp_path / "m.onnx", args={"pretrained": False, "num_classes": 7}
    )
    assert result.outputs[0]["shape"] == [1, 7]


def test_input_specs():
    texts = ["a=1x3", "b=2x4:int64", "c=5:float32", "d=[0.1]", "e=tensor:3", "f=3", "g=True", "h=None"]
    values = parsers.inputs(texts)[1]
    described = [
        (value.shape, value.dtype.name) if isinstance(value, np.ndarray) else value for value in values.values()
    ]
    assert described == [
        ((1, 3), "float32"),
        ((2, 4), "int64"),
        ((5,), "float32"),
        ((1,), "float32"),
        ((), "int64"),
        3,
        True,
        None,
    ]


def test_constructor_arguments():
    values = parsers.arguments(["a=[1, 2]", "b=relu", "c:=argparse.Namespace(n=os.path.basename('x/y'))"])
    assert values["a"] == [1, 2] and values["b"] == "relu" and values["c"].n == "y"


@given(st.text("0123x:=[],.- tensorfla_N\0'", max_size=9))
def test_a_spec_is_read_or_refused(text):
    for parse in (parsers.inputs, parsers.dynamic, parsers.ranges):
        try:
            assert parse([f"x={text}"])
        except UsageError as error:
            assert error.message


@pytest.mark.parametrize("name", ["net.PY", "net.v2.py", "random.py"])
def test_a_file_that_import_cannot_name(tmp_path, name):
    (tmp_path / name).write_bytes("\ufeffimport torch  # Größe\r\nNet = torch.nn.Tanh\r\n".encode())
    assert_matches(
        torchferry.convert(f"{tmp_path / name}:Net", torch.ones(2), tmp_path / "m.onnx").files[0],
        nn.Tanh(),
        torch.randn(2),
    )
