import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import IMAGE, Apply, command, command_json, needs_caffe2, write
from PIL import Image
from skimage import data
from torch import nn

import torchferry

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


def test_pre_and_post_take_any_size_and_run_writes_a_png_with_no_torch(tmp_path, monkeypatch):
    write(tmp_path, {"net.py": DENOISER, "blocked/torch/__init__.py": "raise ImportError"})
    PHOTO.save(tmp_path / "cat.png")
    words = "net.py:Noise --pre net.py:pre --post net.py:post --input image=cat.png --input sigma=[0.1] -o m.onnx"
    status, result = command_json("convert", *words.split(), "--dynamic", "image=_,_,height,width", cwd=tmp_path)
    assert status == 0 and not result["valid_for"] and [port["name"] for port in result["inputs"]] == ["image", "sigma"]
    PHOTO.crop((0, 0, 40, 33)).save(tmp_path / "small.png")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "blocked"), os.environ.get("PYTHONPATH", "")]))
    done = command("run", "m.onnx", "--input", "small.png", "--input", "sigma=0.3", "-o", "clean.png", cwd=tmp_path)
    assert done.returncode == 0 and "output: float32 [1, 3, 33, 40], from" in done.stdout
    exec((tmp_path / "net.py").read_text(), net := {})
    x = torchvision.transforms.functional.to_tensor(Image.open(tmp_path / "small.png"))[None]
    expected = net["post"](net["Noise"]()(net["pre"](x), 0.3), x)[0].permute(1, 2, 0).detach() * 255
    assert np.abs(np.asarray(Image.open(tmp_path / "clean.png")) - expected.numpy()).max() <= 0.51


def test_a_uint8_image_goes_in_and_boxes_come_out_after_nms(tmp_path):
    def post(cells, image):
        rows = cells.flatten(2)[0].T.sigmoid()
        boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1) * image.shape[0]
        kept = torchvision.ops.nms(boxes, rows[:, 4], 0.8)
        return {"boxes": boxes[kept], "scores": rows[kept, 4]}

    def pre(image):
        return F.interpolate(image.permute(2, 0, 1)[None] / 25, (32, 32), mode="bilinear")

    PHOTO.save(path := tmp_path / "cat.png")
    model, options = nn.Conv2d(3, 5, 8, 8), {"image": {"layout": "hwc", "dtype": "uint8"}, "pre": pre, "post": post}
    result = torchferry.convert(model, path, tmp_path / "m.onnx", dynamic={"image": {0: "h", 1: "w"}}, **options)
    assert result.inputs == [{"name": "image", "shape": ["h", "w", 3], "dtype": "uint8"}]
    image = torch.from_numpy(np.array(PHOTO))
    np.testing.assert_allclose(
        torchferry.load(result.files[0])(path)["boxes"], post(model(pre(image)), image)["boxes"].detach(), atol=1e-3
    )
    assert torchferry.verify(result.files[0], model, path, pre=pre, post=post).verified


@pytest.mark.parametrize("target", ["onnx", "tf", "tflite", pytest.param("caffe2", marks=needs_caffe2)])
def test_a_folder_is_padded_as_valid_for_says_and_a_bad_file_stops_nothing(tmp_path, target):
    (tmp_path / "in").mkdir()
    for name in "a.png", "b.PNG", "b.bmp":
        PHOTO.save(tmp_path / "in" / name)
    write(tmp_path, {"in/0.jpg": "no image", "in/notes.txt": "not one either"})
    model = Apply(lambda x: F.interpolate(1 - F.pixel_shuffle(F.pixel_unshuffle(x, 4), 4), scale_factor=2))
    result = torchferry.convert(
        model, tmp_path / "in" / "a.png", tmp_path / "m", target, dynamic=IMAGE, channels_last="tf" in target
    )
    status, outcome = command_json("run", result.files[0], "--input", "in", "-o", "out", cwd=tmp_path)
    assert status == 2 and [bool(run["error"]) for run in outcome["runs"]] == [True, False, False, False]
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["a.png.png", "b.PNG.png", "b.bmp.png"]
    assert np.array_equal(Image.open(tmp_path / "out/a.png.png"), 255 - np.asarray(PHOTO).repeat(2, 0).repeat(2, 1))


def test_arrays_classes_and_refusals(tmp_path):
    model = Apply(lambda x: {"scores": F.pixel_unshuffle(x, 2).mean((2, 3)) * 50, "file": x + 1})
    torchferry.convert(model, torch.rand(1, 3, 8, 8), tmp_path / "m.onnx", dynamic=IMAGE)
    np.save(tmp_path / "x.npy", x := np.random.rand(1, 3, 4, 6).astype(np.float32))
    status, outcome = command_json("run", "m.onnx", "--input", "x=x.npy", "-o", "o.npz", cwd=tmp_path)
    best = model(torch.from_numpy(x))["scores"].softmax(1).topk(5)
    assert (
        status == 0
        and [each["index"] for each in outcome["runs"][0]["outputs"][0]["classes"][0]] == best.indices[0].tolist()
    )
    assert np.array_equal(np.load(tmp_path / "o.npz")["file"], x + 1)
    done = command("run", "m.onnx", "--input", "1x3x5x4", cwd=tmp_path)
    assert done.returncode == 2 and "valid only where height is a multiple of 2" in done.stderr
    done = command("run", "m.onnx", "--input", "x.npy", "-o", "x.npy", cwd=tmp_path)
    assert done.returncode == 2 and np.array_equal(np.load(tmp_path / "x.npy"), x)
