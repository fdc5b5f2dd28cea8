"""A model that is one native program for a GPU."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import strings
from ..artefact import Artefact
from ..inputs.arrays import as_arguments
from ..inputs.devices import is_on_gpu, ordered, unfit
from ..inputs.names import flatten, merge
from ..signature import TensorSpec
from . import abi
from .interpreter import address_of
from .model import NativeModel, raise_status, runtime_of

_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, abi.Word, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_PLAIN_TYPES = abi.TYPES[: abi.TYPES.index("bfloat16")]  # those of NumPy itself
_HOST_TYPES = frozenset([np.ndarray, list, int, float, bool, str, bytes])


def _holds_gpu_tensor(value: Any) -> bool:
    """Whether the value, or a part of a whole sparse or ragged tensor, is on a GPU."""
    if isinstance(value, tuple | dict):
        return any(map(is_on_gpu, value.values() if isinstance(value, dict) else value))
    return is_on_gpu(value) or any(
        is_on_gpu(getattr(value, x, None)) for x in ("indices", "values")
    )


@functools.cache
def _names_its_stream(kind: type) -> bool:
    """Whether tvm-ffi learns from such a tensor which stream its library is using."""
    return hasattr(kind, "__dlpack_c_exchange_api__")


def _host_arguments(spec: TensorSpec, value: Any) -> list[np.ndarray]:
    """The value as arrays that DLPack takes: it lacks some types and, with an old NumPy, refuses
    what is read-only."""
    arrays = (x if x.flags.writeable else x.copy() for x in as_arguments(spec, value))
    return [x if x.dtype.isbuiltin == 1 else x.view(f"u{x.itemsize}") for x in arrays]


class GpuModel(NativeModel):
    """Takes device tensors by DLPack too, and then gives such tensors, without copies."""

    def __init__(self, artefact: Artefact, threads: int | None = None, device: int = 0) -> None:
        super().__init__(artefact, threads, device)
        self._specs, outputs = self.signature.used_inputs, self.signature.outputs
        self._flat_names = {spec.name for spec in self._specs}
        self._dtypes = [np.dtype(x.dtype) if x.dtype in _PLAIN_TYPES else None for x in self._specs]
        self._outputs = abi.Word * sum(1 + (spec.dtype == "string") for spec in outputs)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        if inputs is None:
            inputs = named
        elif named or type(inputs) is not dict:
            inputs = merge(self.signature, inputs, named)
        values = inputs.values()
        if _HOST_TYPES.issuperset(map(type, values)) or not any(map(_holds_gpu_tensor, values)):
            return super().__call__(inputs)
        if inputs.keys() != self._flat_names:
            inputs = flatten(self.signature, inputs)
        return self._call_on_device([inputs[spec.name] for spec in self._specs])

    @functools.cached_property
    def _tensor_entry(self) -> tuple[Any, int]:
        """The native function, and what tells it the current stream."""
        import tvm_ffi

        self._start()
        entry = address_of(runtime_of(self._artefact.runtime).tse_gpu_tensor_entry)
        return tvm_ffi.Function.__from_extern_c__(entry), address_of(tvm_ffi.LIB.TVMFFIEnvGetStream)

    def _arguments(self, values: list[Any], is_checked: bool) -> list[Any]:
        """The values as the native function's arguments. Tensors of one library that names its
        stream go as they are, and the model runs on that. Otherwise it runs on tvm-ffi's current
        stream, and each tensor is asked for on that."""
        import tvm_ffi

        kinds = set(map(type, values)) - _HOST_TYPES - {tuple}
        as_it_is = None
        if not is_checked and len(kinds) == 1 and _names_its_stream(*kinds):
            [as_it_is] = kinds
        arguments = []
        for spec, dtype, value in zip(self._specs, self._dtypes, values, strict=True):
            kind = type(value)
            if (kind is as_it_is and spec.dtype != "string") or (
                kind is np.ndarray
                and not is_checked
                and value.dtype is dtype
                and value.flags.carray
            ):
                arguments.append(value)
            elif is_on_gpu(value):
                stream = tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", self._device))
                arguments.append(ordered(spec, value, self._device, stream))
            else:
                arguments += _host_arguments(spec, value)
        return arguments

    def _call_on_device(self, values: list[Any]) -> dict[str, Any]:
        import tvm_ffi

        (entry, stream_of), made = self._tensor_entry, self._outputs()
        instance = self._instance  # which stays open for as long as this holds it
        call = abi.TensorCall(instance[1], stream_of, outputs=made)
        for is_checked in (False, True):  # the second time Python converts, or says what is wrong
            call.are_converted = is_checked
            entry(ctypes.addressof(call), *self._arguments(values, is_checked))
            if call.refused < 0:
                break
        else:
            raise unfit(self._specs[call.refused], self._device)
        tensors = [tvm_ffi.from_dlpack(_new_capsule(x, _CAPSULE_NAME, None)) for x in made if x]
        if call.status:
            raise_status(runtime_of(self._artefact.runtime), call.status, call.message)
        rest = iter(tensors)
        return {
            spec.name: strings.unpack(np.from_dlpack(next(rest)), np.from_dlpack(next(rest)))
            if spec.dtype == "string"
            else next(rest)
            for spec in self.signature.outputs
        }
