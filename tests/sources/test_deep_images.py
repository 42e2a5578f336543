"""A grey image of more than 8 bits is read with the right white, or refused."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from torchferry.core.errors import UsageError
from torchferry.sources.inputs.images import ImagePreprocessing

LEVELS = np.arange(256).reshape(16, 16)


def read(tmp_path, values, **settings):
    Image.fromarray(values).save(tmp_path / "deep.tiff")
    return ImagePreprocessing.of({"grey": True} | settings).read(tmp_path / "deep.tiff")[0, 0]


@pytest.mark.parametrize(("scale", "dtype"), [(1 / 255, "float32"), (1, "float32"), (1, "int32"), (257, "uint16")])
def test_a_customary_range_needs_no_setting(tmp_path, scale, dtype):
    np.testing.assert_allclose(read(tmp_path, (LEVELS * scale).astype(dtype)), LEVELS / 255, atol=1e-6)


@pytest.mark.parametrize(("white", "dtype"), [(1.5, "float32"), (65535, "int32"), (255 << 23, "int32")])
def test_any_other_range_needs_its_white(tmp_path, white, dtype):
    values = (LEVELS * white / 255).astype(dtype)
    with pytest.raises(UsageError, match="--white"):
        read(tmp_path, values)
    np.testing.assert_allclose(read(tmp_path, values, white=white), LEVELS / 255, atol=1e-6)


def test_a_big_endian_tiff_is_read_rightly_or_refused(tmp_path):
    path = tmp_path / "deep.tiff"
    preprocessing = ImagePreprocessing.of({"white": 25500})
    tifffile.imwrite(path, (LEVELS * 100).astype("int16"), byteorder=">")
    np.testing.assert_allclose(preprocessing.read(path)[0, 0], LEVELS / 255, atol=1e-6)
    tifffile.imwrite(path, (LEVELS * 100).astype("int16"), byteorder=">", compression="zlib")
    with pytest.raises(UsageError, match="big-endian"):
        preprocessing.read(path)
