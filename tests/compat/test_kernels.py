"""A really compiled kernel: the refusal, the plugin, and keeping it."""

import subprocess
import sysconfig

import numpy as np
import onnx
import pytest
import torch
from helpers import run_file, write
from torch.utils import cpp_extension

import torchferry

pytestmark = pytest.mark.xdist_group("compiled")

FILES = {
    "kernel.cpp": """
        #include <torch/csrc/utils/pybind.h>
        #include <torch/library.h>

        at::Tensor bend(at::Tensor x, double gain) {
            auto y = x.contiguous().clone();
            float* p = y.data_ptr<float>();
            for (int64_t i = 0; i < y.numel(); i++) p[i] += p[i] > 5 ? gain : 0;
            return y;
        }
        PYBIND11_MODULE(bend_ext, m) { m.def("bend", &bend); }
        TORCH_LIBRARY(bend_lib, m) { m.def("bend(Tensor x, float gain) -> Tensor"); }
        TORCH_LIBRARY_IMPL(bend_lib, CPU, m) { m.impl("bend", &bend); }
    """,
    "net.py": """
        import torch
        from bend_ext import bend as kernel

        class Bend(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, gain):
                return kernel(x, gain)

            @staticmethod
            def symbolic(g, x, gain):
                return g.op("vendor::Bend", x, gain_f=gain, name_s="bend", axes_i=[0, 1])

        class Net(torch.nn.Module):
            def forward(self, x):
                return Bend.apply(x * 2, 3.0).view(x.shape[0], -1) + 1

        class Registered(torch.nn.Module):
            def forward(self, x):
                return torch.ops.bend_lib.bend(x * 2, 3.0) + 1
    """,
}
PLUGIN = (
    "import torchferry\n@torchferry.replaces({name!r})\ndef bend(x, gain):\n    return x + {factor} * gain * (x > 5)\n"
)
TARGETS = [("Net", "bend_ext.bend"), ("Net", "Bend"), ("Registered", "bend_lib::bend")]


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repo")
    write(folder, FILES)
    includes = [f"-I{path}" for path in (*cpp_extension.include_paths(), sysconfig.get_path("include"))]
    libraries = [f"-L{path}" for path in cpp_extension.library_paths()] + ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(
        ["c++", "-std=c++20", "-shared", "-fPIC", *includes, "kernel.cpp", *libraries, "-o", "bend_ext.so"],
        cwd=folder,
        check=True,
    )
    return folder


def convert(repo, folder, model, scale=1.0, **options):
    return torchferry.convert(
        f"{repo}/net.py:{model}", scale * torch.rand(2, 4), folder / "m.onnx", dynamic={"x": {0: "n"}}, **options
    )


@pytest.mark.parametrize(("model", "name"), [TARGETS[0], TARGETS[2]])
def test_it_is_noticed_even_where_it_changes_nothing(repo, tmp_path, model, name):
    with pytest.raises(torchferry.ConversionError, match=name) as raised:
        convert(repo, tmp_path, model, scale=1e-3)
    assert "net.py" in raised.value.where and "--plugin" in raised.value.hint and "--keep-op" in raised.value.hint


@pytest.mark.parametrize(("model", "name"), TARGETS)
def test_a_plugin_replaces_it(repo, tmp_path, model, name):
    write(tmp_path, {"plugin.py": PLUGIN.format(name=name, factor=1)})
    result = convert(repo, tmp_path, model, scale=5, plugins=[tmp_path / "plugin.py"])
    assert result.verified and any(name in repair for repair in result.repairs)
    assert run_file(result.files[0], np.array([[0, 1, 3, 4]], np.float32))[0].tolist() == [[1, 3, 10, 12]]


@pytest.mark.parametrize(("model", "name"), TARGETS)
def test_a_wrong_plugin_is_caught(repo, tmp_path, model, name):
    write(tmp_path, {"plugin.py": PLUGIN.format(name=name, factor=2)})
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        convert(repo, tmp_path, model, scale=5, plugins=[tmp_path / "plugin.py"])


@pytest.mark.parametrize(
    ("model", "name", "node"),
    [
        ("Net", "Bend", ("vendor", "Bend", {"gain": 3.0, "name": b"bend", "axes": [0, 1]})),
        ("Net", "bend_ext.bend", ("custom", "bend", {"arg1": 3.0})),
        ("Registered", "bend_lib::bend", ("bend_lib", "bend", {"arg1": 3.0})),
    ],
)
def test_it_can_be_kept(repo, tmp_path, model, name, node):
    result = convert(repo, tmp_path, model, scale=5, keep_ops=[name])
    assert result.verified is False and result.checks and "custom nodes" in result.warnings[-1]
    onnx.checker.check_model(result.files[0], full_check=True)
    [kept] = [each for each in onnx.load(result.files[0]).graph.node if each.domain]
    assert (kept.domain, kept.op_type, {a.name: onnx.helper.get_attribute_value(a) for a in kept.attribute}) == node
