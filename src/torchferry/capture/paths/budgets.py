"""Decides when a path is not worth another trace.

Each trace costs a run of the model, and some searches would never end. After `for i in range(h):` has specialized h,
every other height is a path of its own. So each kind of search has a budget here. A path that is over budget is never
dropped: the explorer turns its loop into a Loop, or refuses the model with the reason that this module gives.
"""

from __future__ import annotations

import math

import numpy as np

from torchferry.capture import refusals
from torchferry.capture.paths import early_exits
from torchferry.capture.paths.coverage import UnexploredPath
from torchferry.capture.paths.path_tree import Branch
from torchferry.capture.trace import Trace
from torchferry.core.errors import ConversionError
from torchferry.core.interface import Sizes
from torchferry.shapes import expr
from torchferry.shapes.domain import Domain, Mask
from torchferry.shapes.expr import Evaluator, Expr

MAX_TRACES = 64  # successful traces of one model
MAX_FAILED_ATTEMPTS = 8  # traces aimed at one branch that find no new side of it
_MAX_SPECIALIZED_VALUES = 8  # values of a specialized size, each of which needs a trace of its own
_MAX_REPEATED_GUARDS = 8  # guards at one line in one trace; a line with more is taken to be in a loop
_MAX_UNJOINED_GUARDS = 3  # tests on data at one line in one trace, whose 8 combinations are each traced
_MAX_TENSOR_ELEMENTS = 2**29  # 2 GB of float32; a run holds several such tensors at once


def refusal_for(path: UnexploredPath, untried: Mask, domain: Domain, trace_count: int) -> ConversionError | None:
    """The error that says why the path cannot be explored, or None if it is worth another trace."""
    branch = path.branch
    expression = branch.guard.expression
    where = branch.guard.origin
    if expression.kind is not bool and _has_too_many_values(expression, path.mask, domain):
        return refusals.specialized_value(expression, where)
    if expression.data_dependent and repeats_like_a_loop(branch):
        reason = "does so again and again, as a loop does"
    elif not (untried & domain.affordable()).any():
        reason = "only inputs too large to try take the other side"
    elif branch.attempts >= MAX_FAILED_ATTEMPTS + len(branch.sides):
        reason = "no input that we tried gets through the other side"
    elif trace_count >= MAX_TRACES:
        reason = f"there are more than {MAX_TRACES} paths through the model"
    else:
        return None
    return refusals.unexplored_branch(expression, where, reason)


def repeats_like_a_loop(branch: Branch) -> bool:
    """Whether one trace met many guards at the line of this branch.

    A test on sizes counts only in a `while`, since each layer of a model may well make one at the same line. A wrong
    answer costs traces or causes a refusal. It cannot make a file wrong.
    """
    guard = branch.guard
    is_while = guard.origin is not None and guard.origin.source.startswith("while ")
    if not guard.expression.data_dependent and not is_while:
        return False
    if early_exits.leaves_stack_of_layers(guard.origin):
        return False
    return _repeats(branch) > _MAX_REPEATED_GUARDS


def multiplies_paths(branch: Branch) -> bool:
    """Whether one trace met so many tests on data at the line of this branch, that their paths should be joined."""
    test = branch.guard.expression
    return test.data_dependent and test.kind is bool and _repeats(branch) > _MAX_UNJOINED_GUARDS


def _repeats(branch: Branch) -> int:
    return branch.first_trace.guard_counts[branch.guard.origin, branch.guard.joined_iteration]


def is_branching_while(branch: Branch) -> bool:
    """Whether the branch is the test of a `while` on data, and the iterations of one trace met many other such tests.

    An adaptive solver may take only three steps, but with a dozen paths through each.
    """
    where = branch.guard.origin
    if where is None or not branch.guard.expression.data_dependent or not where.source.startswith("while "):
        return False
    origins = [guard.origin for guard in branch.first_trace.guards() if guard.expression.data_dependent]
    positions = [position for position, other in enumerate(origins) if other == where]
    return len(positions) > 0 and positions[-1] - positions[0] > _MAX_REPEATED_GUARDS


def may_exhaust_memory(trace: Trace, sizes: Sizes) -> bool:
    """Whether a tensor of this trace would be too large at other sizes, as attention over a large picture is.

    This has to be known beforehand. Linux grants such memory, and then kills the process that fills it.
    """
    largest = _largest_tensor(trace, sizes)
    return largest > _MAX_TENSOR_ELEMENTS and largest > 2 * _largest_tensor(trace, trace.sizes)


def _largest_tensor(trace: Trace, sizes: Sizes) -> int:
    """The number of elements in the trace's largest tensor, of those whose shape follows from the sizes."""
    evaluate = Evaluator(sizes)
    shapes = {value.dims for node in trace.nodes() for value in node.outputs}
    known_shapes = [shape for shape in shapes if not any(map(expr.is_data_dependent, shape))]
    return max((math.prod(int(evaluate(size)) for size in shape) for shape in known_shapes), default=0)


def _has_too_many_values(specialized: Expr, mask: Mask, domain: Domain) -> bool:
    if specialized.data_dependent:
        return True
    return len(np.unique(domain.values(specialized)[mask])) > _MAX_SPECIALIZED_VALUES
