"""Converts a model, and judges the file with ONNX Runtime and PyTorch alone."""

import json
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchferry
from torchferry.targets.caffe2 import runtime as caffe2_runtime

IMAGE = {"x": {0: "batch", 2: "height", 3: "width"}}
ROWS = {"x": {0: "batch", 1: "length"}}

_CAFFE2_PYTHON = caffe2_runtime.caffe2_runtime().command[0]
needs_caffe2 = pytest.mark.skipif(not shutil.which(_CAFFE2_PYTHON), reason="run `make caffe2`")


class Apply(torch.nn.Module):
    """A module made of a function, which gets the named layers as keyword arguments."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def run_file(path, *arrays):
    session = onnxruntime.InferenceSession(str(path))
    return session.run(
        None, {port.name: np.asarray(array) for port, array in zip(session.get_inputs(), arrays, strict=True)}
    )


def assert_matches(path, model, *inputs):
    got = run_file(path, *(tensor.clone() for tensor in inputs))
    with torch.no_grad():
        expected = [
            leaf for leaf in tree_leaves(model.eval()(*(tensor.clone() for tensor in inputs))) if torch.is_tensor(leaf)
        ]
    for array, tensor in zip(got, expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(array), tensor, rtol=1e-4, atol=2e-5)


def assert_loaded_matches(path, model, shapes):
    """For a file of any target."""
    with torchferry.load(path) as loaded, torch.no_grad():
        for x in map(torch.randn, shapes):
            for (name, got), expected in zip(loaded(x).items(), tree_leaves(model.eval()(x)), strict=True):
                torch.testing.assert_close(torch.from_numpy(got), expected, rtol=1e-4, atol=2e-5, msg=f"{name} differs")


def convert_right(folder, model, shapes, dynamic=None, **options):
    """Converts on the first shape, and checks the file on all of them."""
    model = model if isinstance(model, torch.nn.Module) else Apply(model)
    result = torchferry.convert(model, torch.randn(shapes[0]), folder / "model.onnx", dynamic=dynamic, **options)
    assert result.verified
    onnx.checker.check_model(result.files[0], full_check=True)
    for shape in shapes:
        assert_matches(result.files[0], model, torch.randn(shape))
    return result


def op_types(path):
    return [node.op_type for node in onnx.load(str(path)).graph.node]


def limits(result):
    return [limit["text"] for limit in result.valid_for]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")


def command(*words, cwd=None):
    return subprocess.run(
        [sys.executable, "-P", "-m", "torchferry", *map(str, words)], capture_output=True, text=True, cwd=cwd
    )


def command_json(name, *words, cwd=None):
    done = command(name, "--json", *words, cwd=cwd)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)
