"""The optimizer folds and fuses nodes where that keeps the values, and nowhere else."""

import collections

import pytest
import torch
import transformers
from helpers import IMAGE, ROWS, Apply, assert_matches, convert_right, op_types
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import torchferry


def with_random_statistics(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


SCALE = torch.rand(4, 1, 1)


@pytest.mark.parametrize("layer", [nn.Conv2d(3, 4, 3, bias=False), nn.ConvTranspose2d(3, 4, 2, 2)])
def test_norms_scales_and_shifts_fold_into_the_convolution(tmp_path, layer):
    norm = with_random_statistics(nn.BatchNorm2d(4))
    model = Apply(lambda x, conv, norm: SCALE * norm(conv(x)) + SCALE, conv=layer, norm=norm)
    result = convert_right(tmp_path, model, [(2, 3, 8, 8), (1, 3, 5, 9)], IMAGE)
    assert len(op_types(result.files[0])) == 1


def test_a_scale_along_another_axis_than_the_channels_is_not_folded(tmp_path):
    model = Apply(lambda x, conv: conv(x) * SCALE.view(4), conv=nn.Conv2d(3, 4, 1))
    result = convert_right(tmp_path, model, [(2, 3, 4, 4)])
    assert op_types(result.files[0]) == ["Conv", "Mul"]


def test_chunks_become_one_split(tmp_path):
    result = convert_right(tmp_path, lambda x: torch.mul(*x.chunk(2, 1)), [(2, 6), (5, 6)], {"x": {0: "batch"}})
    assert op_types(result.files[0]) == ["Split", "Mul"]


def test_a_handwritten_rms_norm_is_fused(tmp_path):
    model = Apply(lambda x: SCALE.view(4) * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()))
    result = convert_right(tmp_path, model, [(2, 3, 4), (1, 7, 4)], ROWS, opset=23)
    assert op_types(result.files[0]) == ["RMSNormalization"]


def test_swins_branch_on_whether_to_shift_leaves_one_attention(tmp_path):
    model = SwinTransformerBlock(8, 2, [4, 4], [2, 2])
    shapes = [(2, 8, 8, 8), (1, 3, 9, 8), (1, 9, 4, 8), (1, 2, 2, 8)]
    result = convert_right(tmp_path, model, shapes, {"x": {0: "n", 1: "h", 2: "w"}})
    assert op_types(result.files[0]).count("Softmax") == 1


def tiny_transformer(architecture):
    config = transformers.AutoConfig.for_model(
        architecture,
        num_hidden_layers=1,
        vocab_size=50,
        use_cache=False,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.AutoModel.from_config(config)


@pytest.mark.parametrize(("architecture", "rotary_embeddings"), [("bert", 0), ("llama", 2)])
def test_attention_is_fused_for_onnxruntime(tmp_path, architecture, rotary_embeddings):
    model = tiny_transformer(architecture)
    ids = torch.randint(50, (3, 9))
    example = {"input_ids": ids[:2, :5], "attention_mask": torch.ones(2, 5).long()}
    dynamic = {name: {0: "batch", 1: "length"} for name in example}
    result = torchferry.convert(model, example, tmp_path / "m.onnx", dynamic=dynamic, for_="onnxruntime")

    counts = collections.Counter(op_types(result.files[0]))
    assert counts["MultiHeadAttention"] == 1
    assert counts["RotaryEmbedding"] == rotary_embeddings
    assert counts["Softmax"] == 0

    left_padding = torch.tensor([[0], [3], [9]])  # none of the row, a part, and all of it
    mask = (torch.arange(9) >= left_padding).long()
    assert_matches(result.files[0], model, ids, mask)


def test_a_slice_that_is_sliced_again_stays_in_the_graph(tmp_path):
    def function(x):
        head, rest = x[:, :2], x[:, 2:]
        return head.exp() + rest[:, :2].sin() * rest[:, 2:].cos()

    assert torchferry.convert(Apply(function), torch.rand(3, 6), tmp_path / "m.tflite").verified
