"""A conversion whose source was captured ahead gives what one on its own does: files, messages and refusals."""

import generators
import pytest
import torch

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.jobs import convert
from torchferry.options.groups import Request


class Coder(torch.nn.Linear):
    def encode(self, x):
        return self(x) if x.shape[0] > 2 else -x

    def decode(self, x):
        return x.tanh()


def differs_when_exported(x):
    return x + 1 if torch.onnx.is_in_onnx_export() else x * 2


def convert_ahead(**keywords):
    request = Request.from_keywords(**keywords)
    diagnostics = Diagnostics()
    opened = convert.capture_ahead(request, diagnostics)
    stages = []
    diagnostics.stage = lambda stage, *_: stages.append(stage)
    return convert.run(request, diagnostics, opened), stages


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


ROWS = {"inputs": {"x": torch.ones(2, 3)}, "dynamic": {"x": {0: "batch"}}}
CASES = {
    "methods": lambda: {"model": Coder(3, 3), "method": ["encode", "decode"], **ROWS},
    "encoder and decoder": lambda: {"model": generators.bart(), "inputs": None, "generate": True},
}


@pytest.mark.parametrize("case", ["methods", pytest.param("encoder and decoder", marks=pytest.mark.sweep)])
def test_several_graphs_are_all_captured_ahead(tmp_path, case):
    keywords = CASES[case]()
    alone = torchferry.convert(path=tmp_path / "alone", **keywords)
    ahead, stages = convert_ahead(path=tmp_path / "ahead", **keywords)
    assert any("Verifying" in stage for stage in stages)
    assert not any("Capturing" in stage for stage in stages)
    assert contents(tmp_path / "ahead") == contents(tmp_path / "alone")
    assert (ahead.repairs, ahead.warnings, ahead.guards) == (alone.repairs, alone.warnings, alone.guards)


def test_a_retry_captures_again(tmp_path):
    result, stages = convert_ahead(model=differs_when_exported, path=tmp_path / "m.onnx", **ROWS)
    assert "Capturing" in stages
    assert result.repairs == torchferry.convert(differs_when_exported, path=tmp_path / "n.onnx", **ROWS).repairs


def test_a_refusal_is_raised_by_the_conversion(tmp_path):
    keywords = {"model": Coder(4, 4), "method": ["decode", "forward"], "path": tmp_path / "m"}
    keywords["inputs"] = {"decode.x": torch.ones(2, 3), "forward.input": torch.ones(2, 3)}
    with pytest.raises(torchferry.ConversionError) as alone:
        torchferry.convert(**keywords)
    with pytest.raises(torchferry.ConversionError, match=r"^forward: ") as ahead:
        convert_ahead(**keywords)
    assert str(ahead.value) == str(alone.value)
