import struct
import zlib

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from skimage import data

import torchferry
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.sources.models.hubs import preprocessing_and_labels

PHOTO = Image.fromarray(data.chelsea()[::4, ::4])


def _turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


#: How each is saved, and the grey levels that this loses.
FILES = {
    "alpha.png": (PHOTO.convert("RGBA").save, 0),
    "palette.gif": (PHOTO.quantize(256).save, 4),
    "cmyk.tiff": (PHOTO.convert("CMYK").save, 0),
    "turned.png": (_turned, 0),
    "Кот 猫 #1.JPG": (lambda path: PHOTO.save(path, quality=98, subsampling=0), 2),
    "grey.bmp": (PHOTO.convert("L").save, 0),
    "grey alpha.png": (PHOTO.convert("LA").save, 0),
    "grey 16.png": (Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 257).save, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_ordinary_files(tmp_path, name):
    save, loss = FILES[name]
    save(tmp_path / name)
    expected = np.asarray((PHOTO.convert("L") if "grey" in name else PHOTO).convert("RGB")).transpose(2, 0, 1)[None]
    got = ImagePreprocessing().read(tmp_path / name)
    assert (
        got.dtype == np.float32 and got.shape == expected.shape and np.abs(got * 255 - expected).mean() <= loss + 1e-4
    )
    assert ImagePreprocessing.of({"letterbox": 32, "grey": True}).read(tmp_path / name).shape == (1, 1, 32, 32)


def test_a_damaged_or_absurd_image_names_the_cause(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 12000, 12000) + content[24:29]
    (tmp_path / "huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    (tmp_path / "cut.png").write_bytes(content[:500])
    for name, cause in ("huge.png", "12000 by 12000"), ("cut.png", "truncated"):
        with pytest.raises(torchferry.ConversionError, match=cause):
            ImagePreprocessing().read(tmp_path / name)


def test_the_libraries_own_settings_give_their_own_tensors(tmp_path):
    PHOTO.save(path := tmp_path / "cat.png")
    model = timm.create_model("mobilenetv3_small_050")
    transforms = {
        "timm:x": timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
        "torchvision:resnet50": torchvision.models.ResNet50_Weights.DEFAULT.transforms(),
    }
    for source, transform in transforms.items():
        settings, labels = preprocessing_and_labels(model, source)
        np.testing.assert_allclose(ImagePreprocessing.of(settings).read(path)[0], transform(PHOTO), atol=1e-5)
        assert labels[281].startswith("tabby")


def test_settings_are_stored_repeated_and_undone(tmp_path):
    PHOTO.save(path := tmp_path / "cat.png")
    settings = {"bgr": True, "value_range": (-1, 1), "mean": (0.1, 0.2, 0.3), "std": 0.5, "crop": (40, 50)}
    torchferry.convert(torch.nn.Identity(), path, tmp_path / "m.onnx", image=settings)
    got = torchferry.load(tmp_path / "m.onnx")(path)["output"]
    centre = np.asarray(PHOTO)[18:58, 32:82]
    np.testing.assert_allclose(
        got[0].transpose(1, 2, 0), (centre[..., ::-1] / 127.5 - 1 - [0.1, 0.2, 0.3]) / 0.5, atol=1e-5
    )
    assert np.array_equal(ImagePreprocessing.of(settings).picture(got), centre)
