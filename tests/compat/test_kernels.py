"""A model that calls a compiled C++ kernel is refused, unless a plugin replaces the kernel or the file keeps it."""

import subprocess
import sysconfig

import numpy as np
import onnx
import pytest
import torch
from helpers import run_file, write
from torch.utils import cpp_extension

import torchferry

# One process runs all of these, so the kernel is compiled once.
pytestmark = pytest.mark.xdist_group("compiled")

#: The kernel adds `gain` to the elements above 5. It is exposed both through pybind and as a registered operator.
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
PLUGIN = """
    import torchferry

    @torchferry.replaces({name!r})
    def bend(x, gain):
        return x + {factor} * gain * (x > 5)
"""
#: Each is a model's class, and a name by which the user can refer to its kernel.
PYBIND_FUNCTION = ("Net", "bend_ext.bend")
AUTOGRAD_FUNCTION = ("Net", "Bend")
REGISTERED_OPERATOR = ("Registered", "bend_lib::bend")


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    """A folder with the models and their compiled extension."""
    folder = tmp_path_factory.mktemp("repo")
    write(folder, FILES)
    includes = [f"-I{path}" for path in (*cpp_extension.include_paths(), sysconfig.get_path("include"))]
    libraries = [f"-L{path}" for path in cpp_extension.library_paths()]
    libraries += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    compile_command = ["c++", "-std=c++20", "-shared", "-fPIC", *includes, "kernel.cpp", *libraries]
    subprocess.run([*compile_command, "-o", "bend_ext.so"], cwd=folder, check=True)
    return folder


def convert(repo, folder, model, scale=5, **options):
    """At the default scale, the kernel changes about half of the example's elements."""
    example = scale * torch.rand(2, 4)
    return torchferry.convert(f"{repo}/net.py:{model}", example, folder / "m.onnx", dynamic={"x": {0: "n"}}, **options)


def write_plugin(folder, name, factor):
    """Only a factor of 1 computes what the kernel does."""
    write(folder, {"plugin.py": PLUGIN.format(name=name, factor=factor)})
    return folder / "plugin.py"


@pytest.mark.parametrize(("model", "name"), [PYBIND_FUNCTION, REGISTERED_OPERATOR])
def test_a_kernel_is_refused_even_where_it_changes_nothing(repo, tmp_path, model, name):
    with pytest.raises(torchferry.ConversionError, match=name) as raised:
        convert(repo, tmp_path, model, scale=1e-3)
    assert "net.py" in raised.value.where
    assert "--plugin" in raised.value.hint
    assert "--keep-op" in raised.value.hint


@pytest.mark.parametrize(("model", "name"), [PYBIND_FUNCTION, AUTOGRAD_FUNCTION, REGISTERED_OPERATOR])
def test_a_plugin_replaces_a_kernel(repo, tmp_path, model, name):
    result = convert(repo, tmp_path, model, plugins=[write_plugin(tmp_path, name, factor=1)])
    assert result.verified
    assert any(name in repair for repair in result.repairs)
    [output] = run_file(result.files[0], np.float32([[0, 1, 3, 4]]))
    assert output.tolist() == [[1, 3, 10, 12]]


@pytest.mark.parametrize(("model", "name"), [PYBIND_FUNCTION, AUTOGRAD_FUNCTION, REGISTERED_OPERATOR])
def test_a_wrong_plugin_is_caught(repo, tmp_path, model, name):
    plugin = write_plugin(tmp_path, name, factor=2)
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        convert(repo, tmp_path, model, plugins=[plugin])


@pytest.mark.parametrize(
    ("model", "name", "domain", "op_type", "attributes"),
    [
        (*AUTOGRAD_FUNCTION, "vendor", "Bend", {"gain": 3.0, "name": b"bend", "axes": [0, 1]}),
        (*PYBIND_FUNCTION, "custom", "bend", {"arg1": 3.0}),
        (*REGISTERED_OPERATOR, "bend_lib", "bend", {"arg1": 3.0}),
    ],
)
def test_a_kernel_can_be_kept_as_a_custom_node(repo, tmp_path, model, name, domain, op_type, attributes):
    result = convert(repo, tmp_path, model, keep_ops=[name])
    assert result.verified is False
    assert result.checks
    assert "custom nodes" in result.warnings[-1]

    onnx.checker.check_model(result.files[0], full_check=True)
    [kept] = [node for node in onnx.load(result.files[0]).graph.node if node.domain]
    assert kept.domain == domain
    assert kept.op_type == op_type
    assert {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in kept.attribute} == attributes
