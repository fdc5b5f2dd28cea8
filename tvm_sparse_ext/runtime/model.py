"""A compiled model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from ..errors import Error, InvalidInputError, InvalidModelError
from ..signature import Signature
from . import artefact as artefacts
from . import host, threads
from .artefact import Artefact, Platform
from .inputs import as_array, check_shape, flatten
from .tvm_runtime import is_native, start_machine, to_array, to_tensor, tvm_version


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
        self._outputs = [
            (spec.name, np.from_dlpack if is_native(spec.dtype) else to_array)
            for spec in signature.outputs
        ]
        self._device = tvm_ffi.device(artefact.platform.device)
        self._main: Any = None
        self._weights: list[Any] = []

    @property
    def signature(self) -> Signature:
        return self._artefact.signature

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> dict[str, np.ndarray]:
        given = named if inputs is None else _merge(inputs, named) if named else inputs
        if not threads.state.ready or self._main is None:
            self._start()
        arguments = self._ready_arguments(given) or self._converted_arguments(given)
        try:
            results = self._main(*arguments, *self._weights)
        except Error:
            raise
        except Exception as error:
            raise self._explain(error, arguments) from None
        if len(self._outputs) == 1:
            [(name, convert)] = self._outputs
            return {name: convert(results)}
        return {name: convert(results[i]) for i, (name, convert) in enumerate(self._outputs)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a folder, for `tse.load`. Only an earlier model is overwritten."""
        artefacts.save(self._artefact, Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._artefact,)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name!r}: {spec}" for spec in specs)
            for specs in (self.signature.inputs, self.signature.outputs)
        )
        return f"<Model {{{inputs}}} -> {{{outputs}}}>"

    def _start(self) -> None:
        if not threads.state.ready:
            threads.prepare()
        if self._main is None:
            _check_platform(self._artefact.platform)
            machine = start_machine(self._artefact.library, self._device)
            weights = [self._share(array) for array in self._artefact.weights]
            self._weights = [tvm_ffi.Array(weights)] if weights else []
            self._machine, self._main = machine, machine["main"]

    def _share(self, array: np.ndarray) -> Any:
        # NumPy gives an empty array strides that TVM refuses.
        if not is_native(array.dtype) or not array.size:
            return to_tensor(array, self._device)
        return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))  # read-only ones too

    def _ready_arguments(self, given: Mapping[str, Any]) -> list[Any] | None:
        """The inputs, if they are flat arrays that need nothing done. The VM checks shapes."""
        arguments = []
        try:
            for name, dtype, _ in self._expected:
                array = given[name]
                if (
                    type(array) is not np.ndarray
                    or array.dtype is not dtype
                    or not array.flags.carray
                ):
                    return None
                if not array.size:
                    array = self._share(array)
                arguments.append(array)
        except (KeyError, TypeError, IndexError):
            return None
        complete = len(given) == len(arguments) or self._flat_names.issuperset(given)
        return arguments if complete else None

    def _converted_arguments(self, given: Mapping[str, Any]) -> list[Any]:
        flat = flatten(self.signature, _merge(given, {}))
        return [self._share(as_array(spec, flat[spec.name])) for spec in self._specs]

    def _explain(self, error: Exception, arguments: list[Any]) -> Error:
        try:
            for spec, argument in zip(self._specs, arguments, strict=True):
                check_shape(spec, argument)
        except InvalidInputError as cause:
            return cause
        if "bad_alloc" in str(error):
            return InvalidInputError(
                "these inputs need a tensor over the model's memory limit, or the machine's"
            )
        return InvalidInputError(str(error).strip())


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
    model = Model(artefacts.load(Path(path)))
    model._start()
    return model
