"""`torchferry record`: converting the model that somebody's script builds and calls."""

import numpy as np
import onnx
import pytest
import torch
from helpers import command_json, run_file, write

from torchferry.core.diagnostics import Diagnostics
from torchferry.jobs import record as record_job
from torchferry.options.groups import OutputOptions, Request

#: The start of every script. It builds a small model beside the one that matters, and asks for a GPU.
MODELS = """
    import sys, torch
    import matplotlib.pyplot as plt
    from torch import nn

    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout())

        def forward(self, now, before):
            return self.body(now - 0.5 * before)

    torch.manual_seed(0)
    small, model = nn.Linear(2, 2), Tracker().cuda()
"""
ENDLESS_INFERENCE = """
    model.eval()
    plt.figure(), plt.show()
    step = 0
    while True:
        step += 1
        small(torch.ones(2))
        frame = torch.rand(1, 3, int(sys.argv[2]) + step % 3, 5, device="cuda")
        model.forward(frame, frame)
        torch.save([frame, model(frame, frame * 3).detach()], "seen.pt") if step == 1 else None
"""
CALL_IN_TRAIN_MODE = """
    x = torch.rand(1, 3, 6, 6)
    model(x, x)
"""
OLD_EXPORT = """
    x = torch.rand(1, 3, 6, 6)
    axes = {"a": {0: "n"}, "b": {0: "n"}, "c": {0: "n"}}
    names = {"input_names": ["a", "b"], "output_names": ["c"]}
    torch.onnx._export(model, (x, x), "theirs.onnx", **names, dynamic_axes=axes, opset_version=19)
"""
MISSING_IMAGE = """
    open('no such image.png')
"""


def record(folder, script, *options):
    write(folder, {"script.py": MODELS + script})
    return command_json("record", "-o", "m.onnx", *options, "--", "script.py", "--size", "6", cwd=folder)


def test_a_script_that_never_ends_gives_its_main_model_with_the_axes_that_varied(tmp_path):
    status, report = record(tmp_path, ENDLESS_INFERENCE)
    assert status == 0
    assert [port["shape"] for port in report["inputs"]] == [[1, 3, "height", 5]] * 2
    assert "--module" in " ".join(report["notes"])
    assert "call 2 of the script" in [check["probe"] for check in report["checks"]]

    frame, expected = torch.load(tmp_path / "seen.pt")
    [actual] = run_file(tmp_path / "m.onnx", frame, frame * 3)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_submodule_can_be_chosen(tmp_path):
    status, report = record(tmp_path, ENDLESS_INFERENCE, "--module", "body.0")
    assert status == 0
    assert [port["name"] for port in report["inputs"]] == ["input"]


def test_a_model_in_train_mode_is_refused_until_its_statistics_are_chosen(tmp_path):
    status, report = record(tmp_path, CALL_IN_TRAIN_MODE)
    assert status == 1
    assert "--norm-stats" in report["error"]["hint"]


@pytest.mark.parametrize(("choice", "is_normalized"), [("input", True), ("running", False)])
def test_the_file_normalizes_by_the_chosen_statistics(tmp_path, choice, is_normalized):
    status, _ = record(tmp_path, CALL_IN_TRAIN_MODE, "--norm-stats", choice)
    assert status == 0
    [features] = run_file(tmp_path / "m.onnx", torch.rand(1, 3, 6, 6), torch.zeros(1, 3, 6, 6))
    assert np.allclose(features.std((0, 2, 3)), 1, atol=1e-2) == is_normalized


def test_an_old_export_script_gives_the_names_the_axes_and_the_opset(tmp_path):
    status, report = record(tmp_path, OLD_EXPORT)
    assert status == 0
    assert report["outputs"] == [{"name": "c", "shape": ["n", 8, 6, 6], "dtype": "float32"}]
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 19
    assert not (tmp_path / "theirs.onnx").exists()


def test_an_empty_option_goes_before_the_scripts(tmp_path):
    script = """
        import torch
        torch.onnx.export(torch.nn.ReLU(), (torch.ones(2, 3),), "theirs.onnx", dynamic_axes={"input": {0: "n"}})
    """
    write(tmp_path, {"script.py": script})
    request = Request.from_keywords(dynamic={})
    request.output = OutputOptions(tmp_path / "m.onnx")
    result = record_job.run([str(tmp_path / "script.py")], request, Diagnostics())
    assert result.inputs[0]["shape"] == [2, 3]


def test_a_script_that_fails_before_any_call_is_a_usage_error_with_its_line(tmp_path):
    status, report = record(tmp_path, MISSING_IMAGE)
    assert status == 2
    assert "no such image.png" in report["error"]["message"]
    assert "script.py" in report["error"]["where"]
