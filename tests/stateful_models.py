"""Small models with state, and a check of their files against the model running by itself."""

import copy

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import torchferry

BATCH = {"x": {0: "batch"}}
SUFFIXES = {"onnx": "m.onnx", "tf": "m", "tflite": "m.tflite"}


class Host(torch.nn.Module):
    """Has the given attributes, and calls `step` with itself."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *caches):
        return self.step(self, x, *caches)


def recurrent(self, x):
    if self.hidden is None:
        self.hidden = torch.zeros_like(x)
    self.calls += 1
    self.hidden = torch.tanh(self.layer(x) + self.hidden)
    return self.hidden if self.calls > 3 else -self.hidden


def make_recurrent():
    return Host(recurrent, hidden=None, calls=0)


def convert_and_compare(folder, model, batches, caches=(), to="onnx", **options):
    """Converts on the first input, and compares the loaded file with a copy of the model over all of them."""
    inputs = [torch.randn(batch, 4) for batch in batches]
    alone, own_caches = copy.deepcopy((model, caches))
    if len(set(batches)) > 1:
        options.setdefault("dynamic", BATCH)
    result = torchferry.convert(model, (inputs[0], *caches), folder / SUFFIXES[to], to=to, stateful=True, **options)
    assert result.verified
    with torchferry.load(result.files[0]) as loaded, torch.no_grad():
        for x in inputs:
            expected = tree_leaves(alone(x.clone(), *own_caches))
            for array, tensor in zip(loaded(x).values(), expected, strict=True):
                np.testing.assert_allclose(array, tensor.numpy(), rtol=1e-4, atol=1e-4)
    return result


def state_names(result):
    return [pair["input"] for pair in result.state]
