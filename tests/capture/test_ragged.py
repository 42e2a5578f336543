"""Ragged batches: splits by lengths from the data, `pad_sequence`, and jagged nested tensors."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence, unpad_sequence

import torchferry

DYNAMIC = {"x": {0: "tokens"}, "lengths": {0: "items"}}


class Ragged(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(4, 4)

    def forward(self, x, lengths):
        return self.function(self.linear, x, lengths)


def batch(*lengths):
    return torch.randn(sum(lengths), 4), torch.tensor(lengths)


def padded_left(linear, x, lengths):
    return pad_sequence(x.split(lengths.tolist()), padding_value=-1, padding_side="left")


def padded_after_two_loops(linear, x, lengths):
    kept = [piece[piece[:, 0] > 0] for piece in torch.split(x, lengths.tolist())]
    return pad_sequence([linear(piece) for piece in kept], batch_first=True)


def padded_fixed_list(linear, x, lengths):
    return pad_sequence([x[x[:, 0] > 0], x[: lengths[0]], x])


def padded_by_hand(linear, x, lengths):
    pieces = x.split(lengths.tolist())
    longest = max(piece.shape[0] for piece in pieces)
    return torch.stack([F.pad(piece, (0, 0, 0, longest - len(piece))) for piece in pieces])


def stacked_by_other_names(linear, x, lengths):
    pieces = x.split(lengths.tolist())
    means = [piece.mean(0) for piece in pieces]
    columns = [linear(piece).t() for piece in pieces]
    return (
        torch.vstack(pieces),
        torch.vstack(means),
        torch.hstack(means),
        torch.hstack(columns),
        torch.concatenate(means),
    )


def nested_with_the_default_layout(linear, x, lengths):
    return linear(torch.nested.nested_tensor(list(x.split(lengths.tolist())))).to_padded_tensor(0.0)


def packed(linear, x, lengths):
    return pad_packed_sequence(pack_sequence(x.split(lengths.tolist()), enforce_sorted=False))


def unpadded(linear, x, lengths):
    pieces = x.tensor_split(lengths.cumsum(0)[:-1])
    return torch.cat(unpad_sequence(linear(pad_sequence(list(pieces))).cumsum(0), lengths))


def between_borders(linear, x, lengths):
    borders = [0] + lengths.cumsum(0).tolist()  # noqa: RUF005 (the spelling is what is tested)
    return torch.stack([x[start:end].mean(0) for start, end in zip(borders[:-1], borders[1:])])  # noqa: RUF007


def extended_borders(linear, x, lengths):
    borders = [0]
    for length in lengths.tolist():
        borders.extend((torch.arange(0, length, 2) + borders[-1] + 1).tolist())
    return x.sum() * torch.tensor(borders)


def pooled(linear, x, lengths):
    sizes = lengths.tolist()
    return torch.stack([piece.sum(0) for piece in x.split(sizes)]) * max(sizes) + sum(sizes)


def attention_per_image(linear, x, lengths):
    splits = [torch.split(part[None], lengths.tolist(), dim=1) for part in (linear(x), x, x * 2)]
    return torch.cat([F.scaled_dot_product_attention(*parts) for parts in zip(*splits)], 1)


def jagged_pooling(linear, x, lengths):
    nested = torch.nested.nested_tensor_from_jagged(x, lengths=lengths)
    return (linear(nested).softmax(1) * nested).sum(1)


def jagged_block(linear, x, lengths):
    nested = torch.nested.nested_tensor_from_jagged(x, lengths=lengths)
    heads = F.layer_norm(nested, [4]).unflatten(-1, (2, 2)).transpose(1, 2)
    nested = nested + F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(-2)
    nested += 1
    return (nested - nested.mean(1, keepdim=True)).values() * nested.size(0)


def jagged_products(linear, x, lengths):
    nested = torch.nested.nested_tensor_from_jagged(x, lengths=lengths)
    return (nested @ (nested.transpose(1, 2) @ linear(nested))).values()


def jagged_from_pieces(linear, x, lengths):
    nested = torch.nested.nested_tensor(list(x.split(lengths.tolist())), layout=torch.jagged)
    return linear(nested).to_padded_tensor(0.5), torch.stack([item.sum(0) for item in nested.unbind()])


@pytest.mark.parametrize(
    "function",
    [
        padded_left,
        padded_after_two_loops,
        padded_fixed_list,
        padded_by_hand,
        stacked_by_other_names,
        nested_with_the_default_layout,
        packed,
        unpadded,
        between_borders,
        extended_borders,
        pooled,
        attention_per_image,
        jagged_pooling,
        jagged_block,
        jagged_products,
        jagged_from_pieces,
    ],
)
def test_the_number_and_the_lengths_of_the_items_stay_dynamic(tmp_path, function):
    model = Ragged(function)
    result = torchferry.convert(model, batch(3, 5, 2), tmp_path / "m.onnx", dynamic=DYNAMIC)
    assert result.valid_for == []
    for lengths in [(4,), (1, 1), (2, 7, 1, 3, 3)]:
        assert_matches(result.files[0], model, *batch(*lengths))


class Centring(nn.Module):
    def forward(self, x, counts):
        return torch.cat([piece - piece.mean() for piece in x.split(counts[counts > 0].tolist())])


def test_a_second_layer_may_repeat_a_test_whose_other_side_raises(tmp_path):
    layer = Centring()
    model = Ragged(lambda linear, x, lengths: layer(linear(layer(x, lengths)), lengths))
    torchferry.convert(model, batch(3, 5, 2), tmp_path / "m.onnx", dynamic=DYNAMIC)
    assert_matches(tmp_path / "m.onnx", model, *batch(4, 0, 1, 2))


def jagged_count(linear, x, lengths):
    nested = torch.nested.nested_tensor_from_jagged(x, lengths=lengths)
    return x / nested.numel()


def test_an_unknown_use_of_a_jagged_tensor_is_refused_at_its_line(tmp_path):
    with pytest.raises(torchferry.ConversionError, match=r"(?s)jagged.*x / nested.numel.*values"):
        torchferry.convert(Ragged(jagged_count), batch(3, 5, 2), tmp_path / "m.onnx", dynamic=DYNAMIC)


def test_the_extremes_of_an_empty_item_are_those_of_pytorch(tmp_path):
    def extremes(linear, x, lengths):
        nested = torch.nested.nested_tensor_from_jagged(x, F.pad(lengths.cumsum(0), (1, 0)))
        return nested.amax(1), nested.amin(1), nested.max(1).values

    model = Ragged(extremes)
    result = torchferry.convert(model, batch(2, 3, 1), tmp_path / "model.onnx", dynamic=DYNAMIC)
    assert_matches(result.files[0], model, *batch(3, 0, 0, 1))


def test_the_first_item_may_begin_after_the_first_row(tmp_path):
    def weights(linear, x, offsets):
        return (torch.nested.nested_tensor_from_jagged(x, offsets).softmax(1) ** 2).sum(1)

    model = Ragged(weights)
    x = torch.randn(6, 4)
    result = torchferry.convert(model, (x, torch.tensor([0, 2, 6])), tmp_path / "model.onnx", dynamic=DYNAMIC)
    assert_matches(result.files[0], model, x, torch.tensor([4, 6]))


def test_a_lambda_may_split_by_lengths(tmp_path):
    model = Ragged(lambda linear, x, lengths: pad_sequence(x.split(lengths.tolist())))
    result = torchferry.convert(model, batch(2, 3, 1), tmp_path / "model.onnx", dynamic=DYNAMIC)
    assert_matches(result.files[0], model, *batch(3, 0, 4, 1))
