"""Weights are found in checkpoints however they were saved, and no code in a checkpoint runs unless it is trusted."""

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


def without(state, key_part):
    return {key: value for key, value in state.items() if key_part not in key}


def save_in_legacy_format(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def save_as_if_on_a_gpu(state, path):
    """Saves on the CPU, then replaces the pickled device string with "cuda:1"."""
    torch.save(state, path.with_suffix(".cpu"))
    with zipfile.ZipFile(path.with_suffix(".cpu")) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1"))


#: What training scripts save beside the weights.
EXTRAS = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.7), "curve": np.arange(3), "epoch": 3}

#: For each layout: how a state dict is saved, and where the note must say that the weights were found.
LAYOUTS = {
    "plain": (torch.save, "top level"),
    "DataParallel": (
        lambda state, path: torch.save({"state_dict": prefixed(state, "module.")}, path),
        "'state_dict', prefix 'module.'",
    ),
    "compiled": (lambda state, path: torch.save({"model": prefixed(state, "_orig_mod.")}, path), "prefix '_orig_mod.'"),
    "Lightning": (
        lambda state, path: torch.save({"state_dict": prefixed(state, "net.") | {"loss.w": torch.ones(1)}}, path),
        "prefix 'net.'",
    ),
    "objects beside": (lambda state, path: torch.save(EXTRAS | {"ema": {"shadow": state}}, path), "'ema.shadow'"),
    "legacy format": (lambda state, path: save_in_legacy_format(EXTRAS | {"net": state}, path), "'net'"),
    "protocol 4": (lambda state, path: torch.save(state, path, pickle_protocol=4), "top level"),
    "GPU": (save_as_if_on_a_gpu, "top level"),
    "safetensors": (safetensors.torch.save_file, "top level"),
    "no counters": (lambda state, path: torch.save(without(state, "num_batches"), path), "top level"),
}


def load(path, key=None, trust=False):
    """Returns a new Net with the checkpoint's weights, and the diagnostics of loading them."""
    model = Net()
    diagnostics = Diagnostics()
    load_weights(model, path, diagnostics, key, trust)
    return model, diagnostics


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found_and_a_note_says_where(tmp_path, layout):
    save, location = LAYOUTS[layout]
    saved = Net()
    save(saved.state_dict(), tmp_path / "w.pth")
    model, diagnostics = load(tmp_path / "w.pth")
    assert model[0].weight.equal(saved[0].weight)
    assert location in diagnostics.notes[0]
    assert not diagnostics.warnings


def test_a_pickled_module_gives_its_weights_without_its_class(tmp_path):
    saved = nn.Sequential(*Net())
    torch.save({"model": nn.DataParallel(saved).half()}, tmp_path / "w.pt")
    model, _ = load(tmp_path / "w.pt")
    assert model[0].weight.equal(saved[0].weight.float())


def test_where_two_state_dicts_fit_a_warning_says_how_to_choose(tmp_path):
    plain = Net()
    averaged = Net()
    torch.save({"model": plain.state_dict(), "ema": averaged.state_dict()}, tmp_path / "w.pth")

    model, diagnostics = load(tmp_path / "w.pth")
    assert model[0].weight.equal(plain[0].weight)
    assert "--weights-key ema" in diagnostics.warnings[0]

    model, _ = load(tmp_path / "w.pth", key="ema")
    assert model[0].weight.equal(averaged[0].weight)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_runs_only_when_trusted(tmp_path, zipped):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    path = tmp_path / "w.pth"
    torch.save({"model": Net().state_dict(), "extra": Payload()}, path, _use_new_zipfile_serialization=zipped)
    load(path)
    assert not marker.exists()
    load(path, trust=True)
    assert marker.exists()


def save_truncated(save, path):
    save(Net(300).state_dict(), path)
    path.write_bytes(path.read_bytes()[:-900])


#: What the message must say, and how to write a checkpoint with that fault.
BAD_CHECKPOINTS = {
    "missing": lambda path: torch.save(without(Net().state_dict(), "0.bias"), path),
    "extra": lambda path: torch.save(Net().state_dict() | {"2.weight": torch.ones(1)}, path),
    "shape 5x2, not 3x2": lambda path: torch.save(Net(5).state_dict(), path),
    "truncated": lambda path: save_truncated(torch.save, path),
    "truncated, damaged": lambda path: save_truncated(save_in_legacy_format, path),
    "is truncated": lambda path: save_truncated(safetensors.torch.save_file, path),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
    "download page": lambda path: path.write_text("\n<!DOCTYPE html><html>Too large to scan</html>"),
    "empty": lambda path: path.touch(),
    "No such file": lambda path: None,
}


@pytest.mark.parametrize("cause", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_names_the_file_and_the_cause(tmp_path, cause):
    BAD_CHECKPOINTS[cause](tmp_path / "w.pth")
    with pytest.raises(UsageError) as raised:
        load(tmp_path / "w.pth")
    assert "w.pth" in raised.value.message
    # pytest names the folder after the test case, so the folder's name must not count as a match.
    assert cause in raised.value.message.replace(str(tmp_path), "")
