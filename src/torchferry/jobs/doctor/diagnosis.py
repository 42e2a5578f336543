"""The job of `torchferry doctor`."""

from __future__ import annotations

import inspect
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.job_results import Diagnosis, Item
from torchferry.jobs.doctor import packages
from torchferry.targets import registry
from torchferry.targets.onnx.providers import NO_TELEMETRY, find_provider

_PATIENCE = 300  # seconds for one child


def _child(*arguments: str) -> dict[str, Any]:
    """Its answer, or as `error` its last words."""
    environment = {**os.environ, **NO_TELEMETRY, "PYTHONIOENCODING": "utf-8"}
    try:
        done = subprocess.run(
            [sys.executable, "-P", *arguments],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"No answer within {_PATIENCE} seconds."}
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"It crashed with exit status {done.returncode}."])[-1]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def install(name: str, diagnostics: Diagnostics) -> None:
    """Builds the environment of a target's runtime."""
    installable = [target.name for target in registry.TARGETS if target.is_installable]
    if name not in installable:
        raise UsageError(
            f"--install takes {' or '.join(installable)}, not '{name}'.",
            hint="`doctor` gives the command for the rest.",
        )
    registry.by_name(name).install(diagnostics)


def diagnose(file: Path | None, diagnostics: Diagnostics) -> Diagnosis:
    wanted, present, modules = file and _ir_version(file), packages.installed(), packages.NEEDED | packages.optional()
    builds = {name: packages.builds_of(name, present) for name in modules}
    diagnostics.stage("Trying packages and targets")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        imports = {
            name: pool.submit(_child, "-c", f"import {modules[name]}; print('{{}}')")
            for name in modules
            if builds[name]
        }
        runtime_trial = pool.submit(_child, "-m", "torchferry.targets.onnx.trial")
        trials = {
            target: pool.submit(
                _child, "-m", "torchferry.jobs.doctor.trials", target.name, inspect.getfile(type(target))
            )
            for target in registry.TARGETS
        }
    problems, listed = list(packages.conflicts(present)), {}
    for name in modules:
        version = " and ".join(present[each].version + f" ({each})" * (each != name) for each in builds[name])
        error = imports[name].result().get("error") if version else None
        again = (
            packages.install(builds[name][-1], f"=={present[builds[name][-1]].version}", again=True) if error else None
        )
        # A package that does not import is most often the victim of a conflict, or of one that it builds on.
        fix = (problems[0]["fix"] if problems else again) if error else None if version else packages.install(name)
        detail = f"{version}, which does not import. {error}" if error else version or "not installed"
        listed[name] = Item(name=name, works=not fix, detail=detail, fix=fix)
        if error or (not version and name in packages.NEEDED):
            problems.append(listed[name])
    runtime, first_aid = runtime_trial.result(), problems[0]["fix"] if problems else None
    if wanted and wanted > runtime.get("ir_version", wanted):
        detail = f"it has IR version {wanted}, and this ONNX Runtime reads up to {runtime['ir_version']}"
        fix = packages.install(builds["onnxruntime"][-1], f">{present[builds['onnxruntime'][-1]].version}")
        problems.append(Item(name=str(file), works=False, detail=detail, fix=fix))
    targets = []
    for target, trial in trials.items():
        name, error = target.name, trial.result().get("error")
        fix = (target.package and listed[target.package.name]["fix"]) or first_aid
        if not fix and target.is_installable:
            fix = f"torchferry doctor --install {target.name}"
        targets.append(
            Item(name=name, works=not error, detail=error or "a tiny model was converted and ran", fix=error and fix)
        )
    problems += [targets[0]] if not targets[0]["works"] and not problems else []
    python = f"Python {platform.python_version()} on {platform.system()}: {sys.executable}"
    providers = _providers(runtime.get("providers", {}), builds["onnxruntime"]) if "providers" in runtime else []
    return Diagnosis(python, list(listed.values()), targets, providers, runtime.get("opsets", []), problems)


def _providers(tried: dict[str, str | None], builds: list[str]) -> list[Item]:
    """Those that are here, and those that most people ask for."""
    items = [
        Item(name=name, works=not error, detail=error or "a tiny model ran", fix=None) for name, error in tried.items()
    ]
    absent = [name for name in ("cuda", "tensorrt", "openvino") if name not in tried]
    fixes = (packages.swap_runtime(builds, str(find_provider(name).package)) for name in absent)
    return items + [
        Item(name=name, works=False, detail="not in this build", fix=fix) for name, fix in zip(absent, fixes)
    ]


def _ir_version(file: Path) -> int:
    """It is the first field of an ONNX file."""
    try:
        with file.open("rb") as opened:
            start = opened.read(2)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from error
    if len(start) < 2 or start[0] != 8:
        raise UsageError(f"{file} is not an ONNX file.")
    return start[1]
