"""A model on a GPU that runs on TVM's VM."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm_ffi

from ..artefact import Artefact
from ..cuda_driver import keeping_current_device
from ..inputs.arrays import as_arguments
from ..inputs.devices import is_on_gpu, ordered
from ..inputs.names import flatten, merge
from ..signature import TensorSpec
from .model import VmModel
from .tvm_runtime import compiled_kernels, cuda_device, synchronize, to_array, to_tensor


class CudaModel(VmModel):
    """Takes device tensors by DLPack too, and then gives such tensors, without copies. It runs on
    the default stream, where TVM does all its copying."""

    def __init__(self, artefact: Artefact, threads: int | None = None, device: int = 0) -> None:
        super().__init__(artefact, threads, device)
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        flat = flatten(
            self.signature, merge(self.signature, {} if inputs is None else inputs, named)
        )
        with self._lock, keeping_current_device():
            self._start()
            if stream := tvm_ffi.get_raw_stream(self._tvm_device):
                synchronize(self._tvm_device, stream)  # tvm-ffi's own tensors order nothing
            with tvm_ffi.use_raw_stream(self._tvm_device, 0):
                results = self._run(
                    [x for s in self._specs for x in self._arguments(s, flat[s.name])]
                )
            synchronize(self._tvm_device)
            stays = any(map(is_on_gpu, flat.values()))
            converters = {name: (lambda x: x) if stays else to_array for name, _ in self._outputs}
            return self._named_outputs(results, converters, to_array)

    def _start(self) -> None:
        with keeping_current_device():
            super()._start()

    def _load(self) -> Any:
        self._tvm_device = cuda_device(self._device)
        with compiled_kernels(self._artefact.kernels):
            return super()._load()

    def _place(self, array: np.ndarray) -> Any:
        return to_tensor(array, self._tvm_device)

    def _arguments(self, spec: TensorSpec, value: Any) -> list[Any]:
        if is_on_gpu(value):
            return [ordered(spec, value, self._device, 0)]
        on_host = spec.name in self._artefact.platform.host_inputs
        device = tvm_ffi.device("cpu") if on_host else self._tvm_device
        return [to_tensor(array, device) for array in as_arguments(spec, value)]
