import builtins
import collections
import dataclasses
import io
import json
import random
import threading

import numpy as np
import onnx
import pytest
import torch
from helpers import Apply, assert_matches, limits
from torch import nn

import torchferry
from torchferry.core.errors import UsageError

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    weights: torch.Tensor | None = None


class Nested(nn.Module):
    def forward(self, batch, pair, levels, skip=None, *, scale, mode="sum"):
        total = batch.tokens + pair.left * pair.right + levels[0] - levels[1]
        return [{"hm": total * scale if mode == "scale" else total, "wh": Pair(total + 1, None)}], Batch(total - 1)


class Two(nn.Module):
    def forward(self, image, sigma):
        return image * sigma[:, None]


def names(ports):
    return [port["name"] for port in ports]


def test_containers_in_and_out(tmp_path):
    x = torch.randn(2, 3)
    inputs = {"scale": x, "mode": "scale", "levels": [x, x], "pair": Pair(x, x), "batch": Batch(x)}
    dynamic = {name: {0: "n"} for name in ("batch", "pair", "levels", "scale")}
    result = torchferry.convert(Nested(), inputs, tmp_path / "new" / "folder" / "m.onnx", dynamic=dynamic)
    assert names(result.inputs) == ["tokens", "left", "right", "levels_0", "levels_1", "scale"]
    assert names(result.outputs) == ["hm", "left_out", "tokens_out"]
    a, b, c, d, e, f = np.random.default_rng(0).random((6, 5, 3), np.float32)
    np.testing.assert_allclose(
        torchferry.load(result.files[0])(a, b, c, d, e, f)["hm"], (a + b * c + d - e) * f, atol=1e-6
    )
    assert json.dumps(dataclasses.asdict(result))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dynamic": {"imge": {0: "n"}}}, "Did you mean 'image'"),
        ({"dynamic": {"image": {2: "n"}}}, "only 2 axes"),
        ({"dynamic": {"image": {0: "n", 1: "n"}}}, "one size"),
        ({"dynamic": {"image": {1: "width"}}, "ranges": {"widht": (1, 9)}}, "Did you mean 'width'"),
        ({"dynamic": {"image": {1: "width"}}, "ranges": {"width": (5, 9)}}, "outside its range"),
        ({"inputs": {"image": torch.ones(2, 3)}}, "needs 'sigma'"),
        ({"inputs": {"image": torch.ones(2, 3), "sigm": torch.ones(2)}}, "Did you mean 'sigma'"),
        ({"inputs": (torch.ones(2, 3), torch.ones(5))}, "rejects the example"),
        ({"samples": [(torch.ones(4, 3), torch.ones(4))]}, "sample 1"),
        ({"output_names": ["a", "b"]}, "2 output names"),
        ({"input_names": ["a", "a"]}, "name of its own"),
        ({"opset": 999}, "opset must be"),
        ({"to": "coreml"}, "coreml"),
    ],
)
def test_wrong_calls(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        torchferry.convert(
            **{"model": Two(), "inputs": (torch.ones(2, 3), torch.ones(2)), "path": tmp_path / "m.onnx"} | options
        )
    assert not list(tmp_path.iterdir())


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(3), nn.Dropout().eval()
        self.register_buffer("calls", torch.zeros(1))
        self.seen, self.weight = [], nn.Parameter(torch.full([3], 2.0))

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        self.last, self.weight.data = x, self.weight.data.clamp(max=1)
        self.norm.register_forward_hook(lambda *_: None)
        random.random(), np.random.rand()
        return self.norm(x.mul_(2)) * self.weight / int(x.shape[0])


def patched_places():
    return [
        builtins.__import__,
        nn.Module.__call__,
        Restless.forward.__code__,
        torch.cuda.FloatTensor,
        vars(np).get("__getattr__"),
    ]


def test_everything_comes_back_as_it_was(tmp_path):
    model, x = Restless(), torch.ones(2, 3)
    states, places = (random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()), patched_places()
    torchferry.convert(model, x, tmp_path / "m.onnx", dynamic={"x": {0: "n"}})
    assert model.training and model.norm.training and not model.frozen.training
    assert model.calls == 0 and model.seen == [] and not hasattr(model, "last") and not model.norm._forward_hooks
    assert (model.weight == 2).all() and (x == 1).all()
    assert (
        random.getstate() == states[0]
        and np.random.get_state()[2] == states[1][1]
        and torch.get_rng_state().equal(states[2])
    )
    assert patched_places() == places and not torch.compiler.is_exporting()
    model(x).sum().backward()


def unfaithful(x):
    return x + torch.compiler.is_compiling() + (torch.is_inference_mode_enabled())


def test_a_refusal_leaves_the_old_file(tmp_path):
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(Apply(unfaithful), torch.ones(2), tmp_path / "m.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_keep_unverified_marks_the_file(tmp_path):
    result = torchferry.convert(Apply(unfaithful), torch.ones(2), tmp_path / "m.onnx", keep_unverified=True)
    assert result.verified is False and "NOT VERIFIED" in result.warnings[-1]
    assert json.loads(onnx.load(result.files[0]).metadata_props[0].value) == {
        "version": 1,
        "valid_for": [],
        "verified": False,
    }


def test_metadata_from_a_later_release_is_named(tmp_path):
    path = torchferry.convert(nn.ReLU(), torch.ones(2), tmp_path / "m.onnx").files[0]
    proto = onnx.load(path)
    proto.metadata_props[0].value = '{"version": 2}'
    onnx.save(proto, path)
    with pytest.raises(UsageError, match="version 2"):
        torchferry.load(path)


def test_the_file_names_modules_and_lines_but_no_folder(tmp_path):
    path = torchferry.convert(Restless(), torch.ones(2, 3), tmp_path / "m.onnx").files[0]
    node = next(node for node in onnx.load(path).graph.node if node.op_type == "BatchNormalization")
    assert node.name == "norm/BatchNormalization" and node.doc_string.startswith("test_convert.py:")


def test_two_threads_convert_at_once(tmp_path):
    models = [nn.Linear(3, 2), nn.Sequential(nn.Linear(3, 4), nn.Tanh())]
    threads = [
        threading.Thread(target=torchferry.convert, args=(m, torch.ones(2, 3), tmp_path / f"{i}.onnx"))
        for i, m in enumerate(models)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for index, model in enumerate(models):
        assert_matches(tmp_path / f"{index}.onnx", model, torch.randn(2, 3))


def test_export_takes_the_old_options(tmp_path):
    axes = {"a": {0: "n"}, "b": {0: "n"}, "out": {0: "n"}}
    args = (torch.ones(2, 3), {"sigma": torch.ones(2)})
    torchferry.export(
        Two(),
        args,
        str(tmp_path / "m.pb"),
        True,
        False,
        input_names=["a", "b"],
        output_names=["out"],
        dynamic_axes=axes,
    )
    (tmp_path / "m.pb").rename(tmp_path / "m.onnx")
    assert_matches(tmp_path / "m.onnx", Two(), torch.randn(5, 3), torch.randn(5))


def test_export_takes_the_new_options_and_a_stream():
    rows, stream = torch.export.Dim("rows", max=64), io.BytesIO()
    shapes = {"image": {0: rows, 1: torch.export.Dim.AUTO}, "sigma": (rows,)}
    result = torchferry.export(
        Two(), (torch.ones(2, 3),), stream, kwargs={"sigma": torch.ones(2)}, dynamic_shapes=shapes, dynamo=True
    )
    assert result.inputs[0]["shape"] == ["rows", "image_axis_1"] and limits(result) == ["rows is between 1 and 64"]
    assert len(onnx.load_from_string(stream.getvalue()).graph.input) == 2


def test_weights_past_the_limit_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("torchferry.graph.files.LARGEST_FILE", 1000)
    model = nn.Linear(40, 40)
    result = torchferry.convert(model, torch.ones(2, 40), tmp_path / "m.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"] and len(result.files) == 2
    assert torchferry.convert(result.files[0], None, result.files[0], opset=11).verified
    assert_matches(result.files[0], model, torch.randn(2, 40))
