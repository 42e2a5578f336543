"""The HTML report and `torchferry view`, as a real browser shows them."""

import contextlib
import http.client
import shutil
import subprocess
import urllib.parse

import pytest
import torch
from helpers import IMAGE, Apply, command, needs_caffe2, write
from onnx_files import save_onnx_text
from playwright.sync_api import expect, sync_playwright
from processes import start_python
from torch import nn

import torchferry

pytestmark = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"),
    pytest.mark.xdist_group("browser"),
]

#: The name of a layer and of an output. A page that fails to escape it shows one image too many.
MARKUP = "<img src=x onerror=alert(1)>"
#: These keep the browser itself off the network.
OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        yield chromium
        chromium.close()


@contextlib.contextmanager
def open_page(browser, url):
    """Fails if the page requests anything beyond localhost, or anything that its own security policy blocks."""
    requested = []
    logged = []
    with browser.new_page() as page:
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: logged.append(message.text))
        page.goto(url)
        yield page
    assert {urllib.parse.urlsplit(url).hostname for url in requested} <= {"127.0.0.1", None}
    assert not [line for line in logged if "Content Security Policy" in line]


def two_convolutions():
    def forward(x, **layers):
        hidden = layers["first"](x).relu()
        return layers[MARKUP](hidden).sigmoid()

    layers = {"first": nn.Conv2d(3, 4, 3, padding=1), MARKUP: nn.Conv2d(4, 3, 1)}
    return Apply(forward, **layers)


def convert_with_report(folder, model, x):
    options = {"dynamic": IMAGE, "ranges": {"batch": (1, 3)}, "output_names": [MARKUP]}
    return torchferry.convert(model, x, folder / "m.onnx", report=folder / "r.html", **options)


def test_the_report_of_a_success_shows_the_probes_the_layers_and_the_images(browser, tmp_path):
    result = convert_with_report(tmp_path, two_convolutions(), torch.rand(1, 3, 16, 16))
    torch_release = torch.__version__.partition("+")[0]
    with open_page(browser, (tmp_path / "r.html").as_uri()) as page:
        assert page.inner_text("body").startswith("Verified")
        assert "batch is between 1 and 3" in page.inner_text("#validity")
        assert page.locator("#probes tr").count() == len(result.checks) + 1
        assert MARKUP in page.inner_text("#probes")
        assert page.locator("#layers circle").count() == 4
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [16] * 3
        assert f"torch {torch_release}" in page.inner_text("#versions")


def test_the_report_does_not_call_a_skipped_probe_a_pass(browser, tmp_path):
    path = save_onnx_text(tmp_path, "g (float[3,9] x) => (float[3,9] y) { s = Sigmoid(x)  y = Log(s) }")
    model = Apply(lambda x: x.sigmoid().log())
    torchferry.verify(path, model, torch.rand(3, 9) - 0.5, report=tmp_path / "r.html")
    with open_page(browser, (tmp_path / "r.html").as_uri()) as page:
        assert "not fully compared" in page.locator("#probes tr", has_text="100 times the values").first.inner_text()
        assert "although the graph is right" in page.inner_text("#probes")


def test_the_report_of_a_quantized_file_does_not_give_it_the_float_files_errors(browser, tmp_path):
    path = tmp_path / "m.onnx"
    model = nn.Linear(32, 32)
    x = torch.randn(2, 32)
    result = torchferry.convert(model, x, path, precision="int8-dynamic", report=tmp_path / "convert.html")
    torchferry.verify(path, model, x, report=tmp_path / "verify.html")
    with open_page(browser, (tmp_path / "convert.html").as_uri()) as page:
        assert "was quantized from a float file that matched" in page.inner_text("header")
        assert f"{result.precision['error']:.3g} against the float file" in page.inner_text("#quantization")
    with open_page(browser, (tmp_path / "verify.html").as_uri()) as page:
        assert "stated int8-dynamic error" in page.inner_text("header")


def test_the_report_of_a_mismatch_names_the_first_wrong_layer(browser, tmp_path):
    model = two_convolutions()
    x = torch.rand(1, 3, 16, 16)
    convert_with_report(tmp_path, model, x)
    model.layers[MARKUP].bias.data += 0.01

    with pytest.raises(torchferry.ConversionError):
        torchferry.verify(tmp_path / "m.onnx", model, x, report=tmp_path / "r.html")

    with open_page(browser, (tmp_path / "r.html").as_uri()) as page:
        assert page.inner_text("h1") == "Does not match"
        assert f"first diverge in 'layers.{MARKUP}'" in page.inner_text("header")
        assert "fails" in page.inner_text("#probes tr.bad")
        assert f"first wrong: layers.{MARKUP}" in page.text_content("#layers")
        assert page.locator("img").count() == 3


def test_the_report_of_a_refusal_has_its_line_and_its_command(browser, tmp_path):
    source = """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                return x.no_such()
    """
    write(tmp_path, {"my net.py": source})

    done = command("convert", "my net.py:Net", "--input", "2x3", "-o", "m.onnx", "--report", "r.html", cwd=tmp_path)

    assert done.returncode == 2
    with open_page(browser, (tmp_path / "r.html").as_uri()) as page:
        assert page.inner_text("h1") == "Refused"
        assert "x.no_such()" in page.inner_text("header pre")
        assert page.inner_text("#command").startswith("torchferry convert 'my net.py:Net' --input 2x3")


@contextlib.contextmanager
def viewer(path):
    """Runs `torchferry view` for the block, and yields its URL."""
    with start_python("-m", "torchferry", "view", path, "--no-browser", stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().split()[2]
        finally:
            server.kill()


def http_status(url, path, host):
    """Asks the server at `url` for a path, with `host` in the Host header."""
    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)) as connection:
        connection.request("GET", path, headers={"Host": host})
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("target", "suffix"),
    [
        ("onnx", ".onnx"),
        ("tf", ""),
        pytest.param("tf-frozen", ".pb", marks=pytest.mark.sweep),
        pytest.param("tflite", ".tflite", marks=pytest.mark.sweep),
        pytest.param("caffe2", "", marks=[needs_caffe2, pytest.mark.sweep]),
    ],
)
def test_view_draws_the_graph_and_serves_nothing_else(browser, tmp_path, target, suffix):
    awkward_path = tmp_path / f'a "b" & #c{suffix}'
    result = torchferry.convert(two_convolutions(), torch.rand(1, 3, 8, 8), awkward_path, target)
    write(tmp_path, {"secret.txt": "mine"})
    with viewer(result.files[0]) as url:
        with open_page(browser, url) as page:
            convolutions = page.locator(".graph-node", has_text="Conv")
            expect(convolutions.first).to_be_visible(timeout=120_000)
            assert convolutions.count() >= 2
        assert http_status(url, "/data/secret.txt", host="localhost") == 404
        assert http_status(url, "/", host="elsewhere.example") == 403
