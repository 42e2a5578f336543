"""A conversion leaves the model's large weights with the values and the memory that they had."""

import gc
import zlib

import torch
from helpers import assert_matches
from torch import nn

import torchferry
from torchferry.compat import torch_private
from torchferry.sources import fingerprint
from torchferry.sources.copy_on_write import TensorCopy


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


def test_large_weights_that_the_model_writes_to_are_restored(tmp_path):
    model = Decaying(128, 128)
    before = model.weight.detach().clone()
    torchferry.convert(model, torch.randn(2, 128), tmp_path / "m.onnx")
    assert torch.equal(model.weight, before)


def test_the_model_can_still_be_trained_and_keeps_its_numpy_views(tmp_path):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    view = model[0].weight.detach().numpy()
    before = model[1].weight.detach().clone()
    torchferry.convert(model, torch.randn(2, 128), tmp_path / "m.onnx")

    model(torch.randn(2, 128)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(torch.from_numpy(view), model[0].weight)
    assert not torch.equal(model[1].weight, before)


def test_the_checksum_reads_every_value_and_leaves_the_weight_shared():
    weight = torch.randn(300, 500)
    whole = zlib.crc32(weight.clone().numpy().tobytes())
    transposed = zlib.crc32(weight.T.contiguous().numpy().tobytes())
    snapshot_copy = TensorCopy(weight)
    assert fingerprint.checksum([weight]) == fingerprint.checksum([weight.double()]) == whole
    assert fingerprint.checksum([weight.T]) == transposed
    assert torch_private.is_copy_on_write(weight) and snapshot_copy.matches(weight)


class Switched(nn.Module):
    """It says that it is in eval mode, but only its own `train` makes it so."""

    def __init__(self):
        super().__init__()
        self.training = False
        self.factor = 2.0

    def train(self, mode=True):
        self.factor = 2.0 if mode else 3.0
        return super().train(mode)

    def forward(self, x):
        return x * self.factor


def test_a_layer_with_a_train_method_of_its_own_is_switched(tmp_path):
    model = nn.Sequential(Switched())
    model.training = False
    x = torch.randn(4)
    torchferry.convert(model, x, tmp_path / "m.onnx")
    assert_matches(tmp_path / "m.onnx", model.eval(), x)


def test_the_garbage_collector_is_left_as_it_was(tmp_path):
    before = gc.get_threshold()
    torchferry.convert(nn.ReLU(), torch.randn(4), tmp_path / "m.onnx")
    assert gc.get_threshold() == before
