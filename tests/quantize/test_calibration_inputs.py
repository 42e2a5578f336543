"""--calibration takes pictures, sounds, texts and saved cases, as people keep them."""

import wave

import numpy as np
import pytest
import torch
from helpers import IMAGE, command_json, write
from PIL import Image
from torch import nn

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.quantize import calibration_files, sequence_inputs
from torchferry.quantize.calibration_reader import CalibrationReader

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat"]


@pytest.fixture
def feeds(monkeypatch):
    """Collects the feeds that are read from the files."""
    collected = []
    real_read = CalibrationReader.read

    def read(self, files):
        result = real_read(self, files)
        collected.extend(result)
        return result

    monkeypatch.setattr(CalibrationReader, "read", read)
    return collected


def to_int8(folder, model, example, calibration, **options):
    return torchferry.convert(model, example, folder / "m.onnx", precision="int8", calibration=calibration, **options)


def save_picture(path, height, width):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)).save(path)


def test_class_folders_of_mixed_sizes_calibrate_a_file_of_fixed_size_and_batch(tmp_path, feeds):
    for index in range(8):
        save_picture(tmp_path / f"photos/class {index % 2}/{index}.{'JPG' if index % 3 else 'png'}", 10 + index, 30)
    strays = [".DS_Store", "class 0/._0.png", "class 0/Thumbs.db", "class 1/1.txt", "__MACOSX/a.png", ".cache/a.png"]
    write(tmp_path / "photos", dict.fromkeys(strays, "no picture"))
    (tmp_path / "photos/class 0/loop").symlink_to(tmp_path / "photos")
    result = to_int8(tmp_path, nn.Conv2d(3, 8, 3), torch.rand(2, 3, 16, 16), tmp_path / "photos")
    assert [feed["input"].shape for feed in feeds] == [(2, 3, 16, 16)] * 8
    assert any("were resized" in note for note in result.notes)


def test_a_picture_beyond_the_sizes_of_the_file_is_cut(tmp_path, feeds):
    save_picture(tmp_path / "photos/tall.png", 1500, 100)
    save_picture(tmp_path / "photos/small.png", 20, 30)
    options = {"dynamic": IMAGE, "input_names": ["x"], "ranges": {"width": (8, 64)}}
    to_int8(tmp_path, nn.Conv2d(3, 2, 1), torch.rand(1, 3, 16, 16), tmp_path / "photos", **options)
    assert [feed["x"].shape[2:] for feed in feeds] == [(20, 30), (1024, 16)]


def test_classes_take_turns_and_a_large_set_is_thinned_out(tmp_path):
    files = [tmp_path / name / f"{index}.png" for name in "ab" for index in range(451)]
    diagnostics = Diagnostics()
    chosen = calibration_files.at_most_enough(calibration_files.choose(files, diagnostics), False, diagnostics)
    assert len(set(chosen)) == 300
    assert {file.parent.name for file in chosen[:8]} == {"a", "b"}


def test_a_folder_with_inputs_of_its_own_keeps_its_subfolders_out(tmp_path):
    own = [tmp_path / f"{index}.png" for index in range(6)]
    assert calibration_files.choose([*own, tmp_path / "masks/0.png"], Diagnostics()) == own


def save_tone(path, pitch, rate, width=2, channels=1, seconds=0.1):
    path.parent.mkdir(exist_ok=True)
    tone = 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)
    levels = np.rint(tone * 2 ** (8 * width - 1) + (128 if width == 1 else 0)).astype("<i4").repeat(channels)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(levels.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())


def test_sounds_of_any_rate_width_and_channels_become_samples(tmp_path, feeds):
    forms = [(8000, 2, 1), (8000, 1, 2), (44100, 3, 2), (48000, 4, 1), (8000, 2, 1, 0.02)]
    for index, form in enumerate(forms):
        save_tone(tmp_path / f"sounds/{index}.wav", 100 * (index + 1), *form)
    save_picture(tmp_path / "sounds/cover.jpg", 8, 8)
    result = to_int8(tmp_path, nn.Conv1d(1, 8, 9), torch.rand(1, 1, 400) - 0.5, tmp_path / "sounds")
    assert len(feeds) == len(forms)
    for index, feed in enumerate(feeds):
        tone = 0.5 * np.sin(2 * np.pi * 100 * (index + 1) * np.arange(400) / 8000)
        np.testing.assert_allclose(feed["input"][0, 0, 20:160], tone[20:160], atol=0.01)
    assert any("at 8000 a second" in warning for warning in result.warnings)


def test_sounds_are_refused_for_a_model_of_features(tmp_path):
    save_tone(tmp_path / "sounds/a.wav", 100, 8000)
    with pytest.raises(torchferry.ConversionError, match="no input for samples: 1x80x20"):
        to_int8(tmp_path, nn.Conv1d(80, 8, 3), torch.rand(1, 80, 20), tmp_path / "sounds")


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(20, 8, 3)

    def forward(self, mel):
        return self.conv(mel)


