"""One conversion of a batch, and the share of the batch that one Dask task gets."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchferry.core import staging
from torchferry.jobs.batch import values
from torchferry.options.declaration import options_of
from torchferry.options.groups import OutputOptions, QuantizationOptions, Request, TargetOptions
from torchferry.options.model import ArgumentTexts
from torchferry.targets.selection import choose_target
from torchferry.targets.target import Target

#: The keywords that name something to write.
WRITTEN = [keyword for keyword, declared in options_of(OutputOptions).items() if declared.type is Path]
#: The keywords that a capture does not depend on. Jobs that agree in all the others share one.
_AFTER_CAPTURE = {*options_of(TargetOptions), *options_of(QuantizationOptions), *WRITTEN, "keep_unverified", "optimize"}
#: The keywords that take a MODEL, or a function in the same form.
_MODEL_STRINGS = ("model", "reference", "pre", "post")
#: An optional `NAME=`, and then a SPEC that ends in a suffix and is no text.
_FILE_SPEC = re.compile(r"(?:[\w./:-]+\s*=)?+\s*+(?!str:)(.*\.[a-zA-Z]\w*)\s*")


@dataclass
class Job:
    """One output, with all that is needed to make it. Dask sends it to a worker."""

    #: The jobs file. The path is absolute.
    file: Path
    #: Which `[[job]]` table it comes from, counting from 1.
    table: int
    #: The keywords of `convert`, as `values.read` gives them.
    keywords: dict[str, Any]
    timeout: float | None = None
    depends_on: Sequence[Path] = ()

    @property
    def folder(self) -> Path:
        """Relative paths start here."""
        return self.file.parent

    @property
    def output(self) -> Path:
        return self.folder / self.keywords["path"]

    @property
    def label(self) -> str:
        """Tells the job's own files from those of others, in every run. It depends only on the output."""
        return hashlib.sha256(os.fsencode(self.output)).hexdigest()[:16]

    @property
    def page(self) -> Path:
        """Where its report is. Every job has one, as a later batch may link to it without converting again."""
        return self.folder / self.keywords.get("report", self.in_record(".html"))

    def in_record(self, suffix: str) -> Path:
        return record_folder(self.file) / f"{self.label}{suffix}"

    @property
    def target(self) -> Target:
        return choose_target(TargetOptions(to=self.keywords.get("to"), for_=self.keywords.get("for_")), self.output)

    @property
    def target_text(self) -> str:
        """As in `onnx opset 11 int8`."""
        words = [self.keywords.get("for_") or self.target.name]
        if "opset" in self.keywords:
            words.append(f"opset {self.keywords['opset']}")
        if self.keywords.get("precision", "fp32") != "fp32":
            words.append(self.keywords["precision"])
        return " ".join(words)

    @property
    def capture_key(self) -> str:
        """Jobs with the same key share a capture."""
        return _as_text(self.without_target().keywords)

    def without_target(self) -> Job:
        """The part of the job that its capture depends on."""
        keywords = {keyword: value for keyword, value in self.keywords.items() if keyword not in _AFTER_CAPTURE}
        return replace(self, keywords=keywords)

    @property
    def settings(self) -> str:
        """A text that differs if any option does."""
        return _as_text({**self.keywords, "depends_on": self.depends_on, "folder": self.folder})

    def request(self) -> Request:
        """The current folder must be `folder`. What is opened after the model's code has run gets an absolute path."""
        keywords = dict(self.keywords)
        for keyword in _AFTER_CAPTURE:
            if isinstance(keywords.get(keyword), Path):
                keywords[keyword] = self.folder / keywords[keyword]
        return values.make_request(keywords)

    def written_paths(self) -> list[Path]:
        """The paths that its options name for writing. Side files lie beside these, or within."""
        return [self.folder / self.keywords[keyword] for keyword in WRITTEN if keyword in self.keywords]

    def named_inputs(self) -> list[Path]:
        """The paths that its options name for reading, whether they exist or not."""
        paths = list(self.depends_on)
        for keyword, value in self.keywords.items():
            if keyword not in WRITTEN:
                paths += [item for item in _leaves(value) if isinstance(item, Path)]
        texts = [self.keywords[keyword] for keyword in _MODEL_STRINGS if keyword in self.keywords]
        paths += [path for text in texts for path in _paths_in_model_string(text)]
        paths += filter(None, map(file_of_input, self.keywords.get("inputs", ())))
        # Only the model knows what its arguments mean.
        for argument in _leaves(self.keywords.get("args")):
            if isinstance(argument, str) and os.path.isfile(self.folder / argument):
                paths.append(Path(argument))
        return [self.folder / path for path in paths]

    def remove_leftovers(self) -> None:
        """Removes the staging folders of a process that was killed. The caller holds the job's lock."""
        for path in (*self.written_paths(), self.page, self.in_record(".json")):
            staging.remove_labeled(self.label, path)


@dataclass
class Assignment:
    """The jobs that share one capture, and how to run them."""

    #: By their positions in the batch.
    jobs: dict[int, Job]
    #: The name of this run of the batch.
    run: str
    #: The real paths of all that the batch writes.
    own_paths: frozenset[str]
    #: Whether the reports compare the layers, which takes time.
    compares_layers: bool
    #: Whether to pass on what the processes print.
    debug: bool
    #: How many targets are built at once, and how many threads each may use.
    targets_at_once: int = 1
    threads: int = 1


def record_folder(jobs_file: Path) -> Path:
    return jobs_file.with_name(f".{jobs_file.name}.record")


def file_of_input(text: str) -> Path | None:
    """The file in a value of `--input` that can only be meant as one, as in `x=photos/cat.jpg`."""
    match = _FILE_SPEC.fullmatch(text)
    if match is None:
        return None
    return Path(match[1])


def _paths_in_model_string(text: str) -> list[Path]:
    """The file or folder in `net.py:Net`, `hf:folder` or `net.pt`. There is none in `module:Net` or `timm:resnet18`."""
    location, _, name = text.rpartition(":")
    if text.startswith("hf:"):
        return [Path(os.path.expanduser(text.removeprefix("hf:")))]
    if location.lower().endswith(".py"):
        return [Path(location)]
    if location and all(part.isidentifier() for part in name.split(".")):
        return []
    return [Path(text)]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, ArgumentTexts):
        yield from (text.partition("=")[2] for text in value.texts)
    elif isinstance(value, dict):
        yield from _leaves(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _as_text(keywords: Mapping[str, Any]) -> str:
    """An option that is given its default counts as left out."""
    given = []
    for keyword, value in sorted(keywords.items()):
        if keyword not in values.OPTIONS or value != values.OPTIONS[keyword].default:
            given.append((keyword, value))
    return repr(given)
