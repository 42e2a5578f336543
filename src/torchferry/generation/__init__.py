"""Models that generate text one token at a time, and the folders that `--generate` writes for them.

Running a folder needs no torch:

- `folder.py`: the names of its files and their inputs, and its manifest.
- `decoding.py`: feeds the decoder step by step, and carries its cache.
- `token_rules.py`: what a generation config allows as the next token.
- `processors.py`: from text or sound to inputs, and from tokens to text.
- `step_timing.py`: what `bench` runs.

Writing one does, and `pipeline/generating.py` puts these in order:

- `encoder_example.py`, `prompts.py` and `own_generate.py`: what the model's own `generate` does on a few inputs.
- `steps.py`: the encoder, and one step of the decoder, as modules of plain tensors that can be captured.
- `ports.py`: gives a captured step the inputs that other programs expect.
- `verification.py`: decodes with the file, and compares each step with the model's own.
- `trials.py` and `quantizing.py`: for `--precision`, the texts to measure on, and the searches that decode them.
- `side_files.py`: the configurations, the tokenizer and the feature extractor.
"""
