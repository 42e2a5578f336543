import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import command, command_json, write
from PIL import Image

NET = """
    import os, warnings, torch

    class Net(torch.nn.Module):
        def __init__(self, width=2):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, width, 2, 2)

        def forward(self, x, sparse=False):
            print("noise"), os.write(1, b"noise"), warnings.warn("noise")
            if sparse:
                return x.to_sparse().sum()
            return {"[bold]map": self.conv(x)}
"""
BASE = ("net.py:Net", "--input", "x=1x3x8x8", "--dynamic", "x=batch,_,height", "-o", "m.onnx")


@pytest.fixture
def repo(tmp_path):
    write(tmp_path, {"net.py": NET})
    return tmp_path


def test_convert_then_verify(repo):
    for name in ("a.pth", "b.pth"):
        torch.save(
            {f"module.conv.{key}": value for key, value in torch.nn.Conv2d(3, 4, 2).state_dict().items()}, repo / name
        )
    Image.new("L", (8, 6), 99).save(repo / "grey.PNG")
    np.savez(repo / "sample.npz", x=np.ones((2, 3, 4, 8), np.float32))
    options = ("--arg", "width=4", "--sample", "sample.npz", "--weights")
    done = command("convert", *BASE, *options, "a.pth", cwd=repo)
    assert done.returncode == 0 and "noise" not in done.stdout + done.stderr and "Recording" in done.stderr
    for words in (
        "Verified: m.onnx",
        "[batch, 3, height, 8]",
        "height is at least 2",
        "largest error",
        "Net(width=4)",
        "'module.'",
    ):
        assert words in done.stdout
    status, report = command_json(
        "verify", "m.onnx", "net.py:Net", "--input", "x=grey.PNG", *options, "a.pth", cwd=repo
    )
    assert status == 0 and report["verified"] is True and "sample 1" in [check["probe"] for check in report["checks"]]
    assert {"files", "inputs", "outputs", "valid_for", "repairs", "warnings"} <= report.keys()
    status, report = command_json(
        "verify", "m.onnx", "net.py:Net", "--input", "x=grey.PNG", *options, "b.pth", cwd=repo
    )
    assert status == 1 and "does not match" in report["error"]["message"]


@pytest.mark.parametrize(
    ("words", "status", "part", "text"),
    [
        (("--input", "sparse=True"), 1, "where", "net.py:12"),
        (("--dynamic", "xx=batch"), 2, "hint", "Did you mean 'x'"),
        (("--weights", "net.py"), 2, "message", "net.py"),
        (("--no-such-option",), 2, "message", "--no-such-option"),
    ],
)
def test_failures(repo, words, status, part, text):
    got, report = command_json("convert", *BASE, *words, cwd=repo)
    assert got == status and text in report["error"][part] and not (repo / "m.onnx").exists()


def test_help_does_not_import_torch():
    for words in ([], ["convert"], ["record"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "torchferry", *words, "--help"], capture_output=True, text=True
        )
        assert "Usage" in done.stdout and "torch" not in [
            line.split("|")[-1].strip() for line in done.stderr.splitlines()
        ]


def test_a_round_trip_through_numpy_in_a_process_that_has_imported_nothing_else(tmp_path):
    body = "torch.from_numpy(np.clip(x.numpy(), 0, 0.5))"
    write(
        tmp_path,
        {"net.py": f"import numpy as np, torch\nclass Net(torch.nn.Module):\n def forward(self, x): return {body}"},
    )
    assert command_json("convert", *BASE, cwd=tmp_path)[1]["verified"]
