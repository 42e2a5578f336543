"""Whatever a process has read, a later change of it is noticed, and no other change is."""

import json
import os
import py_compile
import tempfile

import numpy as np
import pytest
import safetensors.numpy
from helpers import write
from processes import run_python

from torchferry.jobs.batch.file_states import FileStates, Observation

FILES = {
    "config.json": "1",
    "other.json": "1",
    "photos/a.jpg": "",
    "late/helper.py": "VALUE = 1",
    "early/unused.py": "",
    "v1/w": "1",
    "v2/w": "2",
    "repo/models/net.py": "",
    "runs/1/log": "",
    "tables/a": "",
    "store/a": "1",
}
WATCHED = """
import glob, json, os, sys, tempfile
from pathlib import Path
import safetensors.numpy
from torchferry.jobs.batch.file_states import FileStates
from torchferry.jobs.batch.watching import Watcher
tempfile.tempdir = os.path.abspath("tmp")
watcher = Watcher(FileStates([os.path.realpath("photos/out/m.onnx")]))
watcher.start()
sys.path[:0] = ["early", "late"]
{}
print(json.dumps(watcher.observations()))
"""
READS = """
import helper
try:
    import optional
except ImportError:
    pass
open("config.json").read()
list(Path("photos").glob("labels.txt"))
os.listdir("photos")
glob.glob("runs/*/best.pt")
os.access("override.json", os.R_OK)
watcher.add(Path("tables"))
list(Path().glob("*.index"))
os.path.exists("tuned.pt")
Path("current/w").resolve().read_text()
safetensors.numpy.load_file("w.safetensors")
sys.audit("torchferry.search", Path("v1/w"), Path("repo"))
open("log.txt", "a").write("ran")
"""

pytestmark = pytest.mark.skipif(os.name == "nt", reason="It makes symbolic links.")


def observe(folder, code):
    write(folder, FILES)
    (folder / "current").symlink_to("v1")
    (folder / "tables/linked").symlink_to("../store")
    (folder / "store/loop").symlink_to("../tables")
    save_weights(folder, 1)
    done = run_python("-c", WATCHED.format(code), cwd=folder)
    assert done.returncode == 0, done.stderr
    return [Observation(*each) for each in json.loads(done.stdout)]


def all_hold(folder, observations):
    return all(map(FileStates([os.path.realpath(folder / "photos/out/m.onnx")]).still_holds, observations))


def save_weights(folder, value):
    safetensors.numpy.save_file({"w": np.full(2, value)}, folder / "w.safetensors")


def rewrite_with_same_size_and_time(path):
    status = path.stat()
    path.write_text(path.read_text().replace("1", "2"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def relink(folder):
    (folder / "current").unlink()
    (folder / "current").symlink_to("v2")


CHANGES = {
    "the same size and time": lambda folder: rewrite_with_same_size_and_time(folder / "config.json"),
    "an imported module": lambda folder: write(folder, {"late/helper.py": "VALUE = 2"}),
    "a module earlier on the path": lambda folder: write(folder, {"early/helper.py": "VALUE = 1"}),
    "a module that was missing": lambda folder: write(folder, {"late/optional/__init__.py": ""}),
    "a file in a listed folder": lambda folder: write(folder, {"photos/b.jpg": ""}),
    "a file that matches a pattern": lambda folder: write(folder, {"a.index": ""}),
    "a file that was not there": lambda folder: write(folder, {"tuned.pt": ""}),
    "a file that a pattern did not find": lambda folder: write(folder, {"runs/1/best.pt": ""}),
    "a file that was not readable": lambda folder: write(folder, {"override.json": ""}),
    "a file in a linked subfolder": lambda folder: write(folder, {"store/a": "2"}),
    "a link": relink,
    "a file that compiled code read": lambda folder: save_weights(folder, 2),
    "a class in a searched repo": lambda folder: write(folder, {"repo/new/net.py": ""}),
    "a config beside a searched checkpoint": lambda folder: write(folder, {"v1/hparams.yaml": ""}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(tmp_path, change):
    observations = observe(tmp_path, READS)
    assert all_hold(tmp_path, observations)
    CHANGES[change](tmp_path)
    assert not all_hold(tmp_path, observations)


def test_what_the_process_did_not_depend_on_may_change(tmp_path):
    observations = observe(tmp_path, READS)
    others = ["other.json", "new.txt", "log.txt", "early/unused.py", "late/new.py", "photos/out/m.onnx", "repo/a.pt"]
    write(tmp_path, dict.fromkeys(others, "changed") | {"config.json": FILES["config.json"]})
    assert all_hold(tmp_path, observations)


def test_a_file_that_changes_and_changes_back_during_the_run_is_not_trusted(tmp_path):
    code = 'config = Path("config.json")\nfor text in "21":\n    config.read_text()\n    config.write_text(text)'
    assert not all_hold(tmp_path, observe(tmp_path, code))


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="There is no folder in memory.")
def test_a_file_in_shared_memory_is_no_device(tmp_path):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as file:
        observations = observe(tmp_path, f"open({file.name!r}).read()")
        assert all_hold(tmp_path, observations)
        file.write(b"new")
        assert not all_hold(tmp_path, observations)


@pytest.mark.parametrize("call", ["os.getenv('NET_WIDTH')", "os.path.expandvars('$NET_WIDTH/w.pt')"])
def test_a_variable_counts_if_the_users_code_has_read_it(tmp_path, monkeypatch, call):
    write(tmp_path, {"late/settings.py": f"import os\n{call}\nos.environ.copy()"})
    monkeypatch.setenv("BUILD_NUMBER", "1")
    observations = observe(tmp_path, "import settings")
    monkeypatch.setenv("BUILD_NUMBER", "2")
    assert all_hold(tmp_path, observations)
    monkeypatch.setenv("NET_WIDTH", "8")
    assert not all_hold(tmp_path, observations)


def test_old_bytecode_is_not_run(tmp_path):
    source = tmp_path / "late/edited.py"
    write(tmp_path, {"late/edited.py": "VALUE = 1"})
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    rewrite_with_same_size_and_time(source)
    observe(tmp_path, "import edited\nassert edited.VALUE == 2")
