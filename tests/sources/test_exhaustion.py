"""Running out of memory or stack is told apart from a model that rejects its input."""

import numpy as np
import pytest
import torch
from helpers import Apply

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import InputRejected, ResourcesExhausted
from torchferry.options.inputs import InputOptions
from torchferry.pipeline.model_source import model_scope
from torchferry.sources.bound_model import BoundModel


def recurse():
    recurse()


def allocate_and_raise_another_error():
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError as error:
        raise ValueError("The input is too large.") from error


@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), ResourcesExhausted),
        (lambda: np.empty(2**60, np.uint8), ResourcesExhausted),
        (recurse, ResourcesExhausted),
        (allocate_and_raise_another_error, ResourcesExhausted),
        (lambda: torch.ones(2) + torch.ones(3), InputRejected),
    ],
)
def test_a_failed_run_says_whether_the_machine_was_the_cause(fail, expected):
    model = Apply(lambda x: x + 1 if len(x) == 2 else fail())
    with model_scope(Diagnostics()) as compat:
        bound_model = BoundModel(model, InputOptions(inputs=torch.ones(2)), compat)
        [name] = bound_model.example
        with pytest.raises(InputRejected) as raised:
            bound_model.run({name: np.ones(3, np.float32)})
    assert raised.type is expected
