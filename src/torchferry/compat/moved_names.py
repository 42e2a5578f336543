"""Names that libraries have moved or removed, and what they are today.

`imports.py` supplies them to the user's code. To support another, add an entry to `NAMES` or `MODULES`.
"""

from __future__ import annotations

import collections
import collections.abc
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry.compat import torch_private

#: What `inspect.getargspec` returned.
_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")
_LOAD_URL = "torch.hub:load_state_dict_from_url"


def _rfft(x: torch.Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True) -> torch.Tensor:
    """`torch.rfft`, which gave complex numbers as a last axis of size 2."""
    transform = torch.fft.rfftn if onesided else torch.fft.fftn
    axes = list(range(-signal_ndim, 0))
    norm = "ortho" if normalized else None
    return torch.view_as_real(transform(x, dim=axes, norm=norm))


def _irfft(
    x: torch.Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True, signal_sizes: Any = None
) -> torch.Tensor:
    """`torch.irfft`, the inverse of `_rfft`."""
    spectrum = torch.view_as_complex(x.contiguous())
    axes = list(range(-signal_ndim, 0))
    norm = "ortho" if normalized else None
    if onesided:
        return torch.fft.irfftn(spectrum, signal_sizes or None, axes, norm)
    return torch.fft.ifftn(spectrum, dim=axes, norm=norm).real


def _getargspec(function: Callable[..., Any]) -> _ArgSpec:
    spec = inspect.getfullargspec(function)
    return _ArgSpec(spec.args, spec.varargs, spec.varkw, spec.defaults)


def _conv_bn_relu() -> Callable[..., Any]:
    """MobileNet's `ConvBNReLU`. Its activation was ReLU6, and its fifth parameter was `groups`, not `padding`."""
    layer = pkgutil.resolve_name("torchvision.ops:Conv2dNormActivation")

    def build(
        in_planes: int,
        out_planes: int,
        kernel_size: int = 3,
        stride: int = 1,
        groups: int = 1,
        norm_layer: Any = None,
        activation_layer: Any = None,
        dilation: int = 1,
    ) -> Any:
        return layer(
            in_planes,
            out_planes,
            kernel_size,
            stride,
            groups=groups,
            norm_layer=norm_layer or torch.nn.BatchNorm2d,
            activation_layer=activation_layer or torch.nn.ReLU6,
            dilation=dilation,
        )

    return build


def _model_urls() -> dict[str, str]:
    """torchvision's `model_urls`: where each classifier's original ImageNet weights are."""
    models = pkgutil.resolve_name("torchvision.models")
    weights = {name: models.get_model_weights(name) for name in models.list_models(models)}
    return {name: getattr(choices, "IMAGENET1K_V1", choices.DEFAULT).url for name, choices in weights.items()}


def _value(value: Any) -> Callable[[], Any]:
    """An entry of `NAMES` for an object that is at hand."""
    return lambda: value


_NUMPY = {
    "float": float, "int": int, "object": object, "str": str, "complex": complex, "unicode": str,
    "float_": np.float64, "Inf": np.inf, "NaN": np.nan, "infty": np.inf, "product": np.prod, "round_": np.round,
    "alltrue": np.all, "sometrue": np.any, "cumproduct": np.cumprod, "asscalar": lambda array: array.item(),
}  # fmt: skip
#: The modules of `torchvision.models` that had `model_urls`.
_URL_HOLDERS = ("resnet", "vgg", "densenet", "alexnet", "squeezenet", "inception", "mobilenetv2", "shufflenetv2")

#: `NAMES[module][name]` is the present location, as `module:name`, or a function that returns the object.
#: The old module itself may be gone too.
NAMES: dict[str, dict[str, str | Callable[[], Any]]] = {
    "collections": {name: f"collections.abc:{name}" for name in collections.abc.__all__},
    "fractions": {"gcd": "math:gcd"},
    "inspect": {"getargspec": _value(_getargspec)},
    "time": {"clock": "time:perf_counter"},
    "numpy": {name: _value(value) for name, value in _NUMPY.items()},
    "numpy.lib.function_base": {"interp": "numpy:interp"},
    "PIL.Image": {"ANTIALIAS": "PIL.Image:LANCZOS", "LINEAR": "PIL.Image:BILINEAR", "CUBIC": "PIL.Image:BICUBIC"},
    "torch": {"rfft": _value(_rfft), "irfft": _value(_irfft)},
    "torch._six": {
        "container_abcs": "collections.abc",
        "string_classes": _value((str, bytes)),
        "int_classes": "builtins:int",
        "inf": "math:inf",
        "nan": "math:nan",
        "queue": "queue",
        "PY2": _value(False),
        "PY3": _value(True),
        "PY37": _value(True),
    },
    "torch.jit": {
        name: f"{module}:{name}" for module, names in torch_private.TORCHSCRIPT_FUNCTIONS.items() for name in names
    },
    "torch.nn.modules.linear": {"_LinearWithBias": "torch.nn.modules.linear:NonDynamicallyQuantizableLinear"},
    "torch.onnx": {"_export": "torch.onnx:export"},
    "torchvision.models.utils": {"load_state_dict_from_url": _LOAD_URL},
    "torchvision.models.mobilenet": {
        "InvertedResidual": "torchvision.models.mobilenetv2:InvertedResidual",
        "ConvBNReLU": _conv_bn_relu,
    },
    "torchvision.transforms": {
        "Scale": "torchvision.transforms:Resize",
        "RandomSizedCrop": "torchvision.transforms:RandomResizedCrop",
    },
    "timm.models.vision_transformer": {"HybridEmbed": "timm.layers:HybridEmbed"},
    **{
        f"torchvision.models.{name}": {"model_urls": _model_urls, "load_state_dict_from_url": _LOAD_URL}
        for name in _URL_HOLDERS
    },
}

#: Modules that live on under another name, with all that is below them.
MODULES = {
    "cPickle": "pickle",
    "Queue": "queue",
    "ConfigParser": "configparser",
    "timm.models.layers": "timm.layers",
    "torchvision.transforms.functional_tensor": "torchvision.transforms._functional_tensor",
    "torchvision.transforms.functional_pil": "torchvision.transforms._functional_pil",
}


def lookup(module: str, name: str) -> Any:
    """The object that `module.name` used to be. Raises KeyError for a name that has not moved."""
    entry = NAMES[module][name]
    if isinstance(entry, str):
        return pkgutil.resolve_name(entry)
    return entry()


def new_name(module: str) -> str | None:
    """The present name of a module that was renamed, or whose package was. None for any other module."""
    for old, new in MODULES.items():
        if module == old or module.startswith(old + "."):
            return new + module.removeprefix(old)
    return None
