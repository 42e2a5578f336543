"""Whatever an iteration changes is carried by the Loop, wherever it is kept, or else there is no Loop.

Each piece of state takes effect only after `LATE` iterations, which is more than any probe has.
"""

import collections
import itertools
import random
import sys
import types

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Apply, assert_matches

import torchferry

LATE = 300
TIME = {"x": {0: "time"}}


def accumulate(x, next_step):
    total = torch.zeros(2)
    for row in x:
        total = total + row * (1 + next_step() // LATE)
    return total


class Slotted:
    __slots__ = ("step",)

    def __init__(self):
        self.step = 0

    def advance(self):
        self.step += 1
        return self.step


class Counter:
    step = 0

    def advance(self):
        self.step += 1
        return self.step

    @classmethod
    def advance_class(cls):
        cls.step += 1
        return cls.step


COUNTER = Counter()
STEP = 0


def in_a_slot(x):
    return accumulate(x, Slotted().advance)


def in_a_global_object(x):
    COUNTER.step = 0
    return accumulate(x, lambda: COUNTER.advance())


def advance_global():
    global STEP
    STEP += 1
    return STEP


def in_a_global_number(x):
    global STEP
    STEP = 0
    return accumulate(x, advance_global)


def in_a_closure(x):
    step = 0

    def advance():
        nonlocal step
        step += 1
        return step

    return accumulate(x, advance)


def in_a_variable_that_a_closure_assigns(x):
    step = 0

    def advance():
        nonlocal step
        step += 1
        return 1 + step // LATE

    return torch.stack([row * advance() for row in x]).sum(0) + step


def in_a_class_attribute(x):
    Counter.step = 0
    return accumulate(x, Counter.advance_class)


def in_a_default_argument(x):
    def advance(steps=[0]):  # noqa: B006
        steps[0] += 1
        return steps[0]

    return accumulate(x, advance)


def in_a_function_attribute(x):
    def advance():
        advance.step += 1
        return advance.step

    advance.step = 0
    return accumulate(x, advance)


def in_a_deque(x):
    recent = collections.deque([torch.zeros(2)] * 3, maxlen=3)
    total = torch.zeros(2)
    for row in x:
        total = total * 0.5 + recent[0]
        recent.append(row)
    return total


def with_a_shadowed_sum(x):
    def sum(rows):
        return next(rows)

    seen = types.SimpleNamespace(count=0)

    def note(row):
        seen.count += 1
        return row

    total = sum(note(x[index]) for index in range(1))
    for row in x:
        total = total + row
    return total * seen.count


def assert_loop_is_right(tmp_path, function):
    result = torchferry.convert(Apply(function), torch.rand(4, 2), tmp_path / "m.onnx", dynamic=TIME)
    assert any(node.op_type == "Loop" for node in ir.load(result.files[0]).graph.all_nodes())
    assert not result.warnings
    for length in (1, 2 * LATE + 5):
        assert_matches(result.files[0], Apply(function), torch.rand(length, 2))


@pytest.mark.parametrize(
    "function",
    [
        in_a_slot,
        in_a_global_object,
        in_a_global_number,
        in_a_closure,
        in_a_variable_that_a_closure_assigns,
        in_a_class_attribute,
        in_a_default_argument,
        in_a_function_attribute,
        in_a_deque,
        with_a_shadowed_sum,
    ],
)
def test_numbers_and_tensors_are_carried_wherever_they_are_kept(tmp_path, function):
    assert_loop_is_right(tmp_path, function)


def test_state_in_another_module_is_carried_whatever_its_name(tmp_path, monkeypatch):
    (tmp_path / "logging_meters.py").write_text(
        "class Meter:\n    count = 0\nMETER = Meter()\ndef tick():\n    METER.count += 1\n    return METER.count\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import logging_meters

    def function(x):
        logging_meters.METER.count = 0
        return accumulate(x, lambda: logging_meters.tick())

    try:
        assert_loop_is_right(tmp_path, function)
    finally:
        del sys.modules["logging_meters"]


def in_an_array(x):
    steps = np.zeros(1, np.int64)

    def advance():
        steps[0] += 1
        return int(steps[0])

    return accumulate(x, advance)


def in_a_set(x):
    seen = set()
    return accumulate(x, lambda: seen.add(len(seen)) or len(seen))


def in_a_growing_deque(x):
    seen = collections.deque(maxlen=LATE)
    return accumulate(x, lambda: seen.append(0) or len(seen))


def in_a_generator(x):
    steps = (step for step in range(10**6))
    return accumulate(x, lambda: next(steps))


def in_an_iterator(x):
    return accumulate(x, itertools.cycle([0] * LATE + [LATE]).__next__)


def in_a_random_generator(x):
    generator = random.Random(0)
    return accumulate(x, lambda: LATE * (generator.random() > 0.9999))


def in_numpys_global_generator(x):
    np.random.seed(0)
    return accumulate(x, lambda: LATE * int(np.random.rand() > 0.9999))


@pytest.mark.parametrize(
    "function",
    [
        in_an_array,
        in_a_set,
        in_a_growing_deque,
        in_a_generator,
        in_an_iterator,
        in_a_random_generator,
        in_numpys_global_generator,
    ],
)
def test_state_that_no_loop_can_carry_is_refused(tmp_path, function):
    with pytest.raises(torchferry.ConversionError, match="cannot become a Loop"):
        torchferry.convert(Apply(function), torch.rand(4, 2), tmp_path / "m.onnx", dynamic=TIME)


def reading_through_a_copy(x):
    states = [torch.zeros(2)]
    for row in x:
        states.append(torch.stack(list(states)).mean(0) + row)
    return torch.stack(states)


def reading_through_another_list(x):
    states = [torch.zeros(2)]
    for row in x:
        states.append(torch.stack([row] + states).mean(0))  # noqa: RUF005
    return torch.stack(states)


@pytest.mark.parametrize("function", [reading_through_a_copy, reading_through_another_list])
def test_a_list_that_the_body_reads_through_a_copy_is_carried(tmp_path, function):
    assert_loop_is_right(tmp_path, function)
