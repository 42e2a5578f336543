"""`--keep-outputs` chooses among the tensors and numbers that a model returns."""

import numpy as np
import pytest
import torch
from helpers import Apply, run_file

import torchferry
from torchferry.core.errors import UsageError


def several(x):
    return {"sum": x + 1, "count": int((x > 0).sum()), "features": [x * 2, x * 3]}


def convert(folder, function, **options):
    result = torchferry.convert(Apply(function), torch.randn(2, 3), folder / "m.onnx", **options)
    return result, [port["name"] for port in result.outputs]


@pytest.mark.parametrize(
    ("options", "names", "factors"),
    [
        ({"keep_outputs": ["features_1", 2]}, ["features_1", "features_0"], [3, 2]),
        ({"keep_outputs": ["features"], "output_names": ["a"]}, ["a", "features_1"], [2, 3]),
        ({"keep_outputs": ["features.1"]}, ["features_1"], [3]),
        ({"keep_outputs": ["c"], "output_names": ["a", "b", "c"]}, ["c"], [3]),
    ],
)
def test_outputs_are_kept_by_name_position_or_container(tmp_path, options, names, factors):
    result, got_names = convert(tmp_path, several, **options)
    assert got_names == names
    assert not result.warnings
    x = torch.randn(2, 3)
    np.testing.assert_allclose(run_file(result.files[0], x), [x * factor for factor in factors])


def test_what_only_other_outputs_need_is_not_converted(tmp_path):
    def with_extras(x):
        noise = torch.rand(3, generator=torch.Generator().manual_seed(1))
        return x.relu(), x + noise, torch.fft.fft(x), x.to_sparse(), torch.from_numpy(np.spacing(x.numpy()))

    result, _ = convert(tmp_path, with_extras, keep_outputs=["0"])
    x = torch.randn(2, 3)
    np.testing.assert_array_equal(run_file(result.files[0], x), [x.relu()])
    assert torchferry.verify(result.files[0], Apply(with_extras), x, keep_outputs=[0]).verified
    with pytest.raises(torchferry.ConversionError, match="spacing is compiled code"):
        convert(tmp_path, with_extras, keep_outputs=[4])


def test_a_dropped_number_is_warned_of(tmp_path):
    result, _ = convert(tmp_path, several)
    assert any("list count in --keep-outputs" in warning for warning in result.warnings)


def test_a_kept_number_follows_the_data(tmp_path):
    def numbers(x):
        steps = 0
        for steps in range(1, 4):  # noqa: B007
            x = x * 2
            if x.sum() > 10:
                break
        return {"x": x, "steps": steps, "count": int((x > 0).sum()), "mean": x.mean().item(), "any": bool(x.max() > 0)}

    names = ["steps", "count", "mean", "any"]
    result, _ = convert(tmp_path, numbers, keep_outputs=names)
    assert [port["dtype"] for port in result.outputs] == ["int64", "int64", "float32", "bool"]
    for value in (-1.0, 0.5, 2.0):
        x = torch.full((2, 3), value)
        assert run_file(result.files[0], x) == [numbers(x)[name] for name in names]


def test_a_number_that_changes_its_type_is_refused(tmp_path):
    with pytest.raises(torchferry.ConversionError, match=r"result\[1\] is int for the example, and float"):
        convert(tmp_path, lambda x: (x, 0.5 if x.sum() > 1e6 else 1), keep_outputs=[1])


@pytest.mark.parametrize("keep", [["summ"], [4], [], "sum"])
def test_a_wrong_choice_is_a_usage_error(tmp_path, keep):
    with pytest.raises(UsageError, match="--keep-outputs"):
        convert(tmp_path, several, keep_outputs=keep)


@pytest.mark.parametrize("keep", [None, [0]])
def test_a_number_may_stand_in_for_a_scalar_tensor(tmp_path, keep):
    model = Apply(lambda x: (x[x > 0].mean() if (x > 0).any() else 0, x * 2))
    result = torchferry.convert(model, torch.tensor([1.0, -2, 3]), tmp_path / "m.onnx", keep_outputs=keep)
    for values, expected in [([2.0, 5, -1], 3.5), ([-1.0, -2, -3], 0)]:
        mean = run_file(result.files[0], torch.tensor(values))[0]
        assert (mean.dtype, mean.shape, mean.item()) == (np.float32, (), expected)
