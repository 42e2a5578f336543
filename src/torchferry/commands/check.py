"""`torchferry check`."""

from pathlib import Path

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.job_results import Review


def check(
    file: o.File,
    wanted: o.For = None,
    plugins: o.Plugins = None,
    provider: o.Provider = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Check that a file is valid and loads, and whether a target can take it."""

    def job(diagnostics: Diagnostics) -> Review:
        from torchferry.api import checking

        return checking.check(Path(file), wanted, plugins or [], provider, diagnostics)

    running.run(job, as_json, debug)
