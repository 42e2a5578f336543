"""Integers that stem from sizes and indices are not narrowed where they may outgrow int32."""

import numpy as np
import torch
from helpers import Apply

import torchferry


def test_large_numbers_made_of_sizes_and_indices_keep_their_value(tmp_path):
    table = torch.tensor([1, 2, 3, 2**31 - 1])

    def function(x):
        n = x.shape[0]
        return x.long() + n * n * n, table[x.argmax(1)] + 5

    model = Apply(function)
    result = torchferry.convert(model, torch.randn(3, 4), tmp_path / "m.tflite", dynamic={"x": {0: "n"}})
    x = torch.arange(4.0).repeat(1500, 1)
    with torchferry.load(result.files[0]) as loaded:
        for actual, expected in zip(loaded(x).values(), model(x), strict=True):
            np.testing.assert_array_equal(actual, expected)
