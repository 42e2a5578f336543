"""Reads a jobs file, and finds all that is wrong with it before any work is done.

    [defaults]                      [[job]]
    dynamic = "auto"                model = "timm:resnet18"
                                    to = ["onnx", "tflite"]
                                    output = "out/resnet18{suffix}"

This is two jobs. A file that a job names may be missing: that is no fault of the jobs file, and only that job fails.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchferry.core.errors import UsageError, suggest
from torchferry.jobs.batch import values
from torchferry.jobs.batch.job import WRITTEN, Job, file_of_input
from torchferry.jobs.reporting import check_report_name
from torchferry.options import parsers
from torchferry.options.declaration import options_of
from torchferry.options.groups import QuantizationOptions, Request

#: The keywords for which a list makes one job of each value.
_VARYING = ("to", "opset", "precision")
_PLACEHOLDER = re.compile(r"\{(\w*)\}")


class Problems:
    """Collects the errors of a jobs file, so that the user sees them all at once."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.lines: list[str] = []

    def add(self, place: str, error: UsageError) -> None:
        line = " ".join(filter(None, [f"{place}:", error.message, error.hint]))
        if line not in self.lines:
            self.lines.append(line)

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        """A UsageError ends the block, and is added."""
        try:
            yield
        except UsageError as error:
            self.add(place, error)

    def raise_if_any(self) -> None:
        if self.lines:
            count = "an error" if len(self.lines) == 1 else f"{len(self.lines)} errors"
            listed = "".join(f"\n  {line}" for line in self.lines)
            raise UsageError(f"{self._file} has {count}, so nothing was converted.{listed}")


def read(file: Path, problems: Problems) -> list[Job]:
    """Returns the jobs, as far as they can be made out. This imports nothing heavy."""
    document = _parse(file)
    for key in document:
        if key not in ("defaults", "job"):
            hint = "Put it under [defaults]." if key in values.OPTIONS else suggest(key, ("defaults", "job"))
            problems.add("the top", UsageError(f"There is no table '{key}'.", hint=hint))
    defaults = _read_table(document.get("defaults", {}), "[defaults]", problems)
    tables = document.get("job", [])
    if not isinstance(tables, list) or not tables:
        problems.add("the top", UsageError("There is no job.", hint="Begin each with [[job]], in double brackets."))
        return []

    absolute = file.parent.resolve() / file.name
    jobs = []
    for number, table in enumerate(tables, 1):
        place = f"job {number}"
        own = _read_table(table, place, problems)
        keywords = defaults | own
        missing = [key for key in ("model", "output") if values.keyword_of(key) not in keywords]
        for key in missing:
            problems.add(place, UsageError(f"`{key}` is missing."))
        wrong = {keyword for keyword, value in keywords.items() if value is None}
        if missing or wrong & {"model", "path", "for_", *_VARYING}:
            continue  # What it would write is unknown.
        valid = {keyword: value for keyword, value in keywords.items() if keyword not in wrong}
        jobs += _expand(absolute, number, valid, inherited=defaults.keys() - own.keys(), problems=problems)
    return jobs


def _parse(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{file} is not UTF-8 text, as TOML must be.", hint="Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        hint = None
        if re.search(r"'\\'|hex value", str(error)):
            hint = "Write a path with / or in single quotes, as a backslash within double quotes is an escape."
        raise UsageError(f"{file} is not TOML. {error}.", hint=hint) from error


def _read_table(table: Any, place: str, problems: Problems) -> dict[str, Any]:
    """A keyword whose value is wrong gets None. Those of `_VARYING` get a list."""
    if not isinstance(table, dict):
        problems.add(place, UsageError(f"It must be a table, not {table!r}."))
        return {}
    keywords: dict[str, Any] = {}
    for key, value in table.items():
        keyword = values.keyword_of(key)
        keywords[keyword] = None
        with problems.at(place):
            if key not in _VARYING:
                keywords[keyword] = values.read(key, value)
            elif value == []:
                raise UsageError(f"`{key}` is an empty list.")
            else:
                keywords[keyword] = [values.read(key, each) for each in values.as_list(value)]
    return keywords


def _expand(file: Path, table: int, keywords: dict[str, Any], inherited: set[str], problems: Problems) -> list[Job]:
    """Makes a job of each combination."""
    timeout = keywords.pop("timeout", None)
    depends_on = keywords.pop("depends_on", ())
    varying = {keyword: keywords[keyword] for keyword in _VARYING if keyword in keywords}
    jobs = []
    for combination in itertools.product(*varying.values()):
        job = Job(file, table, keywords | dict(zip(varying, combination)), timeout, depends_on)
        with problems.at(f"job {table}"):
            _fill_placeholders(job)
            # An option for some of the combinations, or for some of the tables, is no error in the others.
            is_shared = "opset" in inherited or len(varying.get("to", ())) > 1
            drops_opset = "opset" in varying and is_shared and not _takes_opset(job)
            if drops_opset:
                del job.keywords["opset"]
            for keyword in _unused_by(job.keywords.get("precision")):
                if keyword in inherited or len(varying.get("precision", ())) > 1:
                    job.keywords.pop(keyword, None)
            # Several opsets are one job for a target that has none, unless `output` tells them apart.
            if not (drops_opset and job in jobs):
                jobs.append(job)
    return jobs


def _takes_opset(job: Job) -> bool:
    return "opset" in job.target.options and "for_" not in job.keywords


def _unused_by(precision: str | None) -> list[str]:
    """The options of quantization, if the precision is none."""
    if precision not in (None, "fp32"):
        return []
    return [keyword for keyword in options_of(QuantizationOptions) if keyword != "precision"]


def _fill_placeholders(job: Job) -> None:
    target = job.target
    texts = {
        "to": target.name,
        "opset": job.keywords.get("opset"),
        "precision": job.keywords.get("precision", "fp32"),
        "suffix": target.suffix or next(iter(target.output_endings), ""),
    }

    def text_for(match: re.Match[str]) -> str:
        if match[1] not in texts:
            raise UsageError(f"There is no placeholder {match[0]}.", hint=suggest(match[1], texts))
        if texts[match[1]] is None:
            raise UsageError(f"A path has {match[0]}, and the job has no `{match[1]}`.")
        return str(texts[match[1]])

    for keyword in WRITTEN:
        if keyword in job.keywords:
            job.keywords[keyword] = Path(_PLACEHOLDER.sub(text_for, str(job.keywords[keyword])))


def check_combinations(jobs: Sequence[Job], problems: Problems) -> None:
    """Finds the options that a target does not take, and the like. This imports the targets, which takes a second."""
    from torchferry.jobs import convert_generator
    from torchferry.pipeline.context import check_target
    from torchferry.sources.inputs.images import ImagePreprocessing

    for job in jobs:
        place = f"job {job.table}"
        with problems.at(place):
            ImagePreprocessing.of(job.keywords.get("image"))
        with problems.at(place):
            check_report_name(job.page)
        for text in job.keywords.get("inputs", ()):
            if file_of_input(text) is None:
                with problems.at(place), contextlib.chdir(job.folder):
                    parsers.inputs([text])
        request = _request_without_files(job)
        with problems.at(place):
            if request.output.generate:
                convert_generator.check_options(request)
            check_target(request, Path())


def _request_without_files(job: Job) -> Request:
    """A missing calibration folder is to fail only its own job, so it is left out where it would be listed."""
    keywords = job.keywords | {"path": job.output, "to": job.target.name}
    if not _unused_by(job.keywords.get("precision")):
        keywords.pop("calibration", None)
    return Request.from_keywords(**keywords)
