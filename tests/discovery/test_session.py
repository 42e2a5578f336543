"""What the search finds in repos of several kinds. It runs in this process, without the child's limits, for speed."""

import argparse
import pickle
import sys

import pytest
import torch
from helpers import write

from torchferry.compat.scope import Compat
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.discovery import sandbox, scripts
from torchferry.discovery.search import Job
from torchferry.discovery.session import Session
from torchferry.discovery.source_tree import SourceTree
from torchferry.options.model import ArgumentTexts, ModelOptions
from torchferry.sources.models import loading

NETS = """
    from torch import nn

    class Stages(nn.Module):
        def __init__(self, base=8, depths=(1, 1), ratio=2.0, norm="none", act="relu"):
            super().__init__()
            self.act = nn.Tanh() if act == "tanh" else nn.ReLU()
            self.stages = nn.ModuleList()
            width = 4
            for index, depth in enumerate(depths):
                layers = [nn.Linear(width, base * 2**index)]
                width = base * 2**index
                for _ in range(depth):
                    layers += [nn.Linear(width, int(width * ratio)), nn.Linear(int(width * ratio), width)]
                if norm == "layer":
                    layers.append(nn.LayerNorm(width))
                self.stages.append(nn.Sequential(*layers))

        def forward(self, x):
            for stage in self.stages:
                x = self.act(stage(x))
            return x

    class Configured(nn.Module):
        def __init__(self, cfg):
            super().__init__()
            self.cfg = cfg
            self.layer = nn.Linear(4, cfg.net["width"])

        def forward(self, x):
            return self.layer(x) * self.cfg.gain

    class Attends(nn.Module):
        def __init__(self, dim, heads):
            super().__init__()
            self.attention = nn.MultiheadAttention(dim, heads, batch_first=True)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    class Upscales(nn.Module):
        def __init__(self, colors=1, scale=2):
            super().__init__()
            self.up = nn.Sequential(nn.Conv2d(1, colors * scale**2, 1), nn.PixelShuffle(scale))

        def forward(self, x):
            return self.up(x)
"""
FLAGS = """
    import argparse, nets
    parser = argparse.ArgumentParser()
    parser.add_argument("--base", type=int, default=8)
    parser.add_argument("--act", default="relu")
    if __name__ == "__main__":
        args = parser.parse_args()
        nets.Stages(args.base, act=args.act)
"""


class Repo:
    def __init__(self, folder):
        self.folder = folder
        write(folder, {"nets.py": NETS})

    def build(self, model, arguments):
        options = ModelOptions(model=model, args=ArgumentTexts(arguments))
        with Compat(Diagnostics()).active() as compat, loading.open_model(options, compat) as loaded:
            return loaded.model

    def save(self, name, *arguments, wrap=lambda state: state):
        self.model = self.build(f"{self.folder}/nets.py:{name}", arguments)
        torch.save(wrap(self.model.state_dict()), self.folder / "net.pth")

    def search(self, key=None, **given):
        job = Job(self.folder / "net.pth", self.folder, None, given, [], key, [], None, memory=0)
        (self.folder / Job.FILE_NAME).write_bytes(pickle.dumps(job))
        with Compat(Diagnostics()).active() as compat, Session(self.folder, compat) as session:
            for round_index, labels in enumerate(session.plan()["rounds"]):
                reports = [session.screen(round_index, index) for index in range(len(labels))]
                unsolved = [index for index, report in enumerate(reports) if report["is_solvable"]]
                reports += [session.solve(round_index, index) for index in unsolved]
                if any(report["fits"] for report in reports):
                    return session.decide()
        return None

    def assert_finds_it(self, shape=(2, 4), **options):
        """Returns the source of each argument."""
        verdict = self.search(**options)
        found = self.build(verdict["choice"]["model"], verdict["choice"]["arguments"])
        found.load_state_dict(self.model.state_dict())
        x = torch.randn(shape)
        torch.testing.assert_close(found.eval()(x), self.model.eval()(x))
        return {argument["name"]: argument["source"] for argument in verdict["arguments"]}


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "enter", lambda *_: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Repo(tmp_path)


@pytest.mark.parametrize(
    "arguments", [["base=12"], ["depths=(2, 1, 3)", "base=6"], ["ratio=1.5", "norm=layer", "depths=(3, 2)"]]
)
def test_sizes_depths_and_choices_are_solved_for(repo, arguments):
    repo.save("Stages", *arguments)
    sources = repo.assert_finds_it()
    assert sources == {"base": "weights", "depths": "weights", "ratio": "weights", "norm": "weights", "act": "default"}


