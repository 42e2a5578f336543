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

TEXT_PIECES = [
    *"x=10:,_[]()-.' \0²猫",
    *["3x", "e999", "int64", "tensor:", "None", "{}", "1j"],
    "9" * 40,
    "[" * 300,
]
OPTION_TEXTS = st.lists(st.sampled_from(TEXT_PIECES), max_size=6).map("".join) | st.text(max_size=12)

MODEL_STRING_PIECES = ["a", ".", ":", "/", "\\", "C:", ".py", ".pt", ".onnx", " ", "\0", "猫", "torch", "x" * 300]

METADATA_KEYS = st.sampled_from(["version", "valid_for", "inputs", "image", "labels", "precision"])
METADATA_WORDS = st.sampled_from(
    ["eq", "mod", "add", "not", "where", "n", "text", "condition", "name", "shape", "dtype", "mean", "crop"]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | METADATA_WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(METADATA_WORDS, inner, max_size=3),
    max_leaves=6,
)

CHECKPOINT_KEYS = st.sampled_from(["weight", "bias", "module.weight", "model", "state_dict", "", ".", 0, None, ("a",)])
CHECKPOINT_LEAVES = [
    torch.ones(2, 2),
    torch.ones(2),
    torch.ones(()),
    torch.ones(2).long(),
    torch.eye(2).to_sparse(),
    np.ones(2),
    1,
    "a",
]
CHECKPOINTS = st.recursive(
    st.sampled_from(CHECKPOINT_LEAVES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(CHECKPOINT_KEYS, inner, max_size=3),
    max_leaves=5,
)

#: Lets all the examples of one test use the same `tmp_path`.
shares_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@contextlib.contextmanager
def succeeds_or_explains():
    """The block may raise a ConversionError that has a message, and nothing else."""
    try:
        yield
    except torchferry.ConversionError as error:
        assert error.message


def parse_crop(texts):
    return parsers.numbers(texts[0], "--crop")


@pytest.mark.parametrize("parse", [parsers.inputs, parsers.dynamic, parsers.ranges, parsers.names, parse_crop])
@given(texts=st.lists(OPTION_TEXTS, min_size=1, max_size=2))
def test_any_option_text_is_parsed_or_refused(parse, texts):
    with succeeds_or_explains():
        parse(texts)


@shares_tmp_path
@given(st.lists(st.sampled_from(MODEL_STRING_PIECES), max_size=5))
def test_any_model_string_is_loaded_or_refused(tmp_path, pieces):
    with contextlib.chdir(tmp_path), succeeds_or_explains():
        torchferry.convert("".join(pieces), torch.ones(1), "m.onnx")


def test_the_colon_of_a_drive_letter_does_not_split_a_model_string():
    assert loading._split(r"C:\repo\net.py:Net") == (r"C:\repo\net.py", "Net")
    assert loading._split(r"C:\repo\net.pt") == (r"C:\repo\net.pt", "")


@given(st.dictionaries(METADATA_KEYS, JSON_VALUES, max_size=1), JSON_VALUES)
def test_any_metadata_is_read_or_refused(damage, condition):
    metadata = {"version": 1, "valid_for": [{"text": "", "condition": condition}]} | damage
    with succeeds_or_explains():
        interface = read_interface([], [], json.dumps(metadata), "m.onnx")
        broken_limit(interface.valid_for, {"n": 2})
        ImagePreprocessing.of(interface.image)


@shares_tmp_path
@given(content=CHECKPOINTS, zipped=st.booleans(), truncated=st.booleans())
def test_any_checkpoint_is_loaded_or_refused(tmp_path, content, zipped, truncated):
    path = tmp_path / "weights.pt"
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    if truncated:
        path.write_bytes(path.read_bytes()[:-40])
    with succeeds_or_explains():
        checkpoints.load_weights(torch.nn.Linear(2, 2), path, Diagnostics(), key=None, trust=False)
