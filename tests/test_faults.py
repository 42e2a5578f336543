"""Whatever goes wrong, the old output stays whole and nothing is left behind."""

import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import torch
from helpers import Apply, assert_matches, command_json, write
from torch import nn

import torchferry
from torchferry.core import resource_limits
from torchferry.runtimes import runner
from torchferry.runtimes.runtime import Runtime
from torchferry.targets.onnx import runtime as onnx_runtime

OLD = b"the old file"
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals or limits")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "model.onnx").write_bytes(OLD)
    return path


def python(program, *words, **options):
    return psutil.Popen([sys.executable, "-c", textwrap.dedent(program), *map(str, words)], **options)


PAUSING = """
    import importlib, signal, sys, time, torch, torchferry
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    def pause(*_):
        print(flush=True)
        time.sleep(60)
    setattr(importlib.import_module(f"torchferry.{sys.argv[2]}"), sys.argv[3], pause)
    torchferry.convert(torch.nn.Linear(2, 2), torch.ones(1, 2), sys.argv[1])
"""


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
@pytest.mark.parametrize(
    "stage",
    [
        "capture.model_capture:capture",
        "pipeline.stages:optimize",
        "pipeline.stages:verify_and_diagnose",
        "pipeline.stages:finish",
    ],
)
def test_an_interruption_at_any_stage(old, stage, name):
    process = python(PAUSING, old, *stage.split(":"), stdout=subprocess.PIPE)
    process.stdout.readline()
    children = process.children(recursive=True)
    process.send_signal(getattr(signal, name))
    assert children and process.wait(30) != 0
    end = time.monotonic() + 30
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < end
        time.sleep(0.05)
    assert old.read_bytes() == OLD
    assert name == "SIGKILL" or list(old.parent.iterdir()) == [old]


@posix_only
@pytest.mark.parametrize(
    ("hindrance", "words"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))", "File too large"),
        ("os.chmod('.', 0o555); os.getuid() or os.seteuid(65534)", "Permission denied"),
    ],
)
def test_a_full_disk_and_a_read_only_folder(old, hindrance, words):
    program = f"""
        import os, resource, sys, torch, torchferry
        convert, model = torchferry.convert, torch.nn.Linear(99, 99)
        convert(model, torch.ones(1, 99), "../first.onnx")  # which imports all that is needed
        {hindrance}
        try:
            convert(model, torch.ones(1, 99), "model.onnx")
        except torchferry.ConversionError as error:
            print(error)
    """
    said = python(program, cwd=old.parent, stdout=subprocess.PIPE, text=True).communicate()[0]
    assert "Cannot write" in said and words in said
    assert old.read_bytes() == OLD and list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(
    ("program", "words"), [("import os; os.abort()", "crashed"), ("import time; time.sleep(99)", "no answer")]
)
def test_a_runtime_that_crashes_or_hangs(old, monkeypatch, program, words):
    monkeypatch.setattr(onnx_runtime, "ONNX_RUNTIME", Runtime("It", [sys.executable, "-c", program]))
    monkeypatch.setattr(runner.Runner.__init__, "__defaults__", (1.0,))
    before = set(psutil.Process().children())
    with pytest.raises(torchferry.ConversionError, match=words):
        torchferry.convert(nn.Linear(2, 2), torch.ones(1, 2), old)
    assert old.read_bytes() == OLD and set(psutil.Process().children()) <= before


def test_two_processes_that_write_one_path_leave_one_whole_file(old):
    program = "import sys, torch, torchferry; torchferry.convert(torch.nn.ReLU(), torch.randn(4), sys.argv[1])"
    assert [process.wait() for process in [python(program, old), python(program, old)]] == [0, 0]
    assert_matches(old, nn.ReLU(), torch.randn(4))
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(("ending", "status"), [("return x + 1", 0), ("sys.exit(3)", 2), ("raise KeyError('猫')", 2)])
def test_json_survives_the_model(tmp_path, ending, status):
    source = f"""
        import os, sys, torch
        class Net(torch.nn.Module):
            def forward(self, x):
                print("{{ noise"), os.write(1, b"from C")
                {ending}
    """
    write(tmp_path, {"net.py": source})
    found, result = command_json("convert", "net.py:Net", "--input", "2x3", "-o", "m.onnx", cwd=tmp_path)
    assert (found, result["verified"]) == (status, not status)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("cp1251", "\n")])
