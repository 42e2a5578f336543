"""Valid but unusual nodes of existing files are converted rightly, or refused with a reason."""

import numpy as np
import pytest
from helpers import run_file, skip_up_to
from onnx_files import save_onnx_text

import torchferry


def test_an_unknown_scatter_reduction_is_refused(tmp_path):
    source = save_onnx_text(
        tmp_path,
        'g (float[3] x) => (float[3] y) <int64[3] i = {0, 0, 2}> { y = ScatterElements<reduction="mean">(x, i, x) }',
    )
    with pytest.raises(torchferry.ConversionError, match="no reduction 'mean'"):
        torchferry.convert(source, None, tmp_path / "m.onnx", opset=11)


def test_a_node_with_a_type_as_attribute_stays(tmp_path):
    skip_up_to("onnx", "1.21")
    source = save_onnx_text(
        tmp_path, "g (float[3] x) => (bool y) { nothing = Optional<type=float[3]>() y = OptionalHasElement(nothing) }"
    )
    result = torchferry.convert(source, None, tmp_path / "m.onnx", opset=16)
    assert not run_file(result.files[0], np.zeros(3, np.float32))[0]
