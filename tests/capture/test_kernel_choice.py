"""Operators whose result in PyTorch depends on a corner of the size, or on the memory layout."""

import pytest
import torch.nn.functional as F
from helpers import IMAGE, convert_right

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_antialiased_resize_to_a_single_column(tmp_path, layout):
    def shrink(x):
        return F.interpolate(LAYOUTS[layout](x), scale_factor=0.4, mode="bilinear", antialias=True)

    convert_right(tmp_path, shrink, [(2, 3, 21, 26), (1, 3, 21, 4), (2, 3, 3, 3)], IMAGE)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nearest_resize_that_keeps_the_size_of_one_axis(tmp_path, layout):
    def enlarge(x):
        return F.interpolate(LAYOUTS[layout](x), scale_factor=1.05)

    convert_right(tmp_path, enlarge, [(1, 4, 14, 30), (1, 4, 14, 200)], IMAGE)


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_a_last_window_that_would_start_in_the_padding_is_dropped(tmp_path, pool):
    convert_right(tmp_path, lambda x: pool(x, 3, padding=1, ceil_mode=True), [(1, 2, 5, 6)])


@pytest.mark.parametrize("shape", [(1, 2, 9, 12, 9), (2, 10, 9, 12)])
def test_a_last_window_that_would_start_beyond_the_input_is_dropped(tmp_path, shape):
    def pool(x):
        values, indices = F.max_pool3d(x, 2, 3, ceil_mode=True, return_indices=True)
        return values, indices, F.max_pool2d(x[0], 2, 3, ceil_mode=True), F.avg_pool3d(x, 2, 3, ceil_mode=True)

    convert_right(tmp_path, pool, [shape])
