"""With `--dynamic auto`, a text model's file takes what its tokenizer makes, and gives its pooled embedding."""

import json

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.options.model import ModelOptions
from torchferry.pipeline.model_source import model_scope
from torchferry.sources.models import loading, text_encoders

WIDTH = 8
LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]
TEXTS = ["a b c d a", "c", "d d b"]
DENSE = {"in_features": WIDTH, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
MEAN = ("Pooling", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})
#: What each mode makes of the tokens of one text, without padding.
POOLED = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.amax(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: torch.tensor(np.average(tokens, 0, range(1, len(tokens) + 1))).float(),
    "lasttoken": lambda tokens: tokens[-1],
}


def save_transformer(folder, model=None):
    model = model or transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **LAYERS))
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def save_modules(folder, *modules, transformer_path="", **files):
    """Each module is its class and its settings. The keywords are further JSON files."""
    listed = [{"path": transformer_path, "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, settings) in enumerate(modules, 1):
        listed.append({"path": str(number), "type": kind if "." in kind else f"sentence_transformers.models.{kind}"})
        if settings:
            (folder / str(number)).mkdir()
            (folder / str(number) / "config.json").write_text(json.dumps(settings))
    for name, content in (files | {"modules": listed}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def open_encoder(folder, **args):
    diagnostics = Diagnostics()
    options = ModelOptions(f"hf:{folder}", args=args)
    with model_scope(diagnostics) as compat, loading.open_model(options, compat, text_encoders.EXTRA_PORTS) as loaded:
        loaded.model.eval()
        return loaded, diagnostics


def run_file(path, feed):
    session = onnxruntime.InferenceSession(str(path))
    [embedding] = session.run(["sentence_embedding"], {name: np.asarray(array) for name, array in feed.items()})
    return torch.from_numpy(embedding)


@torch.no_grad()
def test_the_file_takes_the_tokenizers_batches_and_pools_in_every_mode(tmp_path):
    model, tokenizer = save_transformer(tmp_path)
    dense = torch.nn.Linear(WIDTH * len(POOLED), 5)
    pooling = ("Pooling", {"embedding_dimension": WIDTH, "pooling_mode": list(POOLED)})
    save_modules(tmp_path, pooling, ("Dense", DENSE | {"in_features": dense.in_features}), ("Normalize", None))
    weights = {f"linear.{name}": tensor for name, tensor in dense.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "2" / "model.safetensors")

    result = torchferry.convert(f"hf:{tmp_path}", None, tmp_path / "model.onnx", dynamic="auto")
    assert {port["name"]: port["shape"] for port in result.inputs} == {
        name: ["batch", "length"] for name in ("input_ids", "attention_mask", "token_type_ids")
    }
    for side in ("right", "left"):
        feed = tokenizer(TEXTS, TEXTS[::-1], padding=True, padding_side=side, return_tensors="pt")
        texts = [row[mask == 1] for row, mask in zip(model(**feed).last_hidden_state, feed["attention_mask"])]
        pooled = torch.stack([torch.cat([pool(tokens) for pool in POOLED.values()]) for tokens in texts])
        expected = torch.nn.functional.normalize(dense(pooled).tanh())
        torch.testing.assert_close(run_file(result.files[0], feed), expected)
    assert torchferry.verify(result.files[0], f"hf:{tmp_path}").verified


def test_without_auto_nothing_is_added(tmp_path):
    save_transformer(tmp_path)
    save_modules(tmp_path, MEAN)
    result = torchferry.convert(f"hf:{tmp_path}", None, tmp_path / "model.onnx")
    assert [port["name"] for port in result.inputs] == ["input_ids", "attention_mask"]
    assert [port["name"] for port in result.outputs] == ["last_hidden_state", "pooler_output"]


def test_the_mask_of_a_plain_encoder_shares_the_axes_of_its_tokens(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=9, dim=WIDTH, n_layers=1, n_heads=2, hidden_dim=8)
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    result = torchferry.convert(f"hf:{tmp_path}", None, tmp_path / "model.onnx", dynamic="auto")
    assert [port["shape"] for port in result.inputs] == [["batch", "length"]] * 2
    assert not result.warnings


def test_token_types_need_a_tokenizer_that_makes_them(tmp_path):
    save_transformer(tmp_path)
    assert open_encoder(tmp_path)[0].example["token_type_ids"].unique().tolist() == [0, 1]
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "token_type_ids" not in open_encoder(tmp_path)[0].example
    (tmp_path / "tokenizer.json").write_text("broken")
    assert "tokenizer of" in open_encoder(tmp_path)[1].warnings[0]


@torch.no_grad()
def test_a_saved_head_is_left_out_and_the_transformer_may_be_in_a_subfolder(tmp_path):
    config = transformers.BertConfig(vocab_size=len(WORDS), **LAYERS)
    model, _ = save_transformer(tmp_path / "0_Transformer", transformers.BertForMaskedLM(config))
    general = {"truncate_dim": 3, "prompts": {"query": "find: "}, "default_prompt_name": "query"}
    save_modules(tmp_path, MEAN, transformer_path="0_Transformer", config_sentence_transformers=general)
    loaded, diagnostics = open_encoder(tmp_path, subfolder="0_Transformer")
    expected = model.bert(**loaded.example).last_hidden_state.mean(1)[:, :3]
    torch.testing.assert_close(loaded.model(**loaded.example)["sentence_embedding"], expected)
    assert any("'find: '" in note for note in diagnostics.notes)


@pytest.mark.parametrize(
    ("modules", "files", "reason"),
    [
        ([MEAN, ("LSTM", None)], {}, "LSTM"),
        ([MEAN, ("their_code.Normalize", None)], {}, "their_code.Normalize"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "median"),
        ([("Pooling", None)], {}, "no config.json"),
        ([("Pooling", MEAN[1] | {"skip_tokens": 2})], {}, "skip_tokens"),
        ([MEAN, ("Dense", DENSE)], {}, "no weights"),
        ([MEAN, ("Dense", DENSE | {"activation_function": "their_code.Tanh"})], {}, "their_code.Tanh"),
        ([MEAN, ("Normalize", {"module_output_name": "other"})], {}, "'other'"),
        ([MEAN], {"sentence_bert_config": {"config_args": {"is_decoder": True}}}, "config_args"),
        ([MEAN], {"config_sentence_transformers": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ([MEAN], {"config_sentence_transformers": ["malformed"]}, "malformed"),
    ],
)
def test_what_cannot_be_reproduced_is_left_out_with_a_warning(tmp_path, modules, files, reason):
    save_transformer(tmp_path)
    save_modules(tmp_path, *modules, **files)
    loaded, diagnostics = open_encoder(tmp_path)
    assert "sentence_embedding" not in loaded.model(**loaded.example)
    [warning] = diagnostics.warnings
    assert reason in warning


def tiny_transformers():
    size = {"vocab_size": len(WORDS)}
    t5 = transformers.T5Config(d_model=WIDTH, d_kv=4, d_ff=8, num_layers=1, num_heads=2, **size)
    qwen = transformers.Qwen2Config(num_key_value_heads=1, **size, **LAYERS)
    return {
        "bert": transformers.BertModel(transformers.BertConfig(**size, **LAYERS)),
        "t5": transformers.T5EncoderModel(t5),
        "decoder": transformers.Qwen2ForCausalLM(qwen),
    }


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "side"), [("bert", "right"), ("bert", "left"), ("t5", "right"), ("decoder", "left")])
def test_the_embedding_is_that_of_sentence_transformers(tmp_path, name, side):
    library = pytest.importorskip("sentence_transformers", "5.4")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    save_transformer(tmp_path / "plain", tiny_transformers()[name])
    norm = modules.LayerNorm(7)
    torch.nn.init.normal_(norm.norm.weight)
    steps = [
        modules.Transformer(str(tmp_path / "plain")),
        modules.Dense(WIDTH, WIDTH, module_input_name="token_embeddings", use_residual=True),
        modules.Pooling(WIDTH, list(POOLED)[::-1]),
        modules.Dense(WIDTH * len(POOLED), 7, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        norm,
        modules.Normalize(),
    ]
    library.SentenceTransformer(modules=steps, truncate_dim=6).save(str(tmp_path / "repo"), create_model_card=False)

    result = torchferry.convert(f"hf:{tmp_path / 'repo'}", None, tmp_path / "model.onnx", dynamic="auto")
    real = library.SentenceTransformer(str(tmp_path / "repo"))
    real.tokenizer.padding_side = side
    tokens = real.tokenizer(TEXTS, padding=True, return_tensors="pt")
    feed = {port["name"]: tokens[port["name"]] for port in result.inputs}
    torch.testing.assert_close(run_file(result.files[0], feed), real.encode(TEXTS, convert_to_tensor=True))
