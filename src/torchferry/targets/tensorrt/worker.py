"""The child process in which TensorRT parses a file, builds an engine and runs it. `runtimes/serving.py` calls it.

Its argument is JSON, which `engine.py` writes. Opening a file answers with one of these:

    {"unavailable": why}                                     TensorRT could not be asked
    {"name": ..., "rejection": message, "node": name}        its parser or its builder said no
    {"name": ..., "device": name, ...}                       the engine is built and loaded
    {"name": ..., "not_run": why, "is_fault": bool, ...}     it is built, and cannot be run
"""

from __future__ import annotations

import functools
import importlib
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from torchferry.runtimes import serving

_REPLIES = serving.claim_reply_pipe()

from torchferry.targets.tensorrt import gpu  # noqa: E402

_SETTINGS = json.loads(sys.argv[3])
_IS_RTX = _SETTINGS["module"] == "tensorrt_rtx"

#: The oldest release with all the calls that we make.
_OLDEST_RELEASE = (8, 6)
#: From this release on, an engine can take the types of the file as they are.
_STRONGLY_TYPED_SINCE = (10, 0)
#: The name that each layer gets before the build, so that a message leads to its node beyond doubt.
_LAYER_MARK = re.compile(r"torchferry_layer_(\d+)")
#: What the parser stores with the layers of a node.
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?:$|[\x1e\x1f])")
#: Where in TensorRT's own source a message comes from.
_PLACE_IN_TENSORRT = re.compile(r"\s*In \S+ at \S+:\d+")


class _Unavailable(Exception):
    """TensorRT cannot be asked here. The message is a clause that says why."""


class _Rejection(Exception):
    """TensorRT does not take the file."""

    def __init__(self, message: str, node: str | int | None) -> None:
        super().__init__(" ".join(_PLACE_IN_TENSORRT.sub("", message).split()))
        #: The name of the node, or its index in the main graph.
        self.node = node


class _TensorRt:
    """The library, with the one logger that it keeps for the whole process. Only that says why a build failed."""

    def __init__(self) -> None:
        try:
            self.trt: Any = importlib.import_module(_SETTINGS["module"])
        except Exception as error:  # a missing library can raise anything
            raise _Unavailable(f"{_SETTINGS['module']} is installed, but does not import: {error}") from error
        version = self.trt.__version__
        self.name = f"{'TensorRT-RTX' if _IS_RTX else 'TensorRT'} {version}"
        self._release = tuple(int(part) for part in version.split(".")[:2])
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.logger = self._new_logger()
        if not _IS_RTX:
            self._require_usable()
            self.trt.init_libnvinfer_plugins(self.logger, "")
        try:
            self._builder = self.trt.Builder(self.logger)
        except Exception as error:
            raise _Unavailable(f"{self.name} does not start: {self.explain(error)}") from error

    def _require_usable(self) -> None:
        wanted = tuple(_SETTINGS["release"])
        if self._release[: len(wanted)] != wanted:
            raise _Unavailable(f"{self.name} is installed, and not the release that --for names")
        if self._release < _OLDEST_RELEASE:
            raise _Unavailable(f"{self.name} is installed, and torchferry builds with 8.6 or newer")
        try:
            _device()
        except gpu.NoGpu:
            raise _Unavailable(f"{self.name} is installed, but needs a GPU to parse and build") from None
        except RuntimeError as error:
            raise _Unavailable(f"{self.name} is installed, but the GPU does not start: {error}") from error

    def _new_logger(self) -> Any:
        base = self.trt.ILogger
        lists = {base.INTERNAL_ERROR: self.errors, base.ERROR: self.errors, base.WARNING: self.warnings}

        class Logger(base):  # type: ignore[misc, valid-type]
            """Collects TensorRT's messages by their severity, in place of printing them."""

            def __init__(self) -> None:
                base.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if severity in lists:
                    lists[severity].append(message)

        return Logger()

    def explain(self, error: Exception) -> str:
        """Returns an exception's text, and the first error that was logged."""
        return " ".join([str(error), *self.errors[:1]])

    def build(self, path: str) -> tuple[Any, list[str]]:
        """Returns the serialized engine, and the inputs whose values are fixed in it."""
        self.errors.clear()
        self.warnings.clear()
        flags = self.trt.NetworkDefinitionCreationFlag
        is_strongly_typed = _IS_RTX or self._release >= _STRONGLY_TYPED_SINCE
        flag = flags.STRONGLY_TYPED if is_strongly_typed else flags.EXPLICIT_BATCH
        network = self._builder.create_network(1 << int(flag))
        parser = self.trt.OnnxParser(network, self.logger)  # It owns the weights until the build is over.
        if not parser.parse_from_file(path):
            raise self._parser_rejection(parser)

        config = self._builder.create_builder_config()
        config.clear_flag(self.trt.BuilderFlag.TF32)  # Its error is a thousand times float32's.
        if _SETTINGS["precision"] and not is_strongly_typed:
            config.set_flag(getattr(self.trt.BuilderFlag, _SETTINGS["precision"].upper()))
        shape_inputs = self._add_profile(network, config)
        nodes = _mark_layers(network)
        plan = self._builder.build_serialized_network(network, config)
        if plan is None:
            message = self.errors[0] if self.errors else "It gives no reason."
            marks = [nodes[int(index)] for index in _LAYER_MARK.findall(message)]
            # A message on several layers is about a fused group, and not about the first of them.
            node = marks[0] if len(set(marks)) == 1 else None
            raise _Rejection(f"builds no engine from the file. {_with_node_names(message, nodes)}", node)
        self.warnings[:] = [_with_node_names(warning, nodes) for warning in self.warnings]
        return plan, shape_inputs

    def _parser_rejection(self, parser: Any) -> _Rejection:
        if not parser.num_errors:
            return _Rejection(f"does not parse the file. {' '.join(self.errors[:1])}", None)
        error = parser.get_error(0)
        node = error.node_name() if hasattr(error, "node_name") else error.node()
        # Without a GPU, each error is followed by one about the missing driver.
        reason = " ".join(line for line in error.desc().splitlines() if "catchCudaError" not in line)
        return _Rejection(f"does not parse the file. {reason}", node)

    def _add_profile(self, network: Any, config: Any) -> list[str]:
        profile = self._builder.create_optimization_profile()
        shape_inputs = []
        for index in range(network.num_inputs):
            x = network.get_input(index)
            if x.name in _SETTINGS["shapes"]:
                profile.set_shape(x.name, *_SETTINGS["shapes"][x.name])
            if x.is_shape_tensor and x.name in _SETTINGS["values"]:
                values = _SETTINGS["values"][x.name]
                profile.set_shape_input(x.name, values, values, values)
                shape_inputs.append(x.name)
        if _SETTINGS["shapes"] or shape_inputs:
            config.add_optimization_profile(profile)
        return shape_inputs


