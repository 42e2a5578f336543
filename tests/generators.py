"""Tiny models of transformers that generate, with random weights, and a tokenizer for them."""

import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(59)), "one"]
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    **SPECIAL,
}
SEQ2SEQ = {
    "vocab_size": len(WORDS),
    "d_model": 16,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 32,
    "init_std": 0.5,
    "decoder_start_token_id": 1,
    **SPECIAL,
}
ENCODER = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}


def causal(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **DECODER | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def bart():
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**SEQ2SEQ, **ENCODER)).eval()


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def save(folder, *parts):
    """Saves a model and its processors as a repo, and returns that as a MODEL."""
    for part in parts:
        part.save_pretrained(folder)
    return f"hf:{folder}"


@torch.no_grad()
def own_tokens(model, count, **inputs):
    """The tokens of the model's own greedy `generate`, as a list."""
    [tokens] = model.generate(**inputs, do_sample=False, max_new_tokens=count)
    return tokens.tolist()
