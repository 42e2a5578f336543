"""`convert` and `export` as a Python caller sees them: arguments, side effects and the files that they leave."""

import builtins
import collections
import dataclasses
import io
import json
import random
import threading
import types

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


class TwoInputs(nn.Module):
    def forward(self, image, sigma):
        return image * sigma[:, None]


def names(ports):
    return [port["name"] for port in ports]


def test_nested_inputs_and_outputs_are_flattened_and_named(tmp_path):
    x = torch.randn(2, 3)
    inputs = {"scale": x, "mode": "scale", "levels": [x, x], "pair": Pair(x, x), "batch": Batch(x)}
    dynamic = {name: {0: "n"} for name in ("batch", "pair", "levels", "scale")}
    result = torchferry.convert(Nested(), inputs, tmp_path / "new" / "folder" / "m.onnx", dynamic=dynamic)
    assert names(result.inputs) == ["tokens", "left", "right", "levels_0", "levels_1", "scale"]
    assert names(result.outputs) == ["hm", "left_out", "tokens_out"]
    assert json.dumps(dataclasses.asdict(result))

    arrays = np.random.default_rng(0).random((6, 5, 3), np.float32)
    tokens, left, right, level_0, level_1, scale = arrays
    outputs = torchferry.load(result.files[0])(*arrays)
    np.testing.assert_allclose(outputs["hm"], (tokens + left * right + level_0 - level_1) * scale, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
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
def test_a_wrong_call_says_why_and_writes_nothing(tmp_path, options, message):
    arguments = {"model": TwoInputs(), "inputs": (torch.ones(2, 3), torch.ones(2)), "path": tmp_path / "m.onnx"}
    with pytest.raises(UsageError, match=message):
        torchferry.convert(**(arguments | options))
    assert not list(tmp_path.iterdir())


class WithSideEffects(nn.Module):
    """Each call changes the module, its input and the global random generators."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.frozen = nn.Dropout().eval()
        self.register_buffer("calls", torch.zeros(1))
        self.seen = []
        self.weight = nn.Parameter(torch.full([3], 2.0))

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        self.last, self.weight.data = x, self.weight.data.clamp(max=1)
        self.norm.register_forward_hook(lambda *_: None)
        random.random(), np.random.rand()
        return self.norm(x.mul_(2)) * self.weight / int(x.shape[0])


def patched_objects():
    """What stands now in the places that a conversion patches."""
    return [
        builtins.__import__,
        nn.Module.__call__,
        WithSideEffects.forward.__code__,
        torch.cuda.FloatTensor,
        vars(np).get("__getattr__"),
    ]


def random_states():
    _, _, numpy_position, *_ = np.random.get_state()
    return {"python": random.getstate(), "numpy": numpy_position, "torch": torch.get_rng_state().tolist()}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """One conversion of WithSideEffects, with the global state just before and just after it."""
    run = types.SimpleNamespace(model=WithSideEffects(), example=torch.ones(2, 3))
    path = tmp_path_factory.mktemp("converted") / "m.onnx"
    run.random_before = random_states()
    run.patched_before = patched_objects()
    torchferry.convert(run.model, run.example, path, dynamic={"x": {0: "n"}})
    run.random_after = random_states()
    run.patched_after = patched_objects()
    return run


def test_the_model_is_restored_and_can_still_be_trained(converted):
    model = converted.model
    assert model.training
    assert model.norm.training
    assert not model.frozen.training
    assert model.calls == 0
    assert model.seen == []
    assert not hasattr(model, "last")
    assert not model.norm._forward_hooks
    assert (model.weight == 2).all()
    model(converted.example.clone()).sum().backward()


def test_the_example_is_not_changed(converted):
    assert (converted.example == 1).all()


def test_the_random_generators_are_restored(converted):
    assert converted.random_after == converted.random_before


def test_no_patch_is_left_behind(converted):
    assert converted.patched_after == converted.patched_before
    assert not torch.compiler.is_exporting()


def differs_when_traced(x):
    return x + torch.compiler.is_compiling() + (torch.is_inference_mode_enabled())


def test_a_refusal_leaves_the_old_file(tmp_path):
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(torchferry.ConversionError, match="does not match"):
        torchferry.convert(Apply(differs_when_traced), torch.ones(2), tmp_path / "m.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_keep_unverified_marks_the_file(tmp_path):
    result = torchferry.convert(Apply(differs_when_traced), torch.ones(2), tmp_path / "m.onnx", keep_unverified=True)
    assert result.verified is False
    assert "NOT VERIFIED" in result.warnings[-1]
    metadata = json.loads(onnx.load(result.files[0]).metadata_props[0].value)
    assert metadata.pop("call")["class_name"] == "Apply"
    assert metadata == {"version": 1, "valid_for": [], "verified": False}


def test_metadata_of_a_later_version_is_refused(tmp_path):
    path = torchferry.convert(nn.ReLU(), torch.ones(2), tmp_path / "m.onnx").files[0]
    proto = onnx.load(path)
    proto.metadata_props[0].value = '{"version": 2}'
    onnx.save(proto, path)
    with pytest.raises(UsageError, match="version 2"):
        torchferry.load(path)


def test_the_file_names_modules_and_lines_but_no_folder(tmp_path):
    path = torchferry.convert(WithSideEffects(), torch.ones(2, 3), tmp_path / "m.onnx").files[0]
    node = next(node for node in onnx.load(path).graph.node if node.op_type == "BatchNormalization")
    assert node.name == "norm/BatchNormalization"
    assert node.doc_string.startswith("test_convert.py:")


def test_two_threads_convert_at_once(tmp_path):
    models = [nn.Linear(3, 2), nn.Sequential(nn.Linear(3, 4), nn.Tanh())]
    paths = [tmp_path / "first.onnx", tmp_path / "second.onnx"]
    threads = [
        threading.Thread(target=torchferry.convert, args=(model, torch.ones(2, 3), path))
        for model, path in zip(models, paths)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for model, path in zip(models, paths):
        assert_matches(path, model, torch.randn(2, 3))


def test_export_takes_the_torchscript_exporters_options(tmp_path):
    path = tmp_path / "m.pb"  # `export` writes ONNX whatever the suffix
    torchferry.export(
        TwoInputs(),
        (torch.ones(2, 3), {"sigma": torch.ones(2)}),
        str(path),
        True,  # export_params
        False,  # verbose
        input_names=["a", "b"],
        output_names=["out"],
        dynamic_axes={"a": {0: "n"}, "b": {0: "n"}, "out": {0: "n"}},
    )
    onnx_path = path.rename(tmp_path / "m.onnx")
    assert_matches(onnx_path, TwoInputs(), torch.randn(5, 3), torch.randn(5))


def test_export_takes_the_dynamo_exporters_options_and_a_stream():
    rows = torch.export.Dim("rows", max=64)
    shapes = {"image": {0: rows, 1: torch.export.Dim.AUTO}, "sigma": (rows,)}
    stream = io.BytesIO()
    result = torchferry.export(
        TwoInputs(), (torch.ones(2, 3),), stream, kwargs={"sigma": torch.ones(2)}, dynamic_shapes=shapes, dynamo=True
    )
    assert result.inputs[0]["shape"] == ["rows", "image_axis_1"]
    assert limits(result) == ["rows is between 1 and 64"]
    assert len(onnx.load_from_string(stream.getvalue()).graph.input) == 2


def test_weights_too_large_for_one_file_become_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("torchferry.graph.files.LARGEST_FILE", 1000)
    model = nn.Linear(40, 40)
    result = torchferry.convert(model, torch.ones(2, 40), tmp_path / "m.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert len(result.files) == 2

    # Converting the file onto itself must not lose the weights that it is reading.
    path = result.files[0]
    assert torchferry.convert(path, None, path, opset=11).verified
    assert_matches(path, model, torch.randn(2, 40))
