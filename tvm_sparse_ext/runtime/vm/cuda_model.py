"""A compiled model on a GPU."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm_ffi

from ...errors import InvalidInputError
from ..artefact import Artefact
from ..inputs.arrays import as_arguments, check_shape
from ..inputs.names import flatten, merge
from ..signature import TensorSpec
from .model import VmModel
from .tvm_runtime import compiled_kernels, cuda_device, synchronize, to_array, to_tensor


class CudaModel(VmModel):
    """Takes device tensors by DLPack too, and then gives such tensors, without copies."""

    def __init__(self, artefact: Artefact, threads: int | None = None) -> None:
        super().__init__(artefact, threads)
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        with self._lock:
            self._start()
            flat = flatten(self.signature, merge({} if inputs is None else inputs, named))
            arguments = [x for spec in self._specs for x in self._arguments(spec, flat[spec.name])]
            results = self._run(arguments)
            synchronize(self._device)
        stays = any(map(self._is_on_device, flat.values()))
        converters = {name: (lambda x: x) if stays else to_array for name, _ in self._outputs}
        return self._named_outputs(results, converters, to_array)

    def _find_device(self) -> tvm_ffi.Device:
        return cuda_device()

    def _load(self) -> Any:
        self._device = self._find_device()
        with compiled_kernels(self._artefact.kernels):
            return super()._load()

    def _place(self, array: np.ndarray) -> Any:
        return to_tensor(array, self._device)

    def _is_on_device(self, value: Any) -> bool:
        where = getattr(value, "__dlpack_device__", None)
        is_there = where is not None and where()[0] == self._device.dlpack_device_type()
        return is_there and not isinstance(value, np.ndarray)

    def _arguments(self, spec: TensorSpec, value: Any) -> list[Any]:
        if spec.dtype == "string" or not self._is_on_device(value):
            on_host = spec.name in self._artefact.platform.host_inputs
            device = tvm_ffi.device("cpu") if on_host else self._device
            return [to_tensor(array, device) for array in as_arguments(spec, value)]
        tensor = tvm_ffi.from_dlpack(value)
        check_shape(spec, tensor)
        if (
            str(tensor.dtype) != spec.dtype
            or not tensor.is_contiguous()
            or tensor.device != self._device
        ):
            raise InvalidInputError(
                f"input {spec.name!r} is on a device, "
                f"so it must be contiguous {spec.dtype} on {self._device}"
            )
        return [tensor]
