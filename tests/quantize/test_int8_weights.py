"""int8 in ONNX has signed weights that cannot saturate, and rewrites convolutions into ones with equal results."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from helpers import op_types, run_file
from torch import nn

import torchferry
from torchferry.graph import editing
from torchferry.quantize import convolutions
from torchferry.quantize.quantizer import layer_key
from torchferry.quantize.tensor_statistics import TensorStatistics


def to_int8(folder, model, make_input):
    samples = [make_input() for _ in range(9)]
    torchferry.convert(model, make_input(), folder / "m.onnx", samples=samples, precision="int8", max_error=10)
    return folder / "m.onnx"


def difference(path, model, x):
    [got] = run_file(path, x)
    return got - model(x).detach().numpy()


def run_graph(model, x):
    editing.clean_up(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return session.run(None, {model.graph.inputs[0].name: x.numpy()})[0]


def test_no_two_weights_of_a_channel_can_saturate_16_bits(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Linear(6, 16))
    nn.init.constant_(model[2].weight[0], -0.1)
    path = to_int8(tmp_path, model, lambda: torch.rand(1, 3, 16, 16))
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "DequantizeLinear"]
    weights = [(arrays[node.input[0]], node.attribute[0].i) for node in nodes if node.input[0].endswith("_int8")]
    assert [levels.dtype for levels, _ in weights] == [np.int8] * 3
    for levels, axis in weights:
        rows = np.moveaxis(levels, axis, 0).reshape(levels.shape[axis], -1).astype(int)
        sums = [abs(first + second) for row in rows for first, second in itertools.combinations(row, 2)]
        assert 120 < max(sums) <= 128
    assert "SpaceToDepth" in op_types(path)
    x = torch.rand(1, 3, 16, 16)
    assert difference(path, model, x).std() < 0.03 * model(x).std()


@pytest.mark.parametrize(
    ("make_layer", "shape", "axis"),
    [
        (lambda: nn.Linear(256, 16), (400, 256), 1),
        (lambda: nn.Linear(256, 16), (2, 200, 256), 2),
        (lambda: nn.Conv1d(256, 16, 1, groups=2, bias=False), (2, 256, 200), 1),
    ],
)
def test_rounded_weights_do_not_shift_the_results(tmp_path, make_layer, shape, axis):
    """With inputs near 10, the errors of a channel's weights would add up to a shift of about 0.04."""
    layer = make_layer()
    path = to_int8(tmp_path, layer, lambda: torch.rand(shape) + 10)
    errors = np.moveaxis(difference(path, layer, torch.rand(shape) + 10), axis, 0)
    assert np.abs(errors.reshape(16, -1).mean(axis=1)).max() < 0.004


def test_a_small_channel_beside_a_large_one_gets_more_levels(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1, groups=2))
    model[0].bias.data[5] = 30
    model[3].weight.data[4:, 1] = 0
    x = torch.rand(2, 4, 16, 16)
    equalized = difference(to_int8(tmp_path, model, lambda: torch.rand_like(x)), model, x)
    monkeypatch.setattr(convolutions, "equalize", lambda *_: None)
    plain = difference(to_int8(tmp_path, model, lambda: torch.rand_like(x)), model, x)
    assert equalized.std() < 0.4 * plain.std()


def test_a_stride_in_depth_gives_the_same_results():
    rewritten = 0
    for kernel, padding, side in itertools.product([(2, 3), (4, 7), (5, 1)], [(0, 1), (3, 2)], [12, 13]):
        layer = nn.Conv2d(3, 4, kernel, 2, padding, bias=False)
        x = torch.rand(2, 3, 14, side)
        source = ir.val("x", ir.DataType.FLOAT, list(x.shape))
        weight = ir.val("w", const_value=ir.tensor(layer.weight.detach().numpy()))
        node = ir.node("Conv", [source, weight], {"strides": [2, 2], "pads": [*padding, *padding]})
        model = ir.Model(ir.Graph([source], node.outputs, nodes=[node], opset_imports={"": 18}, name="g"), ir_version=8)
        convolutions.move_stride_into_depth(node, {"x": TensorStatistics.of(x.numpy())})
        np.testing.assert_allclose(run_graph(model, x), layer(x).detach(), atol=1e-5)
        rewritten += model.graph[0].op_type == "SpaceToDepth"
    assert rewritten == 4


class Branching(nn.Module):
    """Only the first Relu is read by convolutions alone."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right, self.last = (nn.Conv2d(4, 4, 3, padding=1, groups=n) for n in (1, 4, 2, 1))

    def forward(self, x):
        x = self.first(x).relu()
        shared = self.left(x).relu()
        return self.last(shared) + shared * self.right(x)


def test_equalizing_gives_the_same_results(tmp_path):
    module = Branching()
    x = torch.rand(1, 4, 8, 8)
    torchferry.convert(module, x, tmp_path / "m.onnx")
    model = ir.load(tmp_path / "m.onnx")
    statistics = TensorStatistics.of(np.float32([[[1], [9], [0], [4]]]))
    ranges = {layer_key(node): statistics for node in model.graph}
    convolutions.equalize(model.graph, set(ranges), ranges)
    assert sum(each is not statistics for each in ranges.values()) == 1
    np.testing.assert_allclose(run_graph(model, x), module(x).detach(), atol=1e-5)
