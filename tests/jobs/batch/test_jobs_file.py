"""A jobs file takes every keyword of `convert`, and all that is wrong with it is said before any work."""

import inspect
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import command_json, write

import torchferry
from torchferry.cli.parameters import read_request
from torchferry.jobs.batch import jobs_file, overlaps, values

JOB = '[[job]]\nmodel = "net.py:Net"\n'


def read(folder, text):
    """Returns the jobs and the errors."""
    file = folder / "jobs.toml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    problems = jobs_file.Problems(file)
    jobs = jobs_file.read(file, problems)
    overlaps.check(overlaps.claims(jobs, {"--junit": folder / "junit.xml"}), jobs, problems)
    jobs_file.check_combinations(jobs, problems)
    return jobs, problems.lines


def only_job(folder, keys):
    [job], errors = read(folder, f'{JOB}output = "m.onnx"\n{keys}')
    assert not errors
    return job


def test_every_keyword_of_convert_is_a_key():
    for keyword in inspect.signature(torchferry.convert).parameters.keys() - {"path"}:
        with pytest.raises(torchferry.ConversionError) as caught:
            values.read(keyword, None)
        assert "There is no key" not in caught.value.message


def test_lists_make_a_job_of_each_combination(tmp_path):
    text = f"""
        [defaults]
        opset = 13
        calibration = "photos"
        {JOB}
        to = ["onnx", "tflite"]
        precision = ["fp32", "int8"]
        output = "{{to}}/{{precision}}{{suffix}}"
        {JOB}
        opset = [11, 17]
        output = "m{{opset}}.onnx"
    """
    jobs, errors = read(tmp_path, text)
    assert not errors
    assert [(job.output.relative_to(tmp_path).as_posix(), job.target_text) for job in jobs] == [
        ("onnx/fp32.onnx", "onnx opset 13"),
        ("onnx/int8.onnx", "onnx opset 13 int8"),
        ("tflite/fp32.tflite", "tflite"),
        ("tflite/int8.tflite", "tflite int8"),
        ("m11.onnx", "onnx opset 11"),
        ("m17.onnx", "onnx opset 17"),
    ]
    assert ["calibration" in job.keywords for job in jobs] == [False, True, False, True, False, False]
    assert len({job.capture_key for job in jobs}) == 1


def test_a_default_list_of_opsets_makes_one_job_for_a_target_that_has_none(tmp_path):
    jobs, errors = read(tmp_path, f'[defaults]\nopset = [13, 17]\n{JOB}output = "m.tflite"')
    assert not errors
    assert [job.target_text for job in jobs] == ["tflite"]


def test_empty_inputs_take_back_the_default(tmp_path):
    job = only_job(tmp_path, 'inputs = {}\n[defaults]\ninputs = "2x3"')
    assert job.request().inputs.inputs is None


@pytest.mark.parametrize("keys", ['weights = "w.pt"', 'dynamic = "auto"', "accept_limits = true", 'keep_ops = ["a"]'])
def test_an_option_that_capture_reads_makes_another_capture(tmp_path, keys):
    assert only_job(tmp_path, keys).capture_key != only_job(tmp_path, "").capture_key


@pytest.mark.parametrize(
    "keys, keyword, expected",
    [
        ('dynamic = {x = {0 = "batch", -1 = "width"}}', "dynamic", {"x": {0: "batch", -1: "width"}}),
        ('dynamic = {encode.x = "batch,_,height"}', "dynamic", {"encode.x": {0: "batch", 2: "height"}}),
        ("dynamic = {x = [0]}", "dynamic", {"x": [0]}),
        ('dynamic = ["x=batch"]', "dynamic", {"x": {0: "batch"}}),
        ('ranges = {batch = [1, 8], height = "2:9"}', "ranges", {"batch": (1, 8), "height": (2, 9)}),
        ('keep_outputs = [0, "boxes"]', "keep_outputs", [0, "boxes"]),
        ('input_names = "a,b"', "input_names", ["a", "b"]),
        ("args = {depths = [2, 2], cfg = {act = true}}", "args", {"depths": [2, 2], "cfg": {"act": True}}),
        ('image = {resize = "4x6", bgr = true}', "image", {"resize": [4, 6], "bgr": True}),
        ('for = "opencv"', "for_", "opencv"),
        ('weights = "~/w.pt"', "weights", Path.home() / "w.pt"),
        ('inputs = {x = "~/x.npy"}', "inputs", [f"x={os.path.expanduser('~/x.npy')}"]),
    ],
)
def test_a_value_is_written_as_in_python_or_as_on_the_command_line(tmp_path, keys, keyword, expected):
    assert only_job(tmp_path, keys).keywords[keyword] == expected


def test_inputs_are_those_of_the_command_line(tmp_path):
    job = only_job(tmp_path, 'inputs = {x = "2x3", data.left = "4:int64", scale = 0.5, mode = "str:a.b", flip = true}')
    expected = read_request({"inputs": ["x=2x3", "data.left=4:int64", "scale=0.5", "mode=str:a.b", "flip=True"]})
    np.testing.assert_equal(job.request().inputs.inputs.kwargs, expected.inputs.inputs.kwargs)


