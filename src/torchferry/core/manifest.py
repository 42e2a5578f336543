"""`manifest.json`: which file of a folder serves which call. `record --all` writes it, and `replay` reads it.

docs/methods.md describes its fields.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from torchferry.core.errors import UsageError, describe_exception
from torchferry.core.interface import Limit, Port, StatePair

NAME = "manifest.json"
_VERSION = 1

#: `class` is a keyword, so this cannot be written as a class.
Entry = TypedDict(
    "Entry",
    {
        "file": str,
        "class": str,
        "method": str,
        "arguments": dict[str, str],
        "constants": dict[str, str],
        "inputs": list[Port],
        "outputs": list[Port],
        "valid_for": list[Limit],
        "state": list[StatePair],
    },
)


def write(folder: Path, entries: Sequence[Entry]) -> None:
    folder.mkdir(exist_ok=True)
    text = json.dumps({"version": _VERSION, "files": entries}, indent=2)
    (folder / NAME).write_text(text + "\n", encoding="utf-8")


def read_files(path: Path) -> list[Path]:
    """Returns the files that a manifest lists. They are all in its folder."""
    try:
        stored: Any = json.loads(path.read_bytes())
        if stored["version"] > _VERSION:
            message = f"{path} is of version {stored['version']}; this release reads up to version {_VERSION}."
            raise UsageError(message, hint="Upgrade torchferry.")
        names = [entry["file"] for entry in stored["files"]]
        if not names:
            raise UsageError(f"{path} lists no file.")
        for name in names:
            if Path(name).name != name or name in ("", ".."):
                raise UsageError(f"{path} lists '{name}', which is not the name of a file in its folder.")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not from torchferry: {describe_exception(error)}") from error
    return [path.with_name(name) for name in names]
