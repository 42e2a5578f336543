"""Sides of a branch that need a number of rows which the example's data does not give."""

import torch
from helpers import Apply, assert_matches, convert_right


def test_a_side_that_needs_many_rows_is_traced_with_that_many(tmp_path):
    def keep_best(x):
        scores = x[x > 3]
        if len(scores) > 100:
            scores = scores.topk(100).values
        return scores

    result = convert_right(tmp_path, keep_best, [(400,)])
    assert_matches(result.files[0], Apply(keep_best), torch.randn(400) + 4)


def test_a_test_on_sizes_is_explored_behind_a_test_for_rows(tmp_path):
    def shift_by_peak(x):
        rows = x[x > 3]
        shifted = x + rows.max() if len(rows) else x
        return shifted * 2 if x.shape[0] == 7 else shifted

    result = convert_right(tmp_path, shift_by_peak, [(2, 3), (7, 3)], {"x": {0: "batch"}})
    for batch in (2, 7):
        assert_matches(result.files[0], Apply(shift_by_peak), torch.randn(batch, 3) + 4)


def test_a_loop_over_selected_rows_may_come_before_a_lookup_by_their_number(tmp_path):
    def weighted(x):
        rows = x[x > 0.3]
        total = rows * 1
        for index in range(len(rows)):
            total = total / 2 + rows[index]
        return total * {1: 2.0, 5: 3.0}.get(len(total) % 3, 0.5)

    convert_right(tmp_path, weighted, [(12,), (5,), (30,)], {"x": {0: "length"}})
