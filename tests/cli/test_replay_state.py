"""`record --all` and `replay` with files that carry state."""

import json

import numpy as np
import pytest
import torch
from helpers import command_json, write

MODELS = """
    import collections
    import torch
    from torch import nn

    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.reset()

        def reset(self):
            self.total.zero_()
            self.last = None

        def step(self, x):
            self.total += x
            y = x + self.total if self.last is None else self.last - x + self.total
            self.last = y
            return y

        def peek(self, x):
            return x * self.total

    class Cache:
        past = None

    class Decoder(nn.Module):
        def forward(self, x, cache):
            cache.past = x if cache.past is None else torch.cat([cache.past, x])
            return cache.past.sum(0), cache

    torch.manual_seed(0)
    model = Smoother()
    results = []
"""
SAVE = """
    torch.save(results, "results.pt")
"""
STEPS = """
    results += [model.step(torch.randn(3)) for _ in range(3)]
"""


def run(folder, script, *words):
    write(folder, {"script.py": MODELS + script + SAVE})
    return command_json(*words, "--", "script.py", cwd=folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    assert run(folder, STEPS, "record", "--all", "--stateful", "-o", "out")[0] == 0
    return folder


def test_the_manifest_lists_the_state(folder):
    [entry] = json.loads((folder / "out/manifest.json").read_text(encoding="utf-8"))["files"]
    assert entry["arguments"] == {"x": "x"}
    assert len(entry["state"]) == len(entry["inputs"]) - 1 > 0
    assert (folder / "out/Smoother.step.onnx.state.npz").is_file()


TWO_VIDEOS_AND_TWO_MODELS = f"""{STEPS}
    model.reset()
    other = Smoother()
    results += [each.step(torch.randn(3)) for each in (model, other, model, other, other)]
"""


def test_the_file_follows_a_reset_and_a_second_model_with_or_without_comparing(folder):
    status, report = run(folder, TWO_VIDEOS_AND_TWO_MODELS, "replay", "out")
    assert (status, report["calls"], report["warnings"]) == (0, 8, [])
    assert report["max_abs_error"] < 1e-5
    compared = torch.load(folder / "results.pt")
    assert run(folder, TWO_VIDEOS_AND_TWO_MODELS, "replay", "out", "--no-compare")[0] == 0
    np.testing.assert_array_equal(torch.stack(torch.load(folder / "results.pt")), torch.stack(compared))


def test_half_a_reset_is_an_error(folder):
    status, report = run(folder, f"{STEPS}\n    model.last = None{STEPS}", "replay", "out")
    assert (status, report["calls"]) == (1, 3)
    assert "changed the state" in report["error"]["message"]


def test_methods_that_share_their_state_are_refused(tmp_path):
    status, report = run(
        tmp_path, f"{STEPS}\n    model.peek(torch.ones(3))", "record", "--all", "--stateful", "-o", "out"
    )
    assert status == 1
    assert "self.total" in report["error"]["message"]


def test_a_cache_among_the_arguments_is_one_files_state(tmp_path):
    script = """
    decoder = Decoder()
    for length in (4, 2):
        cache = Cache()
        for _ in range(length):
            total, cache = decoder(torch.randn(1, 3), cache)
    """
    status, report = run(tmp_path, script, "record", "--all", "--stateful", "-o", "out")
    assert (status, len(report["parts"])) == (0, 1)
    status, report = run(tmp_path, script, "replay", "out")
    assert (status, report["calls"], report["warnings"]) == (0, 6, [])
    assert report["max_abs_error"] < 1e-5
