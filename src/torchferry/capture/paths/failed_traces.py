"""Decides what a trace that ended in an error shows.

The error may be the model's own answer to its input, as at `assert h % 8 == 0`. It then rules out a whole path, or at
least the sizes that were traced. Or it may be ours: the model runs in plain PyTorch, but not while it is traced, or not
with the outcome that we forced. That shows nothing about the model, so it is a refusal, and never a limit.
"""

from __future__ import annotations

from torchferry.capture import refusals
from torchferry.capture.paths.path_tree import PathSegment, RaisesHere
from torchferry.capture.trace import Trace
from torchferry.compat import autograd_private
from torchferry.core import origin
from torchferry.core.errors import MismatchError, describe_exception
from torchferry.shapes.domain import Domain

_FAILURES_TO_CLOSE_PATH = 3  # operator errors that no shape constraint explains, after which a path counts as raising


def account_for(trace: Trace, segment: PathSegment, domain: Domain) -> bool:
    """Marks the trace's last segment as raising, where the error shows that it does.

    Returns whether the tree now rules out the sizes of the trace. If not, the caller must not try them again.
    """
    assert trace.error is not None
    point = domain.at(trace.sizes)
    if not all(domain.values(test)[point].all() for test in segment.constraints):
        return True  # a shape constraint explains the error, and already rules out all such sizes
    segment.unexplained_failures += 1
    is_certain = trace.failed_in_python or trace.was_forced
    if segment.end is None and (is_certain or segment.unexplained_failures >= _FAILURES_TO_CLOSE_PATH):
        segment.end = RaisesHere(origin.of_exception(trace.error), is_certain)
        return True
    return False


def refuse_unless_deliberate(trace: Trace) -> None:
    """Raises for a failed trace that the input does not account for, unless a forced side raised on purpose."""
    assert trace.error is not None
    where = origin.of_exception(trace.error)
    cause = describe_exception(trace.error)
    if not trace.was_forced:
        error = MismatchError(f"The model runs, but not while it is traced. {cause}", where)
        error.sizes = trace.sizes
        if autograd_private.is_from_transform(trace.error):
            error.hint = (
                "This is inside a gradient or a vmap. Leave the axes that reach it out of --dynamic, or give an "
                "equivalent for the function that holds this line with --plugin, such as a loop in place of the vmap."
            )
        elif "NestedTensorImpl" in cause:
            error.hint = "Make the nested tensor with layout=torch.jagged."
        raise error from trace.error
    if not trace.failed_deliberately:
        last = [guard for guard in trace.guards() if guard.expression.data_dependent][-1]
        raise refusals.unexplored_branch(last.expression, last.origin, f"the other side cannot be traced ({cause})")
