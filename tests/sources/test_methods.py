"""Converting something other than `forward`: a method, a submodule or a plain function, alone or several together."""

import functools

import numpy as np
import onnx
import pytest
import torch
from helpers import command, command_json, run_file, write
from torch import nn

import torchferry


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.up = nn.Linear(3, 50)

    def encode(self, x):
        return self.down(x).tanh()

    def decode(self, z, scale=1.0):
        return self.up(z) * scale

    def to_sparse(self, z):
        return z.to_sparse()

    def forward(self, x):
        return self.decode(self.encode(x))


class SkipConnection(nn.Module):
    def __init__(self):
        super().__init__()
        self.skip = torch.zeros(2, 3)

    def encode(self, x):
        self.skip = x + 1
        return x * 2

    def decode(self, z):
        return z + self.skip

    def negate(self, z):
        return -z


class Predictor:
    def __init__(self, model):
        self.model = model

    def predict(self, x):
        return self.model.encode(x) + 1


def assert_computes(path, function, *inputs):
    [actual] = run_file(path, *inputs)
    with torch.no_grad():
        np.testing.assert_allclose(actual, function(*inputs), atol=1e-5)


def weight_count(path):
    return sum(np.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer)


ENTRY_POINTS = {
    "a bound method": lambda model: model.encode,
    "a closure": lambda model: lambda x: model.encode(x) * 2,
    "a partial": lambda model: functools.partial(Autoencoder.encode, model),
    "a method of a plain object": lambda model: Predictor(model).predict,
    "a builtin": lambda _: torch.tanh,
}


@pytest.mark.parametrize("kind", ENTRY_POINTS)
def test_a_callable_is_converted_in_eval_mode_and_its_module_is_left_in_train_mode(tmp_path, kind):
    model = Autoencoder()
    function = ENTRY_POINTS[kind](model)
    assert torchferry.convert(function, torch.randn(2, 8), tmp_path / "m.onnx").verified
    assert all(layer.training for layer in model.modules())
    model.eval()
    assert_computes(tmp_path / "m.onnx", function, torch.randn(2, 8))


def test_a_dotted_name_reaches_a_submodule(tmp_path):
    model = nn.DataParallel(Autoencoder())
    torchferry.convert(model, torch.randn(2, 8), tmp_path / "m.onnx", method="down.0")
    assert_computes(tmp_path / "m.onnx", model.module.down[0], torch.randn(2, 8))


def test_a_function_that_returns_a_module_stays_a_factory(tmp_path):
    def make(width):
        return nn.Softmax(width)

    torchferry.convert(make, torch.randn(2, 3), tmp_path / "m.onnx", args={"width": 0})
    assert_computes(tmp_path / "m.onnx", nn.Softmax(0), torch.randn(2, 3))
    for example in (torch.randn(2, 3), {"x": torch.randn(2, 3)}, None):
        with pytest.raises(torchferry.ConversionError, match="--arg width=VALUE"):
            torchferry.convert(make, example, tmp_path / "m.onnx")


def test_each_file_holds_only_the_weights_that_it_uses(tmp_path):
    model = Autoencoder().eval()
    result = torchferry.convert(
        model,
        {"encode": torch.randn(2, 8), "decode.z": torch.randn(2, 3), "decode.scale": 2.0},
        tmp_path / "out",
        method=["encode", "decode"],
        dynamic={"encode": {"x": {0: "batch"}}, "z": {0: "rows"}},
        ranges={"rows": (1, 9)},
        variables=["scale"],
    )
    encoder, decoder = result.files
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["decode.onnx", "encode.onnx"]
    assert [limit["text"] for limit in result.valid_for] == ["decode: rows is between 1 and 9"]
    assert_computes(encoder, model.encode, torch.randn(5, 8))
    assert_computes(decoder, model.decode, torch.randn(4, 3), torch.tensor(3.0))
    assert weight_count(encoder) < 50 < weight_count(decoder) < 3 * 50 + 50 + 8 * 3


def test_a_refused_method_leaves_no_file_of_the_others(tmp_path):
    inputs = {"encode.x": torch.randn(2, 8), "to_sparse.z": torch.randn(2, 3)}
    with pytest.raises(torchferry.ConversionError, match=r"^to_sparse: "):
        torchferry.convert(Autoencoder(), inputs, tmp_path / "out", method=["encode", "to_sparse"])
    assert list(tmp_path.iterdir()) == []


def test_methods_that_share_state_are_refused(tmp_path):
    inputs = {"x": torch.randn(2, 3), "z": torch.randn(2, 3)}
    model = SkipConnection()
    with pytest.raises(torchferry.ConversionError, match=r"decode.*encode.*self\.skip"):
        torchferry.convert(model, inputs, tmp_path / "out", method=["encode", "decode"])
    assert torchferry.convert(model, inputs, tmp_path / "out", method=["encode", "negate"]).verified
    assert not model.skip.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "encod"}, "Did you mean 'encode'"),
        ({"method": "training"}, "no method or submodule but bool"),
        ({"method": ["encode", "encode"]}, "one name"),
        ({"method": ["encode", "decode"], "dynamic": {"y": [0]}}, "none of the files takes"),
        ({"method": ["encode", "decode"], "ranges": {"n": (1, 2)}}, "no file's dynamic axis"),
        ({"method": ["encode", "decode"], "output_names": ["a"]}, "encode.a"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, message):
    with pytest.raises(torchferry.ConversionError, match=message):
        torchferry.convert(Autoencoder(), {"encode.x": torch.randn(2, 8)}, tmp_path / "out", **options)


def test_a_missing_input_is_asked_for_under_its_files_name(tmp_path):
    inputs = {"encode.x": torch.randn(2, 8), "decode.scale": 2.0}
    with pytest.raises(torchferry.ConversionError, match=r"--input decode\.z=SHAPE"):
        torchferry.convert(Autoencoder(), inputs, tmp_path / "out", method=["encode", "decode"])


SOURCE = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Linear(4, 4)

        def twice(self, x):
            return self.body(self.body(x))

    def blend(a, b):
        return (a + b) / 2
"""


def test_the_command_writes_a_folder_whose_files_hold_the_same_random_weights(tmp_path):
    write(tmp_path, {"net.py": SOURCE})
    options = "--method body --method twice --input body.input=1x4 --input twice.x=1x4 -o out --report r.html"
    done = command("convert", "net.py:Net", *options.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Verified") == 2
    assert "twice.x" in (tmp_path / "r.html").read_text(encoding="utf-8")
    x = torch.randn(1, 4)
    [once] = run_file(tmp_path / "out/body.onnx", x)
    [twice] = run_file(tmp_path / "out/body.onnx", once)
    np.testing.assert_allclose(run_file(tmp_path / "out/twice.onnx", x)[0], twice, atol=1e-6)


def test_the_command_takes_a_plain_function(tmp_path):
    write(tmp_path, {"net.py": SOURCE})
    status, _ = command_json("convert", "net.py:blend", "--input=a=2x3", "--input=b=2x3", "-o", "m.onnx", cwd=tmp_path)
    assert status == 0
    assert_computes(tmp_path / "m.onnx", lambda a, b: (a + b) / 2, torch.randn(2, 3), torch.randn(2, 3))
