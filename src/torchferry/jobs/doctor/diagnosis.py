"""The job of `torchferry doctor`: tries every package and target, each in a child process, and reports the outcome.

One broken package makes all that build on it fail too. So problems are listed with the likely causes first: version
conflicts, and then packages from NumPy upwards. Whatever fails after the first problem is given that problem's fix.
"""

from __future__ import annotations

import inspect
import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.core.job_results import Diagnosis, Item
from torchferry.jobs.doctor import packages
from torchferry.jobs.doctor.packages import Installed
from torchferry.targets import registry
from torchferry.targets.onnx.providers import NO_TELEMETRY, find_provider
from torchferry.targets.onnx.target import IR_VERSION_TAG
from torchferry.targets.target import Entry

#: The seconds that one child process may take.
_TIMEOUT = 300
#: These are listed even where the runtime lacks them, as most people ask for one of them.
_POPULAR_PROVIDERS = ("cuda", "tensorrt", "openvino")


@dataclass
class _TrialResults:
    """What the child processes found. An error is None for what works."""

    #: For each installed package.
    import_errors: dict[str, str | None]
    target_errors: dict[Entry, str | None]
    #: ONNX Runtime's `opsets`, `ir_version` and `providers`, unless its trial failed.
    onnx_runtime: dict[str, Any]


def install(name: str, diagnostics: Diagnostics) -> None:
    """Builds the environment of a target's runtime."""
    installable = {entry.name: entry for entry in registry.with_runtimes() if entry.is_installable}
    if name not in installable:
        raise UsageError(
            f"--install takes {' or '.join(installable)}, not '{name}'.",
            hint="`doctor` gives the command for the rest.",
        )
    installable[name].install(diagnostics)


def diagnose(file: Path | None, diagnostics: Diagnostics) -> Diagnosis:
    """Given an ONNX file, it also checks that the runtime is new enough for it."""
    ir_version = None if file is None else _read_ir_version(file)
    installed = packages.find_installed()
    modules = packages.REQUIRED | packages.optional_modules()
    diagnostics.stage("Trying packages and targets")
    trials = _run_trials({name: module for name, module in modules.items() if packages.builds_of(name, installed)})

    problems = packages.conflicts(installed)
    package_items = {}
    for name in modules:
        import_error = trials.import_errors.get(name)
        item = _package_item(name, import_error, installed, problems)
        package_items[name] = item
        if import_error or (name in packages.REQUIRED and not item["works"]):
            problems.append(item)

    first_fix = problems[0]["fix"] if problems else None
    target_items = [
        _target_item(target, error, package_items, first_fix) for target, error in trials.target_errors.items()
    ]
    newest_ir_version = trials.onnx_runtime.get("ir_version")
    if ir_version is not None and newest_ir_version is not None and ir_version > newest_ir_version:
        detail = f"it has IR version {ir_version}, and this ONNX Runtime reads up to {newest_ir_version}"
        problems.append(Item(name=str(file), works=False, detail=detail, fix=_upgrade_runtime_command(installed)))
    # The first target is ONNX, which must work even if no package is to blame. The others are optional.
    if not problems and not target_items[0]["works"]:
        problems.append(target_items[0])

    return Diagnosis(
        python=f"Python {platform.python_version()} on {platform.system()}: {sys.executable}",
        packages=list(package_items.values()),
        targets=target_items,
        providers=_provider_items(trials.onnx_runtime.get("providers"), installed),
        opsets=trials.onnx_runtime.get("opsets", []),
        problems=problems,
    )


def _read_ir_version(file: Path) -> int:
    """Reads the first two bytes, so that it needs neither onnx nor protobuf."""
    try:
        with file.open("rb") as stream:
            head = stream.read(2)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from error
    if len(head) < 2 or head[0] != IR_VERSION_TAG:
        raise UsageError(f"{file} is not an ONNX file.")
    return head[1]


# Trials


