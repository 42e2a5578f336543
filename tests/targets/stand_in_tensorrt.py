"""Stands in for TensorRT and for the CUDA driver, so that the code which runs an engine is tested without a GPU.

A test copies this file to `tensorrt.py` on the worker's path. The engine is ONNX Runtime, and the device's memory is
the host's. The variable FAULT names something that is to go wrong.
"""

import ctypes
import os
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnxruntime

__version__ = "10.3.0"
FAULT = os.environ.get("FAULT")

TensorIOMode = SimpleNamespace(INPUT=0, OUTPUT=1)
TensorLocation = SimpleNamespace(DEVICE=0, HOST=1)
NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
BuilderFlag = SimpleNamespace(TF32=0)
IOutputAllocator = type("IOutputAllocator", (), {})
ILogger = type("ILogger", (), {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2})
init_libnvinfer_plugins = Mock()
nptype = np.dtype


class Driver:
    def __init__(self):
        self.buffers = {}

    def __getattr__(self, _function):
        return lambda *_: 0

    def cuInit(self, _flags):
        return 100 if FAULT == "no GPU" else 0

    def cuDeviceGetName(self, name, *_):
        name.value = b"a stand-in"
        return 0

    def cuMemAlloc_v2(self, address, size):
        buffer = ctypes.create_string_buffer(size.value)
        address._obj.value = ctypes.addressof(buffer)
        self.buffers[ctypes.addressof(buffer)] = buffer
        return 0

    def cuMemFree_v2(self, address):
        del self.buffers[address.value]
        return 0

    def cuMemcpyHtoD_v2(self, destination, source, size):
        ctypes.memmove(destination.value, source.value, size.value)
        return 0

    cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2


DRIVER = Driver()
_load_library = ctypes.CDLL
ctypes.CDLL = lambda name, *rest: DRIVER if "cuda" in str(name) else _load_library(name, *rest)


class OnnxParser:
    def __init__(self, network, _logger):
        self.network = network

    def parse_from_file(self, path):
        self.network.session = onnxruntime.InferenceSession(path)
        return True


class Builder:
    def __init__(self, _logger):
        self.profile = {}

    def create_network(self, _flags):
        x = SimpleNamespace(name="x", is_shape_tensor=False)
        return SimpleNamespace(num_inputs=1, get_input=lambda _: x, num_layers=0)

    def create_builder_config(self):
        return Mock()

    def create_optimization_profile(self):
        return SimpleNamespace(set_shape=lambda name, *shapes: self.profile.update({name: shapes}))

    def build_serialized_network(self, network, _config):
        if FAULT == "crash":
            os._exit(3)
        return Engine(network.session, self.profile)


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        if FAULT == "no load":
            self.logger.log(ILogger.ERROR, "out of memory")
            return None
        return plan


class Engine:
    """It has the input `x` and one output, and is its own execution context."""

    num_io_tensors = 2

    def __init__(self, session, profile):
        self.session = session
        self.profile = profile

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return ["x", self.session.get_outputs()[0].name][index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == "x" else TensorIOMode.OUTPUT

    def get_tensor_location(self, _name):
        return TensorLocation.DEVICE

    def get_tensor_dtype(self, _name):
        return "float32"

    def set_output_allocator(self, _name, allocator):
        self.allocator = allocator
        return True

    def set_input_shape(self, name, shape):
        self.shape = shape
        smallest, _, largest = self.profile[name]
        return all(low <= size <= high for low, size, high in zip(smallest, shape, largest))

    def set_tensor_address(self, _name, address):
        self.input = DRIVER.buffers[address]
        return True

    def execute_async_v3(self, stream):
        x = np.frombuffer(self.input, np.float32).reshape(self.shape)
        [y] = self.session.run(None, {"x": x})
        if FAULT == "wrong for one row" and len(x) == 1:
            y += 10
        address = self.allocator.reallocate_output_async("y", 0, y.nbytes, 256, stream)
        ctypes.memmove(address, y.ctypes.data, y.nbytes)
        self.allocator.notify_shape("y", y.shape)
        return True
