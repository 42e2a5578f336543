"""`--generate` writes files that decode as the model does, and refuses a model for which they would not."""

import json

import generators
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from generators import causal

import torchferry
from torchferry import ConversionError

sweep = pytest.mark.sweep
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


def generate(model, folder, **options):
    return torchferry.convert(model, None, folder, generate=True, **options)


def run(session, feed):
    return dict(zip([port.name for port in session.get_outputs()], session.run(None, feed)))


def cache_inputs(session, rows, length=0):
    ports = [port for port in session.get_inputs() if port.name.startswith("past_key_values")]
    return {port.name: np.zeros((rows, port.shape[1], length, port.shape[3]), np.float32) for port in ports}


def assert_decodes_padded_rows(path, model):
    """The reference has no cache and no padding."""
    session = onnxruntime.InferenceSession(path)
    text = np.random.default_rng(0).integers(4, 60, (2, 14))
    mask = np.ones_like(text)
    mask[1, :3] = 0
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    past = cache_inputs(session, rows=2)
    for start, end in [(0, 5), (5, 6), (6, 13), (13, 14)]:
        feed = {
            "input_ids": text[:, start:end],
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, start:end],
        }
        outputs = run(session, feed | past)
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
        for row, padding in enumerate([0, 3]):
            expected = model(torch.tensor(text[row : row + 1, padding:end]), use_cache=False).logits[0, -1]
            np.testing.assert_allclose(outputs["logits"][row, -1], expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    "model_type, settings",
    [
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 2}),
        ("mixtral", {"num_local_experts": 3, "num_key_value_heads": 2}),
        pytest.param("bloom", {}, marks=sweep),
        pytest.param("gpt2", {}, marks=sweep),
    ],
)
def test_one_file_with_no_branch_serves_the_prompt_and_later_steps(tmp_path, model_type, settings):
    model = causal(model_type, **settings).train()
    result = generate(model, tmp_path)
    assert model.training
    assert result.verified
    assert result.files == [str(tmp_path)]
    # In transformers 4, Mixtral's own code skips each expert that gets no token, and Bloom's skips a lone token's mask.
    has_own_branch = IS_TRANSFORMERS_4 and model_type in ("mixtral", "bloom")
    if not has_own_branch:
        assert "If" not in {node.op_type for node in onnx.load(tmp_path / "onnx/model.onnx").graph.node}
    assert_decodes_padded_rows(tmp_path / "onnx/model.onnx", model.eval())


def test_a_merged_decoder_reads_the_encoder_in_its_first_step_only(tmp_path):
    model = generators.bart()
    generate(model, tmp_path)
    source = np.array([[5, 6, 7, 8], [9, 10, 0, 0]])
    inputs = {"input_ids": source, "attention_mask": (source > 0).astype(np.int64)}
    text = np.array([[1, 20, 21], [1, 22, 23]])
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    expected = model(**tensors, decoder_input_ids=torch.tensor(text)).logits.detach()

    [states] = onnxruntime.InferenceSession(tmp_path / "onnx/encoder_model.onnx").run(["last_hidden_state"], inputs)
    decoder = onnxruntime.InferenceSession(tmp_path / "onnx/decoder_model_merged.onnx")
    # The first step is given a cache of some length, which it must ignore.
    past = cache_inputs(decoder, rows=2, length=1)
    feed = {"encoder_attention_mask": inputs["attention_mask"], "encoder_hidden_states": states}
    first = run(decoder, feed | past | {"input_ids": text[:, :2], "use_cache_branch": np.array([False])})
    past = {name: first[name.replace("past_key_values", "present")] for name in past}
    feed["encoder_hidden_states"] = np.full_like(states, np.nan)
    later = run(decoder, feed | past | {"input_ids": text[:, 2:], "use_cache_branch": np.array([True])})

    assert set(past) == {
        f"past_key_values.0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")
    }
    np.testing.assert_allclose(np.concatenate([first["logits"], later["logits"]], axis=1), expected, atol=1e-4)


