"""A batch on its own cluster: shared captures, jobs that fail alone, second runs, and Ctrl-C."""

import json
import os
import re
import signal
import site
import subprocess
import sys
from xml.etree import ElementTree

import batches
import generators
import numpy as np
import psutil
import pytest
import torch
from batches import onnx_job, pids_of, wait_until
from helpers import command, command_json, write
from processes import run_python, start_python

from torchferry.jobs.batch import jobs_file, record
from torchferry.jobs.batch.file_states import FileStates

pytest.importorskip("distributed")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks a capture."),
    pytest.mark.xdist_group("batch"),
]
sweep = pytest.mark.sweep

#: Its large `exp` starts OpenMP's threads before the fork, and needs them after it.
NET = """
    import torch
    from utils import activation

    torch.set_num_threads(2)

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 4)
            print("not JSON")
            with open("built.txt", "a") as file:
                file.write("x")

        def forward(self, x):
            torch.ones(400, 400).exp()
            return activation(super().forward(x))
"""
JOBS = """
    [defaults]
    model = "repo/net.py:Net"
    weights = "w.pt"
    inputs = {x = "x.npy"}
    timeout = 120

    [[job]]
    to = ["onnx", "tflite"]
    dynamic = {x = {0 = "batch"}}
    output = "out/net{suffix}"

    [[job]]
    precision = "fp16"
    calibration = "data"
    dynamic = {x = "batch"}
    output = "out/half.onnx"
"""


def statuses(report):
    return [job["status"] for job in report["jobs"]]


