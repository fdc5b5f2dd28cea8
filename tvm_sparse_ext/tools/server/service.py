"""What REST and gRPC have in common: finding the model, the queue, errors, status, metadata."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from grpc import StatusCode

from ...errors import InvalidInputError
from ...runtime.model import Model
from ...runtime.signature import Signature, TensorSpec
from .messages import CLASSES, DATA_TYPES
from .metrics import Metrics
from .versions import Version, Versions, log

_LONGEST_MESSAGE = 1000  # gRPC sends it in a header, and clients refuse those over 8 KiB


class Refusal(Exception):
    """An error for the caller, with gRPC's code for it."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(
            message.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore")
        )
        self.code = code


class Wanted(NamedTuple):
    """The model that a request names."""

    name: str
    version: int | None = None
    label: str | None = None


class Queue:
    """Counts the predictions that are being read, waiting or running, by either protocol."""

    def __init__(self, most: int) -> None:
        self.most, self._places = most, list[None]()  # a list needs no lock

    def __len__(self) -> int:
        return len(self._places)

    @property
    def is_full(self) -> bool:
        return len(self._places) >= self.most

    def enter(self) -> None:
        self._places.append(None)

    def leave(self) -> None:
        self._places.pop()


class Service:
    def __init__(self, name: str, versions: Versions, most_in_flight: int) -> None:
        self.name, self._versions, self.queue = name, versions, Queue(most_in_flight)
        self.metrics = Metrics(name, versions, self.queue.__len__)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Counts a request, and makes any failure a `Refusal`."""
        try:
            yield
        except Exception as error:
            code, message = _code_and_message(error)
            self.metrics.count(code.name)
            raise Refusal(code, message) from None
        self.metrics.count("OK")

    def refuse_as_full(self) -> NoReturn:
        message = f"the queue is full, with {self.queue.most} requests; try again"
        raise Refusal(StatusCode.UNAVAILABLE, message)

    def run(self, model: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        outputs = model(inputs)
        self.metrics.runtime_latency.observe((time.perf_counter() - start) * 1e6)
        return outputs

    def find(self, wanted: Wanted) -> Version:
        _require_name(wanted)
        if wanted.label:
            message = f"Unrecognized servable version label: {wanted.label}"
            raise Refusal(StatusCode.INVALID_ARGUMENT, message)
        current = self._versions.current
        if current and wanted.name == self.name and wanted.version in (None, current.number):
            return current
        name, version, _ = wanted
        which = f"Latest({name})" if version is None else f"Specific({name}, {version})"
        raise Refusal(StatusCode.NOT_FOUND, f"Servable not found for request: {which}")

    def status(self, wanted: Wanted) -> Any:
        _require_name(wanted)
        reply, states = CLASSES["GetModelStatusResponse"](), self._versions.states
        for number, state in states.items():
            if wanted.name == self.name and wanted.version in (None, number):
                code = "INVALID_ARGUMENT" if state.error else "OK"
                status = {"error_code": code, "error_message": state.error}
                reply.model_version_status.add(version=number, state=state.name, status=status)
        if not reply.model_version_status:
            which = "any versions" if wanted.version is None else f"version {wanted.version}"
            raise Refusal(StatusCode.NOT_FOUND, f"Could not find {which} of model {wanted.name}")
        return reply

    def metadata(self, wanted: Wanted) -> tuple[Any, Any]:
        """The `ModelSpec` and the `SignatureDefMap`."""
        version, definitions = self.find(wanted), CLASSES["SignatureDefMap"]()
        for key, model in version.model.signatures.items():
            _define(model.signature, definitions.signature_def[key])
        return CLASSES["ModelSpec"](name=self.name, version={"value": version.number}), definitions


def _code_and_message(error: Exception) -> tuple[StatusCode, str]:
    if isinstance(error, Refusal):
        return error.code, str(error)
    if isinstance(error, InvalidInputError):
        return StatusCode.INVALID_ARGUMENT, str(error)
    log.error("a request failed", exc_info=error)
    return StatusCode.INTERNAL, f"{type(error).__name__}; see the server's log"


def _require_name(wanted: Wanted) -> None:
    if not wanted.name:
        raise Refusal(StatusCode.INVALID_ARGUMENT, "Missing model name in request.")


def _define(signature: Signature, definition: Any) -> None:
    def describe(spec: TensorSpec, info: Any, has_any_rank: bool) -> None:
        info.name, info.dtype = f"{spec.name.removesuffix(':0')}:0", DATA_TYPES[spec.dtype][0]
        info.tensor_shape.unknown_rank = has_any_rank
        for size in () if has_any_rank else spec.shape:
            info.tensor_shape.dim.add(size=-1 if size is None else size)

    definition.method_name = "tensorflow/serving/predict"
    for spec in signature.inputs:
        describe(spec, definition.inputs[spec.name], spec.name in signature.shaped_like.values())
    for spec in signature.outputs:
        describe(spec, definition.outputs[spec.name], spec.name in signature.shaped_like)
