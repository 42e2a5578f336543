"""Whatever goes wrong, the old output stays whole and nothing is left behind."""

import gc
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import Apply, assert_matches, command_json, write
from processes import environment_with_real_workers, run_python, start_python
from torch import nn

import torchferry
from torchferry.core import resource_limits
from torchferry.runtimes import runner
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.onnx import runtime as onnx_runtime

OLD_CONTENT = b"the old file"
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals or limits")


@pytest.fixture
def old_file(tmp_path):
    """The output path. A file is already there, alone in its folder."""
    path = tmp_path / "out" / "model.onnx"
    path.parent.mkdir()
    path.write_bytes(OLD_CONTENT)
    return path


def assert_alone_in_its_folder(path):
    assert list(path.parent.iterdir()) == [path]


def assert_all_end(processes, seconds=30):
    deadline = time.monotonic() + seconds
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


#: Converts to a path, but prints a line and sleeps when it reaches the named function.
CONVERT_UNTIL = """
import importlib, signal, sys, time, torch, torchferry

path, module, function = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

def pause(*_):
    print(flush=True)
    time.sleep(60)

setattr(importlib.import_module(f"torchferry.{module}"), function, pause)
torchferry.convert(torch.nn.Linear(2, 2), torch.ones(1, 2), path)
"""


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("capture.model_capture", "capture"),
        ("pipeline.stages", "optimize"),
        ("pipeline.stages", "verify_and_diagnose"),
        ("pipeline.stages", "finish"),
    ],
)
def test_an_interruption_at_any_stage_leaves_the_old_file_and_no_worker(old_file, module, function, signal_name):
    arguments = ("-c", CONVERT_UNTIL, old_file, module, function)
    with start_python(*arguments, stdout=subprocess.PIPE, env=environment_with_real_workers()) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(getattr(signal, signal_name))
        assert process.wait(30) != 0

    assert workers
    assert_all_end(workers)
    assert old_file.read_bytes() == OLD_CONTENT
    # A killed process has no chance to remove its temporary files.
    if signal_name != "SIGKILL":
        assert_alone_in_its_folder(old_file)


#: Runs the code in its argument, then converts into the current folder and prints the error.
CONVERT_AFTER = """
import os, resource, sys, torch, torchferry

model = torch.nn.Linear(99, 99)
torchferry.convert(model, torch.ones(1, 99), "../first.onnx")  # which imports all that is needed
exec(sys.argv[1])
try:
    torchferry.convert(model, torch.ones(1, 99), "model.onnx")
except torchferry.ConversionError as error:
    print(error)
"""


@posix_only
@pytest.mark.parametrize(
    ("hindrance", "reason"),
    [
        pytest.param("resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))", "File too large", id="full disk"),
        # Root may write anywhere, so it becomes the user `nobody`.
        pytest.param("os.chmod('.', 0o555); os.getuid() or os.seteuid(65534)", "Permission denied", id="read-only"),
    ],
)
def test_a_failed_write_is_explained_and_leaves_the_old_file(old_file, hindrance, reason):
    done = run_python("-c", CONVERT_AFTER, hindrance, cwd=old_file.parent, env=environment_with_real_workers())
    assert "Cannot write" in done.stdout
    assert reason in done.stdout
    assert old_file.read_bytes() == OLD_CONTENT
    assert_alone_in_its_folder(old_file)


@pytest.mark.parametrize(
    ("worker", "message"), [("import os; os.abort()", "crashed"), ("import time; time.sleep(99)", "no answer")]
)
def test_a_runtime_that_crashes_or_hangs_leaves_the_old_file_and_no_worker(old_file, monkeypatch, worker, message):
    monkeypatch.setattr(onnx_runtime, "ONNX_RUNTIME", Runtime("It", [sys.executable, "-c", worker]))
    one_second_of_patience = (1.0,)
    monkeypatch.setattr(runner.Runner.__init__, "__defaults__", one_second_of_patience)
    children_before = set(psutil.Process().children())

    with pytest.raises(torchferry.ConversionError, match=message):
        torchferry.convert(nn.Linear(2, 2), torch.ones(1, 2), old_file)

    assert old_file.read_bytes() == OLD_CONTENT
    assert set(psutil.Process().children()) <= children_before


def test_two_processes_that_write_one_path_leave_one_whole_file(old_file):
    program = "import sys, torch, torchferry; torchferry.convert(torch.nn.ReLU(), torch.randn(4), sys.argv[1])"
    with start_python("-c", program, old_file) as first, start_python("-c", program, old_file) as second:
        assert first.wait() == 0
        assert second.wait() == 0
    assert_matches(old_file, nn.ReLU(), torch.randn(4))
    assert_alone_in_its_folder(old_file)


@pytest.mark.parametrize(
    ("last_line", "expected_status"), [("return x + 1", 0), ("sys.exit(3)", 2), ("raise KeyError('猫')", 2)]
)
def test_the_json_stays_valid_whatever_the_model_prints_or_raises(tmp_path, last_line, expected_status):
    source = f"""
        import os, sys, torch

        class Net(torch.nn.Module):
            def forward(self, x):
                print("{{ noise")
                os.write(1, b"from C")
                {last_line}
    """
    write(tmp_path, {"net.py": source})
    status, report = command_json("convert", "net.py:Net", "--input", "2x3", "-o", "m.onnx", cwd=tmp_path)
    assert status == expected_status
    assert report["verified"] == (expected_status == 0)


