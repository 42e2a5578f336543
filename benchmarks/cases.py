"""The models that the benchmarks run: architectures that people deploy, with seeded weights."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_TORCHVISION = """resnet18 mobilenet_v3_small efficientnet_b0 shufflenet_v2_x0_5 squeezenet1_1 googlenet alexnet
convnext_tiny vit_b_32 swin_t swin_v2_t lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large"""
_TIMM = """tf_efficientnet_lite0 mobilevit_xxs edgenext_xx_small efficientvit_b0 levit_128s pvt_v2_b0 coat_lite_tiny
xcit_nano_12_p16_224 eva02_tiny_patch14_224 nf_regnet_b0 halonet26t davit_tiny crossvit_tiny_240"""
_TEXT = "bert gpt2 llama deberta-v2 modernbert mixtral"
ZOO = [
    f"{library}:{name}"
    for library, names in (("torchvision", _TORCHVISION), ("timm", _TIMM), ("text", _TEXT))
    for name in names.split()
]


@dataclass
class Case:
    model: torch.nn.Module
    samples: list[dict[str, Any]]
    dynamic: dict[str, dict[int, str]]


def load(name: str) -> Case:
    """A name from `ZOO`, or a Python file with `build()`, `samples()` and `DYNAMIC`."""
    torch.manual_seed(0)
    if name.endswith(".py"):
        spec = importlib.util.spec_from_file_location(Path(name).stem + "_case", name)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return Case(module.build().eval(), module.samples(), module.DYNAMIC)
    library, _, architecture = name.partition(":")
    return _text(architecture) if library == "text" else _image(library, architecture)


def _image(library: str, name: str) -> Case:
    if library == "timm":
        import timm

        model = timm.create_model(name)
        size = model.pretrained_cfg["input_size"]
    else:
        from torchvision import models

        is_segmenter = name in models.list_models(models.segmentation)
        model, size = models.get_model(name, **{"weights_backbone": None} if is_segmenter else {}), (3, 224, 224)
    parameter = model.forward.__code__.co_varnames[1]
    return Case(model.eval(), [{parameter: torch.randn(batch, *size)} for batch in (1, 2)], {parameter: {0: "batch"}})


def _text(name: str) -> Case:
    import transformers

    usual = transformers.AutoConfig.for_model(name)
    small = {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 64,
    }
    small |= {"num_key_value_heads": 4, "vocab_size": 512, "pad_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(
        name, **{key: value for key, value in small.items() if hasattr(usual, key)}
    )
    ids, axes = torch.randint(3, 500, (1, 128)), {0: "batch", 1: "length"}
    sample = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Case(transformers.AutoModel.from_config(config).eval(), [sample], dict.fromkeys(sample, axes))
