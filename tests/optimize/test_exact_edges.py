"""Where the graph shows that an edge of an operator matters, the file is exact there. Other graphs keep their nodes."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from edges import TARGETS, assert_right_on
from helpers import IMAGE, Apply, convert_right, op_types
from torch import nn

on_targets = pytest.mark.parametrize(
    "options",
    [pytest.param(options, id=name, marks=[pytest.mark.sweep] if options else []) for name, options in TARGETS.items()],
)


@on_targets
def test_saturated_activations_before_a_logarithm_or_a_divisor(tmp_path, options):
    table = {
        "log": lambda x: x.sigmoid().t().clamp_min(1e-30).log(),
        "normalized": lambda x: F.normalize((x - 1).sigmoid(), p=1, eps=1e-30),
        "weighted mean": lambda x: ((x - 2).sigmoid() @ torch.tensor([0.1, 0.2, 0.3, 0.4])).log(),
        "blurred": lambda x: F.conv1d((x - 3).sigmoid(), torch.ones(1, 2, 2)).log(),
        "negative power": lambda x: (x + 1).sigmoid() ** -0.25,
        "squashed Gaussian": lambda x: (1 - (x / 4).tanh() ** 2 + 1e-6).log(),
    }
    logits = torch.tensor([[-14.0, -16, -18, -20], [-30, -34, -50, -60]])
    assert_right_on(tmp_path, table, torch.rand(2, 4), [logits], **options)


def test_saturated_scores_keep_their_order(tmp_path):
    table = {
        "argmax": lambda x: x.sigmoid().argmax(1),
        "topk": lambda x: (x + 1).sigmoid().topk(2).indices,
        "tiny threshold": lambda x: (x - 1).sigmoid() > 1e-10,
    }
    assert_right_on(tmp_path, table, torch.rand(1, 4), [torch.tensor([[-25.0, -20, -30, -23]])])


def test_a_small_softplus_keeps_its_digits_in_an_engine(tmp_path):
    scales = torch.tensor([-30.0, -12, -4.1, -3.9, 0, 40])
    assert_right_on(tmp_path, {"log": lambda x: F.softplus(x).log()}, torch.rand(6), [scales], to="tflite")


def test_a_sigmoid_is_found_inside_a_loop(tmp_path):
    def likelihood(x):
        total = torch.ones_like(x[0])
        for index in range(x.shape[0]):
            total = total * x[index].sigmoid()
        return total.log()

    logits = torch.full((3, 2), -19.0)
    result = assert_right_on(tmp_path, {"log": likelihood}, torch.rand(4, 2), [logits], dynamic={"x": {0: "steps"}})
    assert "Loop" in op_types(result.files[0])


def test_an_ordinary_network_keeps_its_nodes(tmp_path):
    def network(x, conv, norm):
        x = F.max_pool2d(F.silu(norm(conv(x))), 2)
        centered = x - x.mean(1, keepdim=True)
        return (centered / (centered.pow(2).mean(1, keepdim=True) + 1e-3).sqrt()).mean((2, 3))

    model = Apply(network, conv=nn.Conv2d(3, 8, 1), norm=nn.InstanceNorm2d(8))
    result = convert_right(tmp_path, model, [(2, 3, 8, 8)], IMAGE)
    expected = "Conv InstanceNormalization Sigmoid Mul MaxPool ReduceMean Sub Pow ReduceMean Add Sqrt Div ReduceMean"
    assert op_types(result.files[0]) == expected.split()


MAXIMA = {
    "amax": lambda x: x.amax(3),
    "amin": lambda x: x.amin(2),
    "argmax": lambda x: x.argmax(3),
    "argmin": lambda x: x.argmin(2, keepdim=True),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "global max_pool": lambda x: F.adaptive_max_pool2d(x, 1),
    "maximum": lambda x: torch.maximum(x, x.flip(3)),
    "clamp": lambda x: x.clamp(0, 1),
    "relu": torch.relu,
    "sign": torch.sign,
    "topk": lambda x: x.topk(2).values,
}


def with_holes():
    x = torch.randn(1, 2, 4, 6)
    x[0, 0, 1, 2:4] = math.nan
    x[0, 0, 3, 0] = math.nan
    return x


@on_targets
def test_nan_passes_through_maxima_if_the_model_tests_for_it(tmp_path, options):
    table = MAXIMA | {"isnan": torch.isnan}
    assert_right_on(tmp_path, table, torch.randn(1, 2, 4, 6), [with_holes()], **options)


def test_nan_passes_through_maxima_if_the_example_holds_one(tmp_path):
    table = {
        "indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[1],
        "scatter": lambda x: x.scatter_reduce(3, torch.ones_like(x, dtype=torch.int64), x, "amin"),
    }
    assert_right_on(tmp_path, table, with_holes(), [with_holes().flip(3)])


def test_a_window_that_is_all_masked_out_is_minus_infinity(tmp_path):
    table = {"max_pool": lambda x: F.max_pool2d(x.masked_fill(x > 9, -math.inf), 2)}
    assert_right_on(tmp_path, table, torch.rand(1, 1, 4, 4), [torch.full((1, 1, 4, 4), 10.0)])


@pytest.mark.parametrize("dynamic", [None, IMAGE])
def test_a_pooling_that_spreads_nan_is_warned_of(tmp_path, dynamic):
    result = convert_right(tmp_path, lambda x: F.adaptive_avg_pool2d(x, 3).nan_to_num(), [(2, 1, 7, 8)], dynamic)
    assert any("MatMul" in warning and "NaN" in warning for warning in result.warnings)


def sample_row(picture, mode, padding, align_corners, x):
    grid = torch.stack([x, torch.full_like(x, 0.1)], -1)
    return F.grid_sample(picture, grid[None, None], mode, padding, align_corners)


@on_targets
def test_sampling_far_outside_the_picture(tmp_path, options):
    picture = torch.rand(1, 1, 4, 5)
    settings = [
        ("bilinear", "zeros", False),
        ("bilinear", "border", True),
        ("bilinear", "reflection", False),
        ("nearest", "border", False),
        ("bicubic", "border", True),
    ]
    table = {str(setting): functools.partial(sample_row, picture, *setting) for setting in settings}
    far = torch.tensor([1.5, 1e10, 1e20, -1e10, -1e20])
    assert_right_on(tmp_path, table, torch.rand(5), [far], **options)


def test_sampling_at_coordinates_that_are_not_finite(tmp_path):
    picture = torch.rand(1, 1, 4, 5)
    settings = [(mode, padding, True) for mode in ("bilinear", "nearest", "bicubic") for padding in ("zeros", "border")]
    table = {str(setting): functools.partial(sample_row, picture, *setting) for setting in settings}
    coordinates = torch.tensor([0.3, math.inf, -math.inf, math.nan])
    assert_right_on(tmp_path, table | {"isnan": torch.isnan}, torch.rand(4), [coordinates])


def standardized(x, axes):
    deviation, mean = torch.std_mean(x, axes, keepdim=True)
    return (x - mean) / (deviation + 1e-6)


@on_targets
def test_flat_frames(tmp_path, options):
    table = {
        "standardized": lambda x: standardized(x, (2, 3)),
        "flattened": lambda x: standardized(x.flatten(1), 1),
        "group norm": lambda x: F.group_norm(x, 1),
        "mean": lambda x: x.mean((2, 3)),
        "sum": torch.sum,
    }
    frames = [torch.full((1, 2, 300, 400), level) for level in (0.7, 65535.0)]
    dynamic = {"x": {2: "height", 3: "width"}}
    assert_right_on(tmp_path, table, torch.rand(1, 2, 6, 8), frames, dynamic=dynamic, **options)


@on_targets
def test_the_sign_of_a_zero_reaches_atan2(tmp_path, options):
    table = {
        "negated": lambda x: torch.atan2(x[0], -x[1]),
        "chosen": lambda x: torch.atan2(x[0], torch.where(x[1] < 0.5, -x[1], x[1])),
    }
    x = torch.tensor([[0.0, 0.0, 1.0, -1.0], [0.0, 1.0, 0.0, 0.0]])
    assert_right_on(tmp_path, table, torch.rand(2, 4), [x, -x], **options)


@pytest.mark.parametrize(("shift", "is_exact"), [(0, False), (-16, True)])
def test_an_activation_at_an_output_is_exact_only_if_verification_needs_that(tmp_path, shift, is_exact):
    result = convert_right(tmp_path, lambda x: F.silu(x / 2 + shift), [(4, 256)])
    assert ("Sigmoid" not in op_types(result.files[0])) == is_exact
