"""Opens a model as `loading.open_model` does, and searches for what the user has left unsaid.

There is a search only where loading fails: for a MODEL that holds weights and no model, and for a named class that
lacks a required argument or that the weights do not fit. Its answer is a set of ordinary options, which are then
loaded in the ordinary way, and shown to the user as a command.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import (
    ChoiceError,
    ConversionError,
    MisfitError,
    MissingArgumentsError,
    NoModelError,
    UsageError,
    list_briefly,
)
from torchferry.core.patching import patched
from torchferry.core.result import Discovered
from torchferry.discovery import examples, search, zoos
from torchferry.discovery.building import without_downloads
from torchferry.discovery.recipes import Code, argument_text, as_data
from torchferry.discovery.search import Findings, Job
from torchferry.options import parsers
from torchferry.options.inputs import Arguments, InputOptions
from torchferry.options.model import ArgumentTexts, ModelOptions
from torchferry.sources import binding, pytree
from torchferry.sources.models import loading
from torchferry.sources.models.hubs import HUBS

#: The child may hold torch itself, and the weights a few times over, but never more than this share of the machine.
_BASE_MEMORY = 4 * 10**9
_COPIES_OF_WEIGHTS = 8
_MOST_OF_MEMORY = 0.8
_MAX_SHOWN = 3

_Loader = Callable[[ModelOptions, Compat], contextlib.AbstractContextManager[loading.LoadedModel]]


@contextlib.contextmanager
def open_model(source: ModelOptions, example: Any, compat: Compat, load: _Loader) -> Iterator[loading.LoadedModel]:
    """`example` is the user's, or None. `load` is `loading.open_model`, with any further options."""
    if source.repo is not None and not os.path.isdir(source.repo):
        raise UsageError(f"--repo names {source.repo}, which is not a folder.")
    diagnostics = compat.diagnostics
    with contextlib.ExitStack() as stack:
        if source.repo is not None:
            stack.enter_context(patched(sys, "dont_write_bytecode", True))
        notes = list(diagnostics.notes)
        warnings = list(diagnostics.warnings)
        try:
            loaded = stack.enter_context(load(source, compat))
        except (NoModelError, MissingArgumentsError, MisfitError) as error:
            explicit = _discover(source, example, error, diagnostics, notes, warnings)
            diagnostics.stage("Loading")
            with without_downloads():
                loaded = stack.enter_context(load(explicit, compat))
        yield loaded


def inferred_example(model: torch.nn.Module, inputs: InputOptions, compat: Compat, scope: str) -> dict[str, Any]:
    """An example for a model that has none, which is added to what the user is told was discovered."""
    diagnostics = compat.diagnostics
    diagnostics.stage("Finding an example input")
    example = examples.infer(model, compat, prefers_small=bool(inputs.dynamic))
    if example is None:
        raise binding.no_example_error(model)
    specs = [scope + spec for spec in example.specs]
    if example.has_chosen_size and not inputs.dynamic:
        diagnostics.warn(
            f"No --input was given, so the file takes {' and '.join(specs)} only. Pass --input for another "
            "size, or --dynamic auto for all that the model accepts."
        )
    discovered = diagnostics.discovered or Discovered(command=None, model=None, arguments=[], inputs=[])
    discovered["inputs"] += specs
    if discovered["command"] is not None:
        discovered["command"] += "".join(f" --input {shlex.quote(spec)}" for spec in specs)
    diagnostics.discovered = discovered
    return example.values


def _discover(
    source: ModelOptions,
    example: Any,
    error: UsageError,
    diagnostics: Diagnostics,
    notes: list[str],
    warnings: list[str],
) -> ModelOptions:
    """The options that `source` stands for. `error` is why it could not be loaded as it is."""
    if isinstance(error, NoModelError):
        if source.weights is not None:
            raise error
        source = replace(source, model=None, weights=source.model)
        if source.repo is None and not zoos.installed():
            hint = "Name the folder with its code with --repo. For a model of a zoo, install torchvision or timm."
            raise UsageError(error.message, hint=hint)
    elif source.weights is None or not _is_searchable(source):
        raise error
    try:
        job = _job(source, example)
        findings = search.run(job, diagnostics)
    except ConversionError:
        if source.model is None:
            raise
        raise error from None

    verdict = findings.verdict
    config_warning = _config_warning(findings)
    if verdict is None or "undecided" in verdict:
        refusal = _refusal(job, findings, source, error)
        if config_warning is not None:
            refusal.message += f"\n{config_warning}"
        raise refusal

    # What the failed attempt said is not true of this model.
    diagnostics.notes[:] = notes
    diagnostics.warnings[:] = warnings
    for warning in (*verdict["warnings"], *_doubts(findings)):
        diagnostics.warn(warning)
    if config_warning is not None:
        diagnostics.warn(config_warning)
    choice = verdict["choice"]
    diagnostics.discovered = Discovered(
        command=shlex.join(["torchferry", "convert", *_words(choice, source)]),
        model=choice["model"],
        arguments=verdict["arguments"],
        inputs=[],
    )
    return replace(source, model=choice["model"], args=ArgumentTexts(choice["arguments"]))


def _is_searchable(source: ModelOptions) -> bool:
    """Whether MODEL names a constructor that a child process can find again."""
    if not isinstance(source.model, str) or os.path.isfile(source.model) or os.path.isdir(source.weights or ""):
        return False
    return not source.load_with and not source.model.startswith("hf:")


