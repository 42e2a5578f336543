"""Loops and branches that torch runs outside Python: higher-order operators, TorchScript and custom operators.

The models run here as their users would run them, so the files are compared with torch's own operators.
"""

import math

import onnx
import pytest
import torch
from helpers import ROWS, Apply, assert_matches, convert_right, op_types, run_file, skip_up_to
from torch import Tensor, cond, nn, while_loop
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention import flex_attention as flex

import torchferry
from torchferry.capture.ops import filters

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*torch.jit.script")

SHAPES = [(2, 5), (1, 1), (3, 14)]
TOKENS = [(2, 5, 8), (3, 9, 8)]


def loop_count(graph):
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return sum(node.op_type == "Loop" for node in graph.node) + sum(map(loop_count, bodies))


def halving(x):
    def body(steps, state):
        return steps + 1, {"x": state["x"] / 2}

    return while_loop(lambda _, state: state["x"].abs().max() > 0.01, body, (torch.tensor(0), {"x": x}))


def scanning_backwards(x):
    def cell(state, row):
        total, count = state
        output = cond(total.sum() > 0, torch.sin, torch.cos, (row["a"],))
        return (total / 2 + row["a"], count + row["b"].sum()), {"y": output, "z": total * 2}

    return scan(cell, (x[:, 0].clone(), torch.zeros(())), {"a": x, "b": x.cos()}, dim=1, reverse=True)


def mapping(x):
    return map_rows(lambda row, shift: row.softmax(0) + shift, x, x.mean())


def linear_recurrence(x):
    def combine(early, late):
        return early[0] * late[0], late[0] * early[1] + late[1]

    return associative_scan(combine, (x.sigmoid(), x), dim=1, reverse=True, combine_mode="generic")


@pytest.mark.parametrize("function", [halving, scanning_backwards, mapping, linear_recurrence])
def test_a_higher_order_operator_becomes_a_loop(function, tmp_path):
    path = tmp_path / "model.onnx"
    torchferry.convert(Apply(function), torch.randn(2, 5), path, dynamic=ROWS)
    assert loop_count(onnx.load(path).graph) == 1
    assert_matches(path, Apply(function), torch.randn(3, 7))


def test_an_associative_scan_that_is_not_associative_is_refused(tmp_path):
    model = Apply(lambda x: associative_scan(torch.sub, x, dim=1, combine_mode="generic"))
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(model, torch.randn(2, 5), tmp_path / "model.onnx")


def test_an_exported_program_keeps_its_loop_and_its_branch(tmp_path):
    program = torch.export.export(Apply(scanning_backwards), (torch.randn(2, 14),))
    torchferry.convert(program.module(), torch.randn(2, 14), tmp_path / "model.onnx")
    assert op_types(tmp_path / "model.onnx").count("Loop") == 1
    assert_matches(tmp_path / "model.onnx", Apply(scanning_backwards), torch.randn(2, 14))


def extending_a_list(x: Tensor):
    columns = x.unbind(1)
    outputs: list[Tensor] = []
    state = (columns[0], columns[0] * 2)
    for t in range(len(columns)):
        state = (state[1].tanh() + columns[t], state[0])
        outputs += [state[0]]
    return torch.stack(outputs), state


def shrinking(x: Tensor):
    steps = 0
    while x.abs().max() > 0.1:
        if torch.isnan(x).any():
            raise ValueError("The values have diverged.")
        x = x / 2
        steps += 1
    return x + steps


class ScriptedCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(1, 4)

    def forward(self, x):
        state = torch.zeros(x.size(0), 4)
        outputs = torch.zeros_like(x)
        for t, column in enumerate(x.split(1, 1)):
            state = self.cell(column, state)
            outputs[:, t] = state.sum(1)
        return outputs


def reading_numbers(x: Tensor):
    labels: list[int] = x.argmax(0).tolist()
    queue = [x[0, 0], x[0, 0]]
    for t, label in enumerate(labels):
        weight = math.exp(-t / 3) * math.cos(float(x[label, t].item())) + abs(t - 2) + ((t << 1) & 3)
        queue.append(queue.pop(0) / 2 + weight)
    half, rest = divmod(len(labels), 2)
    return queue[-1] * torch.as_tensor(sum([half, rest])) + max(labels)


@pytest.mark.parametrize("source", [extending_a_list, shrinking, reading_numbers, ScriptedCell()])
def test_a_scripted_loop_becomes_a_loop(source, tmp_path):
    if source is reading_numbers:
        skip_up_to("onnxruntime", "1.24")  # It has no Cos for float64.
    result = convert_right(tmp_path, torch.jit._script.script(source), SHAPES, ROWS)
    assert loop_count(onnx.load(result.files[0]).graph) == 1


def forces(x: Tensor):
    torch.set_grad_enabled(True)
    positions = x.detach().requires_grad_()
    energy = (positions[:, None] - positions).cos().sum()
    slope = torch.autograd.grad([energy], [positions], retain_graph=True)[0]
    assert slope is not None
    energy.backward()
    return -slope, positions.grad


def test_scripted_code_may_take_gradients(tmp_path):
    convert_right(tmp_path, torch.jit._script.script(forces), SHAPES, ROWS)


