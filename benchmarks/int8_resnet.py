"""Measures the size of the trained ResNet-18 in int8, and how often it picks the same class as our float file.

    python benchmarks/int8_resnet.py

The images are crops of the photographs that come with scikit-image. Calibration and evaluation take different
photographs. The weights are downloaded through timm.
"""

import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import torchferry

MODEL = "timm:resnet18.a1_in1k"
CALIBRATION_PHOTOS = ["astronaut.png", "motorcycle_left.png", "rocket.jpg", "camera.png", "brick.png", "coins.png"]
EVALUATION_PHOTOS = ["chelsea.png", "coffee.png", "motorcycle_right.png", "clock_motion.png", "grass.png", "gravel.png"]
#: A crop counts only if the float file gives its top class more than this probability. Below it, classes nearly tie.
CONFIDENCE = 0.5


def write_crops(photos: list[str], count: int, folder: Path) -> Path:
    """Fills a new folder with square crops of random sizes and places, and returns it."""
    generator = np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        image = Image.open(Path(skimage.data.data_dir, photos[index % len(photos)])).convert("RGB")
        side = int(min(image.size) * generator.uniform(0.4, 1))
        left = int(generator.integers(image.width - side + 1))
        top = int(generator.integers(image.height - side + 1))
        image.crop((left, top, left + side, top + side)).save(folder / f"{index}.png")
    return folder


def compare_classes(float_file: Path, int8_file: Path, crops: Path) -> list[bool]:
    """Returns whether the two files agree, for each crop on which the float file is confident."""
    agreements = []
    with torchferry.load(float_file) as float_model, torchferry.load(int8_file) as int8_model:
        for crop in crops.iterdir():
            [logits] = float_model(crop).values()
            top_probability = 1 / np.exp(logits - logits.max()).sum()
            if top_probability > CONFIDENCE:
                [int8_logits] = int8_model(crop).values()
                agreements.append(logits.argmax() == int8_logits.argmax())
    return agreements


def main(suffix: str = ".onnx") -> None:
    with tempfile.TemporaryDirectory() as folder:
        float_file = Path(folder, f"float{suffix}")
        int8_file = Path(folder, f"int8{suffix}")
        torchferry.convert(MODEL, None, float_file)
        calibration = write_crops(CALIBRATION_PHOTOS, 48, Path(folder, "calibration"))
        result = torchferry.convert(MODEL, None, int8_file, precision="int8", calibration=calibration)
        print(*result.notes[-2:], sep="\n")
        evaluation = write_crops(EVALUATION_PHOTOS, 900, Path(folder, "evaluation"))
        agreements = compare_classes(float_file, int8_file, evaluation)
        size = int8_file.stat().st_size / float_file.stat().st_size
    share = np.mean(agreements)
    print(f"int8: {size:.3f} of the size; the same class on {share:.1%} of {len(agreements)} confident crops")


if __name__ == "__main__":
    main()
