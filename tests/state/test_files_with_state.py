"""What the other jobs do with a file that carries state."""

import numpy as np
import pytest
import torch
from helpers import command_json, write
from stateful_models import BATCH, Host, make_recurrent, recurrent

import torchferry


@pytest.fixture
def converted(tmp_path):
    model = make_recurrent()
    torchferry.convert(model, torch.randn(2, 4), tmp_path / "m.onnx", dynamic=BATCH, stateful=True)
    return model, tmp_path / "m.onnx"


def test_load_carries_the_state_until_it_is_reset(converted):
    _, path = converted
    x = np.ones((2, 4), np.float32)
    with torchferry.load(path) as loaded:
        assert [port["name"] for port in loaded.inputs] == ["x"]
        first = loaded(x)["output"]
        assert not np.allclose(loaded(x)["output"], first)
        with pytest.raises(torchferry.ConversionError, match="reset"):
            loaded(np.ones((3, 4), np.float32))
        loaded.reset()
        np.testing.assert_array_equal(loaded(x)["output"], first)


def test_a_missing_state_file_is_named(converted):
    _, path = converted
    path.with_name("m.onnx.state.npz").unlink()
    with pytest.raises(torchferry.ConversionError, match=r"m\.onnx\.state\.npz"):
        torchferry.load(path)


def test_verify_sees_a_fault_in_a_later_call_and_in_the_first_state(converted):
    model, path = converted
    assert torchferry.verify(path, model).state

    def later_threshold(self, x):
        result = recurrent(self, x)
        return -result if self.calls == 500 else result

    other = Host(later_threshold, hidden=None, calls=0, layer=model.layer)
    with pytest.raises(torchferry.ConversionError, match="call 500"):
        torchferry.verify(path, other)

    state_path = path.with_name("m.onnx.state.npz")
    np.savez(state_path, **dict(np.load(state_path)) | {"state_calls": np.array(2)})
    with pytest.raises(torchferry.ConversionError, match="state_calls"):
        torchferry.verify(path, model)


def test_converting_the_file_keeps_its_state(converted, tmp_path):
    model, path = converted
    torchferry.convert(path, None, tmp_path / "old.onnx", opset=13)
    with torchferry.load(tmp_path / "old.onnx") as loaded:
        for x in torch.randn(5, 2, 4):
            np.testing.assert_allclose(loaded(x)["output"], model(x).detach().numpy(), atol=1e-5)


def test_run_goes_through_a_folder_in_order_and_bench_and_inspect_take_the_file(converted, tmp_path):
    model, path = converted
    (tmp_path / "frames").mkdir()
    for number, x in zip((1, 2, 10), torch.randn(3, 2, 4)):
        np.save(tmp_path / f"frames/f{number}.npy", x.numpy())
        expected = model(x).detach().numpy()
    status, _ = command_json("run", path, "--input", tmp_path / "frames", "-o", tmp_path / "out")
    assert status == 0
    np.testing.assert_allclose(np.load(tmp_path / "out/f10.npz")["output"], expected, atol=1e-5)

    status, timings = command_json("bench", path, "--rounds", "3")
    assert status == 0 and [port["name"] for port in timings["inputs"]] == ["x"]
    _, contents = command_json("inspect", path)
    assert {"input": "state_calls", "output": "next_state_calls"} in contents["metadata"]["state"]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_quantized_file_stays_close_over_a_sequence(tmp_path, precision):
    model = make_recurrent()
    (tmp_path / "frames").mkdir()
    for number in range(18):
        np.save(tmp_path / f"frames/{number:02}.npy", torch.randn(8, 4).numpy())
    path = tmp_path / "m.onnx"
    options = {"precision": precision, "calibration": tmp_path / "frames"}
    result = torchferry.convert(model, torch.randn(8, 4), path, stateful=True, **options)
    assert result.precision["error"] > 0
    with torchferry.load(path) as loaded:
        errors = [loaded(x)["output"] - model(x).detach().numpy() for x in torch.randn(30, 8, 4)]
    assert np.sqrt(np.mean(np.square(errors))) < result.precision["max_error"]


SCRIPT = """
    import torch

    class Memory:
        keys = None

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)
            self.calls = 0

        def forward(self, x, memory):
            self.calls += 1
            keys = self.layer(x)
            memory.keys = keys if memory.keys is None else torch.cat([memory.keys, keys])
            return memory.keys.sum(0) / self.calls

    torch.manual_seed(0)
    model = Net().eval()
    memory = Memory()
    for length in (3, 1, 1, 2, 1):
        model(torch.randn(length, 4), memory)
"""


def test_record_takes_the_state_from_before_the_scripts_first_call(tmp_path):
    write(tmp_path, {"stream.py": SCRIPT})
    status, result = command_json("record", "--stateful", "-o", "m.onnx", "--", "stream.py", cwd=tmp_path)
    assert status == 0 and result["warnings"] == []
    assert "call 5 of the script" in [check["probe"] for check in result["checks"]]
    first_state = np.load(tmp_path / "m.onnx.state.npz")
    assert first_state["state_calls"] == 0 and first_state["state_memory_keys"].size == 0
