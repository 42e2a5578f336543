"""Arrays cross the pipe unchanged."""

import io

import numpy as np
import pytest

from torchferry.runtimes import protocol

ARRAYS = {
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((2, 0, 3), np.int64),
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "repeated": np.broadcast_to(np.float16(1), (4,)),
    "flags": np.array([True, False]),
    "text": np.array(["a", "bcd"]),
}


def encoded(arrays):
    pipe = io.BytesIO()
    protocol.send(pipe, {}, arrays)
    return pipe.getvalue()


def test_arrays_arrive_as_they_were_and_can_be_written_to():
    received = protocol.receive(io.BytesIO(encoded(ARRAYS))).arrays
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(received[name], array, strict=True)
        assert received[name].flags.writeable


def test_a_message_that_is_cut_off_anywhere_is_no_message():
    message = encoded(ARRAYS)
    assert all(protocol.receive(io.BytesIO(message[:length])) is None for length in range(len(message)))


def test_objects_are_rejected_before_anything_is_written():
    pipe = io.BytesIO()
    with pytest.raises(ValueError, match="objects"):
        protocol.send(pipe, {}, ARRAYS | {"objects": np.array([None])})
    assert not pipe.getvalue()
