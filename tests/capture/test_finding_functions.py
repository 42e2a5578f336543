"""A function that asks for the type of a size is rewritten wherever the model keeps it."""

import functools

import pytest
import torch
from helpers import convert_right

from torchferry.capture.rewrite import function_rewriter

SHAPES = [(4,), (7,)]
DYNAMIC = {"x": {0: "length"}}


def scaled(x):
    return x * x.shape[0] if type(x.shape[0]) is int else x


@functools.cache
def cached_closure():
    def closure(x):
        return x * x.shape[0] if type(x.shape[0]) is int else x

    return closure


@functools.singledispatch
def dispatched(x):
    raise TypeError


dispatched.register(torch.Tensor, lambda x: sum([x * size if type(size) is int else x for size in x.shape]))


def repeater(amount):
    return lambda x: x + amount * x.shape[0] if type(x.shape[0]) is int else x


@functools.cache
def cached_repeater():
    return repeater(3)


PLAIN_REPEATER = repeater(2)


def test_a_function_that_the_model_names_needs_no_search_of_the_heap(monkeypatch, tmp_path):
    monkeypatch.delattr(function_rewriter, "_functions_named")
    convert_right(tmp_path, scaled, SHAPES, DYNAMIC)


@pytest.mark.parametrize(
    "function",
    [lambda x: cached_closure()(x), lambda x: dispatched(x), lambda x: cached_repeater()(PLAIN_REPEATER(x))],
    ids=["in a cache", "in a registry", "beside a twin that is named"],
)
def test_a_function_that_only_a_library_holds(function, tmp_path):
    convert_right(tmp_path, function, SHAPES, DYNAMIC)
