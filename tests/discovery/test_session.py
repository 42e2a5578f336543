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
from torchferry.discovery import examples, sandbox, scripts, trials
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


def script(*lines):
    return "\n".join(["import functools, nets", "from nets import Stages", "def main():", *(f"    {x}" for x in lines)])


def stored(**settings):
    return lambda state: {"model": state, "args": argparse.Namespace(**settings)}


@pytest.mark.parametrize("call", ["Stages(args.base, act='tanh')", "Stages(args.base)"])
def test_a_stored_setting_that_the_repo_uses_for_something_else_is_not_believed(repo, call):
    write(repo.folder, {"train.py": script(call, "Critic(args.act)")})
    repo.save("Stages", wrap=stored(base=8, act="relu" if "tanh" in call else "tanh"))
    assert "do not show act" in repo.search()["undecided"]


def test_a_stored_setting_that_only_has_the_name_of_an_argument_is_warned_of(repo):
    write(repo.folder, {"train.py": script("Stages(act=ALIASES.resolve(args.act))")})
    repo.save("Stages", wrap=stored(act="tanh"))
    assert "act='tanh' (net.pth)" in repo.search()["warnings"][0]


def test_the_state_of_a_loss_scaler_is_no_setting(repo):
    repo.save("Upscales", wrap=lambda state: {"model": state, "amp": {"loss_scaler0": {"scale": 1, "colors": 4}}})
    repo.assert_finds_it((1, 1, 4, 4))


@pytest.mark.parametrize(
    "lines",
    [
        ["make = functools.partial(Stages, 16, act='tanh')"],
        ["cls = Stages", "cls(16, act='tanh')"],
        ["models = {'a': Stages}", "models[args.model](16, act='tanh')"],
        ["getattr(nets, args.model)(base=16, act='tanh')"],
        ["nets.__dict__[args.model](base=16, act='tanh')"],
        ["wide(act='tanh')\ndef wide(**options):", "return Stages(16, **options)"],
    ],
)
def test_indirect_calls_are_read(repo, lines):
    write(repo.folder, {"train.py": script(*lines)})
    repo.save("Stages", "base=16", "act=tanh")
    repo.assert_finds_it()


def one_class(repo, parameters, layer, result, *lines):
    source = f"""
        from torch import nn
        class Net(nn.Module):
            def __init__(self, {parameters}):
                super().__init__()
                self.layer = {layer}
            def forward(self, x):
                return {result}
    """
    write(repo.folder, {"nets.py": source, "train.py": script(*lines or ["pass"])})


def test_an_argument_behind_kwargs_is_passed_or_warned_of(repo):
    layer = "nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(kwargs.get('slope', 0.1)))"
    one_class(repo, "**kwargs", layer, "self.layer(x)")
    repo.save("Net", "slope=0.5")
    assert "slope=0.1 (a default)" in repo.search()["warnings"][0]
    assert repo.assert_finds_it(slope=0.5) == {"slope": "user"}
    write(repo.folder, {"train.py": script("nets.Net(slope=0.5)")})
    assert repo.assert_finds_it() == {"slope": "repo"}


@pytest.mark.parametrize(
    ("parameter", "layer"),
    [
        ("kind=(4, 0.1)", "nn.Sequential(nn.Linear(4, kind[0]), nn.LeakyReLU(kind[1]))"),
        ("kind='ReLU'", "nn.Sequential(nn.Linear(4, 4), nn.PReLU() if kind == 'p' else getattr(nn, kind)())"),
    ],
)
def test_an_argument_that_the_weights_show_only_in_part_is_not_marked_as_shown(repo, parameter, layer):
    one_class(repo, parameter, layer, "self.layer(x - 9)")
    repo.save("Net")
    assert repo.assert_finds_it() == {"kind": "default"}


def test_calls_whose_models_need_other_inputs_disagree(repo):
    layer = "nn.Sequential(nn.Conv2d(3, 2, 1, stride), nn.Flatten(), nn.Linear(2 * 64, 2))"
    one_class(repo, "stride", layer, "self.layer(x)", "nets.Net(1)", "nets.Net(2)")
    repo.save("Net", "stride=2")
    assert "do not show stride" in repo.search()["undecided"]