def _run_trials(modules: Mapping[str, str]) -> _TrialResults:
    """Imports each package's module, tries ONNX Runtime, and converts a tiny model to each target, side by side."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        imports = {}
        for name, module in modules.items():
            imports[name] = pool.submit(_run_child, "-c", f"import {module}; print('{{}}')")
        onnx_runtime = pool.submit(_run_child, "-m", "torchferry.targets.onnx.trial")
        conversions = {}
        for target in registry.with_runtimes():
            arguments = ["-m", "torchferry.jobs.doctor.trials", target.name, inspect.getfile(type(target))]
            conversions[target] = pool.submit(_run_child, *arguments)
    return _TrialResults(
        import_errors={name: future.result().get("error") for name, future in imports.items()},
        target_errors={target: future.result().get("error") for target, future in conversions.items()},
        onnx_runtime=onnx_runtime.result(),
    )


def _run_child(*arguments: str) -> dict[str, Any]:
    """Runs Python, and returns the JSON on its last line. If it fails, `error` holds the last line of its stderr."""
    try:
        process = subprocess.run(
            [sys.executable, "-P", *arguments],  # -P keeps the current folder off the path
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, **NO_TELEMETRY, "PYTHONIOENCODING": "utf-8"},
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"No answer within {_TIMEOUT} seconds."}
    if process.returncode == 0:
        return dict(json.loads(process.stdout.splitlines()[-1]))
    lines = process.stderr.strip().splitlines()
    if not lines:
        return {"error": f"It crashed with exit status {process.returncode}."}
    return {"error": lines[-1]}


# The items of the report


def _package_item(name: str, import_error: str | None, installed: Installed, earlier_problems: Sequence[Item]) -> Item:
    builds = packages.builds_of(name, installed)
    if not builds:
        return Item(name=name, works=False, detail="not installed", fix=packages.install_command(name))
    versions = " and ".join(_describe_build(build, name, installed) for build in builds)
    if not import_error:
        return Item(name=name, works=True, detail=versions, fix=None)

    # A package that does not import is most often the victim of a conflict, or of one that it builds on.
    if earlier_problems:
        fix = earlier_problems[0]["fix"]
    else:
        build = builds[-1]
        fix = packages.install_command(build, f"=={installed[build].version}", reinstall=True)
    return Item(name=name, works=False, detail=f"{versions}, which does not import. {import_error}", fix=fix)


def _describe_build(build: str, package: str, installed: Installed) -> str:
    """As in `1.24.0`, or `1.24.0 (onnxruntime-gpu)`."""
    version = installed[build].version
    if build == package:
        return version
    return f"{version} ({build})"


def _target_item(target: Entry, error: str | None, package_items: Mapping[str, Item], first_fix: str | None) -> Item:
    if not error:
        return Item(name=target.name, works=True, detail="a tiny model was converted and ran", fix=None)
    fix = first_fix
    if target.package is not None:
        fix = package_items[target.package.name]["fix"] or first_fix
    if not fix and target.is_installable:
        fix = f"torchferry doctor --install {target.name}"
    return Item(name=target.name, works=False, detail=error, fix=fix)


def _provider_items(errors: Mapping[str, str | None] | None, installed: Installed) -> list[Item]:
    """Lists the providers that this ONNX Runtime has, and the popular ones that it lacks, if its trial ran."""
    if errors is None:
        return []
    items = []
    for name, error in errors.items():
        items.append(Item(name=name, works=not error, detail=error or "a tiny model ran", fix=None))
    builds = packages.builds_of("onnxruntime", installed)
    for name in _POPULAR_PROVIDERS:
        if name not in errors:
            fix = packages.swap_runtime_command(builds, str(find_provider(name).package))
            items.append(Item(name=name, works=False, detail="not in this build", fix=fix))
    return items


def _upgrade_runtime_command(installed: Installed) -> str:
    build = packages.builds_of("onnxruntime", installed)[-1]
    return packages.install_command(build, f">{installed[build].version}")
