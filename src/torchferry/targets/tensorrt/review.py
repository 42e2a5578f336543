"""`check --for tensorrt:VERSION`: what the table has against a file, and what TensorRT itself has, if it is here."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from torchferry.core.arrays import Feed
from torchferry.core.interface import Interface
from torchferry.core.job_results import Finding, Place, Review
from torchferry.graph import files
from torchferry.graph.origins import source_line
from torchferry.lower import legality
from torchferry.options.inputs import InputOptions
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.targets.onnx.runtime import ONNX_RUNTIME
from torchferry.targets.tensorrt import branches, engine, supported_ops
from torchferry.targets.tensorrt.profile import Profile
from torchferry.verification import synthetic_inputs


def add_findings(version: str, model: ir.Model, review: Review) -> None:
    target = supported_ops.all_that_it_reads(version)
    path = Path(review.file)
    interface = files.interface(model, path)
    review.target = str(target)
    branches.compare_sides(model)
    review.findings = legality.find_illegal_nodes(model, target, as_it_stands=True)

    try:
        built = _build(version, path, interface)
    except RuntimeFailure as failure:
        review.problems.append(failure.message)
        if isinstance(failure, engine.Rejection) and failure.node is not None:
            _add_finding(failure.node, review)
        return
    review.notes += built.warnings
    if built.builder is None:
        review.notes.append(f"Its nodes were checked against the table of {target}, and no engine was built.")
    else:
        sizes = f" for {Profile.of(interface)}" if interface.example else ""
        review.notes.append(f"{built.builder} parsed it and built an engine{sizes}, which was not run.")


def _build(version: str, path: Path, interface: Interface) -> engine.Build:
    """Fills in the example of the interface on the way."""
    if not engine.is_installed(version):
        return engine.without_tensorrt(version)
    example = _inputs_that_run(path, interface)
    for port in interface.inputs:
        if port["name"] in example:
            for axis, name in synthetic_inputs.dynamic_axis_names(port).items():
                interface.example[name] = example[port["name"]].shape[axis]
    with engine.new_runner(version, interface, example) as runner:
        return engine.build(path, runner, Profile.of(interface))


def _inputs_that_run(path: Path, interface: Interface) -> Feed:
    """A file does not say which sizes it takes, so some are tried in ONNX Runtime. Returns nothing if none runs."""
    with Runner(ONNX_RUNTIME) as runner:
        try:
            runner.open(path)
        except RuntimeFailure:
            return {}
        for feed in synthetic_inputs.candidate_feeds(interface.inputs, interface.valid_for, InputOptions(), {}):
            try:
                runner.run(feed)
            except RuntimeFailure:
                continue
            return feed
    return {}


def _add_finding(node: ir.Node, review: Review) -> None:
    """Adds the node that TensorRT rejected, unless the table has found it too."""
    place = Place(name=node.name or node.outputs[0].name or "", where=source_line(node))
    if not any(place in finding["nodes"] for finding in review.findings):
        finding = Finding(op_type=node.op_type, reason="TensorRT itself rejects it", repairable=False, nodes=[place])
        review.findings.insert(0, finding)
