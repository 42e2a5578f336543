"""Lists the arguments with which a repo itself would call a constructor. The solver starts from these.

There is a seed for each call in the repo under each document of settings that bears on it, for each section of a
document that is written for the constructor (`network: {type: Net, width: 32}`), and for the constructor's defaults.
What the checkpoint stores goes over all of these, and what the user gave with --arg goes over that.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path
from typing import Any

from torchferry.discovery.other_values import OtherValues, first_guess
from torchferry.discovery.parameters import parameters_of
from torchferry.discovery.recipes import CONFIG_CLASS, ArgumentPath, Code, Recipe, Value, as_data, distinct
from torchferry.discovery.settings import CONFIG_NAME, Document, Fields, Settings, is_filled_with, is_section
from torchferry.discovery.source_tree import CallSite, Definition, SourceTree, last_name
from torchferry.discovery.static_values import Evaluator, bound_arguments
from torchferry.discovery.stored_arguments import StoredArguments
from torchferry.options import parsers
from torchferry.sources import signatures
from torchferry.sources.models import import_roots

#: A repo may have a config file for each of hundreds of experiments.
_MAX_SEEDS = 400
#: How deep constructors may be nested, as in `Detector(Backbone(Config()))`.
_MAX_NESTING = 2
#: The keys under which config libraries name the class that a section is for.
_CLASS_KEYS = ("type", "name", "_target_", "target", "class_path", "arch", "model")


@dataclass
class Seed:
    """The values that one place in the repo gives to the arguments. Of several for one argument, any may be meant."""

    #: A file and a line. It is None for the constructor's defaults, which no place in the repo vouches for.
    where: str | None
    options: Fields = field(default_factory=dict)
    makers: dict[ArgumentPath, str] = field(default_factory=dict)
    #: The line that calls the constructor, if one does. `where` may be a config or a command whose settings it reads.
    call: str | None = None

    def recipe(self, model: str) -> Recipe:
        return Recipe(model, {path: values[0] for path, values in self.options.items()}, self.makers)

    @property
    def text(self) -> str:
        return repr({path: [value.text for value in values] for path, values in self.options.items()})


@dataclass
class Repo:
    """What is known of the repo, without running it, and the arguments that the user has fixed."""

    tree: SourceTree
    settings: Settings
    other_values: OtherValues
    given: Mapping[str, Any]


class Seeder:
    """Makes the seeds of one constructor, whose file has been imported from `folders`."""

    def __init__(
        self, repo: Repo, constructor: Callable[..., Any], definition: Definition | None, folders: Sequence[Path]
    ) -> None:
        self._repo = repo
        self._constructor = constructor
        self._definition = definition
        self._folders = folders
        self._sites = repo.tree.calls_of(definition) if definition else []
        self.parameters = parameters_of(constructor, definition, self._sites)
        self._use(Document())
        self._stored = StoredArguments(repo.tree, repo.settings, self.parameters, self._sites, self._evaluator)

    def seeds(self) -> list[Seed]:
        sites = self._sites
        seeds = [seed for site in sites for seed in self._under_each_document(site)]
        seeds += self._from_sections()
        # Many a `cfg=None` is required all the same, and is passed in a way that cannot be followed.
        takes_config = any(CONFIG_NAME.fullmatch(parameter.name) for parameter in self.parameters)
        if not sites or (takes_config and not any(seed.makers for seed in seeds)):
            seeds += self._under_each_document(None)
        self._use(Document())
        defaults = self._seed(None, None, by_name=False)
        if self._definition is not None and not sites and not isinstance(self._constructor, type):
            # A function that nothing in the repo calls is there for its users to call.
            defaults.where = f"{self._definition.file.label}:{self._definition.node.lineno}"
        seeds = [*seeds[:_MAX_SEEDS], defaults]
        # Of two equal seeds, the one that has a place in the repo is kept.
        by_text: dict[str, Seed] = {}
        for seed in sorted(seeds, key=lambda seed: seed.where is None):
            by_text.setdefault(seed.text, seed)
        return list(by_text.values())

    def _use(self, document: Document) -> None:
        self._document = document
        self._evaluator = Evaluator(self._repo.tree, self._repo.settings, document, self._importable_name)

    def _importable_name(self, definition: Definition) -> str | None:
        path = definition.file.path
        module = import_roots.dotted_name(path, self._folders)
        if any(map(path.is_relative_to, self._folders)) and all(map(str.isidentifier, module.split("."))):
            return f"{module}.{definition.node.name}"
        return None

    def _under_each_document(self, site: CallSite | None) -> list[Seed]:
        """Without a call, as for a class that is found through a registry, settings are matched by name."""
        self._use(Document())
        plain = self._seed(site, site.scope.where(site.call) if site else None, by_name=site is None)
        if site is None:
            places = [value.where for values in plain.options.values() for value in values if value.source == "repo"]
            plain.where = next(iter(places), None)
        names = self._evaluator.names_read
        if site is None and not plain.makers:  # sections are matched more strictly
            return [plain]
        seeds = []
        for document in self._repo.settings.documents:
            if names.isdisjoint(name for path in document.fields for name in path):
                continue
            self._use(document)
            seed = self._seed(site, document.where, by_name=site is None)
            if seed.text != plain.text:
                seeds.append(seed)
                if not document.is_optional:
                    plain.where = None
        return [plain, *seeds]

    def _from_sections(self) -> Iterator[Seed]:
        names = {parameter.name for parameter in self.parameters}
        for document in self._repo.settings.documents:
            shared = {}
            for section, own in document.sections().items():
                is_named = self._is_named_at(document, section)
                is_filled = is_filled_with(own, names)
                is_for_another = not is_named and own.intersection(_CLASS_KEYS[:1])
                if own & names and (is_named or is_filled) and not is_for_another:
                    shared[section] = len(own & names)
            # A root that says `model: net` may have a `stride` of its own, beside the section for the model.
            for section, count in shared.items():
                if count == max(shared.values()):
                    self._use(Document())
                    yield self._seed(None, document.where, by_name=False, section=document.under(section))

    def _is_named_at(self, document: Document, section: ArgumentPath) -> bool:
        """Whether the section, or its parent as in `{target: Net, params: {...}}`, names the constructor."""
        name = self._constructor.__name__.lower()
        paths = [(*parent, key) for parent in (section, section[:-1]) for key in _CLASS_KEYS]
        mentions = [str(value.data) for path in paths for value in document.fields.get(path, [])]
        return any(mention.rpartition(".")[2].lower() == name for mention in (*mentions, *section[-1:]))

    def _seed(self, site: CallSite | None, where: str | None, by_name: bool, section: Fields | None = None) -> Seed:
        seed = Seed(where)
        if site is not None:
            seed.call = site.scope.where(site.call)
        self._bind(seed, (), self.parameters, site, by_name, section or {})
        self._apply_given(seed)
        return seed

    def _bind(
        self,
        seed: Seed,
        parent: ArgumentPath,
        parameters: Sequence[Parameter],
        site: CallSite | None,
        by_name: bool,
        section: Fields,
    ) -> None:
        """Adds the arguments of one call to the seed, under `parent`."""
        passed = {}
        if site is not None:
            passed = bound_arguments(site.call, [parameter.name for parameter in signatures.positional(parameters)])
            section, by_name = self._unpacked(site)
        if by_name:
            # A document's other sections may use the same names for other things.
            names = {parameter.name for parameter in parameters}
            self._evaluator.names_read |= names
            section = self._document.best_section(names) | section
        for parameter in parameters:
            path = (*parent, parameter.name)
            own = {inner[1:]: values for inner, values in section.items() if inner[0] == parameter.name}
            if own and () not in own:
                self._add_config(seed, path, own)
                continue
            values = own.get((), [])
            if site is not None and parameter.name in passed:
                if self._bind_nested(seed, path, passed[parameter.name], site):
                    continue
                values = self._evaluator.values(passed[parameter.name], site.scope)
            is_open = by_name or parameter.name in passed or parameter.default is Parameter.empty
            if not values and is_open:
                if self._bind_config(seed, path, parameter):
                    continue
                values = self._repo.settings.defaults.lookup((parameter.name,))
                if not by_name:
                    values = self._evaluator.setting((parameter.name,))
            self._add_argument(seed, path, parameter, values)

    def _unpacked(self, site: CallSite) -> tuple[Fields, bool]:
        """The fields of a call's `**mapping`, and whether there is one that is not known."""
        document = Document()
        has_unknown = False
        for keyword in site.call.keywords:
            if keyword.arg is not None:
                continue
            mappings = [value for value in self._evaluator.values(keyword.value, site.scope) if is_section(value.data)]
            is_passed_on = bool(site.scope.function and site.scope.function.args.kwarg)
            has_unknown |= not mappings and not is_passed_on
            for mapping in mappings:
                for name, data in mapping.data.items():
                    document.fields.setdefault((name,), []).append(Value(data, mapping.source, mapping.where))
            for name, values in self._evaluator.extra_keywords(keyword.value, site.scope):
                document.fields.setdefault((name,), []).extend(values)
        return document.fields, has_unknown

    def _bind_nested(self, seed: Seed, path: ArgumentPath, node: ast.expr, site: CallSite) -> bool:
        """Binds an argument that is an object of one of the repo's classes. Returns whether it is one."""
        if len(path) > _MAX_NESTING:
            return False
        for origin, scope in [(node, site.scope), *self._evaluator.origins(node, site.scope)]:
            target = self._repo.tree.resolve(origin.func, scope.file) if isinstance(origin, ast.Call) else None
            if not isinstance(origin, ast.Call) or not isinstance(target, Definition):
                continue
            name = self._importable_name(target)
            if name and _is_built_from_arguments(target, self._repo.tree):
                try:
                    maker = parsers.arguments([f"maker:={name}"])["maker"]
                    parameters = parameters_of(maker, target, [CallSite(origin, scope)])
                except Exception:  # its file may not import, and then the argument is unknown
                    continue
                seed.makers[path] = name
                self._bind(seed, path, parameters, CallSite(origin, scope), False, {})
                return True
        return False

    def _bind_config(self, seed: Seed, path: ArgumentPath, parameter: Parameter) -> bool:
        """Binds a parameter that takes a config object. Returns whether it is one."""
        if parameter.name in self._repo.given or not CONFIG_NAME.fullmatch(parameter.name):
            return False
        names = self._names_read_from(parameter.name)
        if not names:
            return False
        self._evaluator.names_read |= names
        self._add_config(seed, path, self._repo.settings.config_object(names, self._document))
        return True

    def _names_read_from(self, parameter: str) -> set[str]:
        """The fields that the constructor's file reads from a variable of this name, or else that any file reads."""
        files = [self._definition.file] if self._definition else []
        for group in (files, self._repo.tree.files.values()):
            accesses = [
                node for file in group for node, _ in file.nodes if isinstance(node, ast.Attribute | ast.Subscript)
            ]
            names = {last_name(node) for node in accesses if last_name(node.value) == parameter} - {""}
            if names:
                return names
        return set()

    def _add_config(self, seed: Seed, path: ArgumentPath, fields: Fields) -> None:
        seed.makers[path] = CONFIG_CLASS
        for inner, values in fields.items():
            seed.options[(*path, *inner)] = self._repo.settings.stored.lookup(inner) or values

    def _add_argument(self, seed: Seed, path: ArgumentPath, parameter: Parameter, values: list[Value]) -> None:
        defaults = []
        if parameter.default is not Parameter.empty:
            defaults = [Value(_default_data(parameter.default), "default")]
        values = self._stored.values(path, values or defaults)
        configs = [value for value in values if is_section(value.data) and value.source != "default"]
        if not CONFIG_NAME.fullmatch(parameter.name):
            configs = []
        if len(configs) == 1:
            document = Document()
            document.add((), configs[0].data, configs[0].source, configs[0].where or "")
            self._add_config(seed, path, document.fields)
            return
        if configs and self._bind_config(seed, path, parameter):  # each is a document too, and gets its own seed
            return
        files = self._repo.other_values.files_for(parameter.name, values)
        seed.options[path] = distinct(files or values) or [Value(first_guess(parameter.name), "guess")]

    def _apply_given(self, seed: Seed) -> None:
        """`--arg heads=4` sets a parameter, or else a field of a config object, as `--arg cfg.model.heads=4` does."""
        for name, data in self._repo.given.items():
            ending = tuple(name.split("."))
            paths = [path for path in (*seed.options, *seed.makers) if path[-len(ending) :] == ending]
            if ending in paths:
                paths = [ending]
            if not paths:
                configs = [path for path, maker in seed.makers.items() if maker == CONFIG_CLASS]
                paths = [(*configs[0], *ending)] if configs and ending[:1] not in configs else [ending]
            for path in paths:
                seed.options = {own: values for own, values in seed.options.items() if own[: len(path)] != path}
                seed.makers = {own: maker for own, maker in seed.makers.items() if own[: len(path)] != path}
                seed.options[path] = [Value(data, "user")]


def _is_built_from_arguments(definition: Definition, tree: SourceTree) -> bool:
    """Whether it is a class, or a function that returns an object of one. A dict with attributes is just a config."""
    if isinstance(definition.node, ast.ClassDef):
        return not any(re.search("dict|CN|CfgNode", last_name(base), re.IGNORECASE) for base in definition.node.bases)
    if CONFIG_NAME.fullmatch(definition.node.name):
        return False
    calls = [node for node in ast.walk(definition.node) if isinstance(node, ast.Call)]
    targets = [tree.resolve(call.func, definition.file) for call in calls]
    classes = [target.node for target in targets if isinstance(target, Definition)]
    return any(getattr(member, "name", "") == "forward" for cls in classes for member in cls.body)


def _default_data(default: Any) -> Any:
    """A default is never passed, so one that has no name may be shown as its `repr`."""
    try:
        return as_data(default)
    except ValueError:
        return Code(repr(default))
