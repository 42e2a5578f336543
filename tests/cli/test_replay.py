"""`torchferry replay`: the user's own script, with a file answering its model's calls."""

import json

import pytest
import torch
from helpers import command, command_json, write

import torchferry

MODELS = """
    import collections, dataclasses
    import torch
    from torch import nn

    Pair = collections.namedtuple("Pair", "low high")

    @dataclasses.dataclass(frozen=True)
    class Output:
        image: torch.Tensor
        extra: dict

    class Net(nn.Module):
        runs = 0

        def __init__(self, seed=0):
            super().__init__()
            torch.manual_seed(seed)
            self.conv = nn.Conv2d(3, 2, 3)
            self.register_forward_pre_hook(lambda _, args: (args[0] * 2, *args[1:]))
            self.eval()

        def forward(self, x, shift=0):
            Net.runs += 1
            y = self.conv(x) + shift
            extra = {"pair": Pair(y.min(), y.max()), "best": y.flatten(1).max(1), "none": None, "rows": x.shape[2]}
            return [Output(y, extra)]

    def chain(seed, width):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, width), nn.Tanh()).eval()
"""
START = """
    import sys, torch
    from models import *
    x = torch.linspace(-1, 1, 3 * 8 * 6).reshape(1, 3, 8, 6)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    write(folder, {"models.py": MODELS})
    options = {"dynamic": {"x": {2: "height"}}, "ranges": {"height": (4, 16)}}
    torchferry.convert(f"{folder}/models.py:Net", torch.randn(1, 3, 8, 6), folder / "m.onnx", **options)
    return folder


def replay(folder, script, *options, file="m.onnx"):
    write(folder, {"script.py": START + script})
    return command_json("replay", file, *options, "--", "script.py", cwd=folder)


CONTAINERS = """
    model = Net()
    [output] = model(x, shift=0)
    assert Net.runs == RUNS
    assert type(output) is Output and type(output.extra["pair"]) is Pair and output.extra["none"] is None
    assert output.extra["best"].indices.dtype == torch.int64
    torch.testing.assert_close(output.image, torch.conv2d(x * 2, model.conv.weight, model.conv.bias), atol=1e-5, rtol=0)
    print("metric", float(output.image.sum()))
"""


def test_results_come_back_in_the_models_containers_and_the_script_is_heard(folder):
    write(folder, {"script.py": START + CONTAINERS.replace("RUNS", "1")})
    done = command("replay", "m.onnx", "--", "script.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("metric") < done.stdout.index("Served 1 call, with a largest error of")

    done = command("replay", "m.onnx", "--json", "--", "script.py", cwd=folder)
    report = json.loads(done.stdout)
    assert "metric" in done.stderr
    assert (report["calls"], report["script_status"], report["warnings"]) == (1, 0, [])
    assert report["max_abs_error"] < 1e-5


def test_without_comparing_pytorch_does_not_run(folder):
    status, report = replay(folder, CONTAINERS.replace("RUNS", "0"), "--no-compare")
    assert (status, report["calls"], report["max_abs_error"]) == (0, 1, None)
    assert "['rows']" in " ".join(report["warnings"])


def test_a_file_made_from_that_file_serves_it_too_with_its_channels_last(folder):
    torchferry.convert(folder / "m.onnx", None, folder / "m.tflite", channels_last=True)
    status, report = replay(folder, CONTAINERS.replace("RUNS", "1"), file="m.tflite")
    assert (status, report["calls"]) == (0, 1)


@pytest.mark.parametrize("model", ["torch.compile(Net())", "torch.nn.DataParallel(Net())", "copy.deepcopy(Net())"])
def test_a_wrapped_or_copied_model_is_served(folder, model):
    status, report = replay(folder, f"    import copy\n    {model}(x)")
    assert (status, report["calls"], report["warnings"]) == (0, 1, [])


def test_weights_that_change_are_a_warning_and_the_file_answers_with_its_own(folder):
    script = """
    model = Net()
    before = model(x)[0].image
    model.load_state_dict(Net(seed=1).state_dict())
    assert torch.equal(model(x)[0].image, before)
    """
    status, report = replay(folder, script)
    assert (status, report["calls"]) == (0, 2)
    assert "weights" in " ".join(report["warnings"])
    assert report["max_abs_error"] > 0.1


def test_a_file_does_not_answer_for_another_model_of_its_class(folder):
    script = """
    teacher, student = Net(seed=1), Net()
    assert not torch.allclose(teacher(x)[0].image, student(x)[0].image)
    """
    status, report = replay(folder, script)
    assert (status, report["calls"]) == (0, 1)
    assert "ran in PyTorch" in " ".join(report["warnings"])


@pytest.mark.parametrize(
    ("model", "calls"), [("chain(0, 4)", 1), ("torch.jit.script(chain(0, 4))", 1), ("chain(0, 5)", 0)]
)
def test_a_sequential_is_known_by_its_layers(folder, model, calls):
    torchferry.convert(f"{folder}/models.py:chain", torch.ones(1, 3), folder / "c.onnx", args={"seed": 0, "width": 4})
    status, report = replay(folder, f"    {model}(torch.ones(1, 3))", file="c.onnx")
    assert (status, report["calls"]) == (1 - calls, calls)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Net()(torch.zeros(1, 3, 17, 6))", "height=17"),
        ("Net()(torch.zeros(1, 3, 8, 7))", "axis 3 of 'x' is fixed at 6"),
        ("Net()(x, shift=2)", "'shift' as its default, and this call passes 2"),
        ("Net()(x, shift=x.sum())", "tensors at x, shift"),
        ("Net()(x.long())", "as float32"),
        ("Net().conv(x)", "never reached"),
    ],
)
def test_a_call_that_no_file_serves_fails_even_if_the_script_catches_everything(folder, call, message):
    status, report = replay(folder, f"    try: {call}\n    except BaseException: pass")
    assert (status, report["calls"], report["script_status"]) == (1, 0, 0)
    assert message in report["error"]["message"]


def test_a_number_that_the_file_does_not_compute_cannot_be_used_once_it_varies(folder):
    script = """
    [output] = Net()(torch.zeros(1, 3, 9, 6))
    print(output.extra["rows"] + 1)
    """
    status, report = replay(folder, script)
    assert status == 1
    assert "--keep-outputs" in report["error"]["hint"]
    assert "script.py" in report["error"]["where"]


@pytest.mark.parametrize(("ending", "script_status"), [("sys.exit(3)", 3), ("1 / 0", 1)])
def test_a_script_that_fails_is_reported_with_its_status(folder, ending, script_status):
    write(folder, {"script.py": f"{START}    Net()(x)\n    {ending}"})
    done = command("replay", "m.onnx", "--json", "--", "script.py", cwd=folder)
    report = json.loads(done.stdout)
    assert (done.returncode, report["calls"], report["script_status"]) == (1, 1, script_status)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"version": 1, "files": [{"file": "../m.onnx"}]}, "not the name of a file"),
        ([], "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_a_usage_error(folder, stored, message):
    write(folder, {"files/manifest.json": json.dumps(stored)})
    status, report = replay(folder, "", file="files")
    assert status == 2
    assert message in report["error"]["message"]


def test_a_file_that_stands_for_no_call_is_a_usage_error(folder):
    torchferry.convert(torch.tanh, torch.ones(2), folder / "function.onnx")
    status, report = replay(folder, "", file="function.onnx")
    assert status == 2
    assert "which call" in report["error"]["message"]
