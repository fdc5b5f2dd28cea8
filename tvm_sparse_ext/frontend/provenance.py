"""Notes what a module was imported from: see `runtime.provenance`."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import xxhash

from ..runtime.artefact import bytes_of
from ..runtime.provenance import ATTRIBUTE, Provenance
from .graph import Graph, Node, Tensor, origin, with_nested
from .readers.assets import is_own_asset
from .readers.files import saved_model_folder
from .readers.saved_model import model_file

_LEAST_ELEMENTS = 8  # a smaller constant is mostly a shape or an axis
_CHUNK_BYTES = 1 << 20
_LOADERS = ("value", "contents")


def fingerprint(source: Any) -> str | None:
    """A hash of a model's files, wherever they lie. Of a checkpoint it covers the index, which has
    a checksum of each variable. A model that is only in memory has none."""
    if isinstance(source, bytes | bytearray | memoryview):
        return hashlib.sha256(source).hexdigest()
    if not isinstance(source, str | os.PathLike):
        return None
    digest = hashlib.sha256()
    for path in filter(Path.is_file, _files_of(Path(source))):
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def _files_of(path: Path) -> list[Path]:
    if (folder := saved_model_folder(path)) is None:
        return [path]
    graph = model_file(folder)
    assets = (x for x in (graph.parent / "assets").rglob("*") if is_own_asset(graph.parent, x))
    return [graph, graph.parent / "variables/variables.index", *sorted(assets)]


def _pieces(array: np.ndarray) -> Iterator[Any]:
    yield f"{array.dtype}{array.shape}".encode()
    if array.size and not any(array.strides):  # one value that stands for all
        array = np.array(array.flat[0], array.dtype)
    if array.dtype == object:
        yield repr(array.tolist()).encode()
    else:
        yield bytes_of(np.ascontiguousarray(array))


class Recorder:
    """Takes the checksum of each variable and table of a graph as the converters load it."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = with_nested(tensor.node for tensor in graph.outputs.values())
        self._checksums: dict[Node, str] = {}
        # Nodes that share a loader must go on doing so, as converters share values by that.
        wrappers: dict[Any, Any] = {}
        self._users: dict[Any, list[Node]] = {}
        for node in self._nodes:
            for key in _LOADERS:
                if callable(load := node.attrs.get(key)):
                    self._users.setdefault(load, []).append(node)
                    node.attrs[key] = wrappers.setdefault(load, self._recording(load))

    def _recording(self, load: Callable[[], Any]) -> Callable[[], Any]:
        def record() -> Any:
            loaded, nodes = load(), self._users[load]
            arrays = loaded if isinstance(loaded, tuple) else [loaded]
            is_small = len(arrays) == 1 and loaded.size < _LEAST_ELEMENTS
            if nodes[0] not in self._checksums and (nodes[0].is_variable or not is_small):
                digest = xxhash.xxh3_64()
                for piece in (piece for array in arrays for piece in _pieces(array)):
                    digest.update(piece)
                self._checksums.update(dict.fromkeys(nodes, digest.hexdigest()))
            return loaded

        return record

    def constants(self) -> dict[str, str]:
        readers: dict[str, str] = {}
        for node in self._nodes:
            if node.op not in ("Identity", "IdentityN", "ReadVariableOp"):
                for source in (_source_of(tensor) for tensor in node.inputs):
                    if source in self._checksums:
                        readers.setdefault(self._checksums[source], repr(node))
        return readers


def _source_of(tensor: Tensor) -> Node:
    node = origin(tensor).node
    return origin(node.inputs[0]).node if node.op == "ReadVariableOp" and node.inputs else node


def provenance_of(mod: tvm.IRModule) -> Provenance:
    attrs = mod["main"].attrs
    return Provenance(**json.loads(str(attrs[ATTRIBUTE]))) if ATTRIBUTE in attrs else Provenance()


def with_provenance(mod: tvm.IRModule, **fields: Any) -> tvm.IRModule:
    record = dataclasses.asdict(dataclasses.replace(provenance_of(mod), **fields))
    mod["main"] = mod["main"].with_attr(ATTRIBUTE, json.dumps(record))
    return mod
