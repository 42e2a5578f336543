"""Writes the outcome of a batch for `--report` and `--junit`."""

from __future__ import annotations

import hashlib
import os
import shutil
import urllib.parse
from pathlib import Path
from xml.etree import ElementTree

from torchferry.core import staging
from torchferry.core.job_results import Batch
from torchferry.report import batch_table
from torchferry.report.batch_table import printable


def pages_folder(page: Path) -> Path:
    """The jobs' own reports are copied here, so that the page and this folder can be moved, or kept by CI."""
    return page.with_name(f"{page.stem}_jobs")


def write_page(batch: Batch, path: Path) -> None:
    from torchferry.report import templates

    environment = templates.environment()
    environment.filters["printable"] = printable
    environment.filters["status"] = batch_table.describe_status
    environment.filters["error"] = batch_table.describe_error
    folder = pages_folder(path)
    links = {}
    with staging.Transaction() as transaction, staging.writing(path):
        staged_page = transaction.stage(path)
        staged_folder = transaction.stage(folder, is_folder=True)
        staged_folder.mkdir()
        for index, job in enumerate(batch.jobs):
            if job["report"] is not None:
                name = f"{hashlib.sha256(os.fsencode(job['output'])).hexdigest()[:16]}.html"
                shutil.copyfile(job["report"], staged_folder / name)
                links[index] = urllib.parse.quote(os.fsencode(f"{folder.name}/{name}"))
        html = environment.get_template("batch.html").render(
            jobs=batch.jobs,
            links=links,
            rows=batch_table.rows_of(batch),
            targets=batch_table.targets_of(batch),
            counts=batch_table.describe_counts(batch),
        )
        staged_page.write_text(html, encoding="utf-8")
        transaction.commit()


def write_junit(batch: Batch, name: str, path: Path) -> None:
    """Each job is a test case. One that is unchanged passes, as its file was verified, and takes no time."""
    failures = sum(job["status"] == "failed" for job in batch.jobs)
    totals = {"tests": str(len(batch.jobs)), "failures": str(failures), "errors": "0", "time": f"{batch.seconds:.3f}"}
    suites = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(suites, "testsuite", totals, name=printable(name), skipped="0")
    for job in batch.jobs:
        seconds = job["seconds"] if job["status"] == "converted" else 0
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(job["model"]), name=printable(job["output"]), time=f"{seconds:.3f}"
        )
        if job["status"] == "failed":
            text = batch_table.describe_error(job)
            ElementTree.SubElement(case, "failure", message=text.partition("\n")[0]).text = text
        else:
            lines = [batch_table.describe_status(job), *job["warnings"]]
            ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, lines))
    ElementTree.indent(suites)
    with staging.staged_file(path) as staged_path, staging.writing(path):
        ElementTree.ElementTree(suites).write(staged_path, encoding="utf-8", xml_declaration=True)
