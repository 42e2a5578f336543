"""What the sweeps share: verdicts, the list of known failures, and running each case where it can do no harm.

A sweep gives each of its cases a verdict, and holds the verdicts to one table of `known_failures.toml`. The table is
strict in both directions, so it always says exactly what does not convert:

    verdict            not listed     listed
    right              as expected    fails the sweep: remove the entry
    refused            fails it       as expected
    WRONG, crashed     fails it       fails it

Cases run in forked worker processes. A case that hangs or kills its worker counts as crashed, and the sweep goes on.
"""

import argparse
import collections
import contextlib
import enum
import itertools
import logging
import multiprocessing
import random
import tempfile
import time
import tomllib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

KNOWN_FAILURES = Path(__file__).with_name("known_failures.toml")

#: Other libraries put whole graphs into their messages.
_LONGEST_REASON = 300


class Verdict(enum.StrEnum):
    RIGHT = "right"
    #: The converter said that it cannot convert the case.
    REFUSED = "refused"
    #: A file was written that is invalid, fails to run, or gives other results.
    WRONG = "WRONG"
    #: There was an unexpected exception, or the case hung or killed its process.
    CRASHED = "crashed"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""


#: Takes the name of a case, and an empty folder for its files.
Judge = Callable[[str, Path], Outcome]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases, drawn with a fixed seed")
    add_run_options(parser)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=1, help="how many cases run at once")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one case")
    parser.add_argument("--verbose", action="store_true", help="list the right cases too")


def select(names: Iterable[str], options: argparse.Namespace, is_usable: Callable[[str], bool]) -> list[str]:
    """Returns the cases that the options ask for. For a sample, `is_usable` is called only until it is full."""
    candidates = list(names)
    if options.names:
        unknown = [name for name in options.names if name not in candidates or not is_usable(name)]
        if unknown:
            raise SystemExit(f"This sweep has no case named {', '.join(unknown)}.")
        candidates = list(options.names)
    if options.sample is not None:
        random.Random(0).shuffle(candidates)
    return list(itertools.islice(filter(is_usable, candidates), options.sample))


def known_failures(sweep: str, target: str) -> dict[str, str]:
    """Returns the cases that are expected to be refused, each with its reason."""
    tables = tomllib.loads(KNOWN_FAILURES.read_text())
    return tables.get(sweep, {}).get(target, {})


def run(
    title: str, names: Sequence[str], judge: Judge, known: Mapping[str, str] | None, options: argparse.Namespace
) -> bool:
    """Judges the cases, prints the figures, and returns whether all went as `known` expects.

    Without `known` nothing is expected, as when another converter is measured for comparison.
    """
    verdicts = measure(title, names, judge, options)
    if known is None:
        return True
    is_whole_sweep = not options.names and options.sample is None
    surprises = find_surprises(verdicts, known, is_whole_sweep)
    for surprise in surprises:
        print(f"FAILED: {surprise}", flush=True)
    return not surprises


def measure(title: str, names: Sequence[str], judge: Judge, options: argparse.Namespace) -> dict[str, Verdict]:
    """Returns each case's verdict. It prints those that are not right as they come, and then the totals."""
    verdicts = {}
    for name, outcome in judge_all(names, judge, options.jobs, options.timeout):
        verdicts[name] = outcome.verdict
        if options.verbose or outcome.verdict is not Verdict.RIGHT:
            reason = " ".join(outcome.reason.split())
            print(f"{outcome.verdict:8} {name}  {reason[:_LONGEST_REASON]}".rstrip(), flush=True)
    counts = collections.Counter(verdicts.values())
    figures = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)
    print(f"{title}: of {len(verdicts)} cases, {figures}", flush=True)
    return verdicts


def find_surprises(verdicts: Mapping[str, Verdict], known: Mapping[str, str], is_whole_sweep: bool) -> list[str]:
    """Returns a sentence for each case that fails the sweep."""
    surprises = []
    for name, verdict in verdicts.items():
        if verdict in (Verdict.WRONG, Verdict.CRASHED):
            surprises.append(f"The verdict on {name} is {verdict}.")
        elif verdict is Verdict.REFUSED and name not in known:
            surprises.append(f"{name} is refused, and {KNOWN_FAILURES.name} does not list it.")
        elif verdict is Verdict.RIGHT and name in known:
            surprises.append(f"{name} is right. Remove it from {KNOWN_FAILURES.name}.")
    if is_whole_sweep:
        for name in sorted(known.keys() - verdicts.keys()):
            surprises.append(f"There is no case {name}. Remove it from {KNOWN_FAILURES.name}.")
    return surprises


def judge_all(names: Iterable[str], judge: Judge, jobs: int, timeout: float) -> Iterator[tuple[str, Outcome]]:
    """Yields each name with its outcome, in the order in which the cases end."""
    waiting = collections.deque(names)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        workers = [_Worker(judge, Path(folder)) for _ in range(max(jobs, 1))]
        for worker in workers:
            cleanup.callback(worker.stop)
        while True:
            for worker in workers:
                if waiting and worker.case is None:
                    worker.begin(waiting.popleft(), timeout)
            busy = [worker for worker in workers if worker.case is not None]
            if not busy:
                return
            first_deadline = min(worker.deadline for worker in busy)
            wait([worker.connection for worker in busy], first_deadline - time.monotonic())
            for worker in busy:
                if worker.is_done():
                    yield worker.finish()


class _Worker:
    """A child process that judges one case after another. After a crash, the next case gets a new process.

    The process is forked, so it inherits what the sweep has imported and prepared.
    """

    connection: Connection
    deadline: float

    def __init__(self, judge: Judge, folder: Path) -> None:
        #: The name of the case that is running.
        self.case: str | None = None
        self._judge = judge
        self._folder = folder
        self._process: multiprocessing.process.BaseProcess | None = None

    def begin(self, name: str, timeout: float) -> None:
        if self._process is None:
            self._start()
        self.case = name
        self.deadline = time.monotonic() + timeout
        self.connection.send(name)

    def is_done(self) -> bool:
        return self.connection.poll() or time.monotonic() >= self.deadline

    def finish(self) -> tuple[str, Outcome]:
        name = self.case
        self.case = None
        outcome = self._receive()
        if outcome.verdict is Verdict.CRASHED:
            self.stop()
        return name, outcome

    def stop(self) -> None:
        """Kills the process, and the runtimes that it started."""
        if self._process is None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.kill()
        self._process.join()
        self._process = None
        self.connection.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, child_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_end, self._judge, self._folder))
        self._process.start()
        child_end.close()  # Otherwise the child's death would not close the pipe.

    def _receive(self) -> Outcome:
        if not self.connection.poll():
            return Outcome(Verdict.CRASHED, "It ran out of time.")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return Outcome(Verdict.CRASHED, "Its process died.")


def _serve(connection: Connection, judge: Judge, folder: Path) -> None:
    """The loop of a worker. It ends by itself only if the sweep's process is gone."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parent = multiprocessing.parent_process()
    while connection in wait([connection, parent.sentinel]):
        name = connection.recv()
        with tempfile.TemporaryDirectory(dir=folder) as case_folder:
            try:
                outcome = judge(name, Path(case_folder))
            except Exception as error:
                outcome = Outcome(Verdict.CRASHED, f"{type(error).__name__}: {error}")
        connection.send(outcome)
