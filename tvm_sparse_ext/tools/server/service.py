"""What REST and gRPC have in common: finding the model, the queue, errors, status, metadata."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from grpc import StatusCode

from ...errors import InvalidInputError
from ...runtime import host
from ...runtime.model import Model
from ...runtime.signature import Signature, TensorSpec
from .messages import CLASSES, DATA_TYPES
from .metrics import Metrics
from .versions import Version, Versions, log

Reply = TypeVar("Reply")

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


class Service:
    def __init__(self, name: str, versions: Versions, most_in_flight: int) -> None:
        self.name, self._versions, self._most_in_flight = name, versions, most_in_flight
        self._in_flight, self.is_closing = 0, False
        self._workers = ThreadPoolExecutor(max(host.core_count(), 2), "predict")
        self.metrics = Metrics(name, versions, lambda: self._in_flight)

    async def answer(self, reply: Awaitable[Reply]) -> Reply:
        """Counts a request, and makes any failure a `Refusal`."""
        try:
            result = await reply
        except Exception as error:
            refusal = _as_refusal(error)
            self.metrics.requests[refusal.code.name] += 1
            raise refusal from None
        self.metrics.requests["OK"] += 1
        return result

    async def predict(
        self, entry: str, read: Callable[[], Awaitable[bytes]], work: Callable[[bytes], bytes]
    ) -> bytes:
        """Takes a place in the queue, reads the request, and has a worker answer it."""
        if self._in_flight >= self._most_in_flight:
            message = f"the queue is full, with {self._most_in_flight} requests; try again"
            raise Refusal(StatusCode.UNAVAILABLE, message)
        self._in_flight += 1
        start, held = time.perf_counter(), []
        try:
            held.append(await read())
            loop = asyncio.get_running_loop()
            reply = await loop.run_in_executor(self._workers, lambda: work(held.pop()))
        finally:
            held.clear()  # if the caller has given up, since its task stays in the workers' queue
            self._in_flight -= 1
        self.metrics.request_latency[entry].observe((time.perf_counter() - start) * 1e6)
        return reply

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

    async def drained(self, seconds: float) -> None:
        """Waits until nothing is in flight, or for that long."""
        self.is_closing = True
        deadline = time.monotonic() + seconds
        while self._in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InvalidInputError):
        return Refusal(StatusCode.INVALID_ARGUMENT, str(error))
    log.error("a request failed", exc_info=error)
    return Refusal(StatusCode.INTERNAL, f"{type(error).__name__}; see the server's log")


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
