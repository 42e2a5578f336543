"""A conversion holds a model's weights once. The sizes from which it takes care to are lowered here."""

import mmap
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import psutil
import pytest
import torch
from helpers import assert_matches
from torch import nn

import torchferry
from torchferry.compat import torch_private
from torchferry.core import mapped_files
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.graph import files, spilling
from torchferry.runtimes.runner import Runner, RuntimeFailure
from torchferry.sources import mapped_weights
from torchferry.sources.models import checkpoints
from torchferry.targets.onnx.runtime import ONNX_RUNTIME
from torchferry.verification.model_reference import ModelReference

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which pages may be dropped.")

WIDTH = 1000
LAYERS = 12
WEIGHT_BYTES = 4 * WIDTH * WIDTH * LAYERS


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    monkeypatch.setattr(files, "LARGE_MODEL_BYTES", 2**20)
    monkeypatch.setattr(spilling, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(mapped_weights, "LARGE_BYTES", 2**20)


def layers(count=LAYERS, norm=nn.LayerNorm):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), norm(WIDTH)) for _ in range(count))).eval()


def resident_bytes_of(path):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))


@pytest.mark.parametrize("largest_file", [files.LARGEST_FILE, 1000], ids=["inline", "data file"])
def test_the_runtime_keeps_no_copy_of_the_weights_and_computes_the_same(tmp_path, monkeypatch, largest_file):
    monkeypatch.setattr(files, "LARGEST_FILE", largest_file)
    model = layers()
    x = torch.randn(4, WIDTH)
    result = torchferry.convert(model, x, tmp_path / "m.onnx")
    assert any("disable_prepacking" in note for note in result.notes)
    assert_matches(tmp_path / "m.onnx", model, x)

    resident = {}
    outputs = {}
    with Runner(ONNX_RUNTIME) as runner:
        for is_mapped in (True, False):
            with runner.mapping_weights(is_mapped):
                runner.open(tmp_path / "m.onnx")
            [outputs[is_mapped]] = runner.run({"input": x.numpy()}).values()
            resident[is_mapped] = psutil.Process(runner.pid).memory_info().rss
    assert resident[True] < resident[False] - 0.8 * WEIGHT_BYTES
    np.testing.assert_allclose(outputs[True], outputs[False], atol=1e-4)


def test_a_damaged_file_does_not_load_mapped_either(tmp_path):
    torchferry.convert(layers(1), torch.randn(4, WIDTH), tmp_path / "m.onnx")
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "m.onnx").read_bytes()[:-100])
    with Runner(ONNX_RUNTIME) as runner, runner.mapping_weights(True), pytest.raises(RuntimeFailure):
        runner.open(tmp_path / "cut.onnx")
    with pytest.raises(UsageError, match="truncated"):
        files.read(tmp_path / "cut.onnx")


def test_a_large_file_is_read_through_a_link_and_converted_over_itself(tmp_path):
    model = layers(2)
    x = torch.randn(4, WIDTH)
    (tmp_path / "blobs").mkdir()
    original = tmp_path / "blobs" / "m.onnx"
    torchferry.convert(model, x, original)
    (tmp_path / "link.onnx").symlink_to(original)
    weights = files.read(tmp_path / "link.onnx").graph.initializers
    for expected in onnx.load(original).graph.initializer:
        np.testing.assert_array_equal(weights[expected.name].const_value.numpy(), onnx.numpy_helper.to_array(expected))
    assert torchferry.convert(tmp_path / "link.onnx", None, original, opset=17).verified
    assert_matches(original, model, x)


def test_folded_weights_go_to_disk(tmp_path):
    model = layers(norm=nn.BatchNorm1d)
    for _, norm in model:
        nn.init.uniform_(norm.running_var, 0.2, 0.5)
    x = torch.randn(4, WIDTH)
    torchferry.convert(model[0], x, tmp_path / "m.onnx")  # for the imports
    tracemalloc.start()  # It sees NumPy's arrays, and not torch's tensors.
    try:
        torchferry.convert(model, x, tmp_path / "m.onnx")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.4 * WEIGHT_BYTES
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert_matches(tmp_path / "m.onnx", model, x)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_spilled_array_keeps_its_values_in_any_layout(tmp_path):
    array = np.random.default_rng(0).random((31, 1, 50, 61))
    views = [array, array.transpose(3, 0, 1, 2), array[::-1], array.astype(np.float32).T]
    with spilling.scratch_in(tmp_path):
        spilled = [spilling.stored(view) for view in views]
    for got, expected in zip(spilled, views):
        assert not np.shares_memory(got, expected)
        np.testing.assert_array_equal(got, expected, strict=True)
    with spilling.scratch_in(tmp_path / "absent"):
        assert spilling.stored(array) is array


