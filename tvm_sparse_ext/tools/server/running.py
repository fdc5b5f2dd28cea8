"""Starts the server, and stops it on a signal once what is in flight has been answered."""

import asyncio
import gc
import logging
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import uvloop
from aiohttp import http, web

from ...errors import Error
from .rest import Rest
from .rpc import Rpc
from .service import Service
from .versions import Versions, log

_GRACE_SECONDS, _SENDING_SECONDS = 30, 10
_OTHER_CALLS = 1024

Stop = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Settings:
    name: str
    host: str
    #: A port of 0 turns its protocol off.
    grpc_port: int
    rest_port: int
    poll_seconds: float
    most_bytes: int
    most_in_flight: int


def serve(versions: Versions, settings: Settings) -> None:
    gc.freeze()  # the libraries' objects, which would make each full collection a pause
    uvloop.run(_serve(versions, settings))


async def _serve(versions: Versions, settings: Settings) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()

    def stop() -> None:
        versions.stopping.set()
        stopped.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    # As in Serving, the ports open only after the first load, so an open one means ready.
    await asyncio.to_thread(versions.refresh)
    if versions.current is None and not stopped.is_set():
        log.warning("waiting for a numbered folder with a model that loads")
    service = Service(settings.name, versions, settings.most_in_flight)
    watcher = threading.Thread(target=versions.watch, args=[settings.poll_seconds])
    stops: list[Stop] = []
    try:
        if settings.poll_seconds > 0:
            watcher.start()
        if settings.rest_port:
            stops.append(await _start_rest(service, settings))
        if settings.grpc_port:
            stops.append(_start_grpc(service, settings))
        await stopped.wait()
        log.info("stopping")
    finally:
        versions.stopping.set()
        await asyncio.gather(*(stop() for stop in stops))


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp would log a traceback for each request that is not proper HTTP."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, http.HttpProcessingError | web.RequestPayloadError)


async def _start_rest(service: Service, settings: Settings) -> Stop:
    rest = Rest(service, settings.most_bytes)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    server = web.Server(rest.handle, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=_SENDING_SECONDS)
    await runner.setup()
    address = _address(settings.host, settings.rest_port)
    site = web.TCPSite(runner, settings.host, settings.rest_port, backlog=1024)
    try:
        await site.start()
    except OSError as error:
        raise Error(f"cannot listen on {address}: {error.strerror}") from None
    log.info("REST is at http://%s/v1/models/%s", address, settings.name)

    async def stop() -> None:
        await site.stop()
        # aiohttp's own shutdown would read no more of a body that is on its way.
        rest.is_closing, deadline = True, time.monotonic() + _GRACE_SECONDS
        while len(service.queue) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await runner.cleanup()

    return stop


def _start_grpc(service: Service, settings: Settings) -> Stop:
    options = {
        "grpc.so_reuseport": 0,  # or a second server would silently take half the requests
        "grpc.max_receive_message_length": settings.most_bytes,
    }
    server = grpc.server(
        ThreadPoolExecutor(2),  # for all but predictions
        [Rpc(service)],
        options=list(options.items()),
        maximum_concurrent_rpcs=settings.most_in_flight + _OTHER_CALLS,
    )
    address = _address(settings.host, settings.grpc_port)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise Error(f"cannot listen on {address}: it is in use, or not this machine's") from None
    server.start()
    log.info("gRPC is at %s", address)

    async def stop() -> None:
        await asyncio.to_thread(server.stop(_GRACE_SECONDS).wait)

    return stop
