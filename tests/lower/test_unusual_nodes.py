"""Valid but unusual nodes of existing files are converted rightly, or refused with a reason."""

import numpy as np
import pytest
from helpers import run_file, skip_up_to
from onnx_files import save_onnx_text

import torchferry


def test_an_unknown_scatter_reduction_is_refused(tmp_path):
    source = save_onnx_text(
        tmp_path,
        'g (float[3] x) => (float[3] y) <int64[3] i = {0, 0, 2}> { y = ScatterElements<reduction="mean">(x, i, x) }',
    )
    with pytest.raises(torchferry.ConversionError, match="no reduction 'mean'"):
        torchferry.convert(source, None, tmp_path / "m.onnx", opset=11)


def test_a_node_with_a_type_as_attribute_stays(tmp_path):
    skip_up_to("onnx", "1.21")
    source = save_onnx_text(
        tmp_path, "g (float[3] x) => (bool y) { nothing = Optional<type=float[3]>() y = OptionalHasElement(nothing) }"
    )
    result = torchferry.convert(source, None, tmp_path / "m.onnx", opset=16)
    assert not run_file(result.files[0], np.zeros(3, np.float32))[0]


@pytest.mark.parametrize(("start", "end"), [(-9, -99), (2, 2**63 - 1)])
def test_a_constant_that_is_sliced_backwards_past_its_ends_is_as_in_the_runtime(tmp_path, start, end):
    text = f"""
    g (float[1] x) => (float[?] y) <float[3] c = {{1, 2, 3}}, int64[1] back = {{-1}},
                                    int64[1] start = {{{start}}}, int64[1] end = {{{end}}}> {{
        part = Slice(c, start, end, back, back)
        y = Concat<axis = 0>(part, x)
    }}
    """
    source = save_onnx_text(tmp_path, text)
    result = torchferry.convert(source, None, tmp_path / "m.onnx")
    assert not result.repairs
    x = np.zeros(1, np.float32)
    assert run_file(result.files[0], x)[0].tolist() == run_file(source, x)[0].tolist()


def test_an_old_softmax_takes_an_empty_tensor_and_the_new_opset_is_named(tmp_path):
    text = "g (float[5, 3, n] x) => (float[5, 3, n] y) { y = Softmax<axis = 1>(x) }"
    source = save_onnx_text(tmp_path, text, opset=11)
    result = torchferry.convert(source, None, tmp_path / "m.onnx")
    assert run_file(result.files[0], np.zeros((5, 3, 0), np.float32))[0].shape == (5, 3, 0)
    assert any("Pass --opset 11 to keep it" in note for note in result.notes)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_size_of_minus_one_is_dynamic(tmp_path, optimize):
    source = save_onnx_text(tmp_path, "g (float[-1, 2] x) => (int64[2] y) { y = Shape(x) }")
    result = torchferry.convert(source, None, tmp_path / "m.onnx", optimize=optimize)
    assert run_file(result.files[0], np.zeros((7, 2), np.float32))[0].tolist() == [7, 2]


def test_a_root_mean_square_over_all_axes_is_optimized_as_what_it_is(tmp_path):
    text = """
    g (float[3, 4] x) => (float[3, 4] y) <float two = {2}, float epsilon = {0.001}> {
        squares = Pow(x, two)
        mean = ReduceMean(squares)
        padded = Add(mean, epsilon)
        root = Sqrt(padded)
        factor = Reciprocal(root)
        y = Mul(x, factor)
    }
    """
    result = torchferry.convert(save_onnx_text(tmp_path, text), None, tmp_path / "m.onnx")
    assert not result.repairs
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_allclose(run_file(result.files[0], x)[0], x / np.sqrt(np.mean(x**2) + 0.001), rtol=1e-5)
