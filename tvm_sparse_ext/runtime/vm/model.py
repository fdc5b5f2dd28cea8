"""A model that runs on TVM's VM."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm_ffi

from ...errors import ON_CONSTANTS, OUT_OF_MEMORY, Error, InvalidInputError, InvalidModelError
from .. import host, strings
from ..artefact import Artefact
from ..inputs.arrays import as_arguments, check_shape
from ..inputs.names import flatten, merge
from ..model import Model
from . import threads
from .threads import calls
from .tvm_runtime import (
    array_view,
    is_native,
    member,
    read_only_tensor,
    squeezed,
    start_machine,
    to_array,
    to_tensor,
    tvm_version,
)


class VmModel(Model):
    def __init__(self, artefact: Artefact, threads: int | None = None, device: int = 0) -> None:
        super().__init__(artefact, threads, device)
        signature = artefact.signature
        self._specs = signature.used_inputs
        # None matches no array, so those of a type that DLPack lacks are always converted.
        self._expected = [
            (
                spec.name,
                np.dtype(spec.dtype) if is_native(spec.dtype) else None,
                len(spec.shape),
                spec,
            )
            for spec in self._specs
        ]
        self._flat_names = {spec.name for spec in signature.inputs} | set(signature.unused)
        self._whole_names = {composite.name for composite in signature.composites}
        self._outputs = [
            (spec.name, array_view if is_native(spec.dtype) else to_array)
            for spec in signature.outputs
        ]
        gives_strings = any(spec.dtype == "string" for spec in signature.outputs)
        self._has_plain_outputs = not gives_strings and not signature.squeezed
        self._tvm_device = tvm_ffi.device("cpu")
        self._main: Any = None
        self._weights: list[Any] = []

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> dict[str, np.ndarray]:
        given = named if inputs is None else inputs
        if type(given) is not dict or (named and inputs is not None):
            given = merge(self.signature, inputs, named)
        if self._main is None:
            self._start()
        arguments = self._ready_arguments(given) or self._converted_arguments(given)
        results = self._run(arguments)
        if not self._has_plain_outputs:
            return self._named_outputs(results, dict(self._outputs), np.from_dlpack)
        if len(self._outputs) == 1:
            [(name, convert)] = self._outputs
            return {name: convert(results)}
        return {
            name: convert(member(results, i)) for i, (name, convert) in enumerate(self._outputs)
        }

    def _run(self, arguments: list[Any]) -> Any:
        calls.append(None)
        try:
            if (len(calls) == 1, self._threads) != threads.state.setting:
                threads.prepare(self._threads)
            return self._main(*arguments, *self._weights)
        except InvalidInputError as error:
            if ON_CONSTANTS in str(error):
                raise InvalidModelError(str(error)) from None
            raise
        except Error:
            raise
        except Exception as error:
            raise self._explain(error, arguments) from None
        finally:
            calls.pop()

    def _named_outputs(
        self, results: Any, converters: Mapping[str, Any], fetch: Any
    ) -> dict[str, Any]:
        """The outputs in the general case, where a string output is two results."""
        if isinstance(results, tvm_ffi.Tensor):
            rest = iter([results])
        else:
            rest = (member(results, i) for i in itertools.count())
        outputs = {
            spec.name: strings.unpack(fetch(next(rest)), fetch(next(rest)))
            if spec.dtype == "string"
            else converters[spec.name](next(rest))
            for spec in self.signature.outputs
        }
        for name, axes in self.signature.squeezed.items():
            outputs[name] = squeezed(outputs[name], axes)
        return outputs

    def _start(self) -> None:
        if self._main is None:
            host.check_platform(self._artefact.platform, tvm_version())
            machine = self._load()
            weights = [self._place(array) for array in self._artefact.own_weights]
            self._weights = [tvm_ffi.Array(weights)] if weights else []
            self._machine, self._main = machine, machine["main"]

    def _load(self) -> Any:
        return start_machine(self._artefact.library, self._tvm_device)

    def _place(self, array: np.ndarray) -> Any:
        """The array as a tensor where the kernels can read it."""
        # NumPy gives an empty array strides that TVM refuses.
        if array.dtype.isbuiltin != 1 or not array.size:
            return to_tensor(array, self._tvm_device)
        if array.flags.writeable:
            return array
        return read_only_tensor(array)

    def _ready_arguments(self, given: Mapping[str, Any]) -> list[Any] | None:
        """The inputs, if they all come under their flat names. The VM checks their sizes."""
        arguments: list[Any] = []
        try:
            for name, dtype, rank, spec in self._expected:
                array = given[name]
                if (
                    type(array) is np.ndarray
                    and array.dtype is dtype
                    and array.ndim == rank
                    and array.flags.carray
                ):
                    arguments.append(array if array.size else self._place(array))
                elif name in self._whole_names:
                    return None
                else:
                    arguments += map(self._place, as_arguments(spec, array))
        except KeyError:
            return None
        complete = len(given) == len(self._expected) or self._flat_names.issuperset(given)
        return arguments if complete else None

    def _converted_arguments(self, given: Mapping[str, Any]) -> list[Any]:
        flat = flatten(self.signature, given)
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
