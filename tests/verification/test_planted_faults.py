"""Good files, spoilt on purpose."""

import numpy as np
import onnx
import pytest
import torch
from helpers import Apply, convert_right, limits
from onnx import helper, numpy_helper
from torch import nn

import torchferry


class Head(nn.Module):
    """Boxes in the hundreds beside scores near 0.01, and two outputs of one shape."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 5)
        self.register_buffer("scale", torch.tensor([900.0, 900, 900, 900, 0.01]))

    def forward(self, x, y):
        table = self.linear(x).sigmoid() * self.scale
        return table, x / x.shape[0] + y, x - y


@pytest.fixture
def good(tmp_path):
    model, inputs = Head(), (torch.randn(2, 6), torch.randn(2, 6))
    torchferry.convert(model, inputs, tmp_path / "m.onnx", dynamic={"x": {0: "batch"}, "y": {0: "batch"}})
    return tmp_path / "m.onnx", model, inputs


def use_constant(graph, name, array):
    graph.initializer.append(numpy_helper.from_array(np.asarray(array), "planted"))
    for node in graph.node:
        node.input[:] = ["planted" if each == name else each for each in node.input]


def scale_first_output(graph, factors):
    name = graph.output[0].name
    next(node for node in graph.node if name in node.output).output[0] = "before"
    graph.initializer.append(numpy_helper.from_array(np.array(factors, np.float32), "planted"))
    graph.node.append(helper.make_node("Mul", ["before", "planted"], [name]))


def freeze_axis(graph, _):
    use_constant(graph, next(node for node in graph.node if node.op_type == "Shape").output[0], np.array([2]))


def bake_input(graph, inputs):
    use_constant(graph, "y", inputs[1].numpy())


def bake_and_drop_input(graph, inputs):
    bake_input(graph, inputs)
    del graph.input[1]


def swap_outputs(graph, _):
    names = {graph.output[1].name: graph.output[2].name, graph.output[2].name: graph.output[1].name}
    for node in graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]


FAULTS = {
    "frozen axis": (freeze_axis, "batch="),
    "baked input": (bake_input, "other values of y"),
    "dropped input": (bake_and_drop_input, "other values of y"),
    "swapped outputs": (swap_outputs, "the example"),
    "1% in a small column": (lambda graph, _: scale_first_output(graph, [1, 1, 1, 1, 1.01]), r", 4\]"),
    "NaN": (lambda graph, _: scale_first_output(graph, [1, np.nan, 1, 1, 1]), "is nan"),
}


def test_the_good_file_passes(good):
    assert torchferry.verify(*good).verified


def test_without_an_example_the_files_inputs_serve(good):
    path, model, _ = good
    assert torchferry.verify(path, model).verified
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.verify(path, Head())


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(good, name):
    (path, model, inputs), (plant, words) = good, FAULTS[name]
    proto = onnx.load(path)
    plant(proto.graph, inputs)
    onnx.save(proto, path)
    with pytest.raises(torchferry.ConversionError, match=words):
        torchferry.verify(path, model, inputs)


def test_sigmoids_of_very_negative_logits_pass(tmp_path):
    model = Apply(lambda x, linear: (linear(x) - 10).sigmoid(), linear=nn.Linear(16, 80))
    assert not convert_right(tmp_path, model, [(50, 16), (1, 16)], {"x": {0: "batch"}}).warnings


def test_a_branch_that_the_stock_exporter_baked_in_is_caught(tmp_path):
    model, x = Apply(lambda x: -x if x.shape[0] > 37 else x * 2), torch.randn(2, 3)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=False, input_names=["in"], dynamic_axes={"in": {0: "n"}})
    with pytest.raises(torchferry.ConversionError, match="other side"):
        torchferry.verify(tmp_path / "m.onnx", model, x)


def test_another_order_passes_only_where_scores_tie(tmp_path):
    tying, x = Apply(lambda x: x.round().topk(20).indices), torch.randn(3, 300)
    assert torchferry.convert(tying, x, tmp_path / "ties.onnx").verified
    torchferry.convert(Apply(lambda x: x.topk(20).indices.roll(1, 1)), x, tmp_path / "rolled.onnx")
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.verify(tmp_path / "rolled.onnx", Apply(lambda x: x.topk(20).indices), x)


def test_outputs_that_prove_little_get_a_warning(tmp_path):
    class Deaf(nn.Module):
        def forward(self, x, unused):
            return {"live": x + 1, "flat": x * 0, "void": x * torch.nan}

    warnings = " ".join(torchferry.convert(Deaf(), (torch.rand(3), torch.rand(3)), tmp_path / "m.onnx").warnings)
    assert (
        "'unused'" in warnings
        and "'flat' is constant" in warnings
        and "'void' is all NaN" in warnings
        and "live" not in warnings
    )


def test_a_probe_that_pytorch_rejects_teaches_a_limit(tmp_path):
    model = Apply(lambda x: x.gather(1, (x[:, :1] * 0).long() + 4))
    assert limits(convert_right(tmp_path, model, [(2, 9), (2, 5)], {"x": {1: "length"}})) == ["length is at least 5"]


def test_ids_and_lengths_stay_valid(tmp_path):
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 2)

        def forward(self, ids, lengths):
            return self.table(ids)[torch.arange(len(ids)), lengths - 1]

    inputs = (torch.randint(0, 9, (3, 6)), torch.tensor([6, 2, 4]))
    result = torchferry.convert(
        Last(), inputs, tmp_path / "m.onnx", dynamic={"ids": {0: "n", 1: "time"}, "lengths": {0: "n"}}
    )
    assert not result.valid_for and not result.warnings
    assert min(check["sizes"]["time"] for check in result.checks) == 1
