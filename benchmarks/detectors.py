"""torchvision's detectors, whole and with a dynamic image size, against PyTorch with detections and with none.

Weights are seeded. The score threshold is put where two of six images have no detection.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torchvision.models import detection

import torchferry

SIZES = [(120, 160), (97, 131), (200, 110)]
SMALL = {"min_size": 128, "max_size": 192}
PROPOSALS = {"rpn_pre_nms_top_n_test": 100, "rpn_post_nms_top_n_test": 30, "box_detections_per_img": 10}
MODELS = {
    "faster_rcnn": lambda **common: detection.fasterrcnn_resnet50_fpn(**common, **SMALL, **PROPOSALS),
    "mask_rcnn": lambda **common: detection.maskrcnn_resnet50_fpn(**common, **SMALL, **PROPOSALS),
    "retinanet": lambda **common: detection.retinanet_resnet50_fpn(**common, **SMALL, detections_per_img=10),
    "ssdlite": lambda **common: detection.ssdlite320_mobilenet_v3_large(**common, detections_per_img=10),
}


def image(height, width, contrast=1.0):
    blobs = torch.nn.functional.interpolate(torch.rand(1, 3, 8, 8), (height, width), mode="bilinear")[0]
    return 0.5 + contrast * (0.8 * blobs + 0.2 * torch.rand(3, height, width) - 0.5)


def is_class_head(key, weight):
    is_ssd = "classification" in key and key.endswith(".1.weight") and weight.dim() == 4
    return is_ssd or key.endswith(("cls_score.weight", "cls_logits.weight"))


def build(name):
    """Batch norm learns the images' statistics, and the class heads get wide weights, so that no scores tie."""
    torch.manual_seed(0)
    model = MODELS[name](weights_backbone=None, num_classes=4)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            torch.nn.init.constant_(module.weight, 0.3)
            torch.nn.init.constant_(module.bias, 0.3)
    batch = model.eval().transform([image(120, 160) for _ in range(4)])[0].tensors
    features = model.train().backbone(batch)
    if name == "ssdlite":
        model.head(list(features.values()))
    for key, weight in model.named_parameters():
        if is_class_head(key, weight):
            torch.nn.init.normal_(weight, std=3 / weight[0].numel() ** 0.5)
    return model.eval()


def check(name):
    model = build(name)
    head = getattr(model, "roi_heads", model)
    head.score_thresh = 0.0
    images = [image(*size, contrast) for contrast in (2.0, 0.1) for size in SIZES]
    ranked = sorted((float(model([x])[0]["scores"][0]), index) for index, x in enumerate(images))
    head.score_thresh = (ranked[1][0] + ranked[2][0]) / 2
    with tempfile.TemporaryDirectory() as folder:
        path, start, counts = Path(folder) / "model.onnx", time.perf_counter(), []
        torchferry.convert(model, ([images[ranked[-1][1]]],), path, dynamic={"images_0": {1: "height", 2: "width"}})
        seconds, session = time.perf_counter() - start, onnxruntime.InferenceSession(path)
    for x in images:
        [expected] = model([x])
        for got, wanted in zip(session.run(None, {"images_0": x.numpy()}), expected.values(), strict=True):
            np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-4, atol=1e-3, strict=True)
        counts.append(len(expected["scores"]))
    assert min(counts) == 0 < max(counts), counts
    print(f"{name}: converted in {seconds:.0f} s; right with {counts} detections", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    with torch.no_grad():
        for each in parser.parse_args().models:
            check(each)
