"""The input that is inferred for a model that has none."""

import pytest
import torch
from helpers import Apply, assert_matches
from torch import nn

import torchferry
from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.discovery import examples


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 2, 1)
        self.calls = 0

    def forward(self, image, label):
        self.calls += 1
        return self.conv(torch.cat([image, label[:, :, None, None].repeat(1, 1, *image.shape[2:])], 1))


@pytest.mark.parametrize(
    ("model", "specs"),
    [
        (nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 4, 3)), ["input=1x3x64x64"]),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 35 * 35, 3)), ["input=1x1x37x37"]),
        (nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), ["input=1x32:int64"]),
        (nn.Sequential(nn.Linear(5, 4)), ["input=1x5"]),
        (nn.Sequential(nn.ConvTranspose2d(10, 3, 4)), ["input=1x10x1x1"]),
        (Apply(lambda x, rnn: rnn(x)[0], rnn=nn.GRU(6, 4, batch_first=True)), ["x=1x32x6"]),
        (Apply(lambda x, conv: conv(x[:, None]), conv=nn.Conv1d(1, 2, 400, 160)), ["x=1x16000"]),
        (Conditioned(), ["image=1x3x64x64", "label=1x5"]),
    ],
)
def test_rank_channels_dtype_and_size_are_found(model, specs):
    with Compat(Diagnostics()).active() as compat:
        assert examples.infer(model, compat, prefers_small=True).specs == specs


def test_a_size_that_was_chosen_is_warned_of_and_the_model_is_left_as_it_was(tmp_path):
    model = Conditioned()
    result = torchferry.convert(model, None, tmp_path / "m.onnx")
    assert (model.calls, model.training, model.conv._forward_hooks) == (0, True, {})
    assert any("image=1x3x64x64" in warning for warning in result.warnings)
    assert_matches(tmp_path / "m.onnx", model, torch.rand(1, 3, 64, 64), torch.rand(1, 5))


def test_a_model_that_takes_no_proposal_asks_for_an_input(tmp_path):
    model = Apply(lambda x, layer: layer(x["features"]), layer=nn.Linear(2, 2))
    with pytest.raises(torchferry.ConversionError, match="--input x=SHAPE"):
        torchferry.convert(model, None, tmp_path / "m.onnx")
