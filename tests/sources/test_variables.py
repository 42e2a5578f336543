"""`--variable` makes an input of a Python number, and `str:` gives a string."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import command_json, run_file, write

import torchferry
from torchferry.core.errors import UsageError
from torchferry.options import parsers


class Rescale(torch.nn.Module):
    def forward(self, x, ratio: float = 1):
        if ratio != 1:
            return F.interpolate(x, scale_factor=ratio, mode="bilinear") + 1
        return x


class Settings(torch.nn.Module):
    def forward(self, x, settings, negate=False):
        for _ in range(settings["steps"]):
            x = x * settings["gain"] + 1
        if type(settings["gain"]) is not float:
            return x * 0
        return -x if negate else x


def test_a_float_with_a_default_decides_a_branch_and_a_size(tmp_path):
    dynamic = {"x": {2: "height", 3: "width"}}
    result = torchferry.convert(
        Rescale(), torch.rand(1, 2, 8, 8), tmp_path / "m.onnx", dynamic=dynamic, variables=["ratio"]
    )
    assert result.inputs[1] == {"name": "ratio", "shape": [], "dtype": "float32"}
    assert not result.warnings
    x = torch.rand(1, 2, 13, 20)
    for ratio in map(np.float32, (1, 0.25, 0.4, 1.7)):
        np.testing.assert_allclose(run_file(result.files[0], x, ratio)[0], Rescale()(x, float(ratio)), atol=1e-5)


def test_a_state_whose_size_follows_the_variable(tmp_path):
    class Recurrent(Rescale):
        def forward(self, x, state, ratio):
            return torch.cat([super().forward(x, ratio), state], 1)

    example = (torch.rand(1, 1, 8, 8), torch.rand(1, 1, 4, 4), 0.5)
    dynamic = {"x": {2: "side", 3: "side"}, "state": {2: "small", 3: "small"}}
    sample = {"x": torch.rand(1, 1, 2, 2), "state": torch.rand(1, 1, 2, 2), "ratio": np.float32(1)}
    options = {"dynamic": dynamic, "variables": ["ratio"], "samples": [sample]}
    result = torchferry.convert(Recurrent(), example, tmp_path / "m.onnx", **options)
    assert result.valid_for == []
    assert not any("no limit was found" in warning or "Give a sample with" in warning for warning in result.warnings)
    for ratio, small in [(1, 12), (0.25, 3)]:
        inputs = (torch.rand(1, 1, 12, 12), torch.rand(1, 1, small, small))
        [got] = run_file(result.files[0], *inputs, np.float32(ratio))
        np.testing.assert_allclose(got, Recurrent()(*inputs, ratio), atol=1e-5)


def test_a_float64_scalar_gives_a_float64_input(tmp_path):
    x = torch.rand(1, 2, 80, 80)
    result = torchferry.convert(Rescale(), (x, np.float64(0.5)), tmp_path / "m.onnx", variables=["ratio"])
    np.testing.assert_allclose(run_file(result.files[0], x, 0.35)[0], Rescale()(x, 0.35), atol=1e-4)


def test_a_float_stays_float64_where_rounding_changes_the_example(tmp_path):
    x = torch.rand(1, 2, 80, 80)  # 80 * 0.35 is 28, but just below that in float32
    result = torchferry.convert(Rescale(), (x, 0.35), tmp_path / "m.onnx", variables=["ratio"])
    np.testing.assert_allclose(run_file(result.files[0], x, 0.35)[0], Rescale()(x, 0.35), atol=1e-4)


def test_numbers_in_a_container_and_a_bool(tmp_path):
    x = torch.rand(3)
    example = (x, {"steps": 2, "gain": 0.5})
    samples = [(x, {"steps": 1, "gain": 2})]
    names = ["steps", "gain", "negate"]
    result = torchferry.convert(Settings(), example, tmp_path / "m.onnx", variables=names, samples=samples)
    assert example[1] == {"steps": 2, "gain": 0.5}
    with torchferry.load(result.files[0]) as loaded:
        for steps, gain, negate in [(0, 0.5, True), (5, -1.5, False)]:
            got = loaded(x=x, steps=steps, gain=gain, negate=negate)["output"]
            np.testing.assert_allclose(got, Settings()(x, {"steps": steps, "gain": gain}, negate), atol=1e-5)


def test_variables_as_settings_of_layers(tmp_path):
    class Layers(torch.nn.Module):
        def forward(self, x, factor=2, slope=0.5):
            x = F.interpolate(x, scale_factor=factor)
            return F.leaky_relu(x, slope) + F.elu(x, slope) + F.softplus(x, 2, slope)

    x = torch.randn(1, 2, 3, 4)
    result = torchferry.convert(Layers(), x, tmp_path / "m.onnx", variables=["factor", "slope"])
    [got] = run_file(result.files[0], x, np.int64(3), np.float32(1.5))
    np.testing.assert_allclose(got, Layers()(x, 3, 1.5), atol=1e-5)


def test_a_variable_that_python_needs_as_it_is_is_refused(tmp_path):
    class Lookup(torch.nn.Module):
        def forward(self, x, level=1):
            return x * len(str(level))

    with pytest.raises(torchferry.ConversionError, match="Leave out --variable level"):
        torchferry.convert(Lookup(), torch.rand(3), tmp_path / "m.onnx", variables=["level"])


@pytest.mark.parametrize("name", ["ration", "x"])
def test_a_variable_must_be_a_number_among_the_arguments(tmp_path, name):
    with pytest.raises(UsageError, match=f"--variable names '{name}'"):
        torchferry.convert(Rescale(), torch.rand(1, 2, 8, 8), tmp_path / "m.onnx", variables=[name])


def test_text_is_taken_as_it_is():
    assert parsers.inputs(["str:a=b", "mode=str:3", "prompt=str:"]) == (("a=b",), {"mode": "3", "prompt": ""})


def test_the_commands_take_the_options(tmp_path):
    script = """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x, gain, mode):
                return {"other": x.sum(), "y": x * gain if mode == "fast" else x, "top": x.max().item()}

        if __name__ == "__main__":
            net = Net()
            net(torch.rand(3), 0.5, "fast")
            net(torch.rand(3), 2.0, "fast")
    """
    write(tmp_path, {"net.py": script})
    options = ["--variable", "gain", "--keep-outputs", "y,top"]
    status, result = command_json("record", *options, "-o", "m.onnx", "--", "net.py", cwd=tmp_path)
    assert (status, result["warnings"]) == (0, [])
    assert run_file(tmp_path / "m.onnx", np.float32([1, 2, 3]), np.float32(4))[0].tolist() == [4, 8, 12]
    inputs = ["--input", "x=3:float32", "--input", "gain=0.1", "--input", "mode=str:fast", "--dtype", "float32"]
    status, result = command_json("verify", "m.onnx", "net.py:Net", *options, *inputs, cwd=tmp_path)
    assert (status, result["verified"]) == (0, True)


def test_a_variable_may_be_named_by_its_dotted_path(tmp_path):
    x = torch.randn(3)
    inputs = {"x": x, "settings.steps": 2, "settings.gain": 0.5}
    result = torchferry.convert(Settings(), inputs, tmp_path / "m.onnx", variables=["settings.gain"])
    [output] = run_file(result.files[0], x, np.float32(3))
    np.testing.assert_allclose(output, Settings()(x, {"steps": 2, "gain": 3.0}), atol=1e-5)


@pytest.mark.parametrize(
    ("parse", "text", "hint"),
    [
        (parsers.inputs, "mode=fast", "write str:fast"),
        (parsers.inputs, "flip=false", "Did you mean False?"),
        (parsers.inputs, "data.left[0]=1x3", "with dots"),
    ],
)
def test_a_likely_slip_gets_its_own_hint(parse, text, hint):
    with pytest.raises(UsageError) as error:
        parse([text])
    assert hint in error.value.hint


def test_the_order_of_a_norm_is_refused_with_the_way_out(tmp_path):
    class Normalize(torch.nn.Module):
        def forward(self, x, order=2.0):
            return F.normalize(x, order)

    with pytest.raises(torchferry.ConversionError, match="Leave out --variable order"):
        torchferry.convert(Normalize(), torch.rand(2, 3), tmp_path / "m.onnx", variables=["order"])
