import itertools

import node_tests
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import IMAGE, Apply, convert_right, op_types
from torch import nn

import torchferry
from torchferry.options.groups import TargetOptions
from torchferry.runtimes.runner import Runner
from torchferry.targets import registry
from torchferry.targets.selection import choose_backend


def mixed(x, norm):
    y = F.grid_sample(F.gelu(norm(x)), x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=True)[..., :4]
    return F.scaled_dot_product_attention(y, y, F.rms_norm(y, [4]))


@pytest.mark.parametrize(
    ("opset", "native"),
    [(18, set()), (21, {"Gelu", "GroupNormalization"}), (23, {"Gelu", "RMSNormalization", "Attention"})],
)
def test_the_targets_own_operators_are_used(tmp_path, opset, native):
    result = convert_right(
        tmp_path, Apply(mixed, norm=nn.GroupNorm(2, 4)), [(2, 4, 5, 6), (1, 4, 7, 4)], IMAGE, opset=opset
    )
    assert [(each.domain, each.version) for each in onnx.load(result.files[0]).opset_import] == [("", opset)]
    assert native <= set(op_types(result.files[0]))


def shuffled(x):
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
        mixed(x, lambda y: F.group_norm(y, 2)),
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
    "movement": shuffled,
    "branches": lambda x: x.roll(1, 3).softmax(1) if x.shape[2] > 6 else F.gelu(x),
    "patches": lambda x: F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2),
}


@pytest.mark.parametrize(("opset", "ir_version"), [(9, 4), (10, 5), (11, 6), (13, 7), (16, 8)])
@pytest.mark.parametrize("name", FAMILIES)
def test_dynamic_axes_survive_at_old_opsets(tmp_path, name, opset, ir_version):
    result = convert_right(
        tmp_path, FAMILIES[name], [(2, 4, 5, 6), (1, 4, 8, 9)], IMAGE, opset=opset, ranges={"width": (4, 99)}
    )
    proto = onnx.load(result.files[0])
    assert (proto.ir_version, [(each.domain, each.version) for each in proto.opset_import]) == (
        ir_version,
        [("", opset)],
    )


@pytest.mark.parametrize(("opset", "node"), [(9, "Upsample"), (10, "Resize"), (11, "Resize")])
def test_a_static_nearest_upsampling_is_one_node(tmp_path, opset, node):
    assert op_types(convert_right(tmp_path, nn.Upsample((8, 12)), [(1, 2, 4, 4)], opset=opset).files[0]) == [node]


def test_a_refusal_names_the_line_and_the_lowest_opset(tmp_path):
    model = Apply(lambda x: torchvision.ops.nms(x[:, :4], x[:, 4], 0.5))
    with pytest.raises(torchferry.ConversionError, match="NonMaxSuppression") as raised:
        torchferry.convert(model, torch.rand(6, 5), tmp_path / "m.onnx", opset=9)
    assert "ops.nms(" in raised.value.where and "--opset 10" in raised.value.hint
    assert torchferry.convert(model, torch.rand(6, 5), tmp_path / "m.onnx", opset=10).verified


def test_a_seeded_150_of_onnxs_own_node_tests(tmp_path):
    with Runner(registry.ONNX.runtime()) as runner:
        cases = list(itertools.islice(node_tests.cases(tmp_path, runner, seed=0), 150))
    for target, goal in node_tests.GOALS.items():
        backend = choose_backend(TargetOptions(for_=target))
        with Runner(backend.runtime) as runner:
            verdicts = {case.name: node_tests.verdict(case, backend, tmp_path, runner)[0] for case in cases}
            assert not [name for name, word in verdicts.items() if word == "WRONG"]
            assert list(verdicts.values()).count("right") >= goal * 150
