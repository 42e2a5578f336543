"""`torchferry doctor`, in a broken environment and in this one."""

import shutil
import sys

import onnx
import pytest
import torch
from helpers import CAFFE2_PYTHON, command_json, prepend_to_python_path, write

import torchferry
from torchferry.jobs.doctor import packages

# One process runs all of these, so each diagnosis is made once.
pytestmark = pytest.mark.xdist_group("doctor")


def install_metadata(folder, name, version, *requirements):
    """Makes a distribution look installed in the folder."""
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    write(folder, {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": "\n".join(lines)})


@pytest.fixture(scope="module")
def broken_environment(tmp_path_factory):
    """The exit status and the diagnosis where NumPy fails to import, protobuf crashes, and versions conflict."""
    folder = tmp_path_factory.mktemp("broken")
    write(folder, {"numpy/__init__.py": "raise ImportError('built for another CPU')"})
    write(folder, {"google/__init__.py": "import os; os.abort()"})
    install_metadata(folder, "onnxruntime-gpu", "1.24.0")
    install_metadata(folder, "protobuf", "3.0.0")
    install_metadata(folder, "torchvision", "0.1.0", "torch==1.0.0")
    with pytest.MonkeyPatch.context() as monkeypatch:
        prepend_to_python_path(monkeypatch, folder)
        return command_json("doctor")


@pytest.fixture(scope="module")
def this_environment(tmp_path_factory):
    """The exit status and the diagnosis here, given a file of an IR version that no runtime reads yet.

    `doctor` tries each target in a fresh process, so this is where every runtime's worker starts as it does for a user.
    """
    path = tmp_path_factory.mktemp("future") / "m.onnx"
    torchferry.convert(torch.nn.ReLU(), torch.randn(2), path)
    model = onnx.load(path)
    model.ir_version = 99
    onnx.save(model, path)
    return command_json("doctor", path, fresh=True)


def test_it_runs_where_nothing_imports(broken_environment):
    status, diagnosis = broken_environment
    assert status == 1
    assert not any(target["works"] for target in diagnosis["targets"])


@pytest.mark.parametrize(
    ("name", "detail", "fix"),
    [
        ("onnxruntime", "both installed", "pip uninstall -y onnxruntime onnxruntime-gpu"),
        ("torch", "torchvision needs ==1.0.0", "torchvision"),
        ("protobuf", "3.0.0 is installed, but onnx needs", "protobuf"),
        ("numpy", "built for another CPU", "install"),
    ],
)
def test_it_names_the_usual_conflicts_and_their_fixes(broken_environment, name, detail, fix):
    _, diagnosis = broken_environment
    problems = [problem for problem in diagnosis["problems"] if problem["name"] == name]
    assert any(detail in problem["detail"] and fix in problem["fix"] for problem in problems)


def test_every_installed_target_works_from_a_fresh_start(this_environment):
    _, diagnosis = this_environment
    installed = {"onnx", "tf", "tf-frozen", "tflite"}
    if shutil.which(CAFFE2_PYTHON):
        installed.add("caffe2")
    assert installed <= {target["name"] for target in diagnosis["targets"] if target["works"]}


def test_it_lists_the_opsets_and_providers_that_run(this_environment):
    _, diagnosis = this_environment
    assert diagnosis["opsets"][:10] == list(range(9, 19))
    assert diagnosis["providers"][0]["works"]


def test_a_file_that_is_too_new_for_the_runtime_is_the_only_problem(this_environment):
    status, diagnosis = this_environment
    assert status == 1
    # `make test-floors` gives OpenCV an older NumPy than it asks for, which `doctor` rightly reports.
    [problem] = [each for each in diagnosis["problems"] if "opencv-python-headless needs" not in each["detail"]]
    assert "IR version 99" in problem["detail"]


def test_under_conda_the_fix_is_a_conda_command(tmp_path, monkeypatch):
    (tmp_path / "conda-meta").mkdir()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert packages.install_command("torch", ">=2.11") == "conda install -c conda-forge 'pytorch>=2.11'"
