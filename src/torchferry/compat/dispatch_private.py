"""Switches the dispatch modes off, which the tracer does whenever the model reads a size.

torch's own `_disable_current_modes` also looks after the modes of `torch.export`, and imports those on every call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.utils._python_dispatch import _len_torch_dispatch_stack, _pop_mode, _push_mode


@contextlib.contextmanager
def no_dispatch_modes() -> Iterator[None]:
    modes = [_pop_mode() for _ in range(_len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)