def test_runs_with_rounding_noise_leave_the_weights_shared_with_their_snapshot(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv1d(100, 100, 1), nn.Linear(WIDTH, WIDTH)).eval()
    shared = []
    init = ModelReference.__init__

    def init_and_run_with_noise(reference, *args):
        init(reference, *args)
        assert list(reference.with_rounding_noise(reference.example))
        shared.extend(torch_private.is_copy_on_write(layer.weight) for layer in model)

    monkeypatch.setattr(ModelReference, "__init__", init_and_run_with_noise)
    torchferry.convert(model, torch.randn(1, 100, WIDTH), tmp_path / "m.onnx")
    assert shared == [True, True]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED], ids=["as saved", "compressed"])
def test_a_checkpoint_is_dropped_from_memory_as_it_is_loaded(tmp_path, compression):
    saved = layers(2)
    path = tmp_path / "weights.pt"
    torch.save(saved.state_dict(), tmp_path / "saved.pt")
    with zipfile.ZipFile(tmp_path / "saved.pt") as old, zipfile.ZipFile(path, "w", compression, compresslevel=0) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    model = layers(2)
    resident = []
    model.register_load_state_dict_post_hook(lambda *_: resident.append(resident_bytes_of(path)))
    checkpoints.load_weights(model, path, Diagnostics(), key=None, trust=False)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert max(resident) < 4 * WIDTH * WIDTH


def test_a_model_with_mapped_weights_is_left_as_it_was(tmp_path):
    path = tmp_path / "weights.pt"
    model = layers(3)
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    x = torch.randn(4, WIDTH)
    with mapped_weights.copied_to_memory(model):
        model(x)
        assert resident_bytes_of(path) < 4 * WIDTH * WIDTH
    torchferry.convert(model, x, tmp_path / "m.onnx")
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert_matches(tmp_path / "m.onnx", model, x)


def test_a_map_that_was_written_to_is_not_dropped(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(2**16))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        assert str(path) in {each.path for each in mapped_files.unwritten_ranges()}
        mapping[5] = 1
        assert str(path) not in {each.path for each in mapped_files.unwritten_ranges()}


def test_a_map_whose_written_pages_are_swapped_out_is_not_dropped(tmp_path, monkeypatch):
    entry = "{0}000-{0}fff rw-p 00000000 08:01 7   /{1}\nAnonymous:   0 kB\nSwap:   {2} kB\nVmFlags: rd wr\n"
    (tmp_path / "smaps").write_text(entry.format("a", "written", 4) + entry.format("b", "read", 0))
    monkeypatch.setattr(mapped_files, "_SMAPS", tmp_path / "smaps")
    assert [each.path for each in mapped_files.unwritten_ranges()] == ["/read"]


class WritesThroughAlias(nn.Module):
    def __init__(self, array, make_alias):
        super().__init__()
        self.weight = nn.Parameter(torch.from_numpy(array), requires_grad=False)
        self.aliases = [make_alias(array, self.weight)]

    def forward(self, x):
        self.aliases[0][0, 1] = 5.0
        return x @ self.weight


ALIASES = {
    "array": lambda array, _: array[::-1],
    "view": lambda _, weight: weight.data,
    "tensor": lambda array, _: torch.from_numpy(array[3:]),
}


@pytest.mark.parametrize("name", ALIASES)
def test_a_mapped_weight_stays_shared_with_its_aliases(tmp_path, name):
    np.save(tmp_path / "weight.npy", np.eye(WIDTH, dtype=np.float32))
    model = WritesThroughAlias(np.load(tmp_path / "weight.npy", mmap_mode="c"), ALIASES[name])
    x = torch.randn(4, WIDTH)
    torchferry.convert(model, x, tmp_path / "m.onnx")
    assert torch.equal(model.weight, torch.eye(WIDTH))
    assert_matches(tmp_path / "m.onnx", model, x)
