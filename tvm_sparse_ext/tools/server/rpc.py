"""TensorFlow Serving's gRPC interface."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ...errors import InvalidInputError
from ...runtime import host
from ...runtime.model import choose_signature
from .messages import CLASSES, PACKAGE
from .service import Refusal, Service, Wanted
from .tensors import read_tensors, write_tensor

_PREDICT = f"/{PACKAGE}.PredictionService/Predict"
_SIGNATURES = "signature_def"
_THREADS_PER_CORE = 4  # as in Serving, since one waits while its message arrives


def _parse(kind: str, data: bytes) -> tuple[Any, Wanted]:
    try:
        request = CLASSES[kind].FromString(data)
    except DecodeError:
        raise InvalidInputError(f"the message is not a {kind}") from None
    spec = request.model_spec
    version = spec.version.value if spec.HasField("version") else None
    return request, Wanted(spec.name, version, spec.version_label)


class _Workers(ThreadPoolExecutor):
    """Each task holds a place in the queue. gRPC reads a message only once its task has started."""

    def __init__(self, service: Service) -> None:
        super().__init__(_THREADS_PER_CORE * host.core_count(), "grpc")
        self._service = service

    def submit(self, function: Any, /, *arguments: Any, **named: Any) -> Future[Any]:
        service, start = self._service, time.perf_counter()

        def task() -> None:
            try:
                function(*arguments, **named)
                service.metrics.request_latency["GRPC"].observe((time.perf_counter() - start) * 1e6)
            finally:
                service.queue.leave()

        service.queue.enter()
        return super().submit(task)


class Rpc(grpc.GenericRpcHandler):
    """Its methods take and give serialised messages. gRPC's threads cost less than its asyncio."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._handlers = {
            _PREDICT: self._handler(self._predict, _Workers(service)),
            f"/{PACKAGE}.PredictionService/GetModelMetadata": self._handler(self._metadata),
            f"/{PACKAGE}.ModelService/GetModelStatus": self._handler(self._status),
        }
        # As one that takes a stream, so that its message is never read.
        self._refusing = grpc.stream_unary_rpc_method_handler(
            self._handler(lambda _: service.refuse_as_full()).unary_unary
        )

    def service(self, call: grpc.HandlerCallDetails) -> Any:
        is_refused = call.method == _PREDICT and self._service.queue.is_full
        return self._refusing if is_refused else self._handlers.get(call.method)

    def _handler(self, method: Callable[[bytes], bytes], workers: _Workers | None = None) -> Any:
        def handle(data: bytes, context: Any) -> bytes:
            try:
                with self._service.answering():
                    return method(data)
            except Refusal as refusal:
                context.set_code(refusal.code)
                context.set_details(str(refusal))
                return b""

        handle.experimental_thread_pool = workers  # type: ignore[attr-defined]
        return grpc.unary_unary_rpc_method_handler(handle)

    def _predict(self, data: bytes) -> bytes:
        request, wanted = _parse("PredictRequest", data)
        version = self._service.find(wanted)
        model = choose_signature(version.model, request.model_spec.signature_name)
        outputs = self._service.run(model, read_tensors(request.inputs))
        reply = CLASSES["PredictResponse"]()
        spec = reply.model_spec
        spec.name, spec.signature_name = wanted.name, model.signature.key
        spec.version.value = version.number
        for name in request.output_filter or outputs:
            if name not in outputs:
                raise InvalidInputError(f"output_filter names {name!r}, not one of {list(outputs)}")
            if name in reply.outputs:
                raise InvalidInputError(f"output_filter names {name!r} twice")
            write_tensor(outputs[name], reply.outputs[name])
        return reply.SerializeToString()

    def _metadata(self, data: bytes) -> bytes:
        request, wanted = _parse("GetModelMetadataRequest", data)
        if set(request.metadata_field) != {_SIGNATURES}:
            raise InvalidInputError(f"metadata_field must be {_SIGNATURES!r}")
        spec, definitions = self._service.metadata(wanted)
        reply = CLASSES["GetModelMetadataResponse"](model_spec=spec)
        packed = reply.metadata[_SIGNATURES]
        packed.type_url = f"type.googleapis.com/{definitions.DESCRIPTOR.full_name}"
        packed.value = definitions.SerializeToString()
        return reply.SerializeToString()

    def _status(self, data: bytes) -> bytes:
        return self._service.status(_parse("GetModelStatusRequest", data)[1]).SerializeToString()
