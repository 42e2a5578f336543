"""Old repos import, and nothing of the repairs outlives the call."""

import collections
import importlib.util

import numpy as np
import pytest
import torch
import torchvision
from helpers import run_file, write

import torchferry
from torchferry.core.errors import UsageError

NET = """
import torch
{header}

class Net(torch.nn.Module):
    def forward(self, x):
        return {body}
"""


def convert(folder, header, body="x + 1", example=None, files=None):
    write(folder, {"net.py": NET.format(header=header, body=body)} | (files or {}))
    return torchferry.convert(f"{folder}/net.py:Net", torch.ones(2) if example is None else example, folder / "m.onnx")


def test_moved_names(tmp_path):
    header = "\n".join(
        [
            "import collections, numpy as np, torch",
            "@torch.jit.script\ndef twice(x):\n    return x + x",
            "from torch._six import container_abcs",
            "from torchvision.models.utils import load_state_dict_from_url",
            "from torchvision.models.resnet import model_urls",
            "from timm.models.layers.helpers import to_2tuple",
            "assert 'resnet18' in model_urls",
        ]
    )
    result = convert(tmp_path, header, "twice(x) * np.float(1) * isinstance(to_2tuple(1), collections.Iterable)")
    assert run_file(result.files[0], torch.ones(2))[0].tolist() == [2, 2]
    assert all(
        name in " ".join(result.repairs)
        for name in ("numpy.float", "collections.Iterable", "torch._six", "models.utils")
    )
    assert not hasattr(np, "float") and not hasattr(collections, "Iterable")


def test_a_missing_package_that_inference_never_uses(tmp_path):
    header = (
        "import no_such.plots as plt\nfrom no_logger import Logger, log\nclass Mine(Logger): "
        "pass\nplt.use('Agg')\nMine(1)"
    )
    result = convert(tmp_path, header, "log.info('running') is None or x + 1")
    assert "'no_such'" in result.repairs[0] and "'no_logger'" in result.repairs[1]
    assert importlib.util.find_spec("no_such") is None


@pytest.mark.parametrize("body", ["fancy.ops.activate(x)", "x * fancy.gain()", "x if fancy.FLAG else -x"])
def test_it_fails_by_name_when_really_used(tmp_path, body):
    with pytest.raises(UsageError, match="'fancy' is not installed") as raised:
        convert(tmp_path, "import fancy", body)
    assert "net.py:7" in raised.value.where


def test_a_fallback_of_the_repo_is_left_to_work(tmp_path):
    header = "try:\n    from fast import act\nexcept ImportError:\n    act = torch.tanh"
    assert not convert(tmp_path, header, "act(x)", files={"fast.py": "from apex_like import act"}).repairs


@pytest.mark.parametrize(
    "header", ["from ops.layer import Layer", "try:\n    from ops.layer import Layer\nexcept:\n    Layer = None"]
)
def test_an_empty_submodule_is_named(tmp_path, header):
    (tmp_path / "ops").mkdir()
    with pytest.raises(UsageError, match="git submodule update"):
        convert(tmp_path, header, "Layer()(x)")


def test_an_extension_that_cannot_be_built_on_import(tmp_path):
    header = "from torch.utils.cpp_extension import load\nfused = load('fused', sources=['absent.cu'])"
    with pytest.raises(UsageError, match=r"fused\.bias_act"):
        convert(tmp_path, header, "fused.bias_act(x)")


def test_a_file_in_a_package_of_its_own_name(tmp_path):
    files = {"lib/model/model.py": NET.format(header="import absent_logger\nfrom .parts import GAIN", body="x * GAIN")}
    write(tmp_path, files | {"lib/model/parts.py": "import absent_plots, absent_too\nGAIN = 3"})
    result = torchferry.convert(f"{tmp_path}/lib/model/model.py:Net", torch.ones(1), tmp_path / "m.onnx")
    assert run_file(result.files[0], torch.ones(1))[0] == 3


WEIGHTS = "torch.manual_seed(1)\nW, B = torch.randn(2, 27, 3, 3) / 9, torch.randn(2)\n"
DEFORMABLE = {
    "DCNv2": (
        "try:\n    import _ext as backend\nexcept ImportError:\n    backend = None",
        "backend.dcn_v2_forward(x, W, B, x[:, :18], x[:, 18:], 3, 3, 1, 1, 1, 1, 1, 1, 1)",
    ),
    "mmcv's kernel": (
        "import deform_conv_ext as ext\n"
        "def run(x):\n    out = x.new_empty(x.size(0), 2, *x.shape[2:])\n"
        "    ext.modulated_deform_conv_forward(x, W, B, None, x[:, :18], x[:, 18:], out, None, 3, 3, "
        "1, 1, 1, 1, 1, 1, 1, 1, True)\n"
        "    return out",
        "run(x)",
    ),
    "mmcv's function": (
        "from mmcv.ops import modulated_deform_conv2d",
        "modulated_deform_conv2d(x, x[:, :18], x[:, 18:], W, B, 1, 1)",
    ),
}


@pytest.mark.parametrize("name", DEFORMABLE)
def test_deformable_convolution_that_was_never_compiled(tmp_path, name):
    header, body = DEFORMABLE[name]
    result, scope, x = (
        convert(tmp_path, WEIGHTS + header, body, torch.randn(1, 27, 5, 6)),
        {"torch": torch},
        torch.randn(1, 27, 5, 6),
    )
    exec(WEIGHTS, scope)
    expected = torchvision.ops.deform_conv2d(x, x[:, :18], scope["W"], scope["B"], padding=1, mask=x[:, 18:])
    np.testing.assert_allclose(run_file(result.files[0], x)[0], expected, atol=1e-4)
    assert "Supplied" in result.repairs[0]
