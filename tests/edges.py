"""Compares a file with PyTorch on edge values that its conversion has not seen."""

import numpy as np
from helpers import Apply

import torchferry

#: Options of `convert`, for `parametrize`.
TARGETS = {"onnx": {}, "opset11": {"opset": 11}, "tflite": {"to": "tflite"}}


def assert_right_on(folder, table, example, inputs, **options):
    """Converts a table of named functions as one model, and compares each output on each input."""
    model = Apply(lambda x: [function(x) for function in table.values()])
    path = folder / f"model.{options.get('to', 'onnx')}"
    result = torchferry.convert(model, example, path, **options)
    assert result.verified
    with torchferry.load(path) as loaded:
        for x in inputs:
            for name, actual, expected in zip(table, loaded(x).values(), model(x), strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.numpy().dtype), name
                np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=2e-5, err_msg=name)
    return result
