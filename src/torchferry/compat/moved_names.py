"""Names that libraries have moved or removed, and what they are today."""

from __future__ import annotations

import collections
import collections.abc
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")
_LOAD_URL = "torch.hub:load_state_dict_from_url"


def _rfft(x: torch.Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True) -> torch.Tensor:
    transform = torch.fft.rfftn if onesided else torch.fft.fftn
    return torch.view_as_real(transform(x, dim=list(range(-signal_ndim, 0)), norm="ortho" if normalized else None))


def _irfft(
    x: torch.Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True, signal_sizes: Any = None
) -> torch.Tensor:
    spectrum, axes = torch.view_as_complex(x.contiguous()), list(range(-signal_ndim, 0))
    norm = "ortho" if normalized else None
    if onesided:
        return torch.fft.irfftn(spectrum, signal_sizes or None, axes, norm)
    return torch.fft.ifftn(spectrum, dim=axes, norm=norm).real


def _old_urls() -> dict[str, str]:
    models = pkgutil.resolve_name("torchvision.models")
    weights = {name: models.get_model_weights(name) for name in models.list_models(models)}
    return {name: getattr(each, "IMAGENET1K_V1", each.DEFAULT).url for name, each in weights.items()}


def _value(value: Any) -> Callable[[], Any]:
    return lambda: value


_NUMPY = {
    "float": float, "int": int, "object": object, "str": str, "complex": complex, "unicode": str,
    "float_": np.float64, "Inf": np.inf, "NaN": np.nan, "infty": np.inf, "product": np.prod, "round_": np.round,
    "alltrue": np.all, "sometrue": np.any, "cumproduct": np.cumprod, "asscalar": lambda array: array.item(),
}  # fmt: skip
_TORCHSCRIPT = {
    "_script": ["script", "script_method", "interface"], "_trace": ["trace", "trace_module"], "_freeze": ["freeze"],
    "_serialization": ["load", "save"], "_async": ["fork", "wait"],
}  # fmt: skip
_URL_HOLDERS = ("resnet", "vgg", "densenet", "alexnet", "squeezenet", "inception", "mobilenetv2", "shufflenetv2")

#: Module, then name, then where it lives now or a function that gives it. The module itself may be gone too.
NAMES: dict[str, dict[str, str | Callable[[], Any]]] = {
    "collections": {name: f"collections.abc:{name}" for name in collections.abc.__all__},
    "fractions": {"gcd": "math:gcd"},
    "inspect": {"getargspec": _value(lambda function: _ArgSpec(*inspect.getfullargspec(function)[:4]))},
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
    "torch.jit": {name: f"torch.jit.{home}:{name}" for home, names in _TORCHSCRIPT.items() for name in names},
    "torch.nn.modules.linear": {"_LinearWithBias": "torch.nn.modules.linear:NonDynamicallyQuantizableLinear"},
    "torch.onnx": {"_export": "torch.onnx:export"},
    "torchvision.models.utils": {"load_state_dict_from_url": _LOAD_URL},
    "torchvision.models.mobilenet": {
        "InvertedResidual": "torchvision.models.mobilenetv2:InvertedResidual",
        "ConvBNReLU": lambda: functools.partial(
            pkgutil.resolve_name("torchvision.ops:Conv2dNormActivation"), activation_layer=torch.nn.ReLU6
        ),
    },
    "torchvision.transforms": {
        "Scale": "torchvision.transforms:Resize",
        "RandomSizedCrop": "torchvision.transforms:RandomResizedCrop",
    },
    "timm.models.vision_transformer": {"HybridEmbed": "timm.layers:HybridEmbed"},
    **{
        f"torchvision.models.{name}": {"model_urls": _old_urls, "load_state_dict_from_url": _LOAD_URL}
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
    """Raises KeyError for a name that has not moved."""
    home = NAMES[module][name]
    return pkgutil.resolve_name(home) if isinstance(home, str) else home()


def new_name(module: str) -> str | None:
    for old, new in MODULES.items():
        if module == old or module.startswith(old + "."):
            return new + module.removeprefix(old)
    return None
