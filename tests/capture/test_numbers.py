"""Random ops, floats other than float32, and integer arithmetic behave as they do in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROWS, Apply, assert_matches, convert_right, run_file
from torch import nn

import torchferry


def two_random_ops_per_iteration(x):
    for _ in range(x.size(0)):
        x = x + torch.randn_like(x) - torch.randn_like(x)
    return x / (2 * len(x)) ** 0.5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 2 * torch.randn_like(x),
        lambda x: x + torch.rand(x.shape) * torch.rand(x.shape),
        lambda x: F.dropout(x + 1, 0.3),
        lambda x: torch.bernoulli(x.sigmoid() / 2),
        lambda x: torch.normal(x + 1, 3.0),
        lambda x: x + torch.randint(2, 7, x.shape),
        lambda x: x + x.new_empty(x.shape).uniform_(-1, 3),
        lambda x: F.gumbel_softmax(torch.stack([x, x + 1], -1))[..., 0],
        lambda x: torch.multinomial(torch.stack([x.exp(), x.exp() * 3], -1).flatten(0, 1), 1),
        lambda x: F.rrelu(x - 1, training=True),
        lambda x: torch.distributions.Normal(x, x.sigmoid()).rsample(),
        two_random_ops_per_iteration,
    ],
)
def test_a_file_samples_from_the_models_distribution(tmp_path, function):
    result = torchferry.convert(Apply(function), torch.randn(3, 5), tmp_path / "m.onnx", dynamic=ROWS)
    assert result.verified
    assert any("draws its own" in warning for warning in result.warnings)

    x = torch.zeros(8, 20000)
    [actual] = run_file(result.files[0], x)
    expected = function(x).numpy()
    tolerance = 0.02 * expected.std() + 0.005
    np.testing.assert_allclose([actual.mean(), actual.std()], [expected.mean(), expected.std()], atol=tolerance)


def seeded(x):
    torch.manual_seed(0)
    return x + torch.randn(x.shape)


@pytest.mark.parametrize("function", [seeded, lambda x: x + torch.randn(3, generator=torch.Generator().manual_seed(1))])
def test_noise_from_the_models_own_seed_is_refused(tmp_path, function):
    with pytest.raises(torchferry.ConversionError, match="seed or generator of its own"):
        torchferry.convert(Apply(function), torch.randn(2, 3), tmp_path / "m.onnx")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_model_stored_in_another_float_converts(tmp_path, dtype):
    layers = [nn.Conv2d(2, 8, 3), nn.GELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 32), nn.LayerNorm(32)]
    model = nn.Sequential(*layers).to(dtype)
    x = torch.randn(2, 2, 8, 8, dtype=dtype)
    result = torchferry.convert(model, x, tmp_path / "m.onnx")
    if dtype == torch.float64:
        assert any("computes in float32" in warning for warning in result.warnings)
    if dtype == torch.bfloat16:
        assert any("computes in float32" in repair for repair in result.repairs)

    file_input = x.float() if dtype == torch.bfloat16 else x  # NumPy has no bfloat16
    [actual] = run_file(result.files[0], file_input)
    tolerance = max(1e-5, 8 * torch.finfo(dtype).eps)
    np.testing.assert_allclose(actual, model(x).detach().double(), atol=tolerance)


def test_integer_and_boolean_arithmetic_follows_pytorch(tmp_path):
    def arithmetic(x):
        byte = x.to(torch.uint8)
        return x // -3, x % -3, torch.fmod(x, 3), (x / 2).round(), byte * 7 - 200, (x > 0) + (x < -2), (x > 0) * 2.5

    model = Apply(arithmetic)
    result = torchferry.convert(model, torch.arange(6).view(2, 3), tmp_path / "m.onnx", dynamic=ROWS)
    assert_matches(result.files[0], model, torch.arange(-300, 300).view(4, -1))


def test_a_helper_has_other_noise_at_each_call_also_while_it_is_verified(tmp_path):
    def noise(x):
        return torch.randn_like(x)

    model = Apply(lambda x: (noise(x) - noise(x)) * int(x.shape[0] / 8) + sum(noise(x) * 0 for _ in range(2)))
    result = torchferry.convert(model, torch.randn(8, 5), tmp_path / "m.onnx", dynamic=ROWS)
    assert not any("constant over all probes" in warning for warning in result.warnings)
    [actual] = run_file(result.files[0], torch.zeros(8, 20000))
    assert actual.std() == pytest.approx(2**0.5, rel=0.02)


@pytest.mark.parametrize("prepare", [lambda: torch.manual_seed(0), lambda: None], ids=["seeded", "rewound"])
def test_noise_that_the_model_fixes_is_refused_beside_noise_that_it_does_not(tmp_path, prepare):
    def function(x):
        with torch.random.fork_rng():
            prepare()
            fixed = torch.randn_like(x)
        return x + 2 * fixed - torch.randn_like(x)

    with pytest.raises(torchferry.ConversionError, match="seed or generator of its own"):
        torchferry.convert(Apply(function), torch.randn(3, 5), tmp_path / "m.onnx")


@pytest.mark.parametrize("opset", [11, 18])
def test_a_power_of_integers_is_exact_and_wraps(tmp_path, opset):
    model = Apply(lambda x: (3**x, (x * 100 + 1) ** 5, (x.int() * 100 + 1) ** 5))
    result = torchferry.convert(model, torch.arange(4), tmp_path / "m.onnx", opset=opset)
    x = torch.tensor([0, 2, 39, 45])
    for actual, expected in zip(run_file(result.files[0], x), model(x), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_an_svd_converges_where_the_singular_values_fall_off_steeply(tmp_path):
    left, right = torch.linalg.qr(torch.randn(2, 31, 31, dtype=torch.float64)).Q
    model = Apply(torch.linalg.svdvals)
    result = torchferry.convert(model, left + right, tmp_path / "m.onnx")
    steep = left * torch.logspace(0, -5, 31, dtype=torch.float64) @ right
    np.testing.assert_allclose(run_file(result.files[0], steep)[0], model(steep), rtol=1e-8)


def test_random_numbers_may_be_drawn_on_another_path_than_the_examples(tmp_path):
    def subsample(x):
        if x.shape[0] > 16:
            x = x[torch.randperm(x.shape[0])[:16]]
        return x * 2

    result = convert_right(tmp_path, subsample, [(4,), (16,)], {"x": {0: "points"}})
    [drawn] = run_file(result.files[0], torch.arange(40.0))
    assert len(set(drawn)) == 16
    assert set(drawn) <= set(range(0, 80, 2))
