"""`torchferry run`, on images, folders and arrays, and the pre- and post-processing that a file can hold."""

import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import IMAGE, Apply, command, command_json, needs_caffe2, prepend_to_python_path, write
from PIL import Image
from skimage import data
from torch import nn

import torchferry

#: Both sides are odd, so every model here needs it padded.
PHOTO = Image.fromarray(data.chelsea()[:75, 100:201])

DENOISER = """
    import torch
    import torch.nn.functional as F

    class Noise(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.conv = torch.nn.Conv2d(12, 12, 3, padding=1)

        def forward(self, x, sigma):
            return F.pixel_shuffle(self.conv(F.pixel_unshuffle(x, 2)), 2) * sigma

    def pre(image):
        return F.pad(image, (0, image.shape[3] % 2, 0, image.shape[2] % 2), "replicate")

    def post(noise, image):
        return (image - noise[..., : image.shape[2], : image.shape[3]]).clamp(0, 1)
"""


@pytest.fixture(scope="module")
def denoiser(tmp_path_factory):
    """The folder in which the denoiser was converted with its `pre` and `post`, and the report of that."""
    folder = tmp_path_factory.mktemp("denoiser")
    write(folder, {"net.py": DENOISER})
    PHOTO.save(folder / "cat.png")
    words = "net.py:Noise --pre net.py:pre --post net.py:post --input image=cat.png --input sigma=[0.1] -o m.onnx"
    status, report = command_json("convert", *words.split(), "--dynamic", "image=_,_,height,width", cwd=folder)
    assert status == 0
    return folder, report


def denoise_in_pytorch(folder, image_name, sigma):
    """Returns the pixels, from 0 to 255 and not rounded."""
    net = runpy.run_path(folder / "net.py")
    image = torchvision.transforms.functional.to_tensor(Image.open(folder / image_name))[None]
    noise = net["Noise"]()(net["pre"](image), sigma)
    [clean] = net["post"](noise, image)
    return clean.permute(1, 2, 0).detach().numpy() * 255


def test_pre_and_post_make_a_file_that_takes_any_size(denoiser):
    _, report = denoiser
    assert not report["valid_for"]
    assert [port["name"] for port in report["inputs"]] == ["image", "sigma"]


def test_an_image_goes_in_and_a_png_comes_out_with_no_torch(denoiser, tmp_path, monkeypatch):
    folder, _ = denoiser
    PHOTO.crop((0, 0, 40, 33)).save(folder / "small.png")
    write(tmp_path, {"torch/__init__.py": "raise ImportError"})
    prepend_to_python_path(monkeypatch, tmp_path)

    done = command("run", "m.onnx", "--input", "small.png", "--input", "sigma=0.3", "-o", "clean.png", cwd=folder)

    assert done.returncode == 0
    assert "output: float32 [1, 3, 33, 40], from" in done.stdout
    actual = np.asarray(Image.open(folder / "clean.png"))
    expected = denoise_in_pytorch(folder, "small.png", 0.3)
    assert np.abs(actual - expected).max() <= 0.51


def test_a_uint8_image_goes_in_and_boxes_come_out_after_nms(tmp_path):
    def pre(image):
        return F.interpolate(image.permute(2, 0, 1)[None] / 25, (32, 32), mode="bilinear")

    def post(cells, image):
        rows = cells.flatten(2)[0].T.sigmoid()
        boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1) * image.shape[0]
        kept = torchvision.ops.nms(boxes, rows[:, 4], 0.8)
        return {"boxes": boxes[kept], "scores": rows[kept, 4]}

    photo = tmp_path / "cat.png"
    PHOTO.save(photo)
    model = nn.Conv2d(3, 5, 8, 8)
    options = {"image": {"layout": "hwc", "dtype": "uint8"}, "dynamic": {"image": {0: "h", 1: "w"}}}

    result = torchferry.convert(model, photo, tmp_path / "m.onnx", pre=pre, post=post, **options)

    assert result.inputs == [{"name": "image", "shape": ["h", "w", 3], "dtype": "uint8"}]
    image = torch.from_numpy(np.array(PHOTO))
    expected = post(model(pre(image)), image)
    actual = torchferry.load(result.files[0])(photo)
    np.testing.assert_allclose(actual["boxes"], expected["boxes"].detach(), atol=1e-3)
    assert torchferry.verify(result.files[0], model, photo, pre=pre, post=post).verified


