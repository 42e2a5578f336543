"""A failure of the model on a probe becomes a limit only on evidence, is never silent, and never escapes as it is."""

import contextlib

import numpy as np
import pytest
import torch
from helpers import Apply, limits
from onnx_files import save_onnx_text

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import InputRejected, ResourcesExhausted
from torchferry.core.interface import Limit, Port
from torchferry.shapes.axes import Axes
from torchferry.shapes.domain import Domain
from torchferry.verification import learned_limits, port_matching
from torchferry.verification.prober import Prober
from torchferry.verification.probes import ProbePlan


class Doubler:
    """A reference for [rows, length] inputs, which first calls `check` with those two sizes."""

    samples = ()
    observed_calls = ()

    def __init__(self, check):
        self.check = check
        self.example = {"x": np.linspace(0.1, 1, 48, dtype=np.float32).reshape(4, 12)}
        self.expected = {"y": 2 * self.example["x"]}
        self.axes = Axes({"x": {0: "rows", 1: "length"}})
        self.axes.example = self.axes.sizes(self.example)

    def run(self, feed):
        factor = self.check(*feed["x"].shape) or 2
        return {"y": factor * feed["x"]}


def probe(check, known_limits=()):
    """Returns the limits after probing, the warnings as one text, and the shapes of the probes."""
    reference = Doubler(check)
    plan = ProbePlan(Domain(reference.axes, {"x": (4, 12)}), list(known_limits), [])
    diagnostics = Diagnostics()
    shapes = [each.feed["x"].shape for each in Prober(reference, plan, diagnostics, may_select=False)]
    return [limit["text"] for limit in plan.limits], " ".join(diagnostics.warnings), shapes


def raising_if(condition, error=InputRejected):
    def check(rows, length):
        if condition(rows, length):
            raise error("Not this one.")

    return check


def test_a_limit_is_stated_with_the_sizes_that_it_rests_on():
    found, warnings, _ = probe(raising_if(lambda rows, length: length > 14))
    assert found == ["length is at most 14"]
    assert "rests on trials: the model rejected the inputs that we made for length=15, 16" in warnings


@pytest.mark.parametrize(
    "is_rejected",
    [lambda rows, length: length == 1 or (length > 12 and length % 12), lambda rows, length: length > 3 * rows],
    ids=["a multiple of 12", "depends on another axis"],
)
def test_no_limit_excludes_a_size_at_which_the_model_runs(is_rejected):
    found, warnings, _ = probe(raising_if(is_rejected))
    assert not any("at most" in text or "multiple" in text for text in found)
    assert "no limit was found" in warnings


def test_running_out_of_memory_teaches_no_limit():
    found, warnings, _ = probe(raising_if(lambda rows, length: length > 12, ResourcesExhausted))
    assert not found
    assert "out of memory or time on length=" in warnings


def test_nan_teaches_no_limit():
    found, _, shapes = probe(lambda rows, length: np.float32("nan") if length == 1 else None)
    assert not found
    assert (4, 1) in shapes


def test_a_model_that_stops_working_teaches_no_limit():
    calls = []
    found, _, _ = probe(raising_if(lambda *sizes: calls.append(sizes) or len(calls) > 2))
    assert not found


def test_a_stored_limit_on_an_axis_that_is_gone_is_passed_over():
    _, _, shapes = probe(lambda *_: None, [Limit(text="time is at most 3", condition=["le", "time", 3])])
    assert (1, 1) in shapes


def test_a_learned_stride_keeps_one_that_it_does_not_imply():
    def multiple_of(stride):
        return Limit(text=f"h is a multiple of {stride}", condition=["eq", ["mod", "h", stride], 0])

    assert learned_limits.with_limit([multiple_of(3), multiple_of(2)], multiple_of(4)) == [
        multiple_of(3),
        multiple_of(4),
    ]


def test_the_axes_of_dropped_inputs_are_in_the_models_order():
    example = {name: np.zeros((2, 3), np.float32) for name in "abcdefgh"}
    ports = [Port(name="a", shape=["n", 3], dtype="float32")]
    assert list(port_matching.declared_axes(ports, {"a": "a"}, example, Axes()).labels) == list(example)


def test_a_model_that_takes_only_the_examples_values_gets_a_warning(tmp_path):
    x = torch.randn(5)

    def double(y):
        assert torch.equal(x, y)
        return y * 2

    path = save_onnx_text(tmp_path, "g (float[5] x) => (float[5] y) { y = Add(x, x) }")
    result = torchferry.verify(path, Apply(double), x)
    assert not limits(result)
    assert any("rejected all other values of 'x'" in warning for warning in result.warnings)


class FailsFromCall:
    """Counts in a generator, which no snapshot restores."""

    def __init__(self, first_failure, only_once):
        self.numbers = (number for number in range(1, 10**6))
        self.fails = first_failure.__eq__ if only_once else first_failure.__le__

    def __call__(self, x):
        if self.fails(next(self.numbers)):
            raise RuntimeError("Not now.")
        return x.topk(2).values


@pytest.mark.parametrize("only_once", [True, False])
@pytest.mark.parametrize(
    "call", [5, 6, 20, *(pytest.param(n, marks=pytest.mark.sweep) for n in (2, 3, 4, *range(7, 20)))]
)
def test_a_failure_on_a_later_call_is_at_worst_a_refusal(tmp_path, call, only_once):
    """The file is wrong, so that every kind of further run is made."""
    path = save_onnx_text(
        tmp_path, "g (float[5] x) => (float[2] y) <int64[1] k = {2}> { v, i = TopK(x, k)  y = Neg(v) }"
    )
    with contextlib.suppress(torchferry.ConversionError):
        torchferry.verify(path, Apply(FailsFromCall(call, only_once)), torch.randn(5))
        pytest.fail("The wrong file passed.")