def test_a_source_as_people_save_it_on_a_console_that_is_not_utf8(tmp_path, encoding, newline):
    lines = ["# coding: cp1251"] * (encoding == "cp1251") + [
        "import torch",
        "class Net(torch.nn.Module):",
        "\tdef forward(self, x):  # сумма",
        "\t\treturn {'итог': sum(x[i] for i in range(len(x)))}",
    ]
    (folder := tmp_path / "мои модели").mkdir()
    (folder / "net.py").write_bytes(newline.join(lines).encode(encoding))
    words = [
        "-m",
        "torchferry",
        "convert",
        f"{folder}/net.py:Net",
        "--input",
        "3x2",
        "--dynamic",
        "x=n",
        "-o",
        folder / "猫.onnx",
    ]
    done = subprocess.run([sys.executable, *words], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp437"})
    assert done.returncode == 0 and b"became a Loop" in done.stdout, done.stderr
    with torchferry.load(folder / "猫.onnx") as loaded:
        assert loaded(torch.ones(7, 2))["итог"].tolist() == [7, 7]


def test_a_hundred_conversions_leave_no_patch_and_no_memory(tmp_path):
    def convert():
        model = Apply(lambda x, layer: layer(x) / int(x.shape[0]), layer=nn.Linear(512, 512))
        torchferry.convert(model, torch.randn(2, 512), tmp_path / "m.onnx", dynamic={"x": {0: "batch"}})

    def state():
        gc.collect()
        owners = torch, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.nn.functional, torch.cuda
        return [dict(vars(owner)) for owner in owners], list(sys.path), list(sys.meta_path), psutil.Process().children()

    for _ in range(10):
        convert()
    before, memory = state(), psutil.Process().memory_info().rss
    for _ in range(90):
        convert()
    assert state() == before
    assert psutil.Process().memory_info().rss - memory < 45 * 2**20  # half of what the weights alone would be


def test_converting_opens_no_connection(tmp_path):
    """Python's audit hook sees this process. The runtime's is watched from outside."""
    program = """
        import json, psutil, sys, torch, torchferry
        from torchferry.pipeline import stages
        seen, finish = [], stages.finish
        sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and seen.append(event))
        def watched(*arguments):
            child = psutil.Process(arguments[-1].runner.pid)
            seen.extend([*map(str, child.net_connections("inet")), child.environ()["ORT_DISABLE_TELEMETRY"]])
            return finish(*arguments)
        stages.finish = watched
        torchferry.convert(torch.nn.Linear(2, 2), torch.ones(1, 2), sys.argv[1], report=sys.argv[1] + ".html")
        print(json.dumps(seen))
    """
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    process = python(program, tmp_path / "m.onnx", stdout=subprocess.PIPE, env=environment)
    assert json.loads(process.communicate()[0]) == ["1"]


def test_past_a_ceiling_comes_a_refusal(tmp_path, monkeypatch):
    nest = torch.ones(1)
    for _ in range(2000):
        nest = [nest]
    for example, words in ({"x": nest}, "nested more than 100"), (torch.zeros(1).expand(2**32), "elements"):
        with pytest.raises(torchferry.ConversionError, match=words):
            torchferry.convert(Apply(lambda x: x), example, tmp_path / "m.onnx")
    monkeypatch.setattr(resource_limits, "NODES", 20)
    with pytest.raises(torchferry.ConversionError, match="more than 20 nodes"):
        torchferry.convert(Apply(lambda x: sum(x.unbind())), torch.ones(30, 2), tmp_path / "m.onnx")
