"""The summary and the errors, for a person at a terminal."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from torchferry.core.errors import ConversionError, list_briefly
from torchferry.core.evidence import LargestError
from torchferry.core.interface import Port, describe_shape
from torchferry.core.job_results import Contents, Diagnosis, Item, Review, Runs, Timings
from torchferry.core.result import Result
from torchferry.core.staging import size_of
from torchferry.report.wording import largest_error_text, port_text, size_text, validity


def console(stream: IO[str]) -> Console:
    """Names from the user's model are printed as they are, never as markup."""
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 10_000)


@contextlib.contextmanager
def progress(screen: Console) -> Iterator[Callable[..., None]]:
    """Gives a function that takes a stage, and perhaps how much of how much is done."""
    if not screen.is_terminal:
        yield lambda stage, done=0, total=None: screen.print(
            f"{stage} {done + 1} of {total}..." if total else f"{stage}..."
        )
        return
    columns = SpinnerColumn(), TextColumn("{task.description}..."), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=screen, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda stage, done=0, total=None: bar.update(task, description=stage, completed=done, total=total)


@functools.singledispatch
def show(outcome: object, screen: Console) -> None:
    raise NotImplementedError


def show_result(result: Result, largest_error: LargestError | None, screen: Console) -> None:
    verdict = Text("Verified", "bold green") if result.verified else Text("Not verified", "bold yellow")
    size = sum(size_of(Path(file)) for file in result.files)
    screen.print(
        verdict + Text(f": {', '.join(result.files)} ({size_text(size)}, {result.seconds:.1f} s)", "default not bold")
    )
    rows = {
        "inputs": list(map(port_text, result.inputs)),
        "outputs": list(map(port_text, result.outputs)),
        "valid for": validity(result.inputs, result.valid_for),
        "largest error": _largest_error(result, largest_error),
        "notes": result.notes,
        "repairs": result.repairs,
        "warnings": result.warnings,
    }
    _table(screen, rows)


