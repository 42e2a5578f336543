"""What is nearly equal, or nearly impossible, is not taken to be so."""

import pytest
import torch
from helpers import Apply, assert_matches, convert_right, op_types

LENGTH = {"x": {0: "n"}}


@pytest.mark.parametrize(("stored", "computed", "offset"), [(9e-7, 1e-7, 0.0), (1.0000005, 1.0, 1.0)])
def test_a_stored_constant_is_not_merged_with_a_computation_that_comes_close(tmp_path, stored, computed, offset):
    def function(x):
        n = x.shape[0]
        table = torch.full((4,), stored) if n == 4 else torch.ones(n) * computed
        return x + (x == 12345) * (table - offset * x / 12345) * 1e9

    result = convert_right(tmp_path, function, [(5,), (4,)], LENGTH)
    assert_matches(result.files[0], Apply(function), torch.full((4,), 12345.0))


@pytest.mark.parametrize(
    ("test", "count"), [(lambda n: n // 1000 == 70, 70_000), (lambda n: (n % 300 == 299) & (n % 301 == 300), 90_299)]
)
def test_a_branch_that_only_a_large_selection_takes_is_in_the_file(tmp_path, test, count):
    model = Apply(lambda x: x + 1 if test(len(x[x > 0])) else x)
    result = convert_right(tmp_path, model, [(4,)], LENGTH)
    assert_matches(result.files[0], model, torch.ones(count))


def test_a_selection_is_known_to_be_no_larger_than_what_it_selects_from(tmp_path):
    def function(x):
        positive = x[x > 0]
        return x + 1 if len(positive[positive < 1]) > 4 else x * 2

    result = convert_right(tmp_path, function, [(4,)])
    assert op_types(result.files[0]) == ["Mul"]


def test_a_side_that_raises_on_no_rows_is_kept_for_the_other_counts_that_take_it(tmp_path):
    def function(x):
        rest = x[x != 12345]
        if len(rest) < 3:
            return x - rest.max()
        return x * 2

    result = convert_right(tmp_path, function, [(4,)])
    assert_matches(result.files[0], Apply(function), torch.tensor([12345.0, 12345.0, 1.0, 2.0]))
