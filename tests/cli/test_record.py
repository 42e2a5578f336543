import numpy as np
import onnx
import torch
from helpers import command_json, run_file, write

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


def record(folder, script, *options):
    write(folder, {"script.py": MODELS + script})
    return command_json("record", "-o", "m.onnx", *options, "--", "script.py", "--size", "6", cwd=folder)


def test_an_inference_script_that_never_ends(tmp_path):
    script = """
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
    status, report = record(tmp_path, script)
    assert status == 0 and [port["shape"] for port in report["inputs"]] == [[1, 3, "height", 5]] * 2
    assert "--module" in " ".join(report["notes"]) and "call 2 of the script" in [
        check["probe"] for check in report["checks"]
    ]
    frame, expected = torch.load(tmp_path / "seen.pt")
    np.testing.assert_allclose(run_file(tmp_path / "m.onnx", frame, frame * 3)[0], expected, atol=1e-5)
    status, report = record(tmp_path, script, "--module", "body.0")
    assert status == 0 and [port["name"] for port in report["inputs"]] == ["input"]


def test_train_mode_needs_a_choice(tmp_path):
    script = """
    x = torch.rand(1, 3, 6, 6)
    model(x, x)
    """
    status, report = record(tmp_path, script)
    assert status == 1 and "--norm-stats" in report["error"]["hint"]
    for choice, is_normalised in ("input", True), ("running", False):
        assert record(tmp_path, script, "--norm-stats", choice)[0] == 0
        [features] = run_file(tmp_path / "m.onnx", torch.rand(1, 3, 6, 6), torch.zeros(1, 3, 6, 6))
        assert np.allclose(features.std((0, 2, 3)), 1, atol=1e-2) == is_normalised


def test_an_old_export_script(tmp_path):
    script = """
    x = torch.rand(1, 3, 6, 6)
    axes = {"a": {0: "n"}, "b": {0: "n"}, "c": {0: "n"}}
    names = {"input_names": ["a", "b"], "output_names": ["c"]}
    torch.onnx._export(model, (x, x), "theirs.onnx", **names, dynamic_axes=axes, opset_version=19)
    """
    status, report = record(tmp_path, script)
    assert status == 0 and report["outputs"] == [{"name": "c", "shape": ["n", 8, 6, 6], "dtype": "float32"}]
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 19 and not (tmp_path / "theirs.onnx").exists()


def test_a_script_that_fails_first(tmp_path):
    status, report = record(tmp_path, "\n    open('no such image.png')\n")
    assert status == 2 and "no such image.png" in report["error"]["message"] and "script.py" in report["error"]["where"]
