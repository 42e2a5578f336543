"""The last stage: the files of a job take their names, all of them or none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchferry.core.diagnostics import Diagnostics, make_result
from torchferry.core.evidence import Check
from torchferry.core.interface import GuardOutcome, Interface
from torchferry.core.result import Result
from torchferry.core.staging import Transaction


@dataclass
class BuiltFile:
    """A file that is complete, and waits in a transaction to be published at `path`."""

    path: Path
    interface: Interface
    checks: list[Check]
    guards: list[GuardOutcome]
    diagnostics: Diagnostics
    #: The other destinations in the transaction that belong to this file, such as its first state.
    side_files: Sequence[Path] = ()


def publish(transaction: Transaction, built: Sequence[BuiltFile]) -> list[Result]:
    """Commits the transaction, with any side files in it, and returns the result for each built file."""
    published = transaction.commit()
    results = []
    for file in built:
        files = [name for destination in (file.path, *file.side_files) for name in published[destination]]
        result = make_result(file.diagnostics, file.interface, files, file.checks)
        result.guards = file.guards
        results.append(result)
    return results
