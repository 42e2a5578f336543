"""One search, as the child process carries it out. `search.py` asks for one step at a time, and gets plain data."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.discovery import candidates, decision, fits, sandbox, saved_weights, scripts, side_settings, zoos
from torchferry.discovery.building import Builder, describe_failure
from torchferry.discovery.fits import Fit, Fitter, Outcome
from torchferry.discovery.layouts import Layout
from torchferry.discovery.other_values import OtherValues
from torchferry.discovery.recipes import ArgumentPath, Value
from torchferry.discovery.search import Job, Report
from torchferry.discovery.seeds import Repo, Seeder
from torchferry.discovery.settings import Settings
from torchferry.discovery.solver import Solver
from torchferry.discovery.source_tree import Definition, SourceTree
from torchferry.discovery.trials import Trials
from torchferry.options.model import ModelOptions
from torchferry.sources.models import checkpoints, import_roots, loading, shards
from torchferry.sources.models.hubs import HUBS


@dataclass
class _Candidate:
    """A constructor of the repo or a family of a zoo, to be compared with one reading of the checkpoint."""

    label: str
    saved: Layout
    #: The MODEL strings that it stands for.
    models: list[str]
    definition: Definition | None = None
    #: It is made when the candidate has been imported.
    fitter: Fitter | None = None


class _LacksArgument(Exception):
    """A candidate is not the model that the user has in mind, as it does not take their --arg."""


class Session:
    """Making one reads the checkpoint and the repo, and runs none of their code."""

    def __init__(self, scratch: Path, compat: Compat) -> None:
        job: Job = pickle.loads((scratch / Job.FILE_NAME).read_bytes())
        self._job = job
        self._compat = compat
        self._content = shards.load(job.checkpoint, trust=False)
        self._readings = saved_weights.readings(self._content, job.checkpoint, job.weights_key, job.ignored)
        self._tree = SourceTree(job.repo)
        settings = Settings(self._tree, job.checkpoint, saved_weights.stored_settings(self._content))
        self._repo = Repo(self._tree, settings, OtherValues(self._tree, settings), job.arguments)
        self._work_on_import = functools.cache(lambda file: scripts.work_on_import(file, self._tree))
        self._imports = _Imports(job.paths)
        self._trials = Trials(compat, self._load_weights, self._imports.activate, job.example)
        self._fits: list[Fit] = []
        #: The file that the user named, with all that it imports, has run in the parent already. No other has.
        self._may_run_scripts = job.model is not None
        self._rounds = [found for found in self._find_candidates() if found]
        sandbox.enter(scratch, job.memory, self._work_in)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._imports.close()

    def plan(self) -> dict[str, Any]:
        """The labels of the candidates, in rounds. A round is needed only if none before it has a fit."""
        rounds = [[candidate.label for candidate in found] for found in self._rounds]
        return {
            "rounds": rounds,
            "is_complete": self._tree.is_complete,
            "unreadable": self._tree.unreadable,
            "unreadable_configs": {str(path): reason for path, reason in self._repo.settings.unreadable.items()},
        }

    def screen(self, round_index: int, index: int) -> dict[str, Any]:
        """Tries a candidate with the arguments that the repo gives it."""
        candidate = self._rounds[round_index][index]
        if candidate.models[0].partition(":")[0] in HUBS:
            return self._report(candidate, lambda: self._outcomes_in_zoo(candidate))
        return self._report(candidate, lambda: [self._fitter(candidate).screen()])

    def solve(self, round_index: int, index: int) -> dict[str, Any]:
        """Searches for arguments with which a candidate fits."""
        candidate = self._rounds[round_index][index]
        known = next((fit for fit in self._fits if fit.build.distance == (0, 0)), None)
        if candidate.fitter is None:  # an earlier process has screened it
            self.screen(round_index, index)
        return self._report(candidate, lambda: [self._fitter(candidate).solve(known)])

    def _report(self, candidate: _Candidate, search: Callable[[], list[Outcome]]) -> dict[str, Any]:
        is_class = candidate.definition is not None and isinstance(candidate.definition.node, ast.ClassDef)
        report = Report(candidate.label, is_class)
        try:
            outcomes = search()
        except _LacksArgument as error:
            report.differences = str(error)
        except (Exception, SystemExit) as error:
            report.problem = describe_failure(error)
        else:
            self._add_outcomes(outcomes, report)
            report.is_solvable = candidate.fitter is not None and not report.fits
        return dataclasses.asdict(report)

    def _add_outcomes(self, outcomes: Sequence[Outcome], report: Report) -> None:
        found = [fit for outcome in outcomes for fit in outcome.fits if self._uses_given_arguments(fit)]
        nearest = min((outcome.nearest for outcome in outcomes), key=lambda build: build.distance)
        report.label = nearest.recipe.model
        report.fits = bool(found)
        report.distance = nearest.distance[0]
        report.problem = nearest.error
        if nearest.misfit is not None and not found:
            report.differences = nearest.misfit.describe() or "it fits, but has no use for an --arg"
        if found and report.is_class and nearest.distance == (0, 0):
            # If running it ends the process, it is this candidate that is passed over.
            first = min(found, key=lambda fit: (fit.contradictions, fit.where is None))
            self._trials.run(first.build.recipe, first.solver.builder)
        self._fits += found

    def decide(self) -> dict[str, Any]:
        try:
            decided = decision.decide(self._fits, self._trials)
        except decision.Undecided as undecided:
            return {"undecided": str(undecided), "choices": list(map(dataclasses.asdict, undecided.choices))}
        definitions = {candidate.label: candidate.definition for found in self._rounds for candidate in found}
        definition = definitions.get(decided.choice.model)
        if definition is not None:
            decided.warnings += side_settings.warnings(definition, self._tree)
        return dataclasses.asdict(decided)

    def _find_candidates(self) -> list[list[_Candidate]]:
        layouts = [reading.layout for reading in self._readings]
        if self._job.model is not None:
            return [[_Candidate(self._job.model, saved, [self._job.model], self._named())] for saved in layouts]
        if self._job.repo is None:
            return [[_Candidate(name, saved, own) for name, own in zoos.families(saved).items()] for saved in layouts]
        complete = []
        partial = []
        for saved in layouts:
            found = candidates.find(self._tree, saved)
            complete.append([self._in_repo(definition, saved) for definition in found.complete])
            partial += [self._in_repo(definition, saved) for definition in found.partial]
        return [*complete, partial]

    def _in_repo(self, definition: Definition, saved: Layout) -> _Candidate:
        model = f"{self._tree.as_typed(definition.file.path)}:{definition.node.name}"
        return _Candidate(model, saved, [model], definition)

    def _named(self) -> Definition | None:
        """The definition of the MODEL that the user named, if it is in the repo."""
        location, _, name = str(self._job.model).rpartition(":")
        if not location.endswith(".py"):
            location = str(self._tree.root.joinpath(*location.split("."))) + ".py"
        file = self._tree.files.get(Path(location).resolve())
        return Definition(file, file.definitions[name]) if file and name in file.definitions else None

    def _work_in(self, path: Path) -> str | None:
        file = self._tree.files.get(path)
        return self._work_on_import(file) if file and not self._may_run_scripts else None

    def _fitter(self, candidate: _Candidate) -> Fitter:
        [model] = candidate.models
        self._imports.activate(model)
        if candidate.fitter is not None:
            return candidate.fitter
        file = candidate.definition.file if candidate.definition else None
        if file is not None and self._job.model is None:
            sandbox.check_not_a_script(self._work_in(file.path))
        with sandbox.step(sandbox.IMPORT_SECONDS), self._compat.loading():
            constructor = self._imports.constructor(model)
            self._may_run_scripts = False
            seeder = Seeder(self._repo, constructor, candidate.definition, self._imports.folders)
            seeds = seeder.seeds()
        names = {parameter.name for parameter in seeder.parameters}
        unknown = [path[0] for path in seeds[0].options if path[0] not in names]
        if unknown and self._job.model is None:
            raise _LacksArgument(f"it has no argument '{unknown[0]}'")

        def choices(path: ArgumentPath, value: Value) -> list[Value]:
            stated = [other for seed in seeds for other in seed.options.get(path, [])]
            return self._repo.other_values.choices(path[-1], value, stated, file)

        candidate.fitter = Fitter(model, seeds, Solver(Builder(constructor, candidate.saved, self._compat), choices))
        return candidate.fitter

    def _outcomes_in_zoo(self, candidate: _Candidate) -> list[Outcome]:
        outcomes = []
        for model in candidate.models:
            solver = Solver(Builder(zoos.constructor(model), candidate.saved, self._compat), lambda *_: [])
            outcomes.append(fits.find_in_zoo(model, zoos.seed(model, candidate.saved, self._job.arguments), solver))
        if not self._fits and not any(outcome.nearest.misfit for outcome in outcomes):
            # To show the user what differs, the one that got furthest is built in full.
            furthest = max(outcomes, key=lambda outcome: len(outcome.nearest.made)).nearest.recipe
            builder = Builder(zoos.constructor(furthest.model), candidate.saved, self._compat)
            outcomes.append(Outcome([], builder.build(furthest)))
        return outcomes

    def _uses_given_arguments(self, fit: Fit) -> bool:
        """A config object takes any --arg, and may do nothing with it."""
        if self._job.model is not None or self._job.repo is None:
            return True
        recipe = fit.build.recipe
        used = [path for path in fit.build.arguments if recipe.values[path].source == "user"]
        return all(any(f".{'.'.join(path)}".endswith(f".{name}") for path in used) for name in self._job.arguments)

    def _load_weights(self, model: torch.nn.Module) -> None:
        job = self._job
        checkpoints.load_content(model, self._content, job.checkpoint, Diagnostics(), job.weights_key, job.ignored)


class _Imports:
    """Keeps one set of import folders in force at a time, and each set's modules for when it is needed again."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.folders: tuple[Path, ...] = ()
        self._paths = paths
        self._stack = contextlib.ExitStack()
        self._modules: dict[tuple[Path, ...], dict[str, Any]] = {}
        self._folders_of = functools.cache(lambda model: tuple(loading.import_folders(self._options(model))))

    def activate(self, model: str) -> None:
        folders = self._folders_of(model)
        if folders == self.folders:
            return
        before = dict(sys.modules)
        self._stack.close()
        self._modules[self.folders] = {name: module for name, module in before.items() if name not in sys.modules}
        self._stack.enter_context(import_roots.importable(folders))
        sys.modules.update(self._modules.get(folders, {}))
        self.folders = folders

    def close(self) -> None:
        self._stack.close()

    def constructor(self, model: str) -> Callable[..., Any]:
        self.activate(model)
        return loading.import_object(self._options(model), "model")

    def _options(self, model: str) -> ModelOptions:
        return ModelOptions(model=model, paths=self._paths)
