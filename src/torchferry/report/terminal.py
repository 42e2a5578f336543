"""The summary and the errors, for a person at a terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchferry.core.contract import Port, describe_shape
from torchferry.core.errors import ConversionError
from torchferry.core.result import Result, Review


def console(stream: IO[str]) -> Console:
    """Names from the user's model are printed as they are, never as markup."""
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 10_000)


@contextlib.contextmanager
def progress(screen: Console) -> Iterator[Callable[[str], None]]:
    if not screen.is_terminal:
        yield lambda stage: screen.print(f"{stage}...")
        return
    with screen.status("Starting...") as status:
        yield lambda stage: status.update(f"{stage}...")


def show_result(screen: Console, result: Result) -> None:
    verdict = Text("Verified", "bold green") if result.verified else Text("Not verified", "bold yellow")
    size = sum(
        file.stat().st_size for path in map(Path, result.files) for file in (path, *path.glob("**/*")) if file.is_file()
    )
    screen.print(
        verdict + Text(f": {', '.join(result.files)} ({_size(size)}, {result.seconds:.1f} s)", "default not bold")
    )
    rows = {
        "inputs": list(map(_port, result.inputs)),
        "outputs": list(map(_port, result.outputs)),
        "valid for": [limit["text"] for limit in result.valid_for] or [_unlimited(result)],
        "largest error": _largest_error(result),
        "notes": result.notes,
        "repairs": result.repairs,
        "warnings": result.warnings,
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for title, lines in rows.items():
        for index, line in enumerate(lines):
            table.add_row("" if index else f"  {title}", Text(line, "yellow" if title == "warnings" else ""))
    if screen.is_terminal:
        screen.print(table)
        return
    with screen.capture() as captured:
        screen.print(table)
    screen.print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_review(screen: Console, review: Review) -> None:
    state = Text("has problems", "bold red") if review.problems else Text("is valid, and loads", "bold green")
    screen.print(
        Text(f"{review.file} (opset {review.opset}) " if review.opset else f"{review.file} ") + state, soft_wrap=True
    )
    for problem in review.problems:
        screen.print(f"  {problem}", soft_wrap=True)
    if review.target is None:
        return
    count = sum(len(finding["nodes"]) for finding in review.findings)
    screen.print(
        f"{review.target[0].upper()}{review.target[1:]} {f'cannot take {count} of its nodes:' if count else 'takes every node.'}"
    )
    for finding in review.findings:
        verdict = (
            Text("convert repairs this", "green")
            if finding["repairable"]
            else Text("convert cannot repair this", "red")
        )
        screen.print(
            Text(f"  {len(finding['nodes'])} {finding['op_type']}: {finding['reason']}; ") + verdict, soft_wrap=True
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


def _port(port: Port) -> str:
    shape = describe_shape(port["shape"]) if not port["shape"] else f"[{', '.join(map(_dim, port['shape']))}]"
    return f"{port['name']}: {port['dtype']} {shape}"


def _dim(size: int | str | None) -> str:
    return "?" if size is None else str(size)


def _unlimited(result: Result) -> str:
    is_dynamic = any(not isinstance(size, int) for port in result.inputs for size in port["shape"])
    return "any size on the dynamic axes" if is_dynamic else "these shapes only"


def _largest_error(result: Result) -> list[str]:
    if not result.checks:
        return []
    worst = max(result.checks, key=lambda check: check["error"] / check["limit"] if check["limit"] else 0)
    place = f"{worst['output']}, on {worst['probe']}"
    return [f"{worst['error']:.2g} against a limit of {worst['limit']:.2g} ({place}), over {len(result.checks)} probes"]


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
