"""Prints progress, outcomes and errors for a person at a terminal. Piped output has the same text, without styles."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from torchferry.core.errors import ConversionError, list_briefly
from torchferry.core.evidence import Evidence, LargestError
from torchferry.core.interface import Port, StatePair, describe_shape
from torchferry.core.job_results import (
    CheckpointContents,
    Contents,
    Diagnosis,
    Finding,
    Generated,
    Item,
    Node,
    Replay,
    Review,
    Run,
    Runs,
    Summary,
    Timing,
    Timings,
)
from torchferry.core.result import Result, Results
from torchferry.core.staging import size_of
from torchferry.report.checkpoints import describe_checkpoint
from torchferry.report.discovered import describe_discovered
from torchferry.report.wording import (
    describe_bytes,
    describe_largest_error,
    describe_port,
    describe_ports,
    describe_precision,
    describe_stored_precision,
    describe_valid_sizes,
    describe_version,
)

#: Output that is piped gets this width, so that no line is wrapped.
_UNLIMITED_WIDTH = 10_000

#: The lines under each title of a listing. A title without lines is left out.
_Sections = Mapping[str, Sequence[str | Text]]


def console(stream: IO[str]) -> Console:
    """Returns a console that prints names from the user's model as they are, and never reads them as markup."""
    width = None if stream.isatty() else _UNLIMITED_WIDTH
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width)


