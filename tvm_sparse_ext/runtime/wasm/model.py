"""A wasm model, which Python calls in a process of Node's."""

import json
import os
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import Error, InvalidInputError, InvalidModelError
from .. import strings
from ..artefact import Artefact
from ..inputs.arrays import as_arguments
from ..inputs.names import flatten, merge
from ..model import Model
from ..signature import TensorSpec, numpy_dtype

_ERRORS = {kind.__name__: kind for kind in (InvalidInputError, InvalidModelError)}


def _sent_as(dtype: str) -> str:
    """JavaScript has 16-bit floats as float32."""
    return "float32" if dtype.endswith("float16") else dtype


class _Node:
    """Speaks to `bridge.mjs`. A message is a line of JSON, and then the bytes that it counts."""

    def __init__(self, folder: str) -> None:
        if (node := shutil.which("node")) is None:
            raise Error("the model is for wasm, so running it from here needs Node.js")
        self.owner = os.getpid()
        self._process = process = subprocess.Popen(
            [node, Path(__file__).with_name("bridge.mjs"), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        weakref.finalize(self, _end, process, self.owner)
        self._receive()

    def ask(self, header: Any, arrays: list[np.ndarray]) -> tuple[Any, list[bytearray]]:
        pipe: Any = self._process.stdin
        with suppress(BrokenPipeError):  # which the reply then shows
            pipe.write(json.dumps([header, [x.nbytes for x in arrays]]).encode() + b"\n")
            pipe.writelines(x.tobytes() for x in arrays)
            pipe.flush()
        return self._receive()

    def _receive(self) -> tuple[Any, list[bytearray]]:
        pipe: Any = self._process.stdout
        header, sizes = json.loads(pipe.readline() or "[null, []]")
        parts = [bytearray(pipe.read(size)) for size in sizes]
        if header is None or list(map(len, parts)) != sizes:
            raise Error(f"Node ended with the status {self._process.wait()}")
        if "error" in header:
            raise _ERRORS.get(header["error"], Error)(header["message"])
        return header, parts


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.communicate()


class WasmModel(Model):
    """A model for checking and scoring, which sends one call at a time through a pipe."""

    def __init__(self, artefact: Artefact, threads: int | None = None, device: int = 0) -> None:
        super().__init__(artefact, threads, device)
        self._node: _Node | None = None
        self._lock = threading.RLock()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        signature = self.signature
        flat = flatten(signature, merge(signature, {} if inputs is None else inputs, named))
        reply, parts = self._ask(flat, 0)
        rest = iter(parts)
        return {x.name: _output(x, reply["shapes"][x.name], rest) for x in signature.outputs}

    def durations(self, inputs: Mapping[str, Any], seconds: float) -> list[float]:
        """Of calls that JavaScript makes for about this long, on flat inputs."""
        return self._ask(inputs, seconds)[0]["durations"]

    def _ask(self, flat: Mapping[str, Any], seconds: float) -> tuple[Any, list[bytearray]]:
        shapes, arrays = [], []
        for spec in self.signature.used_inputs:
            first, *text = as_arguments(spec, flat[spec.name])
            shapes.append([spec.name, _sent_as(spec.dtype), first.shape])
            arrays += [first, *text] if text else [first.astype(_sent_as(spec.dtype), copy=False)]
        with self._lock:
            self._start()
            assert self._node is not None
            try:
                return self._node.ask({"inputs": shapes, "seconds": seconds}, arrays)
            except (InvalidInputError, InvalidModelError):
                raise
            except BaseException:  # such as Ctrl-C, after which the next call would get this reply
                self._node = None
                raise

    def _start(self) -> None:
        with self._lock:
            if self._node is None or self._node.owner != os.getpid():
                with tempfile.TemporaryDirectory(prefix="tvm-sparse-") as folder:
                    self.save(folder)
                    self._node = _Node(folder)


def _output(spec: TensorSpec, shape: list[int], parts: Any) -> np.ndarray:
    if spec.dtype == "string":
        ends = np.frombuffer(next(parts), "int64").reshape(shape)
        return strings.unpack(ends, np.frombuffer(next(parts), "uint8"))
    array = np.frombuffer(next(parts), _sent_as(spec.dtype)).reshape(shape)
    return array.astype(numpy_dtype(spec.dtype), copy=False)
