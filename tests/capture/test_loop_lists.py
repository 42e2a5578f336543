"""A loop of dynamic length may fill a list from the back to the front."""

import pytest
import torch
from helpers import ROWS, convert_right
from torch import Tensor

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

SHAPES = [(2, 5), (1, 1), (3, 2), (3, 14)]


def discounted_returns(x: Tensor):
    returns: list[Tensor] = []
    total = torch.zeros_like(x[:, 0])
    for t in range(x.size(1) - 1, -1, -1):
        total = x[:, t] + 0.9 * total
        returns.insert(0, total)
    return torch.stack(returns, 1)


def reading_the_front(x):
    path = [x[:, 0], x[:, -1] * 3]
    for column in x.unbind(1):
        path = [column + path[0] / 2, column.sin()] + path  # noqa: RUF005
    return torch.cat(path), path[-1], path[1]


def sometimes(x):
    positions = [-1]
    for t in range(x.size(1)):
        if x[0, t] > 0:
            positions.insert(0, t)
    return torch.tensor(positions)


@pytest.mark.parametrize("function", [discounted_returns, reading_the_front, sometimes])
def test_items_may_be_added_at_the_front(tmp_path, function):
    convert_right(tmp_path, function, SHAPES, ROWS)


def test_scripted_code_may_add_items_at_the_front(tmp_path):
    convert_right(tmp_path, torch.jit._script.script(discounted_returns), SHAPES, ROWS)


def at_both_ends(x):
    columns = []
    for column in x.unbind(1):
        if column[0] > 0:
            columns.append(column)
        else:
            columns.insert(0, column)
    return torch.stack(columns)


def ragged(x):
    pieces = []
    for t in range(x.size(1)):
        pieces.insert(0, x[0, : t + 1])
    return torch.cat(pieces)


@pytest.mark.parametrize(("function", "reason"), [(at_both_ends, "in other ways"), (ragged, "differs in size")])
def test_other_ways_to_fill_a_list_are_refused(tmp_path, function, reason):
    with pytest.raises(torchferry.ConversionError, match=reason):
        convert_right(tmp_path, function, SHAPES, ROWS)
