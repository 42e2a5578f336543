"""Seeded samples of the sweeps in benchmarks/, held to the same known failures, and the sweeps' own machinery."""

import os
import subprocess
import sys
import time
from pathlib import Path

import judging
import numpy as np
import pytest
import sweeps
import torch
from cases import Case
from sweeps import Outcome, Verdict

import torchferry


def run_sweep(script, *arguments):
    """Returns what a passing sweep prints. It runs in a child process, as importing OpInfo changes torch's flags."""
    command = [sys.executable, Path(sweeps.__file__).with_name(script), *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_a_sample_of_pytorchs_operator_tests():
    assert "of 40 cases" in run_sweep("opinfo.py", "--sample=40")


def test_a_sample_of_onnxs_node_tests():
    targets = ["opset:13", "opset:11", "opset:9", "tf"]
    printed = run_sweep("node_tests.py", "--sample=150", *(f"--for={target}" for target in targets))
    for target in targets:
        assert f"{target}: of 150 cases" in printed


@pytest.mark.parametrize("verdict", Verdict)
@pytest.mark.parametrize("is_listed", [False, True])
def test_only_a_listed_case_may_be_refused_and_it_must_be(verdict, is_listed):
    known = {"case": "a reason"} if is_listed else {}
    expected = Verdict.REFUSED if is_listed else Verdict.RIGHT
    surprises = sweeps.find_surprises({"case": verdict}, known, is_whole_sweep=True)
    assert bool(surprises) == (verdict is not expected)


def test_a_listed_name_that_is_no_case_fails_only_the_whole_sweep():
    known = {"gone": "a reason"}
    assert sweeps.find_surprises({}, known, is_whole_sweep=True)
    assert not sweeps.find_surprises({}, known, is_whole_sweep=False)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_sweep_goes_on_after_a_case_that_hangs_dies_or_raises(jobs):
    def judge(name, folder):
        if name == "hangs":
            time.sleep(600)
        if name == "dies":
            os._exit(1)
        if name == "raises":
            raise KeyError(name)
        return Outcome(Verdict.RIGHT)

    outcomes = sweeps.judge_all(["hangs", "dies", "raises", "works"], judge, jobs, timeout=3)
    assert dict(outcomes) == {
        "hangs": Outcome(Verdict.CRASHED, "It ran out of time."),
        "dies": Outcome(Verdict.CRASHED, "Its process died."),
        "raises": Outcome(Verdict.CRASHED, "KeyError: 'raises'"),
        "works": Outcome(Verdict.RIGHT),
    }


@pytest.mark.parametrize(
    ("got", "wanted", "is_right"),
    [
        ([100.005, 0.005], [100.0, 0.0], True),
        ([100.0, 0.02], [100.0, 0.0], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.inf, 1.0], [np.inf, 2.0], False),
        ([np.nan], [1.0], False),
        ([100001], [100000], False),
        ([1], [1.0], False),
        ([[1.0]], [1.0], False),
    ],
)
def test_outputs_are_compared_by_shape_dtype_and_scale(got, wanted, is_right):
    difference = judging.find_difference([np.array(got)], [np.array(wanted)])
    assert (difference is None) == is_right


def test_a_verified_file_that_differs_on_other_values_is_wrong(tmp_path, monkeypatch):
    convert = torchferry.convert
    monkeypatch.setattr(torchferry, "convert", lambda _, *args, **options: convert(torch.nn.ReLU6(), *args, **options))
    samples = [{"input": torch.tensor([-1.0, 5.0])}, {"input": torch.tensor([-1.0, 7.0])}]
    case = Case(torch.nn.ReLU(), samples, dynamic={})
    outcome = judging.judge(case, judging.Conversion("torchferry", "onnx", 18), tmp_path)
    assert outcome == Outcome(Verdict.WRONG, "On sample 1, output 0 has 6.0 where 7.0 is expected.")
