"""Operators give PyTorch's values at the ends of their domains, and at the sizes where its kernels change."""

import math

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from edges import assert_right_on
from helpers import Apply

from torchferry.capture.ir import complex_values
from torchferry.capture.ir.builder import FLOAT, INT64, GraphBuilder
from torchferry.capture.ir.values import INPUT, Node
from torchferry.capture.ops import random_ops, reductions, spectra

MAGNITUDES = torch.tensor([0, 1e-12, 0.5, 1, 3, 20, 200, 1e12, math.inf])
ENDS = torch.cat([MAGNITUDES, -MAGNITUDES])
PAIRS = torch.cartesian_prod(ENDS, ENDS)

UNARY = """abs acos asin asinh atan atanh ceil erf erfc exp expm1 floor frac isfinite isinf log log1p log2 logit
nan_to_num neg reciprocal round rsqrt sigmoid sign signbit sinh sqrt square tanh trunc"""
ACTIVATIONS = "elu hardsigmoid hardtanh leaky_relu logsigmoid mish relu relu6 selu silu softplus softsign"
BINARY = "add atan2 copysign div fmax fmod hypot logaddexp maximum minimum mul pow remainder sub xlogy"
REDUCTIONS = "amax amin argmax argmin cumprod cumsum log_softmax logcumsumexp logsumexp mean prod softmax std sum"


def test_functions_of_one_number(tmp_path):
    table = {name: getattr(torch, name) for name in UNARY.split()}
    table |= {name: getattr(F, name) for name in ACTIVATIONS.split()}
    table |= {
        # PyTorch's own gelu of infinity is infinite on some processors, and NaN on others.
        "gelu": lambda x: F.gelu(x.clamp(max=1e12)),
        "clamp from below": lambda x: x.clamp(min=0),
        "clamp from above": lambda x: x.clamp(max=0),
        "root": lambda x: x**0.5,
        "tail of erfc": lambda x: (x.clamp(-3, 3) * 2).erfc().log(),
        "poles of lgamma": lambda x: x.lgamma().isinf(),
        "zero of trunc": lambda x: x.trunc().signbit(),
        "zero of expm1": lambda x: x.expm1().signbit(),
        "zero of copysign": lambda x: x.copysign(-x).signbit(),
    }
    assert_right_on(tmp_path, table, torch.rand(ENDS.shape), [ENDS])


def test_functions_of_two_numbers_and_reductions(tmp_path):
    table = {name: lambda x, name=name: getattr(torch, name)(*x.unbind(1)) for name in BINARY.split()}
    table |= {name: lambda x, name=name: getattr(torch, name)(x, 1) for name in REDUCTIONS.split()}
    table |= {
        "floor_divide": lambda x: x[:, 0] // x[:, 1],
        "angle": lambda x: torch.view_as_complex(x).angle(),
        "quantile": lambda x: x.quantile(0.75, 1),
    }
    assert_right_on(tmp_path, table, 1 + torch.rand(PAIRS.shape), [PAIRS])


@pytest.mark.parametrize("target", ["onnx", "tf-frozen"])
def test_order_statistics_put_nan_after_infinity(tmp_path, target):
    table = {"kthvalue": lambda x: x.kthvalue(2).values, "nanmedian": lambda x: x.nanmedian(1).values}
    x = torch.tensor([[math.nan, math.inf, 1, math.inf], [math.nan, math.nan, math.inf, math.inf]])
    assert_right_on(tmp_path, table, torch.rand(2, 4), [x], to=target)


RESIZES = {
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.05, mode="bicubic"),
    "bicubic on one axis": lambda x: F.interpolate(x, scale_factor=(1.0, 1.05), mode="bicubic"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.05, mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=(1.5, 1.01)),
    "nearest, about twice": lambda x: F.interpolate(x, scale_factor=2.01),
}


@pytest.mark.parametrize("options", [{}, pytest.param({"opset": 11}, marks=pytest.mark.sweep)])
def test_a_resize_by_a_factor_that_keeps_the_size_or_gives_a_whole_one(tmp_path, options):
    images = [torch.rand(1, 2, *size) for size in [(9, 9), (9, 30), (1, 2), (20, 60), (100, 90)]]
    dynamic = {"x": {2: "height", 3: "width"}}
    assert_right_on(tmp_path, RESIZES, torch.rand(1, 2, 24, 26), images, dynamic=dynamic, **options)


def test_two_random_ops_on_one_line_replay_different_noise():
    model = Apply(lambda x: torch.rand_like(x) - torch.rand_like(x))
    with random_ops.Replay():
        results = [model(torch.zeros(4)) for _ in range(20)]  # Python specializes code that has run a few times.
    assert results[0].all()
    assert all(torch.equal(result, results[0]) for result in results)


def test_frequencies_have_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(spectra.fft_frequencies(False, 7), torch.fft.fftfreq(7))
    finally:
        torch.set_default_dtype(torch.float32)


def graph_input(op, name, dtype, dims):
    return op.intern_node(name, Node(INPUT), [(dtype, dims)])[0]


def test_unsigned_integers_are_ordered_in_a_type_that_holds_them():
    op = GraphBuilder()
    assert reductions.orderable(op, graph_input(op, "x", ir.DataType.UINT32, [3])).dtype == INT64


def test_a_slice_on_an_unknown_axis_has_unknown_sizes():
    op = GraphBuilder()
    x = graph_input(op, "x", FLOAT, [4, 5])
    sliced = op.Slice(x, [0], [2], graph_input(op, "axes", INT64, [1]))
    assert not any(isinstance(size, int) for size in sliced.dims)


def test_an_unsqueeze_of_no_axes_keeps_the_sizes():
    op = GraphBuilder()
    assert op.Unsqueeze(graph_input(op, "x", FLOAT, [4, 5]), op.literal([], INT64)).dims == (4, 5)


def test_a_real_operand_leaves_the_imaginary_part_alone():
    op = GraphBuilder()
    total = op.Add(op.constant(torch.tensor([1 + 2j]).numpy()), op.literal([10.0]))
    assert [part.as_list() for part in complex_values.dense_parts(op, total)] == [[11.0], [2.0]]
