"""Each pass on convolutions keeps a graph's values in ONNX Runtime, or else declines."""

import collections

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from helpers import IMAGE, Apply, convert_right, op_types
from torch import nn
from torch.nn import functional
from torchvision.models.convnext import CNBlock
from torchvision.models.shufflenetv2 import InvertedResidual

import torchferry
from torchferry.graph import editing
from torchferry.optimize import convolutions
from torchferry.optimize.input_scales import fold_input_scales
from torchferry.optimize.tuning.channel_shuffles import remove_channel_shuffles
from torchferry.optimize.tuning.concatenations import avoid_concatenations
from torchferry.optimize.tuning.global_pooling import pool_means
from torchferry.optimize.tuning.pointwise_layers import make_layers_pointwise
from torchferry.optimize.tuning.same_padding import fuse_same_padding
from torchferry.optimize.tuning.upsampling import convolve_before_upsampling


def graph(body, shape="2,16,6,5", outputs="y", **constants):
    """A model with the input `x`. A constant that is given as a tuple is a random weight of that shape."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g (float[{shape}] x) => () {{ {body} }}')
    random = np.random.default_rng(0)
    for name, content in constants.items():
        array = random.uniform(-1, 1, content) if isinstance(content, tuple) else np.asarray(content)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    inferred = ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))
    values = ir.convenience.create_value_mapping(inferred.graph)
    inferred.graph.outputs.extend(values[name] for name in outputs.split())
    return inferred


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, {"x": x})


def apply_right(model, *passes, shapes=None):
    """Applies the passes, compares the results on finite inputs and on a NaN, and returns the operators that remain."""
    random = np.random.default_rng(1)
    inputs = [random.normal(size=shape).astype(np.float32) for shape in shapes or [model.graph.inputs[0].shape]]
    inputs.append(inputs[0].copy())
    inputs[-1].flat[7] = np.nan
    expected = [run(model, x) for x in inputs]
    originals = [(value.const_value.numpy(), value.const_value.numpy().copy()) for value in weights(model)]
    for apply in passes:
        apply(model)
    editing.clean_up(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    for x, outputs in zip(inputs, expected):
        for got, wanted in zip(run(model, x), outputs, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
    assert all(np.array_equal(array, copy) for array, copy in originals)
    return [node.op_type for node in model.graph]


def weights(model):
    return model.graph.initializers.values()


def assert_declines(model, apply, **options):
    before = [node.op_type for node in model.graph]
    assert apply_right(model, apply, **options) == before


def test_a_factor_goes_into_the_layers_that_read_it():
    body = """s = Mul(k, x)  y = Conv<pads=[1,1,1,1]>(s, w, b)
              p = AveragePool<kernel_shape=[2,2]>(s)  z = Conv(p, v)"""
    model = graph(body, outputs="y z", k=-0.7, w=(4, 16, 3, 3), b=(4,), v=(4, 16, 1, 1))
    assert apply_right(model, fold_input_scales) == ["Conv", "AveragePool", "Conv"]


@pytest.mark.parametrize(
    ("rest", "factor"),
    [("z = Relu(s)", 0.5), ("z = Conv(x, w)", 0.5), ("z = Relu(x)", 1 / 255), ("z = Relu(x)", (16, 1, 1))],
    ids=["another reader", "shared weights", "far from 1", "by channel"],
)
def test_a_factor_stays(rest, factor):
    model = graph(f"s = Mul(x, k)  y = Conv(s, w)  {rest}", outputs="y z", k=factor, w=(4, 16, 1, 1))
    assert_declines(model, fold_input_scales)


def test_a_factor_moves_to_the_gate():
    model = graph("g = GlobalAveragePool(x)  m = Mul(g, x)  y = Mul(m, k)", k=2.0)
    apply_right(model, fold_input_scales)
    assert [node.outputs[0].shape[2] for node in model.graph] == [1, 1, 6]


MLP = """d = Conv<group=16>(x, k)  t = Transpose<perm=[0,2,3,1]>(d)  m = MatMul(t, w)  h = Add(b, m)
         a = Relu(h)  n = MatMul(a, v)  s = Mul(n, gamma)  y = Transpose<perm=[0,3,1,2]>(s)"""
MLP_WEIGHTS = {"k": (16, 1, 1, 1), "w": (16, 32), "b": (32,), "v": (32, 16)}


def test_linear_layers_become_convolutions():
    model = graph(MLP, gamma=(1, 16), **MLP_WEIGHTS)
    assert apply_right(model, make_layers_pointwise) == ["Conv", "Conv", "Relu", "Conv"]


def test_linear_layers_stay_where_the_frame_may_be_empty():
    model = graph("m = MatMul(x, w)  y = Transpose<perm=[0,3,1,2]>(m)", "2,points,3,8", w=(8, 8))
    assert_declines(model, make_layers_pointwise, shapes=[(2, 4, 3, 8), (2, 0, 3, 8)])


@pytest.mark.parametrize(
    ("outputs", "gamma"), [("y", (5, 1)), ("y", (5, 16)), ("y a", (16,))], ids=["column", "table", "wide and read"]
)
def test_linear_layers_stay(outputs, gamma):
    assert_declines(graph(MLP, outputs=outputs, gamma=gamma, **MLP_WEIGHTS), make_layers_pointwise)


JOINED = "a = Tanh(x)  c = Concat<axis=1>(x, a)"


def test_a_concatenation_is_pooled_and_convolved_in_parts():
    body = f"{JOINED}  p = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)  y = Conv(p, w, b)"
    assert "Concat" not in apply_right(graph(body, w=(8, 32, 1, 1), b=(8,)), avoid_concatenations)


def test_a_spread_pixel_is_broadcast():
    body = """g = GlobalAveragePool(x)  r = Resize<mode="linear">(g, , , sizes)  c = Concat<axis=1>(r, x)
              y = Conv(c, w, b)"""
    model = graph(body, sizes=[2, 16, 6, 5], w=(8, 32, 1, 1), b=(8,))
    assert apply_right(model, avoid_concatenations) == ["GlobalAveragePool", "Conv", "Conv", "Add"]


@pytest.mark.parametrize(
    ("attributes", "weight", "outputs"),
    [("", (32, 32, 1, 1), "y"), ("", (8, 32, 1, 1), "y c"), ("<group=2>", (8, 16, 1, 1), "y")],
    ids=["wide", "another reader", "grouped"],
)
def test_a_concatenation_stays(attributes, weight, outputs):
    assert_declines(graph(f"{JOINED}  y = Conv{attributes}(c, w)", outputs=outputs, w=weight), avoid_concatenations)


@pytest.mark.parametrize(
    ("resize", "amounts"),
    [
        ('<mode="linear">(x, , , s)', [2, 16, 11, 13]),
        ('<mode="linear", axes=[3,2], coordinate_transformation_mode="align_corners">(x, , , s)', [11, 13]),
        ('<mode="nearest">(x, , s)', [1.0, 1.0, 2.0, 1.5]),
    ],
)
def test_a_convolution_moves_before_an_upsampling(resize, amounts):
    model = graph(f"r = Resize{resize}  y = Conv(r, w, b)", s=amounts, w=(4, 16, 1, 1), b=(4,))
    assert apply_right(model, convolve_before_upsampling) == ["Conv", "Resize"]


@pytest.mark.parametrize(
    ("scales", "attributes", "weight"),
    [
        ([1.0, 1.0, 0.5, 0.5], "", (4, 16, 1, 1)),
        ([1.0, 2.0, 2.0, 2.0], "", (4, 32, 1, 1)),
        ([1.0, 1.0, 2.0, 2.0], "", (32, 16, 1, 1)),
        ([1.0, 1.0, 2.0, 2.0], "", (4, 16, 3, 3)),
        ([1.0, 1.0, 2.0, 2.0], "<pads=[1,1,1,1]>", (4, 16, 1, 1)),
        ([1.0, 1.0, 2.0, 2.0], "<strides=[2,2]>", (4, 16, 1, 1)),
    ],
    ids=["downsampling", "of channels", "widening", "3x3", "padded", "strided"],
)
def test_a_convolution_stays_behind_a_resize(scales, attributes, weight):
    model = graph(f"r = Resize(x, , s)  y = Conv{attributes}(r, w)", s=scales, w=weight)
    assert_declines(model, convolve_before_upsampling)


def padded(layer, order="half, rest", fill=0.0, period=2):
    """With a period of 2, the height is padded as "same" asks for a kernel of 3 and a stride of 2."""
    body = f"""h = Shape<start=2, end=3>(x)  odd = Mod(h, period)  total = Add(odd, one)
               half = Div(total, two)  rest = Sub(total, half)
               pads = Concat<axis=0>(zeros, {order.replace(",", ", zeros,")})  p = Pad(x, pads, fill)  y = {layer}"""
    return graph(body, "2,4,height", period=[period], one=[1], two=[2], zeros=[0, 0], fill=fill, w=(4, 4, 3))


HEIGHTS = [(2, 4, height) for height in (8, 9, 2, 3)]


@pytest.mark.parametrize(
    ("layer", "fill"), [("Conv<strides=[2]>(p, w)", 0.0), ("MaxPool<kernel_shape=[3], strides=[2]>(p)", -np.inf)]
)
def test_same_padding_is_left_to_the_layer(layer, fill):
    assert len(apply_right(padded(layer, fill=fill), fuse_same_padding, shapes=HEIGHTS)) == 1


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("Conv<strides=[2]>(p, w)", {"order": "rest, half"}),
        ("Conv<strides=[2]>(p, w)", {"fill": 1.0}),
        ("Conv<strides=[2]>(p, w)", {"period": 4}),
        ("Conv<strides=[2], pads=[1,1]>(p, w)", {}),
        ("Conv(p, w)", {}),
        ("MaxPool<kernel_shape=[3], strides=[2]>(p)", {}),
    ],
)
def test_another_padding_stays(layer, options):
    assert_declines(padded(layer, **options), fuse_same_padding, shapes=HEIGHTS)


def shuffled(rest, outputs="y", grouped=(2, 4, 4, 6, 5), **constants):
    body = f"g = Reshape(x, grouped)  t = Transpose<perm=[0,2,1,3,4]>(g)  s = Reshape(t, flat)  {rest}"
    return graph(body, outputs=outputs, grouped=list(grouped), flat=[2, 16, 6, 5], **constants)


def test_a_shuffle_goes_into_the_weights():
    model = shuffled("d = Conv<group=16>(s, k, b)  y = Conv(d, w)", k=(16, 1, 3, 3), b=(16,), w=(4, 16, 1, 1))
    assert apply_right(model, remove_channel_shuffles) == ["Conv", "Conv"]


@pytest.mark.parametrize(
    ("rest", "options"),
    [
        ("y = Conv<group=2>(s, w)", {"w": (4, 8, 1, 1)}),
        ("y = Conv<group=16>(s, w)", {"w": (16, 1, 1, 1)}),
        ("y = Conv(s, w)", {"w": (4, 16, 1, 1), "outputs": "y s"}),
        ("y = Conv(s, w)", {"w": (4, 16, 1, 1), "grouped": (1, 4, 4, 12, 5)}),
        ("y = Conv(s, w)", {"w": (4, 16, 1, 1), "grouped": (2, 4, 8, 3, 5)}),
        ("z, b = Split<axis=1, num_outputs=2>(s)  y = Conv(b, w)", {"w": (4, 8, 1, 1), "outputs": "y z"}),
    ],
    ids=["grouped", "depthwise last", "output", "of the batch", "of rows", "half is an output"],
)
def test_a_shuffle_stays(rest, options):
    assert_declines(shuffled(rest, **options), remove_channel_shuffles)


@pytest.mark.parametrize(("keepdims", "axes", "pools"), [(0, [-1, 2], 1), (1, [2, 3], 1), (1, [1, 2], 0), (1, [3], 0)])
def test_a_mean_over_the_frame_becomes_a_pooling(keepdims, axes, pools):
    model = graph(f"c = Conv(x, w)  y = ReduceMean<keepdims={keepdims}>(c, axes)", axes=axes, w=(4, 16, 1, 1))
    assert apply_right(model, pool_means).count("GlobalAveragePool") == pools


def test_a_mean_over_a_large_frame_stays():
    assert_declines(
        graph("c = Conv(x, w)  y = ReduceMean(c, axes)", "1,1,64,64", axes=[2, 3], w=(4, 1, 1, 1)), pool_means
    )


@pytest.mark.parametrize(("stride", "pools"), [(1, 0), (32, 1)])
def test_a_mean_stays_if_a_larger_image_makes_its_frame_large(tmp_path, stride, pools):
    model = Apply(lambda x, conv: conv(x).mean((2, 3)), conv=nn.Conv2d(3, 16, 1, stride))
    [path] = convert_right(tmp_path, model, [(2, 3, 16, 16), (1, 3, 70, 40)], IMAGE).files
    assert op_types(path).count("GlobalAveragePool") == pools


SIZES = [(2, 3, 16, 16), (1, 3, 21, 14)]


def pad_as_tensorflow(x):
    rows, columns = [max((-(-size // 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:]]
    return functional.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])


def network():
    def forward(x, stem, block, units, head):
        features = block(stem(pad_as_tensorflow(x)))
        return head(functional.interpolate(units(features), x.shape[2:], mode="bilinear"))

    torch.manual_seed(0)
    units = [InvertedResidual(16, 24, 2), InvertedResidual(24, 24, 1), InvertedResidual(24, 24, 1)]
    units += [InvertedResidual(24, 32, 2), nn.Conv2d(32, 8, 1), nn.ReLU()]
    layers = {"stem": nn.Conv2d(3, 16, 3, 2), "block": CNBlock(16, 0.5, 0), "head": nn.Conv2d(8, 2, 1)}
    return Apply(forward, units=nn.Sequential(*units), **layers)


def test_a_captured_network_is_tuned(tmp_path):
    [path] = convert_right(tmp_path, network(), SIZES, IMAGE).files
    counts = collections.Counter(op_types(path))
    assert counts["Pad"] == counts["MatMul"] == counts["Reshape"] == 0
    assert op_types(path)[-1] == "Resize"


def test_a_file_for_an_old_opset_is_tuned_only_when_it_is_upgraded(tmp_path):
    [old] = convert_right(tmp_path, CNBlock(8, 0.5, 0), [(1, 8, 4, 4)], opset=13).files
    [upgraded] = torchferry.convert(old, None, tmp_path / "upgraded.onnx", opset=18).files
    assert op_types(old).count("MatMul") == 2
    assert op_types(upgraded).count("Conv") == 3


def test_a_tuned_graph_that_fails_gives_way_to_the_plain_one(tmp_path, monkeypatch):
    monkeypatch.setattr(convolutions, "weights_of", lambda layer: 2 * layer.inputs[1].const_value.numpy())
    result = convert_right(tmp_path, CNBlock(8, 0.5, 0), [(1, 8, 4, 4)])
    assert op_types(result.files[0]).count("MatMul") == 2
    assert "the model's own layers" in " ".join(result.repairs)


def test_onnxruntime_adds_a_residual_in_the_convolution(tmp_path):
    """Behind the gate, only the names in the file tell the runtime that the two terms have one shape."""

    def forward(x, stem, conv):
        x = stem(x)
        return x + conv(x * x.mean((2, 3), keepdim=True))

    model = Apply(forward, stem=nn.Conv2d(3, 16, 3), conv=nn.Conv2d(16, 16, 1))
    [path] = convert_right(tmp_path, model, SIZES, IMAGE).files
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(path, options)
    assert "Add" not in op_types(options.optimized_model_filepath)
