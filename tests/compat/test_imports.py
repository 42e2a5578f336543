"""Old repos import, and none of the repairs outlives the call."""

import collections
import importlib.util
import textwrap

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


def net_source(header, body):
    """After a header of one line, the body is on line 7."""
    return NET.format(header=textwrap.dedent(header).strip(), body=body)


def convert(folder, header, body, example=None):
    write(folder, {"net.py": net_source(header, body)})
    if example is None:
        example = torch.ones(2)
    return torchferry.convert(f"{folder}/net.py:Net", example, folder / "m.onnx")


def test_names_that_libraries_have_moved_are_supplied_only_during_the_call(tmp_path):
    header = """
        import collections, numpy as np, torch

        @torch.jit.script
        def twice(x):
            return x + x

        from torch._six import container_abcs
        from torchvision.models.utils import load_state_dict_from_url
        from torchvision.models.resnet import model_urls
        from timm.models.layers.helpers import to_2tuple
        assert 'resnet18' in model_urls
    """
    result = convert(tmp_path, header, "twice(x) * np.float(1) * isinstance(to_2tuple(1), collections.Iterable)")

    [output] = run_file(result.files[0], torch.ones(2))
    assert output.tolist() == [2, 2]
    for name in ("numpy.float", "collections.Iterable", "torch._six", "models.utils"):
        assert name in " ".join(result.repairs)
    assert not hasattr(np, "float")
    assert not hasattr(collections, "Iterable")


def test_a_missing_package_is_harmless_if_inference_never_uses_it(tmp_path):
    header = """
        import no_such.plots as plt
        from no_logger import Logger, log

        class Mine(Logger):
            pass

        plt.use('Agg')
        Mine(1)
    """
    result = convert(tmp_path, header, "log.info('running') is None or x + 1")
    assert "'no_such'" in result.repairs[0]
    assert "'no_logger'" in result.repairs[1]
    assert importlib.util.find_spec("no_such") is None


@pytest.mark.parametrize("body", ["fancy.ops.activate(x)", "x * fancy.gain()", "x if fancy.FLAG else -x"])
def test_a_missing_package_is_named_at_the_line_that_needs_it(tmp_path, body):
    with pytest.raises(UsageError, match="'fancy' is not installed") as raised:
        convert(tmp_path, "import fancy", body)
    assert "net.py:7" in raised.value.where


def test_the_repos_own_fallback_for_a_missing_package_is_left_to_work(tmp_path):
    write(tmp_path, {"fast.py": "from apex_like import act"})
    header = """
        try:
            from fast import act
        except ImportError:
            act = torch.tanh
    """
    assert not convert(tmp_path, header, "act(x)").repairs


@pytest.mark.parametrize(
    "header",
    ["from ops.layer import Layer", "try:\n    from ops.layer import Layer\nexcept:\n    Layer = None"],
    ids=["plain import", "swallowed error"],
)
def test_an_empty_git_submodule_is_named(tmp_path, header):
    (tmp_path / "ops").mkdir()
    with pytest.raises(UsageError, match="git submodule update"):
        convert(tmp_path, header, "Layer()(x)")


def test_an_extension_that_cannot_be_built_on_import_is_named_when_it_is_called(tmp_path):
    header = """
        from torch.utils.cpp_extension import load
        fused = load('fused', sources=['absent.cu'])
    """
    with pytest.raises(UsageError, match=r"fused\.bias_act"):
        convert(tmp_path, header, "fused.bias_act(x)")


def test_a_file_imports_from_a_package_of_its_own_name(tmp_path):
    files = {
        "lib/model/model.py": net_source("import absent_logger\nfrom .parts import GAIN", "x * GAIN"),
        "lib/model/parts.py": "import absent_plots, absent_too\nGAIN = 3",
    }
    write(tmp_path, files)
    result = torchferry.convert(f"{tmp_path}/lib/model/model.py:Net", torch.ones(1), tmp_path / "m.onnx")
    [output] = run_file(result.files[0], torch.ones(1))
    assert output == 3


WEIGHTS = """
torch.manual_seed(1)
W = torch.randn(2, 27, 3, 3) / 9
B = torch.randn(2)
"""
#: The header and the body of a model, for each way to call the kernel. Its input also serves as offsets and mask.
DEFORMABLE_CALLS = {
    "DCNv2": (
        """
        try:
            import _ext as backend
        except ImportError:
            backend = None
        """,
        "backend.dcn_v2_forward(x, W, B, x[:, :18], x[:, 18:], 3, 3, 1, 1, 1, 1, 1, 1, 1)",
    ),
    "mmcv's kernel": (
        """
        import deform_conv_ext as ext

        def run(x):
            out = x.new_empty(x.size(0), 2, *x.shape[2:])
            ext.modulated_deform_conv_forward(
                x, W, B, None, x[:, :18], x[:, 18:], out, None, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1, True
            )
            return out
        """,
        "run(x)",
    ),
    "mmcv's function": (
        "from mmcv.ops import modulated_deform_conv2d",
        "modulated_deform_conv2d(x, x[:, :18], x[:, 18:], W, B, 1, 1)",
    ),
}


@pytest.mark.parametrize("name", DEFORMABLE_CALLS)
def test_a_deformable_convolution_that_was_never_compiled_is_supplied(tmp_path, name):
    header, body = DEFORMABLE_CALLS[name]
    result = convert(tmp_path, WEIGHTS + textwrap.dedent(header), body, torch.randn(1, 27, 5, 6))
    assert "Supplied" in result.repairs[0]

    x = torch.randn(1, 27, 5, 6)
    weights = {"torch": torch}
    exec(WEIGHTS, weights)
    expected = torchvision.ops.deform_conv2d(x, x[:, :18], weights["W"], weights["B"], padding=1, mask=x[:, 18:])
    [actual] = run_file(result.files[0], x)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
