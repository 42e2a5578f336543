"""Verification sees faults at the edges, and skips what shows nothing without refusing a good model."""

import pytest
import torch
from helpers import Apply, assert_matches
from onnx_files import save_onnx_text
from torch import nn

import torchferry
from torchferry.verification import model_reference


class Masked(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, mask):
        return self.function(x, mask)


def skipped(result):
    return {check["probe"]: check["skipped"] for check in result.checks if "skipped" in check}


def verify_other_model(folder, in_file, in_model, inputs, wrap=Apply):
    """Verifies the file of one function against another."""
    torchferry.convert(wrap(in_file), inputs, folder / "m.onnx")
    return torchferry.verify(folder / "m.onnx", wrap(in_model), inputs)


def spread(x):
    return x.amax(1, keepdim=True) - x.amin(1, keepdim=True)


#: For each edge, what a file computes and what its model does. They agree on all other probes.
WRONG_AT_AN_EDGE = {
    "zeros": (lambda x: x + (x >= 0), lambda x: x + (x > 0)),
    "flat values": (lambda x: x * (spread(x) >= 0), lambda x: x * (spread(x) > 1e-4)),
    "100 times the values": (lambda x: x.clamp(max=40), lambda x: x + 0),
}


@pytest.mark.parametrize("edge", WRONG_AT_AN_EDGE)
def test_a_graph_that_is_wrong_only_at_an_edge_is_refused(tmp_path, edge):
    with pytest.raises(torchferry.ConversionError, match=f"does not match the model on {edge}"):
        verify_other_model(tmp_path, *WRONG_AT_AN_EDGE[edge], torch.randn(4, 9))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_a_file_that_assumes_padding_on_the_right_is_refused(tmp_path, dtype):
    inputs = (torch.randn(2, 8), torch.ones(2, 8, dtype=dtype))
    with pytest.raises(torchferry.ConversionError, match="masks padded on the left"):
        verify_other_model(tmp_path, lambda x, mask: x + 1, lambda x, mask: x + mask[:, :1], inputs, Masked)


def test_a_file_that_fails_on_no_rows_is_refused(tmp_path):
    path = save_onnx_text(
        tmp_path,
        """g (float[40] x) => (float[1] y) <float t = {0.5}, int64[1] first = {0}> {
            keep = GreaterOrEqual(t, x)
            rows = Compress<axis = 0>(x, keep)
            y = Gather(rows, first)
        }""",
    )
    model = Apply(lambda x: x[x <= 0.5][:1].sum(0, keepdim=True))
    with pytest.raises(torchferry.ConversionError, match="The file fails on"):
        torchferry.verify(path, model, torch.rand(40))


def test_no_rows_are_reached_where_zeros_and_flat_values_leave_some(tmp_path):
    result = torchferry.convert(Apply(lambda x: x[x > -1] * 2), torch.randn(40), tmp_path / "m.onnx")
    assert "values that select nothing" in [check["probe"] for check in result.checks]


def test_a_runtimes_approximation_far_from_the_example_is_a_warning(tmp_path):
    path = save_onnx_text(tmp_path, "g (float[3,9] x) => (float[3,9] y) { s = Sigmoid(x)  y = Log(s) }")
    result = torchferry.verify(path, Apply(lambda x: x.sigmoid().log()), torch.rand(3, 9) - 0.5)
    [warning] = result.warnings
    assert "although the graph is right" in warning
    assert "sigmoid gives for values from -4" in warning
    assert list(skipped(result)) == ["100 times the values"]


def test_a_model_that_is_ill_conditioned_on_flat_values_converts(tmp_path):
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(3, 3, 3), nn.InstanceNorm2d(3), nn.ReLU())]
    model = nn.Sequential(*layers)
    result = torchferry.convert(model, torch.randn(1, 3, 21, 23), tmp_path / "m.onnx")
    assert_matches(result.files[0], model, torch.randn(1, 3, 21, 23))
    assert "ill-conditioned" in skipped(result)["flat values"]


def test_ill_conditioning_that_a_clamp_hides_in_most_elements_is_no_refusal(tmp_path):
    def matte(x, first, second):
        # The two branches cancel but for their rounding errors, which a large input magnifies.
        noise = (first(x) - second(x.flip(1))) * x.abs().mean() ** 6
        return (noise + 40 * x / x.abs().mean()).clamp(0, 1)

    first = nn.Linear(300, 300, bias=False)
    second = nn.Linear(300, 300, bias=False)
    second.weight.data = first.weight.data.flip(1)
    model = Apply(matte, first=first, second=second)
    result = torchferry.convert(model, 0.2 * torch.randn(20, 300), tmp_path / "m.onnx")
    assert_matches(result.files[0], model, 0.2 * torch.randn(20, 300))
    assert "ill-conditioned" in skipped(result)["100 times the values"]


def test_elements_that_are_not_finite_at_an_edge_are_skipped(tmp_path):
    result = torchferry.convert(Apply(lambda x: x / x.norm()), torch.randn(6), tmp_path / "m.onnx")
    assert skipped(result) == {"zeros": "6 of 6 elements of 'output', where the model's are not finite."}
    assert not result.warnings


def test_a_model_that_never_returns_at_an_edge_gets_a_warning(tmp_path, monkeypatch):
    def double_after_waiting(x):
        while type(x) is torch.Tensor and not x.numpy().any():
            pass
        return x * 2

    monkeypatch.setattr(model_reference, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(model_reference, "_PATIENCE_FACTOR", 1)
    path = save_onnx_text(tmp_path, "g (float[5] x) => (float[5] y) { y = Add(x, x) }")
    monkeypatch.setattr("torchferry.capture.paths.explorer.Explorer.probe_data_branches", lambda _: None)
    result = torchferry.verify(path, Apply(double_after_waiting), torch.randn(5))
    assert any("out of memory or time on zeros" in warning for warning in result.warnings)


def test_the_last_of_equal_integers_is_not_excused_as_a_tie(tmp_path):
    ids = torch.tensor([[3, 9, 9, 2], [9, 1, 9, 4]])
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        verify_other_model(tmp_path, lambda x: 3 - x.flip(1).argmax(1), lambda x: x.argmax(1), ids)


def test_a_fault_behind_many_ties_is_not_excused(tmp_path):
    def pick(x):
        return (x * 0).topk(5).indices

    with pytest.raises(torchferry.ConversionError, match="so many scores tie"):
        verify_other_model(tmp_path, lambda x: pick(x) + 7, pick, torch.randn(3, 50))


def test_a_wrong_output_below_the_smallest_tolerance_gets_a_warning(tmp_path):
    result = verify_other_model(tmp_path, lambda x: x.tanh() * 1e-8, lambda x: x.tanh() * 2e-8, torch.randn(9))
    assert any("no tolerance is below" in warning for warning in result.warnings)
