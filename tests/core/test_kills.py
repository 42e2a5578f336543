"""Real signals: SIGKILL never mixes old files with new ones, and SIGTERM leaves nothing behind."""

import itertools
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest
from helpers import write
from processes import environment_with_real_workers, run_python, start_python

from torchferry.core.staging import Transaction

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals")

#: Publishes new files for a destination, and sends itself a signal right after the given number of renames.
PUBLISH = """
import os, signal, sys
from pathlib import Path
from torchferry.core.staging import Transaction

signal_name, fatal_count, destination, *names = sys.argv[1:]
real_replace = os.replace
renames = []

def replace(source, target):
    real_replace(source, target)
    renames.append(source)
    if len(renames) == int(fatal_count):
        signal.raise_signal(getattr(signal, signal_name))

os.replace = replace
with Transaction() as transaction:
    staged = transaction.stage(Path(destination))
    for name in names:
        staged.with_name(name).write_text("new")
    transaction.commit()
"""


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGTERM"])
@pytest.mark.parametrize(
    ("destination", "names"), [("m.pb", ["m_init.pb", "m_predict.pb"]), ("m.onnx", ["m.onnx", "m.onnx.data"])]
)
def test_a_signal_after_any_rename_leaves_no_new_file_beside_an_old_one(tmp_path, signal_name, destination, names):
    old = dict.fromkeys(names, "old")
    for count in itertools.count(1):
        folder = tmp_path / str(count)
        write(folder, old)
        done = run_python("-c", PUBLISH, signal_name, count, destination, *names, cwd=folder, server="onnx")
        files = {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}
        if done.returncode == 0:
            break
        assert done.returncode == -getattr(signal, signal_name)
        assert len(set(files.values())) <= 1
        if signal_name == "SIGTERM":
            assert files == old
            assert len(list(folder.iterdir())) == len(names)
    assert count == 2 * len(names) + 1
    assert files == dict.fromkeys(names, "new")


SLOW_MODEL = """
import pathlib, time, torch

class Slow(torch.nn.Module):
    def forward(self, x):
        pathlib.Path(__file__).with_name("started").touch()
        time.sleep(60)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "torchferry", "convert", "../slow.py:Slow", "--input", "x=1x2", "-o", "m.onnx"],
        ["-c", "import torch, torchferry; torchferry.convert('../slow.py:Slow', torch.ones(2), 'm.onnx')"],
    ],
    ids=["command", "library"],
)
def test_sigterm_removes_the_staging_folder_and_ends_the_workers(tmp_path, arguments):
    write(tmp_path, {"slow.py": SLOW_MODEL, "out/m.onnx": "old"})
    with start_python(*arguments, cwd=tmp_path / "out", env=environment_with_real_workers()) as process:
        while not (tmp_path / "started").exists():
            assert process.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(process.pid).children(recursive=True)
        assert len(list((tmp_path / "out").iterdir())) == 2
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == -signal.SIGTERM
    assert workers
    assert not any(worker.is_running() for worker in workers)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["old"]


#: Runs the code in its argument between staging a file and publishing it.
WHILE_STAGED = """
import contextlib, os, signal, sys, time
from pathlib import Path
from torchferry.core.staging import Transaction

with Transaction() as transaction:
    transaction.stage(Path("m.onnx")).write_text("new")
    exec(sys.argv[1])
    transaction.commit()
"""
SWALLOW = "with contextlib.suppress(BaseException): signal.raise_signal(signal.SIGTERM)\n"


@pytest.mark.parametrize("code", [SWALLOW, SWALLOW + "time.sleep(60)"], ids=["at once", "after a while"])
def test_sigterm_ends_the_job_even_if_the_users_code_swallows_it(tmp_path, code):
    with start_python("-c", WHILE_STAGED, code, cwd=tmp_path, server="onnx", stderr=subprocess.PIPE) as process:
        assert process.wait(30) == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_sigterm_to_a_forked_child_leaves_its_parents_job_alone(tmp_path):
    code = "os.wait() if os.fork() else signal.raise_signal(signal.SIGTERM)"
    assert run_python("-c", WHILE_STAGED, code, cwd=tmp_path, server="onnx").returncode == 0
    assert (tmp_path / "m.onnx").read_text() == "new"


@pytest.mark.parametrize("own", [signal.SIG_IGN, print, signal.SIG_DFL])
def test_the_applications_handler_is_kept(own):
    before = signal.signal(signal.SIGTERM, own)
    try:
        with Transaction():
            assert (signal.getsignal(signal.SIGTERM) == own) == (own != signal.SIG_DFL)
        assert signal.getsignal(signal.SIGTERM) == own
    finally:
        signal.signal(signal.SIGTERM, before)


def test_another_thread_can_publish(tmp_path):
    def publish():
        with Transaction() as transaction:
            transaction.stage(tmp_path / "m.onnx").write_text("new")
            transaction.commit()

    thread = threading.Thread(target=publish)
    thread.start()
    thread.join()
    assert (tmp_path / "m.onnx").read_text() == "new"
