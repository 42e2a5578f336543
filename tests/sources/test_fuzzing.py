"""Whatever text or file comes in, what comes out is a result or a ConversionError."""

import contextlib
import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.interface import read_interface
from torchferry.options import parsers
from torchferry.shapes.axes import broken_limit
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.sources.models import checkpoints, loading

PIECES = [
    "x",
    "=",
    "1",
    "0",
    "3x",
    ":",
    ",",
    "_",
    "[",
    "]",
    "(",
    ")",
    "-",
    ".",
    "e999",
    "int64",
    "tensor:",
    "'",
    " ",
    "\0",
    "²",
]
PIECES += ["9" * 40, "[" * 300, "None", "猫", "{}", "1j"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=12)
WORDS = st.sampled_from(
    ["eq", "mod", "add", "not", "where", "n", "text", "condition", "name", "shape", "dtype", "mean", "crop"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
in_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def is_clear(function, *args):
    try:
        function(*args)
    except torchferry.ConversionError as error:
        return bool(error.message)
    return True


@pytest.mark.parametrize(
    "parse", [parsers.inputs, parsers.dynamic, parsers.ranges, parsers.names, lambda x: parsers.numbers(x[0], "--crop")]
)
@given(texts=st.lists(TEXTS, min_size=1, max_size=2))
def test_options(parse, texts):
    assert is_clear(parse, texts)


@in_a_folder
@given(
    st.lists(
        st.sampled_from(["a", ".", ":", "/", "\\", "C:", ".py", ".pt", ".onnx", " ", "\0", "猫", "torch", "x" * 300]),
        max_size=5,
    )
)
def test_model_strings(tmp_path, pieces):
    with contextlib.chdir(tmp_path):
        assert is_clear(torchferry.convert, "".join(pieces), torch.ones(1), "m.onnx")


def test_a_drive_letter_is_no_separator():
    assert loading._split(r"C:\repo\net.py:Net") == (r"C:\repo\net.py", "Net")
    assert loading._split(r"C:\repo\net.pt") == (r"C:\repo\net.pt", "")


@given(
    st.dictionaries(
        st.sampled_from(["version", "valid_for", "inputs", "image", "labels", "precision"]), VALUES, max_size=1
    ),
    VALUES,
)
def test_metadata(damage, condition):
    def use():
        stored = {"version": 1, "valid_for": [{"text": "", "condition": condition}]} | damage
        interface = read_interface([], [], json.dumps(stored), "m.onnx")
        broken_limit(interface.valid_for, {"n": 2})
        ImagePreprocessing.of(interface.image)

    assert is_clear(use)


KEYS = st.sampled_from(["weight", "bias", "module.weight", "model", "state_dict", "", ".", 0, None, ("a",)])
TENSORS = st.sampled_from(
    [
        torch.ones(2, 2),
        torch.ones(2),
        torch.ones(()),
        torch.ones(2).long(),
        torch.eye(2).to_sparse(),
        np.ones(2),
        1,
        "a",
    ]
)


@in_a_folder
@given(
    st.recursive(
        TENSORS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
    ),
    st.integers(0, 4),
)
def test_checkpoints(tmp_path, content, cut):
    torch.save(content, path := tmp_path / "weights.pt", _use_new_zipfile_serialization=cut % 2)
    path.write_bytes(path.read_bytes()[: -40 if cut > 2 else None])
    assert is_clear(checkpoints.load_weights, torch.nn.Linear(2, 2), path, Diagnostics(), None, False)
