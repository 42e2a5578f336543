import contextlib
import http.client
import shutil
import subprocess
import sys
import urllib.parse

import pytest
import torch
from helpers import IMAGE, Apply, command, needs_caffe2, write
from playwright.sync_api import expect, sync_playwright
from torch import nn

import torchferry

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def opened(url):
    """No request may leave localhost, or be stopped on its way there."""
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET) as browser,
    ):
        page, hosts, blocked = browser.new_page(), set(), []
        page.on("request", lambda request: hosts.add(urllib.parse.urlsplit(request.url).hostname))
        page.on("console", lambda line: "Content Security Policy" in line.text and blocked.append(line.text))
        page.goto(url)
        yield page
        assert hosts <= {"127.0.0.1", None} and not blocked


def _model():
    layers = {"first": nn.Conv2d(3, 4, 3, padding=1), MARKUP: nn.Conv2d(4, 3, 1)}
    return Apply(lambda x, **own: own[MARKUP](own["first"](x).relu()).sigmoid(), **layers)


def test_the_report_of_a_success_and_of_a_mismatch(tmp_path):
    model, x, report = _model(), torch.rand(1, 3, 16, 16), tmp_path / "r.html"
    result = torchferry.convert(
        model, x, tmp_path / "m.onnx", dynamic=IMAGE, ranges={"batch": (1, 3)}, output_names=[MARKUP], report=report
    )
    with opened(report.as_uri()) as page:
        assert page.inner_text("body").startswith("Verified") and "batch is between 1 and 3" in page.inner_text(
            "#validity"
        )
        assert (
            page.locator("#probes tr").count() == len(result.checks) + 1 and page.locator("#layers circle").count() == 4
        )
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [16] * 3
        assert MARKUP in page.inner_text(
            "#probes"
        ) and f"torch {torch.__version__.partition('+')[0]}" in page.inner_text("#versions")
    model.layers[MARKUP].bias.data += 0.01
    with pytest.raises(torchferry.ConversionError):
        torchferry.verify(tmp_path / "m.onnx", model, x, report=report)
    with opened(report.as_uri()) as page:
        assert page.inner_text("h1") == "Does not match" and f"first diverge in 'layers.{MARKUP}'" in page.inner_text(
            "header"
        )
        assert "fails" in page.inner_text("#probes tr.bad") and f"first wrong: layers.{MARKUP}" in page.text_content(
            "#layers"
        )
        assert page.locator("img").count() == 3


def test_a_refusal_has_a_report_with_its_line_and_its_command(tmp_path):
    write(
        tmp_path,
        {"my net.py": "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x): return x.no_such()"},
    )
    assert (
        command(
            "convert", "my net.py:Net", "--input", "2x3", "-o", "m.onnx", "--report", "r.html", cwd=tmp_path
        ).returncode
        == 2
    )
    with opened((tmp_path / "r.html").as_uri()) as page:
        assert page.inner_text("h1") == "Refused" and "x.no_such()" in page.inner_text("header pre")
        assert page.inner_text("#command").startswith("torchferry convert 'my net.py:Net' --input 2x3")


@pytest.mark.parametrize("target", ["onnx", "tf", "tf-frozen", "tflite", pytest.param("caffe2", marks=needs_caffe2)])
def test_view_draws_the_graph_and_serves_nothing_else(tmp_path, target):
    name = 'a "b" & #c' + {"onnx": ".onnx", "tf-frozen": ".pb", "tflite": ".tflite"}.get(target, "")
    path = torchferry.convert(_model(), torch.rand(1, 3, 8, 8), tmp_path / name, target).files[0]
    write(tmp_path, {"secret.txt": "mine"})
    words = [sys.executable, "-m", "torchferry", "view", path, "--no-browser"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        url = server.stdout.readline().split()[2]
        with opened(url) as page:
            expect(page.locator(".graph-node", has_text="Conv").first).to_be_visible(timeout=120_000)
            assert page.locator(".graph-node", has_text="Conv").count() >= 2
        for place, host, status in ("/data/secret.txt", "localhost", 404), ("/", "elsewhere.example", 403):
            connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
            connection.request("GET", place, headers={"Host": host})
            assert connection.getresponse().status == status
