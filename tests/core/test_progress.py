"""A slow conversion says what it is working on, and a quick one only names its stages."""

import torch
from helpers import Apply

from torchferry.core import diagnostics
from torchferry.jobs import convert
from torchferry.options.groups import Request


def branching(x):
    return x.relu() if x.shape[0] > 4 else x.sin()


def messages_of_conversion(folder):
    messages = []
    request = Request.from_keywords(
        model=Apply(branching), inputs=torch.randn(2), path=folder / "m.onnx", dynamic={"x": {0: "rows"}}
    )
    convert.run(request, diagnostics.Diagnostics(messages.append))
    return messages


def test_slow(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "_QUIET_SECONDS", 0)
    messages = messages_of_conversion(tmp_path)
    line = f"test_progress.py:{branching.__code__.co_firstlineno + 1} in branching"
    assert f"Capturing: trace 2 at rows=5, for the other side of {line}, now at {line}" in messages
    assert "Verifying on the example" in messages


def test_quick(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "_QUIET_SECONDS", 3600)
    assert messages_of_conversion(tmp_path) == ["Loading", "Capturing", "Lowering", "Verifying"]
