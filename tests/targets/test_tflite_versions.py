"""A TFLite operator has the version that TFLite's own `op_version.cc` gives it, so that old runtimes take the file."""

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from helpers import Apply
from torch import nn

import torchferry

BUILTIN_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2))


@pytest.mark.parametrize(
    ("make_model", "shape", "precision", "expected"),
    [
        (lambda: nn.Linear(16, 8, bias=False), (2, 16), "fp32", {"FULLY_CONNECTED": 1}),
        (lambda: nn.Linear(16, 8), (2, 16), "fp16", {"FULLY_CONNECTED": 1, "DEQUANTIZE": 3}),
        (lambda: nn.Linear(16, 8), (2, 16), "int8", {"FULLY_CONNECTED": 4, "QUANTIZE": 1, "DEQUANTIZE": 2}),
        (lambda: nn.Linear(16, 8), (2, 3, 16), "int8", {"FULLY_CONNECTED": 5}),
        (convolutions, (1, 3, 12, 12), "int8", {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "MAX_POOL_2D": 2}),
        (lambda: Apply(lambda x: x.argmax(1) * 2**40 + 1), (2, 4), "fp32", {"MUL": 5, "ADD": 4}),
        (lambda: Apply(lambda x: F.pad(x, (1, 1)).transpose(0, 3)), (2, 3, 2, 4, 2), "fp32", {"PAD": 4}),
    ],
)
def test_each_operator_has_the_lowest_version_that_it_needs(tmp_path, make_model, shape, precision, expected):
    path = tmp_path / "m.tflite"
    samples = [torch.rand(shape) for _ in range(6)]
    torchferry.convert(make_model(), torch.rand(shape), path, samples=samples, precision=precision)
    codes = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).operatorCodes
    versions = {BUILTIN_NAMES[code.builtinCode]: code.version for code in codes}
    assert {name: versions[name] for name in expected} == expected
