"""A job may build several graphs, and publishes all of them or none."""

import pytest
import torch
from helpers import Apply, assert_matches

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.staging import Transaction
from torchferry.options.groups import Request
from torchferry.pipeline import conversion
from torchferry.pipeline.model_source import open_model_source
from torchferry.pipeline.publishing import publish


def convert_together(models, folder):
    with Transaction() as transaction:
        built = []
        for name, model in models.items():
            request = Request.from_keywords(model=model, inputs=torch.randn(2, 3), path=folder / name)
            built.append(conversion.build(request, open_model_source, transaction, Diagnostics()))
            assert not (folder / name).exists()
        return publish(transaction, built)


def test_both_graphs_are_published(tmp_path):
    models = {"encoder.onnx": torch.nn.Linear(3, 2), "decoder.onnx": torch.nn.Tanh()}
    results = convert_together(models, tmp_path)
    for result, (name, model) in zip(results, models.items(), strict=True):
        assert result.verified
        assert result.files == [str(tmp_path / name)]
        assert_matches(tmp_path / name, model, torch.randn(2, 3))


def test_a_refusal_of_the_second_graph_leaves_no_first(tmp_path):
    models = {"encoder.onnx": torch.nn.Tanh(), "decoder.onnx": Apply(lambda x: x.to_sparse())}
    with pytest.raises(torchferry.ConversionError):
        convert_together(models, tmp_path)
    assert list(tmp_path.iterdir()) == []
