"""Times the search for the model of each bare checkpoint, without the conversion that follows it.

    python benchmarks/checkpoint_search.py net.pth,the-repo resnet.pth 'gan.pth,gan-repo,learn_residual=True'

A case is a checkpoint, then perhaps its repo, then any values of --arg. The CPU time is that of the child process, from
its start, so it includes importing torch. This needs a POSIX system.
"""

import resource
import statistics
import sys
import time
from pathlib import Path

from torchferry.core.diagnostics import Diagnostics
from torchferry.discovery import search
from torchferry.options import parsers

MEMORY = 8 * 10**9


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(case):
    checkpoint, *rest = case.split(",")
    repo = Path(rest[0]) if rest else None
    job = search.Job(Path(checkpoint), repo, None, parsers.arguments(rest[1:]), [], None, [], None, MEMORY)
    cpu_before = cpu_seconds_of_children()
    start = time.perf_counter()
    verdict = search.run(job, Diagnostics()).verdict or {}
    cpu = cpu_seconds_of_children() - cpu_before
    found = verdict["choice"]["model"] if "choice" in verdict else verdict.get("undecided", "no fit")
    print(f"{cpu:5.1f} s of CPU, {time.perf_counter() - start:5.1f} s in all  {found}", flush=True)
    return cpu


if __name__ == "__main__":
    print(f"median: {statistics.median(map(measure, sys.argv[1:])):.1f} s of CPU")
