"""The rewrites for ONNX Runtime's CPU kernels keep PyTorch's values at every size, and reach no other file."""

import collections

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Apply, assert_matches, convert_right, op_types, run_file, skip_up_to
from torch import nn

import torchferry

TOKENS = {"x": {0: "batch", 1: "length"}}
SHAPES = [(2, 6, 16), (1, 1, 16), (3, 9, 16)]


def counts(folder, model, shapes=SHAPES, dynamic=TOKENS, **options):
    """Counts the operators of a file that is right at all these shapes."""
    return collections.Counter(op_types(convert_right(folder, model, shapes, dynamic, **options).files[0]))


def heads(x, count=2):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def block():
    def function(x, qkv, out, norm, mlp):
        q, k, v = qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + out(merged(F.scaled_dot_product_attention(q, k, v)))
        return x + mlp(norm(x))

    mlp = nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16))
    return Apply(function, qkv=nn.Linear(16, 48), out=nn.Linear(16, 16), norm=nn.LayerNorm(16), mlp=mlp)


# Linear layers


def test_a_block_runs_as_gemms_with_a_projection_for_each_part(tmp_path):
    found = counts(tmp_path, block())
    assert (found["Gemm"], found["MatMul"], found["Gather"]) == (6, 2, 0)


@pytest.mark.parametrize("options", [{"opset": 13}, {"optimize": False}, {"precision": "int8-dynamic"}], ids=str)
def test_other_files_keep_the_models_layers(tmp_path, options):
    result = torchferry.convert(block(), torch.randn(2, 6, 16), tmp_path / "m.onnx", dynamic=TOKENS, **options)
    assert "Gemm" not in op_types(result.files[0])


def test_for_onnxruntime_packed_attention_is_fused_and_the_mlp_is_convolved(tmp_path):
    found = counts(tmp_path, block(), for_="onnxruntime")
    assert (found["MultiHeadAttention"], found["Conv"], found["Softmax"]) == (1, 2, 0)


def test_an_mlp_whose_inside_is_read_is_not_convolved(tmp_path):
    def function(x, up, down, last):
        hidden = up(x).relu()
        return last(down(hidden)), hidden.sum(-1)

    model = Apply(function, up=nn.Linear(16, 1024), down=nn.Linear(1024, 16), last=nn.Linear(16, 2))
    assert counts(tmp_path, model, for_="onnxruntime")["Conv"] == 0


