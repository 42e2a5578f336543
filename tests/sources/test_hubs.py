"""A hub's model is the one that its library would load, and is fed as its library would feed it."""

import json

import numpy as np
import pytest
import safetensors.torch
import skimage.data
import torch
import torchvision
import transformers
from PIL import Image

import torchferry
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import UsageError
from torchferry.options.model import ModelOptions
from torchferry.pipeline.model_source import model_scope
from torchferry.sources.inputs.images import ImagePreprocessing
from torchferry.sources.models import image_processors, loading

LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TOKENS = torch.tensor([[1, 5, 2, 7]])
PHOTO = Image.fromarray(skimage.data.chelsea()[::2, ::3])


def open_model(spec, checkpoint=None, **args):
    diagnostics = Diagnostics()
    options = ModelOptions(spec, args=args, weights=checkpoint)
    with model_scope(diagnostics) as compat, loading.open_model(options, compat) as loaded:
        loaded.model.eval()
        return loaded, diagnostics.warnings


def save_bert(folder, model_class=transformers.BertForSequenceClassification, without=None, **config):
    model = model_class(transformers.BertConfig(vocab_size=16, **LAYERS)).eval()
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if without:
        drop_tensors(folder, without)
    return model


def drop_tensors(folder, part):
    state = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {key: tensor.clone() for key, tensor in state.items() if part not in key}
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})


def save_vit(folder, processor):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **LAYERS))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


def test_the_subfolder_holds_for_configuration_weights_and_processor(tmp_path):
    save_vit(tmp_path, transformers.ViTImageProcessor(size=32))
    saved = save_vit(tmp_path / "tuned", transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3]))
    loaded, _ = open_model(f"hf:{tmp_path}", subfolder="tuned")
    torch.testing.assert_close(loaded.model.state_dict(), saved.state_dict())
    assert loaded.image["mean"] == pytest.approx([0.1, 0.2, 0.3], abs=1e-5)


def test_the_revision_holds_for_configuration_weights_and_processor(tmp_path):
    cached = tmp_path / "models--someone--vit"
    (cached / "refs").mkdir(parents=True)
    for revision, commit, mean in [("main", "a" * 40, 0.5), ("v2", "b" * 40, 0.25)]:
        (cached / "refs" / revision).write_text(commit)
        saved = save_vit(cached / "snapshots" / commit, transformers.ViTImageProcessor(size=32, image_mean=[mean] * 3))
    loaded, _ = open_model("hf:someone/vit", revision="v2", cache_dir=str(tmp_path), local_files_only=True)
    torch.testing.assert_close(loaded.model.state_dict(), saved.state_dict())
    assert loaded.image["mean"] == pytest.approx([0.25] * 3, abs=1e-5)


OWN_CODE = """
import transformers

class Body(transformers.BertModel):
    pass

class BertForSequenceClassification(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None):
        return -super().forward(input_ids, attention_mask).logits
"""


@pytest.mark.parametrize("lists_head", [True, False])
def test_a_repos_own_class_needs_trust_and_keeps_its_head(tmp_path, monkeypatch, lists_head):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    auto_map = {"AutoModel": "own.Body"}
    if lists_head:
        auto_map["AutoModelForSequenceClassification"] = "own.BertForSequenceClassification"
    folder = tmp_path / "repo"
    logits = save_bert(folder, auto_map=auto_map)(TOKENS).logits
    (folder / "own.py").write_text(OWN_CODE)

    with pytest.raises(UsageError, match="--arg trust_remote_code=True"):
        open_model(f"hf:{folder}")
    torch.testing.assert_close(open_model(f"hf:{folder}", trust_remote_code=True)[0].model(TOKENS), -logits)
    torch.testing.assert_close(open_model(f"hf:{folder}", trust_remote_code=False)[0].model(TOKENS).logits, logits)


def test_an_unknown_class_does_not_lose_its_head_in_silence(tmp_path):
    saved = save_bert(tmp_path, architectures=["MyClassifier"])
    with pytest.raises(UsageError, match=r"MyClassifier.*classifier\.bias"):
        open_model(f"hf:{tmp_path}")
    loaded, _ = open_model(f"hf:{tmp_path}", architectures=["BertForSequenceClassification"])
    torch.testing.assert_close(loaded.model(TOKENS).logits, saved(TOKENS).logits)


@pytest.mark.parametrize("part", ["classifier.weight", "intermediate.dense.bias", "pooler.dense.weight"])
def test_a_missing_tensor_that_the_head_needs_is_named(tmp_path, part):
    save_bert(tmp_path, without=part)
    with pytest.raises(UsageError, match=part):
        open_model(f"hf:{tmp_path}")


