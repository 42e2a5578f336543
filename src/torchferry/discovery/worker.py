"""The child process of a search. Its one argument is the folder that holds the job, and in which it may write."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from torchferry.runtimes import serving


def main() -> None:
    pipe = serving.claim_reply_pipe()
    sys.stdin = open(os.devnull)  # noqa: SIM115  A candidate that asks a question gets no answer.
    scratch = Path(sys.argv.pop())
    warnings.simplefilter("ignore")

    # These import torch, and the worker is to end with its parent also during that.
    from torchferry.compat.scope import Compat
    from torchferry.core.diagnostics import Diagnostics
    from torchferry.core.errors import UsageError
    from torchferry.discovery.session import Session

    with Compat(Diagnostics()).active() as compat, contextlib.ExitStack() as stack:
        session = functools.cache(lambda: stack.enter_context(Session(scratch, compat)))

        def ask(step: str, **arguments: Any) -> dict[str, Any]:
            try:
                return getattr(session(), step)(**arguments)
            except UsageError as error:
                return {"usage": error.message, "hint": error.hint}

        serving.serve(pipe, open_file=Path, ask=ask)  # It is never asked to open a file.


if __name__ == "__main__":
    main()