def _table(screen: Console, rows: Mapping[str, Sequence[str | Text]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for title, lines in rows.items():
        for index, line in enumerate(lines):
            styled = Text(line, "yellow" if title == "warnings" else "") if isinstance(line, str) else line
            table.add_row(Text("" if index else f"  {title}"), styled)
    if screen.is_terminal:
        screen.print(table)
        return
    with screen.capture() as captured:
        screen.print(table)
    screen.print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@show.register
def _runs(outcome: Runs, screen: Console) -> None:
    for run in outcome.runs:
        if run["input"]:
            screen.print(run["input"], style="bold")
        rows: dict[str, list[str | Text]] = {"outputs": [], "top classes": [], "saved": [*run["files"]]}
        for output in run["outputs"]:
            span = "" if output["lowest"] is None else f", from {output['lowest']:.4g} to {output['highest']:.4g}"
            rows["outputs"].append(
                port_text(Port(name=output["name"], shape=[*output["shape"]], dtype=output["dtype"])) + span
            )
            rows["top classes"] += [
                f"{each['score']:6.1%}  {each['index']}  {each['label'] or ''}"
                for row in output["classes"]
                for each in row
            ]
        _table(screen, rows | {"failed": [Text(run["error"], "red")] if run["error"] else []})
    if len(outcome.runs) > 1:
        screen.print(f"{sum(not run['error'] for run in outcome.runs)} of {len(outcome.runs)} files ran.")
    for note in outcome.notes:
        screen.print(note, soft_wrap=True)


@show.register
def _timings(outcome: Timings, screen: Console) -> None:
    screen.print(f"{', '.join(map(port_text, outcome.inputs))}; threads: {outcome.threads}", soft_wrap=True)
    table = Table("", "runtime", "median", "spread", "ratio", "peak memory", "costliest operators", box=None)
    for each in outcome.timings:
        figures = f"{each['median'] * 1000:.3g} ms", f"{each['spread']:.1%}", f"{each['ratio']:.2f}"
        costs = ", ".join(f"{name} {share:.0%}" for name, share in each["operators"].items())
        table.add_row(
            each["name"],
            each["runtime"],
            *figures,
            size_text(each["peak_memory"] or 0) * bool(each["peak_memory"]),
            costs,
        )
    screen.print(table)


@show.register
def _contents(contents: Contents, screen: Console) -> None:
    kind, stored = (
        f"{contents.target}, opset {contents.opset}" if contents.opset else contents.target,
        contents.metadata or {},
    )
    screen.print(Text(contents.file, "bold") + Text(f" ({kind}, {size_text(contents.size)})", "not bold"))
    counts = ", ".join(f"{count} {name}" for name, count in contents.operators.items())
    rows = {
        "inputs": list(map(port_text, contents.inputs)),
        "outputs": list(map(port_text, contents.outputs)),
        "parameters": [f"{contents.parameters:,}"],
        "operators": [f"{sum(contents.operators.values())}: {counts}"],
        "verified": ["yes" if stored.get("verified") else "no"] if stored else [],
        "precision": [f"{name}: {value}" for name, value in stored.get("precision", {}).items()],
        "valid for": [limit["text"] for limit in stored.get("valid_for", [])],
        "images": [f"{name}: {value}" for name, value in stored.get("image", {}).items()],
        "classes": [list_briefly(stored["labels"], 3)] if "labels" in stored else [],
    }
    _table(screen, rows)
    for node in contents.nodes:
        inputs, outputs = (", ".join(map(_shape, node[end])) for end in ("inputs", "outputs"))
        line = Text.assemble((node["op_type"], "bold"), f" {node['name']}  ({inputs}) -> {outputs}")
        screen.print(line + Text(f"  {node['where']}" if node["where"] else "", "dim"), soft_wrap=True)


@show.register
def _diagnosis(diagnosis: Diagnosis, screen: Console) -> None:
    def lines(items: Sequence[Item], colour: str = "yellow") -> list[Text]:
        return [
            Text.assemble(
                (item["name"], "green" if item["works"] else colour),
                f": {item['detail']}",
                (f"\n  {item['fix']}" if item["fix"] else "", "bold"),
            )
            for item in items
        ]

    screen.print(diagnosis.python, soft_wrap=True)
    opsets = [f"{min(diagnosis.opsets)} to {max(diagnosis.opsets)}" if diagnosis.opsets else "none"]
    rows: dict[str, Sequence[str | Text]] = {
        "packages": lines(diagnosis.packages),
        "targets": lines(diagnosis.targets),
        "opsets": opsets,
    }
    _table(
        screen,
        {**rows, "providers": lines(diagnosis.providers), "problems": lines(diagnosis.problems, "red") or ["none"]},
    )


@show.register
def _review(review: Review, screen: Console) -> None:
    state = Text("has problems", "bold red") if review.problems else Text("is valid, and loads", "bold green")
    screen.print(
        Text(f"{review.file} (opset {review.opset}) " if review.opset else f"{review.file} ") + state, soft_wrap=True
    )
    for problem in (*review.problems, *review.notes):
        screen.print(f"  {problem}", soft_wrap=True)
    if review.target is None:
        return
    count = sum(len(finding["nodes"]) for finding in review.findings)
    verb = f"cannot take {count} of its nodes:" if count else "takes every node."
    screen.print(f"{review.target[0].upper()}{review.target[1:]} {verb}")
    for finding in review.findings:
        verdict = (
            Text("convert repairs this", "green")
            if finding["repairable"]
            else Text("convert cannot repair this", "red")
        )
        screen.print(
            Text(f"  {len(finding['nodes']) or 'its'} {finding['op_type']}: {finding['reason']}; ") + verdict,
            soft_wrap=True,
        )
        for node in finding["nodes"]:
            screen.print(
                f"      {node['name']}" + (f"  ({node['where']})" if node["where"] else ""), style="dim", soft_wrap=True
            )


def show_error(screen: Console, error: ConversionError) -> None:
    screen.print(Text(error.message, "bold red"), soft_wrap=True)
    if error.where:
        screen.print(f"  {error.where}", soft_wrap=True)
    if error.hint:
        screen.print(error.hint, soft_wrap=True)


def _shape(port: Port) -> str:
    return describe_shape(port["shape"]) if port["dtype"] else port["name"]


def _largest_error(result: Result, largest: LargestError | None) -> list[str]:
    """A quantized file has a note on its error instead, as the probes were run on the float file."""
    if largest is None or not result.checks or result.precision:
        return []
    return [largest_error_text(largest, len(result.checks), result.outputs)]