def stale_outputs(folder):
    """What the next batch would convert."""
    file = folder / "jobs.toml"
    jobs = jobs_file.read(file, jobs_file.Problems(file))
    states = FileStates([os.path.realpath(path) for path in (file, *(job.output for job in jobs))])
    return [job.output.name for job in jobs if record.if_unchanged(job, states) is None]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder after its first batch, which was run from the folder above, and the JSON of that."""
    folder = tmp_path_factory.mktemp("fleet")
    write(folder, {"repo/net.py": NET, "repo/utils.py": "from torch import relu as activation", "jobs.toml": JOBS})
    torch.save(torch.nn.Linear(3, 4).state_dict(), folder / "w.pt")
    (folder / "data").mkdir()
    for name in ("x.npy", "data/0.npy", "data/1.npy"):
        np.save(folder / name, torch.rand(2, 3).numpy())
    status, report = command_json("batch", f"{folder.name}/jobs.toml", "--workers", "2", cwd=folder.parent)
    assert status == 0, report
    assert (folder / "built.txt").read_text() == "x", "The model was not built exactly once."
    return folder, report


def test_one_capture_gives_the_files_that_convert_writes(converted, tmp_path):
    folder, report = converted
    assert statuses(report) == ["converted"] * 3
    words = ["repo/net.py:Net", "--weights", "w.pt", "--input", "x=x.npy", "--dynamic", "x=batch"]
    for job, name in zip(report["jobs"], ["net.onnx", "net.tflite", "half.onnx"], strict=True):
        assert [job["output"]] == job["files"] == [f"{folder.name}/out/{name}"]
        precision = ["--precision", "fp16", "--calibration", "data"] if name == "half.onnx" else []
        _, alone = command_json("convert", *words, *precision, "-o", tmp_path / name, cwd=folder)
        assert (tmp_path / name).read_bytes() == (folder / "out" / name).read_bytes()
        assert job.keys() >= alone.keys()
        assert job["notes"][:2] == alone["notes"][:2]


def test_a_second_run_imports_neither_dask_nor_torch_and_still_has_fields_and_reports(converted, tmp_path):
    folder, first = converted
    words = ["batch", f"{folder.name}/jobs.toml", "--json", "--report", tmp_path / "all.html"]
    done = run_python("-X", "importtime", "-m", "torchferry", *words, fresh=True, cwd=folder.parent)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "distributed", "onnx"}
    assert json.loads(done.stdout)["jobs"] == [job | {"status": "unchanged"} for job in first["jobs"]]
    links = re.findall('href="(all_jobs.*?)"', (tmp_path / "all.html").read_text())
    for link, name in zip(links, ["net.onnx", "net.tflite", "half.onnx"], strict=True):
        assert name in (tmp_path / link).read_text()


EVERY = ["net.onnx", "net.tflite", "half.onnx"]


@pytest.mark.parametrize(
    "name, change, expected",
    [
        ("w.pt", lambda old: old + b" ", EVERY),
        ("w.pt", lambda old: old, []),
        ("x.npy", lambda old: old + b" ", EVERY),
        ("repo/utils.py", lambda old: old.replace(b"relu", b"tanh"), EVERY),
        ("repo/train.py", lambda old: b"", []),
        ("other.pt", lambda old: b"", []),
        ("data/1.npy", lambda old: old + b" ", ["half.onnx"]),
        ("data/2.npy", lambda old: b"", ["half.onnx"]),
        ("out/net.tflite", lambda old: old[:-1] + b"x", ["net.tflite"]),
        ("out/net.onnx", lambda old: None, ["net.onnx"]),
        ("jobs.toml", lambda old: old + b"max_error = 0.5", ["half.onnx"]),
        ("jobs.toml", lambda old: old.replace(b"120", b"240 # longer"), []),
    ],
)
def test_only_what_has_changed_is_out_of_date(converted, name, change, expected):
    folder, _ = converted
    path = folder / name
    old = path.read_bytes() if path.exists() else None

    def put(content):
        path.unlink(missing_ok=True)
        if content is not None:
            path.write_bytes(content)

    put(change(old))
    try:
        assert stale_outputs(folder) == expected
    finally:
        put(old)


@pytest.mark.parametrize(
    "old, new", [('"version": 1', '"version": 2'), ('"verified": true', '"verified": 1'), ("{", "[{"), ('"run"', '"r"')]
)
def test_a_damaged_record_means_converting_again(converted, old, new):
    folder, _ = converted
    path = next(folder.glob(".jobs.toml.record/*.json"))
    text = path.read_text()
    path.write_text(text.replace(old, new))
    try:
        assert len(stale_outputs(folder)) == 1
    finally:
        path.write_text(text)


@pytest.mark.parametrize(
    "package, expected",
    [("torchferry", EVERY), ("onnxruntime", EVERY), ("ai_edge_litert", ["net.tflite"]), ("ncnn", [])],
)
def test_another_version_of_what_a_job_ran_on_puts_it_out_of_date(converted, tmp_path, monkeypatch, package, expected):
    write(tmp_path, {f"{package}-99.dist-info/METADATA": f"Name: {package}\nVersion: 99\n"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(record, "_version", record._version.__wrapped__)
    assert stale_outputs(converted[0]) == expected


def test_an_editable_package_that_leads_to_another_checkout_puts_jobs_out_of_date(converted, tmp_path, monkeypatch):
    write(tmp_path, {"__editable__.layers-1.0.pth": "/checkouts/v2"})
    folders = [*site.getsitepackages(), str(tmp_path)]
    monkeypatch.setattr(site, "getsitepackages", lambda: folders)
    monkeypatch.setattr(record, "_path_files", record._path_files.__wrapped__)
    assert stale_outputs(converted[0]) == EVERY


def test_a_name_that_the_locale_cannot_spell_is_refused_with_a_way_out_that_works(tmp_path):
    (tmp_path / "jobs.toml").write_text(onnx_job(tmp_path, "plain", keys='output = "é/m.onnx"'), encoding="utf-8")

    def run(utf8):
        environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": utf8}
        words = [sys.executable, "-m", "torchferry", "batch", tmp_path / "jobs.toml", "--json"]
        return json.loads(subprocess.run(words, env=environment, capture_output=True).stdout)

    assert "PYTHONUTF8=1" in run("0")["error"]["message"]
    assert run("1")["jobs"][0]["verified"]
    batches.assert_whole(tmp_path / "é/m.onnx")


@sweep
def test_a_calibration_file_counts_only_for_the_job_that_has_it(tmp_path):
    keys = 'precision = ["fp16", "fp32"]\ncalibration = "x.npy"\noutput = "{precision}.onnx"'
    write(tmp_path, {"jobs.toml": onnx_job(tmp_path, "plain", keys=keys)})
    np.save(tmp_path / "x.npy", np.ones((2, 3), np.float32))
    assert command("batch", tmp_path / "jobs.toml").returncode == 0
    np.save(tmp_path / "x.npy", np.zeros((2, 3), np.float32))
    assert stale_outputs(tmp_path) == ["fp16.onnx"]


def test_a_job_that_segfaults_hangs_or_is_killed_fails_alone(tmp_path):
    code = """
        if turn == 1:
            ctypes.string_at(0)
        if turn == 2:
            with open("child.pids", "w") as file:
                print(subprocess.Popen(["sleep", "600"]).pid, file=file)
            time.sleep(600)
        if turn == 3:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    keys = 'opset = [11, 12, 13, 14]\ntimeout = 6\noutput = "out/<b>\\u001b{opset}.onnx"'
    write(tmp_path, {"jobs.toml": onnx_job(tmp_path, "bad", code, keys)})
    done = command("batch", "jobs.toml", "--workers", "1", "--junit", "j.xml", "--report", "r.html", cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(r"in\.onnx +failed +failed +failed +converted", done.stdout)
    assert r"[4/4] out/<b>\x1b14.onnx: converted" in done.stderr
    assert os.listdir(tmp_path / "out") == ["<b>\x1b14.onnx"]
    batches.assert_whole(tmp_path / "out/<b>\x1b14.onnx")
    assert not batches.staging_folders(tmp_path)
    [child] = pids_of(tmp_path, "child")
    assert not psutil.pid_exists(child) or not batches.is_running(psutil.Process(child))

    crashed, hung, killed, passed = ElementTree.parse(tmp_path / "j.xml").iter("testcase")
    assert re.search(r"SIGSEGV.*\nbad\.py.*string_at", crashed.findtext("failure"))
    assert re.search(r"after 6 seconds.*\nbad\.py.*time\.sleep", hung.findtext("failure"))
    assert "memory" in killed.findtext("failure")
    assert passed.find("failure") is None
    page = (tmp_path / "r.html").read_text()
    assert page.count('href="r_jobs/') == 4
    assert "<b>" not in page
    assert "\x1b" not in page + done.stdout + done.stderr


def sockets_of(process):
    """The processes of a finished job may end between being listed and being asked."""
    try:
        return process.net_connections("inet")
    except psutil.NoSuchProcess:
        return []


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=sweep)])
def test_a_stopped_batch_leaves_nothing_running_and_resumes(tmp_path, number):
    keys = 'opset = [11, 12]\noutput = "out/{opset}.onnx"'
    write(tmp_path, {"jobs.toml": onnx_job(tmp_path, "slow", "time.sleep(600 * (turn == 2))", keys)})
    words = ["-m", "torchferry", "batch", "jobs.toml", "--workers", "1"]
    with start_python(*words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as batch:
        try:
            wait_until(lambda: len(pids_of(tmp_path, "slow")) == 2)
            own = psutil.Process(batch.pid)
            started = own.children(recursive=True)
            sockets = [each for process in (own, *started) for each in sockets_of(process)]
            staged = batches.staging_folders(tmp_path)
        finally:
            batch.send_signal(number)
        assert batch.wait(60) != 0
    assert staged
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    if number == signal.SIGKILL:
        wait_until(lambda: not any(map(batches.is_running, started)))
    assert not any(map(batches.is_running, started))
    assert not batches.staging_folders(tmp_path)
    assert stale_outputs(tmp_path) == ["12.onnx"]


@sweep
def test_lone_weights_of_ours_and_changed_external_data_are_converted_again(tmp_path):
    import onnx

    pytest.importorskip("ncnn")

    def save(value):
        weight = onnx.numpy_helper.from_array(np.full((3, 3), value, np.float32), "w")
        header = '<ir_version: 8, opset_import: ["": 18]>'
        model = onnx.parser.parse_model(f"{header} g (float[1, 3] x) => (float[1, 3] y) {{ y = MatMul(x, w) }}")
        model.graph.initializer.append(weight)
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, location="weights", size_threshold=0)

    write(tmp_path, {"jobs.toml": '[[job]]\nmodel = "in.onnx"\noutput = "m.param"'})
    save(1)
    assert command("batch", tmp_path / "jobs.toml").returncode == 0
    (tmp_path / "m.param").unlink()
    assert statuses(command_json("batch", tmp_path / "jobs.toml")[1]) == ["converted"]
    assert stale_outputs(tmp_path) == []
    save(2)
    assert stale_outputs(tmp_path) == ["m.param"]


