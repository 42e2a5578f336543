"""A generator of small random PyTorch programs, to fuzz the capture stage.

A program is the source of a module whose `forward` mixes views, arithmetic, in-place writes, branches and loops:

    def forward(self, x):
        v1 = x.transpose(1, 0)
        v1[..., ::2] += 1
        v2 = x
        if x.size(1) > 2:
            v2 = x.narrow(1, 0, 2)
        return v2, v1,

`write(seed)` builds one, a statement at a time. It fills a random template with earlier tensors and small numbers,
and keeps the statement only if PyTorch still runs the program at every test shape. `outcome(seed, folder)` converts
the program on one shape and compares the file with PyTorch on the others. A refusal is allowed; a wrong file is not.

A seed always gives the same program, so a failure can be reported by its seed. Changing the templates, their order
or the order of the random choices changes the program of every seed.
"""

import importlib.util
import random
import textwrap

import numpy as np
import torch
from helpers import run_file

import torchferry

EXAMPLE_SHAPE = (2, 6, 4)
SHAPES = [EXAMPLE_SHAPE, (1, 1, 4), (1, 6, 4), (3, 2, 4), (2, 7, 4), (4, 4, 4), (5, 13, 4)]
DYNAMIC = {"x": {0: "batch", 1: "length"}}

# In a template, {a} and {b} are earlier tensors and {v} is a new one. {d} and {e} are axes, {k} is a small number,
# and {n} is one of _SIZES, which is computed from the shape of an earlier tensor {t}.
_SIZES = ["{t}.size({d})", "{t}.size({d}) // 2", "({t}.shape[{d}] + {k}) % 3", "min({t}.size({d}), {k})", "{t}.dim()"]
_VIEWS = [
    "{v} = {a}.transpose({d}, {e})",
    "{v} = {a}.unsqueeze({d})",
    "{v} = {a}.flatten({d})",
    "{v} = {a}[:, {k}:]",
    "{v} = {a}[..., :{n}]",
    "{v} = {a}[::2]",
    "{v} = {a}[:, -1]",
    "{v} = {a}.reshape(-1, {a}.size({d}))",
    "{v} = {a}.narrow({d}, 0, ({a}.size({d}) + 1) // 2)",
    "{v} = {a}.detach()",
    "{v} = {a}.contiguous()",
    "{v} = {a}[0]",
    "{v} = {a}.diagonal(0, {d}, {e})",
    "{v} = {a}[None].expand({k}, *{a}.shape)",
    "{v} = {a}.chunk(2, {d})[0]",
    "{v} = {a}.unfold({d}, 1, {k})",
    "{v} = {a}.data",
]
_COMPUTATIONS = [
    "{v} = {a} + {b}",
    "{v} = {a} * {b}.mean({d}, keepdim=True)",
    "{v} = {a} - {b}.sum()",
    "{v} = torch.maximum({a}, {b})",
    "{v} = {a}.tanh()",
    "{v} = {a}.clone()",
    "{v} = {a}.softmax({d})",
    "{v} = {a}.cumsum({d})",
    "{v} = {a}.flip({d})",
    "{v} = {a}.roll({n}, {d})",
    "{v} = torch.cat([{a}, {b}], {d})",
    "{v} = {a} / ({n} + 1)",
    "{v} = torch.where({a} > 0.1, {a}, {b})",
    "{v} = F.pad({a}, (0, {n}))",
    "{v} = {a} @ {b}.transpose(-1, -2)",
    "{v} = {a}.amax({d})",
    "{v} = {a} * {n} ** 0.5",
    "{v} = {a} + torch.arange({a}.size(-1)) % {k}",
    "{v} = {a}.new_zeros({n}, 4)",
    "{v} = torch.stack([{a}, {b}], {d})",
    "{v} = {a}.sort({d})[0]",
    "{v} = {a}.repeat_interleave({k}, {d})",
    "{v} = {a}[{a} > 0.1].sum() + {b}",
    "{v} = {a}.tril({k} - 2)",
    "{v} = {a} * int({n} / 2)",
    "{v} = {a} * len({b})",
]
_WRITES = [
    "{a}.add_({b})",
    "{a}.mul_(0.5)",
    "{a}[:, 0] = {b}.mean()",
    "{a}[..., ::2] += 1",
    "{a}.clamp_(min=-0.2)",
    "{a}[-1].zero_()",
    "{a}[{a} < -0.1] = 0.25",
    "{a}.copy_({b})",
    "{a}[:{n}] *= -1",
    "{a}.masked_fill_({b} > 0.3, 2)",
    "{a}.relu_()",
    "{a} -= {b}",
]
_CONTROL_FLOW = [
    "if {n} % 2:\n    {v} = {a} + 1\nelse:\n    {v} = {a} * 2",
    "{v} = {a}\nif {a}.size({d}) > {k}:\n    {v} = {a}.narrow({d}, 0, {k})",
    "{v} = {a}.sin() if {b}.mean() > 0.05 else {a} - 1",
    "if {b}.sum() < 0.3:\n    {a}.neg_()",
    "{v} = {a} * 1\nfor i in range({b}.size({d})):\n    {v} = {v} * 0.5 + {b}.select({d}, i).mean()",
    "{v} = torch.stack([row * row.mean() for row in {a}])",
    "{v} = {a}\nwhile {v}.abs().sum() > 1.1:\n    {v} = {v} * 0.3",
]
_TEMPLATE_GROUPS = [_VIEWS, _COMPUTATIONS, _WRITES, _CONTROL_FLOW]
_GROUP_WEIGHTS = [3, 3, 2, 1]

