"""Every guard ends as proved, merged, a limit of PyTorch's own, or checked by the file."""

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, ROWS, Apply, assert_matches, convert_right, limits, op_types, run_file

import torchferry
from torchferry.shapes.solver import Solver, Verdict


def outcomes(result):
    return [guard["outcome"] for guard in result.guards]


def rare_area(x):
    if x.size(0) * x.size(1) == 211 * 173:
        return x - 1
    return x * 2


def rare_pair(x):
    if x.shape == (211, 173):
        return x - 1
    return x * 2


def rare_after_striding(x):
    y = x[::2, ::3]
    if y.size(0) * 1000 + y.size(1) == 106_058:
        return y - 1
    return y * 2


def rare_flags(x):
    is_tall = x.size(0) % 100 == 11
    is_wide = x.size(1) % 100 == 73
    if is_tall & is_wide & (x.numel() > 30_000):
        return x - 1
    return x * 2


@pytest.mark.parametrize("function", [rare_area, rare_pair, rare_after_striding, rare_flags])
def test_a_side_that_no_sampled_size_takes_is_in_the_file(tmp_path, function):
    result = convert_right(tmp_path, function, [(5, 7), (211, 173), (211, 176), (173, 211)], ROWS)
    assert "merged" in outcomes(result)
    assert not limits(result)


def padded_to_windows(x):
    x = F.pad(x, (0, -x.size(1) % 7))
    if (x.size(1) * x.size(0)) % 7 != 0 or (x.size(1) // 7) * 7 < x.size(1):
        return x - 1
    return x * 2


def test_a_side_that_no_size_takes_is_proved_away(tmp_path):
    result = convert_right(tmp_path, padded_to_windows, [(2, 5), (3, 14), (1, 1)], ROWS)
    assert set(outcomes(result)) == {"proved"}
    assert "If" not in op_types(result.files[0])


def even_only(x):
    if x.size(1) % 2:
        raise ValueError("The length must be even.")
    return x * 2


def test_a_side_on_which_the_model_raises_is_a_limit(tmp_path):
    result = convert_right(tmp_path, even_only, [(2, 4), (3, 10)], ROWS)
    [guard] = result.guards
    assert guard["outcome"] == "limit"
    assert guard["where"].startswith("test_guards.py:")
    assert "length" in guard["condition"]
    assert len(limits(result)) == 1


def test_a_guard_that_the_solver_gives_up_on_is_checked_by_the_file(tmp_path, monkeypatch):
    def model(x):
        return x - 1 if x.size(0) * 1009 + x.size(1) * x.size(1) * 7 == 211 * 1009 + 173 * 173 * 7 else x * 2

    monkeypatch.setattr(Solver, "find", lambda *_: Verdict.UNDECIDED)
    result = convert_right(tmp_path, model, [(5, 7), (3, 4)], ROWS)
    assert outcomes(result) == ["checked"]
    assert any("could not be proved" in warning for warning in result.warnings)
    with pytest.raises(Exception, match="out of data bounds"):
        run_file(result.files[0], torch.zeros(211, 173))


def test_a_limit_of_the_tracer_is_not_reported_as_the_models(tmp_path):
    def model(x):
        return x + torch.frombuffer(bytearray(4 * x.size(0).__index__()), dtype=torch.float32)[:, None]

    with pytest.raises(torchferry.ConversionError, match="batch"):
        torchferry.convert(Apply(model), torch.randn(2, 3), tmp_path / "model.onnx", dynamic={"x": {0: "batch"}})


def test_a_size_that_is_lost_inside_vmap_is_right_or_refused(tmp_path):
    def model(x):
        return torch.vmap(lambda image: F.conv2d(image[None], image[:, None, :2, :2], groups=3)[0])(x)

    try:
        result = convert_right(tmp_path, model, [(2, 3, 5, 5), (3, 3, 6, 5)], IMAGE)
    except torchferry.ConversionError as error:
        assert "The model runs at batch=" in str(error)
    else:
        assert not limits(result) or "batch" not in " ".join(limits(result))


def test_running_out_of_memory_is_no_limit(tmp_path):
    def model(x):
        if x.size(1) > 50:
            raise MemoryError
        return x * 2

    with pytest.raises(torchferry.ConversionError, match="too large to try"):
        torchferry.convert(Apply(model), torch.randn(2, 3), tmp_path / "model.onnx", dynamic=ROWS)


def test_a_side_that_needs_too_much_memory_is_traced_on_a_small_input(tmp_path):
    def model(x):
        if x.size(1) > 50:
            return x - x.new_ones(1 + x.size(1) // 51 * 2**50)[0]
        return x * 2

    result = convert_right(tmp_path, model, [(2, 3), (1, 50)], ROWS)
    assert outcomes(result) == ["merged"]
    assert not limits(result)
    assert any("No probe reached" in warning for warning in result.warnings)


def test_sizes_at_which_a_tensor_would_fill_the_memory_are_not_run(tmp_path):
    def model(x):
        scores = (x[:, :, None] * x[:, None, :]).sum(-1)
        return scores / 2 if x.size(1) > 30_000 else scores

    result = convert_right(tmp_path, model, [(2, 3), (1, 50)], ROWS)
    assert outcomes(result) == ["merged"]
    assert max(max(check["sizes"].values()) for check in result.checks) < 30_000
    assert any("No probe reached" in warning for warning in result.warnings)


def test_a_branch_on_data_before_a_product_of_sizes(tmp_path):
    model = Apply(lambda x: (x.relu() if x.sum() > 0 else x.sin()).flatten())
    sample = -torch.ones(137, 211)
    result = torchferry.convert(model, torch.ones(2, 3), tmp_path / "model.onnx", dynamic=ROWS, samples=[sample])
    assert_matches(result.files[0], model, sample)


def test_verify_says_when_it_cannot_see_the_guards(tmp_path):
    result = convert_right(tmp_path, lambda x: x * 2, [(2, 3)], ROWS)

    def opaque(x):
        return x * 2 + 0 * hash((x.size(1).__index__(),))

    checked = torchferry.verify(result.files[0], Apply(opaque), torch.randn(2, 3))
    assert any("guards could be seen" in warning for warning in checked.warnings)
