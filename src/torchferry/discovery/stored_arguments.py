"""Decides whether a setting in the checkpoint is the constructor's argument of the same name.

A checkpoint stores `args.scale`, and the constructor takes `scale`. What the repo does with the setting tells:

    Net(scale=args.scale)       it is the argument
    Net(); crop(args.scale)     it may be for something else, so it is only one more value that the argument may have
    Net()                       it is taken to be the argument, and the user is told that only its name says so
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter

from torchferry.discovery.recipes import ArgumentPath, Value
from torchferry.discovery.settings import CONFIG_NAME, Settings, is_filled_with
from torchferry.discovery.source_tree import CallSite, SourceTree, last_name
from torchferry.discovery.static_values import Evaluator, bound_arguments
from torchferry.sources import signatures


class StoredArguments:
    """The checkpoint's word on the arguments of one constructor, which `sites` call."""

    def __init__(
        self,
        tree: SourceTree,
        settings: Settings,
        parameters: Sequence[Parameter],
        sites: Sequence[CallSite],
        evaluator: Evaluator,
    ) -> None:
        self._tree = tree
        self._stored = settings.stored
        self._names = {parameter.name for parameter in parameters}
        self._positional = [parameter.name for parameter in signatures.positional(parameters)]
        self._sites = sites
        self._evaluator = evaluator

    def values(self, path: ArgumentPath, stated: list[Value]) -> list[Value]:
        """What an argument may have been, given the values that one place in the repo states for it."""
        name = path[-1]
        stored = self._stored.lookup((name,))
        is_read = any(value.source == "checkpoint" for value in stated)
        if not stored or (is_read and stated != stored):
            return stated
        if len(path) > 1:
            return stored
        passed = [self._passed(name, site) for site in self._sites]
        if any(value.source == "checkpoint" for values in passed for value in values or []):
            return stored
        by_name = [replace(value, is_by_name=True) for value in stored]
        if passed and None not in passed and name in self._settings_read:
            return stated + by_name
        return stored if self._is_among_arguments(name) else by_name

    def _passed(self, name: str, site: CallSite) -> list[Value] | None:
        """Empty if the call leaves the default, and None if it cannot be told what it passes."""
        arguments = bound_arguments(site.call, self._positional)
        if name in arguments:
            return self._evaluator.values(arguments[name], site.scope) or None
        return None if any(keyword.arg is None for keyword in site.call.keywords) else []

    def _is_among_arguments(self, name: str) -> bool:
        """Whether it is in a section that holds little but the arguments, as Lightning's `hyper_parameters` does."""
        return any(name in own and is_filled_with(own, self._names) for own in self._stored.sections().values())

    @functools.cached_property
    def _settings_read(self) -> set[str]:
        nodes = [node for file in self._tree.files.values() for node, _ in file.nodes]
        reads = [node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)]
        # Lightning's `self.hparams` are the constructor's arguments.
        reads = [node for node in reads if last_name(node.value) != "hparams"]
        return {last_name(node) for node in reads if CONFIG_NAME.fullmatch(last_name(node.value))}
