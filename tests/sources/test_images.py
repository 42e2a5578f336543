"""Image files of every common kind are read and preprocessed as the model's own library would."""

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


def save_rotated_with_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate clockwise by 90 degrees to display
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


#: For each file name: how the photo is saved, and the mean error in grey levels that the format may cause.
FILES = {
    "alpha.png": (PHOTO.convert("RGBA").save, 0),
    "palette.gif": (PHOTO.quantize(256).save, 4),
    "cmyk.tiff": (PHOTO.convert("CMYK").save, 0),
    "rotated.png": (save_rotated_with_exif, 0),
    "Кот 猫 #1.JPG": (lambda path: PHOTO.save(path, quality=98, subsampling=0), 2),
    "grey.bmp": (PHOTO.convert("L").save, 0),
    "grey alpha.png": (PHOTO.convert("LA").save, 0),
    "grey 16.png": (Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 257).save, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_image_file_is_read_as_the_photo(tmp_path, name):
    save, tolerance = FILES[name]
    path = tmp_path / name
    save(path)
    photo = PHOTO.convert("L") if "grey" in name else PHOTO
    expected = np.asarray(photo.convert("RGB")).transpose(2, 0, 1)[None]

    actual = ImagePreprocessing().read(path)
    assert actual.dtype == np.float32
    assert actual.shape == expected.shape
    assert np.abs(actual * 255 - expected).mean() <= tolerance + 1e-4

    letterboxed = ImagePreprocessing.of({"letterbox": 32, "grey": True}).read(path)
    assert letterboxed.shape == (1, 1, 32, 32)


@pytest.fixture
def png(tmp_path):
    path = tmp_path / "cat.png"
    PHOTO.save(path)
    return path


def test_an_absurdly_large_image_is_refused_with_its_size(png):
    # Bytes 12 to 33 are the header chunk: its type, the width, the height, five more bytes, and a checksum.
    content = png.read_bytes()
    header = b"IHDR" + struct.pack(">II", 12000, 12000) + content[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    png.write_bytes(content[:12] + header + checksum + content[33:])
    with pytest.raises(torchferry.ConversionError, match="12000 by 12000"):
        ImagePreprocessing().read(png)


def test_a_cut_off_image_is_refused_as_truncated(png):
    png.write_bytes(png.read_bytes()[:500])
    with pytest.raises(torchferry.ConversionError, match="truncated"):
        ImagePreprocessing().read(png)


def test_a_librarys_settings_give_the_tensor_of_its_own_transform(png):
    model = timm.create_model("mobilenetv3_small_050")
    transforms = {
        "timm:x": timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
        "torchvision:resnet50": torchvision.models.ResNet50_Weights.DEFAULT.transforms(),
    }
    for source, transform in transforms.items():
        settings, labels = preprocessing_and_labels(model, source)
        [actual] = ImagePreprocessing.of(settings).read(png)
        np.testing.assert_allclose(actual, transform(PHOTO), atol=1e-5)
        assert labels[281].startswith("tabby")


def test_preprocessing_is_stored_in_the_file_and_can_be_inverted(tmp_path, png):
    settings = {"bgr": True, "value_range": (-1, 1), "mean": (0.1, 0.2, 0.3), "std": 0.5, "crop": (40, 50)}
    torchferry.convert(torch.nn.Identity(), png, tmp_path / "m.onnx", image=settings)
    preprocessed = torchferry.load(tmp_path / "m.onnx")(png)["output"]

    centre = np.asarray(PHOTO)[18:58, 32:82]
    scaled_bgr = centre[..., ::-1] / 127.5 - 1
    expected = (scaled_bgr - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(preprocessed[0].transpose(1, 2, 0), expected, atol=1e-5)
    assert np.array_equal(ImagePreprocessing.of(settings).to_picture(preprocessed), centre)