@contextlib.contextmanager
def progress(screen: Console) -> Iterator[Callable[..., None]]:
    """Gives a function for `Diagnostics.stage`. It moves a bar on a terminal, and elsewhere prints a line."""
    if not screen.is_terminal:
        yield functools.partial(_print_stage, screen)
        return
    columns = [SpinnerColumn(), TextColumn("{task.description}...", markup=False), BarColumn(), TaskProgressColumn()]
    with Progress(*columns, console=screen, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("Starting", total=None)

        def move_bar(stage: str, done: int = 0, total: int | None = None) -> None:
            bar.update(task, description=stage, completed=done, total=total)

        yield move_bar


def _print_stage(screen: Console, stage: str, done: int = 0, total: int | None = None) -> None:
    if total:
        screen.print(f"{stage} {done + 1} of {total}...")
    else:
        screen.print(f"{stage}...")


def show_error(screen: Console, error: ConversionError) -> None:
    """Prints what went wrong, where in the user's code, and what to do."""
    screen.print(Text(error.message, "bold red"), soft_wrap=True)
    if error.where:
        screen.print(f"  {error.where}", soft_wrap=True)
    if error.hint:
        screen.print(error.hint, soft_wrap=True)


def show_notes(screen: Console, notes: Sequence[str]) -> None:
    if notes:
        _print_sections(screen, {"notes": notes})


def show_result(result: Result, largest_error: LargestError | None, screen: Console) -> None:
    """Prints the outcome of a conversion or a verification."""
    verdict = Text("Verified", "bold green") if result.verified else Text("Not verified", "bold yellow")
    size = sum(size_of(Path(file)) for file in result.files)
    files = f": {', '.join(result.files)} ({describe_bytes(size)}, {result.seconds:.1f} s)"
    screen.print(verdict + Text(files, "default not bold"))

    error_lines = []
    # A quantized file has its own error instead, as the probes were compared on the float file.
    if largest_error is not None and result.checks and "size" not in (result.precision or {}):
        error_lines.append(describe_largest_error(largest_error, len(result.checks), result.outputs))
    sections: _Sections = {
        "inputs": describe_ports(result.inputs),
        "outputs": describe_ports(result.outputs),
        "state": _describe_state(result.state),
        "valid for": describe_valid_sizes(result.inputs, result.valid_for),
        "largest error": error_lines,
        **describe_precision(result.precision),
        **describe_discovered(result.discovered),
        "notes": result.notes,
        "repairs": result.repairs,
        "warnings": [Text(warning, "yellow") for warning in result.warnings],
    }
    _print_sections(screen, sections)
    if result.discovered and result.discovered["command"]:
        # Outside the table, which would fold it, so that it can be copied.
        screen.print(f"To do the same with no search:\n  {result.discovered['command']}", soft_wrap=True)


def show_results(results: Results, evidence: Evidence, screen: Console) -> None:
    """Prints each file of a job that has several, and then what is about the job as a whole."""
    for part in results.parts:
        show_result(part.result, evidence.parts[part.name].largest_error, screen)
    screen.print(f"In all: {len(results.parts)} converted in {results.seconds:.1f} s.")
    prefixes = tuple(f"{part.name}: " for part in results.parts)
    sections = {"notes": results.notes, "repairs": results.repairs, "warnings": results.warnings}
    for title, texts in sections.items():
        sections[title] = [text for text in texts if not text.startswith(prefixes)]
    if any(sections.values()):
        _print_sections(screen, sections)


def _describe_state(pairs: Sequence[StatePair]) -> list[str]:
    return [f"{pair['input']} is fed the last call's {pair['output']}" for pair in pairs]


@functools.singledispatch
def show(outcome: object, screen: Console) -> None:
    """Prints the outcome of any other job. Each kind of outcome registers its function below."""
    raise NotImplementedError


def _print_sections(screen: Console, sections: _Sections) -> None:
    """Prints two columns, with each title beside the first of its lines."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for title, lines in sections.items():
        for index, line in enumerate(lines):
            heading = f"  {title}" if index == 0 else ""
            table.add_row(Text(heading), Text(line) if isinstance(line, str) else line)
    if screen.is_terminal:
        screen.print(table)
        return
    # The table pads each line to its full width, which is only clutter in a log.
    with screen.capture() as captured:
        screen.print(table)
    screen.print("\n".join(line.rstrip() for line in captured.get().splitlines()))


# run


@show.register
def _show_runs(outcome: Runs, screen: Console) -> None:
    for run in outcome.runs:
        _show_run(run, screen)
    if len(outcome.runs) > 1:
        succeeded = [run for run in outcome.runs if not run["error"]]
        screen.print(f"{len(succeeded)} of {len(outcome.runs)} files ran.")
    for note in outcome.notes:
        screen.print(note, soft_wrap=True)


@show.register
def _show_generated(outcome: Generated, screen: Console) -> None:
    """The text itself has been shown as it came."""
    speed = f"{outcome.tokens_per_second:.1f} tokens per second"
    screen.print(f"{len(outcome.tokens)} tokens in {outcome.seconds:.2f} s, {speed}", style="dim")
    for note in dict.fromkeys(outcome.notes):
        screen.print(note, soft_wrap=True)


def _show_run(run: Run, screen: Console) -> None:
    if run["input"]:
        screen.print(run["input"], style="bold")
    classes = []
    for output in run["outputs"]:
        for row in output["classes"]:
            classes += [f"{entry['score']:6.1%}  {entry['index']}  {entry['label'] or ''}" for entry in row]
    sections: dict[str, Sequence[str | Text]] = {
        "outputs": [_describe_output(output) for output in run["outputs"]],
        "top classes": classes,
        "saved": run["files"],
    }
    if run["error"]:
        sections["failed"] = [Text(run["error"], "red")]
    _print_sections(screen, sections)


def _describe_output(output: Summary) -> str:
    text = describe_port(Port(name=output["name"], shape=list(output["shape"]), dtype=output["dtype"]))
    if output["lowest"] is None:
        return text
    return f"{text}, from {output['lowest']:.4g} to {output['highest']:.4g}"


# replay


@show.register
def _show_replay(replay: Replay, screen: Console) -> None:
    screen.print(f"Served {_describe_calls(replay.calls, replay.max_abs_error)}.", style="bold", soft_wrap=True)
    files = [
        f"{each['file']} for {each['call']}: {_describe_calls(each['calls'], each['max_abs_error'])}"
        for each in replay.served
    ]
    warnings = [Text(warning, "yellow") for warning in replay.warnings]
    _print_sections(screen, {"files": files, "repairs": replay.repairs, "warnings": warnings})


def _describe_calls(count: int, error: float | None) -> str:
    text = "1 call" if count == 1 else f"{count} calls"
    if error is None:
        return text
    return f"{text}, with a largest error of {error:.2g} against PyTorch"


# bench


@show.register
def _show_timings(outcome: Timings, screen: Console) -> None:
    inputs = ", ".join(describe_port(port) for port in outcome.inputs)
    screen.print(f"{inputs}; threads: {outcome.threads}", soft_wrap=True)
    table = Table("", "runtime", "median", "spread", "ratio", "peak memory", "costliest operators", box=None)
    for timing in outcome.timings:
        memory = timing["peak_memory"]
        table.add_row(
            timing["name"],
            timing["runtime"],
            _describe_time(timing),
            f"{timing['spread']:.1%}",
            f"{timing['ratio']:.2f}",
            describe_bytes(memory) if memory else "",
            ", ".join(f"{op_type} {share:.0%}" for op_type, share in timing["operators"].items()),
        )
    screen.print(table)


def _describe_time(timing: Timing) -> str:
    text = f"{timing['median'] * 1000:.3g} ms"
    if "tokens_per_second" in timing:
        text += f", {timing['tokens_per_second']:.1f} tokens per second"
    return text


# inspect


@show.register
def _show_contents(contents: Contents, screen: Console) -> None:
    file_format = contents.target
    if contents.opset:
        file_format += f", opset {contents.opset}"
    screen.print(Text(contents.file, "bold") + Text(f" ({file_format}, {describe_bytes(contents.size)})", "not bold"))

    counts = ", ".join(f"{count} {op_type}" for op_type, count in contents.operators.items())
    sections = {
        "inputs": [describe_port(port) for port in contents.inputs],
        "outputs": [describe_port(port) for port in contents.outputs],
        "parameters": [f"{contents.parameters:,}"],
        "operators": [f"{sum(contents.operators.values())}: {counts}"],
    }
    if contents.metadata:
        sections |= _metadata_sections(contents.metadata)
    _print_sections(screen, sections)
    for node in contents.nodes:
        screen.print(_describe_node(node), soft_wrap=True)


def _metadata_sections(metadata: Mapping[str, Any]) -> dict[str, list[str]]:
    sections = {
        "verified": ["yes" if metadata.get("verified") else "no"],
        **describe_stored_precision(metadata.get("precision")),
        "state": _describe_state(metadata.get("state", [])),
        "valid for": [limit["text"] for limit in metadata.get("valid_for", [])],
        "images": [f"{name}: {value}" for name, value in metadata.get("image", {}).items()],
    }
    if "labels" in metadata:
        sections["classes"] = [list_briefly(metadata["labels"], 3)]
    return sections


def _describe_node(node: Node) -> Text:
    inputs = ", ".join(_shape_or_name(port) for port in node["inputs"])
    outputs = ", ".join(_shape_or_name(port) for port in node["outputs"])
    line = Text.assemble((node["op_type"], "bold"), f" {node['name']}  ({inputs}) -> {outputs}")
    if node["where"]:
        line += Text(f"  {node['where']}", "dim")
    return line


def _shape_or_name(port: Port) -> str:
    """A tensor whose type the file does not state has no dtype here, and is shown by its name."""
    if port["dtype"]:
        return describe_shape(port["shape"])
    return port["name"]


@show.register
def _show_checkpoint(contents: CheckpointContents, screen: Console) -> None:
    screen.print(Text(contents.file, "bold") + Text(f" (checkpoint, {describe_bytes(contents.size)})", "not bold"))
    for sections in describe_checkpoint(contents):
        _print_sections(screen, sections)


# doctor


@show.register
def _show_diagnosis(diagnosis: Diagnosis, screen: Console) -> None:
    screen.print(describe_version())
    screen.print(diagnosis.python, soft_wrap=True)
    opsets = "none"
    if diagnosis.opsets:
        opsets = f"{min(diagnosis.opsets)} to {max(diagnosis.opsets)}"
    problems = [_describe_item(item, failure_color="red") for item in diagnosis.problems]
    sections: _Sections = {
        "packages": [_describe_item(item) for item in diagnosis.packages],
        "targets": [_describe_item(item) for item in diagnosis.targets],
        "opsets": [opsets],
        "providers": [_describe_item(item) for item in diagnosis.providers],
        "problems": problems or ["none"],
    }
    _print_sections(screen, sections)


def _describe_item(item: Item, failure_color: str = "yellow") -> Text:
    color = "green" if item["works"] else failure_color
    text = Text.assemble((item["name"], color), f": {item['detail']}")
    if item["fix"]:
        text.append(f"\n  {item['fix']}", "bold")
    return text


# check


@show.register
def _show_review(review: Review, screen: Console) -> None:
    file = review.file
    if review.opset:
        file += f" (opset {review.opset})"
    state = Text("has problems", "bold red") if review.problems else Text("is valid, and loads", "bold green")
    screen.print(Text(f"{file} ") + state, soft_wrap=True)
    for line in (*review.problems, *review.notes):
        screen.print(f"  {line}", soft_wrap=True)
    if review.target is None:
        return

    target = review.target.replace("opset", "Opset", 1)  # It starts a sentence. A name such as ncnn keeps its case.
    node_count = sum(len(finding["nodes"]) for finding in review.findings)
    if node_count:
        screen.print(f"{target} cannot take {node_count} of its nodes:")
    else:
        screen.print(f"{target} takes every node.")
    for finding in review.findings:
        _show_finding(finding, screen)


def _show_finding(finding: Finding, screen: Console) -> None:
    if finding["repairable"]:
        verdict = Text("convert repairs this", "green")
    else:
        verdict = Text("convert cannot repair this", "red")
    # A finding without nodes is about the file as a whole.
    count = len(finding["nodes"]) or "its"
    screen.print(Text(f"  {count} {finding['op_type']}: {finding['reason']}; ") + verdict, soft_wrap=True)
    for node in finding["nodes"]:
        line = f"      {node['name']}"
        if node["where"]:
            line += f"  ({node['where']})"
        screen.print(line, style="dim", soft_wrap=True)
