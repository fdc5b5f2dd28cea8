"""A model that is one native program."""

import ctypes
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from ...errors import OUT_OF_MEMORY, Error, InvalidInputError, InvalidModelError
from .. import artefact as artefacts
from .. import host
from ..artefact import Artefact
from ..inputs.names import flatten, merge
from ..libraries import library_file
from ..model import Model
from . import abi
from .interpreter import address_of, builtin
from .plan import make_plan, plain_array

_MOST_THREADS = 2**31
_ERRORS: dict[int, type[Error]] = {
    abi.Status.INVALID_INPUT: InvalidInputError,
    abi.Status.INVALID_MODEL: InvalidModelError,
}

_runtimes: dict[bytes, ctypes.CDLL] = {}


def runtime_of(library: bytes) -> ctypes.CDLL:
    """The loaded runtime library. Models that came with the same one share it, and so its
    threads."""
    if library in _runtimes:
        return _runtimes[library]
    try:
        with library_file(artefacts.C_LIBRARY, library) as path:
            return _runtimes.setdefault(library, ctypes.CDLL(str(path)))  # one wins a race
    except OSError as error:
        raise Error(f"cannot load the model's code through a temporary folder: {error}") from None


def _describes(own: abi.Description, artefact: Artefact) -> bool:
    """Whether the library's description agrees with the manifest. That has no checksum, and the
    entry would trust what it says."""
    signature = artefact.signature
    declared = [
        [(abi.TYPES[spec.type], spec.rank) for spec in specs]
        for specs in (own.inputs[: own.input_count], own.outputs[: own.output_count])
    ]
    listed = [
        [(spec.dtype, len(spec.shape)) for spec in specs]
        for specs in (signature.used_inputs, signature.outputs)
    ]
    layout = own.weight_offsets[: own.weight_count], own.weight_bytes
    is_for_gpu = own.version == abi.GPU_VERSION
    return (declared, layout, is_for_gpu) == (
        listed,
        artefacts.own_layout(artefact.weights, artefact.uses),
        artefact.platform.device == "cuda",
    )


def raise_status(runtime: ctypes.CDLL, status: int, message: int) -> NoReturn:
    """Raises what the runtime library has reported, and frees its message."""
    text = ctypes.string_at(message) if message else b""
    runtime.tse_free_error(abi.Word(message))
    raise _ERRORS.get(status, Error)(text.decode(errors="replace"))


def _succeed(runtime: ctypes.CDLL, function: Any, *arguments: Any) -> None:
    message = abi.Word()
    if status := function(*arguments, ctypes.byref(message)):
        raise_status(runtime, status, message.value)


@dataclass
class _Upload:
    """A weight on a GPU, which stays there for as long as its `owner` lives."""

    address: int
    owner: Any


#: By the weight's address and size on the host, and the device.
_uploads: weakref.WeakValueDictionary[tuple[int, int, int], _Upload] = weakref.WeakValueDictionary()


def _upload(artefact: Artefact, model: ctypes.c_void_p, device: int, owner: Any) -> list[_Upload]:
    """Puts a model on its GPU, but for the weights that another of its signatures has there."""
    runtime = runtime_of(artefact.runtime)
    if not artefact.others:
        _succeed(runtime, runtime.tse_gpu_use_device, model, abi.Word(device))
        return []
    keys = [(x.ctypes.data, x.nbytes, device) for x in artefact.own_weights]
    found = [_uploads.get(key) for key in keys]
    addresses = (abi.Word * len(keys))(*(x.address if x else 0 for x in found))
    _succeed(runtime, runtime.tse_gpu_share_device, model, abi.Word(device), addresses)
    uploads = [x or _Upload(address, owner) for x, address in zip(found, addresses, strict=True)]
    _uploads.update(zip(keys, uploads, strict=True))
    return uploads


def _adopt(artefact: Artefact, threads: int, device: int) -> tuple[Any, int]:
    """The native entry and the address of a new instance of the model, which is closed with the
    entry's last user."""
    runtime, model, own = runtime_of(artefact.runtime), ctypes.c_void_p(), artefact.own_weights
    weights = (abi.Word * len(own))(*(x.ctypes.data for x in own))
    code = artefact.library, abi.Word(len(artefact.library))
    _succeed(runtime, runtime.tse_adopt, *code, weights, abi.Word(threads), ctypes.byref(model))
    # Not at exit, when a daemon thread may still be inside a call.
    weakref.finalize(weights, runtime.tse_close, model).atexit = False
    address = model.value or 0
    if not _describes(abi.ModelStart.from_address(address).description.contents, artefact):
        raise InvalidModelError("the model is damaged: its manifest is not that of its library")
    plan = make_plan(artefact.signature, address)
    plan.kept += [weights, own]
    if artefact.platform.device == "cuda":
        plan.kept += _upload(artefact, model, device, (weights, own))
    return builtin(address_of(runtime.tse_python_entry), plan), address


def _not_started(_inputs: Any) -> None:
    """Stands for the entry, and sends the first call the long way."""


class NativeModel(Model):
    def __init__(self, artefact: Artefact, threads: int | None = None, device: int = 0) -> None:
        super().__init__(artefact, threads, device)
        self._entry: Any = _not_started
        #: The entry and its model's address, as one value since threads may race to start.
        self._instance: tuple[Any, int] = _not_started, 0

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        if inputs is None:
            inputs = named
        elif named:
            inputs = merge(self.signature, inputs, named)
        return self._entry(inputs) or self._call_irregular(inputs)

    def _call_irregular(self, inputs: Any) -> dict[str, Any]:
        """Calls the model with what is not a dictionary of just its keys."""
        if self._entry is _not_started or type(inputs) is not dict:
            self._start()
            inputs = merge(self.signature, inputs, {})
            if (outputs := self._entry(inputs)) is not None:
                return outputs
        flat, specs = flatten(self.signature, inputs), self.signature.used_inputs
        outputs = self._entry({spec.name: flat[spec.name] for spec in specs})
        if outputs is None:
            outputs = self._entry({spec.name: plain_array(spec, flat[spec.name]) for spec in specs})
        if outputs is None:  # it has had no memory to convert a plain array in
            raise InvalidInputError(OUT_OF_MEMORY)
        return outputs

    def _start(self) -> None:
        if self._entry is _not_started:
            host.check_platform(self._artefact.platform)
            threads = min(self._threads or 0, _MOST_THREADS)
            self._instance = _adopt(self._artefact, threads, self._device)
            self._entry = self._instance[0]
