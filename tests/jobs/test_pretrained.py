"""Pretrained models, named by their hub, give PyTorch's answers on real inputs."""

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
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    cat = transform(Image.fromarray(skimage.data.chelsea())).unsqueeze(0)

    [logits] = run_file(result.files[0], cat)
    assert logits.argmax() == model(cat).argmax()
    assert 281 <= logits.argmax() <= 285  # ImageNet's house cats


def test_minilm_gives_pytorchs_embeddings_for_real_sentences(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    axes = {0: "batch", 1: "length"}
    dynamic = {"input_ids": axes, "attention_mask": axes}
    result = torchferry.convert(f"hf:{name}", None, tmp_path / "m.onnx", dynamic=dynamic)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)

    batches = [["Hello."], ["A ferry crosses the river at dawn.", "Rain.", "The model was converted, and it matched."]]
    with torchferry.load(result.files[0]) as run, torch.no_grad():
        for sentences in batches:
            tokens = tokenizer(sentences, padding=True, return_tensors="pt", return_token_type_ids=False)
            expected = model(**tokens).last_hidden_state
            np.testing.assert_allclose(run(**tokens)["last_hidden_state"], expected, atol=1e-4)