#: Many random statements do not fit the shapes of their operands. After this many, the program goes without one.
_ATTEMPTS = 20

_HEADER = """\
import torch
import torch.nn.functional as F


class Program(torch.nn.Module):
    def forward(self, x):
"""


def write(seed):
    """Returns the source of the program for this seed."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    statements = []
    variables = ["x"]
    for _ in range(rng.randint(4, 10)):
        [templates] = rng.choices(_TEMPLATE_GROUPS, _GROUP_WEIGHTS)
        for _ in range(_ATTEMPTS):
            statement, new_variables = _random_statement(rng, templates, variables)
            if _runs_at_every_shape(_source([*statements, statement], variables + new_variables)):
                statements.append(statement)
                variables += new_variables
                break
    outputs = [variables[-1], *rng.choices(variables, k=2)]
    return _source(statements, list(dict.fromkeys(outputs)))


def outcome(seed, folder):
    """Converts the program, and returns "right" or the text of the refusal. A wrong file raises AssertionError."""
    source = write(seed)
    path = folder / f"program_{seed}.py"
    path.write_text(source)
    program_class = _import_file(path).Program
    example = torch.randn(EXAMPLE_SHAPE)
    try:
        result = torchferry.convert(program_class(), example, folder / "program.onnx", dynamic=DYNAMIC)
    except torchferry.ConversionError as error:
        return str(error)

    for shape in SHAPES:
        for shift in (-0.5, 0.5):  # to take both sides of branches on the data
            _assert_file_matches(result.files[0], program_class(), torch.randn(shape) + shift, source)
    return "right"


def _random_statement(rng, templates, variables):
    """Returns a filled-in template, and the variables that it defines (one or none)."""
    fields = {
        "d": rng.randint(-1, 1),
        "e": rng.randint(0, 2),
        "k": rng.randint(1, 3),
        "a": rng.choice(variables[-3:]),  # a recent tensor, so that statements build on each other
        "b": rng.choice(variables),
        "v": f"v{len(variables)}",
    }
    size = rng.choice(_SIZES).format(t=rng.choice(variables), **fields)
    template = rng.choice(templates)
    statement = template.format(n=f"({size})", **fields)
    if "{v}" in template:
        return statement, [fields["v"]]
    return statement, []


def _source(statements, outputs):
    body = "\n".join([*statements, f"return {', '.join(outputs)},"])
    return _HEADER + textwrap.indent(body, " " * 8) + "\n"


def _runs_at_every_shape(source):
    """Whether PyTorch runs the program at all of SHAPES, with outputs that are small and finite."""
    namespace = {}
    exec(source, namespace)
    program = namespace["Program"]()
    outputs = []
    try:
        for shape in SHAPES:
            outputs += program(torch.randn(shape))
    except (RuntimeError, IndexError, TypeError):
        return False
    return all(y.numel() < 20000 and y.abs().lt(1e3).all() for y in outputs)


def _import_file(path):
    """Capturing a loop needs the function's source, so the program is imported from a file, not run by `exec`."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _assert_file_matches(path, program, x, source):
    try:
        expected_outputs = program(x.clone())
    except (RuntimeError, IndexError):
        return  # PyTorch rejects this input, so there is nothing to compare with.
    for actual, expected in zip(run_file(path, x), expected_outputs, strict=True):
        magnitudes = expected.abs().nan_to_num(0).flatten().tolist()
        tolerance = 1e-4 * max([1, *magnitudes])
        np.testing.assert_allclose(
            actual, expected.numpy(), rtol=0, atol=tolerance, err_msg=f"{x.shape}\n{source}", strict=True
        )
