"""An option is declared once, and reaches Python and the command line from there."""

import inspect
from dataclasses import dataclass

import pytest
import torch
import typer

import torchferry
from torchferry.cli.main import make_app
from torchferry.core.errors import UsageError
from torchferry.options import groups
from torchferry.options.declaration import above_zero, check_options, option
from torchferry.options.signatures import takes_options_of


@dataclass
class SeedOptions:
    TITLE = "Seeds"

    seed: int | None = option("--seed", "N", "The seed of the probes.", type=int, check=above_zero)


@pytest.fixture
def with_seed_option():
    groups.GROUPS.append(SeedOptions)
    yield
    groups.GROUPS.remove(SeedOptions)


def test_a_declared_option_is_a_flag_of_convert_and_record_only(with_seed_option):
    commands = typer.main.get_command(make_app()).commands
    takers = [name for name, command in commands.items() if any("--seed" in each.opts for each in command.params)]
    assert takers == ["convert", "record"]


def test_a_declared_option_is_a_keyword_in_python(with_seed_option):
    function = takes_options_of("convert")(lambda **options: options)
    assert inspect.signature(function).parameters["seed"].default is None
    assert function(seed=3) == {"seed": 3}


def test_a_declared_check_names_the_flag():
    with pytest.raises(UsageError, match="--seed must be a number above 0"):
        check_options(SeedOptions(seed=-1))


@pytest.mark.parametrize("keyword", ["opsett", "norm_stats"])
def test_a_keyword_that_convert_does_not_take_is_a_type_error(tmp_path, keyword):
    with pytest.raises(TypeError, match=keyword):
        torchferry.convert(torch.nn.ReLU(), torch.ones(2), tmp_path / "m.onnx", **{keyword: 1})
