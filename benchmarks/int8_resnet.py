"""The trained ResNet-18 in int8 against our float file, on crops of the photographs that come with scikit-image.

Calibration and judging take different photographs.
"""

import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import torchferry

FOLDER = Path(skimage.data.data_dir)
CALIBRATION = ["astronaut.png", "motorcycle_left.png", "rocket.jpg", "camera.png", "brick.png", "coins.png"]
JUDGING = ["chelsea.png", "coffee.png", "motorcycle_right.png", "clock_motion.png", "grass.png", "gravel.png"]


def crops(names, count, folder):
    random = np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        image = Image.open(FOLDER / names[index % len(names)]).convert("RGB")
        side = int(min(image.size) * random.uniform(0.4, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        image.crop((left, top, left + side, top + side)).save(folder / f"{index}.png")
    return folder


def main(suffix=".onnx"):
    with tempfile.TemporaryDirectory() as name:
        wide, narrow, calibration = Path(name, f"float{suffix}"), Path(name, f"int8{suffix}"), Path(name, "calibration")
        torchferry.convert("timm:resnet18.a1_in1k", None, wide)
        options = {"precision": "int8", "calibration": crops(CALIBRATION, 48, calibration)}
        print(*torchferry.convert("timm:resnet18.a1_in1k", None, narrow, **options).notes[-2:], sep="\n")
        agree = []
        with torchferry.load(wide) as first, torchferry.load(narrow) as second:
            for file in crops(JUDGING, 900, Path(name, "judging")).iterdir():
                [logits] = first(file).values()
                if 1 / np.exp(logits - logits.max()).sum() > 0.5:
                    agree.append(logits.argmax() == next(iter(second(file).values())).argmax())
        size = narrow.stat().st_size / wide.stat().st_size
        print(f"int8: {size:.3f} of the size; the same class on {np.mean(agree):.1%} of {len(agree)} confident crops")


if __name__ == "__main__":
    main()
