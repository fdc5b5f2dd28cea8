"""TensorFlow Serving's REST interface."""

import asyncio
import codecs
import itertools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jiter
import numpy as np
import orjson
import prometheus_client
from aiohttp import web
from google.protobuf import json_format
from grpc import StatusCode

from ...errors import InvalidInputError
from ...runtime import host
from ...runtime.inputs import requests
from ...runtime.inputs.names import is_needed
from ...runtime.model import choose_signature
from ..garbage import without_collecting
from . import metrics
from .service import Refusal, Service, Wanted

_READING_SECONDS = 30
_MODEL = r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>\d{1,18})|/labels/(?P<label>[^/:]+))?"
_PATHS = {
    "POST": re.compile(rf"{_MODEL}:(?P<method>predict|classify|regress)", re.IGNORECASE),
    "GET": re.compile(rf"{_MODEL}(/(?P<method>metadata))?", re.IGNORECASE),
}
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.NOT_FOUND: 404,
    StatusCode.DEADLINE_EXCEEDED: 408,
    StatusCode.RESOURCE_EXHAUSTED: 413,
    StatusCode.INTERNAL: 500,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
}


class Rest:
    def __init__(self, service: Service, most_bytes: int) -> None:
        self._service, self._most_bytes = service, most_bytes
        self.workers = ThreadPoolExecutor(max(host.core_count(), 2), "rest")
        self.is_closing = False

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.method == "GET" and request.path == metrics.PATH:
            page = prometheus_client.generate_latest(self._service.metrics.registry)
            return web.Response(body=page, content_type="text/plain", charset="utf-8")
        try:
            with self._service.answering():
                status, body = 200, await self._reply(request)
        except Refusal as refusal:
            status, body = _STATUSES[refusal.code], orjson.dumps({"error": str(refusal)})
        response = web.Response(status=status, body=body, content_type="application/json")
        if self.is_closing:
            response.force_close()
        return response

    async def _reply(self, request: web.BaseRequest) -> bytes:
        match = request.method in _PATHS and _PATHS[request.method].fullmatch(request.path)
        if not match:
            message = f"Malformed request: {request.method} {request.path}"
            raise Refusal(StatusCode.INVALID_ARGUMENT, message)
        version = None if match["version"] is None else int(match["version"])
        wanted, method = Wanted(match["name"], version, match["label"]), match["method"] or "status"
        if method.lower() == "predict":
            return await self._queued(request, wanted)
        if method == "status":
            return orjson.dumps(_as_json(self._service.status(wanted)))
        if method.lower() == "metadata":
            spec, definitions = map(_as_json, self._service.metadata(wanted))
            del spec["version_label"]
            return orjson.dumps({"model_spec": spec, "metadata": {"signature_def": definitions}})
        raise Refusal(StatusCode.UNIMPLEMENTED, f"{method} is not served; use predict")

    async def _queued(self, request: web.BaseRequest, wanted: Wanted) -> bytes:
        service, start = self._service, time.perf_counter()
        if service.queue.is_full:
            service.refuse_as_full()
        service.queue.enter()
        try:
            body, loop = await self._read(request), asyncio.get_running_loop()
            reply = await loop.run_in_executor(self.workers, self._predict, wanted, body)
        finally:
            service.queue.leave()
        service.metrics.request_latency["REST"].observe((time.perf_counter() - start) * 1e6)
        return reply

    async def _read(self, request: web.BaseRequest) -> bytes:
        """The body. It may have been compressed, so its stated length is not enough to go by."""
        self._require_fits(request.content_length or 0)
        try:
            if request.content.is_eof():  # most have come whole, and need no timer
                self._require_fits(request.content.total_bytes)
                return request.content.read_nowait()
            if request.headers.get("Expect", "").lower() == "100-continue":  # as curl does
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            return await asyncio.wait_for(self._read_chunks(request), _READING_SECONDS)
        except asyncio.TimeoutError:
            message = f"the body did not arrive in {_READING_SECONDS} seconds"
            raise Refusal(StatusCode.DEADLINE_EXCEEDED, message) from None
        except (web.RequestPayloadError, ConnectionError) as error:
            raise InvalidInputError(f"cannot read the body: {error}") from None

    async def _read_chunks(self, request: web.BaseRequest) -> bytes:
        chunks = []
        async for chunk in request.content.iter_any():
            self._require_fits(request.content.total_bytes)
            chunks.append(chunk)
        return b"".join(chunks)

    def _require_fits(self, size: int) -> None:
        if size > self._most_bytes:
            message = f"the body is over --max_request_bytes, which is {self._most_bytes}"
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, message)

    @without_collecting()
    def _predict(self, wanted: Wanted, body: bytes) -> bytes:
        version, request = self._service.find(wanted), _parse(body)
        model = choose_signature(version.model, requests.signature_key(request))
        inputs = requests.request_inputs(request, model.signature)
        by_rows = requests.ROWS in request
        if not by_rows and len(inputs) > len(model.signature.whole_names):  # as Serving does
            inputs = dict(itertools.compress(inputs.items(), is_needed(model.signature, inputs)))
        return format_reply(self._service.run(model, inputs), by_rows)


def _as_json(message: Any) -> dict[str, Any]:
    """With the fields that have their defaults, an option that protobuf has renamed."""
    return json_format.MessageToDict(message, True, preserving_proto_field_name=True)


def _parse(body: bytes) -> Any:
    """Unlike most quick parsers, this takes NaN and Infinity. It refuses nesting beyond 200."""
    try:
        document = jiter.from_json(body.removeprefix(codecs.BOM_UTF8), catch_duplicate_keys=True)
    except ValueError as error:
        raise InvalidInputError(f"JSON Parse error: {error}") from None
    return requests.with_bytes(document) if b'"b64"' in body else document


def format_reply(outputs: dict[str, np.ndarray], by_rows: bool) -> bytes:
    values = {name: _for_json(name, array) for name, array in outputs.items()}
    if by_rows:
        _require_rows(outputs)
    if len(values) == 1:
        [reply] = values.values()
    elif by_rows:
        reply = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    else:
        reply = values
    key = "predictions" if by_rows else "outputs"
    return orjson.dumps({key: reply}, option=orjson.OPT_SERIALIZE_NUMPY)


def _require_rows(outputs: dict[str, np.ndarray]) -> None:
    first = next(iter(outputs.values())).shape[:1]
    for name, array in outputs.items():
        if not array.ndim or array.shape[:1] != first:
            raise InvalidInputError(
                f"output {name!r} has the shape {list(array.shape)}, so it has no row for each "
                f'instance; send "{requests.COLUMNS}" instead'
            )


def _for_json(name: str, array: np.ndarray) -> Any:
    """orjson writes an array's numbers with the fewest digits, but NaN and infinities as null."""
    if array.dtype.hasobject:
        convert: Any = requests.as_base64 if name.endswith("_bytes") else requests.json_string
    else:
        array = array.astype("float32") if array.dtype.name.endswith("float16") else array
        if np.isfinite(array).all():
            return array if array.ndim else array[()]
        convert = _spelled
    return np.fromiter(map(convert, array.flat), object, array.size).reshape(array.shape).tolist()


def _spelled(number: np.floating) -> Any:
    return number if np.isfinite(number) else orjson.Fragment(json.dumps(float(number)))
