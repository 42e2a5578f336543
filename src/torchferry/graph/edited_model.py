"""A file's graph while it is edited, and how it relates to the original."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from torchferry.graph import editing, files, surgery
from torchferry.graph.builder import shape_of
from torchferry.shapes import axes


class EditedModel:
    """An ONNX file that has been read for editing. It remembers the original's interface while `model` is changed."""

    def __init__(self, path: Path) -> None:
        original = files.read(path)
        #: Inputs that have a stored value, which they now always have.
        self.defaults = [
            str(value.name) for value in original.graph.inputs if value.is_initializer() and original.ir_version > 3
        ]
        bodies = [function.graph for function in original.functions.values()]
        self.nodes_in_file = sum(map(editing.count_nodes, (original.graph, *bodies)))
        self.path = path
        self.model = files.normalize(original)
        self.original = files.interface(self.model, path)
        self.original_inputs = {port["name"]: port for port in self.original.inputs}
        self.limits = self.original.valid_for
        self.may_change_values = False
        #: The original's name for each input and output that has another now.
        self.aliases: dict[str, str] = {}
        #: By the original's names.
        self.axes: dict[str, dict[int, int | str]] = {}

    def rename(self, names: Mapping[str, str]) -> None:
        surgery.rename(self.model.graph, names)
        self.aliases = {name: old for name, old in self.aliases.items() if name not in names} | {
            new: self.aliases.get(old, old) for old, new in names.items()
        }

    def set_axes(self, name: str, sizes: Mapping[int, int | str]) -> None:
        before = {value: list(shape_of(value) or []) for value in self.model.graph.inputs}
        surgery.set_axes(self.model.graph, name, sizes)
        for value, old in before.items():
            for axis, (was, now) in enumerate(zip(old, shape_of(value) or [])):
                if was != now:
                    self.axes.setdefault(self.aliases.get(str(value.name), str(value.name)), {})[axis] = now or ""
                    self.limits = axes.substitute_axis(self.limits, was, now) if isinstance(was, str) else self.limits
                    if axis == 0 and isinstance(was, int):
                        surgery.free_reshapes(self.model.graph, [value])

    def was_fixed(self, name: str, axis: int) -> bool:
        shape = self.original_inputs[name]["shape"] if name in self.original_inputs else []
        if axis >= len(shape):
            return False
        size = shape[axis]
        return isinstance(size, int) and size >= 0

    def finish(self) -> None:
        """Names what is new, drops what is unused, and infers the shapes again."""
        editing.clean_up(self.model)
        stored = {value: value.shape for value in self.model.graph.outputs}
        files.infer_shapes(self.model, outputs_too=bool(self.axes) or self.may_change_values)
        for value, shape in stored.items():
            if value.shape is None and shape is not None:
                value.shape = ir.Shape([None] * len(shape))
