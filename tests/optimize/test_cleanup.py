"""An imported graph is made smaller, and still gives what the original gives at every size, empty ones included.

The graphs are optimized with no verification behind them, which would hide a wrong rewrite by trying again without.
"""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from helpers import skip_up_to

from torchferry.graph import files
from torchferry.lower import OpsetTarget, legalise
from torchferry.pipeline.imported import optimize_model


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "vendor": 1]>\n{text}')


def optimized(proto):
    model = files.normalize(ir.from_proto(onnx.ModelProto.FromString(proto.SerializeToString())))
    optimize_model(model, OpsetTarget(18))
    return model


def op_types(model):
    return " ".join(node.op_type for node in model.graph.all_nodes())


def session(proto):
    """With its optimizer on, ONNX Runtime itself would trust what the file declares."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def feeds(proto, sizes):
    """Every dynamic axis takes each size, whatever its name."""
    random = np.random.default_rng(0)
    ports = {port.name: [dim.dim_value for dim in port.type.tensor_type.shape.dim] for port in proto.graph.input}
    for chosen in itertools.product(sizes, repeat=sum(shape.count(0) for shape in ports.values())):
        remaining = iter(chosen)
        shapes = {name: [size or next(remaining) for size in shape] for name, shape in ports.items()}
        yield {name: random.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def assert_same(proto, model, sizes=(0, 1, 2, 5)):
    """Compares the two wherever the original runs."""
    legalise(model, OpsetTarget(18))
    original = session(proto)
    new = session(ir.to_proto(model))
    compared = 0
    for feed in feeds(proto, sizes):
        try:
            expected = original.run(None, feed)
        except Exception:  # ONNX Runtime's errors have no common base.
            continue
        for got, wanted in zip(new.run(None, feed), expected, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
        compared += 1
    assert compared


#: Each graph, and the operators that are left of it.
GRAPHS = {
    "sizes that a Reshape can copy": (
        """g (float[n,l,8] x) => (float[n,l,2,4] y) <int64 zero = {0}, int64 one = {1}, int64[1] at = {0}> {
            s = Shape(x)  n = Gather(s, zero)  t = Shape(x)  l = Gather(t, one)
            a = Unsqueeze(n, at)  b = Unsqueeze(l, at)  c = Constant<value_ints = [-1, 4]>()
            shape = Concat<axis = 0>(a, b, c)  y = Reshape(x, shape) }""",
        "Reshape",
    ),
    "a product of sizes beside constants": (
        """g (float[n,l,8] x) => (float[m,8] y) <int64[1] eight = {8}> {
            n = Shape<end = 1>(x)  l = Shape<start = 1, end = 2>(x)  m = Mul(n, l)
            shape = Concat<axis = 0>(m, eight)  y = Reshape<allowzero = 1>(x, shape) }""",
        "Reshape",
    ),
    "a product beside a batch that may be empty": (
        """g (float[n,h,w] x) => (float[n,m] y) <int64 one = {1}, int64 two = {2}, int64[1] at = {0}> {
            s = Shape(x)  h = Gather(s, one)  w = Gather(s, two)  m = Mul(h, w)  v = Unsqueeze(m, at)
            n = Gather(s, at)  shape = Concat<axis = 0>(n, v)  y = Reshape<allowzero = 1>(x, shape) }""",
        "Shape Shape Mul Shape Concat Reshape",
    ),
    "a computed zero that copies a size": (
        """g (float[n,m] x, float[k] z) => (int64[1] y) <int64[1] rest = {-1}> {
            k = Shape(z)  shape = Concat<axis = 0>(k, rest)  r = Reshape(x, shape)  y = Shape<end = 1>(r) }""",
        "Shape Concat Reshape Shape",
    ),
    "axes that only share a name": (
        "g (float[n,4] x, float[n,4] z) => (float[n,4] y) { s = Shape(z)  y = Expand(x, s) }",
        "Shape Expand",
    ),
    "an Expand that broadcasting does anyway": (
        "g (float[n,4] x, float[1,4] z) => (float[n,4] y) { s = Shape(x)  e = Expand(z, s)  y = Mul(x, e) }",
        "Mul",
    ),
    "no-ops": (
        """g (float[n,4] x) => (float[n,4] y)
            <float one = {1}, int64[4] none = {0, 0, 0, 0}, int64[1] start = {0},
             int64[1] end = {9223372036854775807}> {
            a = Identity(x)  b = Cast<to = 11>(a)  c = Cast<to = 1>(b)  d = Mul(one, c)  e = Dropout(d)
            f = Pad(e, none)  g = Slice(f, start, end)  h = Concat<axis = 0>(g)  i = Relu(h)  y = Identity(i) }""",
        "Relu",
    ),
    "what only looks like a no-op": (
        """g (float[n,4] x) => (float[1,n,4] y)
            <float[1,1,1] one = {1}, int64[1] start = {0}, int64[1] end = {4}, int64[1] last = {-1},
             int64[1] far = {-9}> {
            a = Cast<to = 10>(x)  b = Cast<to = 1>(a)  c = Slice(b, last, far, last, last)  d = Exp(c)
            e = Slice(d, start, end)  y = Mul(e, one) }""",
        "Cast Cast Slice Exp Slice Mul",
    ),
    "common subexpressions, of which both are outputs": (
        "g (float[n] x, float[n] z) => (float[n] a, float[n] b) { a = Add(x, z)  b = Add(z, x) }",
        "Add Identity",
    ),
    "chains of views and transposes": (
        """g (float[n,1,4,6] x) => (float[6,n,4] y)
            <int64[1] one = {1}, int64[3] flat = {0, 1, 24}, int64[3] back = {0, 4, 6}> {
            a = Reshape(x, flat)  b = Squeeze(a, one)  c = Reshape(b, back)
            d = Transpose<perm = [0, 2, 1]>(c)  y = Transpose<perm = [1, 0, 2]>(d) }""",
        "Squeeze Transpose",
    ),
    "keys that are transposed by way of three axes": (
        """g (float[n,2,l,4] x) => (float[n,2,4,l] y) <int64[1] rest = {-1}, int64[1] four = {4}> {
            last = Shape<start = 2>(x)  merged = Concat<axis = 0>(rest, last)  m = Reshape(x, merged)
            t = Transpose<perm = [0, 2, 1]>(m)  first = Shape<end = 2>(x)  l = Shape<start = 2, end = 3>(x)
            shape = Concat<axis = 0>(first, four, l)  y = Reshape(t, shape) }""",
        "Transpose",
    ),
    "an empty cache of another batch size": (
        """g (float[n,p] past, float[m,l] x) => (int64[1] y) {
            c = Concat<axis = 1>(past, x)  y = Shape<end = 1>(c) }""",
        "Concat Shape",
    ),
    "a large constant on the way to a small one": (
        """g (float[n] x) => (float[n] y) <int64[2] large = {300, 300}, float tiny = {0.25}> {
            e = Expand(tiny, large)  s = ReduceSum<keepdims = 0>(e)  y = Mul(x, s) }""",
        "Mul",
    ),
    "an unbind": (
        """g (float[n,2,3] x) => (float[n,3] y) <int64[1] axis = {-2}> {
            a, b = Split<axis = 1, num_outputs = 2>(x)  c = Squeeze(a, axis)  d = Squeeze(b, axis)  y = Sub(c, d) }""",
        "Gather Gather Sub",
    ),
    "a Pad in front of a Conv": (
        """g (float[n,1,h,3] x) => (float[n,1,a,b] y)
            <int64[8] pads = {0, 0, 1, 0, 0, 0, 2, 1}, float[1,1,2,2] w = {1, 2, 3, 4}> {
            p = Pad(x, pads)  y = Conv<pads = [0, 1, 0, 0]>(p, w) }""",
        "Conv",
    ),
    "a Pad with another number": (
        """g (float[n,1,3,3] x) => (float[n,1,a,b] y)
            <int64[8] pads = {0, 0, 1, 0, 0, 0, 2, 1}, float half = {0.5}, float[1,1,2,2] w = {1, 2, 3, 4}> {
            p = Pad(x, pads, half)  y = Conv(p, w) }""",
        "Pad Conv",
    ),
    "a linear layer": (
        """g (float[n,2] x) => (float[n,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] b = {5, 6}> {
            t = Transpose(w)  p = MatMul(x, t)  y = Add(b, p) }""",
        "Gemm",
    ),
    "an If on a fixed size": (
        """g (float[n,1] x) => (float[n] y) <int64[1] one = {1}> {
            s = Shape<start = 1>(x)  c = Equal(s, one)
            y = If(c) <then_branch = t () => (float[n] a) <int64[1] axis = {1}> { e = Exp(x)  a = Squeeze(e, axis) },
                       else_branch = f () => (float[n] b) { b = ReduceSum<keepdims = 0>(x, one) }> }""",
        "Exp Squeeze",
    ),
    "an If on whether an axis is empty": (
        """g (float[n] x) => (float[1] y) <int64[1] zero = {0}> {
            s = Shape(x)  c = Greater(s, zero)
            y = If(c) <then_branch = t () => (float[1] a) { a = ReduceMax(x) },
                       else_branch = f () => (float[1] b) { b = Constant<value_floats = [7.0]>() }> }""",
        "Shape Greater If ReduceMax Identity",
    ),
    "a Loop whose state grows": (
        """g (float[1] x) => (float[m] y) <int64 trips = {3}, bool yes = {1}> {
            y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[m] c) {
                on = Identity(go)  s = Shape(a)  f = Cast<to = 1>(s)  c = Concat<axis = 0>(a, f) }> }""",
        "Loop Identity Shape Cast Concat",
    ),
    "a layer norm and a GELU in parts": (
        """g (float[n,3] x) => (float[n,3] y)
            <int64[1] last = {-1}, float two = {2}, float eps = {0.001}, float[3] w = {1, 2, 3}, float[3] b = {3, 1, 2},
             float root = {1.4142135}, float one = {1}, float half = {0.5}> {
            m = ReduceMean(x, last)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p, last)  e = Add(v, eps)
            r = Sqrt(e)  q = Div(d, r)  s = Mul(q, w)  n = Add(s, b)
            a = Div(n, root)  f = Erf(a)  o = Add(f, one)  h = Mul(half, n)  y = Mul(h, o) }""",
        "LayerNormalization Gelu",
    ),
    "a computed zero beyond the axes of an earlier view": (
        """g (float[n,4,w] x) => (float[n,2,2,w] y) <int64[1] one = {1}, int64[2] twos = {2, 2}> {
            u = Unsqueeze(x, one)  n = Shape<end = 1>(x)  w = Shape<start = 2>(x)
            shape = Concat<axis = 0>(n, twos, w)  y = Reshape(u, shape) }""",
        "Unsqueeze Reshape",
    ),
    "an Einsum that broadcasts": (
        """g (float[1,4] x, float[m,4] z) => (int64[2] y) {
            e = Einsum<equation = "ij,ij->ij">(x, z)  y = Shape(e) }""",
        "Einsum Shape",
    ),
    "a Slice of any number of axes": (
        """g (float[n] x, float[m] z) => (float[k] y) {
            i = Identity(z)  starts = Cast<to = 7>(i)  y = Slice(x, starts, starts) }""",
        "Cast Slice",
    ),
    "a constant that NumPy refuses to compute": (
        """g (float[n] x) => (float[n] y) <int64 base = {2}, int64 exponent = {-1}> {
            p = Pow(base, exponent)  f = Cast<to = 1>(p)  i = Identity(x)  y = Add(i, f) }""",
        "Pow Cast Add",
    ),
    "a batch norm in training mode": (
        """g (float[2,1,2] x) => (float[2,1,2] y) <float[1,1,1] w = {2}, float[1] v = {3}> {
            c = Conv(x, w)  y, mean, variance = BatchNormalization<training_mode = 1>(c, v, v, v, v) }""",
        "Conv BatchNormalization",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_shrinks_as_far_as_is_exact(name):
    text, expected = GRAPHS[name]
    if "Einsum" in text:
        skip_up_to("onnxruntime", "1.24")  # It crashes on an empty operand.
    proto = parse(text)
    model = optimized(proto)
    assert sorted(op_types(model).split()) == sorted(expected.split())
    assert_same(proto, model)


def test_the_nodes_of_an_old_opset_are_upgraded_first():
    text = """g (float[n,3,4] x) => (float[n,3,4] y) {
        a = Unsqueeze<axes = [0]>(x)  b = Squeeze<axes = [0]>(a)  c = Clip<min = 0.0>(b)  y = Softmax<axis = 1>(c) }"""
    proto = parse(text, opset=9)
    model = optimized(proto)
    assert "Squeeze" not in op_types(model)
    assert_same(proto, model, sizes=(1, 2, 5))


def test_an_old_softmax_on_the_last_axis_stays_one_node_where_onnx_infers_no_rank():
    text = """g (float[n,12] x) => (float[n,3,4] y) <int64[1] zero = {0}, int64[2] rest = {3, 4}> {
        s = Shape(x)  n = Gather(s, zero)  shape = Concat<axis = 0>(n, rest)  r = Reshape(x, shape)
        y = Softmax<axis = 2>(r) }"""
    proto = parse(text, opset=11)
    model = optimized(proto)
    assert op_types(model) == "Reshape Softmax"
    assert_same(proto, model)


def test_declared_sizes_of_results_are_not_computed_with():
    text = """g (float[n,4] x) => (float[1,4] y, int64[2] s, int64[2] t) <float[1,4] e> {
        y = Relu(x)  s = Shape(y)  e = Concat<axis = 0>(x, x)  t = Shape(e) }"""
    model = optimized(parse(text))
    assert list(model.graph.outputs[0].shape) == ["n", 4]
    _, of_output, of_inner = session(ir.to_proto(model)).run(None, {"x": np.ones((3, 4), np.float32)})
    assert of_output.tolist() == [3, 4]
    assert of_inner.tolist() == [6, 4]


def test_the_declared_sizes_of_an_output_of_unknown_rank_are_not_computed_with():
    text = "g (float[n,1,3] x) => (float[2,3] y, int64[2] s) { y = Squeeze(x)  s = Shape(y) }"
    model = optimized(parse(text, opset=11))
    legalise(model, OpsetTarget(11))
    _, shape = session(ir.to_proto(model)).run(None, {"x": np.ones((5, 1, 3), np.float32)})
    assert shape.tolist() == [5, 3]


def test_the_declared_sizes_of_what_a_loop_carries_are_not_computed_with():
    text = """g (float[1,2,2] x) => (float[m,2,2] y) <int64 trips = {3}, bool yes = {1}> {
        y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[1,2,2] a) => (bool on, float[m,2,2] c) {
            on = Identity(go)  s = Softmax<axis = 1>(a)  c = Concat<axis = 0>(a, s) }> }"""
    proto = parse(text, opset=11)
    assert_same(proto, optimized(proto))


def test_a_limit_is_still_tested_when_a_view_follows_it():
    text = """g (float[n,2] x) => (float[m] y) <int64[1] zeros = {0}, int64[1] three = {3}, int64[1] flat = {-1}> {
        n = Shape<end = 1>(x)  beyond = Greater(n, three)  index = Cast<to = 7>(beyond)  zero = Gather(zeros, index)
        s = Shape(x)  shape = Add(s, zero)  checked = Reshape<allowzero = 1>(x, shape)  y = Reshape(checked, flat) }"""
    proto = parse(text)
    model = optimized(proto)
    assert_same(proto, model)
    with pytest.raises(Exception, match="out of data bounds"):
        session(ir.to_proto(model)).run(None, {"x": np.ones((4, 2), np.float32)})


def test_a_zero_that_changes_a_sign_is_still_added():
    model = optimized(parse("g (float[1] x) => (float[1] y) <float z = {0}> { a = Add(x, z)  y = Reciprocal(a) }"))
    assert session(ir.to_proto(model)).run(None, {"x": np.array([-0.0], np.float32)})[0] == np.inf


def test_random_custom_and_quantizing_nodes_are_neither_folded_nor_merged():
    text = """g (float[1,1,2] x) => (float[1,1,2] y)
        <float[1,1,1] w = {0.5}, int8[1,1,1] levels = {3}, float scale = {0.5}, float[1,1,2] declared> {
        a = Bernoulli(w)  b = Bernoulli(w)  c = RandomNormalLike(w)  d = RandomNormalLike(w)
        e = DequantizeLinear(levels, scale)  f = DequantizeLinear(levels, scale)
        declared = vendor.Conv(x, w)  g = Mul(declared, scale)  h = vendor.Identity(x)  i = vendor.Identity(x)
        s = Shape(declared)  j = ConstantOfShape(s)  y = Sum(a, b, c, d, e, f, g, h, i, j) }"""
    proto = parse(text)
    assert op_types(optimized(proto)).split() == [node.op_type for node in proto.graph.node]
