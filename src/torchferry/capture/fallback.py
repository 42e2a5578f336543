"""The fallback for a model with an operator that has no translation: `torch.onnx.export` of the whole model.

The exported graph is verified like any other. `model_capture` decides when it is safe to try.
"""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from torchferry.graph import files
from torchferry.graph.operators import CANONICAL_OPSET
from torchferry.shapes.axes import Axes
from torchferry.sources import pytree
from torchferry.sources.bound_model import BoundModel


class _FlatModel(torch.nn.Module):
    """The bound model as a module that takes a list of tensors and returns one, in the order of the graph's ports."""

    def __init__(self, bound_model: BoundModel) -> None:
        super().__init__()
        self.model = bound_model.model  # as a submodule, so that the exporter finds the weights
        self.invoke = bound_model.invoke

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return [leaf for _, leaf in pytree.output_tensors(self.invoke(tensors))]


def export(bound_model: BoundModel, axes: Axes) -> ir.Model | None:
    """Exports the model with torch's own exporter. Returns None if that fails too."""
    dynamic_shapes = [
        dict.fromkeys(axes.labels.get(name, {}), torch.export.Dim.DYNAMIC) for name in bound_model.example
    ]
    try:
        with bound_model.isolated_run(), _silenced():
            program = torch.onnx.export(
                _FlatModel(bound_model),
                (bound_model.tensors(bound_model.example),),
                dynamic_shapes=(dynamic_shapes,),
                input_names=list(bound_model.example),
                output_names=bound_model.output_names,
                opset_version=CANONICAL_OPSET,
                verbose=False,
            )
    except Exception:  # the exporter's error would only bury ours, which names the line of the model
        return None
    model: ir.Model = program.model
    common.ClearMetadataAndDocStringPass()(model)
    _name_dynamic_axes(model, axes)
    return files.normalize(model)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hides the exporter's logging, warnings and other output on stderr."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _name_dynamic_axes(model: ir.Model, axes: Axes) -> None:
    """Gives the dynamic axes of the inputs the user's names, in place of the exporter's."""
    for value in model.graph.inputs:
        assert value.shape is not None
        labels = axes.labels.get(value.name or "", {})
        value.shape = ir.Shape([labels.get(axis, size) for axis, size in enumerate(value.shape)])
