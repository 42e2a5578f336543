"""`--generate` with `--precision` writes a smaller folder, whose stated error is that of decoding with it."""

import generators
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from helpers import command_json
from PIL import Image
from scipy.io import wavfile

import torchferry
from torchferry import ConversionError
from torchferry.generation import trials
from torchferry.quantize.token_error import token_error
from torchferry.sources.inputs.images import ImagePreprocessing

sweep = pytest.mark.sweep
#: The most that the graphs may have of the bytes of the model's weights. In models so small, the nodes count too.
SIZES = {"fp16": 0.6, "int8-dynamic": 0.36, "int4": 0.27}


def llama():
    settings = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.03, "num_hidden_layers": 1}
    return generators.causal("llama", tie_word_embeddings=True, **settings)


def bart():
    sizes = {"d_model": 128, "decoder_ffn_dim": 256, "encoder_ffn_dim": 256, "init_std": 0.03}
    config = transformers.BartConfig(**generators.SEQ2SEQ | generators.ENCODER | sizes, max_position_embeddings=64)
    return transformers.BartForConditionalGeneration(config).eval()


def logits_of_folder(folder, tokens, **signals):
    """Runs one step on the whole text, with an empty cache."""
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "use_cache_branch": np.array([False])}
    feed["position_ids"] = feed["attention_mask"].cumsum(1) - 1
    feed |= signals
    path = folder / "onnx/model.onnx"
    if not path.exists():
        encoder = onnxruntime.InferenceSession(folder / "onnx/encoder_model.onnx")
        [feed["encoder_hidden_states"]] = encoder.run(None, {x.name: feed[x.name] for x in encoder.get_inputs()})
        feed["encoder_attention_mask"] = feed["attention_mask"]
        path = folder / "onnx/decoder_model_merged.onnx"
    decoder = onnxruntime.InferenceSession(path)
    for x in decoder.get_inputs():
        if x.name not in feed:
            feed[x.name] = np.zeros((len(tokens), x.shape[1], 0, x.shape[3]), np.float32)
    return decoder.run(["logits"], {x.name: feed[x.name] for x in decoder.get_inputs()})[0]


@pytest.mark.parametrize(
    ("build", "precision", "profile"),
    [
        (bart, "int4", None),
        pytest.param(llama, "int8-dynamic", None, marks=sweep),
        pytest.param(llama, "int4", None, marks=sweep),
        pytest.param(llama, "int4", "onnxruntime", marks=sweep),
        pytest.param(bart, "int4", "onnxruntime", marks=sweep),
        pytest.param(bart, "int8-dynamic", None, marks=sweep),
        pytest.param(bart, "fp16", None, marks=sweep),
    ],
)
def test_a_quantized_folder_is_small_and_decodes_as_it_states(tmp_path, build, precision, profile):
    model = build()
    repo = generators.save(tmp_path / "repo", model, generators.tokenizer())
    text = tmp_path / "text.txt"
    text.write_text(" ".join(np.random.default_rng(0).choice(generators.WORDS[4:], 300)))
    folder = tmp_path / "out"
    result = torchferry.convert(repo, None, folder, generate=True, precision=precision, for_=profile, calibration=text)

    size = sum(path.stat().st_size for path in folder.glob("onnx/*"))
    assert size < SIZES[precision] * 4 * sum(weight.numel() for weight in model.parameters())
    tokens = torch.randint(4, 60, (8, 16))
    decoder_inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    expected = model(tokens, **decoder_inputs).logits.detach().numpy()
    error = token_error([logits_of_folder(folder, tokens.numpy())], [expected])
    assert result.precision["kind"] == precision
    assert result.precision["error"] <= result.precision["max_error"]
    assert 0.5 < error / result.precision["error"] < 2
    status, printed = command_json("run", folder, "--prompt", "w1 w2", "--max-new-tokens", "3")
    assert status == 0
    assert printed["tokens"]


def test_an_old_opset_is_refused_before_the_model_is_loaded(tmp_path):
    with pytest.raises(ConversionError, match="int4 needs opset 21"):
        torchferry.convert(f"hf:{tmp_path}/absent", None, tmp_path / "out", generate=True, precision="int4", opset=17)


@sweep
def test_a_model_of_speech_is_measured_on_the_sounds_that_are_given(tmp_path):
    sizes = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 50, "init_std": 0.05}
    tokens = {"suppress_tokens": None, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(**generators.SEQ2SEQ | generators.ENCODER | sizes | tokens)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    repo = generators.save(tmp_path / "repo", transformers.WhisperForConditionalGeneration(config), extractor)
    (tmp_path / "sounds").mkdir()
    for number in range(4):
        tone = np.sin(np.arange(8000, dtype=np.float32) * (number + 1) / 10)
        wavfile.write(tmp_path / f"sounds/{number}.wav", 8000, tone)
    options = {"generate": True, "precision": "int8-dynamic", "calibration": tmp_path / "sounds"}
    result = torchferry.convert(repo, None, tmp_path / "out", **options)
    assert 0 < result.precision["error"] <= result.precision["max_error"]
    assert result.precision["size"] == sum(path.stat().st_size for path in tmp_path.glob("out/onnx/*"))
    assert not any("copies of the example" in warning for warning in result.warnings)


@sweep
def test_a_model_of_pictures_is_measured_on_the_pictures_that_are_given(tmp_path):
    layers = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    encoder = transformers.ViTConfig(**layers, image_size=32, patch_size=8, initializer_range=0.1)
    decoder = transformers.TrOCRConfig(**generators.SEQ2SEQ | {"init_std": 0.1})
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.generation_config.update(**generators.SPECIAL, decoder_start_token_id=1)
    repo = generators.save(tmp_path / "repo", model)
    (tmp_path / "pictures").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 40, 50, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"pictures/{number}.png")
    folder = tmp_path / "out"
    options = {"generate": True, "precision": "int4", "calibration": tmp_path / "pictures"}
    with pytest.raises(ConversionError, match=r"(?s)rejects an input for calibration.*--resize"):
        torchferry.convert(repo, None, folder, **options)
    result = torchferry.convert(repo, None, folder, image={"resize": (32, 32)}, **options)

    pictures = torch.rand(8, 3, 32, 32)
    tokens = torch.randint(4, 60, (8, 16))
    expected = model(pictures, decoder_input_ids=tokens).logits.detach().numpy()
    error = token_error([logits_of_folder(folder, tokens.numpy(), pixel_values=pictures.numpy())], [expected])
    assert 0.5 < error / result.precision["error"] < 2


def test_only_the_start_of_a_long_sound_is_measured_on(tmp_path):
    wavfile.write(tmp_path / "long.wav", 8000, np.sin(np.arange(40 * 8000, dtype=np.float32)))
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000)
    [feed] = trials.read_signals([tmp_path / "long.wav"], "input_values", extractor, ImagePreprocessing())
    assert feed["input_values"].shape == (1, 30 * 8000)