def forking(x: Tensor):
    with torch.no_grad():
        mean = x.mean()
    futures = [torch.jit._async.fork(shrinking, x * scale) for scale in [1, 2]]
    return torch.stack([torch.jit._async.wait(future) for future in futures]) + mean


def test_scripted_code_may_fork_and_switch_autograd_off(tmp_path):
    convert_right(tmp_path, torch.jit._script.script(forking), SHAPES, ROWS)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())

    def forward(self, x):
        self.total = torch.zeros(())
        for row in x:
            self.total = self.total / 2 + row.sum()
        return self.total


def test_a_scripted_loop_that_assigns_an_attribute_is_refused_with_a_way_out(tmp_path):
    with pytest.raises(torchferry.ConversionError, match="assigns an attribute") as refusal:
        convert_right(tmp_path, torch.jit._script.script(Remembering()), SHAPES, ROWS)
    assert "PYTORCH_JIT=0" in refusal.value.hint


@torch.library.custom_op("torchferry_tests::feed_back", mutates_args=["signal"])
def feed_back(signal: Tensor, pole: float) -> None:
    for t in range(1, signal.shape[1]):
        signal[:, t] += pole * signal[:, t - 1]


def test_a_custom_operator_that_writes_to_its_argument_is_traced(tmp_path):
    def model(x):
        signal = x * 2
        feed_back(signal, 0.8)
        return signal

    convert_right(tmp_path, model, SHAPES, ROWS)


def test_a_python_kernel_of_a_library_is_traced(tmp_path):
    def kernel(signal):
        for t in range(1, signal.shape[1]):
            signal[:, t] -= signal[:, t - 1] / 2

    def model(x):
        signal = x * 2
        torch.ops.torchferry_library.damp(signal)
        return signal

    library = torch.library.Library("torchferry_library", "FRAGMENT")
    library.define("damp(Tensor(a!) signal) -> ()")
    library.impl("damp", kernel, "CPU")
    convert_right(tmp_path, model, SHAPES, ROWS)


def test_the_core_of_lfilter_computes_its_recurrence(tmp_path):
    coefficients = torch.tensor([[0.2, -0.5, 1.0]])
    signal = torch.randn(2, 1, 9)
    expected = torch.zeros(2, 1, 11)
    for t in range(9):
        expected[..., t + 2] = signal[..., t] - (expected[..., t : t + 3] * coefficients).sum(2)

    def model(x):
        output = x.new_zeros(x.shape[0], 1, x.shape[2] + 2)
        filters.lfilter_core_loop(x, coefficients, output)
        return output

    torchferry.convert(Apply(model), torch.randn(1, 1, 5), tmp_path / "m.onnx", dynamic={"x": {0: "batch", 2: "time"}})
    [actual] = run_file(tmp_path / "m.onnx", signal)
    torch.testing.assert_close(torch.from_numpy(actual), expected)


def as_heads(x):
    return x.unflatten(2, (2, 4)).transpose(1, 2)


def test_flex_attention_takes_any_batch_and_length(tmp_path):
    slopes = torch.tensor([0.5, 0.25])

    def model(x):
        length = x.shape[1]

        def is_near(b, h, q, k):  # some rows have no key at all
            return (q > k) & ((x[b][q] - x[b, k]).abs().sum() < 10)

        def alibi(score, b, h, q, k):
            return score.tanh() + slopes[h] * (k - q)

        query = as_heads(x)
        mask = flex.create_block_mask(is_near, x.shape[0], None, length, length, device="cpu")
        output = flex.flex_attention(query, query[:, :1], query[:, 1:], alibi, mask, enable_gqa=True)
        return output.transpose(1, 2).view(x.shape)

    path = tmp_path / "model.onnx"
    torchferry.convert(Apply(model), torch.randn(TOKENS[0]), path, dynamic=ROWS)
    assert_matches(path, Apply(model), torch.randn(TOKENS[1]))


def with_diagonal_blocks(x):
    columns = torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)
    mask = flex.BlockMask.from_kv_blocks(torch.ones_like(columns[..., 0]), columns, BLOCK_SIZE=3, seq_lengths=(5, 5))
    return flex.flex_attention(*[as_heads(x)] * 3, block_mask=mask)


def with_a_product_in_its_score_mod(x):
    return flex.flex_attention(*[as_heads(x)] * 3, lambda score, b, h, q, k: score + x[b, q] @ x[b, k])


@pytest.mark.parametrize(
    ("function", "reason"),
    [(with_diagonal_blocks, "disagree with its mask_mod"), (with_a_product_in_its_score_mod, "but not matmul")],
)
def test_flex_attention_is_refused_at_its_line(function, reason, tmp_path):
    with pytest.raises(torchferry.ConversionError, match=reason) as refusal:
        torchferry.convert(Apply(function), torch.randn(TOKENS[0]), tmp_path / "model.onnx")
    assert function.__name__ in refusal.value.where


def test_a_scripted_power_of_ints_is_a_float(tmp_path):
    @torch.jit._script.script
    def powers(x):
        return torch.tensor(x.size(1) ** 2), x * 2 ** (6 - x.size(1))

    convert_right(tmp_path, lambda x: powers(x), SHAPES, ROWS)