MODELS = """
    import concurrent.futures, ctypes, torch

    class Coder(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.total = torch.zeros(3)

        def encode(self, x):
            return super().forward(x)

        def decode(self, x):
            return x.tanh()

        def forward(self, x):
            self.total = self.total + x.sum(0)
            return x + self.total

    POOL = concurrent.futures.ThreadPoolExecutor(1)

    def threaded(x):
        return x * POOL.submit(float, 2).result()

    def crashing(x):
        return ctypes.string_at(0)
"""


FOUND = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layer = torch.nn.Linear(3, width)

        def forward(self, x):
            return self.layer(x)
"""
#: A job's keys, and a file whose change puts it out of date.
KINDS = {
    "methods": ('model = "models.py:Coder"\nmethod = ["encode", "decode"]\ninputs = {x = "2x3"}', "17/decode.onnx"),
    "state": ('model = "models.py:Coder"\nstateful = true\ninputs = "2x3"', "17.state.npz"),
    "generate": ('model = "hf:bart"\ngenerate = true', "bart/model.safetensors"),
    "checkpoint": ('model = "net.pth"\nrepo = "repo"\ninputs = "2x3"', "repo/rival.py"),
    "threads": ('model = "models.py:threaded"\ninputs = "2x3"\ndepends_on = "repo"', "repo/data.bin"),
}


@sweep
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_source_converts_and_is_then_unchanged(tmp_path, kind):
    keys, changed = KINDS[kind]
    text = f'[[job]]\nopset = [17, 18]\ntimeout = 200\noutput = "{{opset}}"\n{keys}'
    write(tmp_path, {"jobs.toml": text, "models.py": MODELS, "repo/found.py": FOUND})
    torch.save(torch.nn.ModuleDict({"layer": torch.nn.Linear(3, 5)}).state_dict(), tmp_path / "net.pth")
    if kind == "generate":
        generators.save(tmp_path / "bart", generators.bart(), generators.tokenizer())
    _, report = command_json("batch", tmp_path / "jobs.toml", "--workers", "1")
    assert statuses(report) == ["converted"] * 2, report
    assert stale_outputs(tmp_path) == []
    write(tmp_path, {changed: "changed"})
    assert stale_outputs(tmp_path) == (["17"] if changed.startswith("17") else ["17", "18"])


@sweep
def test_a_capture_that_crashes_fails_all_its_targets(tmp_path):
    text = '[[job]]\nmodel = "models.py:crashing"\ninputs = "2x3"\nopset = [17, 18]\noutput = "{opset}.onnx"'
    write(tmp_path, {"jobs.toml": text, "models.py": MODELS})
    status, report = command_json("batch", tmp_path / "jobs.toml")
    assert (status, statuses(report)) == (1, ["failed"] * 2)
    for job in report["jobs"]:
        assert "The capture crashed with SIGSEGV" in job["error"]["message"]
        assert "string_at" in job["error"]["where"]


def test_the_end_of_a_batch_warns_of_a_class_without_weights(tmp_path):
    jobs = """
        [[job]]
        model = "repo/net.py:Net"
        inputs = {x = "2x3"}
        output = "net.onnx"
    """
    write(tmp_path, {"repo/net.py": NET, "repo/utils.py": "from torch import relu as activation", "jobs.toml": jobs})
    done = command("batch", "jobs.toml", "--workers", "1", cwd=tmp_path)
    assert done.returncode == 0
    assert "net.onnx: No --weights were given" in done.stdout
    assert done.stdout.rstrip().endswith("1 job has warnings.")