def _mark_layers(network: Any) -> list[str | None]:
    """Renames the layers, and returns the ONNX node of each, or None for one that the parser added on its own."""
    nodes = []
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        named = _ONNX_NODE.search(layer.metadata or "")
        nodes.append(named[1] if named else None)
        layer.name = f"torchferry_layer_{index}"
    return nodes


def _with_node_names(message: str, nodes: list[str | None]) -> str:
    named = _LAYER_MARK.sub(lambda mark: nodes[int(mark[1])] or "(unnamed)", message)
    return _PLACE_IN_TENSORRT.sub("", named)


_device = functools.cache(gpu.Device)
_library = functools.cache(_TensorRt)


# A build can take minutes, and verification opens the file again. No file changes during a worker's life.
@functools.lru_cache(maxsize=1)
def _open(path: str) -> tuple[Callable[[gpu.Arrays], gpu.Arrays] | None, dict[str, Any]]:
    """Returns a function that runs the engine, if it can be run, and facts about it."""
    try:
        library = _library()
    except _Unavailable as reason:
        return None, {"unavailable": str(reason)}
    try:
        plan, shape_inputs = library.build(path)
    except _Rejection as rejection:
        return None, {"name": library.name, "rejection": str(rejection), "node": rejection.node}

    facts = {"name": library.name, "warnings": list(library.warnings), "shape_inputs": shape_inputs}
    try:
        session = gpu.Session(library.trt, library.logger, plan, _device())
    except gpu.NoGpu:
        return None, facts | {"not_run": "There is no GPU here.", "is_fault": False}
    except Exception as error:  # TensorRT's exceptions share no base class
        return None, facts | {"not_run": library.explain(error), "is_fault": True}
    return functools.partial(_run, library, session), facts | {"device": _device().name}


def _run(library: _TensorRt, session: gpu.Session, feed: gpu.Arrays) -> gpu.Arrays:
    library.errors.clear()
    try:
        outputs = session.run(feed)
    except RuntimeError as error:
        raise RuntimeError(library.explain(error)) from error
    # An engine has no float64, and before release 9 no int64.
    return {name: outputs[name].astype(dtype) for name, dtype in _SETTINGS["outputs"].items()}


serving.serve(_REPLIES, _open)
