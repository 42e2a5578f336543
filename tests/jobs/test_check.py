"""`check` lists the nodes of an ONNX file that a target would reject, and the faults of an invalid file."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import Apply, command, command_json
from onnx_files import save_onnx_text
from torch import nn

import torchferry


class DetectionHead(nn.Module):
    """Opset 9 lacks both operators: HardSwish can be decomposed, and NonMaxSuppression cannot."""

    @staticmethod
    def forward(x):
        return x[torchvision.ops.nms(F.hardswish(x[:, :4]), x[:, 4], 0.5)]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("detector") / "m.onnx"
    torchferry.convert(DetectionHead(), torch.rand(6, 5), path)
    return path


def test_a_file_passes_for_its_own_opset(detector):
    assert command("check", detector, "--for", "opset:18").returncode == 0


def test_each_unsupported_operator_is_listed_with_its_line_and_reason(detector):
    status, report = command_json("check", detector, "--for", "opset:9")
    assert status == 1
    assert not report["problems"]

    findings = {finding["op_type"]: finding for finding in report["findings"]}
    assert "Concat" not in findings
    assert not findings["NonMaxSuppression"]["repairable"]
    assert findings["HardSwish"]["repairable"]
    assert findings["HardSwish"]["nodes"][0]["where"].startswith("test_check.py:")
    assert "opset 14" in findings["HardSwish"]["reason"]


def test_the_text_says_what_convert_cannot_repair(detector):
    assert "convert cannot repair" in command("check", detector, "--for", "opset:9").stdout


def test_an_invalid_file_has_problems(tmp_path):
    path = save_onnx_text(tmp_path, "g (float[2] x, int64[2] k) => (float[2] y) { y = Add(x, k) }")
    status, report = command_json("check", path)
    assert status == 1
    assert len(report["problems"]) == 2


def test_only_the_node_whose_meaning_changes_at_the_old_opset_is_listed(tmp_path):
    """Before opset 13, Softmax flattens all axes from `axis` on, which is the same only for the last axis."""
    text = "g (float[2,3,4] x) => (float[2,3,4] y) { a = Softmax<axis=2>(x)  y = Softmax<axis=1>(a) }"
    _, report = command_json("check", save_onnx_text(tmp_path, text), "--for", "opset:11")
    nodes = report["findings"][0]["nodes"]
    assert [node["name"] for node in nodes] == ["y"]


def test_an_input_that_was_an_attribute_is_named(tmp_path):
    path = tmp_path / "m.onnx"
    torchferry.convert(Apply(lambda x: x.sum(1)), torch.rand(2, 3), path)
    _, report = command_json("check", path, "--for", "opset:11")
    reasons = {finding["op_type"]: finding["reason"] for finding in report["findings"]}
    assert "it takes 'axes' as an attribute, and not as an input" in reasons["ReduceSum"]


def test_for_a_folder_the_files_in_it_are_named(tmp_path, detector):
    (tmp_path / "onnx").mkdir()
    inner = shutil.copy(detector, tmp_path / "onnx")
    status, report = command_json("inspect", tmp_path)
    assert status == 2
    assert str(inner) in report["error"]["hint"]
