"""A Python loop whose trip count depends on the input becomes an ONNX Loop, or is refused with a reason."""

import itertools

import pytest
import torch
from helpers import ROWS, Apply, assert_loaded_matches, assert_matches, convert_right, needs_caffe2, op_types
from torch import nn

import torchferry

SHAPES = [(2, 5), (1, 1), (3, 2), (2, 23)]


def recurrence(x):
    h, states = x.new_zeros(x.shape[0]), []
    for t in range(x.shape[1]):
        h = torch.tanh(h + x[:, t] * t)
        states.append(h)
    return torch.stack(states, 1), h


def starting_from_none(x):
    h = None
    for column in x.unbind(1):
        h = column if h is None else h * 0.5 + column
    return h


def starting_from_zero(x):
    total = 0
    for index, row in enumerate(x):
        total = total + row / (index + 1)
    return total


def filling_a_buffer(x):
    out = torch.zeros_like(x)
    for t in reversed(range(x.size(1))):
        out[:, t] = x[:, t] + out.sum(1).sin()
    return out


def writing_then_rebinding(x):
    h = first = x[:, 0] * 1
    for t in range(x.size(1)):
        h += x[:, t]
        h = h.tanh()
    return h, first


def with_state_in_containers(x):
    layers, last = [(x[:, 0], x[:, 0]), (x[:, 0] * 0, x[:, 0])], {"value": x[:, 0]}
    for t in range(x.size(1)):
        for depth in range(2):
            h, c = layers[depth]
            layers[depth] = (torch.tanh(c + last["value"]), h * x[:, t])
            last["value"] = layers[depth][0]
    return layers[1][1], last["value"]


def reading_its_own_list(x):
    outputs = [x[:, :1]]
    for t in range(1, x.size(1)):
        outputs.append(outputs[-1] * 0.5 + x[:, t : t + 1])
    return torch.cat(outputs, 1) / len(outputs)


def in_chunks(x):
    return torch.cat([chunk.softmax(1) for chunk in x.split(4, 1)], 1)


def nested(x):
    rows = []
    for row in x:
        best = row[0]
        for value in row:
            if value < 0:
                continue
            best = best * 0.9 + value
        rows.append(best)
    return torch.stack(rows)


def keeping_some(x):
    kept = [x.new_zeros(x.shape[0])]
    for t in range(x.size(1)):
        if x[0, t] > 0:
            kept.append(x[:, t])
    return torch.stack(kept)


def summing(x):
    return sum(x[:, t] * x[:, 0] for t in range(x.size(1)))


def counting(x):
    return torch.tensor([int((row > 0).sum()) for row in x])


def until_small(x):
    rounds = 0
    while x.abs().max() > 0.01:
        x, rounds = x / 2, rounds + 1
    return x, torch.tensor(rounds)


def returning_early(x):
    for step in range(30):
        x = x * 0.7
        if x.abs().sum() < 0.5:
            return x + step
    return -x


def with_an_else(x):
    for t in range(x.size(1)):
        if x[0, t] > 1:
            break
    else:
        x = x * 2
    return x + t


def without_an_end(x):
    for step in itertools.count(1):  # noqa: B007
        x = x - x.sign() * x.abs().clamp_max(0.3)
        if not x.any():
            break
    return x + step


def over_detections(x):
    total = x.new_zeros(())
    for row, column in (x > 0.5).nonzero().tolist():
        total = total + x[row, column:].mean()
    return total


LOOPS = [
    recurrence,
    starting_from_none,
    starting_from_zero,
    filling_a_buffer,
    writing_then_rebinding,
    with_state_in_containers,
    reading_its_own_list,
    in_chunks,
    nested,
    keeping_some,
    summing,
    counting,
    until_small,
    returning_early,
    with_an_else,
    without_an_end,
    over_detections,
]


@pytest.mark.parametrize("function", LOOPS)
def test_a_captured_loop_matches_at_other_sizes_and_values(tmp_path, function):
    result = convert_right(tmp_path, function, SHAPES, ROWS)
    assert any("became a Loop" in repair for repair in result.repairs)
    for x in (torch.zeros(2, 3), torch.full((1, 4), 7.0), -torch.ones(2, 2)):
        assert_matches(result.files[0], Apply(function), x)


def test_a_loop_over_a_fixed_size_stays_unrolled(tmp_path):
    result = convert_right(tmp_path, recurrence, [(2, 5), (4, 5)], {"x": {0: "batch"}})
    assert "Loop" not in op_types(result.files[0])


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(1, 3)

    def forward(self, x):
        self.hidden = x.new_zeros(len(x), 3)
        for t in range(x.size(1)):
            self.advance(x[:, t, None])
        return self.hidden

    def advance(self, column):
        self.hidden = self.cell(column, self.hidden)


