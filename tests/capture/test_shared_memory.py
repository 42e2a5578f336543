"""A conversion that shares memory in PyTorch or NumPy passes writes on, and one that copies does not."""

import copy

import numpy as np
import pytest
import torch
from helpers import ROWS, Apply, assert_matches, convert_right

import torchferry

CONVERSIONS = {
    "torch": [
        torch.as_tensor,
        lambda y: torch.as_tensor(y, dtype=torch.float32, device="cpu"),
        lambda y: torch.as_tensor(y, dtype=torch.float64),
        torch.asarray,
        lambda y: torch.asarray(y, copy=True),
        torch.tensor,
        lambda y: y.new_tensor(y),
        copy.deepcopy,
    ],
    "no-ops": [
        lambda y: y.to("cpu").to(torch.float32).float().cpu(),
        lambda y: y.type_as(y).type(torch.float32).type(torch.FloatTensor),
        lambda y: y.to(torch.float32, copy=True),
        lambda y: y.double().float(),
        lambda y: y.detach(),
        lambda y: y.data,
        lambda y: +y,
        lambda y: y.conj().real.resolve_conj(),
        lambda y: torch.atleast_2d(y),
        lambda y: torch.nn.functional.dropout(y, training=False),
    ],
    "einsum": [
        lambda y: torch.einsum("ij->ji", y),
        lambda y: torch.einsum("...j", y),
        lambda y: torch.einsum("ii->i", y[:1, 1:2]),
        lambda y: torch.einsum("ij->i", y),
    ],
    "constructor": [lambda y: torch.Tensor(y), lambda y: torch.FloatTensor(y), lambda y: y.new(y)],
    "subclass": [lambda y: y.as_subclass(torch.Tensor), lambda y: torch.nn.Parameter(y, requires_grad=False)],
    "dlpack": [lambda y: torch.from_dlpack(y)],
    "capsule": [lambda y: torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(y))],
    "numpy": [
        lambda y: y.numpy(),
        lambda y: torch.from_numpy(y.numpy()),
        lambda y: torch.as_tensor(y.numpy()),
        lambda y: torch.tensor(y.numpy()),
        lambda y: y.numpy().copy(),
        lambda y: y.numpy().astype(np.float32),
        lambda y: y.numpy().astype(np.float32, copy=False),
        lambda y: np.asarray(y.numpy()),
        lambda y: np.array(y.numpy()),
        lambda y: np.ascontiguousarray(y.numpy()),
        lambda y: y.numpy().flatten(),
        lambda y: y.numpy().ravel(),
        lambda y: y.numpy().T,
    ],
    "asarray": [lambda y: np.asarray(y), lambda y: np.array(y), lambda y: np.asarray(y, dtype=np.float64)],
    "legacy of array": [lambda y: torch.Tensor(y.numpy()), lambda y: torch.FloatTensor(y.numpy())],
}


def clear_large_values(conversions):
    def function(x):
        results = []
        for convert in conversions:
            y = x * 2
            alias = convert(y)
            alias[alias > 50] = 0
            results.append(y)
        return torch.stack(results)

    return Apply(function)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_write_reaches_the_source_exactly_where_memory_is_shared(tmp_path, name):
    model = clear_large_values(CONVERSIONS[name])
    result = convert_right(tmp_path, model, [(2, 4)], ROWS)
    assert_matches(result.files[0], model, torch.tensor([[1.0, 99.0, 3.0]]))


def through_array_of_constant(x):
    flags = torch.zeros(1)
    array = flags.numpy()
    flags += (x == 12345).any()
    return x + float(array[0])


def through_tensor_of_array(x):
    array = np.zeros(1, np.float32)
    torch.from_numpy(array).add_((x == 12345).any())
    return x + torch.from_numpy(array)


def through_array_in_dict(x):
    arrays = {"flags": np.zeros(2, np.float32)}
    torch.from_numpy(arrays["flags"][1:]).add_((x == 12345).any())
    return x + float(arrays["flags"][1])


def through_array_on_the_same_line(x):
    array = np.zeros(1, np.float32)
    return x + torch.from_numpy(array).add_((x == 12345).any()) + float(array[0])


KEPT_FLAGS = np.zeros(1, np.float32)


def through_kept_array(x):
    torch.from_numpy(KEPT_FLAGS).copy_((x == 12345).any())
    return x + float(KEPT_FLAGS[0])


@pytest.mark.parametrize(
    "function",
    [
        through_array_of_constant,
        through_tensor_of_array,
        through_array_in_dict,
        through_array_on_the_same_line,
        through_kept_array,
    ],
)
def test_a_write_that_a_real_array_would_see_is_refused(tmp_path, function):
    with pytest.raises(torchferry.ConversionError, match="NumPy array"):
        torchferry.convert(Apply(function), torch.randn(2, 4), tmp_path / "m.onnx")


def test_two_tensors_made_from_one_array_see_each_others_writes(tmp_path):
    def function(x):
        array = np.zeros(1, np.float32)
        first = torch.from_numpy(array)
        second = torch.as_tensor(array)
        first += (x == 12345).any()
        return x + second

    result = convert_right(tmp_path, function, [(2, 4)])
    assert_matches(result.files[0], Apply(function), torch.full((2, 4), 12345.0))


COPIED_VIEWS = {
    "flip": np.flip,
    "rot90": np.rot90,
    "flip twice": lambda a: np.fliplr(np.flipud(a)),
    "backward slice": lambda a: a[..., ::-1],
}


@pytest.mark.parametrize("name", COPIED_VIEWS)
def test_a_write_through_a_view_that_torch_lacks_is_refused_at_its_line(tmp_path, name):
    model = clear_large_values([lambda y: COPIED_VIEWS[name](y.numpy())])
    with pytest.raises(torchferry.ConversionError, match=r"(?s)NumPy view.*alias\[alias > 50\] = 0"):
        torchferry.convert(model, torch.randn(2, 4), tmp_path / "m.onnx")


@pytest.mark.parametrize("view", [np.flip, np.diag])
def test_a_view_that_would_miss_a_write_to_its_source_is_refused(tmp_path, view):
    def function(x):
        y = x * 2
        alias = view(y.numpy())
        y[y > 5000] = 0
        return torch.from_numpy(alias.copy())

    with pytest.raises(torchferry.ConversionError, match="NumPy view"):
        torchferry.convert(Apply(function), torch.randn(2, 4), tmp_path / "m.onnx")


def test_backward_slices_may_be_written_to_if_their_source_is_not_read_again(tmp_path):
    def function(x):
        a = (x * 2).numpy()
        parts = [a[None, :, 3:0:-1].copy(), a[[1, 0], -2::-2], a[::-1, 9:-9:-1].copy()]
        a[:] = a[::-1]
        a = a[..., ::-1]
        a -= 1
        return [torch.from_numpy(part.copy()) for part in (*parts, a)]

    convert_right(tmp_path, function, [(2, 5, 3)])


def test_a_write_through_a_view_that_no_rule_describes_is_refused(tmp_path):
    model = clear_large_values([lambda y: y.view(torch.int32)])
    with pytest.raises(torchferry.ConversionError, match="this kind of view"):
        torchferry.convert(model, torch.randn(2, 4), tmp_path / "m.onnx")
