"""When a file does not match its model, the error names the first layer at which the two diverge."""

import copy

import pytest
import torch
import torchvision
from helpers import Apply, needs_caffe2
from torch import nn

import torchferry

#: Weights of ResNet-18 from the stem to the head: convolutions, norms, a shortcut and a linear layer.
RESNET_WEIGHTS = [
    "conv1.weight",
    pytest.param("layer1.0.bn1.bias", marks=pytest.mark.sweep),
    pytest.param("layer1.1.conv2.weight", marks=pytest.mark.sweep),
    pytest.param("layer2.0.downsample.0.weight", marks=pytest.mark.sweep),
    pytest.param("layer2.1.bn2.weight", marks=pytest.mark.sweep),
    pytest.param("layer3.0.conv1.weight", marks=pytest.mark.sweep),
    "layer3.1.bn1.running_mean",
    pytest.param("layer4.0.conv2.weight", marks=pytest.mark.sweep),
    pytest.param("layer4.1.conv1.weight", marks=pytest.mark.sweep),
    "fc.bias",
]


def verification_error(path, model, x):
    with pytest.raises(torchferry.ConversionError) as raised:
        torchferry.verify(path, model, x)
    return raised.value


def with_noise_in(model, weight_name):
    """A copy of the model in which one weight is off by about 2% of its spread, or by 0.02 if it has none."""
    model = copy.deepcopy(model)
    weight = model.state_dict()[weight_name]
    spread = weight.std() if weight.std() > 0 else 1
    weight += 0.02 * spread * torch.randn_like(weight)
    return model


@pytest.fixture(scope="module", params=[torchferry.export, torch.onnx.export], ids=["torchferry", "torch"])
def exported_resnet(request, tmp_path_factory):
    """The file of a ResNet-18, as each exporter writes it, with the model and the example."""
    export = request.param
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10).eval()
    x = torch.randn(1, 3, 64, 64)
    path = tmp_path_factory.mktemp("resnet") / "m.onnx"
    export(model, (x,), path)
    return path, model, x


@pytest.mark.xdist_group("exported_resnet")
@pytest.mark.parametrize("weight_name", RESNET_WEIGHTS)
def test_a_fault_at_any_depth_is_traced_to_its_module(exported_resnet, weight_name):
    path, model, x = exported_resnet
    first_wrong = verification_error(path, with_noise_in(model, weight_name), x).first_wrong
    module_name = weight_name.rpartition(".")[0]
    assert module_name in first_wrong["modules"]
    assert len(first_wrong["modules"]) <= 2  # a convolution and the norm that is folded into it
    assert first_wrong["error_before"] < 1e-5 < first_wrong["error_after"]


def residual_block(x, first, second, third):
    y = first(x).relu()
    y = y + second(y).sigmoid()
    return third(y).mean((2, 3))


@pytest.fixture
def model():
    layers = {"first": nn.Conv2d(3, 4, 3), "second": nn.Conv2d(4, 4, 3, padding=1), "third": nn.Conv2d(4, 2, 1)}
    return Apply(residual_block, **layers)


@pytest.mark.parametrize("target", ["tf", "tf-frozen", "tflite", pytest.param("caffe2", marks=needs_caffe2)])
def test_every_target_names_the_module_the_line_and_the_node(tmp_path, model, target):
    x = torch.randn(1, 3, 8, 9)
    path = torchferry.convert(model, x, tmp_path / "out", target).files[0]
    error = verification_error(path, with_noise_in(model, "layers.second.weight"), x)
    assert error.first_wrong["modules"] == ["layers.second"]
    assert "layers.second" in error.first_wrong["node"]
    assert "first diverge in 'layers.second'" in error.message
    assert "second(y).sigmoid()" in error.where


def test_a_fault_between_modules_is_found_by_its_line(tmp_path, model):
    x = torch.randn(1, 3, 8, 9)
    torchferry.convert(model, x, tmp_path / "m.onnx")
    torchferry.edit(tmp_path / "m.onnx").replace("Sigmoid", "HardSigmoid", alpha=0.25).save(tmp_path / "bad.onnx")
    error = verification_error(tmp_path / "bad.onnx", model, x)
    assert error.first_wrong["modules"] == [""]  # the root module
    assert "sigmoid()" in error.where


def test_an_error_that_grows_slowly_is_blamed_on_no_layer(tmp_path):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(60)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    x = torch.randn(4, 16)
    torchferry.convert(model, x, tmp_path / "m.onnx")

    for layer in model:
        layer.weight.data *= 1 + 2e-6
    error = verification_error(tmp_path / "m.onnx", model, x)
    assert error.first_wrong is None
    assert "grows slowly" in error.message
