"""`torchferry check`."""

from pathlib import Path

from torchferry.commands import options as o
from torchferry.commands import running
from torchferry.core.outcomes import Review
from torchferry.core.result import Journal


def check(
    file: o.File,
    wanted: o.For = None,
    plugins: o.Plugins = None,
    provider: o.Provider = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Check that a file is valid and loads, and whether a target can take it."""

    def job(journal: Journal) -> Review:
        from torchferry.api import checking

        return checking.check(Path(file), wanted, plugins or [], provider, journal)

    running.run(job, as_json, debug)
