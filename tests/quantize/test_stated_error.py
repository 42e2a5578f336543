"""`verify` holds a quantized file to its stated error, and still fails one that is wrong or of other weights."""

import copy
import io
import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from helpers import ROWS, Apply, run_file
from torch import nn

import torchferry
from torchferry.core.errors import MismatchError, UsageError
from torchferry.report import terminal


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def rows():
    return torch.rand(2, 6, 64)


def quantized(folder, model, precision="int8", name="m.onnx", **options):
    samples = [rows() for _ in range(9)]
    options = {"dynamic": ROWS, "input_names": ["x"], "samples": samples} | options
    return torchferry.convert(model, rows(), folder / name, precision=precision, **options)


def rewrite(path, change):
    """`change` gets the file's graph and its metadata."""
    file = onnx.load(path)
    [entry] = file.metadata_props
    metadata = json.loads(entry.value)
    change(file.graph, metadata)
    entry.value = json.dumps(metadata)
    onnx.save(file, path)


def swap_halves_of_a_weight(graph, _):
    weight = max(graph.initializer, key=lambda tensor: len(tensor.raw_data))
    half = len(weight.raw_data) // 2
    weight.raw_data = weight.raw_data[half:] + weight.raw_data[:half]


def as_the_first_release_wrote_it(_, metadata):
    metadata["precision"] = {key: metadata["precision"][key] for key in ("kind", "error", "max_error")}


@pytest.mark.parametrize("precision", ["fp16", "int8", "int8-dynamic", "int4"])
def test_a_quantized_file_passes_and_a_damaged_one_fails(tmp_path, precision):
    model = make_model()
    path = tmp_path / "m.onnx"
    quantized(tmp_path, model, precision, save_cases=tmp_path / "cases")
    for result in (torchferry.verify(path, model, rows()), torchferry.verify(path, cases=tmp_path / "cases")):
        assert result.verified
        assert any(f"stated error of {precision}" in note for note in result.notes)
        assert all(0 < check["error"] <= check["limit"] for check in result.checks)

    rewrite(path, swap_halves_of_a_weight)
    with pytest.raises(MismatchError, match="within its stated error"):
        torchferry.verify(path, model, rows())
    with pytest.raises(MismatchError, match="within its stated error"):
        torchferry.verify(path, cases=tmp_path / "cases")


def test_weights_that_differ_by_less_than_the_error_are_told_apart(tmp_path):
    model = make_model()
    quantized(tmp_path, model)
    tuned = copy.deepcopy(model)
    tuned[2].bias.data += 1e-3
    with pytest.raises(MismatchError, match="other weights"):
        torchferry.verify(tmp_path / "m.onnx", tuned, rows())
    torchferry.convert(tuned, rows(), tmp_path / "float.onnx", save_cases=tmp_path / "cases")
    with pytest.raises(MismatchError, match="other weights"):
        torchferry.verify(tmp_path / "m.onnx", cases=tmp_path / "cases")


def test_a_file_of_the_first_release_is_judged_too_even_without_a_checksum(tmp_path):
    model = make_model()
    path = tmp_path / "m.onnx"
    quantized(tmp_path, model)
    rewrite(path, as_the_first_release_wrote_it)
    rewrite(path, lambda _, metadata: metadata.pop("call"))
    assert any("No checksum" in warning for warning in torchferry.verify(path, model, rows()).warnings)
    with pytest.raises(MismatchError, match="within its stated error"):
        torchferry.verify(path, make_model(), rows())


def test_a_file_that_is_wrong_at_one_size_fails(tmp_path):
    layers = make_model()
    quantized(tmp_path, Apply(lambda x, layers: layers(x), layers=layers))
    other = Apply(lambda x, layers: -layers(x) if x.shape[1] == 1 else layers(x), layers=layers)
    with pytest.raises(MismatchError, match="On the worst"):
        torchferry.verify(tmp_path / "m.onnx", other, rows())


def test_a_fault_within_the_permitted_error_gets_a_warning(tmp_path):
    layers = make_model()
    quantized(tmp_path, Apply(lambda x, layers: layers(x), layers=layers))
    result = torchferry.verify(tmp_path / "m.onnx", Apply(lambda x, layers: 1.08 * layers(x), layers=layers), rows())
    assert any("far above" in warning for warning in result.warnings)


def test_a_loose_max_error_does_not_let_a_damaged_file_pass(tmp_path):
    model = make_model()
    quantized(tmp_path, model, max_error=100)
    rewrite(tmp_path / "m.onnx", swap_halves_of_a_weight)
    with pytest.raises(MismatchError):
        torchferry.verify(tmp_path / "m.onnx", model, rows())


def test_made_up_inputs_are_kept_within_calibration_and_real_ones_are_not(tmp_path):
    model = make_model()
    quantized(tmp_path, model)
    result = torchferry.verify(tmp_path / "m.onnx", model, 5 * rows())
    assert any("goes beyond the values" in warning for warning in result.warnings)
    with pytest.raises(MismatchError, match="real inputs"):
        torchferry.verify(tmp_path / "m.onnx", model, rows(), samples=[5 * rows()])


@pytest.mark.parametrize("is_old", [False, True])
def test_the_cases_of_the_float_file_judge_its_quantized_one(tmp_path, is_old):
    model = make_model()
    options = {"dynamic": ROWS, "input_names": ["x"], "samples": [rows()], "save_cases": tmp_path / "cases"}
    torchferry.convert(model, rows(), tmp_path / "float.onnx", **options)
    index = json.loads((tmp_path / "cases/cases.json").read_text())
    assert index["version"] == 1
    ordinary = [case["probe"] for case in index["cases"] if not case["edge"]]
    if is_old:
        index["cases"] = [{key: case[key] for key in ("name", "probe", "sizes", "ties")} for case in index["cases"]]
        (tmp_path / "cases/cases.json").write_text(json.dumps(index))
    quantized(tmp_path, model, "fp16", name="m.tflite")
    result = torchferry.verify(tmp_path / "m.tflite", cases=tmp_path / "cases")
    assert [check["probe"] for check in result.checks] == ordinary
    assert any("real inputs (1)" in note for note in result.notes)


