"""Checks torchvision's detectors, converted whole and with a dynamic image size, against PyTorch.

    python benchmarks/detectors.py
    python benchmarks/detectors.py ssdlite

The weights are seeded. The score threshold is put where two of six images have no detection, so each file is checked
both with detections and with none.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torchvision.models import detection

import torchferry

IMAGE_SIZES = [(120, 160), (97, 131), (200, 110)]
CONTRASTS = [2.0, 0.1]

_SMALL_IMAGES = {"min_size": 128, "max_size": 192}
_FEW_PROPOSALS = {"rpn_pre_nms_top_n_test": 100, "rpn_post_nms_top_n_test": 30, "box_detections_per_img": 10}
MODELS = {
    "faster_rcnn": functools.partial(detection.fasterrcnn_resnet50_fpn, **_SMALL_IMAGES, **_FEW_PROPOSALS),
    "mask_rcnn": functools.partial(detection.maskrcnn_resnet50_fpn, **_SMALL_IMAGES, **_FEW_PROPOSALS),
    "retinanet": functools.partial(detection.retinanet_resnet50_fpn, **_SMALL_IMAGES, detections_per_img=10),
    "ssdlite": functools.partial(detection.ssdlite320_mobilenet_v3_large, detections_per_img=10),
}


def random_image(height: int, width: int, contrast: float = 1.0) -> torch.Tensor:
    """Smooth blobs of colour, with a little noise."""
    blobs = torch.nn.functional.interpolate(torch.rand(1, 3, 8, 8), (height, width), mode="bilinear")[0]
    noise = torch.rand(3, height, width)
    return 0.5 + contrast * (0.8 * blobs + 0.2 * noise - 0.5)


def build(name: str) -> torch.nn.Module:
    """Returns a detector whose scores do not tie, as those of an untrained one would."""
    torch.manual_seed(0)
    model = MODELS[name](weights_backbone=None, num_classes=4)
    calibrate_batch_norms(model, head_too=name == "ssdlite")
    for key, weight in model.named_parameters():
        if is_class_head(key, weight):
            fan_in = weight[0].numel()
            torch.nn.init.normal_(weight, std=3 / fan_in**0.5)
    return model.eval()


def calibrate_batch_norms(model: torch.nn.Module, head_too: bool) -> None:
    """Has the batch norms learn the statistics of such images as the model will get."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            torch.nn.init.constant_(module.weight, 0.3)
            torch.nn.init.constant_(module.bias, 0.3)
    batch, _ = model.eval().transform([random_image(120, 160) for _ in range(4)])
    features = model.train().backbone(batch.tensors)
    if head_too:
        model.head(list(features.values()))


def is_class_head(key: str, weight: torch.Tensor) -> bool:
    """Whether the weight is that of the last layer before the class scores."""
    if key.endswith(("cls_score.weight", "cls_logits.weight")):
        return True
    # SSDlite has one such convolution for each feature map.
    return "classification" in key and key.endswith(".1.weight") and weight.dim() == 4


def set_threshold(model: torch.nn.Module, images: list[torch.Tensor]) -> torch.Tensor:
    """Sets the score threshold so that two images have no detection, and returns the image with the best score."""
    head = getattr(model, "roi_heads", model)
    head.score_thresh = 0.0
    best_scores = [float(model([image])[0]["scores"][0]) for image in images]
    ascending = sorted(best_scores)
    head.score_thresh = (ascending[1] + ascending[2]) / 2
    return images[best_scores.index(ascending[-1])]


@torch.no_grad()
def check(name: str) -> None:
    model = build(name)
    images = [random_image(*size, contrast) for contrast in CONTRASTS for size in IMAGE_SIZES]
    example = set_threshold(model, images)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        start = time.perf_counter()
        torchferry.convert(model, ([example],), path, dynamic={"images_0": {1: "height", 2: "width"}})
        seconds = time.perf_counter() - start
        session = onnxruntime.InferenceSession(path)

    detection_counts = []
    for image in images:
        [expected] = model([image])
        outputs = session.run(None, {"images_0": image.numpy()})
        for got, wanted in zip(outputs, expected.values(), strict=True):
            np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-4, atol=1e-3, strict=True)
        detection_counts.append(len(expected["scores"]))
    assert min(detection_counts) == 0 < max(detection_counts), detection_counts
    print(f"{name}: converted in {seconds:.0f} s; right with {detection_counts} detections", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    for name in parser.parse_args().models:
        check(name)


if __name__ == "__main__":
    main()
