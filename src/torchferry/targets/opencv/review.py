"""What `check --for opencv` finds beyond the table of operators."""

from __future__ import annotations

import onnx_ir as ir

from torchferry.core.job_results import Finding, Place, Review
from torchferry.graph import files
from torchferry.graph.origins import source_line
from torchferry.lower import legality
from torchferry.targets.opencv import barriers, versions
from torchferry.targets.opencv.backend import lowering_target_for

#: The chains that OpenCV was seen to fuse wrongly. The others are broken only to be safe.
_WRONGLY_FUSED = ("HardSigmoid", "Softplus", "Erf")


def review_model(model: ir.Model, review: Review) -> None:
    """Adds the findings for a model to the review. The model is rewritten on the way."""
    files.infer_shapes(model)
    fusions: dict[str, Finding] = {}
    for link in barriers.risky_links(model):
        node = link.producer
        if node.op_type in _WRONGLY_FUSED:
            reason = f"OpenCV may fuse it with the {link.reader.op_type} after it into a layer that is wrong"
            finding = Finding(op_type=node.op_type, reason=reason, repairable=True, nodes=[])
            place = Place(name=node.name or node.outputs[0].name or "", where=source_line(node))
            fusions.setdefault(node.op_type, finding)["nodes"].append(place)
    target = lowering_target_for(model)
    if versions.is_for_5_alone(model):
        review.notes.append("It branches, loops or computes with dynamic sizes, so it needs OpenCV 5.")
    review.target = str(target)
    review.findings = [*legality.find_illegal_nodes(model, target, as_it_stands=True), *fusions.values()]
