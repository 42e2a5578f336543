"""Mixtures of experts in their usual spellings, and the state that joined iterations must not lose."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_loaded_matches, convert_right, op_types
from torch import nn

import torchferry
from torchferry.capture.trace_session import TraceSession

TOKENS = {"x": {0: "tokens"}}
SHAPES = [(3, 4), (1, 4), (40, 4)]


class Mixture(nn.Module):
    """Routes each token to two experts. `combine` gets the module, the tokens and the chosen experts."""

    def __init__(self, combine, count=8):
        super().__init__()
        self.combine = combine
        self.router = nn.Linear(4, count)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))
        self.stacked = nn.Parameter(torch.randn(count, 4, 4))

    def forward(self, x):
        return self.combine(self, x, self.router(x).topk(2).indices)


def skipping_idle(mixture, x, chosen):
    out = torch.zeros_like(x)
    for index, expert in enumerate(mixture.experts):
        rows, _ = torch.where(chosen == index)
        if len(rows) == 0:
            continue
        out[rows] += expert(x[rows])
    return out


def counting_busy(mixture, x, chosen):
    out = torch.zeros_like(x)
    busy = 0
    for index, expert in enumerate(mixture.experts):
        mask = (chosen == index).any(1, keepdim=True)
        if mask.any():
            out = out + expert(x) * mask
            busy += 1
    out += x
    return out / busy


def sorted_slices(mixture, x, chosen):
    order = chosen.flatten().argsort(stable=True)
    results = []
    start = 0
    for expert, count in zip(mixture.experts, chosen.flatten().bincount(minlength=8).tolist()):
        if count == 0:
            continue
        results.append(expert(x[order[start : start + count] // 2]))
        start += count
    joined = torch.cat(results) if len(results) else x.new_empty(0)
    out = torch.empty_like(joined)
    out[order] = joined
    return out


def running_counts(mixture, x, chosen):
    tokens = chosen.flatten().argsort() // 2
    ends = chosen.flatten().bincount().numpy().cumsum(0)
    out = torch.zeros_like(x)
    for index, end in enumerate(ends):
        start = 0 if index == 0 else ends[index - 1]
        if start == end:
            continue
        out.index_add_(0, tokens[start:end], mixture.experts[index](x[tokens[start:end]]))
    return out


def over_nonzero(mixture, x, chosen):
    out = torch.zeros_like(x)
    for index in F.one_hot(chosen, 8).sum((0, 1)).nonzero():
        rows, _ = torch.where(chosen == index)
        out.index_add_(0, rows, mixture.experts[index](x[rows]))
    return out


def over_unique(mixture, x, chosen):
    out = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        out = out * 0.5 + mixture.experts[index](x)
    return out


def grouped(mixture, x, chosen):
    experts, order = chosen.flatten().sort(stable=True)
    ends = experts.bincount(minlength=8).cumsum(0).int()
    return F.grouped_mm(x[order // 2], mixture.stacked, offs=ends)


def writing_through_an_alias(mixture, x, chosen):
    """If the first four experts are idle, `out` is still `first`, and the last write changes both."""
    first = x * 2
    out = first
    for index in range(4):
        if (chosen[0, 0] == index).item():
            out = out + index
    out += 1
    return out + first


def keeping_an_attribute(mixture, x, chosen):
    mixture.gain = 1.0
    for index in range(4):
        if (chosen == index).any():
            mixture.gain += index
    return x * mixture.gain


@pytest.mark.parametrize(
    "combine", [skipping_idle, counting_busy, sorted_slices, running_counts, over_nonzero, over_unique, grouped]
)
def test_a_mixture_of_eight_experts_converts(tmp_path, combine):
    convert_right(tmp_path, Mixture(combine), SHAPES, TOKENS)


@pytest.mark.parametrize("combine", [writing_through_an_alias, keeping_an_attribute])
def test_what_a_join_cannot_stand_for_keeps_the_paths_apart(tmp_path, combine):
    convert_right(tmp_path, Mixture(combine), SHAPES + [(1, 4)] * 12, TOKENS)


def test_the_number_of_traces_does_not_grow_with_the_experts(tmp_path, monkeypatch):
    feeds = []
    trace = TraceSession.trace

    def counted(session, feed, *args, **kwargs):
        feeds.append(feed)
        return trace(session, feed, *args, **kwargs)

    monkeypatch.setattr(TraceSession, "trace", counted)
    result = convert_right(tmp_path, Mixture(skipping_idle, 24), SHAPES, TOKENS)
    assert op_types(result.files[0]).count("If") == 24
    assert len(feeds) < 16


def test_idle_experts_are_skipped_in_tflite(tmp_path):
    model = Mixture(sorted_slices)
    result = torchferry.convert(model, torch.randn(3, 4), tmp_path / "m.tflite", dynamic=TOKENS)
    assert_loaded_matches(result.files[0], model, SHAPES)


def other_groupings(x):
    ends = torch.stack([(x[:, 0] > 0).sum() * 0 + 4, (x[:, 0] > 9).sum() + 8]).int()
    matrices = x.view(2, 4, 8)
    return F.grouped_mm(x, x, offs=ends), F.grouped_mm(matrices, x, offs=ends), F.grouped_mm(matrices, matrices.mT)


def test_grouped_mm_may_group_columns_or_the_inner_axis(tmp_path):
    convert_right(tmp_path, other_groupings, [(8, 8)])
