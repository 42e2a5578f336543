"""`torchferry record --all`: a file for every model and method that a script calls, which `replay` then serves."""

import json

import numpy as np
import pytest
import torch
from helpers import command_json, write

MODELS = """
    import torch
    from torch import nn

    def doubling(method):
        def wrapper(*args):
            return method(args[0], args[1] * 2)
        return wrapper

    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)
            self.width = self.encode(torch.zeros(7, 4)).shape[1]

        @torch.no_grad()
        def encode(self, x):
            return self.down(x).tanh()

        def decode(self, z, gain=1.0, flip=False):
            return self.up(-z if flip else z) * gain

        def forward(self, x):
            return self.decode(self.encode(x))

        @doubling
        def sine(self, x):
            return x.sin()

        @doubling
        def cosine(self, x):
            return x.cos()

        def pack(self, x):
            return x.shape, x.flatten()

        def score(self, x):
            return float(self(x).sum())

        def chunks(self, x, count):
            return torch.stack([x * len(name) for name in ["a", "bc", "def"][:count]]).sum(0) + len(str(count))

        def remember(self, x):
            self.memory = x * 2

        def recall(self, x):
            return x + self.memory

        def encode_and_remember(self, x):
            self.memory = x * 2
            return x + 1

    torch.manual_seed(0)
    codec = Codec().eval()
    results = []
"""
SAVE = """
    torch.save([torch.as_tensor(result).detach() for result in results], "results.pt")
"""


def record(folder, script, *options):
    write(folder, {"script.py": MODELS + script + SAVE})
    return command_json("record", "-o", "out", *options, "--", "script.py", cwd=folder)


def manifest(folder):
    stored = json.loads((folder / "out/manifest.json").read_text(encoding="utf-8"))
    assert stored["version"] == 1
    return {entry["file"]: entry for entry in stored["files"]}


def assert_replays(folder, calls, options=("--no-compare",), warnings=()):
    """The recorded run was PyTorch's, and left its results behind."""
    expected = torch.load(folder / "results.pt")
    (folder / "results.pt").unlink()
    status, report = command_json("replay", "out", *options, "--", "script.py", cwd=folder)
    assert (status, report["calls"], report["warnings"]) == (0, calls, list(warnings))
    for actual, tensor in zip(torch.load(folder / "results.pt"), expected, strict=True):
        np.testing.assert_allclose(actual, tensor, atol=1e-5)


def test_every_outermost_call_gets_a_file_with_the_axes_and_numbers_that_varied(tmp_path):
    script = """
    for step in range(20):
        z = codec.encode(torch.randn(3 if step == 19 else 1, 4))
        results.append(codec.decode(z[:1], gain=step / 4))
    results.append(codec.decode(z, flip=True))
    results.append(codec.score(torch.randn(2, 4)))
    results.append(nn.MSELoss()(z, z * 2))
    """
    status, report = record(tmp_path, script, "--all")
    assert (status, report["verified"]) == (0, True)
    entries = manifest(tmp_path)
    assert list(entries) == ["Codec.encode.onnx", "Codec.decode.onnx", "Codec.decode_2.onnx", "Codec.onnx"]
    assert entries["Codec.encode.onnx"]["inputs"][0]["shape"] == ["batch", 4]
    assert entries["Codec.decode.onnx"]["arguments"] == {"z": "z", "gain": "gain"}
    assert entries["Codec.decode_2.onnx"]["constants"] == {"flip": "True"}
    assert (entries["Codec.onnx"]["class"], entries["Codec.onnx"]["method"]) == ("Codec", "forward")
    assert_replays(tmp_path, calls=42)


def test_two_models_of_one_class_each_get_their_file(tmp_path):
    script = """
    other = Codec().eval()
    results += [model(torch.ones(1, 4)) for model in (codec, other, codec)]
    """
    assert record(tmp_path, script, "--all", "--to", "tflite")[0] == 0
    assert list(manifest(tmp_path)) == ["Codec.tflite", "Codec_2.tflite"]
    assert_replays(tmp_path, calls=3)


def test_a_decorated_method_is_seen_as_the_script_calls_it(tmp_path):
    script = """
    results += [codec.sine(torch.randn(2)), codec.cosine(torch.randn(2))]
    """
    assert record(tmp_path, script, "--all")[0] == 0
    assert list(manifest(tmp_path)) == ["Codec.sine.onnx", "Codec.cosine.onnx"]
    assert_replays(tmp_path, calls=2)


def test_a_size_in_the_result_that_varied_is_an_output(tmp_path):
    script = """
    for rows in (2, 3):
        shape, flat = codec.pack(torch.randn(rows, 4))
        results.append(flat.reshape(shape))
    """
    assert record(tmp_path, script, "--all")[0] == 0
    assert [port["dtype"] for port in manifest(tmp_path)["Codec.pack.onnx"]["outputs"]] == ["int64", "float32"]
    assert_replays(tmp_path, calls=2, options=())


def test_a_number_that_cannot_be_an_input_gets_a_file_for_each_value(tmp_path):
    script = """
    results += [codec.chunks(torch.randn(2), count) for count in (1, 3, 1)]
    """
    assert record(tmp_path, script, "--all")[0] == 0
    assert [entry["constants"] for entry in manifest(tmp_path).values()] == [{"count": "1"}, {"count": "3"}]
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert_replays(tmp_path, calls=3)


def test_calls_counts_for_each_and_waits_for_layers_that_have_not_run(tmp_path):
    script = """
    codes = [codec.encode(torch.randn(1, 4)) for _ in range(5)]
    while True:
        codec.decode(codes[0] + torch.rand(1))
    """
    status, report = record(tmp_path, script, "--all", "--calls", "2")
    assert status == 0
    assert list(manifest(tmp_path)) == ["Codec.encode.onnx", "Codec.decode.onnx"]
    assert not any("call 3" in check["probe"] for check in report["checks"])


def test_methods_that_share_state_are_refused_and_nothing_is_written(tmp_path):
    script = """
    codec.recall(codec.encode_and_remember(torch.randn(2)))
    """
    status, report = record(tmp_path, script, "--all")
    assert status == 1
    assert "self.memory" in report["error"]["message"]
    assert not (tmp_path / "out").exists()


def test_tensors_that_another_method_left_on_the_model_are_a_warning(tmp_path):
    script = """
    codec.remember(torch.randn(2))
    codec.recall(torch.randn(2))
    """
    status, report = record(tmp_path, script, "--all")
    assert status == 0
    assert "Codec.remember leaves tensors in `memory`" in " ".join(report["warnings"])


@pytest.mark.parametrize(("name", "status"), [("decode", 0), ("up", 0), ("decoder", 2)])
def test_one_method_is_found_at_any_depth(tmp_path, name, status):
    script = """
    results.append(codec(torch.randn(2, 4)))
    """
    assert record(tmp_path, script, "--method", name)[0] == status
    if status == 0:
        assert (tmp_path / "out").is_file()
        warning = "Part of the script's result is PyTorch's: no file answered for Codec.down."
        assert_replays(tmp_path, calls=1, warnings=[warning])