#: The loop makes the converter read the source itself.
CYRILLIC_SOURCE = """\
import torch
class Net(torch.nn.Module):
\tdef forward(self, x):  # сумма
\t\treturn {'итог': sum(x[i] for i in range(len(x)))}"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(CYRILLIC_SOURCE.replace("\n", "\r\n").encode("utf-8-sig"), id="byte order mark and CRLF"),
        pytest.param(f"# coding: cp1251\n{CYRILLIC_SOURCE}".encode("cp1251"), id="cp1251"),
    ],
)
def test_a_source_in_any_encoding_converts_on_a_console_that_is_not_utf8(tmp_path, source):
    folder = tmp_path / "мои модели"
    folder.mkdir()
    (folder / "net.py").write_bytes(source)
    words = ["convert", f"{folder}/net.py:Net", "--input", "3x2", "--dynamic", "x=n", "-o", folder / "猫.onnx"]
    environment = os.environ | {"PYTHONIOENCODING": "cp437"}

    done = subprocess.run([sys.executable, "-m", "torchferry", *words], capture_output=True, env=environment)

    assert done.returncode == 0, done.stderr
    assert b"became a Loop" in done.stdout
    with torchferry.load(folder / "猫.onnx") as loaded:
        assert loaded(torch.ones(7, 2))["итог"].tolist() == [7, 7]


def convert_repeatedly(folder, times):
    """Each model has 1 MiB of weights."""
    for _ in range(times):
        model = Apply(lambda x, layer: layer(x) / int(x.shape[0]), layer=nn.Linear(512, 512))
        torchferry.convert(model, torch.randn(2, 512), folder / "m.onnx", dynamic={"x": {0: "batch"}})


def process_state():
    """What a conversion changes while it runs: torch's attributes, the import system, and the child processes."""
    gc.collect()
    patched = (torch, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.nn.functional, torch.cuda)
    return {
        "attributes": [dict(vars(owner)) for owner in patched],
        "path": list(sys.path),
        "meta_path": list(sys.meta_path),
        "children": psutil.Process().children(),
    }


def test_a_conversion_leaves_no_patch_and_no_worker(tmp_path, real_workers):
    convert_repeatedly(tmp_path, 1)  # which imports all that is needed
    before = process_state()
    convert_repeatedly(tmp_path, 2)
    assert process_state() == before


@pytest.mark.sweep
def test_a_hundred_conversions_leave_no_patch_and_no_memory(tmp_path, real_workers):
    convert_repeatedly(tmp_path, 10)
    state_before = process_state()
    memory_before = psutil.Process().memory_info().rss

    convert_repeatedly(tmp_path, 90)

    assert process_state() == state_before
    half_of_the_weights = 45 * 2**20
    assert psutil.Process().memory_info().rss - memory_before < half_of_the_weights


#: Python's audit hook sees this process. The worker is looked at from outside, just before the file is published.
CONVERT_AND_WATCH = """
import json, psutil, sys, torch, torchferry
from torchferry.pipeline import stages

seen = {"own connections": [], "workers": []}
finish = stages.finish

def audit(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        seen["own connections"].append(event)

def watch_and_finish(*arguments):
    worker = psutil.Process(arguments[-1].runner.pid)
    connections = [str(connection) for connection in worker.net_connections("inet")]
    seen["workers"].append({"connections": connections, "no telemetry": worker.environ()["ORT_DISABLE_TELEMETRY"]})
    return finish(*arguments)

sys.addaudithook(audit)
stages.finish = watch_and_finish
torchferry.convert(torch.nn.Linear(2, 2), torch.ones(1, 2), sys.argv[1], report=sys.argv[1] + ".html")
print(json.dumps(seen))
"""


def test_converting_opens_no_connection(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    done = run_python("-c", CONVERT_AND_WATCH, tmp_path / "m.onnx", fresh=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["own connections"] == []
    assert seen["workers"] == [{"connections": [], "no telemetry": "1"}]


def test_an_input_that_is_nested_too_deeply_is_refused(tmp_path):
    nested = torch.ones(1)
    for _ in range(2000):
        nested = [nested]
    with pytest.raises(torchferry.ConversionError, match="nested more than 100"):
        torchferry.convert(Apply(lambda x: x), {"x": nested}, tmp_path / "m.onnx")


def test_an_input_with_too_many_elements_is_refused(tmp_path):
    with pytest.raises(torchferry.ConversionError, match="elements"):
        torchferry.convert(Apply(lambda x: x), torch.zeros(1).expand(2**32), tmp_path / "m.onnx")


def test_a_graph_with_too_many_nodes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(resource_limits, "NODES", 20)
    with pytest.raises(torchferry.ConversionError, match="more than 20 nodes"):
        torchferry.convert(Apply(lambda x: sum(x.unbind())), torch.ones(30, 2), tmp_path / "m.onnx")
