"""The README and the pages in docs/ stay true: commands run, links lead somewhere, and tables are current."""

import json
import re
import runpy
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
README = ROOT / "README.md"
ARCHITECTURE = ROOT / "docs/architecture.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
#: Matches the commands that need a checkout of somebody's repo, an engine of the reader's, or a long download.
NEEDS_MORE = re.compile(
    r"record |:Darknet|:FFDNet|:SwinTransformer|ffdnet\.onnx|--outputs|--install|torchvision:|yolo11n|:MattingNetwork"
    r"|:Generator|:LightGlue|torch_geometric|torchaudio|:GradCam|int8_resnet|--generate|generators/"
    r"|--repo |checkpoints/"
    r"|hf:sentence-transformers/"
    r"|--for web"
    r"|--scheduler "
    r"|replay |:Autoencoder"
)
NET = """
    import torch

    class Net(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 4, 1))

        def forward(self, x):
            return super().forward(x)
"""


def commands(page):
    """Lists the `torchferry` commands in a page's shell blocks, each on one line."""
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if line.startswith("torchferry ")]


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[1]


def runnable_commands(page):
    return [line for line in commands(page) if not NEEDS_MORE.search(line)]


def pages_with_runnable_commands():
    """`make test` runs the README's commands, and the other pages are a sweep."""
    for page in PAGES:
        if runnable_commands(page):
            marks = [] if page == README else [pytest.mark.sweep]
            yield pytest.param(page, id=page.name, marks=marks)


def anchors(page):
    """Lists the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def readers_folder(tmp_path):
    """A folder with the files that the pages' commands name."""
    write(tmp_path, {"stream.py": first_block(ROOT / "docs/state.md", "python")})
    write(tmp_path, {"jobs.toml": first_block(ROOT / "docs/batch.md", "toml")})
    write(tmp_path, {"models.py": NET, "net.py": first_block(ARCHITECTURE, "python")})
    model = f"{tmp_path}/models.py:Net"
    x = torch.rand(1, 3, 32, 32)
    weights = tmp_path / "net.pth"
    torch.save(runpy.run_path(tmp_path / "models.py")["Net"]().state_dict(), weights)
    torchferry.convert(model, x, tmp_path / "model.onnx", weights=weights, dynamic=IMAGE, opset=11)
    torchferry.convert(model, x, tmp_path / "in.onnx", input_names=["input.1"])
    shutil.copy(tmp_path / "model.onnx", tmp_path / "old.onnx")

    (tmp_path / "photos").mkdir()
    photos = ["cat.jpg", *(f"photos/{number}.jpg" for number in range(6))]
    for index, name in enumerate(photos):
        Image.fromarray(skimage.data.chelsea()[index * 9 :]).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("page", list(pages_with_runnable_commands()))
def test_the_commands_run(page, readers_folder):
    for line in runnable_commands(page):
        words = shlex.split(line.replace("MODEL", "models.py:Net --input 1x3x8x8"), comments=True)
        done = command(*words[1:], cwd=readers_folder)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_only_flags_that_exist(page):
    public = json.loads((ROOT / "tests/public.json").read_text(encoding="utf-8"))
    for line in commands(page):
        # The words after `--` are a recorded script's.
        words = shlex.split(line.partition(" -- ")[0], comments=True)
        known_flags = public[" ".join(words[:2])]
        assert {word for word in words if word.startswith("--")} <= {*known_flags, "--help"}, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / (file or page.name)
        assert linked.is_file()
        if anchor:
            assert anchor in anchors(linked)


def test_the_readmes_pictures_exist():
    pictures = re.findall(r'<img src="(.*?)"', README.read_text(encoding="utf-8"))
    assert pictures
    assert all((ROOT / picture).is_file() for picture in pictures)


def test_the_architecture_page_names_only_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", ARCHITECTURE.read_text(encoding="utf-8"))
    missing = [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/torchferry" / path).exists()]
    assert not missing


def test_the_architecture_pages_model_converts_as_it_says(tmp_path):
    write(tmp_path, {"net.py": first_block(ARCHITECTURE, "python")})
    result = torchferry.convert(
        f"{tmp_path}/net.py:Net",
        torch.rand(1, 3, 32, 32),
        tmp_path / "net.onnx",
        dynamic={"x": {2: "height", 3: "width"}},
        opset=11,
    )
    text = ARCHITECTURE.read_text(encoding="utf-8")
    assert [guard["outcome"] for guard in result.guards] == ["merged"]
    assert all(limit["text"] in text for limit in result.valid_for)
    [repair] = result.repairs
    assert repair.endswith("net.py:12 in Net.forward became an If.")


def test_the_table_of_operators_follows_the_rules():
    assert (ROOT / "docs/operators.md").read_text(encoding="utf-8").strip() == operator_table.page()
