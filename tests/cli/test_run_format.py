"""`run --format` takes a suffix in any case."""

import numpy as np
import torch
from helpers import command_json
from PIL import Image

import torchferry


def test_the_files_get_a_lower_case_suffix(tmp_path):
    torchferry.convert(torch.nn.Sigmoid(), torch.rand(1, 3, 8, 8), tmp_path / "m.onnx")
    (tmp_path / "in").mkdir()
    Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save(tmp_path / "in" / "a.jpg")
    status, _ = command_json("run", "m.onnx", "--input", "in", "-o", "out", "--format", "PNG", cwd=tmp_path)
    assert status == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.png"]
