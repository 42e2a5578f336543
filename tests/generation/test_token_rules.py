"""Greedy decoding under a generation config chooses the tokens that transformers' `generate` does."""

import generators
import pytest
import torch

from torchferry.generation.token_rules import TokenRules

SOURCE = [11, 12, 13, 11]
COUNT = 12


def settings_against(plain):
    """Settings that each get in the way of the tokens that the model gives without any."""
    return [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 2},
        {
            "encoder_no_repeat_ngram_size": 1,
            "suppress_tokens": [token for token in range(64) if token not in (11, 12, 20)],
        },
        {"bad_words_ids": [plain[1:3], [plain[-1]]]},
        {"forced_bos_token_id": 9, "forced_eos_token_id": 2},
        {"begin_suppress_tokens": [plain[1]]},
        {"forced_bos_token_id": plain[1], "begin_suppress_tokens": [plain[2]]},
        {"eos_token_id": [2, plain[1]]},
        {"eos_token_id": plain[1], "min_length": 5},
        {"eos_token_id": plain[1], "min_new_tokens": 5},
    ]


@pytest.mark.parametrize("index", range(10))
@torch.no_grad()
def test_each_setting_acts_as_in_transformers(index):
    model = generators.bart()
    model.generation_config.forced_eos_token_id = None
    source = torch.tensor([SOURCE])
    plain = generators.own_tokens(model, COUNT, input_ids=source)
    model.generation_config.update(**settings_against(plain)[index])
    expected = generators.own_tokens(model, COUNT, input_ids=source)
    assert expected != plain

    rules = TokenRules(model.generation_config.to_dict(), 1, COUNT, encoder_tokens=SOURCE)
    tokens = [1]
    while not rules.is_finished(tokens):
        logits = model(source, decoder_input_ids=torch.tensor([tokens])).logits[0, -1]
        tokens.append(int(rules.scores(logits.numpy(), tokens).argmax()))
    assert tokens == expected
