"""Starts the server, and stops it on a signal once what is in flight has been answered."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc
import uvloop
from aiohttp import web

from ...errors import Error
from .rest import Rest
from .rpc import Rpc
from .service import Service
from .versions import Versions, log

_GRACE_SECONDS = 30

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
            stops.append(await _start_grpc(service, settings))
        await stopped.wait()
        log.info("stopping")
    finally:
        versions.stopping.set()
        await asyncio.gather(*(stop() for stop in stops))
        service.close()


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _start_rest(service: Service, settings: Settings) -> Stop:
    server = web.Server(Rest(service, settings.most_bytes).handle, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=_GRACE_SECONDS)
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
        await service.drained(_GRACE_SECONDS)
        await runner.cleanup()

    return stop


async def _start_grpc(service: Service, settings: Settings) -> Stop:
    options = {
        "grpc.so_reuseport": 0,  # or a second server would silently take half the requests
        "grpc.max_receive_message_length": settings.most_bytes,
    }
    server = grpc.aio.server(handlers=Rpc(service).handlers(), options=list(options.items()))
    address = _address(settings.host, settings.grpc_port)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise Error(f"cannot listen on {address}: it is in use, or not this machine's") from None
    await server.start()
    log.info("gRPC is at %s", address)
    return lambda: server.stop(_GRACE_SECONDS)
