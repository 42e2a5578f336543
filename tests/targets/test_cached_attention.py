"""With `--for onnxruntime`, a step of a decoder appends to its cache inside that runtime's attention."""

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_matches, op_types

import torchferry

HEADS = 4
WIDTH = 6
WINDOW = 3
DYNAMIC = {
    "x": {0: "batch", 1: "length"},
    "padding": {0: "batch"},
    "past_keys": {0: "batch", 2: "past"},
    "past_values": {0: "batch", 2: "past"},
}
#: Batches, new tokens and cached tokens: prompts, single steps, and several tokens after a cache.
SIZES = [(3, 5, 0), (3, 1, 7), (3, 4, 2), (1, 1, 0), (1, 2, 1)]


def written_out(q, k, v, mask):
    lowest = torch.finfo(torch.float32).min
    return (q @ k.transpose(2, 3) / 3 + torch.where(mask, 0.0, lowest)).softmax(-1) @ v


def with_slopes(q, k, v, mask):
    slopes = torch.arange(HEADS).view(-1, 1, 1) / 7 * torch.arange(k.shape[2])
    return F.scaled_dot_product_attention(q, k, v, torch.where(mask, slopes, -torch.inf))


def reading_the_cache_too(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask) + k.mean()


def repeat_each_head(x):
    batch, groups, length, width = x.shape
    return x[:, :, None].expand(batch, groups, HEADS // groups, length, width).reshape(batch, HEADS, length, width)


def repeat_all_heads(x):
    batch, groups, length, width = x.shape
    return x[:, None].expand(batch, HEADS // groups, groups, length, width).reshape(batch, HEADS, length, width)


class Step(torch.nn.Module):
    """Rotary positions and a sliding window, for rows that each have their own amount of padding on the left."""

    def __init__(self, groups, attend=F.scaled_dot_product_attention, repeat=repeat_each_head):
        super().__init__()
        self.groups = groups
        self.attend = attend
        self.repeat = repeat
        self.projections = torch.nn.ModuleList(torch.nn.Linear(8, heads * WIDTH) for heads in (HEADS, groups, groups))

    def forward(self, x, padding, past_keys, past_values):
        q, k, v = (layer(x).unflatten(2, (-1, WIDTH)).transpose(1, 2) for layer in self.projections)
        columns = torch.arange(x.shape[1]) + past_keys.shape[2]
        angles = (columns - padding[:, None])[:, :, None] * torch.tensor([1.0, 0.3, 0.1])
        angles = torch.cat([angles, angles], -1)[:, None]
        q, k = (y * angles.cos() + torch.cat([-y[..., 3:], y[..., :3]], -1) * angles.sin() for y in (q, k))
        k = torch.cat([past_keys, k], 2)
        v = torch.cat([past_values, v], 2)
        distance = columns[:, None] - torch.arange(k.shape[2])
        mask = (distance >= 0) & (distance < WINDOW) & (torch.arange(k.shape[2]) >= padding.view(-1, 1, 1, 1))
        return self.attend(q, self.repeat(k), self.repeat(v), mask).transpose(1, 2).flatten(2), k, v

    def inputs(self, batch, length, past):
        cache = torch.randn(2, batch, self.groups, past, WIDTH)
        return torch.randn(batch, length, 8), torch.arange(batch) * 2, *cache


def convert_right(model, path):
    example = model.inputs(2, 3, 5)
    torchferry.convert(model, example, path, dynamic=DYNAMIC, ranges={"past": (0, 99)}, for_="onnxruntime")
    for sizes in SIZES:
        assert_matches(path, model, *model.inputs(*sizes))


def cache_producers(path):
    graph = onnx.load(path).graph
    cache = {output.name for output in graph.output[1:]}
    return {node.op_type for node in graph.node if cache.intersection(node.output)}


@pytest.mark.parametrize(
    ("groups", "attend"),
    [
        (4, F.scaled_dot_product_attention),
        (2, F.scaled_dot_product_attention),
        (1, written_out),
        (2, with_slopes),
        (4, reading_the_cache_too),
    ],
)
def test_the_kernel_appends_to_the_cache(tmp_path, groups, attend):
    path = tmp_path / "step.onnx"
    convert_right(Step(groups, attend), path)
    assert cache_producers(path) == {"MultiHeadAttention"}
    assert op_types(path).count("RotaryEmbedding") == 2


def test_heads_that_are_repeated_in_another_order_are_not_taken_for_groups(tmp_path):
    convert_right(Step(2, repeat=repeat_all_heads), tmp_path / "step.onnx")
    assert cache_producers(tmp_path / "step.onnx") == {"Concat"}


def test_fixed_sizes(tmp_path):
    model = Step(2)
    torchferry.convert(model, model.inputs(2, 3, 5), tmp_path / "step.onnx", for_="onnxruntime")
    assert cache_producers(tmp_path / "step.onnx") == {"MultiHeadAttention"}
    assert_matches(tmp_path / "step.onnx", model, *model.inputs(2, 3, 5))


def test_a_generating_model_copies_neither_its_cache_nor_its_embedding(tmp_path):
    layers = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=50, intermediate_size=8, sliding_window=4, tie_word_embeddings=True, **layers
    )
    model = transformers.MistralForCausalLM(config)
    assert torchferry.convert(model, None, tmp_path / "out", generate=True, for_="onnxruntime").verified
    graph = onnx.load(tmp_path / "out" / "onnx" / "model.onnx").graph
    readers = {node.op_type for node in graph.node if any(name.startswith("past_key_values") for name in node.input)}
    assert readers == {"MultiHeadAttention", "Shape"}
    [head] = [node for node in graph.node if "logits" in node.output]
    [lookup] = [node for node in graph.node if node.op_type == "Gather" and "input_ids" in node.input]
    assert head.input[1] == lookup.input[0]
