import collections

import pytest
import torch
import transformers
from helpers import IMAGE, ROWS, Apply, assert_matches, convert_right, op_types
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import torchferry


def trained(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


SCALE = torch.rand(4, 1, 1)


@pytest.mark.parametrize("layer", [nn.Conv2d(3, 4, 3, bias=False), nn.ConvTranspose2d(3, 4, 2, 2)])
def test_norms_scales_and_shifts_go_into_the_weights(tmp_path, layer):
    model = Apply(lambda x, conv, norm: SCALE * norm(conv(x)) + SCALE, conv=layer, norm=trained(nn.BatchNorm2d(4)))
    assert len(op_types(convert_right(tmp_path, model, [(2, 3, 8, 8), (1, 3, 5, 9)], IMAGE).files[0])) == 1


def test_a_scale_along_another_axis_stays(tmp_path):
    model = Apply(lambda x, conv: conv(x) * SCALE.view(4), conv=nn.Conv2d(3, 4, 1))
    assert op_types(convert_right(tmp_path, model, [(2, 3, 4, 4)]).files[0]) == ["Conv", "Mul"]


def test_chunks_are_one_split(tmp_path):
    result = convert_right(tmp_path, lambda x: torch.mul(*x.chunk(2, 1)), [(2, 6), (5, 6)], {"x": {0: "batch"}})
    assert op_types(result.files[0]) == ["Split", "Mul"]


def test_an_rms_norm_by_hand_is_the_operator(tmp_path):
    model = Apply(lambda x: SCALE.view(4) * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()))
    assert op_types(convert_right(tmp_path, model, [(2, 3, 4), (1, 7, 4)], ROWS, opset=23).files[0]) == [
        "RMSNormalization"
    ]


def test_a_branch_on_whether_to_shift_leaves_one_attention(tmp_path):
    shapes = [(2, 8, 8, 8), (1, 3, 9, 8), (1, 9, 4, 8), (1, 2, 2, 8)]
    result = convert_right(
        tmp_path, SwinTransformerBlock(8, 2, [4, 4], [2, 2]), shapes, {"x": {0: "n", 1: "h", 2: "w"}}
    )
    assert op_types(result.files[0]).count("Softmax") == 1


@pytest.mark.parametrize(("name", "rotaries"), [("bert", 0), ("llama", 2)])
def test_for_onnxruntime_attention_is_fused(tmp_path, name, rotaries):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=1, vocab_size=50, use_cache=False, **sizes)
    model, ids = transformers.AutoModel.from_config(config), torch.randint(50, (3, 9))
    example, axes = {"input_ids": ids[:2, :5], "attention_mask": torch.ones(2, 5).long()}, {0: "batch", 1: "length"}
    result = torchferry.convert(
        model, example, tmp_path / "m.onnx", dynamic=dict.fromkeys(example, axes), for_="onnxruntime"
    )
    counts = collections.Counter(op_types(result.files[0]))
    assert (counts["MultiHeadAttention"], counts["RotaryEmbedding"], counts["Softmax"]) == (1, rotaries, 0)
    assert_matches(result.files[0], model, ids, (torch.arange(9) >= torch.tensor([[0], [3], [9]])).long())


def test_a_piece_that_is_cut_again_stays_in_the_graph(tmp_path):
    def function(x):
        head, rest = x[:, :2], x[:, 2:]
        return head.exp() + rest[:, :2].sin() * rest[:, 2:].cos()

    model, path = Apply(function), tmp_path / "m.tflite"
    assert torchferry.convert(model, torch.rand(3, 6), path).verified
