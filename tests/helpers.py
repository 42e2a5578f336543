"""What the tests share: converting a model, judging the file by PyTorch and a real runtime, and running commands."""

import importlib.metadata
import json
import os
import shutil
import textwrap

import numpy as np
import onnx
import onnxruntime
import processes
import pytest
import torch
from packaging.version import Version
from torch.utils._pytree import tree_leaves

import torchferry
from torchferry.targets.caffe2 import runtime as caffe2_runtime

#: Values for `dynamic=`: an NCHW image of any batch and size, and a batch of sequences.
IMAGE = {"x": {0: "batch", 2: "height", 3: "width"}}
ROWS = {"x": {0: "batch", 1: "length"}}

CAFFE2_PYTHON = caffe2_runtime.caffe2_runtime().command[0]
needs_caffe2 = pytest.mark.skipif(not shutil.which(CAFFE2_PYTHON), reason="run `make caffe2`")


def skip_up_to(package, release):
    """Skips a test on a dependency that is this old, for a model which torchferry has to refuse there."""
    if Version(importlib.metadata.version(package)).release[:2] <= Version(release).release:
        pytest.skip(f"refused with {package} {release}")


#: For `parametrize`.
EVERY_TARGET = ["onnx", "tf", "tf-frozen", "tflite", pytest.param("caffe2", marks=needs_caffe2)]


class Apply(torch.nn.Module):
    """A module made of a function, which gets the named layers as keyword arguments."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        self.layers = torch.nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def run_file(path, *arrays):
    """Runs an ONNX file in ONNX Runtime, with none of our code in between."""
    session = onnxruntime.InferenceSession(str(path))
    feed = {port.name: np.asarray(array) for port, array in zip(session.get_inputs(), arrays, strict=True)}
    return session.run(None, feed)


def assert_matches(path, model, *inputs):
    """Compares an ONNX file with the model. Each gets its own copy of the inputs, as a model may write to them."""
    actual = run_file(path, *(tensor.clone() for tensor in inputs))
    with torch.no_grad():
        outputs = model.eval()(*(tensor.clone() for tensor in inputs))
    expected = [leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)]
    for array, tensor in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(array), tensor, rtol=1e-4, atol=2e-5)


def assert_loaded_matches(path, model, shapes):
    """Compares a file of any target with the model, on a random input of each shape."""
    with torchferry.load(path) as loaded, torch.no_grad():
        for shape in shapes:
            x = torch.randn(shape)
            actual = loaded(x)
            expected = tree_leaves(model.eval()(x))
            for (name, array), tensor in zip(actual.items(), expected, strict=True):
                torch.testing.assert_close(torch.from_numpy(array), tensor, rtol=1e-4, atol=2e-5, msg=f"{name} differs")


def convert_right(folder, model, shapes, dynamic=None, **options):
    """Converts a module or a function to ONNX on the first shape, and checks the file on all of them."""
    if not isinstance(model, torch.nn.Module):
        model = Apply(model)
    result = torchferry.convert(model, torch.randn(shapes[0]), folder / "model.onnx", dynamic=dynamic, **options)
    assert result.verified
    onnx.checker.check_model(result.files[0], full_check=True)
    for shape in shapes:
        assert_matches(result.files[0], model, torch.randn(shape))
    return result


def op_types(path):
    """Lists the operators of an ONNX file's main graph, in order."""
    return [node.op_type for node in onnx.load(str(path)).graph.node]


def limits(result):
    """Lists the conditions under which a file is valid, in words."""
    return [limit["text"] for limit in result.valid_for]


def write(folder, files):
    """Writes text files, given by their relative paths, and takes the indentation off each text."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")


def prepend_to_python_path(monkeypatch, folder):
    """Lets the folder's packages shadow the installed ones in later commands, which therefore start fresh."""
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def command(*words, cwd=None, fresh=False):
    """Runs `torchferry WORDS` in a process of its own. Unless it is `fresh`, torch is already imported there."""
    return processes.run_python("-m", "torchferry", *words, cwd=cwd, fresh=fresh)


def command_json(name, *words, cwd=None, fresh=False):
    """Runs a command with `--json`, and returns its exit status and the object that it printed."""
    done = command(name, "--json", *words, cwd=cwd, fresh=fresh)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)
