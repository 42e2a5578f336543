"""Small random programs, as source files, each converted and then held against PyTorch on other sizes and values."""

import importlib.util
import random
import textwrap

import numpy as np
import torch
from helpers import run_file

import torchferry

EXAMPLE = (2, 6, 4)
OTHERS = [(1, 1, 4), (1, 6, 4), (3, 2, 4), (2, 7, 4), (4, 4, 4), (5, 13, 4)]
DYNAMIC = {"x": {0: "batch", 1: "length"}}

# {a} and {b} are earlier tensors and {v} a new one; {d} and {e} are axes, {k} a small number and {n} a size.
_VIEWS = """\
{a}.transpose({d}, {e}); {a}.unsqueeze({d}); {a}.flatten({d}); {a}[:, {k}:]; {a}[..., :{n}]; {a}[::2]; {a}[:, -1]
{a}.reshape(-1, {a}.size({d})); {a}.narrow({d}, 0, ({a}.size({d}) + 1) // 2); {a}.detach(); {a}.contiguous(); {a}[0]
{a}.diagonal(0, {d}, {e}); {a}[None].expand({k}, *{a}.shape); {a}.chunk(2, {d})[0]; {a}.unfold({d}, 1, {k}); {a}.data"""
_VALUES = """\
{a} + {b}; {a} * {b}.mean({d}, keepdim=True); {a} - {b}.sum(); torch.maximum({a}, {b}); {a}.tanh(); {a}.clone()
{a}.softmax({d}); {a}.cumsum({d}); {a}.flip({d}); {a}.roll({n}, {d}); torch.cat([{a}, {b}], {d}); {a} / ({n} + 1)
torch.where({a} > 0.1, {a}, {b}); F.pad({a}, (0, {n})); {a} @ {b}.transpose(-1, -2); {a}.amax({d}); {a} * {n} ** 0.5
{a} + torch.arange({a}.size(-1)) % {k}; {a}.new_zeros({n}, 4); torch.stack([{a}, {b}], {d}); {a}.sort({d})[0]
{a}.repeat_interleave({k}, {d}); {a}[{a} > 0.1].sum() + {b}; {a}.tril({k} - 2); {a} * int({n} / 2); {a} * len({b})"""
_WRITES = """\
{a}.add_({b}); {a}.mul_(0.5); {a}[:, 0] = {b}.mean(); {a}[..., ::2] += 1; {a}.clamp_(min=-0.2); {a}[-1].zero_()
{a}[{a} < -0.1] = 0.25; {a}.copy_({b}); {a}[:{n}] *= -1; {a}.masked_fill_({b} > 0.3, 2); {a}.relu_(); {a} -= {b}"""
_BLOCKS = [
    "if {n} % 2:\n    {v} = {a} + 1\nelse:\n    {v} = {a} * 2",
    "{v} = {a}\nif {a}.size({d}) > {k}:\n    {v} = {a}.narrow({d}, 0, {k})",
    "{v} = {a}.sin() if {b}.mean() > 0.05 else {a} - 1",
    "if {b}.sum() < 0.3:\n    {a}.neg_()",
    "{v} = {a} * 1\nfor i in range({b}.size({d})):\n    {v} = {v} * 0.5 + {b}.select({d}, i).mean()",
    "{v} = torch.stack([row * row.mean() for row in {a}])",
    "{v} = {a}\nwhile {v}.abs().sum() > 1.1:\n    {v} = {v} * 0.3",
]
_SIZES = ["{t}.size({d})", "{t}.size({d}) // 2", "({t}.shape[{d}] + {k}) % 3", "min({t}.size({d}), {k})", "{t}.dim()"]
_HEAD = (
    "import torch\nimport torch.nn.functional as F\n\n\nclass Program(torch.nn.Module):\n    def forward(self, x):\n"
)


def _listed(text, form="{}"):
    return [form.replace("{}", each.strip()) for each in text.replace("\n", ";").split(";")]


_KINDS = [_listed(_VIEWS, "{v} = {}"), _listed(_VALUES, "{v} = {}"), _listed(_WRITES), _BLOCKS]


def _source(statements, results):
    return _HEAD + textwrap.indent("\n".join([*statements, f"return {', '.join(results)},"]), " " * 8) + "\n"


def _runs(source):
    """At every size, with results that are small and finite."""
    exec(source, scope := {})
    try:
        results = [y for shape in (EXAMPLE, *OTHERS) for y in scope["Program"]()(torch.randn(shape))]
    except (RuntimeError, IndexError, TypeError):
        return False
    return all(y.numel() < 20000 and y.abs().lt(1e3).all() for y in results)


def write(seed):
    choose, statements, names = random.Random(seed), [], ["x"]
    torch.manual_seed(seed)
    for _ in range(choose.randint(4, 10)):
        templates = choose.choices(_KINDS, [3, 3, 2, 1])[0]
        for _ in range(20):
            parts = {"d": choose.randint(-1, 1), "e": choose.randint(0, 2), "k": choose.randint(1, 3)}
            parts |= {"a": choose.choice(names[-3:]), "b": choose.choice(names), "v": f"v{len(names)}"}
            size = choose.choice(_SIZES).format(t=choose.choice(names), **parts)
            statement = (template := choose.choice(templates)).format(n=f"({size})", **parts)
            known = [*names, parts["v"]] if "{v}" in template else names
            if _runs(_source([*statements, statement], known)):
                statements, names = [*statements, statement], known
                break
    return _source(statements, dict.fromkeys([names[-1], *choose.choices(names, k=2)]))


def outcome(seed, folder):
    """ "right", or why it was refused. A wrong file raises AssertionError."""
    (path := folder / f"program_{seed}.py").write_text(source := write(seed))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    try:
        result = torchferry.convert(module.Program(), torch.randn(EXAMPLE), folder / "program.onnx", dynamic=DYNAMIC)
    except torchferry.ConversionError as error:
        return str(error)
    for x in (torch.randn(shape) + shift for shape in (EXAMPLE, *OTHERS) for shift in (-0.5, 0.5)):
        try:
            expected = module.Program()(x.clone())
        except (RuntimeError, IndexError):
            continue
        for got, wanted in zip(run_file(result.files[0], x), expected, strict=True):
            limit = 1e-4 * max([1, *wanted.abs().nan_to_num(0).flatten().tolist()])
            np.testing.assert_allclose(got, wanted.numpy(), 0, limit, err_msg=f"{x.shape}\n{source}", strict=True)
    return "right"
