"""What LiteRT's kernels get wrong or lack: boxes without area, high ranks, and random draws."""

import numpy as np
import pytest
import torch
from helpers import Apply, assert_loaded_matches
from torchvision.ops import nms

import torchferry

ROWS = {"x": {0: "rows"}}


def test_nms_keeps_a_box_without_area_once_and_may_keep_nothing(tmp_path):
    def forward(x):
        strong = x[x[:, 4] > 0.5]
        return strong[nms(strong[:, :4], strong[:, 4], 0.5)]

    x = torch.tensor([[0, 0, 4, 4, 0.9], [2, 0, 2, 4, 0.8], [2, 0, 2, 4, 0.75], [0, 0, 4, 3, 0.7], [5, 5, 6, 6, 0.6]])
    torchferry.convert(Apply(forward), x, tmp_path / "m.tflite", dynamic=ROWS)
    with torchferry.load(tmp_path / "m.tflite") as loaded:
        for boxes in (x, x / 2, x[1:]):
            np.testing.assert_array_equal(loaded(boxes)["output"], forward(boxes).numpy(), strict=True)


def test_high_rank(tmp_path):
    def forward(x):
        x = torch.cat(x.chunk(2, 1), 4)
        return x.softmax(3).sum(3), x.log_softmax(-1).mean((1, 6), keepdim=True), x.amax((0, 2)), x.sum()

    torchferry.convert(Apply(forward), torch.randn(2, 2, 1, 3, 2, 1, 2, 2), tmp_path / "m.tflite", dynamic=ROWS)
    assert_loaded_matches(tmp_path / "m.tflite", Apply(forward), [(3, 2, 1, 3, 2, 1, 2, 2)])


@pytest.mark.parametrize("file_name", ["m.tflite", pytest.param("m.pb", marks=pytest.mark.sweep)])
def test_each_draw_is_new_and_has_its_distribution(tmp_path, file_name):
    def forward(x):
        steps = torch.stack([x[row, :3] + torch.rand(3) for row in range(x.shape[0])])
        return x + torch.randn_like(x), x + torch.rand_like(x), x + torch.rand_like(x), steps, x + torch.rand(())

    torchferry.convert(Apply(forward), torch.randn(2, 500), tmp_path / file_name, dynamic=ROWS)
    zeros = np.zeros((20, 500), np.float32)
    with torchferry.load(tmp_path / file_name) as loaded:
        first = loaded(zeros)
        second = loaded(zeros)
    normal, uniform, other_uniform, steps, _ = first.values()
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.06)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((0, 0.5, 1), abs=0.02)
    assert not np.array_equal(uniform, other_uniform)
    assert len(np.unique(steps, axis=0)) == len(steps)
    assert not any(np.array_equal(first[name], second[name]) for name in first)


def test_a_sample_without_replacement_takes_weights_of_zero_last(tmp_path):
    weights = torch.tensor([[0.0, 0, 1, 0, 0], [0, 0, 0, 0, 2]])
    assert torchferry.convert(Apply(lambda x: torch.multinomial(x, 2)), weights, tmp_path / "m.tflite").verified
    with torchferry.load(tmp_path / "m.tflite") as loaded:
        assert loaded(weights)["output"][:, 0].tolist() == [2, 4]


def test_a_size_that_is_zero_at_some_lengths_works_there(tmp_path):
    def function(x):
        rows = x[: (x.shape[0] + 2) % 7]
        return rows, rows.softmax(-1) @ x.T, x[: round(x.shape[0] / 2)]

    model = Apply(function)
    result = torchferry.convert(model, torch.randn(6, 4), tmp_path / "m.tflite", dynamic={"x": {0: "length"}})
    assert_loaded_matches(result.files[0], model, [(length, 4) for length in (6, 5, 1, 12, 7)])
