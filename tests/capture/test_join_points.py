"""Paths through a module stay apart if they leave anything different for the caller, and caught errors are branches."""

import contextlib
import functools

import pytest
import torch
from helpers import ROWS, Apply, convert_right
from torch import nn

import torchferry

SHAPES = [(2, 4), (2, 9), (1, 40)]


class Choice(nn.Module):
    """Returns one of two things, by the length of the input."""

    def __init__(self, make_short, make_long):
        super().__init__()
        self.make_short = make_short
        self.make_long = make_long

    def forward(self, x):
        return self.make_long() if x.shape[1] > 8 else self.make_short()


class Slotted:
    __slots__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain


def scaling(gain):
    return lambda x: x * gain


#: What the short path returns, what the long one returns, and what the caller does with it.
CHOICES = {
    "closure": (lambda: scaling(2), lambda: scaling(3), lambda f, x: f(x)),
    "lambda": (lambda: lambda x: x + 1, lambda: lambda x: x - 1, lambda f, x: f(x)),
    "partial": (lambda: functools.partial(torch.mul, 2), lambda: functools.partial(torch.mul, 3), lambda f, x: f(x)),
    "module": (lambda: nn.LeakyReLU(0.1), lambda: nn.LeakyReLU(0.5), lambda f, x: f(x)),
    "slice": (lambda: slice(0, 1), lambda: slice(1, 2), lambda part, x: x[:, part]),
    "slots": (lambda: Slotted(2), lambda: Slotted(3), lambda held, x: x * held.gain),
    "iterator": (lambda: iter([2]), lambda: iter([3]), lambda items, x: x * next(items)),
    "container": (list, tuple, lambda empty, x: x + isinstance(empty, list)),
    "large": (lambda: torch.zeros(2**16), lambda: torch.ones(2**16), lambda table, x: x + table[0]),
}


@pytest.mark.parametrize("name", CHOICES)
def test_paths_that_return_different_objects_do_not_join(tmp_path, name):
    make_short, make_long, use = CHOICES[name]
    model = Apply(lambda x, choice: use(choice(x), x), choice=Choice(make_short, make_long))
    convert_right(tmp_path, model, SHAPES, ROWS)


def test_paths_that_write_different_constants_do_not_join(tmp_path):
    class Marks(nn.Module):
        def forward(self, x, marks):
            if x.shape[1] > 8:
                marks[0].add_(1)

    def function(x, mark):
        gain = torch.ones(1)
        mark(x, [gain])
        return x * gain

    convert_right(tmp_path, Apply(function, mark=Marks()), SHAPES, ROWS)


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is RuntimeError


@pytest.mark.parametrize(
    "manager", [contextlib.suppress(RuntimeError), Forgiving(), None], ids=["suppress", "class", "generator"]
)
def test_an_error_that_a_context_manager_swallows_is_a_branch(tmp_path, manager):
    def with_instance(x):
        with manager:
            x = x + torch.arange(8)[: x.shape[1]]
        return x * 2

    def with_generator(x):
        with forgiving():
            x = x + torch.arange(8)[: x.shape[1]]
        return x * 2

    assert not convert_right(tmp_path, with_instance if manager else with_generator, SHAPES, ROWS).valid_for


def test_an_address_may_only_be_compared_with_another(tmp_path):
    convert_right(tmp_path, lambda x: x + (x.data_ptr() == x.view(-1).data_ptr()), SHAPES, ROWS)
    with pytest.raises(torchferry.ConversionError, match="memory"):
        convert_right(tmp_path, lambda x: x + (x.data_ptr() % 1 == 0), SHAPES, ROWS)


def test_a_stack_of_a_lazy_list_fills_its_out_argument(tmp_path):
    def function(x):
        result = x.new_zeros(x.shape[0] % 2 + 1, 4)
        torch.stack([x[0]] * (x.shape[0] % 2 + 1), out=result)
        return result

    convert_right(tmp_path, function, [(2, 4), (3, 4)], {"x": {0: "batch"}})


def test_lambdas_on_one_line_each_keep_their_own_code(tmp_path):
    pair = [lambda x: x + int(x.shape[1] / 2), lambda x: x - int(x.shape[1] / 2)]
    convert_right(tmp_path, lambda x: pair[0](x) * pair[1](x), SHAPES, ROWS)
