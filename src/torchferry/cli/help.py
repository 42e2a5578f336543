"""Prints a command's options in sections, and ends with its examples."""

from __future__ import annotations

import textwrap
from typing import Any

import typer.core

#: A few options need no sections.
_FEWEST_FOR_SECTIONS = 13


class SectionedCommand(typer.core.TyperCommand):
    """Typer has sections only in its boxed output, where an example that is wrapped cannot be copied."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        if len(parameters) < _FEWEST_FOR_SECTIONS:
            super().format_options(ctx, formatter)
            return
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        others = []
        for parameter in parameters:
            record = parameter.get_help_record(ctx)
            section = getattr(parameter, "rich_help_panel", None)
            if record is None:
                continue
            if isinstance(parameter, typer.core.TyperArgument):
                sections["Arguments"].append(record)
            elif section:
                sections.setdefault(section, []).append(record)
            else:
                others.append(record)
        sections["Other options"] = others
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """The epilog holds examples, which are printed as they are written."""
        if self.epilog:
            formatter.write("\nExamples:\n")
            formatter.write(textwrap.indent(self.epilog, "  "))
