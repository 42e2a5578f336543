"""Text that is made of a size is free where it only feeds a message, and is guarded wherever else it goes."""

import collections
import dataclasses
import io
import json
import logging
import sys
import warnings

import pytest
import torch
from helpers import ROWS, Apply, convert_right, op_types
from torch import nn

import torchferry

logger = logging.getLogger(__name__)
logger.addHandler(logging.StreamHandler(io.StringIO()))
logger.setLevel(logging.INFO)


@dataclasses.dataclass
class Report:
    length: int


def describe(x):
    return "x".join(str(size) for size in x.shape)


def ensure(condition, message):
    import torch

    if not callable(message):

        def get_message():
            return message

    torch._check_with(ValueError, condition, get_message)


def prints(x):
    print(x.shape, f"{x.shape} {x.shape[1]:4d}", str(x.size(1)), len(x), "%d" % x.shape[1], file=sys.stderr)  # noqa: UP031
    print(Report(x.shape[1]), describe(x), x, f"{x.mean():.2f}", "%s" % (x.size(1),))  # noqa: UP031
    print([round(value, 2) for value in x[0].tolist()], "{} wide".format(x.shape[1]).upper())  # noqa: UP032
    return x + 1


def logs(x):
    logger.info("length %d of %s", x.shape[1], x.shape)
    logging.getLogger(__name__).info(f"{describe(x)}")
    with warnings.catch_warnings(action="ignore"):
        warnings.warn("length " + repr(x.shape[1]), stacklevel=1)
    return x + 1


def raises(x):
    text = f"got {x.shape}"
    text += f", of {x.shape[1]}"
    if x.dim() != 2:
        raise ValueError(text)
    torch._assert(x.dim() == 2, text)
    ensure(x.dim() == 2, f"got {x.shape[1]}")
    return x + 1


@torch.jit._script.script
def scripted_message(x):
    text = f"got {x.size(1)}"
    if x.dim() != 2:
        raise ValueError("bad: " + text)
    return x + 1


@pytest.mark.parametrize("function", [prints, logs, raises, scripted_message], ids=["print", "log", "raise", "script"])
def test_a_message_leaves_no_guard(tmp_path, function):
    result = convert_right(tmp_path, function, [(2, 4), (3, 37)], ROWS)
    assert op_types(result.files[0]) == ["Add"]


GAINS = {"37": 2.0, "037": 3.0, "3x37": 4.0, "torch.Size([3, 37])": 5.0, ("len", "37"): 6.0, "other": 7.0}


def key_of(x):
    return "x".join([str(size) for size in x.shape])


def gain_for(key):
    return GAINS.get(key, 1.0)


def with_default_dict(x):
    counts = collections.defaultdict(float, GAINS)
    return x + counts[str(x.shape[1])]


def stored_then_read_by_plain_key(x):
    table = {}
    table[str(x.shape[1])] = 2.0
    return x * table.get("37", 1.0)


KEYS = {
    "get": lambda x: x * GAINS.get(str(x.shape[1]), 1.0),
    "padded": lambda x: x * GAINS.get(f"{x.shape[1]:03d}", 1.0),
    "percent": lambda x: x * GAINS.get("%dx%d" % (x.shape[0], x.shape[1]), 1.0),  # noqa: UP031
    "format": lambda x: x * GAINS.get("{}x{}".format(x.shape[0], x.shape[1]), 1.0),  # noqa: UP032
    "shape": lambda x: x * GAINS.get(str(x.shape), 1.0),
    "tuple": lambda x: x * GAINS.get(("len", repr(x.shape[1])), 1.0),
    "helpers": lambda x: x * gain_for(key_of(x)),
    "equal": lambda x: x * 2 if str(x.shape[1]) == "37" else x + 1,
    "two texts": lambda x: x * 2 if f"n{x.shape[0]}" != f"n{x.shape[1]}" else x + 1,
    "in list": lambda x: x * 2 if str(x.shape[1]) in ["37", "a"] else x + 1,
    "in keys": lambda x: x * 2 if str(x.shape[1]) in GAINS.keys() else x + 1,  # noqa: SIM118
    "defaultdict": with_default_dict,
    "plain key": stored_then_read_by_plain_key,
}


@pytest.mark.parametrize("name", KEYS)
def test_text_that_is_looked_up_or_compared_is_a_branch_on_its_sizes(tmp_path, name):
    convert_right(tmp_path, KEYS[name], [(2, 4), (3, 37), (2, 37), (3, 3), (37, 370)], ROWS)


def test_a_module_that_is_chosen_by_the_text_of_a_size_reaches_the_file(tmp_path):
    def with_head(x, heads):
        key = str(x.shape[1])
        return heads[key](x) if key in heads else x + 1

    model = Apply(with_head, heads=nn.ModuleDict({"37": nn.Linear(37, 37)}))
    convert_right(tmp_path, model, [(2, 4), (3, 37)], ROWS)


SEEN = [""]


def log(text):
    SEEN[0] = text


def through_own_log(x):
    log(f"{x.shape[1]}")
    return x * len(SEEN[0])


def through_shadowed_print(x, print=log):
    print(f"{x.shape[1]}")
    return x * len(SEEN[0])


def through_buffer(x):
    buffer = io.StringIO()
    print(x.shape[1], file=buffer)
    return x * len(buffer.getvalue())


def through_message(x):
    message = f"{x.shape[1]}"
    logger.info(message)
    return x * int(message[-1])


@torch.jit._script.script
def scripted_length(x):
    return x * len(f"{x.size(1)}")


ESCAPES = {
    "own log": through_own_log,
    "shadowed print": through_shadowed_print,
    "buffer": through_buffer,
    "message": through_message,
    "library": lambda x: x * len(json.dumps(list(x.shape), default=str)),
    "json key": lambda x: x * {"[3, 37]": 2.0}.get(json.dumps(list(x.shape)), 1.0),
    "dataclass": lambda x: x * len(repr(Report(x.shape[1]))),
    "substring": lambda x: x * 2 if str(x.shape[1]) in "1 37 64" else x,
    "cut": lambda x: x * GAINS.get(str(x.shape[1])[:2], 1.0),
    "script": scripted_length,
    "tensor": lambda x: x * 2 if "nan" in str(x) else x,
}


@pytest.mark.parametrize("name", ESCAPES)
def test_any_other_use_of_the_text_is_refused(tmp_path, name):
    with pytest.raises(torchferry.ConversionError) as raised:
        torchferry.convert(Apply(ESCAPES[name]), torch.randn(2, 4), tmp_path / "m.onnx", dynamic=ROWS)
    assert raised.value.where  # A mismatch that verification finds by luck has no line.


def test_the_errors_of_overloads_that_do_not_fit_are_only_messages(tmp_path):
    def unsorted(x):
        return torch.zeros_like(x).scatter_(1, x.argsort(1), x).mul_(x.shape[0])

    convert_right(tmp_path, unsorted, [(2, 4), (3, 5)], ROWS)
