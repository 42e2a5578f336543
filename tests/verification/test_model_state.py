"""A model that hands anything from one call to the next gets a warning that names it. Caches and logs get none."""

import collections
import importlib
import itertools
import sys

import numpy as np
import pytest
import torch
from helpers import assert_matches
from torch import nn

import torchferry

CALLS = 0


class Slots:
    __slots__ = ("calls", "last")


class Host(nn.Module):
    """Has many places for state. Its `step` uses some of them."""

    class_calls = 0

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.calls = 0
        self.limit = 1e9
        self.last = self.before_last = None
        self.history = collections.deque([torch.zeros(3)] * 9, maxlen=9)
        self.log = []
        self.cache = {}
        self.options = {"training": 0}
        self.slots = Slots()
        self.slots.calls = 0
        self.deep = [[[[[[[[[{"calls": 0}]]]]]]]]]
        self.counts = np.zeros(1)
        self.ticks = itertools.count()
        self.register_buffer("peak", torch.tensor(1e9))
        self.register_buffer("scratch", torch.zeros(3))

    def forward(self, x):
        return self.step(self, x)


def late(x, calls):
    return x * (1 + calls // 10_000)


def delay_line(self, x):
    oldest = self.history[0]
    self.history.append(x[0])
    return x - oldest


def two_step_delay(self, x):
    result = x + 1 if self.before_last is None else x + self.before_last
    self.before_last, self.last = self.last, x[0]
    return result


def counter(self, x):
    self.calls += 1
    return late(x, self.calls)


def rebound_maximum(self, x):
    self.peak = torch.maximum(self.peak, x.max())
    return x * (self.peak / 1e9)


def maximum_in_place(self, x):
    self.peak.data.copy_(torch.maximum(self.peak, x.max()))
    return x * (self.peak / 1e9)


def maximum_behind_a_branch(self, x):
    if x.max() > self.limit:
        self.limit = x.max().item()
    return x * (self.limit / 1e9)


def longest_so_far(self, x):
    self.calls = max(self.calls, x.shape[0])
    return x / self.calls


def longest_from_a_high_start(self, x):
    self.limit = max(self.limit, x.shape[0])
    return x * (self.limit / 1e9)


def toggle(self, x):
    self.calls = 1 - self.calls
    return x + self.calls


def slot(self, x):
    self.slots.calls += 1
    return late(x, self.slots.calls)


def global_number(self, x):
    global CALLS
    CALLS += 1
    return late(x, CALLS)


def class_attribute(self, x):
    Host.class_calls += 1
    return late(x, Host.class_calls)


def closure():
    seen = 0

    def step(self, x):
        nonlocal seen
        seen += 1
        return late(x, seen)

    return step


def deep(self, x):
    entry = self.deep[0][0][0][0][0][0][0][0][0]
    entry["calls"] += 1
    return late(x, entry["calls"])


def key_named_training(self, x):
    self.options["training"] += 1
    return late(x, self.options["training"])


def array(self, x):
    self.counts += 1
    return late(x, int(self.counts[0]))


def iterator(self, x):
    return late(x, next(self.ticks))


def length_of_a_list(self, x):
    self.log.append(None)
    return late(x, len(self.log))


def convert(tmp_path, model):
    return torchferry.convert(model, torch.randn(2, 3), tmp_path / "m.onnx", dynamic={"x": {0: "batch"}})


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (delay_line, "self.history"),
        (two_step_delay, "self.last"),
        (counter, "self.calls"),
        (rebound_maximum, "self.peak"),
        (maximum_in_place, "self.peak"),
        (maximum_behind_a_branch, "self.limit"),
        (longest_so_far, "self.calls"),
        (longest_from_a_high_start, "self.limit"),
        (toggle, "self.calls"),
        (slot, "self.slots.calls"),
        (global_number, "CALLS"),
        (class_attribute, "self.class_calls"),
        (closure(), "seen"),
        (deep, "self.deep[0][0][0][0][0][0][0][0][0]['calls']"),
        (key_named_training, "self.options['training']"),
        (array, "self.counts"),
        (iterator, "self.ticks"),
        (length_of_a_list, "self.log"),
    ],
)
def test_state_is_named_and_the_model_is_left_as_it_was(tmp_path, step, name):
    model = Host(step)
    result = convert(tmp_path, model)
    [warning] = [warning for warning in result.warnings if "keeps state" in warning]
    assert f"`{name}`" in warning
    assert (model.calls, model.slots.calls, model.counts[0], Host.class_calls, CALLS) == (0, 0, 0, 0, 0)
    assert_matches(result.files[0], model, torch.randn(4, 3))
    Host.class_calls = globals()["CALLS"] = 0


