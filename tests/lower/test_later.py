import onnx
import pytest
import torch.nn.functional as F
from helpers import IMAGE, Apply, convert_right, op_types
from torch import nn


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
