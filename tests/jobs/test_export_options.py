"""`export` follows the options of `torch.onnx.export`, and warns of each that asks for another file than it writes."""

import pytest
import torch
from helpers import Apply, assert_matches, limits

import torchferry

TYPES = torch.onnx.OperatorExportTypes


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({"custom_opsets": {"com.example": 2}}, ["custom_opsets"]),
        ({"operator_export_type": TYPES.ONNX_ATEN_FALLBACK}, ["operator_export_type"]),
        ({"aten": True}, ["aten"]),
        ({"operator_export_type": TYPES.ONNX, "custom_opsets": {}, "aten": False}, []),
    ],
)
def test_an_option_that_is_not_honoured_is_a_warning(tmp_path, recwarn, options, warned):
    result = torchferry.export(torch.nn.ReLU(), (torch.randn(2),), tmp_path / "m.onnx", **options)
    assert result.warnings == [f"`{name}` has no effect here." for name in warned]
    assert set(result.warnings) <= {str(warning.message) for warning in recwarn}


@pytest.mark.parametrize(("axes", "label"), [({0: "rows"}, "rows"), ([0], "input_axis_0")])
def test_dynamic_shapes_add_to_dynamic_axes_and_leave_the_callers_unchanged(tmp_path, axes, label):
    given = {"input": axes.copy()}
    shapes = ({1: torch.export.Dim("columns")},)
    result = torchferry.export(
        torch.nn.ReLU(), (torch.randn(2, 3),), tmp_path / "m.onnx", dynamic_axes=given, dynamic_shapes=shapes
    )
    assert given == {"input": axes}
    assert result.inputs[0]["shape"] == [label, "columns"]
    assert limits(result) == []


@pytest.mark.parametrize(
    ("dim", "label"), [(torch.export.Dim("rows", min=4), "rows"), (torch.export.Dim.DYNAMIC(min=4), "x_axis_0")]
)
def test_a_dim_with_only_a_minimum_rules_out_the_sizes_below_it(tmp_path, dim, label):
    # The side for fewer rows has another rank, so no file can hold both.
    model = Apply(lambda x: x * 2 if x.shape[0] >= 4 else x.sum())
    path = tmp_path / "m.onnx"
    result = torchferry.export(model, (torch.randn(6, 3),), path, input_names=["x"], dynamic_shapes={"x": {0: dim}})
    assert limits(result) == [f"{label} is at least 4"]
    assert_matches(path, model, torch.randn(4, 3))
    assert_matches(path, model, torch.randn(90, 3))
