import argparse
import os
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.sources.models.checkpoints import load_weights


class Net(nn.Sequential):
    def __init__(self, width=3):
        super().__init__(nn.Linear(2, width), nn.BatchNorm1d(width))


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def as_if_on_a_gpu(state, path):
    torch.save(state, path.with_suffix(".cpu"))
    with zipfile.ZipFile(path.with_suffix(".cpu")) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1"))


BESIDE = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.7), "curve": np.arange(3), "epoch": 3}
WAYS = {
    "plain": (torch.save, "top level"),
    "DataParallel": (
        lambda s, p: torch.save({"state_dict": prefixed(s, "module.")}, p),
        "'state_dict', prefix 'module.'",
    ),
    "compiled": (lambda s, p: torch.save({"model": prefixed(s, "_orig_mod.")}, p), "prefix '_orig_mod.'"),
    "Lightning": (
        lambda s, p: torch.save({"state_dict": prefixed(s, "net.") | {"loss.w": torch.ones(1)}}, p),
        "prefix 'net.'",
    ),
    "objects beside": (lambda s, p: torch.save(BESIDE | {"ema": {"shadow": s}}, p), "'ema.shadow'"),
    "old format": (lambda s, p: torch.save(BESIDE | {"net": s}, p, _use_new_zipfile_serialization=False), "'net'"),
    "protocol 4": (lambda s, p: torch.save(s, p, pickle_protocol=4), "top level"),
    "GPU": (as_if_on_a_gpu, "top level"),
    "safetensors": (safetensors.torch.save_file, "top level"),
    "no counters": (lambda s, p: torch.save({k: v for k, v in s.items() if "num_batches" not in k}, p), "top level"),
}


def load(path, key=None, trust=False):
    model, diagnostics = Net(), Diagnostics()
    load_weights(model, path, diagnostics, key, trust)
    return model, diagnostics


@pytest.mark.parametrize("way", WAYS)
def test_checkpoints_as_people_save_them(tmp_path, way):
    saved, (save, words) = Net(), WAYS[way]
    save(saved.state_dict(), tmp_path / "w.pth")
    model, diagnostics = load(tmp_path / "w.pth")
    assert model[0].weight.equal(saved[0].weight) and words in diagnostics.notes[0] and not diagnostics.warnings


def test_a_whole_module_gives_its_weights_without_its_class(tmp_path):
    saved = nn.Sequential(*Net())
    torch.save({"model": nn.DataParallel(saved).half()}, tmp_path / "w.pt")
    assert load(tmp_path / "w.pt")[0][0].weight.equal(saved[0].weight.float())


def test_where_two_fit_it_says_how_to_choose(tmp_path):
    plain, averaged = Net(), Net()
    torch.save({"model": plain.state_dict(), "ema": averaged.state_dict()}, tmp_path / "w.pth")
    model, diagnostics = load(tmp_path / "w.pth")
    assert model[0].weight.equal(plain[0].weight) and "--weights-key ema" in diagnostics.warnings[0]
    assert load(tmp_path / "w.pth", "ema")[0][0].weight.equal(averaged[0].weight)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_runs_only_when_trusted(tmp_path, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        {"model": Net().state_dict(), "extra": Payload()}, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped
    )
    load(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()
    load(tmp_path / "w.pth", trust=True)
    assert (tmp_path / "ran").exists()


def cut_short(save):
    def write(path):
        save(Net(300).state_dict(), path)
        path.write_bytes(path.read_bytes()[:-900])

    return write


BAD = {
    "missing": lambda p: torch.save({k: v for k, v in Net().state_dict().items() if k != "0.bias"}, p),
    "extra": lambda p: torch.save(Net().state_dict() | {"2.weight": torch.ones(1)}, p),
    "shape 5x2, not 3x2": lambda p: torch.save(Net(5).state_dict(), p),
    "truncated": cut_short(torch.save),
    "truncated, damaged": cut_short(lambda s, p: torch.save(s, p, _use_new_zipfile_serialization=False)),
    "is truncated": cut_short(safetensors.torch.save_file),
    "Git LFS": lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
    "download page": lambda p: p.write_text("\n<!DOCTYPE html><html>Too large to scan</html>"),
    "empty": lambda p: p.touch(),
    "No such file": lambda p: None,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_checkpoint_names_the_file_and_the_cause(tmp_path, cause):
    BAD[cause](tmp_path / "w.pth")
    with pytest.raises(UsageError) as raised:
        load(tmp_path / "w.pth")
    assert "w.pth" in raised.value.message and cause in raised.value.message.replace(str(tmp_path), "")
