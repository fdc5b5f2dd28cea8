"""TensorFlow Serving's gRPC interface."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ...errors import InvalidInputError
from ...runtime.model import choose_signature
from .messages import CLASSES, PACKAGE
from .service import Refusal, Service, Wanted
from .tensors import read_tensor, write_tensor

_SIGNATURES = "signature_def"


def _parse(kind: str, data: bytes) -> tuple[Any, Wanted]:
    try:
        request = CLASSES[kind].FromString(data)
    except DecodeError:
        raise InvalidInputError(f"the message is not a {kind}") from None
    spec = request.model_spec
    version = spec.version.value if spec.HasField("version") else None
    return request, Wanted(spec.name, version, spec.version_label)


class Rpc:
    """Its methods take and give serialised messages."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def handlers(self) -> list[Any]:
        services = {
            "PredictionService": {"Predict": self._predict, "GetModelMetadata": self._metadata},
            "ModelService": {"GetModelStatus": self._status},
        }
        return [
            grpc.method_handlers_generic_handler(
                f"{PACKAGE}.{service}", {name: self._handler(x) for name, x in methods.items()}
            )
            for service, methods in services.items()
        ]

    def _handler(self, method: Callable[[bytes], Awaitable[bytes]]) -> Any:
        async def handle(data: bytes, context: Any) -> bytes:
            try:
                return await self._service.answer(method(data))
            except Refusal as refusal:
                context.set_code(refusal.code)
                context.set_details(str(refusal))
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _predict(self, data: bytes) -> bytes:
        async def read() -> bytes:
            return data

        return await self._service.predict("GRPC", read, self._score)

    def _score(self, data: bytes) -> bytes:
        request, wanted = _parse("PredictRequest", data)
        version = self._service.find(wanted)
        model = choose_signature(version.model, request.model_spec.signature_name)
        tensors = request.inputs
        outputs = self._service.run(
            model, {name: read_tensor(name, tensors[name]) for name in tensors}
        )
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

    async def _metadata(self, data: bytes) -> bytes:
        request, wanted = _parse("GetModelMetadataRequest", data)
        if set(request.metadata_field) != {_SIGNATURES}:
            raise InvalidInputError(f"metadata_field must be {_SIGNATURES!r}")
        spec, definitions = self._service.metadata(wanted)
        reply = CLASSES["GetModelMetadataResponse"](model_spec=spec)
        packed = reply.metadata[_SIGNATURES]
        packed.type_url = f"type.googleapis.com/{definitions.DESCRIPTOR.full_name}"
        packed.value = definitions.SerializeToString()
        return reply.SerializeToString()

    async def _status(self, data: bytes) -> bytes:
        return self._service.status(_parse("GetModelStatusRequest", data)[1]).SerializeToString()