def test_an_encoders_missing_pooler_is_a_warning(tmp_path):
    saved = save_bert(tmp_path, transformers.BertModel, without="pooler")
    loaded, [warning] = open_model(f"hf:{tmp_path}")
    assert "pooler" in warning
    torch.testing.assert_close(loaded.model(TOKENS).last_hidden_state, saved(TOKENS).last_hidden_state)


def test_a_missing_tensor_that_only_training_uses_is_a_warning(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **LAYERS)).save_pretrained(tmp_path)
    drop_tensors(tmp_path, "mask_token")
    loaded, [warning] = open_model(f"hf:{tmp_path}")
    assert "mask_token" in warning
    assert loaded.model.embeddings.mask_token.isfinite().all()


PROCESSORS = {
    "MobileViT": {"size": {"shortest_edge": 72}, "crop_size": 64},
    "Levit": {"size": {"shortest_edge": 56}, "crop_size": 56},
    "EfficientNet": {"size": 60, "rescale_offset": True, "rescale_factor": 1 / 127.5},
    "Sam": {"size": {"longest_edge": 96}, "pad_size": {"height": 96, "width": 96}},
    "Detr": {"size": {"shortest_edge": 80, "longest_edge": 133}},
    "ConvNext": {"size": {"shortest_edge": 64}},
    "PoolFormer": {"size": {"shortest_edge": 64}, "crop_size": 64},
    "CLIP": {"size": {"shortest_edge": 64}, "crop_size": 64},
    "DeiT": {"size": 73, "crop_size": 64},
}


@pytest.mark.parametrize("family", PROCESSORS)
def test_the_image_settings_give_the_processors_tensor(family):
    processor = getattr(transformers, f"{family}ImageProcessor")(**PROCESSORS[family])
    preprocessing = ImagePreprocessing.of(image_processors.settings_of(processor))
    assert not preprocessing.approximate
    stored = ImagePreprocessing.of(json.loads(json.dumps(preprocessing.settings())))
    for photo in (PHOTO, PHOTO.resize((203, 50)), PHOTO.resize((61, 118))):
        expected = processor(photo, return_tensors="pt")["pixel_values"]
        two_levels = 2.01 / 255 / min(stored.std)  # PIL and torchvision round differently, in each of two passes
        np.testing.assert_allclose(stored.apply(photo), expected, atol=two_levels)


def test_a_processor_that_the_settings_cannot_express_is_not_imitated(tmp_path):
    save_vit(tmp_path, transformers.DonutImageProcessor(size={"height": 32, "width": 32}))
    PHOTO.save(tmp_path / "cat.png")
    result = torchferry.convert(f"hf:{tmp_path}", tmp_path / "cat.png", tmp_path / "m.onnx")
    assert any("own preprocessing" in warning for warning in result.warnings)
    with torchferry.load(result.files[0]) as run, pytest.raises(UsageError, match="--resize"):
        run(tmp_path / "cat.png")
    with torchferry.load(result.files[0], image={"resize": (32, 32)}) as run:
        assert run(tmp_path / "cat.png")["logits"].shape == (1, 2)


@pytest.mark.parametrize("told_by", ["download", "argument", "file name"])
def test_torchvisions_older_weights_get_their_own_preset(tmp_path, monkeypatch, told_by):
    weights = torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V1
    state = torchvision.models.mobilenet_v2().state_dict()
    path = tmp_path / (weights.url.rpartition("/")[2] if told_by == "file name" else "tuned.pth")
    torch.save(state, path)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: state)
    args = {} if told_by == "file name" else {"weights": "IMAGENET1K_V1"}

    loaded, _ = open_model("torchvision:mobilenet_v2", None if told_by == "download" else path, **args)
    torch.testing.assert_close(loaded.model.state_dict(), state)
    [actual] = ImagePreprocessing.of(loaded.image).apply(PHOTO)
    np.testing.assert_allclose(actual, weights.transforms()(PHOTO), atol=1e-5)


def test_googlenet_keeps_transform_input_with_a_checkpoint(tmp_path):
    args = {"num_classes": 3, "init_weights": False, "aux_logits": False}
    torch.save(torchvision.models.googlenet(**args).state_dict(), tmp_path / "w.pth")

    def transform_input(**more):
        loaded, warnings = open_model("torchvision:googlenet", tmp_path / "w.pth", **args, **more)
        return loaded.model.transform_input, len(warnings)

    assert transform_input() == (True, 1)
    assert transform_input(transform_input=False) == (False, 0)
    del args["aux_logits"]
    assert transform_input(weights="IMAGENET1K_V1") == (True, 0)
