"""What the tests of `batch` share. Most of them convert an ONNX file, whose processes need not import torch."""

import textwrap
import time

import numpy as np
import psutil
from helpers import run_file, write
from onnx_files import save_onnx_text

_GRAPH = "g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"
#: A plugin runs once in the process of each target, while its output is staged. So it can stand for a model's code.
_PLUGIN = """
import ctypes, os, signal, subprocess, time
with open("{name}.pids", "a") as file:
    print(os.getpid(), file=file)
# A child counts, so that the file is no input of the job.
turn = int(subprocess.getoutput("wc -l < {name}.pids"))
"""


def onnx_job(folder, name, code="", keys='output = "out/NAME.onnx"'):
    """Returns the table of a job that runs `code` in each target's process. `turn` counts those, from 1."""
    if not (folder / "in.onnx").exists():
        save_onnx_text(folder, _GRAPH)
    write(folder, {f"{name}.py": _PLUGIN.format(name=name) + textwrap.dedent(code)})
    return f'[[job]]\nmodel = "in.onnx"\nplugins = ["{name}.py"]\n{textwrap.dedent(keys).replace("NAME", name)}\n'


def pids_of(folder, name):
    """The processes in which the job's code has run."""
    path = folder / f"{name}.pids"
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def assert_whole(path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(run_file(path, x)[0], -x)


def staging_folders(folder):
    return list(folder.rglob(".torchferry-*"))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return value
