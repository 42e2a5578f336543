"""A selection that may have no rows goes through every kind of operator, on every target."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import Apply, convert_right, needs_caffe2, op_types, skip_up_to
from torch import nn
from torch.utils._pytree import tree_leaves

import torchferry

TABLE = torch.linspace(-1, 1, 12).view(3, 4)


def on_images(y, conv, norm):
    return [
        F.max_pool2d(norm(conv(y)), 2),
        F.avg_pool2d(F.instance_norm(y), 2),
        F.pad(y, (1, 1, 0, 1), "reflect"),
        F.grid_sample(y, y[..., :2], align_corners=False),
        F.interpolate(y, (3, 5), mode="bilinear"),
        torchvision.ops.deform_conv2d(y, y[:, :2], TABLE[:, :, None, None]),
    ]


def on_sequences(y, lstm, gru):
    return [lstm(y[:, 0]), gru(y[:, 1].transpose(0, 1))]


def on_rows(y):
    rows = y[:, 0, 1]
    return [
        rows.t() @ rows,
        rows @ rows.t(),
        rows.t() @ rows[:, 0],
        torch.einsum("nchw,ndhw->cd", y, y),
        F.scaled_dot_product_attention(TABLE[None], rows[None], rows[None]),
        rows.softmax(0),
        rows.topk(2, 1),
        rows.gather(1, (rows > 0).long()),
        torch.where(rows > 0, rows, TABLE[0]),
        rows.flip(0),
    ]


FAMILIES = {
    "images": lambda: (on_images, {"conv": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.GroupNorm(2, 4)}),
    "sequences": lambda: (
        on_sequences,
        {"lstm": nn.LSTM(4, 3, batch_first=True), "gru": nn.GRU(4, 3, bidirectional=True)},
    ),
    "rows": lambda: (on_rows, {}),
}

TARGETS = [
    pytest.param("m.onnx", {}, id="opset 18"),
    pytest.param("m.tflite", {}, id="tflite"),
    pytest.param("m.onnx", {"opset": 11}, id="opset 11", marks=pytest.mark.sweep),
    pytest.param("m.onnx", {"opset": 9}, id="opset 9", marks=pytest.mark.sweep),
    pytest.param("m", {"to": "tf"}, id="tf", marks=pytest.mark.sweep),
    pytest.param("m", {"to": "caffe2"}, id="caffe2", marks=[pytest.mark.sweep, needs_caffe2]),
]


def with_selected(count):
    """Five images, of which the first `count` begin with a positive number."""
    x = torch.randn(5, 4, 4, 4)
    x[:, 0, 0, 0] = torch.where(torch.arange(5) < count, 1.0, -1.0)
    return x


def assert_right_for_any_count(path, function, layers, **options):
    model = Apply(lambda x, **layers: function(x[x[:, 0, 0, 0] > 0], **layers), **layers).eval()
    result = torchferry.convert(model, with_selected(3), path, **options)
    with torchferry.load(result.files[0]) as loaded, torch.no_grad():
        for count in (0, 4, 0, 1, 2):
            x = with_selected(count)
            actual = [torch.from_numpy(array) for array in loaded(x).values()]
            torch.testing.assert_close(actual, tree_leaves(model(x)), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("name", "options"), TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_operators_take_a_selection_of_no_rows(tmp_path, family, name, options):
    if family == "rows" and name == "m.onnx":
        skip_up_to("onnxruntime", "1.24")  # It crashes on no rows, and so does the next.
    if family == "sequences" and name == "m.tflite":
        skip_up_to("ai-edge-litert", "2.1")
    assert_right_for_any_count(tmp_path / name, *FAMILIES[family](), **options)


def test_a_loss_and_a_difference_take_no_rows(tmp_path):
    def function(y):
        rows = y[:, 0, 1]
        loss = F.cross_entropy(rows, rows.argmax(1), TABLE[2], reduction="sum", ignore_index=1)
        return [loss, rows.diff(dim=0), (rows > 0).diff(2, 0, prepend=TABLE[:1] > 0)]

    assert_right_for_any_count(tmp_path / "m.onnx", function, {})


def test_a_sort_of_no_rows_is_empty(tmp_path):
    assert_right_for_any_count(tmp_path / "m.tflite", lambda y: y[:, 1, 1, 1].sort(), {})


def test_a_branch_may_return_no_rows(tmp_path):
    assert_right_for_any_count(tmp_path / "m.tflite", lambda y: y[:2] * 2 if y.shape[0] > 2 else y + 1, {})


def test_an_output_may_be_cut_to_no_rows(tmp_path):
    assert_right_for_any_count(tmp_path / "m.tflite", lambda y: [y[: y.shape[0] // 2], y[: y.shape[0] // 2] > 0], {})


def test_a_dynamic_batch_gets_no_spare_row(tmp_path):
    model = Apply(lambda x, lstm: lstm(x)[0], lstm=nn.LSTM(4, 3))
    result = torchferry.convert(model, torch.randn(5, 2, 4), tmp_path / "m.onnx", dynamic={"x": {1: "batch"}})
    assert "Slice" not in op_types(result.files[0])


def test_attention_at_opset_23_takes_an_empty_batch(tmp_path):
    def attend(x):
        rest = x[1:]
        return F.scaled_dot_product_attention(rest, rest, rest)

    convert_right(tmp_path, Apply(attend), [(3, 2, 5, 4), (1, 2, 5, 4)], {"x": {0: "batch"}}, opset=23)