def invert_and_double(x):
    """Takes only sides that are multiples of 4."""
    same = F.pixel_shuffle(F.pixel_unshuffle(x, 4), 4)
    return F.interpolate(1 - same, scale_factor=2)


@pytest.mark.parametrize("target", ["onnx", "tf", "tflite", pytest.param("caffe2", marks=needs_caffe2)])
def test_a_folder_is_padded_as_valid_for_says_and_a_bad_file_stops_nothing(tmp_path, target):
    write(tmp_path, {"in/0.jpg": "no image", "in/notes.txt": "not one either"})
    for name in ("a.png", "b.PNG", "b.bmp"):
        PHOTO.save(tmp_path / "in" / name)
    options = {"dynamic": IMAGE, "channels_last": target in ("tf", "tflite")}
    result = torchferry.convert(Apply(invert_and_double), tmp_path / "in/a.png", tmp_path / "m", target, **options)

    status, outcome = command_json("run", result.files[0], "--input", "in", "-o", "out", cwd=tmp_path)

    assert status == 2
    assert [bool(run["error"]) for run in outcome["runs"]] == [True, False, False, False]
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["a.png.png", "b.PNG.png", "b.bmp.png"]
    expected = 255 - np.asarray(PHOTO).repeat(2, 0).repeat(2, 1)
    assert np.array_equal(Image.open(tmp_path / "out/a.png.png"), expected)


def classify(x):
    """Takes only even sides. The second output has the name of a parameter of `np.savez`."""
    return {"scores": F.pixel_unshuffle(x, 2).mean((2, 3)) * 50, "file": x + 1}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("classifier") / "m.onnx"
    torchferry.convert(Apply(classify), torch.rand(1, 3, 8, 8), path, dynamic=IMAGE)
    return path


@pytest.fixture
def x(tmp_path):
    """An input of the classifier, which is also saved as x.npy."""
    array = torch.rand(1, 3, 4, 6).numpy()
    np.save(tmp_path / "x.npy", array)
    return array


def test_an_array_goes_in_and_the_top_classes_and_an_npz_come_out(classifier, x, tmp_path):
    status, outcome = command_json("run", classifier, "--input", "x=x.npy", "-o", "o.npz", cwd=tmp_path)
    assert status == 0
    [expected] = classify(torch.from_numpy(x))["scores"].softmax(1).topk(5).indices.tolist()
    scores = outcome["runs"][0]["outputs"][0]
    assert [entry["index"] for entry in scores["classes"][0]] == expected
    assert np.array_equal(np.load(tmp_path / "o.npz")["file"], x + 1)


def test_a_shape_outside_valid_for_is_refused(classifier):
    done = command("run", classifier, "--input", "1x3x5x4")
    assert done.returncode == 2
    assert "valid only where height is a multiple of 2" in done.stderr


def test_an_input_is_never_overwritten(classifier, x, tmp_path):
    done = command("run", classifier, "--input", "x.npy", "-o", "x.npy", cwd=tmp_path)
    assert done.returncode == 2
    assert np.array_equal(np.load(tmp_path / "x.npy"), x)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["cat.png"], "No value was given for 'sigma'."),
        (["cat.png", "image=cat.png"], "'image' was given twice"),
        (["cat.png", "[0.1]", "[0.2]"], "Too many inputs"),
    ],
)
def test_the_input_at_fault_is_named(denoiser, inputs, message):
    folder, _ = denoiser
    status, report = command_json("run", "m.onnx", *(f"--input={spec}" for spec in inputs), cwd=folder)
    assert status == 2
    assert message in report["error"]["message"]
