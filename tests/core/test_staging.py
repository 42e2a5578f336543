"""The files of a transaction appear together or not at all."""

import os

import pytest

from torchferry.core.errors import UsageError
from torchferry.core.staging import Transaction

NAMES = ["model.onnx", "model.onnx.data", "side.json"]


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        (tmp_path / name).write_text("old")
    return tmp_path


def publish_new_files(folder):
    with Transaction() as transaction:
        model = transaction.stage(folder / "model.onnx")
        model.write_text("new")
        model.with_name("model.onnx.data").write_text("new")
        transaction.stage(folder / "side.json").write_text("new")
        return transaction.commit()


def test_a_commit_replaces_every_file_and_lists_the_main_one_first(folder):
    published = publish_new_files(folder)
    assert published[folder / "model.onnx"] == [str(folder / "model.onnx"), str(folder / "model.onnx.data")]
    assert contents(folder) == dict.fromkeys(NAMES, "new")
    assert len(list(folder.iterdir())) == len(NAMES)


@pytest.mark.parametrize("failing", range(2 * len(NAMES)))
def test_a_failure_at_any_rename_puts_the_old_files_back(folder, monkeypatch, failing):
    real_replace = os.replace
    calls = []

    def replace(source, destination):
        calls.append(source)
        if len(calls) == failing + 1:
            raise OSError("the disk is gone")
        real_replace(source, destination)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(UsageError, match="the disk is gone"):
        publish_new_files(folder)
    assert contents(folder) == dict.fromkeys(NAMES, "old")


def test_at_no_moment_is_a_new_file_beside_an_old_one(folder, monkeypatch):
    """So a kill, which leaves the folder as it is after some rename, cannot mix them either."""
    real_replace = os.replace
    moments = []

    def replace(source, destination):
        real_replace(source, destination)
        moments.append(contents(folder))

    monkeypatch.setattr(os, "replace", replace)
    publish_new_files(folder)
    assert len(moments) == 2 * len(NAMES)
    for files in moments:
        assert len(set(files.values())) <= 1
        assert "model.onnx" not in files or "model.onnx.data" in files


def test_a_folder_in_the_way_of_a_side_file_is_not_lost(folder):
    (folder / "model.onnx.data").unlink()
    (folder / "model.onnx.data").mkdir()
    (folder / "model.onnx.data" / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="Cannot write"):
        publish_new_files(folder)
    assert (folder / "model.onnx.data" / "notes.txt").read_text() == "mine"
    assert contents(folder) == {"model.onnx": "old", "side.json": "old"}
