"""Sizes stay dynamic, whatever Python does with them."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.onnx.operators
from helpers import IMAGE, ROWS, Apply, assert_matches, convert_right, limits, op_types, run_file
from torch import nn

import torchferry

SHAPES = [(2, 3, 8, 12), (1, 3, 13, 6), (3, 3, 70, 131)]


def padded_if_needed(x):
    height, width = x.shape[2:]
    if height % 4 or width % 4:
        x = F.pad(x, (0, -width % 4, 0, -height % 4))
    return F.avg_pool2d(x, 4)


def resized_if_needed(x):
    small = F.interpolate(F.max_pool2d(x, 2), scale_factor=2)
    if small.shape != x.shape:
        small = F.interpolate(small, x.shape[2:], mode="bilinear")
    return small + x


def checking_the_type(x):
    width = x.shape[3]
    return x * width if type(width) is int and isinstance(width, int) else -x


@functools.cache
def ramp(length):
    return torch.arange(length).float()


def printing_sizes(x):
    print("shape", x.shape, f"{x.shape[2]} rows")
    torch._assert(x.shape[1] == 3, f"got {x.shape[2]}")
    return x + 1


IDIOMS = {
    "int": lambda x: x * (int(x.shape[2]) // 64 + 1),
    "len": lambda x: x.reshape(len(x), -1),
    "float": lambda x: x / float(x.size(2) * x.size(3)) ** 0.5,
    "math": lambda x: x[..., : int(math.sqrt(x.shape[3])) + math.ceil(math.log2(x.shape[2]))],
    "min and max": lambda x: x[:, :, : min(x.shape[2:]), : max(x.shape[3] - 9, 2)],
    "numpy numbers": lambda x: (
        F.pad(x, (0, int(np.ceil(x.shape[3] / 5) * 5 - x.shape[3]))) / float(np.prod(x.shape[2:]))
    ),
    "numpy arrays": lambda x: (
        x + torch.from_numpy(np.linspace(0, 1, x.shape[3])).float() * torch.tensor(np.arange(x.shape[3]))
    ),
    "range": lambda x: x[..., list(range(x.shape[3]))[::-1]] + torch.FloatTensor(range(x.shape[3])),
    "comprehension": lambda x: x + torch.tensor([i / 10 - 1 for i in range(x.shape[3])]),
    "numpy grid": lambda x: x[:, :2] + torch.tensor(np.mgrid[0 : x.shape[2], 0 : x.shape[3]]),
    "numpy sizes": lambda x: F.interpolate(x, tuple(np.array(x.shape[2:]) // 2 + 1)),
    "window": lambda x: x * torch.hann_window(x.shape[3]) + torch.hamming_window(x.shape[3], periodic=False),
    "padded pooling": lambda x: F.max_pool2d(x, (x.shape[2] // 2 + 1, 2), padding=(x.shape[2] % 2, 1)),
    "repeated list": lambda x: torch.cat([x[:1]] * x.shape[0], 1),
    "size numel": lambda x: x.sum((2, 3)) / x.shape[2:].numel(),
    "tensor of sizes": lambda x: x[:, :2, 0, 0] / torch.tensor([x.shape[2], x.shape[3]]),
    "scale factor": lambda x: F.interpolate(x[:, :, :4, :4], scale_factor=(x.shape[2] + 0.1) / 4, mode="bilinear"),
    "pooling kernel": lambda x: F.max_pool2d(x, (x.shape[2] // 2, x.shape[3])) + F.avg_pool2d(x, x.shape[2:]),
    "groups": lambda x: F.conv2d(
        x.reshape(1, -1, *x.shape[2:]), x[..., :1, :1].expand(-1, -1, 2, 2), groups=x.shape[0]
    ),
    "type": checking_the_type,
    "lru_cache": lambda x: x + ramp(x.shape[3]),
    "messages": printing_sizes,
    "padding": padded_if_needed,
    "resizing": resized_if_needed,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_no_size_is_specialized_and_no_if_is_needed(tmp_path, name):
    result = convert_right(tmp_path, IDIOMS[name], SHAPES, IMAGE)
    assert "If" not in op_types(result.files[0])


def test_axes_of_size_one_in_the_example_stay_dynamic(tmp_path):
    model = Apply(lambda x: (x + x.mean((2, 3), True)).flatten(2).transpose(1, 2))
    convert_right(tmp_path, model, [(1, 3, 1, 1), (4, 3, 5, 2)], IMAGE)


def test_a_write_that_aliases_the_input_only_at_size_one_matches_at_every_size(tmp_path):
    def write_to_copy(x):
        x.t().contiguous().mul_(2)
        return x + 0

    convert_right(tmp_path, write_to_copy, [(1, 4), (3, 4)], {"x": {0: "batch"}})


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = torch.zeros(0)
        self.tables = {}

    def forward(self, x):
        if self.grid.shape != x.shape[1:]:
            self.grid = torch.arange(x.shape[1]).float()
        key = (x.shape[1], x.dtype)
        if key not in self.tables:
            self.tables[key] = torch.linspace(0, 1, x.shape[1])
        return x * self.grid + self.tables[key]


def test_a_warm_cache_does_not_hide_a_shape_constraint(tmp_path):
    model = Apply(lambda x, cached: cached(x).view(len(x), 2, -1), cached=Cached())
    model(torch.zeros(2, 7 * 2))
    result = convert_right(tmp_path, model, [(2, 4), (1, 14)], ROWS)
    assert limits(result) == ["length is a multiple of 2"]


def test_a_warm_cache_leaves_no_if(tmp_path):
    model = Cached()
    model(torch.zeros(2, 5))
    result = convert_right(tmp_path, model, [(2, 5), (1, 9), (3, 5)], ROWS)
    assert "If" not in op_types(result.files[0])


class Switch(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, x):
        return x.sin() if x.shape[1] > self.threshold else x.cos() if x.shape[0] == self.threshold else x * 2


def test_paths_join_where_each_module_returns(tmp_path):
    model = nn.Sequential(*(Switch(threshold) for threshold in range(2, 12)))
    result = convert_right(tmp_path, model, [(2, 5), (7, 3), (4, 30), (11, 1), (9, 9)], {"input": ROWS["x"]})
    assert op_types(result.files[0]).count("If") == 10


def test_an_if_holds_only_what_differs(tmp_path):
    model = Apply(lambda x, conv: conv(F.avg_pool2d(x, 2) if x.shape[2] > 40 else x).relu(), conv=nn.Conv2d(3, 4, 1))
    result = convert_right(tmp_path, model, SHAPES, IMAGE)
    assert {"If", "Conv", "Relu"} <= set(op_types(result.files[0]))


def test_a_branch_at_one_large_size_is_found(tmp_path):
    convert_right(tmp_path, lambda x: -x if x.shape[1] // 32 == 301 else x, [(1, 5), (1, 9640), (1, 9700)], ROWS)


def test_many_branches_in_a_row_that_one_graph_covers_leave_no_if(tmp_path):
    def pyramid(x):
        for _ in range(5):
            if x.shape[2] % 2 == 1 or x.shape[3] % 2 == 1:
                x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
            x = F.avg_pool2d(x, 2)
        return x

    result = convert_right(tmp_path, pyramid, [(1, 2, 64, 64), (2, 2, 37, 50), (1, 2, 44, 97)], IMAGE)
    assert "If" not in op_types(result.files[0])


def test_a_range_removes_a_branch_outside_it(tmp_path):
    model = Apply(lambda x: -x if x.shape[1] > 99 else x + 1)
    result = convert_right(tmp_path, model, [(2, 5), (1, 64)], ROWS, ranges={"length": (2, 64)})
    assert "If" not in op_types(result.files[0])
    assert limits(result) == ["length is between 2 and 64"]


def test_what_pytorch_rejects_becomes_a_limit(tmp_path):
    def blocks(x):
        assert x.shape[0] <= 6, "too many"
        return x.view(x.shape[0], -1, 8).sum(2)

    result = convert_right(tmp_path, blocks, [(2, 16), (6, 40)], ROWS)
    assert limits(result) == ["batch is at most 6", "length is a multiple of 8"]
    with torchferry.load(result.files[0]) as run, pytest.raises(torchferry.ConversionError, match="multiple of 8"):
        run(x=np.zeros((2, 12), np.float32))


def test_an_axis_that_the_weights_fix_becomes_static_with_a_warning(tmp_path):
    result = convert_right(tmp_path, nn.Linear(4, 2), [(3, 4), (1, 4)], {"input": {0: "batch", 1: "features"}})
    assert result.inputs[0]["shape"] == ["batch", 4]
    assert any("features" in warning for warning in result.warnings)


def collecting_pairs(x):
    pairs = []
    for step in range(1, x.shape[1]):
        pairs.append((x[:, step - 1], x[:, step]))
    return sum(a * b for a, b in pairs)


@pytest.mark.parametrize(
    ("function", "line"), [(collecting_pairs, "for step in range"), (lambda x: x * len(str(x.shape[1])), "len(str(")]
)
def test_code_that_would_specialize_a_size_is_refused_with_its_line(tmp_path, function, line):
    with pytest.raises(torchferry.ConversionError) as raised:
        torchferry.convert(Apply(function), torch.randn(2, 4), tmp_path / "m.onnx", dynamic=ROWS)
    assert "test_sizes.py" in raised.value.where
    assert line in raised.value.where
    assert "--accept-limits" in raised.value.hint
    assert not list(tmp_path.iterdir())


def test_an_accepted_limit_makes_the_file_fail_outside_it(tmp_path):
    result = convert_right(tmp_path, collecting_pairs, [(2, 4), (5, 4)], ROWS, accept_limits=True)
    assert any("length" in text for text in limits(result))
    with pytest.raises(Exception, match="out of data bounds"):
        run_file(result.files[0], torch.randn(2, 9))


def test_branches_on_data_become_ifs(tmp_path):
    model = Apply(lambda x: x / 255 if x.max() > 2 else x + 1)
    result = torchferry.convert(model, torch.rand(2, 3), tmp_path / "m.onnx")
    assert not result.warnings
    for factor in (1, 255):
        assert_matches(result.files[0], model, torch.rand(2, 3) * factor)


def with_a_rare_branch(x):
    return -x if x.sum() == 12345 else x + 1


RARE_INPUT = torch.tensor([12345.0, 0, 0])


def test_a_branch_that_no_probe_reaches_is_captured_with_a_warning(tmp_path):
    model = Apply(with_a_rare_branch)
    result = torchferry.convert(model, torch.rand(3), tmp_path / "m.onnx")
    assert any("No probe reached" in warning for warning in result.warnings)
    assert_matches(result.files[0], model, RARE_INPUT)


def test_a_sample_that_reaches_the_branch_removes_the_warning(tmp_path):
    result = torchferry.convert(Apply(with_a_rare_branch), torch.rand(3), tmp_path / "m.onnx", samples=[RARE_INPUT])
    assert not result.warnings


def test_tensors_used_as_python_numbers_stay_inputs(tmp_path):
    class Step(nn.Module):
        def forward(self, x, step, strength):
            return x * float(strength) * [0.5, 1.5, 4.0, 8.0][step] + x[: int(step) + 1].sum()

    result = torchferry.convert(Step(), (torch.rand(5), torch.tensor(1), torch.tensor(0.5)), tmp_path / "m.onnx")
    assert_matches(result.files[0], Step(), torch.rand(5), torch.tensor(3), torch.tensor(-2.0))


GRIDS = {}


def keyed_on_text(x):
    if str(x.size()) not in GRIDS:
        GRIDS[str(x.size())] = torch.linspace(-1, 1, x.size(3))
    name = f"{x.shape[2]}x{x.shape[3]}"
    if name not in GRIDS:
        GRIDS[name] = torch.arange(x.shape[2]).view(-1, 1)
    return x + GRIDS[str(x.size())] * GRIDS[name]


def test_a_cache_keyed_on_the_text_of_a_size_stays_dynamic_and_keeps_plain_keys(tmp_path):
    convert_right(tmp_path, keyed_on_text, SHAPES, IMAGE)
    assert all(isinstance(key, str) and key.isascii() for key in GRIDS)


def test_a_write_to_a_crop_that_is_a_copy_only_where_it_cuts_matches_at_every_size(tmp_path):
    def write_to_crop(x):
        y = x * 1
        y[:, :32].contiguous().sub_(0.5)
        return y

    convert_right(tmp_path, write_to_crop, [(2, 224), (2, 32), (1, 50), (3, 7)], ROWS)


def test_an_error_that_the_model_catches_is_a_branch(tmp_path):
    def with_fallback(x):
        try:
            return x + torch.arange(64)[: x.shape[1]]
        except RuntimeError:
            return x * 2

    result = convert_right(tmp_path, with_fallback, [(2, 9), (1, 64), (2, 110)], ROWS)
    assert not result.valid_for


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, np.linspace(0, x.shape[1] - 1, 8).astype(int)],
        lambda x: x * int(math.log10(x.shape[1])),
        lambda x: x * (x.shape[1] // 0.1) / 1000,
    ],
)
def test_float_arithmetic_on_sizes_rounds_as_python_does(tmp_path, function):
    convert_right(tmp_path, function, [(1, 9), (1, 62), (1, 123), (1, 1000)], ROWS)


def test_shapes_may_be_handled_as_tensors(tmp_path):
    def project(x):
        shape = torch.onnx.operators.shape_as_tensor(x)
        rows = torch.onnx.operators.reshape_from_tensor_shape(x, torch.cat([torch.tensor([-1]), shape[2:]]))
        return torch.onnx.operators.reshape_from_tensor_shape(rows[:, :2], torch.cat([shape[:2], torch.tensor([-1])]))

    convert_right(tmp_path, project, [(2, 3, 4), (5, 1, 4)], {"x": {0: "batch", 1: "length"}})
