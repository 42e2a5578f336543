"""The file beside a model with state, `OUT.state.npz`, which holds what its first call is fed, by input name."""

from __future__ import annotations

from pathlib import Path

from torchferry.core import arrays
from torchferry.core.arrays import Feed
from torchferry.core.errors import UsageError
from torchferry.core.interface import Interface

_HINT = "It holds the first values of the file's state, and was written together with the file. Put it beside that."


def path_for(path: Path) -> Path:
    """A folder may be given as `.`, which has no name."""
    return Path(f"{path if path.name else path.absolute()}.state.npz")


def read(path: Path, interface: Interface) -> Feed:
    """The first state of the model at `path`. It is empty if the model has no state."""
    if not interface.state:
        return {}
    state_path = path_for(path)
    stored = arrays.read(state_path, _HINT)
    names = [pair["input"] for pair in interface.state]
    for name in names:
        if name not in stored:
            raise UsageError(f"{state_path} lacks '{name}', so it belongs to another file.", hint=_HINT)
    return {name: stored[name] for name in names}