def test_another_engine_is_judged_on_the_cases_that_verify_saved(tmp_path):
    model = make_model()
    quantized(tmp_path, model)
    cases = tmp_path / "cases"
    torchferry.verify(tmp_path / "m.onnx", model, rows(), save_cases=cases, report=tmp_path / "report.html")
    (tmp_path / "got").mkdir()
    for file in cases.glob("*_inputs.npz"):
        [output] = run_file(tmp_path / "m.onnx", np.load(file)["x"])
        np.savez(tmp_path / "got" / file.name.replace("inputs", "outputs"), output)
    assert torchferry.verify(cases=cases, outputs=tmp_path / "got").verified
    shutil.copy(tmp_path / "got/00_outputs.npz", tmp_path / "got/01_outputs.npz")
    with pytest.raises(MismatchError, match="other values"):
        torchferry.verify(cases=cases, outputs=tmp_path / "got")


def test_an_output_of_one_number_is_judged_over_all_probes(tmp_path):
    layers = nn.Sequential(make_model(), nn.Linear(64, 1))
    model = Apply(lambda x, layers: layers(x[0, 0]), layers=layers)
    quantized(tmp_path, model, "fp16")
    assert torchferry.verify(tmp_path / "m.onnx", model, rows()).verified
    with pytest.raises(MismatchError, match="within its stated error"):
        torchferry.verify(tmp_path / "m.onnx", Apply(lambda x, layers: layers(x[0, -1]), layers=layers), rows())


class Recurrent(nn.Module):
    def __init__(self, decay):
        super().__init__()
        self.layers = make_model()
        self.decay = decay
        self.memory = torch.zeros(2, 6, 64)

    def forward(self, x):
        output = self.layers(x + self.memory)
        self.memory = self.decay * output
        return output


def test_the_next_state_of_a_quantized_file_is_judged(tmp_path):
    model = Recurrent(0.1)
    quantized(tmp_path, model, "fp16", stateful=True, dynamic=None, save_cases=tmp_path / "cases")
    assert torchferry.verify(tmp_path / "m.onnx", model, rows()).verified
    assert torchferry.verify(tmp_path / "m.onnx", cases=tmp_path / "cases").verified
    model.decay = 0.12
    with pytest.raises(MismatchError, match="next_state"):
        torchferry.verify(tmp_path / "m.onnx", model, rows())


@pytest.mark.parametrize(("seconds", "is_warned"), [(0.001, False), (0.002, True)])
def test_the_summary_gives_size_latency_and_error(tmp_path, latencies, seconds, is_warned):
    latencies["quantized"] = seconds
    model = make_model()
    result = quantized(tmp_path, model)
    torchferry.convert(model, rows(), tmp_path / "float.onnx", dynamic=ROWS, input_names=["x"])
    assert result.precision["size"] == (tmp_path / "m.onnx").stat().st_size
    assert result.precision["float_size"] == (tmp_path / "float.onnx").stat().st_size
    assert (result.precision["latency"], result.precision["float_latency"]) == (seconds, 0.002)
    assert any("no quicker" in warning for warning in result.warnings) == is_warned
    assert b"latency" not in (tmp_path / "m.onnx").read_bytes()

    printed = io.StringIO()
    terminal.show_result(result, None, terminal.console(printed))
    assert f"{seconds * 1000:g} ms here, and 2 ms in float32" in printed.getvalue()


def test_a_limit_that_any_one_probe_would_meet_gets_a_warning(tmp_path):
    model = make_model()
    quantized(tmp_path, model)
    rewrite(tmp_path / "m.onnx", lambda _, metadata: metadata["precision"].update(worst_probe_error=3))
    assert any("on one branch" in warning for warning in torchferry.verify(tmp_path / "m.onnx", model, rows()).warnings)


def test_a_file_whose_input_another_tool_renamed_is_judged_on_float_cases(tmp_path):
    def rename_input(graph, _):
        graph.input[0].name = "rows"
        for node in graph.node:
            node.input[:] = ["rows" if name == "x" else name for name in node.input]

    model = make_model()
    quantized(tmp_path, model, "fp16")
    rewrite(tmp_path / "m.onnx", lambda _, metadata: metadata["precision"].update(ranges={"x": [0, 1]}))
    rewrite(tmp_path / "m.onnx", rename_input)
    torchferry.convert(model, rows(), tmp_path / "float.onnx", input_names=["x"], save_cases=tmp_path / "cases")
    assert torchferry.verify(tmp_path / "m.onnx", cases=tmp_path / "cases").verified


def test_a_file_that_is_converted_again_keeps_its_stated_error(tmp_path):
    model = make_model()
    first = torchferry.convert(model, rows(), tmp_path / "m.onnx", precision="int8-dynamic")
    again = torchferry.convert(tmp_path / "m.onnx", None, tmp_path / "again.onnx", opset=13)
    assert again.precision["error"] == first.precision["error"]
    assert torchferry.verify(tmp_path / "again.onnx", model, rows()).verified
    with pytest.raises(UsageError, match="is int8-dynamic already"):
        torchferry.convert(tmp_path / "again.onnx", None, tmp_path / "twice.onnx", precision="fp16")
