"""From a bare checkpoint to a file, through the child process. The model that saved the checkpoint is the truth."""

import http.server
import json
import runpy
import shlex
import threading
import urllib.request

import pytest
import torch
from helpers import assert_matches, command, command_json, write

import torchferry
from torchferry.discovery import opening

NET = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self, channels, width=8, depth=1, residual=False):
            super().__init__()
            self.residual = residual
            self.head = torch.nn.Conv2d(channels + 1, width, 3, padding=1)
            self.body = torch.nn.Sequential(*(torch.nn.Conv2d(width, width, 1) for _ in range(depth)))
            self.tail = torch.nn.Conv2d(width, channels, 1)

        def forward(self, x, sigma):
            noise = sigma.repeat(1, 1, x.shape[2], x.shape[3])
            y = self.tail(self.body(self.head(torch.cat([x, noise], 1)).relu()))
            return x + y if self.residual else y
"""
#: A class with the same children as `Net`, whose constructor does something else first.
DECOY = """
import os, time, urllib.request, torch

class Decoy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {}
        self.head = self.body = self.tail = torch.nn.Identity()

    def forward(self, x):
        return x
"""


def saved_net(folder, files=None, **arguments):
    write(folder / "repo", {"models/net.py": NET, **(files or {})})
    model = runpy.run_path(str(folder / "repo/models/net.py"))["Net"](**arguments)
    torch.save(torch.nn.DataParallel(model).state_dict(), folder / "net.pth")
    return model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_is_net(path, model, batch=1, size=(64, 64)):
    assert_matches(path, model, torch.rand(batch, model.tail.out_channels, *size), torch.rand(batch, 1, 1, 1))


@pytest.fixture
def server():
    """A server on localhost, which lists the paths that it is asked for."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


def test_a_bare_checkpoint_converts_past_bad_candidates_and_its_command_repeats_that(tmp_path, server):
    address, requests = server
    script = f"open({str(tmp_path / 'trained')!r}, 'w').close()\n"
    files = {
        "test.py": "from models.net import Net\nif __name__ == '__main__':\n    Net(3, residual=True)\n",
        "train.py": DECOY.format("pass") + script,
        "raises.py": DECOY.format("raise ValueError"),
        "exits.py": DECOY.format("raise SystemExit"),
        "asks.py": DECOY.format("input()"),
        "writes.py": DECOY.format("os.mkdir(os.path.dirname(__file__) + '/logs')"),
        "fetches.py": DECOY.format(f"urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open({address!r})"),
    }
    model = saved_net(tmp_path, files, channels=1, width=12, depth=3, residual=True)
    before = contents(tmp_path / "repo")

    done = command("convert", "net.pth", "--repo", "repo", "--dynamic", "auto", "-o", "m.onnx", "--json", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert_is_net(tmp_path / "m.onnx", model, batch=3, size=(9, 14))
    assert "Trying repo/models/net.py:Net" in done.stderr
    assert contents(tmp_path / "repo") == before
    assert not (tmp_path / "trained").exists()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/control").close()
    assert requests == ["/control"]
    report = json.loads(done.stdout)
    sources = {each["name"]: (each["value"], each["source"]) for each in report["discovered"]["arguments"]}
    assert sources == {
        "channels": ("1", "weights"),
        "width": ("12", "weights"),
        "depth": ("3", "weights"),
        "residual": ("True", "repo"),
    }
    assert any("residual=True (test.py:3)" in warning for warning in report["warnings"])
    assert "Trying repo/fetches.py:Decoy" in done.stderr

    (tmp_path / "m.onnx").unlink()
    again = command(*shlex.split(report["discovered"]["command"])[1:], cwd=tmp_path)
    assert json.loads(again.stdout)["discovered"] is None
    assert_is_net(tmp_path / "m.onnx", model, batch=2, size=(5, 7))


@pytest.mark.sweep
def test_calls_that_disagree_are_refused_with_commands_that_work(tmp_path):
    calls = "from models.net import Net\ndef a():\n    print(Net(3))\ndef b():\n    print(Net(3, residual=True))\n"
    model = saved_net(tmp_path, {"calls.py": calls}, channels=3, residual=True)

    status, report = command_json("convert", "net.pth", "--repo", "repo", "-o", "m.onnx", cwd=tmp_path)

    assert status == 1
    assert "do not show residual" in report["error"]["message"]
    [line] = [line for line in report["error"]["hint"].splitlines() if "residual=True" in line]
    assert command(*shlex.split(line, comments=True)[1:], cwd=tmp_path).returncode == 0
    assert_is_net(tmp_path / "m.onnx", model)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "action", ["os._exit(3)", "time.sleep(1000)", "while True: pass", "kept = b'x' * 2 * 10**9; time.sleep(1)"]
)
def test_a_candidate_that_dies_hangs_or_fills_the_memory_is_passed_over(tmp_path, monkeypatch, action):
    monkeypatch.setattr(opening, "_BASE_MEMORY", 15 * 10**8)
    model = saved_net(tmp_path, {"decoy.py": DECOY.format(action)}, channels=3)
    result = torchferry.convert(tmp_path / "net.pth", None, tmp_path / "m.onnx", repo=tmp_path / "repo")
    assert_is_net(tmp_path / "m.onnx", model)
    assert any("decoy.py:Decoy" in warning for warning in result.warnings)


