"""A generator of small random PyTorch programs, to fuzz the converter.

A program is the source of a module whose `forward` mixes views, arithmetic, in-place writes, branches and loops:

    def forward(self, x):
        v1 = x.transpose(1, 0)
        v1[..., ::2] += 1
        v2 = x
        if x.size(0) * x.size(1) == 24:
            v2 = v2 - 1
        return v2, v1,

`write(seed)` builds one, a statement at a time. It fills a random template with earlier tensors and small numbers,
and keeps the statement only if PyTorch still runs the program. `outcome(seed, folder)` converts the program on one
shape. It compares the file with PyTorch at every shape of a small domain, and on edge values. A refusal is allowed;
a wrong file is not.

A seed always gives the same program, so a failure can be reported by its seed. Changing the templates, their order
or the order of the random choices changes the program of every seed.
"""

import contextlib
import importlib.util
import itertools
import random
import textwrap

import numpy as np
import onnxruntime
import program_templates
import torch

import torchferry

EXAMPLE_SHAPE = (2, 6, 4)
DYNAMIC = {"x": {0: "batch", 1: "length"}}
#: A statement is kept if the program runs at these shapes.
TRIAL_SHAPES = [EXAMPLE_SHAPE, (1, 1, 4), (1, 6, 4), (3, 2, 4), (4, 4, 4), (5, 13, 4)]
#: Programs test for these shapes, which a sample of sizes is unlikely to hold.
RARE_SHAPES = [(19, 53, 4), (7, 83, 4)]
JUDGED_SHAPES = [*itertools.product(range(1, 5), range(1, 13), [4]), *RARE_SHAPES]

#: A share of an output's largest finite magnitude, or of 1 if that is more.
TOLERANCE = 1e-4

#: Many random statements do not fit the shapes of their operands. After this many, the program goes without one.
_ATTEMPTS = 20

_HEADER = """\
import logging
import math
import types

import numpy as np
import torch
import torch.nn.functional as F


class Total:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def add(self, amount):
        self.value = self.value * 0.5 + amount


class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def forward(self, x):
"""


def write(seed):
    """Returns the source of the program for this seed."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups, weights = zip(*program_templates.GROUPS, strict=True)
    statements = []
    variables = ["x"]
    for _ in range(rng.randint(4, 10)):
        [templates] = rng.choices(groups, weights)
        for _ in range(_ATTEMPTS):
            statement, new_variables = _random_statement(rng, templates, variables)
            if _runs_at_trial_shapes(_source([*statements, statement], variables + new_variables)):
                statements.append(statement)
                variables += new_variables
                break
    outputs = [variables[-1], *rng.choices(variables, k=2)]
    return _source(statements, list(dict.fromkeys(outputs)))


def outcome(seed, folder, to="onnx", opset=None):
    """Converts the program, and returns "right" or the text of the refusal. A wrong file raises AssertionError."""
    source = write(seed)
    path = folder / f"program_{seed}.py"
    path.write_text(source)
    program_class = _import_file(path).Program
    example = torch.randn(EXAMPLE_SHAPE)
    output = folder / f"program.{to}"
    try:
        torchferry.convert(program_class(), example, output, dynamic=DYNAMIC, to=to, opset=opset)
    except torchferry.ConversionError as error:
        return str(error)

    with _opened(output) as run:
        for x in _judged_inputs():
            _assert_file_matches(run, program_class, x)
    return "right"


def _random_statement(rng, templates, variables):
    """Returns a filled-in template, and the variables that it defines (one or none)."""
    fields = {
        "d": rng.randint(-1, 1),
        "e": rng.randint(0, 2),
        "k": rng.randint(1, 3),
        "a": rng.choice(variables[-3:]),  # a recent tensor, so that statements build on each other
        "b": rng.choice(variables),
        "t": rng.choice(variables),
        "v": f"v{len(variables)}",
    }
    size = rng.choice(program_templates.SIZES).format(**fields)
    condition = rng.choice(program_templates.CONDITIONS).format(**fields)
    template = rng.choice(templates)
    statement = template.format(n=f"({size})", c=condition, **fields)
    if "{v}" in template:
        return statement, [fields["v"]]
    return statement, []


def _source(statements, outputs):
    body = "\n".join([*statements, f"return {', '.join(outputs)},"])
    return _HEADER + textwrap.indent(body, " " * 8) + "\n"


def _runs_at_trial_shapes(source):
    """Whether PyTorch runs the program at all of TRIAL_SHAPES, with outputs that are small and finite."""
    namespace = {}
    exec(source, namespace)
    program = namespace["Program"]()
    outputs = []
    try:
        for shape in TRIAL_SHAPES:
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


@contextlib.contextmanager
def _opened(path):
    """Yields a function from the input to the list of outputs. No code of ours stands before an ONNX file."""
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(path, options)
        yield lambda x: session.run(None, {"x": x.numpy()})
    else:
        with torchferry.load(path) as loaded:
            yield lambda x: list(loaded(x).values())


def _judged_inputs():
    # The shifts lead to both sides of branches on the data.
    for shape, shift in zip(JUDGED_SHAPES, itertools.cycle([-0.5, 0.5, 0])):
        yield torch.randn(shape) + shift
    for value in (0.0, 1.0, -4.0):
        yield torch.full(EXAMPLE_SHAPE, value)
    yield torch.randn(EXAMPLE_SHAPE) * 100


def _assert_file_matches(run, program_class, x):
    expected = _run_program(program_class, x)
    if expected is None:
        return  # PyTorch rejects this input, so there is nothing to compare with.
    described = f"shape {tuple(x.shape)}, with values from {x.min():.3g} to {x.max():.3g}"
    try:
        actual = run(x)
    except Exception as error:
        raise AssertionError(f"The file fails at {described}: {error}") from error
    assert _are_close(actual, expected) or _is_ill_conditioned(program_class, x), f"The file is wrong at {described}."


def _run_program(program_class, x):
    try:
        return [y.numpy() for y in program_class()(x.clone())]
    except (RuntimeError, IndexError):
        return None


def _is_ill_conditioned(program_class, x):
    """Whether rounding alone moves PyTorch's own answer, as when a sum lands right on the threshold of a branch.

    The program is run in float64, and on inputs that differ in their last bits. All elements are scaled alike, so that
    a flat input stays flat and zeros stay zeros.
    """
    expected = _run_program(program_class, x)
    precise = _run_program(program_class, x.double())
    if precise is not None and not _are_close([y.astype(e.dtype) for y, e in zip(precise, expected)], expected):
        return True
    for steps in (-3, -2, -1, 1, 2, 3):
        moved = _run_program(program_class, x * (1 + steps * torch.finfo(x.dtype).eps))
        if moved is None or not _are_close(moved, expected):
            return True
    return False


def _are_close(outputs, expected_outputs):
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        if actual.shape != expected.shape or actual.dtype != expected.dtype:
            return False
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(actual, expected, rtol=0, atol=TOLERANCE * scale, equal_nan=True):
            return False
    return True
