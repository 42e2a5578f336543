"""The work of a conversion grows in step with the number of blocks, also where each block has a branch of its own."""

import collections
import copy

import pytest
import torch
from helpers import ROWS, assert_matches, op_types
from torch import nn

import torchferry
from torchferry.capture.trace_session import TraceSession
from torchferry.sources import change_watcher
from torchferry.sources.change_detector import ChangeDetector
from torchferry.sources.saved_state import SavedContainer


class Block(nn.Module):
    def __init__(self, index, test):
        super().__init__()
        self.index = index
        self.test = test

    def forward(self, x):
        if self.test(x, self.index):
            return x.cos()
        return x.sin()


def stack_of(count, test, kind=Block):
    return nn.Sequential(*(kind(index, test) for index in range(count)))


def convert(path, model):
    return torchferry.convert(model, torch.randn(2, 4), path, dynamic={"input": {0: "batch", 1: "length"}})


@pytest.fixture
def work(monkeypatch):
    """Counts the traces, and the containers that are searched for changes."""
    counts = collections.Counter()

    def count(owner, name, key, amount=lambda _: 1):
        original = getattr(owner, name)

        def counted(self, *args, **kwargs):
            counts[key] += amount(self)
            return original(self, *args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(TraceSession, "trace", "traces")
    count(SavedContainer, "changes", "containers")
    count(ChangeDetector, "suspects", "containers", lambda detector: len(detector._views))
    return counts


@pytest.fixture
def small_models_watched(monkeypatch):
    monkeypatch.setattr(change_watcher, "MOST_MODULES_UNWATCHED", 0)


TESTS = {
    "size": lambda x, index: x.shape[1] > 2 * index + 4,
    "values": lambda x, index: x[0, 0] > 0.7,
    "count": lambda x, index: len(x[x > 0.9]) > 0,
}


@pytest.mark.parametrize("name", TESTS)
def test_four_times_the_blocks_take_no_more_traces(tmp_path, work, small_models_watched, name):
    torch.manual_seed(0)
    convert(tmp_path / "shallow.onnx", stack_of(6, TESTS[name]))
    shallow = work.copy()
    work.clear()
    model = stack_of(24, TESTS[name])
    convert(tmp_path / "deep.onnx", model)

    assert work["traces"] <= shallow["traces"]
    assert work["containers"] <= 4.4 * shallow["containers"]
    assert op_types(tmp_path / "deep.onnx").count("If") == 24
    for length in (1, 9, 30, 70):
        assert_matches(tmp_path / "deep.onnx", model, torch.randn(3, length))


class CheckedBlock(Block):
    def forward(self, x):
        assert x.isfinite().all()
        if self.test(x, self.index):
            return x.cos() if x.sum() > 1 else x.tanh()
        return x.sin()


def test_an_assert_in_each_block_does_not_keep_the_other_branches_from_being_flipped_together(tmp_path, work):
    torch.manual_seed(0)
    model = stack_of(8, TESTS["values"], CheckedBlock)
    convert(tmp_path / "m.onnx", model)
    assert work["traces"] < 8 * 2 + 3  # one for each `assert`, and not one for each of the other 16 sides
    for _ in range(8):
        assert_matches(tmp_path / "m.onnx", model, torch.randn(2, 3))


def _assign(other, _):
    other.gain = 3.0


def _assign_behind_torch(other, _):
    object.__setattr__(other, "gain", 3.0)


def _assign_through_alias(_, attributes):
    attributes["gain"] = 3.0


class Signalling(nn.Module):
    """A block tells its caller which path it took, by writing to another module. The caller takes the note away."""

    def __init__(self, write):
        super().__init__()
        self.first = Block(0, TESTS["size"])
        self.second = Writer(write)
        self.notes = nn.Identity()
        self.notes.gain = 1.0

    def forward(self, x):
        notes = self.notes
        attributes = vars(notes) if self.second.write is _assign_through_alias else None
        x = self.second(self.first(x), lambda write: write(notes, attributes))
        if attributes is not None:
            gain = attributes["gain"]
            attributes["gain"] = 1.0
        else:
            gain = notes.gain
            notes.gain = 1.0
        return x * gain


class Writer(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x, apply):
        if x.shape[1] > 20:
            apply(self.write)
        return x + 1


@pytest.mark.parametrize("write", [_assign, _assign_behind_torch, _assign_through_alias])
def test_paths_that_write_to_another_module_do_not_join(tmp_path, small_models_watched, write):
    model = Signalling(write)
    torchferry.convert(model, torch.randn(2, 4), tmp_path / "m.onnx", dynamic=ROWS)
    for length in (2, 10, 30):
        assert_matches(tmp_path / "m.onnx", copy.deepcopy(model), torch.randn(2, length))
    assert "__getattribute__" not in vars(nn.Module)
