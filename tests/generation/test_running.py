"""`run` and `bench` on a folder: the text is that of the model's own `generate`, from text, sound or a picture."""

import json
import shutil

import generators
import numpy as np
import pytest
import torch
import transformers
from generators import own_tokens
from helpers import command, command_json, prepend_to_python_path
from PIL import Image
from scipy.io import wavfile

import torchferry
from torchferry import ConversionError
from torchferry.generation.processors import TextStream
from torchferry.sources.inputs.audio import read_wav


def converted(tmp_path, *parts):
    torchferry.convert(generators.save(tmp_path / "source", *parts), None, tmp_path / "out", generate=True)
    return tmp_path / "out"


def tokens_of_run(folder, *words):
    status, outcome = command_json("run", folder, "--max-new-tokens=9", *words)
    assert status == 0, outcome
    return outcome["tokens"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    model = generators.causal("llama", max_position_embeddings=48)
    model.generation_config.update(repetition_penalty=1.5, min_new_tokens=9)
    tokenizer = generators.tokenizer()
    tokenizer.chat_template = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w2{% endif %}"
    return model, converted(tmp_path_factory.mktemp("llama"), model, tokenizer)


def test_text_streams_to_stdout_with_no_torch(llama, tmp_path, monkeypatch):
    model, folder = llama
    expected = own_tokens(model, 9, input_ids=torch.tensor([[11, 12]]))[2:]
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    prepend_to_python_path(monkeypatch, tmp_path)
    done = command("run", folder, "--prompt", "w7 w8", "--max-new-tokens=9", fresh=True)
    assert done.stdout == f" {generators.tokenizer().decode(expected, skip_special_tokens=True)}\n"
    assert "tokens per second" in done.stderr


def test_a_chat_prompt_goes_into_the_template(llama):
    model, folder = llama
    expected = own_tokens(model, 9, input_ids=torch.tensor([[5, 11, 6]]))[3:]
    assert tokens_of_run(folder, "--prompt=w7", "--chat") == expected


@pytest.mark.parametrize(
    "words, message",
    [([], "generates from text"), (["--prompt", "w1 " * 49], "has 49 tokens, and the model takes at most 48")],
)
def test_a_prompt_that_the_model_cannot_take_is_a_usage_error(llama, words, message):
    status, outcome = command_json("run", llama[1], *words)
    assert status == 2
    assert message in outcome["error"]["message"]


@pytest.mark.parametrize(
    "manifest, message", [('{"version": 99}', "version 99"), ('{"version": 1, "start": [1]}', "damaged")]
)
def test_a_manifest_that_cannot_be_read_is_named(llama, tmp_path, manifest, message):
    folder = shutil.copytree(llama[1], tmp_path / "copy")
    (folder / "torchferry.json").write_text(manifest)
    status, outcome = command_json("run", folder, "--prompt=w1")
    assert status == 2
    assert message in outcome["error"]["message"]


def test_bench_gives_tokens_per_second(llama):
    status, outcome = command_json("bench", llama[1], "--rounds=3")
    assert status == 0
    [timing] = outcome["timings"]
    assert timing["tokens_per_second"] == pytest.approx(1 / timing["median"])
    assert timing["operators"]


@pytest.mark.parametrize("setting", [{"no_repeat_ngram_size": 2.0}, {"repetition_penalty": "1.5"}])
def test_a_setting_of_the_wrong_type_is_named(llama, tmp_path, setting):
    folder = shutil.copytree(llama[1], tmp_path / "edited")
    (folder / "generation_config.json").write_text(json.dumps(setting))
    status, outcome = command_json("run", folder, "--prompt", "w7")
    assert status == 2
    assert f"`{next(iter(setting))}` takes" in outcome["error"]["message"]


def test_speech_starts_with_the_language_that_the_model_chooses(tmp_path):
    sizes = {"num_mel_bins": 8, "max_source_positions": 50, "begin_suppress_tokens": [7]}
    config = transformers.WhisperConfig(**generators.SEQ2SEQ, **generators.ENCODER, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    languages = {"<|en|>": 59, "<|de|>": 60, "<|fr|>": 61}
    model.generation_config = transformers.GenerationConfig(
        **generators.SPECIAL,
        decoder_start_token_id=1,
        lang_to_id=languages,
        no_timestamps_token_id=63,
        min_new_tokens=9,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    folder = converted(tmp_path, model, extractor, generators.tokenizer())

    # It is longer than the second that this encoder takes.
    sound = np.sin(np.linspace(0, 100, 24000, dtype=np.float32) ** 2)
    wavfile.write(tmp_path / "a.wav", 16000, sound)
    expected = []
    for piece in (sound[:16000], sound[16000:]):
        expected += own_tokens(model, 9, **extractor(piece, sampling_rate=16000, return_tensors="pt"))
    assert tokens_of_run(folder, "--input", tmp_path / "a.wav") == expected


@pytest.mark.sweep
def test_translation_follows_the_generation_config(tmp_path):
    model = generators.bart()
    model.generation_config.update(forced_bos_token_id=9, no_repeat_ngram_size=2, min_length=8)
    folder = converted(tmp_path, model, generators.tokenizer())
    assert tokens_of_run(folder, "--prompt=w7 w8") == own_tokens(model, 9, input_ids=torch.tensor([[11, 12]]))[1:]
    assert command_json("bench", folder, "--rounds=3")[0] == 0


@pytest.mark.sweep
def test_a_picture_is_read_as_its_processor_reads_it(tmp_path):
    layers = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    encoder = transformers.ViTConfig(**layers, image_size=32, patch_size=8, initializer_range=0.5)
    decoder = transformers.TrOCRConfig(**generators.SEQ2SEQ)
    model = transformers.VisionEncoderDecoderModel(
        transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    ).eval()
    model.generation_config.update(
        **generators.SPECIAL, decoder_start_token_id=1, min_new_tokens=9, repetition_penalty=2.0
    )
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    folder = converted(tmp_path, model, processor, generators.tokenizer())
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    picture.save(tmp_path / "a.png")
    expected = own_tokens(model, 9, **processor(picture, return_tensors="pt"))[1:]
    assert tokens_of_run(folder, "--input", tmp_path / "a.png") == expected


@pytest.mark.parametrize(
    "dtype, scale, zero", [("uint8", 128, 128), ("int16", 2**15, 0), ("int32", 2**31, 0), ("float32", 1, 0)]
)
def test_a_wav_file_of_any_depth_and_rate_becomes_mono(tmp_path, dtype, scale, zero):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    stereo = np.stack([0.8 * tone(22050), 0.2 * tone(22050)], axis=1)
    wavfile.write(tmp_path / "a.wav", 22050, (stereo * scale + zero).astype(dtype))
    np.testing.assert_allclose(read_wav(tmp_path / "a.wav", 16000)[50:-50], 0.5 * tone(16000)[50:-50], atol=0.01)


@pytest.mark.parametrize("content", [b"", b"ID3 and an MP3", b"RIFF\x24\0\0\0WAVEfmt "])
def test_what_is_no_wav_file_is_named(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(ConversionError, match="is not a WAV file"):
        read_wav(tmp_path / "a.wav", 16000)


def test_a_character_of_several_tokens_is_shown_once_it_is_whole():
    tokenizer = transformers.ByT5Tokenizer()
    stream = TextStream(tokenizer, tokenizer.encode("Oh", add_special_tokens=False))
    pieces = [stream.add(token) for token in tokenizer.encode(" é ", add_special_tokens=False)]
    assert [*pieces, stream.finish()] == ["", "", " é", "", " "]
