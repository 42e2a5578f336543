"""Runs a script with its model's calls answered by files, and says how that went.

What the script prints counts as the files' result only if the outcome has no `error`: the script reached a file, every
call that was a file's could be served, and the script ended well.
"""

from __future__ import annotations

import contextlib
import multiprocessing.spawn
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchferry.compat.scope import Compat
from torchferry.core import manifest, origin
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, UsageError, describe_exception, list_briefly
from torchferry.core.job_results import Failure, Replay
from torchferry.core.patching import patched
from torchferry.jobs.replay.dispatch import Dispatcher
from torchferry.jobs.replay.served_file import ServedFile
from torchferry.options.groups import Request
from torchferry.sources.models import import_roots, loading
from torchferry.sources.script import endings, execution
from torchferry.sources.script.watcher import StopScript
from torchferry.targets import registry

#: What Python exits with after an exception.
_FAILED = 1


def run(path: Path, words: Sequence[str], request: Request, compares: bool, diagnostics: Diagnostics) -> Replay:
    """`path` is a file, or a folder of them. `words` are what the user would give to python."""
    script = execution.Script.parse(words, "replay m.onnx")
    folders = [*loading.import_folders(request.model), script.folder]
    with contextlib.ExitStack() as stack:
        files = []
        for each in _files_at(path, diagnostics):
            files.append(ServedFile(each, request.target.provider, diagnostics))
            stack.callback(files[-1].close)
        dispatcher = Dispatcher(files, compares, diagnostics)
        compat = stack.enter_context(Compat(diagnostics).active())
        stack.enter_context(import_roots.importable(folders))
        loading.load_plugins(request.model.plugins, compat)
        stack.enter_context(_warning_of_spawned_processes(diagnostics))
        background_work = endings.BackgroundWork()
        stack.enter_context(background_work.watched())
        with execution.environment(script, compat, request.model.trust_pickle), dispatcher.interceptor.active():
            status, script_failure = _run_script(script, compat)
            if script_failure is None and dispatcher.failure is None:
                background_work.wait()

    failure = dispatcher.failure or script_failure or _failure_to_reach(files)
    for file in files:
        if file.calls:
            file.warn_of_limits(compares)
        elif failure is None:
            diagnostics.warn(f"The script never reached {file.path}, which is for {file.form.name}.")
    layers = dict.fromkeys(dispatcher.interceptor.unserved_layers.values())
    if layers and failure is None:
        diagnostics.warn(f"Part of the script's result is PyTorch's: no file answered for {list_briefly(layers)}.")
    errors = [file.max_abs_error for file in files if file.max_abs_error is not None]
    return Replay(
        calls=sum(file.calls for file in files),
        max_abs_error=max(errors, default=None),
        script_status=status,
        served=[file.summary() for file in files],
        repairs=diagnostics.repairs,
        warnings=diagnostics.warnings,
        error=None if failure is None else Failure(message=failure.message, where=failure.where, hint=failure.hint),
    )


def _warning_of_spawned_processes(diagnostics: Diagnostics) -> contextlib.AbstractContextManager[None]:
    """A process that is not forked has none of our patches. Every way to start one asks for this data first."""
    get_preparation_data = multiprocessing.spawn.get_preparation_data

    def warn(name: str) -> dict[str, Any]:
        diagnostics.warn("The script started another Python process. PyTorch answers any call of a model there.")
        return get_preparation_data(name)

    return patched(multiprocessing.spawn, "get_preparation_data", warn)


def _files_at(path: Path, diagnostics: Diagnostics) -> list[Path]:
    """A folder is one model if a target says so. Otherwise its manifest lists the files, or else their names tell."""
    if path.name == manifest.NAME:
        return manifest.read_files(path)
    if not path.is_dir() or _is_model_folder(path):
        return [path]
    endings = tuple(
        ending for target in registry.TARGETS for ending in (target.suffix, *target.output_endings) if ending
    )
    files = [each for each in sorted(path.iterdir()) if each.name.lower().endswith(endings) or _is_model_folder(each)]
    if (path / manifest.NAME).exists():
        listed = manifest.read_files(path / manifest.NAME)
        unlisted = [file.name for file in files if file not in listed]
        if unlisted:
            diagnostics.warn(f"{path / manifest.NAME} does not list {list_briefly(unlisted)}, which is not used.")
        return listed
    if not files:
        raise UsageError(f"{path} holds no {manifest.NAME}, and no converted file.")
    return files


def _is_model_folder(path: Path) -> bool:
    return path.is_dir() and any(target.recognizes(path, b"") for target in registry.TARGETS)


def _run_script(script: execution.Script, compat: Compat) -> tuple[int, ConversionError | None]:
    """Returns the status that `python` would have exited with, and what went wrong. A traceback is printed as there."""
    try:
        with compat.loading():
            execution.run_as_main(script)
    except StopScript:  # The dispatcher knows why.
        return _FAILED, None
    except SystemExit as stop:
        if stop.code is None or stop.code == 0:
            return 0, None
        status = stop.code
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = _FAILED
        return status, ConversionError(f"{script.name} exited with {status}.")
    except ConversionError as error:
        error.where = error.where or str(origin.of_exception(error) or "") or None
        return _FAILED, error
    except Exception as error:
        traceback.print_exception(error)
        message = f"{script.name} failed. {describe_exception(error)}"
        return _FAILED, ConversionError(message, origin.of_exception(error))
    return 0, None


def _failure_to_reach(files: Sequence[ServedFile]) -> ConversionError | None:
    if any(file.calls for file in files):
        return None
    calls = list_briefly(dict.fromkeys(file.form.name for file in files))
    return ConversionError(
        f"The script never reached a file: it made no call of {calls} that one is for. What it printed is PyTorch's.",
        hint="Calls are matched by class and method. `torchferry record --all` converts those that the script makes.",
    )
