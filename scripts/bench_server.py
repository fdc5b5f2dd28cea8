"""Times `tvm-sparse serve` on loopback, beside the same server calling TensorFlow.

The clients are tasks of this process, which shares the machine's cores with the server. Each sends
its next request as soon as it has a reply.
"""

import asyncio
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import grpc
import numpy as np
import recorded_models
import tensorflow as tf
import uvloop
from bench_support import print_table
from tensorflow_serving.apis import predict_pb2

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.any_rank import plain_inputs
from tvm_sparse_ext.runtime.inputs.requests import as_base64
from tvm_sparse_ext.tools.reference import reference_model
from tvm_sparse_ext.tools.server import running, versions
from tvm_sparse_ext.tools.server.metrics import PATH

CELLS = [
    *(("deepctr_deepfm", "gRPC", rows, (1, 16, 64)) for rows in (512, 1)),
    *(("deepctr_deepfm", "REST", rows, (1, 16, 64)) for rows in (512, 1)),
    *((name, "gRPC", 128, (16,)) for name in ("estimator_wide_deep", "deepctr_din")),
    ("estimator_wide_deep", "REST", 128, (16,)),
]
ROUNDS, SECONDS = 3, 0.7


class InTensorFlow(tse.Model):
    def __init__(self, compiled, source):
        super().__init__(compiled._artefact)
        self._reference = reference_model(source, self.signature)

    def __call__(self, inputs):
        is_plain = type(next(iter(inputs.values()))) is np.ndarray
        return self._reference(inputs if is_plain else plain_inputs(self.signature, inputs))


def serve_tensorflow(base, source, port, rest_port):
    kept = versions.Versions(Path(base), lambda folder, _: InTensorFlow(tse.load(folder), source))
    running.serve(
        kept, running.Settings("m", "127.0.0.1", int(port), int(rest_port), 1, 1 << 25, 256)
    )


@contextmanager
def server(base, source=None):
    """Gives its ports. With a source it runs that in TensorFlow."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    flags = f"--model_base_path={base}", f"--port={ports[0]}", f"--rest_api_port={ports[1]}"
    command = ["-m", "tvm_sparse_ext", "serve", "--model_name=m", *flags]
    if source:
        command = [__file__, "tensorflow", base, source, *map(str, ports)]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_open(ports[0]):
                time.sleep(0.05)
            yield ports
        finally:
            process.terminate()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def body(protocol, inputs):
    """As Serving's own client writes it, or in rows."""
    if protocol == "REST":
        rows = zip(*(array.tolist() for array in inputs.values()), strict=True)
        instances = [dict(zip(inputs, row, strict=True)) for row in rows]
        return json.dumps({"instances": instances}, default=as_base64).encode()
    tensors = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
    return predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs=tensors).SerializeToString()


async def load(ports, protocol, bodies, clients, goes_on):
    """The seconds of each request and of them all, and the server's metrics before and after."""
    url, durations, turns = f"http://127.0.0.1:{ports[1]}", [], itertools.cycle(bodies)

    async def post(data):
        async with session.post(f"{url}/v1/models/m:predict", data=data) as response:
            response.raise_for_status()
            await response.read()

    async def client():
        while goes_on(len(durations), (sent := time.perf_counter()) - start):
            await call(next(turns))
            durations.append(time.perf_counter() - sent)

    async def metrics():
        async with session.get(url + PATH) as response:
            samples = re.findall(r"^([\w:]+)\S* (\S+)$", await response.text(), re.MULTILINE)
        return {name.rpartition(":")[2]: float(value) for name, value in samples}

    channel = grpc.aio.insecure_channel(f"127.0.0.1:{ports[0]}", [("grpc.enable_http_proxy", 0)])
    async with channel, aiohttp.ClientSession() as session:
        predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        call = post if protocol == "REST" else predict
        await asyncio.gather(*(call(next(turns)) for _ in range(max(clients, 8))))
        before, start = await metrics(), time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return durations, time.perf_counter() - start, before, await metrics()


def prepared(name, folder):
    source, case = recorded_models.read(Path(os.environ[recorded_models.VARIABLE], "zoo", name))
    if not (folder / name).exists():
        tse.compile(source).save(folder / name / "1")
    return folder / name, source, recorded_models.sampler(case)


async def speed_rows(name, protocol, rows, client_counts, folder):
    (base, source, draw), lines = prepared(name, folder), []
    bodies = [body(protocol, draw(rows, seed)) for seed in range(8)]
    with server(base) as ours, server(base, source) as theirs:
        for clients in client_counts:
            runs = {ours: [], theirs: []}
            for ports in [ours, theirs] * ROUNDS:
                await asyncio.sleep(0.15)
                runs[ports].append(
                    await load(ports, protocol, bodies, clients, lambda _, t: t < SECONDS)
                )
            cells, rates = [], []
            for results in runs.values():
                durations = np.concatenate([result[0] for result in results])
                rates.append(len(durations) / sum(result[1] for result in results))
                cells += [
                    f"{rates[-1]:,.0f}",
                    *(f"{x * 1e3:.2f}" for x in np.percentile(durations, [50, 99])),
                ]
            inside = sum(
                b["runtime_latency_sum"] - a["runtime_latency_sum"] for *_, a, b in runs[ours]
            )
            share = inside / 1e6 / sum(sum(result[0]) for result in runs[ours])
            ending = f"{rates[0] / rates[1]:.1f}x", f"{share:.0%}" if clients == 1 else ""
            lines.append([name, protocol, str(rows), str(clients), *cells, *ending])
    return lines


async def memory_rows(folder):
    """A new version arrives with each 5,000 requests, and none may fail."""
    (base, _, draw), lines = prepared("deepctr_deepfm", folder), []
    with server(base) as ports:
        for number in range(2, 22):
            protocol = "REST" if number % 2 else "gRPC"
            bodies = [body(protocol, draw(32, seed)) for seed in range(8)]
            shutil.copytree(base / "1", base / str(number))
            *_, after = await load(ports, protocol, bodies, 16, lambda count, _: count < 5000)
            if number in (3, 6, 11, 16, 21):
                size = f"{after['process_resident_memory_bytes'] / 2**20:.0f} MiB"
                lines.append(
                    [f"{(number - 1) * 5000:,}", f"{after['tvm_sparse_version']:.0f}", size]
                )
    return lines


def main():
    if recorded_models.VARIABLE not in os.environ:
        return print(f"set {recorded_models.VARIABLE} to time the server")
    chosen = CELLS[: int(sys.argv[1])] if sys.argv[1:] else CELLS
    with (
        tempfile.TemporaryDirectory() as name,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        figures = ["requests a second", "p50, ms", "p99, ms"]
        header = ["model", "protocol", "rows", "clients", *figures, "with TensorFlow", *figures[1:]]
        lines = (x for cell in chosen for x in runner.run(speed_rows(*cell, Path(name))))
        print_table("The server", [*header, "ratio", "the model's share"], lines)
        if chosen is CELLS:
            lines = runner.run(memory_rows(Path(name)))
            print_table("The server's memory", ["requests", "version", "resident"], lines)


if __name__ == "__main__":
    serve_tensorflow(*sys.argv[2:]) if sys.argv[1:2] == ["tensorflow"] else main()
