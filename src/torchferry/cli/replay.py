"""`torchferry replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from torchferry.cli import execution
from torchferry.cli.parameters import Debug, Json, read_request
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Replay

EXAMPLES = """torchferry replay model.tflite -- evaluate.py --data val
torchferry replay files --no-compare -- segment.py photo.jpg
"""


def replay(
    path: Annotated[Path, Argument(metavar="FILE_OR_DIR", help="What `convert` or `record` wrote.")],
    script: Annotated[list[str], Argument(metavar="-- SCRIPT.py [ARGS]", help="What you would give to python.")],
    no_compare: Annotated[bool, Option("--no-compare", help="Do not run PyTorch too, to measure the error.")] = False,
    as_json: Json = False,
    debug: Debug = False,
    **flags: Any,
) -> None:
    """Run your own script, with converted files answering its model's calls."""

    def job(diagnostics: Diagnostics) -> Replay:
        from torchferry.jobs.replay.job import run

        return run(path, script, read_request(flags), not no_compare, diagnostics)

    execution.run_script(job, as_json, debug)
