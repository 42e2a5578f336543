"""Checks that real models give one text in three ways: their own `generate`, `torchferry run`, and transformers.js.

    NODE_PATH=.../node_modules python benchmarks/transformers_js.py [--folder DIR] [--wav FILE] [REPO...]

NODE_PATH names a folder that holds @huggingface/transformers, which reads local files only. With `--wav`, a WAV file of
speech, whisper-tiny is checked too, in the first two ways. The exit status is 1 if any text differs.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import torchferry
from torchferry.sources.inputs.audio import read_wav

REPOS = ["distilbert/distilgpt2", "google/flan-t5-small"]
SPEECH_REPO = "openai/whisper-tiny"
PROMPT = "Translate to German: The old house by the river is wonderful, and we"
NEW_TOKENS = 32
GREEDY = {"do_sample": False, "num_beams": 1, "max_new_tokens": NEW_TOKENS}


def own_text(repo: str) -> str:
    is_encoder_decoder = transformers.AutoConfig.from_pretrained(repo).is_encoder_decoder
    auto_class = transformers.AutoModelForSeq2SeqLM if is_encoder_decoder else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    [tokens] = auto_class.from_pretrained(repo, dtype=torch.float32).generate(**inputs, **GREEDY)
    prompt_length = 0 if is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.decode(tokens[prompt_length:], skip_special_tokens=True)


def own_transcript(wav: Path) -> str:
    processor = transformers.AutoProcessor.from_pretrained(SPEECH_REPO)
    rate = processor.feature_extractor.sampling_rate
    inputs = processor(read_wav(wav, rate), sampling_rate=rate, return_tensors="pt")
    [tokens] = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(SPEECH_REPO).generate(**inputs, **GREEDY)
    return processor.decode(tokens, skip_special_tokens=True)


def converted(repo: str, parent: Path) -> Path:
    folder = parent / repo.rpartition("/")[2]
    if not folder.exists():
        torchferry.convert(f"hf:{repo}", None, folder, generate=True)
    return folder


def run_text(folder: Path, *words: str) -> str:
    command = [sys.executable, "-m", "torchferry", "run", str(folder), *words, "--max-new-tokens", str(NEW_TOKENS)]
    return json.loads(subprocess.check_output([*command, "--json"]))["text"]


def javascript_text(folder: Path) -> str:
    command = ["node", str(Path(__file__).with_suffix(".mjs")), str(folder.absolute()), PROMPT, str(NEW_TOKENS)]
    output = subprocess.check_output(command, env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"})
    return json.loads(output.splitlines()[-1])


def report(repo: str, texts: dict[str, str]) -> bool:
    """Prints the texts, and returns whether they are the same."""
    are_same = len(set(texts.values())) == 1
    print(f"{repo}: {'same' if are_same else 'DIFFERENT'}")
    for way, text in texts.items():
        print(f"  {way:16}{text!r}", flush=True)
    return are_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repos", nargs="*", default=REPOS, metavar="REPO")
    parser.add_argument("--folder", type=Path, help="keep the converted folders here, and reuse those that are")
    parser.add_argument("--wav", type=Path)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        parent = options.folder or Path(scratch)
        for repo in options.repos:
            folder = converted(repo, parent)
            texts = {
                "generate": own_text(repo),
                "run": run_text(folder, "--prompt", PROMPT),
                "transformers.js": javascript_text(folder),
            }
            outcomes.append(report(repo, texts))
        if options.wav:
            transcript = run_text(converted(SPEECH_REPO, parent), "--input", str(options.wav))
            outcomes.append(report(SPEECH_REPO, {"generate": own_transcript(options.wav), "run": transcript}))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
