"""`torchferry convert` and `torchferry verify`: the summary, the JSON, and what a failure tells the user."""

import re
import shlex

import numpy as np
import pytest
import torch
from helpers import command, command_json, run_file, write
from PIL import Image

import torchferry

NOISY_NET = """
    import os, warnings, torch

    class Net(torch.nn.Module):
        def __init__(self, width=2):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, width, 2, 2)

        def forward(self, x, sparse=False):
            print("noise"), os.write(1, b"noise"), warnings.warn("noise")
            if sparse:
                return x.to_sparse().mul_(2).sum()
            return {"[bold]map": self.conv(x)}
"""
CONVERT_NET = ("net.py:Net", "--input", "x=1x3x8x8", "--dynamic", "x=batch,_,height", "-o", "m.onnx")
WIDE_NET = ("--arg", "width=4", "--sample", "sample.npz")


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    """A model's source, two different checkpoints as `DataParallel` saves them, an image and a sample."""
    folder = tmp_path_factory.mktemp("repo")
    write(folder, {"net.py": NOISY_NET})
    torch.manual_seed(0)
    for name in ("a.pth", "b.pth"):
        weights = torch.nn.Conv2d(3, 4, 2).state_dict()
        torch.save({f"module.conv.{key}": value for key, value in weights.items()}, folder / name)
    Image.new("L", (8, 6), 99).save(folder / "grey.PNG")
    np.savez(folder / "sample.npz", x=np.ones((2, 3, 4, 8), np.float32))
    return folder


@pytest.fixture(scope="module")
def conversion(repo):
    """The finished command that has written m.onnx from a.pth."""
    done = command("convert", *CONVERT_NET, *WIDE_NET, "--weights", "a.pth", cwd=repo)
    assert done.returncode == 0, done.stderr
    return done


def verify_against(repo, checkpoint):
    words = ("m.onnx", "net.py:Net", "--input", "x=grey.PNG", *WIDE_NET, "--weights", checkpoint)
    return command_json("verify", *words, cwd=repo)


def test_progress_is_shown_and_what_the_model_prints_is_not(conversion):
    assert "Capturing" in conversion.stderr
    assert "noise" not in conversion.stdout + conversion.stderr


@pytest.mark.parametrize(
    "text",
    ["Verified: m.onnx", "[batch, 3, height, 8]", "height is at least 2", "largest error", "Net(width=4)", "'module.'"],
)
def test_the_summary_says_what_was_built_and_written(conversion, text):
    assert text in conversion.stdout


def test_verify_passes_the_file_against_its_own_weights(repo, conversion):
    status, report = verify_against(repo, "a.pth")
    assert status == 0
    assert report["verified"] is True
    assert "sample 1" in [check["probe"] for check in report["checks"]]
    assert {"files", "inputs", "outputs", "valid_for", "repairs", "warnings"} <= report.keys()


def test_verify_fails_the_file_against_other_weights(repo, conversion):
    status, report = verify_against(repo, "b.pth")
    assert status == 1
    assert "does not match" in report["error"]["message"]


def test_the_largest_error_is_that_of_an_independent_run(tmp_path):
    """The sample is far larger than any made-up probe, so the largest absolute error is the sample's."""
    write(tmp_path, {"net.py": "import torch\ntorch.manual_seed(0)\nnet = torch.nn.Linear(300, 70)"})
    torch.manual_seed(0)
    model = torch.nn.Linear(300, 70)
    sample = 1e6 * torch.randn(5, 300)
    np.savez(tmp_path / "sample.npz", input=sample.numpy())

    done = command("convert", "net.py:net", "--input", "5x300", "--sample", "sample.npz", "-o", "m.onnx", cwd=tmp_path)

    line = re.search(r"largest error +(\S+) absolute, (\S+) relative, over \d+ probes: float32 rounding", done.stdout)
    assert line, done.stdout + done.stderr
    expected = model(sample).detach().numpy()
    [actual] = run_file(tmp_path / "m.onnx", sample)
    error = np.abs(actual - expected).max()
    # The line has two digits.
    assert float(line[1]) == pytest.approx(error, rel=0.06)
    assert 0.94 * error / np.abs(expected).max() <= float(line[2]) < 1e-5


@pytest.mark.parametrize(
    ("words", "expected_status", "field", "text"),
    [
        pytest.param(("--input", "sparse=True"), 1, "where", "net.py:12", id="unsupported operator"),
        pytest.param(("--dynamic", "xx=batch"), 2, "hint", "Did you mean 'x'", id="misspelt input"),
        pytest.param(("--weights", "net.py"), 2, "message", "net.py", id="not a checkpoint"),
        pytest.param(("--no-such-option",), 2, "message", "--no-such-option", id="unknown flag"),
    ],
)
def test_a_failure_is_explained_and_writes_no_file(tmp_path, words, expected_status, field, text):
    write(tmp_path, {"net.py": NOISY_NET})
    status, report = command_json("convert", *CONVERT_NET, *words, cwd=tmp_path)
    assert status == expected_status
    assert text in report["error"][field]
    assert not (tmp_path / "m.onnx").exists()


DENOISER = """
    import torch

    class Denoiser(torch.nn.Module):
        def __init__(self, channels, bias=True):
            super().__init__()
            self.conv = torch.nn.Conv2d(channels, channels, 1, bias=bias)

        def forward(self, image, sigma, gain=2):
            return self.conv(image) * sigma * gain
"""


@pytest.mark.parametrize(
    ("given", "signature", "missing"),
    [
        pytest.param(
            "--input image=1x3x3x3 --input sigma=1x3x3x3",
            "Denoiser(channels, bias=True)",
            "--arg channels=VALUE",
            id="constructor argument",
        ),
        pytest.param(
            "--arg channels=3 --input image=1x3x3x3",
            "forward(image, sigma, gain=2)",
            "--input sigma=SHAPE",
            id="one input",
        ),
    ],
)
def test_a_missing_argument_prints_the_signature_and_a_command_to_complete(tmp_path, given, signature, missing):
    write(tmp_path, {"my net.py": DENOISER})
    typed = f"torchferry convert 'my net.py:Denoiser' -o m.onnx {given}"

    done = command(*shlex.split(typed)[1:], cwd=tmp_path)

    assert done.returncode == 2
    assert signature in done.stderr
    suggested = done.stderr.partition("Complete this command:")[2].strip()
    assert suggested == f"{typed} {missing}"
    completed = suggested.replace("VALUE", "3").replace("SHAPE", "1x3x3x3")
    assert command(*shlex.split(completed)[1:], cwd=tmp_path).returncode == 0


def test_a_round_trip_through_numpy_converts_in_a_process_that_has_imported_nothing_else(tmp_path):
    source = """
        import numpy as np, torch

        class Net(torch.nn.Module):
            def forward(self, x):
                return torch.from_numpy(np.clip(x.numpy(), 0, 0.5))
    """
    write(tmp_path, {"net.py": source})
    _, report = command_json("convert", *CONVERT_NET, cwd=tmp_path, fresh=True)
    assert report["verified"]


def test_a_mismatch_says_which_model_was_compared(tmp_path):
    torchferry.convert(torch.nn.Softmax(dim=0), torch.rand(2, 3), tmp_path / "m.onnx")
    done = command("verify", tmp_path / "m.onnx", "torch.nn:Softmax", "--arg", "dim=1")
    assert done.returncode == 1
    assert "Model: Softmax(dim=1)." in done.stderr.partition("does not match")[2]