def test_loop_carried_state_may_live_in_an_attribute(tmp_path):
    convert_right(tmp_path, Remembering(), SHAPES, ROWS)
    # Capture rewrites `forward` with more variables. The original code must be back afterwards.
    assert Remembering.forward.__code__.co_varnames == ("self", "x", "t")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        choice, out = x.argmax(1), torch.zeros_like(x)
        for index in choice.unique():
            rows = choice == index
            out[rows] = self.experts[index](x[rows])
        return out


def test_experts_that_the_example_never_chose_are_kept(tmp_path):
    model = Experts()
    example = torch.tensor([[9.0, 0, 0], [8, 1, 0]])  # both rows choose expert 0
    result = torchferry.convert(model, example, tmp_path / "m.onnx", dynamic={"x": {0: "batch"}})
    assert_matches(result.files[0], model, torch.eye(3).repeat(2, 1))


@pytest.mark.parametrize(
    ("file_name", "options"),
    [("m.onnx", {"opset": 9}), ("m.pb", {}), ("m.tflite", {}), pytest.param("m", {"to": "caffe2"}, marks=needs_caffe2)],
)
def test_a_loop_converts_to_every_target(tmp_path, file_name, options):
    result = torchferry.convert(Apply(recurrence), torch.randn(2, 5), tmp_path / file_name, dynamic=ROWS, **options)
    assert_loaded_matches(result.files[0], Apply(recurrence), SHAPES)


LEAKED = []


def appending_to_a_global(x):
    LEAKED.clear()
    for t in range(x.size(1)):
        LEAKED.append(x[:, t] * 2)
    return LEAKED[0] + LEAKED[-1]


def fill(items, x):
    for t in range(x.size(1)):
        items.append(x[:, t])


def appending_to_the_callers_list(x):
    fill(items := [], x)
    return items[-1] + 1


def advancing_an_iterator(x):
    factors, total = iter([1.0] * 500 + [0.1] * 500), x[:, 0]
    for t in range(x.size(1)):
        total = total + x[:, t] * next(factors)
    return total


def keeping_an_alias(x):
    total, best = x[0] * 0, x[0] * 0
    for row in x:
        if row.sum() > 99:
            best = total
        total += row
    return best


def catching_a_numerical_error(x):
    try:
        return torch.linalg.cholesky(x @ x.T)
    except RuntimeError:
        return x @ x.T


def growing_a_string(x):
    name = ""
    for _ in range(x.size(1)):
        name += "x"
    return x * len(name)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (appending_to_a_global, "`LEAKED` changes"),
        (appending_to_the_callers_list, "another name"),
        (growing_a_string, "`name` is not"),
        (advancing_an_iterator, "`factors`"),
        (keeping_an_alias, "shares its memory"),
        (catching_a_numerical_error, "cannot catch"),
    ],
)
def test_state_that_cannot_be_carried_is_refused(tmp_path, function, message):
    with pytest.raises(torchferry.ConversionError, match=message) as raised:
        torchferry.convert(Apply(function), torch.randn(2, 4), tmp_path / "m.onnx", dynamic=ROWS)
    assert "test_loops.py" in str(raised.value)


def best_or_nothing(x):
    found = x[x > 1]
    if len(found) == 0:
        return found.reshape(0, 2).sum(0)
    return torch.stack([found.max(), found.min()])


@pytest.mark.parametrize("example", [torch.zeros(2, 3), torch.full((2, 3), 2.0)])
def test_a_branch_on_an_empty_selection_is_captured_from_either_side(tmp_path, example):
    result = torchferry.convert(Apply(best_or_nothing), example, tmp_path / "m.onnx", dynamic=ROWS)
    for x in torch.zeros(1, 2), torch.arange(6.0).view(2, 3):
        assert_matches(result.files[0], Apply(best_or_nothing), x)


class Tiling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, x):
        out = torch.zeros_like(x)
        for row in range(0, x.shape[2], 3):
            for column in range(0, x.shape[3], 3):
                out[..., row : row + 4, column : column + 4] += self.conv(x[..., row : row + 4, column : column + 4])
        return out


def test_nested_loops_over_tiles_match_at_other_sizes(tmp_path):
    convert_right(tmp_path, Tiling(), [(1, 1, 9, 10), (1, 1, 1, 1), (1, 1, 13, 5)], {"x": {2: "height", 3: "width"}})


def falling_back(x):
    try:
        return x / x[x > 1].max()
    except RuntimeError:
        return x * 3


def test_a_data_dependent_exception_handler_becomes_a_branch(tmp_path):
    result = torchferry.convert(Apply(falling_back), torch.full((2, 3), 2.0), tmp_path / "m.onnx", dynamic=ROWS)
    assert_matches(result.files[0], Apply(falling_back), torch.rand(3, 2))


def test_an_index_list_of_data_dependent_length_stays_dynamic(tmp_path):
    convert_right(tmp_path, lambda x: x[torch.where(x[:, 0] > 0)[0].tolist()], [(9, 2), (1, 1), (20, 3)], ROWS)