def cached_by_size(self, x):
    if len(x) not in self.cache:
        self.cache[len(x)] = torch.arange(len(x))[:, None]
    return x + self.cache[len(x)]


def table_that_grows(self, x):
    if self.last is None or self.last.shape[0] < x.shape[0]:
        self.last = torch.arange(x.shape[0], dtype=x.dtype)[:, None]
    return x + self.last[: x.shape[0]]


def assigned_before_it_is_read(self, x):
    self.last = self.slots.last = x.softmax(-1)
    return self.last + self.slots.last


def only_appended_to(self, x):
    self.log.append(x.mean())
    return x + 1


def cleared_before_it_is_read(self, x):
    self.log.clear()
    self.log.append(x * 2)
    return self.log[0]


def overwritten_in_place(self, x):
    self.scratch.copy_(x[0])
    return x + self.scratch


@pytest.mark.parametrize(
    "step",
    [
        cached_by_size,
        table_that_grows,
        assigned_before_it_is_read,
        only_appended_to,
        cleared_before_it_is_read,
        overwritten_in_place,
    ],
)
def test_a_cache_or_an_unread_value_is_no_state(tmp_path, step):
    model = Host(step)
    assert convert(tmp_path, model).warnings == []
    assert not hasattr(model.slots, "last")


def test_weight_norm_is_no_state(tmp_path):
    with pytest.warns(FutureWarning):
        layer = nn.utils.weight_norm(nn.Linear(3, 3))
    assert torchferry.convert(layer, torch.randn(2, 3), tmp_path / "m.onnx").warnings == []


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.total = torch.zeros(3)

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x[0]
        return x * (1 + self.calls // 10_000)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_state_in_a_scripted_module_is_named_and_restored(tmp_path):
    model = torch.jit._script.script(Tally())
    result = torchferry.convert(model, torch.randn(2, 3), tmp_path / "m.onnx")
    assert any("`self.calls`" in warning for warning in result.warnings)
    assert model.calls == 0
    assert not model.total.any()


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x, memory):
        self.change(x, memory)
        return x + 1


@pytest.mark.parametrize(
    ("change", "make_memory", "name"),
    [
        (lambda x, memory: x.clamp_(max=1e9), list, "x"),
        (lambda x, memory: memory.append(x), list, "memory"),
        (lambda x, memory: memory.update(last=x), dict, "memory"),
        (lambda x, memory: memory.append(x), collections.deque, "memory"),
    ],
)
def test_an_argument_that_is_changed_in_place_is_named(tmp_path, change, make_memory, name):
    memory = make_memory()
    result = torchferry.convert(Changing(change), (torch.randn(2, 3), memory), tmp_path / "m.onnx")
    [warning] = result.warnings
    assert f"changes its argument `{name}` in place" in warning
    assert not memory


def test_state_in_a_global_of_an_installed_library_is_named(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "tally.py").write_text("TOTAL = [0]\ndef count():\n    TOTAL[0] += 1\n    return TOTAL[0]\n")
    monkeypatch.syspath_prepend(folder)
    tally = importlib.import_module("tally")
    monkeypatch.delitem(sys.modules, "tally")
    [warning] = convert(tmp_path, Host(lambda self, x: late(x, tally.count()))).warnings
    assert "`TOTAL`" in warning
    assert tally.TOTAL == [0]


IS_REGISTERED = False


def register_once(self, x):
    global IS_REGISTERED
    if not IS_REGISTERED:
        self.cache["library"].define("once(Tensor x) -> Tensor")
        IS_REGISTERED = True
    return x + 1


def test_a_global_that_records_what_cannot_be_done_twice_stays_set(tmp_path):
    model = Host(register_once)
    model.cache["library"] = torch.library.Library("registered_in_forward", "DEF")
    assert convert(tmp_path, model).warnings == []
    assert IS_REGISTERED