def test_sounds_go_through_the_feature_extractor_beside_a_file(tmp_path, feeds):
    transformers = pytest.importorskip("transformers")
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    extractor.save_pretrained(tmp_path)
    torchferry.convert(Spectral(), torch.rand(1, 20, 100), tmp_path / "onnx/float.onnx")
    for index in range(6):
        save_tone(tmp_path / f"sounds/{index}.wav", 500 * (index + 1), 44100, channels=2)
    to_int8(tmp_path, tmp_path / "onnx/float.onnx", None, tmp_path / "sounds")
    tone = 0.5 * np.sin(2 * np.pi * 500 * np.arange(1600) / 16000)
    expected = extractor(tone, sampling_rate=16000, return_tensors="np")["input_features"]
    np.testing.assert_allclose(feeds[0]["mel"][..., 2:8].max(1), expected[..., 2:8].max(1), atol=0.01)


@pytest.fixture
def bert(tmp_path):
    """Saves a tiny model with its tokenizer in `tmp_path / "bert"`, and texts beside that. Returns the tokenizer."""
    transformers = pytest.importorskip("transformers")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    write(tmp_path, {"bert/vocab.txt": "\n".join(vocabulary)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=24, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    texts = [" ".join(WORDS[:count]) for count in range(1, 9)]
    write(tmp_path, {"texts.txt": "\n\n".join([*texts, "cat " * 100])})
    return transformers.AutoTokenizer.from_pretrained(tmp_path / "bert")


def test_a_text_file_goes_through_the_tokenizer(tmp_path, bert, feeds):
    to_int8(tmp_path, f"hf:{tmp_path / 'bert'}", None, tmp_path / "texts.txt", dynamic="auto")
    assert len(feeds) == 9
    assert {name: array.tolist() for name, array in feeds[2].items()} == dict(bert(["the cat dog"]))
    assert feeds[-1]["input_ids"].shape == (1, 24)
    assert feeds[-1]["input_ids"][0, -1] == bert.sep_token_id


def test_texts_are_padded_for_a_module_of_fixed_length_and_other_names(tmp_path, bert, feeds):
    model = pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path / "bert")
    example = {"input_ids": torch.randint(13, (2, 6)), "attention_mask": torch.ones(2, 6, dtype=torch.int64)}
    to_int8(tmp_path, model, example, tmp_path / "texts.txt", input_names=["ids", "mask"])
    assert feeds[0]["ids"].tolist() == [[2, 5, 3, 0, 0, 0]] * 2
    assert feeds[0]["mask"].tolist() == [[1, 1, 1, 0, 0, 0]] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(" café \r\n\r\nb\u2028c\r\n".encode(encoding))
    assert list(sequence_inputs.read_lines(tmp_path / "a.txt", Diagnostics()).values()) == ["café", "b\u2028c"]


@pytest.mark.parametrize(
    ("stored", "message"), [(b"a text", "no tokenizer"), (b"caf\xe9 noir", "not text in UTF-8"), (b" \n", "no text")]
)
def test_a_text_that_cannot_be_used_says_why(tmp_path, stored, message):
    (tmp_path / "a.txt").write_bytes(stored)
    with pytest.raises(torchferry.ConversionError, match=message):
        to_int8(tmp_path, nn.Linear(8, 8), torch.rand(2, 8), tmp_path / "a.txt")


SCRIPT = """
    import torch

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3)).eval()
    for level in [4, 1, 7, 3, 2, 6, 5]:
        model(torch.rand(1, 3, 8, 8) + level)
"""


@pytest.mark.parametrize("ending", ["", "    torch.onnx.export(model, torch.zeros(1, 3, 8, 8), 'own.onnx')"])
def test_record_calibrates_on_the_calls_of_the_script_and_so_do_its_cases(tmp_path, feeds, ending):
    write(tmp_path, {"script.py": SCRIPT + ending})
    options = "-o r.tflite --channels-last --precision int8 --save-cases cases -- script.py"
    status, recorded = command_json("record", *options.split(), cwd=tmp_path)
    assert status == 0
    [(low, high)] = recorded["precision"]["ranges"].values()
    assert (int(low), int(high)) == (1, 7)

    result = to_int8(tmp_path, nn.Conv2d(3, 8, 3), torch.rand(1, 3, 8, 8), tmp_path / "cases")
    assert [int(feed["input"].min()) for feed in feeds] == [4, 1, 7, 3, 2, 6, 5]
    assert not result.warnings


def test_cases_without_real_inputs_calibrate_with_a_warning(tmp_path):
    model = nn.Linear(8, 8)
    torchferry.convert(model, torch.rand(64, 8), tmp_path / "float.onnx", save_cases=tmp_path / "cases")
    result = to_int8(tmp_path, model, torch.rand(64, 8), tmp_path / "cases")
    assert any("made up from the example" in warning for warning in result.warnings)
    assert result.precision["ranges"]["input"][1] < 1.5  # and so not from the case of 100 times the values