def _job(source: ModelOptions, example: Any) -> Job:
    assert source.weights is not None
    checkpoint = Path(source.weights)
    repo = None if source.repo is None else Path(source.repo)
    if repo is None and source.model is not None and source.model.partition(":")[0] not in HUBS:
        repo = _as_short_path(loading.import_folders(source)[0])
    memory = _BASE_MEMORY + _COPIES_OF_WEIGHTS * checkpoint.stat().st_size
    return Job(
        checkpoint=checkpoint,
        repo=repo,
        model=source.model,
        arguments=_given_arguments(source),
        paths=[Path(path) for path in source.paths],
        weights_key=source.weights_key,
        ignored=_ignored(source),
        example=None if source.pre else _portable(example),
        memory=min(memory, int(_MOST_OF_MEMORY * psutil.virtual_memory().total)),
    )


def _as_short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _ignored(source: ModelOptions) -> list[str]:
    return [source.ignore_keys] if isinstance(source.ignore_keys, str) else list(source.ignore_keys)


def _given_arguments(source: ModelOptions) -> dict[str, Any]:
    """An expression stays text, as it may import from a repo that is not importable yet."""
    given: dict[str, Any] = {}
    if isinstance(source.args, ArgumentTexts):
        for name, text in parsers.assignments(source.args.texts, "--arg", "KEY=VALUE or KEY:=EXPR").items():
            if name.endswith(":"):
                given[name.removesuffix(":")] = Code(text.strip())
            else:
                given |= parsers.arguments([f"{name}={text}"])
        return given
    for name, value in loading.constructor_arguments(source).items():
        try:
            given[name] = as_data(os.fspath(value) if isinstance(value, os.PathLike) else value)
        except ValueError as error:
            hint = f"Name the model's class, or pass {argument_text(name, Code('EXPR'))} on the command line."
            raise UsageError(f"The argument '{name}' cannot be sent to the search. {error}", hint=hint) from None
    return given


def _portable(example: Any) -> Any:
    """The user's example, if it is plain data that the child can use as it is. An image must be prepared first."""
    parts = [example.args, example.kwargs] if isinstance(example, Arguments) else example
    leaves = [leaf for _, leaf in pytree.leaves(parts)]
    if not all(pytree.is_array(leaf) or isinstance(leaf, bool | int | float | None) for leaf in leaves):
        return None
    try:
        pickle.dumps(example)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None
    return example


def _words(choice: dict[str, Any], source: ModelOptions) -> list[str]:
    """The MODEL and the options that build it and load its weights."""
    options = [("--arg", text) for text in choice["arguments"]]
    options += [("--path", path) for path in source.paths]
    options += [("--weights", source.weights), ("--weights-key", source.weights_key)]
    options += [("--ignore-key", name) for name in _ignored(source)]
    return [choice["model"], *(str(word) for option in options if option[1] is not None for word in option)]


def _doubts(findings: Findings) -> Iterator[str]:
    """What the search could not rule out."""
    failed = [report for report in findings.reports if report.problem and report.is_class]
    if failed:
        labels = list_briefly([report.label for report in failed], _MAX_SHOWN)
        yield f"These might fit too, and were passed over: {labels}. The first: {failed[0].problem}"
    if findings.is_partial:
        yield "The repo is too large to search in full, so another class in it may fit too."


def _config_warning(findings: Findings) -> str | None:
    """Such a file may be the only place that states an argument which the weights do not show."""
    if not findings.unreadable_configs:
        return None
    names = list_briefly([str(_as_short_path(Path(path))) for path in findings.unreadable_configs], _MAX_SHOWN)
    first_reason = next(iter(findings.unreadable_configs.values()))
    return f"These config files cannot be read, so their settings were not used: {names}. The first: {first_reason}"


def _refusal(job: Job, findings: Findings, source: ModelOptions, error: UsageError) -> ConversionError:
    """For a search that found several models, or none. `error` is why `source` could not be loaded as it is."""
    verdict = findings.verdict
    if verdict is not None:
        choices = {shlex.join(_words(choice, source)): choice["where"] for choice in verdict["choices"]}
        return ChoiceError(verdict["undecided"], [(shlex.split(text), where) for text, where in choices.items()])
    if source.model is not None:
        return error
    return _no_fit_error(job, findings)


def _no_fit_error(job: Job, findings: Findings) -> ConversionError:
    place = job.repo or " or ".join(zoos.installed())
    lines = [f"No model in {place} has every key and shape of {job.checkpoint}."]
    built = sorted((report for report in findings.reports if report.differences), key=lambda report: report.distance)
    lines += _section("The nearest:", [f"{report.label}: {report.differences}" for report in built])
    lines += _section("Passed over:", [f"{each.label}: {each.problem}" for each in findings.reports if each.problem])
    other_place = "If it is a model of torchvision or timm, leave --repo out."
    if job.repo is None:
        other_place = "If you have its code, name that folder with --repo."
    hint = (
        f"{other_place} Or name the model's class, and pass --weights {job.checkpoint}. For a part of the weights, "
        f"use --weights-key or --ignore-key; `torchferry inspect {shlex.quote(str(job.checkpoint))}` lists them."
    )
    return UsageError("\n".join(lines), hint=hint)


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines[:_MAX_SHOWN])] if lines else []
