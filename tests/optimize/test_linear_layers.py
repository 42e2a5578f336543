"""Scales fold into linear layers, and a selection of rows moves in front of them, where that keeps the values."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from helpers import Apply, convert_right, op_types
from torch import nn

from torchferry.graph import editing
from torchferry.optimize.linear_affine import fold_linear_affine
from torchferry.optimize.selections import select_rows_early

TOKENS = {"x": {0: "batch", 1: "length"}}
SHAPES = [(2, 6, 8), (1, 1, 8), (3, 9, 8)]
SCALE = torch.rand(8) + 0.5


def test_a_batch_norm_on_tokens_and_a_layer_scale_fold_into_the_weights(tmp_path):
    norm = nn.BatchNorm1d(8)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)

    def function(x, first, norm, second):
        return SCALE * second(norm(first(x).flatten(0, 1)).reshape_as(x))

    model = Apply(function, first=nn.Linear(8, 8, bias=False), norm=norm, second=nn.Linear(8, 8))
    result = convert_right(tmp_path, model, SHAPES, TOKENS)
    assert not {"BatchNormalization", "Mul"} & set(op_types(result.files[0]))


def test_a_scale_stays_behind_a_layer_that_is_used_twice(tmp_path):
    model = Apply(lambda x, layer: layer(SCALE * layer(x)), layer=nn.Linear(8, 8))
    assert "Mul" in op_types(convert_right(tmp_path, model, SHAPES, TOKENS).files[0])


@pytest.mark.parametrize("select", [lambda y: y[:, 0], lambda y: y[:, -1:]], ids=["first", "last"])
def test_only_the_selected_token_goes_through_the_last_layer(tmp_path, select):
    def function(x, layer):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return select(layer(x, mask))

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
    path = convert_right(tmp_path, Apply(function, layer=layer), SHAPES, TOKENS).files[0]
    kinds = op_types(path)
    assert "Slice" in kinds[: kinds.index("Softmax")]
    assert not {"Slice", "Gather"} & set(kinds[kinds.index("Relu") :])


def rewritten(body, apply, inputs="float[n,l,4] x", value_shapes=""):
    """Returns the operators after a pass, having run the graph before and after it."""
    weights = ", ".join(map(str, np.random.default_rng(0).random(16)))
    text = f"""<ir_version: 8, opset_import: ["": 18]> g ({inputs}) => (float[] y)
        <float[4,4] w = {{{weights}}}, float[4] s = {{1, 2, 3, 4}}, int64 zero = {{0}}, int64 one = {{1}}
        {value_shapes}> {{ {body} }}"""
    before = onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text))
    model = ir.from_proto(before)
    apply(model)
    editing.clean_up(model)
    for length in (2, 5):
        sizes = {"n": 3, "l": length, "other": 1}
        shapes = {x.name: [sizes.get(str(size), size) for size in x.shape] for x in model.graph.inputs}
        feed = {name: np.random.default_rng(1).random(shape, np.float32) for name, shape in shapes.items()}
        sessions = [onnxruntime.InferenceSession(each.SerializeToString()) for each in (before, ir.to_proto(model))]
        np.testing.assert_allclose(*(session.run(None, feed)[0] for session in sessions), rtol=1e-5, atol=1e-5)
    return [node.op_type for node in model.graph]


def test_a_selection_moves_through_a_product_and_a_residual():
    body = "p = MatMul(x, w) a = Add(p, x) y = Gather <axis = 1> (a, zero)"
    assert rewritten(body, select_rows_early) == ["Slice", "MatMul", "Add", "Squeeze"]


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w) y = Gather <axis = 2> (p, zero)",
        "p = MatMul(x, w) a = Softmax <axis = 1> (p) y = Gather <axis = 1> (a, zero)",
        "p = MatMul(x, w) a = Gather <axis = 1> (p, zero) b = ReduceMax(p) y = Add(a, b)",
        "p = MatMul(x, w) y = Gather <axis = 1> (p, one)",
        "a = Relu(x) y = Gather <axis = 1> (a, zero)",
    ],
    ids=["columns", "mixed rows", "another reader", "not at an end", "no product"],
)
def test_a_selection_stays(body):
    assert "Slice" not in rewritten(body, select_rows_early)


def test_a_selection_stays_where_an_operand_may_be_broadcast():
    body = "p = MatMul(x, w) a = Add(p, z) y = Gather <axis = 1> (a, zero)"
    inputs = "float[n,other,4] x, float[n,l,4] z"
    assert "Slice" not in rewritten(body, select_rows_early, inputs, ", float[n,l,4] a")


def test_a_scale_is_not_folded_into_weights_that_the_caller_may_replace():
    body = "p = MatMul(x, w) y = Mul(p, s)"
    assert rewritten(body, fold_linear_affine) == ["MatMul"]
    assert rewritten(body, fold_linear_affine, "float[n,l,4] x, float[4,4] w") == ["MatMul", "Mul"]
