"""Torch's transformer modules compute other values on their fast paths, and those are the values that users get."""

import pytest
import torch
from helpers import run_file
from torch import nn
from torch.utils._pytree import tree_leaves

import torchferry

SEQUENCES = {"x": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "length"}}
SQUARE_MASK = {"x": {0: "batch", 1: "length"}, "mask": {0: "length", 1: "length"}}

PADDINGS = [
    torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 1, 1]]).bool(),  # at the end
    torch.tensor([[0, 0, 1], [1, 1, 1]]).bool(),  # a whole sequence
    torch.tensor([[0, 0, 0, 1, 1], [1, 0, 0, 1, 0]]).bool(),  # gaps in one sequence, so no nesting in any
]


class Masked(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module = module
        self.call = call
        for parameter in module.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x, mask):
        return self.call(self.module, x, mask)


def layer(heads=2, **options):
    return nn.TransformerEncoderLayer(6, heads, 8, batch_first=True, **options)


def assert_right_for_masks(folder, model, example_mask, masks, dynamic):
    example = (torch.randn(2, 7, 6), example_mask)
    result = torchferry.convert(model.eval(), example, folder / "m.onnx", dynamic=dynamic)
    for mask in masks:
        x = torch.randn(*mask.shape, 6)
        with torch.no_grad():
            expected = [leaf for leaf in tree_leaves(model(x, mask)) if leaf is not None]
        actual = [torch.from_numpy(array) for array in run_file(result.files[0], x, mask)]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5, equal_nan=True)


ENCODERS = {
    "nested": lambda: nn.TransformerEncoder(layer(), 2, nn.LayerNorm(6)),
    "mask not checked": lambda: nn.TransformerEncoder(layer(), 1, mask_check=False),
    "not nested": lambda: nn.TransformerEncoder(layer(norm_first=True), 1, enable_nested_tensor=False),
    "no fast path": lambda: nn.TransformerEncoder(layer(heads=3), 1, enable_nested_tensor=False),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_is_right_for_paddings_that_the_example_lacks(tmp_path, name):
    model = Masked(ENCODERS[name](), lambda encoder, x, mask: encoder(x, src_key_padding_mask=mask))
    assert_right_for_masks(tmp_path, model, torch.zeros(2, 7, dtype=torch.bool), PADDINGS, SEQUENCES)


def test_a_layer_takes_a_float_mask_as_bools_and_ignores_the_causal_hint(tmp_path):
    model = Masked(layer(activation=nn.GELU("tanh")), lambda module, x, mask: module(x, mask, is_causal=True))
    causal = nn.Transformer.generate_square_subsequent_mask(7)
    assert_right_for_masks(tmp_path, model, causal, [torch.rand(4, 4).tril(-1)], SQUARE_MASK)


@pytest.mark.parametrize("options", [{"need_weights": False}, {}, {"average_attn_weights": False}], ids=str)
def test_self_attention_gives_nan_for_a_sequence_that_is_all_padding(tmp_path, options):
    attention = nn.MultiheadAttention(6, 2, batch_first=True)
    model = Masked(attention, lambda module, x, mask: module(x, x, x, key_padding_mask=mask, **options))
    assert_right_for_masks(tmp_path, model, torch.zeros(2, 7, dtype=torch.bool), PADDINGS, SEQUENCES)
