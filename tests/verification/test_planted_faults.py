"""Verification catches faults that are planted in good files, and passes good files that are hard to compare."""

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
    """A verified file, its model and its example, in the order that `verify` takes them."""
    model = Head()
    inputs = (torch.randn(2, 6), torch.randn(2, 6))
    torchferry.convert(model, inputs, tmp_path / "m.onnx", dynamic={"x": {0: "batch"}, "y": {0: "batch"}})
    return tmp_path / "m.onnx", model, inputs


def replace_with_constant(graph, name, array):
    graph.initializer.append(numpy_helper.from_array(np.asarray(array), "planted"))
    for node in graph.node:
        node.input[:] = ["planted" if each == name else each for each in node.input]


def scale_first_output(graph, factors):
    name = graph.output[0].name
    producer = next(node for node in graph.node if name in node.output)
    producer.output[0] = "before"
    graph.initializer.append(numpy_helper.from_array(np.array(factors, np.float32), "planted"))
    graph.node.append(helper.make_node("Mul", ["before", "planted"], [name]))


def specialize_batch(graph, _):
    shape_node = next(node for node in graph.node if node.op_type == "Shape")
    replace_with_constant(graph, shape_node.output[0], np.array([2]))


def bake_input(graph, inputs):
    replace_with_constant(graph, "y", inputs[1].numpy())


def bake_and_drop_input(graph, inputs):
    bake_input(graph, inputs)
    del graph.input[1]


def swap_outputs(graph, _):
    _, second, third = (output.name for output in graph.output)
    swapped = {second: third, third: second}
    for node in graph.node:
        node.output[:] = [swapped.get(name, name) for name in node.output]


#: For each fault: the function that plants it, given the graph and the example, and what the error must say.
FAULTS = {
    "specialized axis": (specialize_batch, "batch="),
    "baked input": (bake_input, "other values of y"),
    "dropped input": (bake_and_drop_input, "other values of y"),
    "swapped outputs": (swap_outputs, "the example"),
    "1% in a small column": (lambda graph, _: scale_first_output(graph, [1, 1, 1, 1, 1.01]), r", 4\]"),
    "NaN": (lambda graph, _: scale_first_output(graph, [1, np.nan, 1, 1, 1]), "is nan"),
}


def test_the_good_file_passes(good):
    assert torchferry.verify(*good).verified


def test_verify_needs_no_example(good):
    path, model, _ = good
    assert torchferry.verify(path, model).verified
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.verify(path, Head())  # which has other weights


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(good, name):
    path, model, inputs = good
    plant, message = FAULTS[name]
    proto = onnx.load(path)
    plant(proto.graph, inputs)
    onnx.save(proto, path)
    with pytest.raises(torchferry.ConversionError, match=message):
        torchferry.verify(path, model, inputs)


def test_sigmoids_of_very_negative_logits_pass(tmp_path):
    model = Apply(lambda x, linear: (linear(x) - 10).sigmoid(), linear=nn.Linear(16, 80))
    result = convert_right(tmp_path, model, [(50, 16), (1, 16)], {"x": {0: "batch"}})
    assert not result.warnings


def test_a_branch_that_torch_onnx_export_baked_in_is_caught(tmp_path):
    model = Apply(lambda x: -x if x.shape[0] > 37 else x * 2)
    x = torch.randn(2, 3)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamo=False, input_names=["in"], dynamic_axes={"in": {0: "n"}})
    with pytest.raises(torchferry.ConversionError, match="other side"):
        torchferry.verify(tmp_path / "m.onnx", model, x)


def test_another_order_passes_where_scores_tie(tmp_path):
    model = Apply(lambda x: x.round().topk(20).indices)
    assert torchferry.convert(model, torch.randn(3, 300), tmp_path / "m.onnx").verified


def test_another_order_is_caught_where_scores_do_not_tie(tmp_path):
    x = torch.randn(3, 300)
    torchferry.convert(Apply(lambda x: x.topk(20).indices.roll(1, 1)), x, tmp_path / "rolled.onnx")
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.verify(tmp_path / "rolled.onnx", Apply(lambda x: x.topk(20).indices), x)


def test_unused_inputs_and_outputs_that_prove_little_get_a_warning(tmp_path):
    class Degenerate(nn.Module):
        def forward(self, x, unused):
            return {"live": x + 1, "flat": x * 0, "void": x * torch.nan}

    result = torchferry.convert(Degenerate(), (torch.rand(3), torch.rand(3)), tmp_path / "m.onnx")
    warnings = " ".join(result.warnings)
    assert "'unused'" in warnings
    assert "'flat' is constant" in warnings
    assert "'void' is all NaN" in warnings
    assert "live" not in warnings


def test_a_probe_that_pytorch_rejects_becomes_a_limit(tmp_path):
    model = Apply(lambda x: x.gather(1, (x[:, :1] * 0).long() + 4))
    result = convert_right(tmp_path, model, [(2, 9), (2, 5)], {"x": {1: "length"}})
    assert limits(result) == ["length is at least 5"]


def test_probes_keep_token_ids_and_lengths_in_range(tmp_path):
    class LastToken(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 2)

        def forward(self, ids, lengths):
            return self.table(ids)[torch.arange(len(ids)), lengths - 1]

    inputs = (torch.randint(0, 9, (3, 6)), torch.tensor([6, 2, 4]))
    dynamic = {"ids": {0: "n", 1: "time"}, "lengths": {0: "n"}}
    result = torchferry.convert(LastToken(), inputs, tmp_path / "m.onnx", dynamic=dynamic)
    assert not result.valid_for
    assert not result.warnings
    assert min(check["sizes"]["time"] for check in result.checks) == 1
