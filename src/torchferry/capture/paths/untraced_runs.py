"""Runs the model in plain PyTorch before an input is traced.

Such a run is the reference: it says whether the model accepts the input at all, and gives the outputs that the file
is later held to. It also shows which functions are called, so that those which need it are rewritten in time.
"""

from __future__ import annotations

import numpy as np

from torchferry.capture.trace_session import TraceSession
from torchferry.core import origin
from torchferry.core.arrays import Feed
from torchferry.core.errors import ConversionError, InputRejected, ResourcesExhausted
from torchferry.core.interface import Sizes
from torchferry.sources.call_log import CallLog
from torchferry.verification import probe_values
from torchferry.verification.probes import Probe

# A function that mentions one of these names is rewritten before it is traced. `type(size)`, like a call of a compiled
# kernel, leaves no guard behind, so it has to be found beforehand. For the other names this only saves a trace: `min`
# and `max` would be branches, and the rest would specialize their argument.
_NAMES_TO_INTERCEPT = frozenset({"type", "min", "max", "int", "float", "np", "numpy", "from_numpy", "nested"})


def run(session: TraceSession, feed: Feed, label: str) -> Probe | None:
    """Returns the input with its outputs, or None if the model rejects it.

    Raises ResourcesExhausted, which is no rejection.
    """
    bound_model = session.bound_model
    called = CallLog()
    try:
        with bound_model.isolated_run(), called.logging_calls():
            return Probe(label, feed, bound_model.evaluate(feed))
    except ResourcesExhausted:
        raise
    except InputRejected:
        return None
    finally:
        rewrite_called_functions(session, called)


def runs_at(session: TraceSession, sizes: Sizes) -> bool:
    """Whether the model accepts an input of these sizes."""
    feeds = probe_values.resized(session.bound_model.example, session.axes, sizes, np.random.default_rng(8))
    try:
        session.bound_model.run(next(feeds))
    except (InputRejected, ConversionError):
        return False
    return True


def rewrite_called_functions(session: TraceSession, called: CallLog) -> None:
    """Rewrites those functions of an untraced run that will need interceptors, before they are traced."""
    suspects = set()
    if session.axes.example or session.bound_model.variables:
        suspects = {code for code in called.python_functions if not _NAMES_TO_INTERCEPT.isdisjoint(code.co_names)}
    in_model = {code for code in suspects | called.kernel_callers if origin.is_user_code(code.co_filename)}
    if session.trace_options.exporting:
        session.rewriter.add_called(in_model, called.python_functions, session.bound_model.snapshot.functions)
    else:  # The first attempt has failed, perhaps as a closure that only a library holds shares its code with another.
        session.rewriter.add(in_model)
