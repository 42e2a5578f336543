"""A TFLite file has int64 and dynamic shapes only where its model needs them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from helpers import Apply, assert_loaded_matches
from torch import nn

import torchferry


def inner_tensors(path):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    main = model.subgraphs[0]
    ports = [main.tensors[index] for index in (*main.inputs, *main.outputs)]
    return [tensor for graph in model.subgraphs for tensor in graph.tensors if tensor not in ports]


def indexes(x, lstm):
    written = x.clone()
    written[:, [0, 2]] = 1
    counts = (x > 0).cumsum(1)
    return x.argmax(1), x.gather(1, x.argsort(1)), counts, F.one_hot(x.argmax(1), 4), written, x.atan(), lstm(x)[0]


def test_a_static_model_has_neither(tmp_path):
    model = Apply(indexes, lstm=nn.LSTM(5, 3, bidirectional=True))
    path = tmp_path / "m.tflite"
    result = torchferry.convert(model, torch.randn(3, 4, 5), path)
    assert result.outputs[0]["dtype"] == "int64"
    assert all(each.type != schema.TensorType.INT64 and each.shapeSignature is None for each in inner_tensors(path))
    assert_loaded_matches(path, model, [(3, 4, 5)])


@pytest.mark.parametrize(
    ("function", "needs_int64"),
    [
        pytest.param(lambda ids, table: table(ids), False, id="lookup"),
        pytest.param(lambda ids, table: table(ids * 3_000_000_019 % 7), True, id="hash"),
        pytest.param(lambda ids, table: ((ids > 2).cumsum(0) * 2**30 > 2**31).float(), True, id="large count"),
    ],
)
def test_large_integers_stay_int64(tmp_path, function, needs_int64):
    model = Apply(function, table=nn.Embedding(10, 2))
    path = tmp_path / "m.tflite"
    result = torchferry.convert(model, torch.tensor([0, 1, 2, 3]), path)
    assert result.inputs[0]["dtype"] == "int64"
    assert any(each.type == schema.TensorType.INT64 for each in inner_tensors(path)) == needs_int64
    ids = torch.tensor([9, 5, 7, 8])
    with torchferry.load(path) as loaded:
        np.testing.assert_array_equal(loaded(ids)["output"], model(ids).detach())
