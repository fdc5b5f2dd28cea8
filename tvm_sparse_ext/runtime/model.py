"""A compiled model."""

import itertools
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from .. import strings
from ..errors import OUT_OF_MEMORY, Error, InvalidInputError, InvalidModelError
from ..signature import Signature, TensorSpec
from . import artefact as artefacts
from . import host, threads
from .artefact import Artefact, Platform
from .inputs import as_arguments, check_shape, flatten
from .threads import calls
from .tvm_runtime import (
    compiled_kernels,
    cuda_device,
    is_native,
    member,
    start_machine,
    synchronize,
    to_array,
    to_tensor,
    tvm_version,
)


class Model:
    """Call it with a mapping or keywords to get `{output name: array}`. See `tse.compile`."""

    def __init__(self, artefact: Artefact) -> None:
        self._artefact = artefact
        signature = artefact.signature
        self._specs = [spec for spec in signature.inputs if spec.name not in signature.unused]
        # None matches no array, so those of a type that DLPack lacks are always converted.
        self._expected = [
            (spec.name, np.dtype(spec.dtype) if is_native(spec.dtype) else None, spec)
            for spec in self._specs
        ]
        self._flat_names = {spec.name for spec in signature.inputs} | set(signature.unused)
        self._whole_names = {composite.name for composite in signature.composites}
        self._outputs = [
            (spec.name, np.from_dlpack if is_native(spec.dtype) else to_array)
            for spec in signature.outputs
        ]
        self._gives_strings = any(spec.dtype == "string" for spec in signature.outputs)
        self._device = tvm_ffi.device("cpu")
        self._main: Any = None
        self._weights: list[Any] = []

    @property
    def signature(self) -> Signature:
        return self._artefact.signature

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> dict[str, np.ndarray]:
        given = named if inputs is None else _merge(inputs, named) if named else inputs
        if self._main is None:
            self._start()
        arguments = self._ready_arguments(given) or self._converted_arguments(given)
        calls.append(None)
        try:
            if (len(calls) == 1) is not threads.state.alone:
                threads.prepare()
            results = self._main(*arguments, *self._weights)
        except Error:
            raise
        except Exception as error:
            raise self._explain(error, arguments) from None
        finally:
            calls.pop()
        if self._gives_strings:
            return self._with_strings(results, dict(self._outputs), np.from_dlpack)
        if len(self._outputs) == 1:
            [(name, convert)] = self._outputs
            return {name: convert(results)}
        return {
            name: convert(member(results, i)) for i, (name, convert) in enumerate(self._outputs)
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a folder, for `tse.load`. Only an earlier model is overwritten."""
        artefacts.save(self._artefact, Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._artefact,)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name!r}: {spec}" for spec in specs)
            for specs in (self.signature.inputs, self.signature.outputs)
        )
        return f"<Model {{{inputs}}} -> {{{outputs}}}>"

    def _with_strings(
        self, results: Any, converters: Mapping[str, Any], fetch: Any
    ) -> dict[str, Any]:
        """A string output is two results."""
        rest = (member(results, i) for i in itertools.count())
        return {
            spec.name: strings.unpack(fetch(next(rest)), fetch(next(rest)))
            if spec.dtype == "string"
            else converters[spec.name](next(rest))
            for spec in self.signature.outputs
        }

    def _start(self) -> None:
        if self._main is None:
            _check_platform(self._artefact.platform)
            machine = self._load()
            weights = [self._place(array) for array in self._artefact.weights]
            self._weights = [tvm_ffi.Array(weights)] if weights else []
            self._machine, self._main = machine, machine["main"]

    def _load(self) -> Any:
        return start_machine(self._artefact.library, self._device)

    def _place(self, array: np.ndarray) -> Any:
        """The array as a tensor where the kernels can read it."""
        # NumPy gives an empty array strides that TVM refuses.
        if not is_native(array.dtype) or not array.size:
            return to_tensor(array, self._device)
        return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))  # read-only ones too

    def _ready_arguments(self, given: Mapping[str, Any]) -> list[Any] | None:
        """The inputs, if they are flat arrays that need nothing done. The VM checks shapes."""
        arguments: list[Any] = []
        try:
            for name, dtype, spec in self._expected:
                array = given[name]
                if dtype is None and spec.dtype == "string" and name not in self._whole_names:
                    arguments += map(self._place, as_arguments(spec, array))
                    continue
                if (
                    type(array) is not np.ndarray
                    or array.dtype is not dtype
                    or not array.flags.carray
                ):
                    return None
                if not array.size:
                    array = self._place(array)
                arguments.append(array)
        except (KeyError, TypeError, IndexError):
            return None
        complete = len(given) == len(self._expected) or self._flat_names.issuperset(given)
        return arguments if complete else None

    def _converted_arguments(self, given: Mapping[str, Any]) -> list[Any]:
        flat = flatten(self.signature, _merge(given, {}))
        return [self._place(x) for spec in self._specs for x in as_arguments(spec, flat[spec.name])]

    def _explain(self, error: Exception, arguments: list[Any]) -> Error:
        try:
            rest = iter(arguments)
            for spec in self._specs:
                check_shape(spec, next(rest))
                if spec.dtype == "string":
                    next(rest)
        except InvalidInputError as cause:
            return cause
        if "bad_alloc" in str(error) or "out of memory" in str(error):
            return InvalidInputError(OUT_OF_MEMORY)
        return Error(f"the model failed: {str(error).strip()}")


class CudaModel(Model):
    """Takes device tensors by DLPack too, and then gives such tensors, without copies."""

    def __init__(self, artefact: Artefact) -> None:
        super().__init__(artefact)
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        with self._lock:
            self._start()
            flat = flatten(self.signature, _merge({} if inputs is None else inputs, named))
            arguments = [x for spec in self._specs for x in self._arguments(spec, flat[spec.name])]
            try:
                results = self._main(*arguments, *self._weights)
            except Error:
                raise
            except Exception as error:
                raise self._explain(error, arguments) from None
            synchronize(self._device)
        stays = any(map(self._is_on_device, flat.values()))
        tensors = tvm_ffi.Array([results]) if isinstance(results, tvm_ffi.Tensor) else results
        converters = {name: (lambda x: x) if stays else to_array for name, _ in self._outputs}
        return self._with_strings(tensors, converters, to_array)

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


def model_of(artefact: Artefact) -> Model:
    return (CudaModel if artefact.platform.device == "cuda" else Model)(artefact)


def _merge(inputs: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    if not hasattr(inputs, "keys"):
        raise InvalidInputError(f"inputs go by name, in a mapping, not a {type(inputs).__name__}")
    if twice := sorted(named.keys() & set(inputs.keys())):
        raise InvalidInputError(f"input {twice[0]!r} is given twice")
    return {**inputs, **named}


def _check_platform(platform: Platform) -> None:
    if platform.tvm_version.split(".")[:2] != tvm_version().split(".")[:2]:
        problem = f"TVM {platform.tvm_version}, and this is TVM {tvm_version()}"
    elif platform.architecture != host.architecture():
        problem = f"{platform.architecture}, and this machine is {host.architecture()}"
    elif missing := host.missing_features(platform.cpu_features):
        problem = f"a CPU with {', '.join(missing)}, which this one lacks"
    else:
        return
    raise InvalidModelError(f"the model was compiled for {problem}; compile it again")


def load(path: str | os.PathLike[str]) -> Model:
    """Opens a saved model. It holds native code: trust it as you would a program."""
    model = model_of(artefacts.load(Path(path)))
    model._start()
    return model