def test_the_documented_command_that_the_weights_agree_with_is_believed(repo):
    write(repo.folder, {"train.py": FLAGS, "README.md": "python train.py --base 16 \\\n --act tanh"})
    repo.save("Stages", "base=16", "act=tanh")
    assert repo.assert_finds_it()["act"] == "repo"


def test_a_setting_in_the_checkpoint_goes_before_the_repo(repo):
    write(repo.folder, {"train.py": FLAGS})
    settings = {"args": argparse.Namespace(act="tanh"), "optimizer": {"param_groups": [], "act": "relu"}}
    repo.save("Stages", "act=tanh", wrap=lambda state: {"model": state, **settings})
    assert repo.assert_finds_it()["act"] == "checkpoint"


def test_a_config_object_is_made_of_the_file_that_fits(repo):
    write(repo.folder, {"a.yaml": "{gain: 2, lr: 1, net: {width: 5}}", "b.json": '{"gain": 3, "net": {"width": 6}}'})
    repo.save("Configured", "cfg:=torchferry.Config({'gain': 2, 'net': {'width': 5}})")
    assert repo.assert_finds_it() == {"cfg.gain": "repo", "cfg.net.width": "weights"}


def test_configs_that_disagree_on_what_only_forward_reads_are_refused_until_the_user_says(repo):
    write(repo.folder, {"a.yaml": "{gain: 2, net: {width: 5}}", "b.yaml": "{gain: 3, net: {width: 5}}"})
    repo.save("Configured", "cfg:=torchferry.Config({'gain': 3, 'net': {'width': 5}})")
    verdict = repo.search()
    assert "cfg.gain" in verdict["undecided"]
    assert {choice["where"] for choice in verdict["choices"]} == {"a.yaml", "b.yaml"}
    assert repo.assert_finds_it(gain=3)["cfg.gain"] == "user"


def test_heads_that_nothing_states_are_not_guessed(repo):
    repo.save("Attends", "dim=24", "heads=3")
    assert "--arg heads=VALUE" in repo.search()["undecided"]
    repo.assert_finds_it((2, 5, 24), heads=3)


def test_two_arguments_that_explain_one_size_equally_well_are_refused(repo):
    repo.save("Upscales", "scale=4")
    assert sorted(choice["arguments"] for choice in repo.search()["choices"]) == [["colors=4"], ["scale=4"]]


def test_classes_with_the_same_weights_are_told_apart_by_their_other_layers_or_refused(repo):
    twin = """
        from torch import nn
        from nets import Stages

        class Squashed(Stages):
            def __init__(self):
                super().__init__()
                self.squash = nn.Sigmoid()

            def forward(self, x):
                return self.squash(super().forward(x))
    """
    write(repo.folder, {"twin.py": twin})
    repo.save("Stages")
    repo.assert_finds_it()
    repo.save("Stages", wrap=dict)  # which drops the paths of the layers
    assert {choice["model"].rpartition(":")[2] for choice in repo.search()["choices"]} == {"Stages", "Squashed"}


def test_a_prefix_is_taken_off_and_one_of_several_models_must_be_chosen(repo):
    critic = torch.nn.Linear(7, 1).state_dict()
    repo.save("Stages", wrap=lambda state: {"g": {f"net.{key}": state[key] for key in state}, "d": critic})
    with pytest.raises(UsageError, match="--weights-key g or --weights-key d"):
        repo.search()
    repo.assert_finds_it(key="g")


@pytest.mark.parametrize(
    ("code", "is_script"),
    [
        ("for batch in range(3):\n    loss.backward()", True),
        ("from tools import main as run\nrun()", True),
        ("from tools import Trainer\ntrainer = Trainer()\ntrainer.train()", True),
        ("log = open('log.txt', mode='a')", True),
        ("from tools import Trainer\ntrainer = Trainer()", False),
        ("from tools import main\nif __name__ == '__main__':\n    main()", False),
        ("net = Net()\nprint(net(x).shape, open('names.txt').read())", False),
    ],
)
def test_a_script_is_known_by_its_syntax(tmp_path, code, is_script):
    tools = "class Trainer:\n    def train(self):\n        self.optimizer.step()\ndef main():\n    Trainer().train()\n"
    write(tmp_path, {"file.py": code, "tools.py": tools})
    tree = SourceTree(tmp_path)
    assert bool(scripts.work_on_import(tree.files[tmp_path.resolve() / "file.py"], tree)) == is_script