@pytest.mark.parametrize(
    "keys, message",
    [
        ("opsett = 11", "Did you mean 'opset'?"),
        ('input = "1x3"', "Did you mean 'inputs'?"),
        ("mean = [0.5]", "image = {mean"),
        ('opset = "11"', "`opset` takes a whole number"),
        ("opset = true", "`opset` takes a whole number"),
        ("opset = 2", "opset"),
        ('stateful = "yes"', "true or false"),
        ('precision = "int9"', "not 'int9'"),
        ('to = "tflight"', "Did you mean 'tflite'?"),
        ("to = []", "empty list"),
        ('to = "tflite"\nopset = 11', "--opset is for onnx"),
        ("timeout = 0", "above 0"),
        ("inputs = {x = [1, 3]}", "takes a SPEC"),
        ('inputs = {x = "1x3:float"}', "no dtype 'float'"),
        ("dynamic = {x = 0}", "dynamic axes of 'x'"),
        ("ranges = {batch = [1]}", "LOWEST:HIGHEST"),
        ("image = {resiz = 3}", "resize"),
        ('report = "{nme}.html"', "no placeholder {nme}"),
        ('report = "{opset}.html"', "has no `opset`"),
        ('report = "r.txt"', "must end in .html"),
        ("generate = true", "writes a folder"),
        ('calibration = "photos"', "go with --precision"),
        ("opset = [11, 12]", "Two of its combinations"),
    ],
)
def test_a_wrong_key_or_value_is_named(tmp_path, keys, message):
    _, [error] = read(tmp_path, f'{JOB}output = "m.onnx"\n{keys}')
    assert error.startswith("job 1: ")
    assert message in error


@pytest.mark.parametrize(
    "first, second, message",
    [
        ('"a/m.onnx"', '"a/m.onnx"', "same output"),
        ('"a/m.onnx"', '"./b/../a/m.onnx"', "same output"),
        pytest.param(
            '"a/m.onnx"', '"link/m.onnx"', "same output", marks=pytest.mark.skipif(os.name == "nt", reason="")
        ),
        ('"m.xml"', '"m.param"', "m.bin"),
        ('"m"\nto = "caffe2"', '"m_init.pb"', "m_init.pb"),
        ('"a"\nto = "tf"', '"a/b/m.onnx"', "lies within"),
        ('"m.onnx"\nreport = "r.html"', '"n.onnx"\nreport = "r.html"', "r.html"),
        ('"m.onnx"', '"junit.xml"', "--junit"),
        ('"m.onnx"', '"n.xml"\nweights = "n.bin"', "an input of job 2"),
        ('"m.onnx"', '"n.onnx"\nreference = "m.onnx"', "an input of job 2"),
        ('"a"\nto = "tf"', '"n.onnx"\ninputs = {x = "a/cat.jpg"}', "an input of job 2"),
        ('"m.onnx"', '"jobs.toml"', "an input of the batch"),
    ],
)
def test_outputs_must_be_apart_from_each_other_and_from_inputs(tmp_path, first, second, message):
    if sys.platform != "win32":
        (tmp_path / "link").symlink_to("a")
    _, [error] = read(tmp_path, f"{JOB}output = {first}\n{JOB}output = {second}")
    assert message in error


def test_all_errors_come_at_once_and_nothing_is_written(tmp_path):
    text = f"""
        opset = 11
        [defaults]
        wieghts = "w.pt"
        {JOB}
        output = "a.onnx"
        {JOB}
        output = "a.onnx"
        {JOB}
        output = "b.tflite"
        opset = 11
        [[job]]
        output = "c.onnx"
    """
    write(tmp_path, {"jobs.toml": text})
    status, report = command_json("batch", tmp_path / "jobs.toml")
    assert status == 2
    for part in ["5 errors", "under [defaults]", "'weights'?", "job 2: It has", "job 3: --opset", "job 4: `model`"]:
        assert part in report["error"]["message"]
    assert os.listdir(tmp_path) == ["jobs.toml"]


def test_a_file_from_notepad_is_read(tmp_path):
    text = f'{JOB}output = "modèle.onnx"'.replace("\n", "\r\n")
    [job], errors = read(tmp_path, text.encode("utf-8-sig"))
    assert not errors
    assert job.output.name == "modèle.onnx"


@pytest.mark.parametrize(
    "content, message",
    [
        (JOB.encode("utf-16"), "Save it as UTF-8"),
        (b"[[job]]\nmodel = net", "line 2"),
        (rb'a = "C:\Users"', "backslash"),
    ],
)
def test_what_is_no_toml_is_named(tmp_path, content, message):
    with pytest.raises(torchferry.ConversionError, match=message):
        read(tmp_path, content)