@pytest.mark.parametrize("for_", [None, "onnxruntime"])
def test_layers_take_no_tokens_at_all(tmp_path, for_):
    layers = nn.Sequential(nn.Linear(16, 1024), nn.ReLU(), nn.Linear(1024, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    model = Apply(lambda x, layers: layers(x[:, 1:]), layers=layers)
    assert counts(tmp_path, model, for_=for_)["MatMul"] == 0


def test_what_is_broadcast_over_the_rows_is_added_in_the_old_shape(tmp_path):
    def function(x, first, second, third):
        y = first(x).clamp(max=0.5)
        return third(second(y + x.mean(1, keepdim=True)) * x[:1]), y

    model = Apply(function, first=nn.Linear(16, 16), second=nn.Linear(16, 16), third=nn.Linear(16, 4))
    assert counts(tmp_path, model)["Gemm"] == 3


@pytest.mark.parametrize(
    ("take_apart", "products"),
    [
        (lambda y: y.chunk(2, -1), 2),
        (lambda y: y.unflatten(-1, (2, 4)).split([1, 3], -1), 2),
        (lambda y: (*y.chunk(2, -1), y), 1),
        (lambda y: y.chunk(2, 1), 1),
    ],
    ids=["halves", "interleaved", "also read whole", "rows"],
)
def test_a_projection_is_unpacked_only_into_its_columns(tmp_path, take_apart, products):
    model = Apply(lambda x, layer: [part.sin() for part in take_apart(layer(x))], layer=nn.Linear(16, 8))
    assert counts(tmp_path, model, [(2, 6, 16), (3, 6, 16)], {"x": {0: "batch"}})["MatMul"] == products


# Attention


@pytest.mark.parametrize("for_", [None, "onnxruntime"])
def test_a_query_that_sees_no_key_gives_zeros_without_a_where(tmp_path, for_):
    def function(x):
        is_seen = x[:, None, :, :1] + x[:, None, None, :, 1] > 0
        return merged(F.scaled_dot_product_attention(heads(x), heads(x), heads(x), is_seen))

    path = convert_right(tmp_path, function, SHAPES, TOKENS, for_=for_).files[0]
    assert "Where" not in op_types(path)
    x = torch.randn(2, 5, 16)
    x[0, 2, 0] = -50
    assert not run_file(path, x)[0][0, 2].any()
    assert_matches(path, Apply(function), x)


@pytest.mark.parametrize("for_", [None, "onnxruntime"])
def test_a_query_that_sees_no_key_gives_zeros_for_huge_scores_too(tmp_path, for_):
    def function(x):
        return F.scaled_dot_product_attention(heads(x), heads(-x), heads(x.sin()), x[:, None, None, :, 0] > 0)

    path = convert_right(tmp_path, function, SHAPES, TOKENS, for_=for_).files[0]
    assert_matches(path, Apply(function), torch.full((2, 5, 16), -1e17))


def with_shared_heads(x):
    cache = torch.cat([heads(x), heads(x.cos())], 2)
    k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (cache, cache.sin()))
    is_seen = cache[:, :1, None, :, 0] > -1
    return F.scaled_dot_product_attention(heads(torch.cat([x, x.tanh()], -1), 4), k, v, is_seen)


def test_heads_that_share_a_cache_do_not_repeat_it(tmp_path):
    assert counts(tmp_path, with_shared_heads)["Expand"] == 0


@pytest.mark.parametrize("for_", [None, "onnxruntime"])
def test_heads_that_share_a_cache_take_an_empty_batch(tmp_path, for_):
    skip_up_to("onnxruntime", "1.24")  # It fails on the empty batch.
    result = convert_right(tmp_path, lambda x: with_shared_heads(x[1:]), SHAPES, TOKENS, for_=for_)
    assert "failed" not in " ".join(result.repairs)


@pytest.mark.parametrize(("new_heads", "reshapes"), [(2, 1), (1, 3)], ids=["the same heads", "other heads"])
def test_bmm_keeps_the_heads_apart(tmp_path, new_heads, reshapes):
    def function(x):
        q = heads(x).flatten(0, 1)
        return torch.bmm(q, q.transpose(1, 2) / 4).unflatten(0, (-1, new_heads))

    assert counts(tmp_path, function)["Reshape"] == reshapes


@pytest.mark.parametrize(("hidden", "is_flushed"), [(-100.0, True), (-1e4, False)])
def test_denormal_weights_are_rounded_to_zero(tmp_path, hidden, is_flushed):
    mask = torch.full((4, 4), hidden).triu(1)
    result = convert_right(tmp_path, lambda x: (x + mask).softmax(-1) @ torch.eye(4), [(2, 4, 4)])
    assert ("Sub" in op_types(result.files[0])) == is_flushed
    assert not torch.from_numpy(run_file(result.files[0], torch.zeros(2, 4, 4))[0]).triu(1).any()


def test_for_onnxruntime_no_weight_is_denormal_and_a_high_hidden_score_still_counts(tmp_path):
    mask = torch.full((4, 4), -100.0).triu(1)
    model = Apply(lambda x: (x + mask).softmax(-1) @ torch.eye(4))
    path = convert_right(tmp_path, model, [(2, 4, 4)], for_="onnxruntime").files[0]
    assert run_file(path, torch.zeros(2, 4, 4))[0].min() > torch.finfo().tiny
    assert_matches(path, model, torch.randn(2, 4, 4) - mask)


@pytest.mark.parametrize("hidden", [-100.0, -torch.inf, torch.finfo().min], ids=str)
def test_for_onnxruntime_scores_of_any_size_keep_their_order(tmp_path, hidden):
    mask = torch.full((4, 4), -100.0).triu(1)
    mask[0, 3] = hidden
    model = Apply(lambda x: (x + mask).softmax(-1) @ torch.eye(4))
    path = convert_right(tmp_path, model, [(2, 4, 4)], for_="onnxruntime").files[0]
    assert "Max" in op_types(path)
    for scale in (1e8, 1e10, -1e10, 1e37, -1e37):
        assert_matches(path, model, (torch.rand(2, 4, 4) + 1) * scale)
    assert_matches(path, model, torch.full((2, 4, 4), torch.finfo().min))
    assert torch.from_numpy(run_file(path, torch.full((2, 4, 4), -torch.inf))[0]).isnan().all()


ANGLES = torch.rand(6, 4).repeat_interleave(2, -1)


def rotated(x):
    return x * ANGLES.cos() + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * ANGLES.sin()


@pytest.mark.parametrize(("for_", "kernels"), [(None, 0), ("onnxruntime", 1)])
def test_pairs_of_queries_and_keys_are_rotated_without_slices(tmp_path, for_, kernels):
    def function(x):
        q = rotated(heads(x))
        return F.scaled_dot_product_attention(q, q, heads(x))

    found = counts(tmp_path, function, [(2, 6, 16), (1, 6, 16)], {"x": {0: "batch"}}, for_=for_)
    assert (found["Slice"], found["RotaryEmbedding"]) == (0, kernels)


def test_pairs_that_are_an_output_keep_their_slices(tmp_path):
    assert counts(tmp_path, rotated, [(2, 6, 8)], None)["Slice"] == 2


def test_attention_across_channels_needs_no_expand_and_no_inner_softmax(tmp_path):
    def function(x):
        q = F.normalize(heads(x).transpose(2, 3), dim=-1)
        return (q @ heads(x)) @ heads(x.cos()).softmax(2).transpose(2, 3)

    path = convert_right(tmp_path, function, SHAPES, TOKENS).files[0]
    assert not {"Expand", "ReduceL2"} & set(op_types(path))
    [softmax] = [node for node in onnx.load(path).graph.node if node.op_type == "Softmax"]
    assert softmax.attribute[0].i in (-1, 3)


def test_an_expand_stays_if_it_alone_gives_a_size(tmp_path):
    assert counts(tmp_path, lambda x: x[:, :1].expand_as(x) + x[:, -1:])["Expand"] == 1


# Feature maps


@pytest.mark.parametrize(("dilation", "additions"), [(1, 0), (2, 1)])
def test_a_position_encoding_on_tokens_is_one_convolution_between_transposes(tmp_path, dilation, additions):
    def function(x, conv, last):
        image = x.flatten(2).transpose(1, 2).sin().transpose(1, 2).reshape_as(x)
        return last(image + conv(image)).flatten(2).transpose(1, 2)

    conv = nn.Conv2d(3, 3, 3, padding=dilation, dilation=dilation, groups=3)
    model = Apply(function, conv=conv, last=nn.Conv2d(3, 4, 1))
    path = convert_right(tmp_path, model, [(2, 3, 5, 6), (1, 3, 1, 9)], IMAGE).files[0]
    assert op_types(path).count("Add") == additions
    assert op_types(path)[-2:] == ["Transpose", "Reshape"]


def test_the_layers_around_a_convolution_on_tokens_are_convolutions(tmp_path):
    def function(x, up, conv, down):
        batch, _, height, width = x.shape
        image = up(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(batch, 8, height, width)
        return down(F.gelu(conv(image).flatten(2).transpose(1, 2)))

    model = Apply(function, up=nn.Linear(3, 8), conv=nn.Conv2d(8, 8, 3, groups=8), down=nn.Linear(8, 3, bias=False))
    found = counts(tmp_path, model, [(2, 3, 5, 6), (1, 3, 3, 9)], IMAGE)
    assert (found["Conv"], found["MatMul"]) == (3, 0)


@pytest.mark.parametrize(("first", "last", "transposes"), [(16, 4, 2), (4, 16, 2), (4, 3, 1)])
def test_reversed_axes_take_two_steps_if_one_of_them_is_long(tmp_path, first, last, transposes):
    shapes = [(2, first, 5, last), (1, first, 1, last)]
    found = counts(tmp_path, lambda x: x[:, :, 1:].transpose(1, 3), shapes, {"x": {0: "batch", 2: "patches"}})
    assert found["Transpose"] == transposes


@pytest.mark.parametrize(("rolled_axes", "gathers"), [((1, 2), 2), ((3,), 1)], ids=["pixels", "channels"])
def test_shifted_windows_are_gathered(tmp_path, rolled_axes, gathers):
    def function(x, layer):
        batch, height, width, channels = x.shape
        padded = F.pad(x, (0, 0, 0, width % 2, 0, height % 2)).roll([-1] * len(rolled_axes), rolled_axes)
        grid = (batch, (height + 1) // 2, (width + 1) // 2)
        windows = padded.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).reshape(-1, 4, channels)
        mixed = layer(windows.softmax(1)).view(*grid, 2, 2, channels)
        return mixed.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, :height, :width]

    shapes = [(2, 5, 6, 16), (1, 4, 3, 16), (3, 1, 1, 16)]
    found = counts(tmp_path, Apply(function, layer=nn.Linear(16, 16)), shapes, {"x": {0: "n", 1: "h", 2: "w"}})
    assert found["Gather"] == gathers


@pytest.mark.parametrize(
    "options", [{"size": (7, 1)}, {"size": (1, 13), "align_corners": True}, {"scale_factor": 2}], ids=str
)
def test_a_bicubic_resize_is_done_axis_by_axis(tmp_path, options):
    model = Apply(lambda x: F.interpolate(x, mode="bicubic", **options))
    found = counts(tmp_path, model, [(2, 3, 9, 8), (1, 3, 2, 21)], IMAGE)
    assert (found["MatMul"], found["Resize"]) == (2, 0)
