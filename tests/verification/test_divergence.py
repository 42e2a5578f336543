import copy

import pytest
import torch
import torchvision
from helpers import Apply, needs_caffe2
from torch import nn

import torchferry

#: From the stem to the head, in convolutions, norms, a shortcut and a linear layer.
PLACES = """conv1.weight layer1.0.bn1.bias layer1.1.conv2.weight layer2.0.downsample.0.weight layer2.1.bn2.weight
layer3.0.conv1.weight layer3.1.bn1.running_mean layer4.0.conv2.weight layer4.1.conv1.weight fc.bias"""


def parting(path, model, x):
    with pytest.raises(torchferry.ConversionError) as raised:
        torchferry.verify(path, model, x)
    return raised.value


def spoiled(model, place):
    model = copy.deepcopy(model)
    tensor = model.state_dict()[place]
    tensor += 0.02 * (tensor.std() if tensor.std() > 0 else 1) * torch.randn_like(tensor)
    return model


@pytest.mark.parametrize("maker", ["torchferry", "torch"])
def test_ten_faults_at_different_depths(tmp_path, maker):
    model, x = torchvision.models.resnet18(num_classes=10).eval(), torch.randn(1, 3, 64, 64)
    (torchferry if maker == "torchferry" else torch.onnx).export(model, (x,), tmp_path / "m.onnx")
    for place in PLACES.split():
        found = parting(tmp_path / "m.onnx", spoiled(model, place), x).first_wrong
        assert place.rpartition(".")[0] in found["modules"] and len(found["modules"]) <= 2
        assert found["error_before"] < 1e-5 < found["error_after"]


def _block(x, first, second, third):
    y = first(x).relu()
    y = y + second(y).sigmoid()
    return third(y).mean((2, 3))


def _model():
    return Apply(_block, first=nn.Conv2d(3, 4, 3), second=nn.Conv2d(4, 4, 3, padding=1), third=nn.Conv2d(4, 2, 1))


@pytest.mark.parametrize("target", ["tf", "tf-frozen", "tflite", pytest.param("caffe2", marks=needs_caffe2)])
def test_every_target_names_the_module_the_line_and_the_node(tmp_path, target):
    model, x = _model(), torch.randn(1, 3, 8, 9)
    path = torchferry.convert(model, x, tmp_path / "out", target).files[0]
    error = parting(path, spoiled(model, "layers.second.weight"), x)
    assert error.first_wrong["modules"] == ["layers.second"] and "layers.second" in error.first_wrong["node"]
    assert "first diverge in 'layers.second'" in error.message and "second(y).sigmoid()" in error.where


def test_a_fault_between_modules_is_found_by_its_line(tmp_path):
    model, x = _model(), torch.randn(1, 3, 8, 9)
    torchferry.convert(model, x, tmp_path / "m.onnx")
    torchferry.edit(tmp_path / "m.onnx").replace("Sigmoid", "HardSigmoid", alpha=0.25).save(tmp_path / "bad.onnx")
    error = parting(tmp_path / "bad.onnx", model, x)
    assert error.first_wrong["modules"] == [""] and "sigmoid()" in error.where


def test_slow_growth_is_told_from_a_fault(tmp_path):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(60)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    torchferry.convert(model, x := torch.randn(4, 16), tmp_path / "m.onnx")
    for layer in model:
        layer.weight.data *= 1 + 2e-6
    error = parting(tmp_path / "m.onnx", model, x)
    assert error.first_wrong is None and "grows slowly" in error.message
