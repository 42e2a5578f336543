"""Runs a built engine on the first GPU. Only the worker imports this.

TensorRT takes addresses on the device, and has no way of its own to get them. The few calls for that go straight to
the CUDA driver's library, which is there wherever a GPU is, so no further package is needed.

This file follows the documentation of both APIs, and is tested against stand-ins for them. It has not run on a GPU.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

#: The driver's codes for a stub of its library, and for a machine without a device.
_NO_GPU_ERRORS = (34, 100)
#: Room for the name of a device, in bytes.
_NAME_LENGTH = 256


class NoGpu(Exception):
    """The machine has no NVIDIA driver or no device. Any other failure is a RuntimeError."""


class Device:
    """The first GPU, with the primary context that TensorRT uses too. It belongs to the thread that makes it."""

    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError as error:
            raise NoGpu from error
        if self._driver.cuInit(0) in _NO_GPU_ERRORS:
            raise NoGpu
        self._call("cuInit", 0)
        device = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        name = ctypes.create_string_buffer(_NAME_LENGTH)
        self._call("cuDeviceGetName", name, _NAME_LENGTH, device)
        self.name = name.value.decode(errors="replace")
        context = ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)
        stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(stream), 0)
        self.stream = stream.value
        self._allocations: list[ctypes.c_uint64] = []

    def allocate(self, size: int) -> int:
        """The driver refuses a size of 0, and TensorRT wants an address even for an empty tensor."""
        address = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(max(size, 1)))
        self._allocations.append(address)
        return address.value

    def free_all(self) -> None:
        while self._allocations:
            self._call("cuMemFree_v2", self._allocations.pop())

    def upload(self, array: np.ndarray) -> int:
        address = self.allocate(array.nbytes)
        if array.size:
            host = ctypes.c_void_p(array.ctypes.data)
            self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), host, ctypes.c_size_t(array.nbytes))
        return address

    def download(self, address: int, array: np.ndarray) -> None:
        if array.size:
            host = ctypes.c_void_p(array.ctypes.data)
            self._call("cuMemcpyDtoH_v2", host, ctypes.c_uint64(address), ctypes.c_size_t(array.nbytes))

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._driver, function)(*arguments)
        if status != 0:
            raise RuntimeError(f"The CUDA driver's {function} gave the error {status}.")


class Session:
    """An engine that is loaded on the device. `trt` is the module of TensorRT or of TensorRT-RTX."""

    def __init__(self, trt: Any, logger: Any, plan: Any, device: Device) -> None:
        self._trt = trt
        self._device = device
        # Each of these three must outlive the next.
        self._runtime = trt.Runtime(logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise RuntimeError("The engine does not load.")
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise RuntimeError("The engine gets no execution context.")

        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._allocators = {name: _new_allocator(trt, device) for name in self._outputs if not self._is_on_host(name)}
        for name, allocator in self._allocators.items():
            _require(self._context.set_output_allocator(name, allocator), f"an allocator for '{name}'")

    def run(self, feed: Mapping[str, np.ndarray]) -> Arrays:
        """Inputs are cast to the engine's types, which before release 9 have no int64, and never have float64."""
        # TensorRT reads the inputs that are shapes from these very arrays, so they live until the run is over.
        inputs = {name: np.array(feed[name], self._dtype(name), order="C") for name in self._inputs}
        try:
            for name, array in inputs.items():
                self._bind_input(name, array)
            outputs = {name: self._bind_host_output(name) for name in self._outputs if self._is_on_host(name)}
            self._device.synchronize()  # An upload can return before it has arrived.
            _require(self._context.execute_async_v3(self._device.stream), "the run")
            self._device.synchronize()
            return outputs | {name: self._download(name) for name in self._allocators}
        finally:
            self._device.free_all()

    def _bind_input(self, name: str, array: np.ndarray) -> None:
        _require(self._context.set_input_shape(name, array.shape), f"the shape {array.shape} of '{name}'")
        address = array.ctypes.data if self._is_on_host(name) else self._device.upload(array)
        _require(self._context.set_tensor_address(name, address), f"the address of '{name}'")

    def _bind_host_output(self, name: str) -> np.ndarray:
        array = np.empty(tuple(self._context.get_tensor_shape(name)), self._dtype(name))
        _require(self._context.set_tensor_address(name, array.ctypes.data), f"the address of '{name}'")
        return array

    def _download(self, name: str) -> np.ndarray:
        allocator = self._allocators[name]
        shape = allocator.shape
        if shape is None:
            shape = tuple(self._context.get_tensor_shape(name))
        array = np.empty(shape, self._dtype(name))
        if array.nbytes > allocator.size:
            raise RuntimeError(f"TensorRT asked for no memory that holds '{name}'.")
        self._device.download(allocator.address, array)
        allocator.reset()
        return array

    def _is_on_host(self, name: str) -> bool:
        return bool(self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST)

    def _dtype(self, name: str) -> Any:
        return self._trt.nptype(self._engine.get_tensor_dtype(name))


def _require(succeeded: bool, what: str) -> None:
    if not succeeded:
        raise RuntimeError(f"It rejects {what}.")


def _new_allocator(trt: Any, device: Device) -> Any:
    """Returns what TensorRT asks for an output's memory during a run, once it knows a size that depends on data."""

    class Allocator(trt.IOutputAllocator):
        """Holds the memory and the shape of one output. TensorRT fixes the names of the methods that it calls."""

        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.reset()

        def reset(self) -> None:
            self.address = 0
            self.size = 0
            self.shape: tuple[int, ...] | None = None

        def reallocate_output(self, _name: str, _memory: int, size: int, _alignment: int) -> int:
            self.address = device.allocate(size)
            self.size = size
            return self.address

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, _stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, _name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()
