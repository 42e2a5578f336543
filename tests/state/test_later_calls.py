"""State that no ordinary call gives away is carried, and a true cache is still left out."""

from collections import deque
from queue import Queue

import numpy as np
import pytest
import torch
from stateful_models import BATCH, Host, state_names

import torchferry

sweep = pytest.mark.sweep


def compare(folder, make_model, inputs, dynamic=None):
    """Converts on an ordinary input, and holds the file against a fresh model on `inputs`."""
    model = make_model().eval()
    result = torchferry.convert(model, torch.randn(2, 4), folder / "m.onnx", dynamic=dynamic, stateful=True)
    with torchferry.load(result.files[0]) as loaded, torch.no_grad():
        for x in inputs:
            [output] = loaded(x).values()
            np.testing.assert_allclose(output, model(x.clone()).numpy(), rtol=1e-4, atol=1e-4)
    return result


def with_spikes(count):
    return [torch.randn(2, 4) + (100 if call % 4 == 2 else 0) for call in range(count)]


def with_batches(*batches):
    return [torch.randn(batch, 4) for batch in batches]


def skips_outliers(self, x):
    if self.kept is not None and x.max() > 50:
        return self.kept
    self.kept = x * 2
    return x


def branches_after_a_flag(self, x):
    result = -x if self.kept and x.max() > 50 else x
    self.kept = True
    return result


def rare_difference(self, x):
    self.calls += 1
    result = x - self.kept if self.kept is not None and self.calls % 97 == 0 else x
    self.kept = x
    return result


def looks_like_a_cache(self, x):
    if self.kept is None:
        self.kept = torch.zeros(2, 4)
    elif x.max() > 50:
        self.kept = x / 2
    return x - self.kept


def lowers_its_limit(self, x):
    result = torch.minimum(x, self.kept)
    self.kept = torch.tensor(20.0)
    return result


def counts_on_a_tensor(self, x):
    self.kept.calls = getattr(self.kept, "calls", 0) + 1
    return -x if self.kept.calls > 90 else x


def swaps_a_function(self, x):
    result = self.kept(x)
    self.kept = torch.tanh
    return result


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (skips_outliers, None),
        (branches_after_a_flag, False),
        (rare_difference, None),
        (looks_like_a_cache, None),
        (lowers_its_limit, torch.tensor(1000.0)),
        (counts_on_a_tensor, torch.zeros(1)),
        (swaps_a_function, torch.relu),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_state_that_only_a_later_call_reads_is_carried(tmp_path, step, kept):
    compare(tmp_path, lambda: Host(step, kept=kept, calls=0), with_spikes(100))


def longest_so_far(self, x):
    self.size = max(self.size, x.shape[0])
    return x + self.size // 3000


def previous_on_large_inputs(self, x):
    result = x + self.table if self.table is not None and x.shape[0] > 30 else x
    self.table = x.mean(0)
    return result


def table_that_depends_on_its_length(self, x):
    if self.table is None or self.table.shape[0] < x.shape[0]:
        self.table = torch.linspace(0, 1, max(x.shape[0], 32))
    return x + self.table[: x.shape[0], None]


def table_that_only_grows(self, x):
    if x.shape[0] > self.size:
        self.size = x.shape[0]
        self.table = torch.arange(self.size).cos()
    self.attention = x.softmax(-1)
    return self.attention + self.table[: x.shape[0], None]


def numbers_by_size(self, x):
    size = x.shape[0]
    if size not in self.pads:
        self.pads[size] = size % 3
    return x + self.pads[size]


def table_beside_a_flag(self, x):
    result = table_that_only_grows(self, x)
    result = -result if self.started and x.shape[0] > 30 else result
    self.started = True
    return result


@pytest.mark.parametrize(
    ("step", "state"),
    [
        (longest_so_far, ["state_size"]),
        (previous_on_large_inputs, ["state_table"]),
        (table_that_depends_on_its_length, ["state_table"]),
        (table_that_only_grows, []),
        (numbers_by_size, []),
        (table_beside_a_flag, ["state_form"]),
    ],
)
def test_what_earlier_sizes_leave_is_state_unless_it_is_a_cache(tmp_path, step, state):
    inputs = with_batches(2, 40, 3, 4000, 40, 1)
    result = compare(tmp_path, lambda: Host(step, size=0, table=None, started=False, pads={}), inputs, BATCH)
    assert state_names(result) == state


def test_a_list_is_read_through_any_of_its_names(tmp_path):
    def step(self, x):
        self.log.append(x)
        return x * (len(self.layer.bank) > 100)

    model = Host(step, log=[])
    model.layer.bank = model.log
    with pytest.raises(torchferry.ConversionError, match=r"`self\.log`"):
        torchferry.convert(model, torch.randn(2, 4), tmp_path / "m.onnx", stateful=True)


def queued(self, x):
    self.kept.put(x)
    return self.kept.get() if self.kept.qsize() > 2 else -x


def moving_average(self, x):
    self.kept.append(x.mean().item())
    return x - sum(self.kept) / len(self.kept) + self.kept[0]


def numpy_average(self, x):
    self.kept.append(x.mean().item())
    return x - float(np.mean(self.kept))


def numpy_scalars(self, x):
    before = self.calls
    self.calls += 1
    self.kept = 0.9 * self.kept + 0.1 * x.numpy().mean()
    return x * int(before) - float(self.kept)


def adapts_its_statistics(self, x):
    self.kept.train()(x[None] if isinstance(self.kept, torch.nn.InstanceNorm1d) else x)
    return x + self.kept.running_mean.sum() + self.kept.running_var.sum()


@pytest.mark.parametrize(
    ("step", "make_kept"),
    [
        (queued, Queue),
        (moving_average, list),
        (moving_average, lambda: deque(maxlen=45)),
        (numpy_average, lambda: deque(maxlen=2)),
        (numpy_scalars, lambda: np.float32(0)),
        (adapts_its_statistics, lambda: torch.nn.BatchNorm1d(4)),
        (adapts_its_statistics, lambda: torch.nn.InstanceNorm1d(2, track_running_stats=True)),
    ],
)
def test_queues_numbers_and_running_statistics_are_carried(tmp_path, step, make_kept):
    result = compare(tmp_path, lambda: Host(step, kept=make_kept(), calls=np.int64(0)), with_spikes(50))
    assert result.valid_for == []


def keeps_every_third(self, x):
    self.calls += 1
    if self.calls % 3 == 0:
        self.kept.append(x)
    return x + torch.cat(self.kept).mean(0) if self.kept else x


def forgets_on_every_third(self, x):
    self.calls += 1
    if self.calls % 3 == 0:
        self.kept = []
    self.kept.append(x)
    return x + torch.cat(self.kept).mean(0)


@pytest.mark.parametrize("step", [keeps_every_third, pytest.param(forgets_on_every_third, marks=sweep)])
def test_a_counter_may_fill_or_empty_a_list_of_uneven_items(tmp_path, step):
    compare(tmp_path, lambda: Host(step, kept=[], calls=0), with_batches(2, 1, 3, 5) * 4, BATCH)
