"""`inspect` on a checkpoint."""

import os

import torch
from helpers import command, command_json


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_entries_prefix_counts_and_layers_are_shown_and_no_code_runs(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)), torch.nn.Linear(4, 2).half())
    state = torch.nn.DataParallel(model).state_dict()
    torch.save({"epoch": 7, "model": state, "hook": MakesFolder(tmp_path / "made")}, tmp_path / "net.tar")

    status, report = command_json("inspect", tmp_path / "net.tar")
    text = command("inspect", tmp_path / "net.tar").stdout

    assert status == 0
    [entry] = report["entries"]
    assert (entry["name"], entry["prefix"]) == ("model", "module.")
    assert entry["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert entry["dtypes"] == {"float32": 6, "float16": 2}
    assert report["settings"] == {"epoch": "7"}
    assert "0 to 2, each: weight" in text
    assert "mkdir" in text
    assert not (tmp_path / "made").exists()
