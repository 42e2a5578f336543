"""An ordinary .pt2 loads without trust, and one that holds code does not."""

import io
import json
import logging
import os
import zipfile

import pytest
import torch
from torch import nn

from torchferry.core.errors import UsageError
from torchferry.sources.models import exported_programs


class Varied(nn.Module):
    """It has derived sizes, a guard, a constant, a string, nested graphs, and a size that depends on the data."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.offset = torch.ones(3)

    def forward(self, x, extras, mode="tanh"):
        y = nn.functional.gelu(self.linear(x) + self.offset, approximate=mode)
        with torch.no_grad():
            y = torch.einsum("ij,j->ij", y, extras["gain"])
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        if x.shape[0] % 2 == 0:
            y = y.reshape(x.shape[0] // 2, -1)
        return {"positive": y[y > 0], "head": y[: int(x.shape[0] * 0.25) + 1]}


INPUTS = (torch.linspace(-1, 1, 24).reshape(8, 3), {"gain": torch.ones(3)}, "tanh")
MODEL = Varied()


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "m.pt2"
    shapes = ({0: torch.export.Dim.AUTO}, {"gain": None}, None)
    torch.export.save(torch.export.export(MODEL, INPUTS, dynamic_shapes=shapes), path)
    return path


def test_an_ordinary_program_needs_no_trust(ordinary):
    program = exported_programs.load(ordinary, trust=False)
    torch.testing.assert_close(program.module()(*INPUTS), MODEL(*INPUTS))


def rewritten(source, path, suffix, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    return path


def test_a_pickled_example_runs_only_when_trusted(ordinary, tmp_path, monkeypatch):
    # torch logs the fallback with a broken format, for which pytest would fail the test.
    monkeypatch.setattr(logging.getLogger("torch._export.serde.serialize"), "disabled", True)
    marker = tmp_path / "ran"

    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(marker), 0o777, True)

    pickled = io.BytesIO()
    torch.save(((MakesFolder(),), {}), pickled)
    path = rewritten(ordinary, tmp_path / "m.pt2", "sample_inputs/model.pt", lambda _: pickled.getvalue())
    with pytest.raises(UsageError, match="--trust-pickle"):
        exported_programs.load(path, trust=False)
    assert not marker.exists()
    exported_programs.load(path, trust=True)
    assert marker.exists()


#: For each place where torch would evaluate text: what is there in an ordinary file, and what replaces it.
EDITS = {
    "size": ('"expr_str": "', '"expr_str": "print(1) or '),
    "guard": ('"guards_code": [', '"guards_code": ["print(1)", '),
    "operator": ("torch.ops.aten.gelu.default", "torch.os.getcwd"),
    "name": ('"forward_arg_names": ["', '"forward_arg_names": ["_=print(1), '),
}


@pytest.mark.parametrize("place", EDITS)
def test_text_that_torch_would_evaluate_needs_trust(ordinary, tmp_path, place):
    def edit(content):
        return json.dumps(json.loads(content)).replace(*EDITS[place], 1)

    path = rewritten(ordinary, tmp_path / "m.pt2", "models/model.json", edit)
    with pytest.raises(UsageError, match="--trust-pickle"):
        exported_programs.load(path, trust=False)
