"""A target that is one file outside the package works with every command, once that file has registered it."""

import importlib
import sys

import numpy as np
import pytest
import torch
from helpers import Apply

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.jobs import inspect
from torchferry.jobs.doctor import diagnosis, packages
from torchferry.targets import registry


@pytest.fixture
def toy(monkeypatch):
    """Registers the toy target in a copy of the registry's list."""
    monkeypatch.setattr(registry, "TARGETS", list(registry.TARGETS))
    monkeypatch.delitem(sys.modules, "toy_target", raising=False)
    importlib.import_module("toy_target")
    return registry.by_name("toy")


@pytest.fixture
def toy_file(toy, tmp_path):
    model = Apply(lambda x: (-x).relu().tanh())
    result = torchferry.convert(model, torch.randn(2, 3), tmp_path / "model.toy", dynamic={"x": {0: "batch"}})
    assert result.verified
    return tmp_path / "model.toy"


def test_its_suffix_chooses_it_and_load_runs_the_file(toy_file):
    x = np.linspace(-2, 2, 15, dtype=np.float32).reshape(5, 3)
    with torchferry.load(toy_file) as loaded:
        np.testing.assert_allclose(loaded(x)["output"], np.tanh(np.maximum(-x, 0)))


def test_inspect_reads_the_file(toy_file):
    contents = inspect.run(toy_file, with_nodes=False)
    assert contents.target == "toy"
    assert contents.operators == {"Neg": 1, "Relu": 1, "Tanh": 1}
    assert contents.metadata["verified"]


def test_an_operator_that_it_lacks_is_refused(toy, tmp_path):
    with pytest.raises(torchferry.ConversionError, match="Cannot convert to Toy"):
        torchferry.convert(Apply(torch.sin), torch.randn(2, 3), tmp_path / "model", to="toy")


def test_doctor_tries_it(toy, monkeypatch):
    # The other targets and packages have a test of their own, and would each cost a process.
    monkeypatch.setattr(registry, "TARGETS", [toy])
    monkeypatch.setattr(packages, "REQUIRED", {"onnxruntime": "onnxruntime"})
    monkeypatch.setattr(packages, "optional_modules", dict)
    [item] = diagnosis.diagnose(None, Diagnostics()).targets
    assert (item["name"], item["works"]) == ("toy", True)