def test_a_malformed_config_is_named_in_a_warning(tmp_path):
    files = {"config.yaml": "residual: [true", "notes.json": '{"url": "a //b"}', "empty.json": ""}
    model = saved_net(tmp_path, files, channels=3)
    result = torchferry.convert(tmp_path / "net.pth", None, tmp_path / "m.onnx", repo=tmp_path / "repo")
    assert_is_net(tmp_path / "m.onnx", model)
    [warning] = [warning for warning in result.warnings if "cannot be read" in warning]
    assert "config.yaml. The first: ParserError" in warning
    assert ".json" not in warning


@pytest.mark.sweep
@pytest.mark.parametrize("is_named", [False, True])
def test_a_malformed_config_is_named_in_a_refusal(tmp_path, is_named):
    model = saved_net(tmp_path, {"config.toml": "width = "}, channels=3)
    torch.save(model.state_dict() | {"tail.gate": torch.ones(3)}, tmp_path / "net.pth")
    source = tmp_path / "net.pth"
    options = {"repo": tmp_path / "repo"}
    if is_named:
        options["weights"] = source
        source = f"{tmp_path}/repo/models/net.py:Net"
    with pytest.raises(torchferry.ConversionError, match=r"config\.toml\. The first: TOMLDecodeError"):
        torchferry.convert(source, None, tmp_path / "m.onnx", **options)


@pytest.mark.sweep
def test_a_named_class_gets_the_arguments_that_it_lacks(tmp_path):
    model = saved_net(tmp_path, channels=3, width=20, residual=True)
    name = f"{tmp_path}/repo/models/net.py:Net"
    torchferry.convert(name, None, tmp_path / "m.onnx", weights=tmp_path / "net.pth", args={"residual": True})
    assert_is_net(tmp_path / "m.onnx", model)


@pytest.mark.sweep
def test_the_search_for_a_named_class_runs_no_training_script(tmp_path):
    """The script's own class is an argument in its call, which is a reason to import it."""
    script = """
        import os
        from models.net import Net
        class Width:
            pass
        for step in range(0):
            Net(3, Width())(step).backward()
        os._exit(1)
    """
    model = saved_net(tmp_path, {"train.py": script}, channels=3)
    options = {"weights": tmp_path / "net.pth", "repo": tmp_path / "repo", "paths": [tmp_path / "repo"]}
    torchferry.convert(f"{tmp_path}/repo/models/net.py:Net", None, tmp_path / "m.onnx", **options)
    assert_is_net(tmp_path / "m.onnx", model)


@pytest.mark.sweep
def test_with_no_fit_the_nearest_class_and_the_keys_that_differ_are_shown(tmp_path):
    model = saved_net(tmp_path, {"old.py": "print 'hello'"}, channels=3)
    torch.save(model.state_dict() | {"tail.gate": torch.ones(3)}, tmp_path / "net.pth")
    with pytest.raises(torchferry.ConversionError, match=r"net\.py:Net: only the checkpoint has tail\.gate") as caught:
        torchferry.convert(tmp_path / "net.pth", None, tmp_path / "m.onnx", repo=tmp_path / "repo")
    assert "old.py: SyntaxError" in caught.value.message


@pytest.mark.sweep
def test_without_a_repo_the_zoos_are_searched(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    model = torchvision.models.resnet18(num_classes=3)
    model.conv1 = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    torch.save({"epoch": 1, "state_dict": model.state_dict()}, tmp_path / "net.pth")
    result = torchferry.convert(tmp_path / "net.pth", None, tmp_path / "m.onnx")
    assert result.discovered["model"] == "torchvision:resnet18"
    assert_matches(tmp_path / "m.onnx", model, torch.rand(1, 1, 224, 224))
