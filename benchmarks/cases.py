"""The models that the benchmarks run: architectures that people deploy, with seeded weights."""

import contextlib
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
    return text(architecture) if library == "text" else _image(library, architecture)


def _image(library: str, name: str) -> Case:
    if library == "timm":
        import timm

        model = timm.create_model(name)
        size = model.pretrained_cfg["input_size"]
    else:
        from torchvision import models

        is_segmenter = name in models.list_models(models.segmentation)
        model, size = models.get_model(name, **{"weights_backbone": None} if is_segmenter else {}), (3, 224, 224)
    parameter, axes = model.forward.__code__.co_varnames[1], {0: "batch"}
    with torch.no_grad():
        _calibrate(_woken(model), torch.randn(4, *size))
        with contextlib.suppress(AssertionError, RuntimeError):
            model(torch.randn(1, 3, size[1] + 64, size[2] + 32))
            axes |= {2: "height", 3: "width"}
    return Case(model, [{parameter: torch.randn(batch, *size)} for batch in (2, 1)], {parameter: axes})


def _woken(model: torch.nn.Module) -> torch.nn.Module:
    """Untrained, the layers that start at zero would hide much of a model."""
    for weight in model.parameters():
        if weight.abs().max() < 1e-3:
            weight.data.normal_(std=0.05)
    return model.eval()


def _calibrate(model: torch.nn.Module, images: torch.Tensor) -> None:
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = None
    model(images)
    for norm in norms:
        norm.eval().running_var.add_(norm.running_var.mean() / 5 + 1e-3)


def text(name: str, layers: int = 2) -> Case:
    import transformers

    usual = transformers.AutoConfig.for_model(name)
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers, "num_local_experts": 4}
    small |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    small |= {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    config = transformers.AutoConfig.for_model(
        name, **{key: value for key, value in small.items() if hasattr(usual, key)}
    )
    ids, axes = torch.randint(3, 500, (2, 16)), {0: "batch", 1: "length"}
    sample = {"input_ids": ids, "attention_mask": (torch.arange(16) < torch.tensor([[16], [13]])).long()}
    return Case(_woken(transformers.AutoModel.from_config(config)), [sample], dict.fromkeys(sample, axes))
