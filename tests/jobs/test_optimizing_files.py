"""`convert` optimizes an existing ONNX file, says so, and falls back on the graph as it was."""

import numpy as np
import onnx
import pytest
from helpers import op_types, run_file
from onnx import numpy_helper
from onnx_files import save_onnx_text

import torchferry
from torchferry import optimize
from torchferry.graph import editing

PADDED = """g (float[n,1,4] x) => (float[n,1,5] y)
    <int64[6] pads = {0, 0, 1, 0, 0, 1}, float[1,1,2] w = {1, 2}, float half = {0.5}> {
    p = Pad(x, pads)  c = Conv(p, w)  y = Mul(c, half) }"""


def test_a_file_is_optimized_and_keeps_its_ports_and_metadata(tmp_path):
    source = save_onnx_text(tmp_path, PADDED)
    proto = onnx.load(source)
    onnx.helper.set_model_props(proto, {"author": "someone"})
    onnx.save(proto, source)

    result = torchferry.convert(source, None, tmp_path / "out.onnx")
    written = onnx.load(result.files[0])
    assert result.verified
    assert op_types(result.files[0]) == ["Conv"]
    assert "has 3 nodes, and the new file 1." in " ".join(result.notes)
    assert (written.graph.input, written.graph.output) == (proto.graph.input, proto.graph.output)
    assert proto.metadata_props[0] in written.metadata_props


def test_the_passes_can_be_switched_off_and_an_edit_has_none(tmp_path):
    source = save_onnx_text(tmp_path, PADDED)
    converted = torchferry.convert(source, None, tmp_path / "a.onnx", optimize=False)
    edited = torchferry.edit(source).rename({"x": "image"}).save(tmp_path / "b.onnx")
    assert op_types(converted.files[0]) == op_types(edited.files[0]) == ["Pad", "Conv", "Mul"]


def dropping_the_scale(model):
    [node] = [node for node in model.graph if node.op_type == "Mul"]
    editing.replace(node, [node.inputs[0]])


def crashing(model):
    raise KeyError("odd")


@pytest.mark.parametrize(("faulty_pass", "cause"), [(dropping_the_scale, "does not match"), (crashing, "KeyError")])
def test_after_a_faulty_pass_the_file_is_converted_as_it_was(tmp_path, monkeypatch, faulty_pass, cause):
    monkeypatch.setattr(optimize, "FUSIONS", [faulty_pass])
    source = save_onnx_text(tmp_path, PADDED)
    result = torchferry.convert(source, None, tmp_path / "out.onnx")
    [repair] = result.repairs
    assert result.verified
    assert "without optimizing" in repair and cause in repair
    assert op_types(result.files[0]) == ["Pad", "Conv", "Mul"]


def test_folding_does_not_bloat_the_file(tmp_path):
    text = """g (float[n,256] x) => (float[n,256] y) <int64[2] square = {256, 256}> {
        ones = ConstantOfShape<value = float[1] {1}>(square)  w = Cast<to = 1>(half)
        a = MatMul(x, ones)  y = MatMul(a, w) }"""
    source = save_onnx_text(tmp_path, text)
    proto = onnx.load(source)
    weight = np.random.default_rng(0).standard_normal((256, 256)).astype(np.float16)
    proto.graph.initializer.append(numpy_helper.from_array(weight, "half"))
    onnx.save(proto, source)
    result = torchferry.convert(source, None, tmp_path / "out.onnx")
    assert result.verified
    assert (tmp_path / "out.onnx").stat().st_size < 1.02 * source.stat().st_size


def test_a_file_that_tests_its_limits_still_fails_outside_them(tmp_path):
    """This is how our own files test a guard."""
    text = """g (float[n] x) => (float[n] y) <int64[1] four = {4}, int64[1] zeros = {0}> {
        s = Shape(x)  is_over = Greater(s, four)  index = Cast<to = 7>(is_over)  zero = Gather(zeros, index)
        shape = Add(s, zero)  y = Reshape<allowzero = 1>(x, shape) }"""
    source = save_onnx_text(tmp_path, text)
    result = torchferry.convert(source, np.ones(2, np.float32), tmp_path / "out.onnx", ranges={"n": (1, 4)})
    assert "Optimized" in " ".join(result.notes)
    with pytest.raises(Exception, match="out of data bounds"):
        run_file(result.files[0], np.ones(5, np.float32))


def test_the_nodes_that_quantizing_adds_are_not_counted(tmp_path):
    source = save_onnx_text(tmp_path, PADDED)
    result = torchferry.convert(source, None, tmp_path / "out.onnx", precision="fp16")
    assert "Cast" in op_types(result.files[0])
    assert "has 3 nodes, and the lowered graph 1, before it was quantized." in " ".join(result.notes)


def test_a_size_of_minus_one_is_a_dynamic_axis(tmp_path):
    text = "g (float[-1,3,-1] x) => (float[-1,3,-1] y) { s = Softmax<axis = 1>(x)  y = Concat<axis = 0>(s, s) }"
    source = save_onnx_text(tmp_path, text)
    result = torchferry.convert(source, None, tmp_path / "out.onnx")
    x = np.random.default_rng(0).standard_normal((5, 3, 7)).astype(np.float32)
    np.testing.assert_allclose(run_file(result.files[0], x), run_file(source, x), rtol=1e-5)


def test_a_false_name_of_an_outputs_axis_does_not_reach_other_nodes(tmp_path):
    """ONNX Runtime would give a tensor of 2 * n rows the buffer of one of n rows."""
    text = """g (float[n,2] x) => (float[n,2] y, float[k,2] z) {
        y = Concat<axis = 0>(x, x)  again = Concat<axis = 0>(x, x)  e = Exp(x)  f = Sin(e)  g = Cos(f)
        total = ReduceSum(g)  b = Mul(again, total)  c = Sin(b)  z = Cos(c) }"""
    result = torchferry.convert(save_onnx_text(tmp_path, text), None, tmp_path / "out.onnx")
    assert result.verified
    assert op_types(result.files[0]).count("Concat") == 1
