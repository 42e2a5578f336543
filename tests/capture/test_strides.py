"""Strides stay symbolic, `as_strided` reads the right memory, and a convolution may have a dynamic number of groups."""

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, ROWS, convert_right, limits, op_types

SIGNALS = [(2, 30), (3, 11), (2, 47)]
LENGTH = {"x": {1: "length"}}
RAMP = torch.arange(100.0)


def frames(signal):
    count = 1 + (signal.size(0) - 5) // 2
    return signal.as_strided((count, 5), (2 * signal.stride(0), signal.stride(0)))


def test_frames_are_cut_from_any_view(tmp_path):
    def model(x):
        x = x[:2]
        views = [x[0], x[-1, 1:], x[1, ::2], x.t()[:, 1], torch.cat([x[0].flip(0), x[1]])]
        return [frames(view) * 1 for view in views]

    convert_right(tmp_path, model, SIGNALS, ROWS, ranges={"batch": (2, 9), "length": (10, 99)})


def test_as_strided_follows_the_memory_and_not_the_order_of_the_axes(tmp_path):
    def model(x):
        column_major = x.t() * 2
        beyond_the_view = x[0, :1].as_strided((x.shape[1], 2), (1, x.shape[1]))
        from_constant = RAMP.as_strided((x.shape[1], 2), (2, 1), 1)
        return column_major.as_strided((x.shape[1],), (1,), 2), beyond_the_view, from_constant

    convert_right(tmp_path, model, [(2, 30), (2, 2), (2, 47)], LENGTH, ranges={"length": (2, 49)})


def test_writes_go_through_as_strided_both_ways(tmp_path):
    def model(x):
        y = x.clone()
        every_other = y.as_strided((y.numel() // 2,), (2,))
        every_other.mul_(3)
        y[0] += 1
        return y, every_other * 1

    convert_right(tmp_path, model, [(2, 30), (2, 1), (2, 47)], LENGTH)


def test_a_view_that_leaves_the_memory_is_a_limit(tmp_path):
    result = convert_right(tmp_path, lambda x: x.as_strided((3, 4), (2, 1)) * 1, [(1, 30), (1, 8)], LENGTH)
    assert limits(result) == ["length is at least 8"]


def test_strides_have_their_true_values_at_size_one(tmp_path):
    def model(x):
        tensors = [x, x.permute(0, 2, 1).relu(), x[:, 1:, None], x.transpose(1, 2).contiguous()]
        return [torch.tensor([*y.stride(), y.storage_offset()]) for y in tensors]

    convert_right(tmp_path, model, [(2, 3, 5), (1, 3, 5), (2, 3, 1), (1, 3, 1), (4, 3, 2)], {"x": {0: "n", 2: "w"}})


def test_a_test_for_channels_last_is_a_branch(tmp_path):
    def model(x):
        return x + 1 if x.stride()[1] == 1 else x - 1

    convert_right(tmp_path, model, [(2, 3, 4, 5), (2, 3, 1, 1), (1, 3, 1, 4)], IMAGE)


@pytest.mark.parametrize("opset", [11, 18])
def test_groups_may_follow_the_batch(tmp_path, opset):
    def model(x):
        batch = x.shape[0]
        folded = x.reshape(1, -1, *x.shape[2:])
        weight = x[:, :, None, :3, :2].repeat(1, 1, 2, 1, 1).reshape(-1, 2, 3, 2).cumsum(1)
        bias = x[:, :, 0, 0].flatten()
        return [
            F.conv2d(folded, weight, bias, (2, 1), 1, (1, 2), batch),
            F.conv2d(folded[0], weight, padding="same", groups=batch),
            F.conv2d(folded, weight[:, :1], groups=2 * batch),
            F.conv_transpose2d(folded, weight, bias, 2, 1, (1, 0), batch, (1, 2)),
            F.conv_transpose1d(folded[:, :, 0], weight[:, :, 0], stride=3, groups=batch),
        ]

    shapes = [(2, 2, 5, 6), (1, 2, 4, 4), (3, 2, 7, 3)]
    convert_right(tmp_path, model, shapes, IMAGE, opset=opset, ranges={"height": (3, 99), "width": (3, 99)})


def test_one_filter_for_all_channels_stays_a_convolution(tmp_path):
    def blur(x):
        folded = x.reshape(1, -1, *x.shape[2:])
        channels = folded.shape[1]
        return F.conv2d(folded, RAMP[:4].view(1, 1, 2, 2).repeat(channels, 1, 1, 1), groups=channels)

    result = convert_right(tmp_path, blur, [(2, 3, 5, 6), (1, 3, 5, 6), (5, 3, 5, 6)], {"x": {0: "batch"}})
    assert "Conv" in op_types(result.files[0])


@pytest.mark.parametrize(
    "view_or_copy",
    [
        lambda y: y[:, ::2].reshape(-1),
        lambda y: y[:, ::3].transpose(1, 2).reshape(-1, (y.shape[1] + 2) // 3),
        lambda y: y[:, :5].flatten(0, 1),
        lambda y: y[:, 2:].contiguous(),
        lambda y: y.diagonal().reshape(-1),
    ],
)
def test_a_reshape_sees_a_later_write_at_just_the_sizes_where_it_is_a_view(tmp_path, view_or_copy):
    def function(x):
        y = x * 2
        z = view_or_copy(y)
        y += 1
        return z

    shapes = [(batch, length, 4) for batch in (2, 1, 3) for length in (7, 3, 4, 5, 6, 10, 12, 13)]
    convert_right(tmp_path, function, shapes, {"x": {0: "batch", 1: "length"}})


@pytest.mark.parametrize("overlapping", [lambda y: y.expand(3, *y.shape), lambda y: y.unfold(1, 3, 1).transpose(0, 1)])
def test_a_write_to_part_of_an_overlapping_view_reaches_every_repeat(tmp_path, overlapping):
    def function(x):
        y = x * 2
        view = overlapping(y)
        view[0][-1].zero_()
        return y, view

    convert_right(tmp_path, function, SIGNALS, {"x": {0: "batch", 1: "length"}})


@pytest.mark.parametrize("view_or_copy", [lambda y: y[:, :7].reshape(-1), lambda y: y.T.contiguous()])
def test_a_write_to_a_reshape_reaches_its_source_at_just_the_sizes_where_it_is_a_view(tmp_path, view_or_copy):
    def function(x):
        y = x * 2
        view_or_copy(y).add_(1)
        return y

    shapes = [(batch, length) for batch in (3, 1) for length in (5, 1, 7, 9)]
    convert_right(tmp_path, function, shapes, {"x": {0: "batch", 1: "length"}})
