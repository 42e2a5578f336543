"""Graphs are lowered to old and new ONNX opsets, and keep their dynamic axes."""

import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import IMAGE, Apply, convert_right, op_types
from torch import nn

import torchferry


def imported_opsets(path):
    return [(each.domain, each.version) for each in onnx.load(path).opset_import]


def recent_operators(x, norm):
    """Uses operators that only recent opsets have."""
    y = F.grid_sample(F.gelu(norm(x)), x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=True)[..., :4]
    return F.scaled_dot_product_attention(y, y, F.rms_norm(y, [4]))


@pytest.mark.parametrize(
    ("opset", "native_op_types"),
    [(18, set()), (21, {"Gelu", "GroupNormalization"}), (23, {"Gelu", "RMSNormalization", "Attention"})],
)
def test_the_opsets_own_operators_are_used(tmp_path, opset, native_op_types):
    model = Apply(recent_operators, norm=nn.GroupNorm(2, 4))
    path = convert_right(tmp_path, model, [(2, 4, 5, 6), (1, 4, 7, 4)], IMAGE, opset=opset).files[0]
    assert imported_opsets(path) == [("", opset)]
    assert native_op_types <= set(op_types(path))


def data_movement(x):
    x = x.clone()
    x[:, ::2, 1:] = x[:, 1::2, :-1].roll(x.shape[3] // 2, 3)
    picked = x.gather(3, x.argmax(3, True)) + x.flatten(2).scatter_add(2, (x.flatten(2) > 0).long(), x.flatten(2)).sum()
    return (
        F.pixel_shuffle(F.pad(x, (0, -x.shape[3] % 4, 1, 0), "reflect"), 2),
        picked,
        x[x > 9].view(-1, 1, 1) + x[0, 0],
    )


FAMILIES = {
    "layers": lambda x: [
        recent_operators(x, lambda y: F.group_norm(y, 2)),
        F.layer_norm(x.mT, x.shape[2:3]),
        F.hardswish(x).softmax(1),
    ],
    "resizing": lambda x: [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        F.interpolate(x[..., :3], x.shape[2:], mode="bilinear", align_corners=True),
        F.max_pool2d(x, 3, 2, ceil_mode=True),
    ],
    "arithmetic": lambda x: [
        torch.einsum("bcij,bdik->bcdjk", x, x.triu(1)),
        x.cumsum(2),
        (x * 3).round() == 1,
        x.clamp(0, 1),
        x % 0.7,
    ],
    "movement": data_movement,
    "branches": lambda x: x.roll(1, 3).softmax(1) if x.shape[2] > 6 else F.gelu(x),
    "patches": lambda x: F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2),
}


@pytest.mark.parametrize(
    ("opset", "ir_version"),
    [
        (9, 4),
        pytest.param(10, 5, marks=pytest.mark.sweep),
        (11, 6),
        pytest.param(13, 7, marks=pytest.mark.sweep),
        pytest.param(16, 8, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("name", FAMILIES)
def test_dynamic_axes_survive_at_old_opsets(tmp_path, name, opset, ir_version):
    shapes = [(2, 4, 5, 6), (1, 4, 8, 9)]
    path = convert_right(tmp_path, FAMILIES[name], shapes, IMAGE, opset=opset, ranges={"width": (4, 99)}).files[0]
    assert onnx.load(path).ir_version == ir_version
    assert imported_opsets(path) == [("", opset)]


@pytest.mark.parametrize(("opset", "op_type"), [(9, "Upsample"), (10, "Resize"), (11, "Resize")])
def test_a_static_nearest_upsampling_is_one_node(tmp_path, opset, op_type):
    result = convert_right(tmp_path, nn.Upsample((8, 12)), [(1, 2, 4, 4)], opset=opset)
    assert op_types(result.files[0]) == [op_type]


def test_a_refusal_names_the_line_and_the_lowest_opset_that_works(tmp_path):
    model = Apply(lambda x: torchvision.ops.nms(x[:, :4], x[:, 4], 0.5))
    with pytest.raises(torchferry.ConversionError, match="NonMaxSuppression") as raised:
        torchferry.convert(model, torch.rand(6, 5), tmp_path / "m.onnx", opset=9)
    assert "ops.nms(" in raised.value.where
    assert "--opset 10" in raised.value.hint
    assert torchferry.convert(model, torch.rand(6, 5), tmp_path / "m.onnx", opset=10).verified
