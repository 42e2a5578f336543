import json
import re
import shlex
import shutil
from pathlib import Path

import operator_table
import pytest
import skimage.data
import torch
from helpers import IMAGE, command, write
from PIL import Image

import torchferry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: What only a checkout of somebody's repo, an engine of the reader's or a long download provides.
OUTSIDE = re.compile(r"record |:Darknet|:FFDNet|:SwinTransformer|ffdnet\.onnx|--outputs|--install|torchvision:")
NET = """
    import torch

    class Net(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 4, 1))

        def forward(self, x):
            return super().forward(x)
"""


def commands(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    return [
        line
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
        for line in block.splitlines()
        if line.startswith("torchferry ")
    ]


@pytest.fixture
def desk(tmp_path):
    """The files that the pages speak of."""
    write(tmp_path, {"models.py": NET})
    model, x = f"{tmp_path}/models.py:Net", torch.rand(1, 3, 32, 32)
    torchferry.convert(model, x, tmp_path / "model.onnx", dynamic=IMAGE, opset=11)
    torchferry.convert(model, x, tmp_path / "in.onnx", input_names=["input.1"])
    shutil.copy(tmp_path / "model.onnx", tmp_path / "old.onnx")
    (tmp_path / "photos").mkdir()
    for index, name in enumerate(["cat.jpg", *(f"photos/{number}.jpg" for number in range(6))]):
        Image.fromarray(skimage.data.chelsea()[index * 9 :]).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(not OUTSIDE.search(x) for x in commands(page))], ids=lambda page: page.name
)
def test_the_commands_run(page, desk):
    for line in (line for line in commands(page) if not OUTSIDE.search(line)):
        done = command(
            *shlex.split(line.replace("MODEL", "models.py:Net --input 1x3x8x8"), comments=True)[1:], cwd=desk
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


def test_the_other_commands_have_only_flags_that_exist():
    public = json.loads((ROOT / "tests/public.json").read_text(encoding="utf-8"))
    for words in (shlex.split(line.partition(" -- ")[0], comments=True) for page in PAGES for line in commands(page)):
        assert {word for word in words if word.startswith("--")} <= set(public[" ".join(words[:2])]), words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (file or page.name)).read_text(encoding="utf-8"), re.MULTILINE
        )
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_table_of_operators_follows_the_rules():
    assert (ROOT / "docs/operators.md").read_text(encoding="utf-8").strip() == operator_table.page()
