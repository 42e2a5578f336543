"""The reference runs ahead of the runtime, and what is reported does not depend on which of them is quicker."""

import time

import numpy as np
import pytest
import torch

import torchferry
from torchferry.runtimes.runner import Runner
from torchferry.verification import probe_values, verifier


class Slow(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.02)  # long enough for the runtime to answer between two probes
        return x.tanh()


def order_of_steps(monkeypatch, folder, runtime_delay):
    """Returns when each probe was sent to the runtime, and when each was compared."""
    steps = []
    run = Runner.run

    def delayed_run(self, feeds):
        time.sleep(runtime_delay)
        return run(self, feeds)

    def logged(name):
        method = getattr(verifier.Verifier, name)
        return lambda *args: steps.append(name) or method(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", delayed_run)
        for name in ("file_feed", "_check"):
            patch.setattr(verifier.Verifier, name, logged(name))
        torchferry.convert(Slow(), torch.randn(2, 3), folder / "m.onnx", dynamic={"x": {0: "batch"}})
    return steps


def test_a_slow_runtime_changes_no_step(monkeypatch, tmp_path):
    quick = order_of_steps(monkeypatch, tmp_path, runtime_delay=0)
    assert quick.count("_check") > 5
    assert order_of_steps(monkeypatch, tmp_path, runtime_delay=0.05) == quick


def test_large_probes_are_compared_before_more_are_made(monkeypatch, tmp_path):
    monkeypatch.setattr(verifier, "_MAX_PENDING_BYTES", 0)
    steps = order_of_steps(monkeypatch, tmp_path, runtime_delay=0)
    assert steps[:5] == ["file_feed", "file_feed", "_check", "file_feed", "_check"]
    assert steps.count("_check") == steps.count("file_feed")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_all_of_a_large_weight_is_perturbed_by_its_last_bits(dtype):
    weight = np.random.default_rng(0).normal(size=(1000, 101)).astype(dtype)
    weight[:, 0] = 7
    perturbed = probe_values.ulp_perturbed(weight, np.random.default_rng(0))
    assert (np.abs(perturbed - weight) <= 2 * np.abs(np.spacing(weight))).all()
    assert (perturbed != weight).any(axis=1).all()
    assert (perturbed[:, 0] == 7).all()
