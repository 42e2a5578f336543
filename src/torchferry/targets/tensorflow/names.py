"""The names of nodes in the graphs that we write. The reader uses them too, so this needs no TensorFlow."""

from __future__ import annotations

import re

#: The scope of a SavedModel's variables, and of the nodes that only initialize, save and restore them.
STORAGE_SCOPE = "torchferry/storage"


def valid_name(name: str | None) -> str:
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name or "").strip("_/-") or "node"
