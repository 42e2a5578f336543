"""Trained models from their hubs, on real inputs."""

import numpy as np
import skimage.data
import timm
import torch
import transformers
from helpers import IMAGE, run_file
from PIL import Image

import torchferry


def test_resnet_gives_pytorchs_class_for_a_photograph(tmp_path):
    result = torchferry.convert("timm:resnet18.a1_in1k", None, tmp_path / "m.onnx", dynamic=IMAGE)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    cat = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(
        Image.fromarray(skimage.data.chelsea())
    )[None]
    [logits] = run_file(result.files[0], cat)
    assert logits.argmax() == model(cat).argmax()
    assert 281 <= logits.argmax() <= 285  # ImageNet's house cats


def test_minilm_embeds_real_sentences(tmp_path):
    name, axes = "sentence-transformers/all-MiniLM-L6-v2", {0: "batch", 1: "length"}
    result = torchferry.convert(
        f"hf:{name}", None, tmp_path / "m.onnx", dynamic={"input_ids": axes, "attention_mask": axes}
    )
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    with torchferry.load(result.files[0]) as run:
        for sentences in (
            ["Hello."],
            ["A ferry crosses the river at dawn.", "Rain.", "The model was converted, and it matched."],
        ):
            tokens = tokenizer(sentences, padding=True, return_tensors="pt", return_token_type_ids=False)
            with torch.no_grad():
                np.testing.assert_allclose(
                    run(**tokens)["last_hidden_state"], model(**tokens).last_hidden_state, atol=1e-4
                )