def test_a_slow_and_vain_search_for_an_input_is_not_repeated_for_each_call(repo, monkeypatch):
    searches = []
    monkeypatch.setattr(examples, "infer", lambda model, *_, **__: searches.append(model))
    monkeypatch.setattr(trials, "_MAX_SECONDS_LOST", 0)
    one_class(repo, "gain", "nn.Linear(4, 4)", "self.layer(x)", *(f"nets.Net({gain})" for gain in range(5)))
    repo.save("Net", "gain=1")
    assert "Pass --input" in repo.search()["undecided"]
    assert len(searches) == 1


def test_global_settings_and_later_changes_are_warned_of(repo):
    lines = ["net = nets.Net().cuda()", "net.layer = nn.Linear(4, 4)", "net.best_score = 0"]
    one_class(repo, "", "nn.Linear(4, 4)", "self.layer(x) * args.gain", *lines)
    with (repo.folder / "nets.py").open("a") as file:
        file.write("\nimport argparse\nargs = argparse.Namespace(gain=2)")
    repo.save("Net")
    reads, changes = repo.search()["warnings"]
    assert "args.gain (nets.py:" in reads
    assert "building it: net.layer (train.py:5)." in changes


@pytest.mark.parametrize(
    "files",
    [
        {"run.sh": 'ACT="tanh"\npython train.py --base 16 --act $ACT'},
        {"run.sh": "for base in 12 16; do python train.py --base ${base} --act tanh; done"},
        {"job.slurm": "accelerate launch train.py --base=16 --act=tanh"},
        {"run.bat": "python train.py ^\n --base 16 --act tanh"},
        {"train.py": FLAGS.replace("    if __name__", "    parser.set_defaults(act='tanh')\n    if __name__")},
        {"a.yaml": "{base: 8, act: tanh}", "more/b.yaml": "{_base_: ../a.yaml, base: 16}"},
        {"a.yaml": "{base: 8, act: tanh, extends: b}", "b.yaml": "{defaults: [a, _self_], base: 16}"},
        {"a.yaml": "base: 16\nact: ${names.first}\nnames: {first: tanh}"},
        {"a.yaml": "!!python/object:argparse.Namespace {base: 16, act: tanh}"},
        {"A.JSON": '{"base": 16, // wide\n "act": "tanh",}'},
        {"a.ini": "[model]\nbase = 16\nact = tanh ; not relu"},
    ],
)
def test_settings_are_read_as_scripts_and_config_libraries_read_them(repo, files):
    write(repo.folder, {"train.py": FLAGS} | files)
    repo.save("Stages", "base=16", "act=tanh")
    repo.assert_finds_it()


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-8-sig"])
def test_a_config_in_another_encoding_is_read(repo, encoding):
    write(repo.folder, {"train.py": FLAGS})
    (repo.folder / "a.yaml").write_text("# 模型\nbase: 16\nact: tanh", encoding=encoding)
    repo.save("Stages", "base=16", "act=tanh")
    repo.assert_finds_it()


@pytest.mark.parametrize(
    ("code", "is_script"),
    [
        ("for batch in range(3):\n    loss.backward()", True),
        ("from tools import main as run\nrun()", True),
        ("from tools import Trainer\ntrainer = Trainer()\ntrainer.train()", True),
        ("log = open('log.txt', mode='a')", True),
        ("import fire\nfrom tools import main\nfire.Fire(main)", True),
        ("from tools import Trainer\nclass Solver(Trainer):\n    pass\nSolver().train()", True),
        ("import transformers\ntrainer = transformers.Trainer(net)\ntrainer.train()", True),
        ("from tools import main\nif __name__ == '__main__' and ready:\n    main()", False),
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


def test_a_choice_says_which_arguments_its_line_does_not_state(repo):
    write(repo.folder, {"train.py": FLAGS, "README.md": "python train.py --act tanh"})
    repo.save("Stages", "base=12")
    citations = {choice["where"] for choice in repo.search()["choices"]}
    assert "train.py:8, with act from README.md:1, except for base" in citations
    assert all(citation.endswith("except for base") for citation in citations)
