"""`replay` and `record --all` on scripts in which PyTorch, or another module's file, could answer unnoticed."""

import os

import pytest
import torch
from helpers import command, command_json, write

import torchferry

MODELS = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, seed=0):
            super().__init__()
            torch.manual_seed(seed)
            self.body = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
            self.register_buffer("offset", torch.zeros(3))
            self.scale = 1.0
            self.eval()

        def forward(self, x, finish=None):
            y = self.body(torch.as_tensor(x)) * self.scale + self.offset
            y = nn.functional.dropout(y, 0.5, self.training)
            return y if finish is None else finish(y)

    class Child(Net):
        pass

    class Times(nn.Module):
        def __init__(self, factors):
            super().__init__()
            self.factors = factors

        def forward(self, x):
            return x * self.factors[0]

    def call(model):
        model(torch.ones(1, 3))
"""
START = """
    import functools, multiprocessing, os, sys, threading, time, torch
    from models import *
    x = torch.ones(1, 3)
    model = Net()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixups")
    write(folder, {"models.py": MODELS})
    torchferry.convert(f"{folder}/models.py:Net", torch.randn(1, 3), folder / "m.onnx")
    return folder


def replay(folder, script, *options, file="m.onnx"):
    write(folder, {"script.py": START + script})
    return command_json("replay", file, *options, "--", "script.py", cwd=folder)


def record(folder, script, out):
    write(folder, {"script.py": START + script})
    return command_json("record", "--all", "-o", out, "--", "script.py", cwd=folder)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("model.body(x)", "Net.body"),
        ("model(x.numpy())", "Net.body"),
        ("Child()(x)", "Child.body"),
        ("model.train(); model(x)", "train mode"),
        ("model.scale = 2.0; model(x)", "attributes"),
        ("model.offset += 1; model(x)", "weights"),
        ("model.body[0].bias.data.add_(1); model(x)", "weights"),
    ],
)
def test_what_follows_a_served_call_does_not_pass_for_the_files_work(folder, line, warning):
    status, report = replay(folder, f"    model(x)\n    {line}", "--no-compare")
    assert status == 0
    assert warning in " ".join(report["warnings"])


def test_a_thread_that_outlives_the_script_is_served(folder):
    script = """
    model(x)
    threading.Thread(target=lambda: (time.sleep(0.3), model(x))).start()
    """
    status, report = replay(folder, script)
    assert (status, report["calls"]) == (0, 2)


def test_a_pool_of_threads_that_was_left_open_does_not_hold_up_the_end(folder):
    script = """
    from concurrent.futures import ThreadPoolExecutor
    pool = sys.pool = ThreadPoolExecutor(2)
    pool.submit(lambda: (time.sleep(0.3), model(x)))
    """
    status, report = replay(folder, script)
    assert (status, report["calls"]) == (0, 1)


@pytest.mark.parametrize(("line", "expected"), [("pass", 1), ("model(x)", 0)])
def test_a_script_that_ends_with_os_exit_is_judged_too(folder, line, expected):
    status, report = replay(folder, f"    {line}\n    os._exit(0)")
    assert (status, report["script_status"]) == (expected, 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_call_in_a_forked_process_fails_even_if_the_script_does_not_look(folder):
    script = """
    model(x)
    worker = multiprocessing.get_context("fork").Process(target=call, args=(model,))
    worker.start()
    worker.join()
    """
    write(folder, {"script.py": START + script})
    done = command("replay", "m.onnx", "--", "script.py", cwd=folder)
    assert done.returncode == 1
    assert "num_workers=0" in done.stderr.splitlines()[-1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_loaders_workers_may_run_modules_that_no_file_is_for(folder):
    torchferry.convert(f"{folder}/models.py:Net", torch.ones(1, 3), folder / "body.onnx", method="body")
    script = """
    transform = nn.Sequential(nn.ReLU())
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    for batch in torch.utils.data.DataLoader([x], collate_fn=lambda items: transform(items[0]), **options):
        model(batch)
    """
    status, report = replay(folder, script, file="body.onnx")
    assert (status, report["calls"]) == (0, 1)


def test_a_spawned_process_is_a_warning(folder):
    script = """
    model(x)
    worker = multiprocessing.get_context("spawn").Process(target=print)
    del sys.modules["__main__"].__file__  # So that it does not import torch.
    worker.start()
    worker.join()
    """
    status, report = replay(folder, script)
    assert status == 0
    assert "process" in " ".join(report["warnings"])


@pytest.mark.parametrize(
    "calls",
    [
        "a, b = Times((2,)), Times((3,)); a(x); b(x)",
        "a, b = Times(torch.tensor([2.0])), Times(torch.tensor([3.0])); a(x); b(x)",
        "model(x, lambda y: y * 2); model(x, lambda y: y * 3)",
        "[model(x, functools.partial(torch.mul, other=factor)) for factor in (2, 3)]",
        "times = lambda factor: lambda y: y * factor; model(x, times(2)); model(x, times(3))",
        "model(x); Net(seed=1)(x)",
    ],
)
def test_calls_that_differ_are_served_by_their_own_files(folder, tmp_path, calls):
    status, report = record(folder, f"    {calls}", tmp_path)
    assert status == 0, report
    status, report = replay(folder, f"    {calls}", file=tmp_path)
    assert (status, [each["calls"] for each in report["served"]]) == (0, [1, 1])
    assert report["max_abs_error"] < 1e-5


def test_files_that_fit_a_module_equally_and_disagree_are_an_error(folder, tmp_path):
    record(folder, "    model(x); Net(seed=1)(x)", tmp_path)
    status, report = replay(folder, "    model = Net(seed=2); model(x)", file=tmp_path)
    assert status == 1
    assert "Net_2.onnx" in report["error"]["message"]


@pytest.mark.parametrize("change", ["model.scale = 2.0", "model.load_state_dict(Net(seed=1).state_dict())"])
def test_a_model_that_changes_late_in_a_recording_is_not_taken_for_the_first(folder, tmp_path, change):
    status, report = record(folder, f"    for _ in range(9): model(x)\n    {change}\n    model(x)", tmp_path)
    assert status == 1
    assert "between its calls" in report["error"]["hint"]


def test_verify_names_the_method_that_a_file_was_made_from(tmp_path):
    source = MODELS.replace(
        "    class Child", "        def double(self, x):\n            return x * 2\n\n    class Child"
    )
    write(tmp_path, {"doubling.py": source})
    model = f"{tmp_path}/doubling.py:Net"
    torchferry.convert(model, torch.ones(1, 3), tmp_path / "double.onnx", method="double")
    with pytest.raises(torchferry.ConversionError) as refusal:
        torchferry.verify(tmp_path / "double.onnx", model)
    assert "'double'. Name that with --method" in refusal.value.hint


def test_a_manifest_may_have_a_byte_order_mark_and_a_file_that_it_omits_is_a_warning(folder, tmp_path):
    record(folder, "    model(x)", tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig")
    (tmp_path / "newer.onnx").write_bytes((folder / "m.onnx").read_bytes())
    status, report = replay(folder, "    model(x)", file=tmp_path)
    assert (status, report["calls"]) == (0, 1)
    assert "newer.onnx" in " ".join(report["warnings"])
