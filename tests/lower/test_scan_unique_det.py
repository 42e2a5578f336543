"""Files with Scan, Unique and Det are converted for targets that lack those, and agree with ONNX Runtime."""

import numpy as np
import pytest
from helpers import run_file
from onnx_files import save_onnx_text

import torchferry

RANDOM = np.random.default_rng(0)
TARGETS = {
    "opset 9": ("m.onnx", {"opset": 9}),
    "tflite": ("m.tflite", {}),
    "tf": ("m.pb", {}),
}

SCAN = """
    g (float[2, n] x, float[2] start) => (float[2] last, float[2, n] sums, float[n, 2] copies) {
        last, sums, copies = Scan<
            num_scan_inputs = 2, scan_input_axes = [-1, 1], scan_input_directions = [1, 0],
            scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
            body = step (float[2] h, float[2] a, float[2] b) => (float[2] next, float[2] sum, float[2] copy) {
                product = Mul(h, a)
                next = Add(product, start)
                sum = Add(next, b)
                copy = Identity(b)
            }
        >(start, x, x)
    }
"""
SCAN_OF_SCALARS = """
    g (float[5] x, float start) => (float last, float[5] sums) {
        last, sums = Scan<
            num_scan_inputs = 1, body = step (h, a) => (next, sum) { next = Add(h, a) sum = Identity(next) }
        >(start, x)
    }
"""
UNIQUE = """
    g (float[6, 2] x) => (float[a] v, int64[a] i, int64[12] j, int64[a] c,
                          float[b, 2] rows, int64[b] k, int64[6] l, int64[b] d) {
        v, i, j, c = Unique(x)
        rows, k, l, d = Unique<axis = 0, sorted = 0>(x)
    }
"""
UNIQUE_HASHES = "g (int64[n] x) => (int64[a] v, int64[a] i, int64[n] j, int64[a] c) { v, i, j, c = Unique(x) }"
DET_OF_ANY_SIZE = "g (float[n, n] x) => (float y) { y = Det(x) }"
DET = "g (float[n, 4, 4] x) => (float[n] y) { y = Det(x) }"

#: A graph, and the inputs on which it is run. The first is the example.
CASES = {
    "Scan": (SCAN, [(RANDOM.random((2, n)), RANDOM.random(2)) for n in (3, 1, 7)]),
    "Scan of scalars": (SCAN_OF_SCALARS, [(RANDOM.random(5), np.array(2.0))]),
    "Unique": (UNIQUE, [(RANDOM.integers(-1, high, (6, 2)),) for high in (1, 0, 2, 50)]),
    "Det of any size": (DET_OF_ANY_SIZE, [(RANDOM.normal(size=(n, n)),) for n in (3, 1, 6)]),
    "Det": (DET, [(x,) for x in (RANDOM.normal(size=(3, 4, 4)), np.eye(4)[None, [1, 2, 3, 0]], np.ones((2, 4, 4)))]),
}


@pytest.mark.parametrize("target", ["opset 9", "tflite", pytest.param("tf", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_original(tmp_path, name, target):
    text, inputs = CASES[name]
    feeds = [tuple(array.astype(np.float32) for array in arrays) for arrays in inputs]
    file_name, options = TARGETS[target]
    source = save_onnx_text(tmp_path, text)
    assert torchferry.convert(source, feeds[0], tmp_path / file_name, **options).verified
    with torchferry.load(tmp_path / file_name) as loaded:
        for feed in feeds:
            for actual, expected in zip(loaded(*feed).values(), run_file(source, *feed), strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("opset", [9, 10])
def test_unique_of_any_length_tells_large_integers_apart(tmp_path, opset):
    source = save_onnx_text(tmp_path, UNIQUE_HASHES)
    torchferry.convert(source, np.array([3, 1, 3]), tmp_path / "m.onnx", opset=opset)
    for x in (np.array([2**60 + 1, -(2**60), 2**60, -(2**60) - 1, 2**60 + 1, 5]), np.zeros(0, np.int64)):
        for actual, expected in zip(run_file(tmp_path / "m.onnx", x), run_file(source, x), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
