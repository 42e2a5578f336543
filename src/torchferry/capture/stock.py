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

from torchferry.core.contract import Axes
from torchferry.graph import files
from torchferry.graph.operators import CANONICAL_OPSET
from torchferry.sources import trees
from torchferry.sources.subject import Subject


class _Flat(torch.nn.Module):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.model, self.invoke = subject.model, subject.invoke

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return [leaf for _, leaf in trees.results(self.invoke(tensors))]


def export(subject: Subject, axes: Axes) -> ir.Model | None:
    """None if it fails too."""
    shapes = [dict.fromkeys(axes.labels.get(name, {}), torch.export.Dim.DYNAMIC) for name in subject.example]
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with subject.fresh(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                _Flat(subject),
                (subject.tensors(subject.example),),
                dynamic_shapes=(shapes,),
                input_names=list(subject.example),
                output_names=subject.output_names,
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
    return files.prepared(model)
