"""`export` warns of each option of `torch.onnx.export` that asks for another file than it writes."""

import pytest
import torch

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