class DriftsPastItsWindow(transformers.LlamaForCausalLM):
    """Its `generate` does something that no single call shows, and only for long texts."""

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
        inputs["position_ids"] = inputs["position_ids"].clamp(max=self.config.drift_window)
        return inputs


def test_a_generate_that_differs_only_past_a_window_is_refused(tmp_path):
    model = DriftsPastItsWindow(transformers.LlamaConfig(**generators.DECODER, drift_window=40))
    with pytest.raises(ConversionError, match="own `generate` on a prompt that grows past 40 tokens: at step 6"):
        generate(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


class PrefersLaterTokens(transformers.LlamaForCausalLM):
    """Its `generate` adds `bias` times its number to each logit. The two halves of the vocabulary tie without that."""

    def __init__(self, bias):
        super().__init__(transformers.LlamaConfig(**generators.DECODER | {"num_hidden_layers": 1}))
        self.lm_head.weight.data[32:] = self.lm_head.weight.data[:32]
        self.bias = bias

    def generate(self, **kwargs):
        return super().generate(**kwargs, logits_processor=[lambda _, scores: scores + self.bias * torch.arange(64)])


def test_another_token_is_a_mismatch_unless_the_two_tie(tmp_path):
    result = generate(PrefersLaterTokens(bias=5e-8), tmp_path / "tie")
    assert any("two best tokens tie" in note for note in result.notes)
    with pytest.raises(ConversionError, match="own `generate` puts token"):
        generate(PrefersLaterTokens(bias=100), tmp_path / "other")


def test_a_cache_of_other_things_than_keys_and_values_is_refused(tmp_path):
    with pytest.raises(ConversionError, match="Mamba"):
        generate(causal("mamba"), tmp_path)


@sweep
def test_a_model_that_drops_its_cache_needs_the_limit_accepted(tmp_path):
    factors = {"short_factor": [1.0, 1.0], "long_factor": [2.0, 2.0]}
    if IS_TRANSFORMERS_4:
        rope = {"rope_scaling": {"type": "longrope", **factors}}
    else:
        rope = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors}}
    model = causal("phi3", original_max_position_embeddings=40, **rope)
    with pytest.raises(ConversionError, match=r"Past 40 tokens.*\n.*--accept-limits"):
        generate(model, tmp_path)
    assert generate(model, tmp_path, accept_limits=True).verified
    assert json.loads((tmp_path / "torchferry.json").read_text())["max_length"] == 40


@sweep
def test_a_table_of_positions_that_grows_limits_the_length(tmp_path):
    config = transformers.M2M100Config(**generators.SEQ2SEQ | {"d_model": 64}, **generators.ENCODER)
    result = generate(transformers.M2M100ForConditionalGeneration(config), tmp_path)
    assert result.verified
    assert any("past_sequence_length" in limit["text"] and "1024" in limit["text"] for limit in result.valid_for)


def test_a_model_that_padding_changes_is_refused(tmp_path):
    model = transformers.BartForCausalLM(transformers.BartConfig(**generators.SEQ2SEQ))
    with pytest.raises(ConversionError, match="padded row"):
        generate(model, tmp_path)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"to": "caffe2"}, "writes ONNX"),
        ({"precision": "int8"}, "--precision int8 does not go with --generate"),
        ({"output_names": ["y"]}, "--output-names does not go"),
        ({"dynamic": {"input_ids": [0]}}, "any batch and length"),
    ],
)
def test_options_that_do_not_fit_a_folder_are_named(tmp_path, options, message):
    with pytest.raises(ConversionError, match=message):
        generate(causal("llama"), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_only_a_model_that_generates_is_taken_and_its_own_folder_is_not_written_over(tmp_path):
    with pytest.raises(ConversionError, match="which Linear has not"):
        generate(torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(ConversionError, match="holds a model's weights"):
        generate(generators.save(tmp_path, causal("llama")), tmp_path)
