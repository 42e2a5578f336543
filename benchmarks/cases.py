"""The models that the benchmarks run: architectures that people deploy, with seeded weights and no download."""

import importlib.util
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

ZOO = [
    "torchvision:resnet18",
    "torchvision:mobilenet_v3_small",
    "torchvision:efficientnet_b0",
    "torchvision:shufflenet_v2_x0_5",
    "torchvision:squeezenet1_1",
    "torchvision:googlenet",
    "torchvision:alexnet",
    "torchvision:convnext_tiny",
    "torchvision:vit_b_32",
    "torchvision:swin_t",
    "torchvision:swin_v2_t",
    "torchvision:lraspp_mobilenet_v3_large",
    "torchvision:deeplabv3_mobilenet_v3_large",
    "timm:tf_efficientnet_lite0",
    "timm:mobilevit_xxs",
    "timm:edgenext_xx_small",
    "timm:efficientvit_b0",
    "timm:levit_128s",
    "timm:pvt_v2_b0",
    "timm:coat_lite_tiny",
    "timm:xcit_nano_12_p16_224",
    "timm:eva02_tiny_patch14_224",
    "timm:nf_regnet_b0",
    "timm:halonet26t",
    "timm:davit_tiny",
    "timm:crossvit_tiny_240",
    "text:bert",
    "text:gpt2",
    "text:llama",
    "text:deberta-v2",
    "text:modernbert",
    "text:mixtral",
]

#: Settings that make a text model small. Each architecture takes those that its configuration has.
_SMALL_TEXT_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_local_experts": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}

#: The arguments of one call of `forward`, by name and in its order.
Sample = dict[str, Any]


@dataclass
class Case:
    """A model in eval mode, with inputs. The first sample is the example, and the others have other values or sizes."""

    model: torch.nn.Module
    samples: list[Sample]
    #: As `torchferry.convert` takes it.
    dynamic: dict[str, dict[int, str]]

    @property
    def example(self) -> Sample:
        return self.samples[0]

    def with_fixed_axes(self) -> "Case":
        """Returns the case without dynamic axes, and without the samples that need them."""
        samples = [sample for sample in self.samples if _shapes(sample) == _shapes(self.example)]
        return Case(self.model, samples, dynamic={})


def _shapes(sample: Sample) -> list[torch.Size]:
    return [leaf.shape for leaf in pytree.tree_leaves(sample) if torch.is_tensor(leaf)]


def load(name: str) -> Case:
    """Takes a name as in `ZOO`, or the path of a Python file with `build()`, `samples()` and `DYNAMIC`."""
    torch.manual_seed(0)
    if name.endswith(".py"):
        return _file_case(Path(name))
    library, _, architecture = name.partition(":")
    builders = {"torchvision": _torchvision_case, "timm": _timm_case, "text": text_case}
    return builders[library](architecture)


def _file_case(path: Path) -> Case:
    spec = importlib.util.spec_from_file_location(f"{path.stem}_case", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return Case(module.build().eval(), module.samples(), module.DYNAMIC)


def _torchvision_case(architecture: str) -> Case:
    from torchvision import models

    options = {}
    if architecture in models.list_models(models.segmentation):
        options["weights_backbone"] = None  # By default, the backbone's weights are downloaded.
    return _image_case(models.get_model(architecture, **options), 224, 224)


def _timm_case(architecture: str) -> Case:
    import timm

    model = timm.create_model(architecture)
    _, height, width = model.pretrained_cfg["input_size"]
    return _image_case(model, height, width)


@torch.no_grad()
def _image_case(model: torch.nn.Module, height: int, width: int) -> Case:
    """The batch axis is dynamic. So are the height and the width, if the model takes a larger image."""
    _randomize_zero_weights(model.eval())
    _calibrate_batch_norms(model, torch.randn(4, 3, height, width))
    axes = {0: "batch"}
    other_size = (height + 64, width + 32)
    if _accepts(model, torch.randn(1, 3, *other_size)):
        axes |= {2: "height", 3: "width"}
    else:
        other_size = (height, width)
    shapes = [(2, 3, height, width), (2, 3, height, width), (1, 3, height, width), (3, 3, *other_size)]
    parameter = next(iter(inspect.signature(model.forward).parameters))
    return Case(model, [{parameter: torch.randn(shape)} for shape in shapes], {parameter: axes})


def _accepts(model: torch.nn.Module, images: torch.Tensor) -> bool:
    try:
        model(images)
    except (AssertionError, RuntimeError):
        return False
    return True


def _randomize_zero_weights(model: torch.nn.Module) -> None:
    """In an untrained model, the layers that start at zero would hide the errors of much of the rest."""
    for weight in model.parameters():
        if weight.abs().max() < 1e-3:
            weight.data.normal_(std=0.05)


def _calibrate_batch_norms(model: torch.nn.Module, images: torch.Tensor) -> None:
    """Gives each batch norm the statistics of its input, so that activations neither vanish nor explode."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train()
        norm.momentum = None
    model(images)
    for norm in norms:
        norm.eval()
        # A channel with almost no variance would magnify rounding errors.
        norm.running_var.add_(norm.running_var.mean() / 5 + 1e-3)


def text_case(architecture: str, layers: int = 2) -> Case:
    """A small model of transformers, with a dynamic batch size and length."""
    import transformers

    defaults = transformers.AutoConfig.for_model(architecture)
    settings = {**_SMALL_TEXT_CONFIG, "num_hidden_layers": layers}
    settings = {key: value for key, value in settings.items() if hasattr(defaults, key)}
    example = _text_sample([16, 13])
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    _randomize_zero_weights(model.eval())
    samples = [example, _text_sample([11, 16]), _text_sample([5]), _text_sample([37, 20, 33])]
    return Case(model, samples, {name: {0: "batch", 1: "length"} for name in example})


def _text_sample(lengths: list[int]) -> Sample:
    """A batch of random tokens, in which the mask hides all but so many of each row."""
    longest = max(lengths)
    mask = torch.arange(longest) < torch.tensor(lengths).unsqueeze(1)
    return {"input_ids": torch.randint(3, 500, mask.shape), "attention_mask": mask.long()}
