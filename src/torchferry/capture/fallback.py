"""The last resort for an operator that we cannot translate: `torch.onnx.export`, verified like the rest."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common

from torchferry.graph import files
from torchferry.graph.operators import CANONICAL_OPSET
from torchferry.shapes.axes import Axes
from torchferry.sources import pytree
from torchferry.sources.bound_model import BoundModel


class _Flat(torch.nn.Module):
    def __init__(self, bound_model: BoundModel) -> None:
        super().__init__()
        self.model, self.invoke = bound_model.model, bound_model.invoke

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return [leaf for _, leaf in pytree.results(self.invoke(tensors))]


def export(bound_model: BoundModel, axes: Axes) -> ir.Model | None:
    """None if it fails too."""
    shapes = [dict.fromkeys(axes.labels.get(name, {}), torch.export.Dim.DYNAMIC) for name in bound_model.example]
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with bound_model.fresh(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                _Flat(bound_model),
                (bound_model.tensors(bound_model.example),),
                dynamic_shapes=(shapes,),
                input_names=list(bound_model.example),
                output_names=bound_model.output_names,
                opset_version=CANONICAL_OPSET,
                verbose=False,
            )
    except Exception:  # its reasons would only bury ours, which names the line
        return None
    finally:
        logging.disable(silenced)
    model: ir.Model = program.model
    common.ClearMetadataAndDocStringPass()(model)
    for value in model.graph.inputs:
        assert value.shape is not None
        value.shape = ir.Shape(
            [axes.labels.get(value.name or "", {}).get(index, size) for index, size in enumerate(value.shape)]
        )
    return files.normalize(model)
