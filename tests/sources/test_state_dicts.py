"""A checkpoint loads as it does in PyTorch, and no choice among its contents is made in silence."""

import argparse
import json
import shlex

import pytest
import safetensors.torch
import torch
from torch import nn

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.sources.models.checkpoints import load_weights


def load(model, path, trust=False):
    diagnostics = Diagnostics()
    load_weights(model, path, diagnostics, None, trust)
    return diagnostics


class OldScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(3))


class Scale(OldScale):
    """Version 1 stored the logarithm."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "scale"] = state[prefix + "scale"].exp()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


WRAPPINGS = {
    "plain": lambda model: model.state_dict(),
    "DataParallel": lambda model: {"state_dict": nn.DataParallel(model).state_dict()},
    "prefix": lambda model: nn.ModuleDict({"net": model}).state_dict(),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("layer", [OldScale, Scale])
def test_a_layer_gets_the_version_that_it_was_saved_with(tmp_path, wrapping, layer):
    saved = nn.Sequential(layer())
    torch.save(WRAPPINGS[wrapping](saved), tmp_path / "w.pth")
    expected = nn.Sequential(Scale())
    expected.load_state_dict(saved.state_dict())

    model = nn.Sequential(Scale())
    assert not load(model, tmp_path / "w.pth").warnings
    assert model[0].scale.equal(expected[0].scale)


def test_with_no_versions_a_layer_upgrades_as_in_pytorch_and_a_warning_says_so(tmp_path):
    safetensors.torch.save_file({"0.scale": torch.zeros(3)}, tmp_path / "w.safetensors")
    model = nn.Sequential(Scale())
    [warning] = load(model, tmp_path / "w.safetensors").warnings
    assert "0.scale" in warning
    assert model[0].scale.equal(torch.ones(3))


def test_a_layer_that_insists_on_a_version_loads_without_one(tmp_path):
    class Strict(OldScale):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert "version" in metadata
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    torch.save({"scale": torch.ones(3)}, tmp_path / "w.pth")
    model = Strict()
    load(model, tmp_path / "w.pth")
    assert model.scale.equal(torch.ones(3))


class WithExtraState(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


@pytest.mark.parametrize("extra", [{"gain": 3.0}, 7, torch.arange(3)], ids=["dict", "number", "tensor"])
def test_extra_state_reaches_its_layer(tmp_path, extra):
    torch.save({"epoch": 1, "model": nn.Sequential(WithExtraState(extra)).state_dict()}, tmp_path / "w.pth")
    model = nn.Sequential(WithExtraState(torch.zeros(1)))
    load(model, tmp_path / "w.pth")
    assert repr(model[0].extra) == repr(extra)


def test_extra_state_of_a_foreign_class_needs_trust(tmp_path):
    torch.save(WithExtraState({"args": argparse.Namespace(gain=3)}).state_dict(), tmp_path / "w.pth")
    model = WithExtraState()
    with pytest.raises(UsageError, match="--trust-pickle"):
        load(model, tmp_path / "w.pth")
    load(model, tmp_path / "w.pth", trust=True)
    assert model.extra["args"].gain == 3


@pytest.mark.parametrize("given", [".", "model.safetensors.index.json", "model-2.safetensors"])
def test_shards_load_by_their_folder_their_index_or_one_of_them(tmp_path, given):
    saved = nn.Linear(2, 2)
    names = {"weight": "model-1.safetensors", "bias": "model-2.safetensors"}
    for key, name in names.items():
        safetensors.torch.save_file({key: saved.state_dict()[key]}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    model = nn.Linear(2, 2)
    load(model, tmp_path / given)
    torch.testing.assert_close(model.state_dict(), saved.state_dict())

    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(UsageError, match=r"model-1\.safetensors, which is not there"):
        load(model, tmp_path / given)


def assert_computes(result, model):
    x = torch.randn(1, 2)
    with torchferry.load(result.files[0]) as run:
        [actual] = run(x).values()
    torch.testing.assert_close(torch.as_tensor(actual), model(x).detach())


def test_the_hint_for_extra_keys_is_a_way_out(tmp_path):
    saved = nn.Linear(2, 2)
    extras = {"aux.weight": torch.ones(1), "aux.bias": torch.ones(1), "anchors": torch.ones(1)}
    torch.save(saved.state_dict() | extras, tmp_path / "w.pth")
    arguments = (nn.Linear(2, 2), torch.ones(1, 2), tmp_path / "m.onnx")
    with pytest.raises(UsageError) as raised:
        torchferry.convert(*arguments, weights=tmp_path / "w.pth")
    flags = shlex.split(raised.value.hint.partition(", add ")[2].partition(". ")[0])
    assert flags == ["--ignore-key", "aux", "--ignore-key", "anchors"]
    assert_computes(torchferry.convert(*arguments, weights=tmp_path / "w.pth", ignore_keys=flags[1::2]), saved)


@pytest.mark.parametrize("name", ["num_batches_tracked", "scale_total_params"])
def test_a_buffer_that_is_only_named_like_a_counter_must_be_there(tmp_path, name):
    class Warmup(nn.Linear):
        def forward(self, x):
            return super().forward(x) * getattr(self, name)

    model = Warmup(2, 2)
    torch.save(model.state_dict(), tmp_path / "w.pth")
    model.register_buffer(name, torch.zeros(()))
    with pytest.raises(UsageError, match=name):
        load(model, tmp_path / "w.pth")


def test_a_rival_with_a_key_of_its_own_is_named(tmp_path):
    averaged = nn.Linear(2, 2).state_dict() | {"decay": torch.ones(())}
    torch.save({"model": nn.Linear(2, 2).state_dict(), "ema": averaged}, tmp_path / "w.pth")
    [warning] = load(nn.Linear(2, 2), tmp_path / "w.pth").warnings
    assert "--weights-key ema" in warning


def test_weights_that_only_the_model_ties_are_a_warning(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    torch.save(model.state_dict(), tmp_path / "w.pth")
    model[1].weight = model[0].weight
    [warning] = load(model, tmp_path / "w.pth").warnings
    assert "ties 0.weight" in warning


def test_a_file_of_several_models_says_which_it_gave_and_lets_the_user_choose(tmp_path):
    models = {"model": nn.Linear(2, 2), "ema": nn.Linear(2, 2)}
    torch.save(models | {"swa": nn.Linear(2, 2).state_dict()}, tmp_path / "all.pt")
    arguments = (tmp_path / "all.pt", torch.ones(1, 2), tmp_path / "m.onnx")

    result = torchferry.convert(*arguments)
    assert_computes(result, models["model"])
    [warning] = result.warnings
    assert "--weights-key ema" in warning
    assert "--weights-key swa" in warning

    result = torchferry.convert(*arguments, weights_key="ema")
    assert_computes(result, models["ema"])
    assert not result.warnings
