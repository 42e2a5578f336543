"""Loads the pages' templates, which lie beside this file. `head.html` is what they have in common."""

from __future__ import annotations

import jinja2


def environment() -> jinja2.Environment:
    """Everything that a template is given is escaped."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("torchferry.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
