"""Finds the contents of hash tables by reading their initialisers as data."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...errors import InvalidModelError, UnsupportedOpError
from ...limits import implied_elements
from ..graph import Node, Tensor, in_order, origin
from .assets import Asset, read_asset
from .graph_def import GraphReader
from .protobuf import tensorflow

Contents = Callable[[], tuple[np.ndarray, np.ndarray]]

_MUTABLE = (
    *("MutableHashTable", "MutableHashTableV2", "MutableDenseHashTableV2"),
    *("MutableHashTableOfTensors", "MutableHashTableOfTensorsV2"),
)
_TABLES = ("HashTable", "HashTableV2", *_MUTABLE)
_CHANGES = ("LookupTableInsert", "LookupTableInsertV2", "LookupTableRemoveV2")
_FROM_TENSORS = ("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
_FROM_FILE = ("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
INITIALIZERS = (*_FROM_TENSORS, *_FROM_FILE)
_WHOLE_LINE, _LINE_NUMBER = -2, -1


def _range(attrs: Mapping[str, Any], start: Any, limit: Any, delta: Any) -> np.ndarray:
    implied_elements().take(len(range(int(start), int(limit), int(delta))))
    return np.arange(start, limit, delta, dtype=attrs["Tidx"])


def _constant(attrs: Mapping[str, Any]) -> np.ndarray:
    array = attrs["value"]()
    implied_elements().take(0 if any(array.strides) else array.size)
    return array


_EVALUATED: dict[str, Callable[..., Any]] = {
    "Const": _constant,
    "Cast": lambda attrs, x: x.astype(attrs["DstT"]),
    "Size": lambda attrs, x: np.array(x.size, attrs["out_type"]),
    "Range": _range,
    "ReadVariableOp": lambda _, x: x,
}


def asset_nodes(reader: GraphReader, assets: Mapping[str, Asset]) -> dict[Node, Asset]:
    """The assets by the nodes that stand for their paths."""
    return {reader.node(name): asset for name, asset in assets.items() if reader.definition(name)}


def fill_tables(
    nodes: Iterable[Node],
    reader: GraphReader,
    roots: list[str],
    assets: Mapping[Node, Asset],
    restored: Mapping[tuple[str, str], Contents],
) -> None:
    """Gives each table among `nodes` the attribute `contents`: what initialises it, or else what
    the checkpoint has `restored` to it."""
    tables = [node for node in nodes if node.op in _TABLES and "contents" not in node.attrs]
    if not tables:
        return
    loose = [n.name for n in reader.graph_def.node if n.op in INITIALIZERS]
    steps, files = in_order(map(reader.node, [*roots, *loose])), dict(assets)
    for step in steps:  # TensorFlow 2 passes an asset's path through a variable
        if step.op == "AssignVariableOp" and (source := origin(step.inputs[1]).node) in files:
            files[origin(step.inputs[0]).node] = files[source]
    contents: dict[Any, Contents | None] = {}
    on_loading = set(in_order(map(reader.node, roots)))
    for step in steps:
        if step.op in (*INITIALIZERS, *_CHANGES) and step.inputs:
            table = origin(step.inputs[0]).node
            if step.op in _CHANGES:
                contents[identity_of(table)] = None
            elif table.op not in _MUTABLE or step in on_loading or not roots + list(restored):
                contents.setdefault(
                    identity_of(table), functools.partial(contents_of, table, step, files)
                )
    for table in tables:
        empty = functools.partial(_nothing, table) if table.op in _MUTABLE else None
        table.attrs["contents"] = contents.get(
            identity_of(table), restored.get(identity_of(table), empty)
        )


def _nothing(table: Node) -> tuple[np.ndarray, np.ndarray]:
    keys, values = (
        table.attrs[f"{part}_dtype"].replace("string", "object") for part in ("key", "value")
    )
    return np.zeros(0, keys), np.zeros([0, *(table.attrs.get("value_shape") or ())], values)


def identity_of(table: Node) -> tuple[str, str]:
    return table.attrs.get("container", ""), table.attrs.get("shared_name") or table.name


def contents_of(
    table: Node, step: Node, files: Mapping[Node, Asset]
) -> tuple[np.ndarray, np.ndarray]:
    if step.op in _FROM_TENSORS:
        return _evaluate(step.inputs[1]), _evaluate(step.inputs[2])
    path = origin(step.inputs[1]).node
    path = origin(path.inputs[0]).node if path.op == "ReadVariableOp" else path
    if path not in files:
        raise UnsupportedOpError("from a file that is not an asset of a SavedModel")
    name = files[path][1]
    lines = _lines(name, read_asset(*files[path]), step.attrs["vocab_size"])
    keys, values = (
        _column(name, lines, step.attrs[f"{part}_index"], table.attrs[f"{part}_dtype"], step.attrs)
        for part in ("key", "value")
    )
    return keys, values


def _evaluate(tensor: Tensor) -> np.ndarray:
    node = origin(tensor).node
    if node.op not in _EVALUATED:
        raise UnsupportedOpError(f"whose contents come from {node.op}")
    return np.asarray(_EVALUATED[node.op](node.attrs, *map(_evaluate, node.inputs)))


def _lines(name: str, content: bytes, count: int) -> list[bytes]:
    """The lines of a file. As in TensorFlow, carriage returns go and a byte-order mark stays."""
    lines = content.replace(b"\r", b"").split(b"\n")
    if not lines[-1]:
        lines.pop()
    if count > len(lines):
        raise InvalidModelError(f"the asset {name!r} has {len(lines)} lines, not {count}")
    lines = lines if count < 0 else lines[:count]
    if b"" in lines:
        raise InvalidModelError(f"line {lines.index(b'') + 1} of the asset {name!r} is empty")
    return lines


def _column(
    name: str, lines: list[bytes], index: int, dtype: str, attrs: Mapping[str, Any]
) -> np.ndarray:
    offset = attrs["offset"]
    if index == _LINE_NUMBER:
        return np.arange(len(lines), dtype=dtype) + offset
    delimiter = attrs["delimiter"].encode(errors="surrogateescape")
    try:
        words = lines if index == _WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
        if dtype == "string":
            return np.array(words, object)
        numbers = np.fromiter(map(float if "float" in dtype else int, words), dtype)
        # TensorFlow adds the offset to line numbers and to int32, but not to int64.
        return numbers + np.int64(offset).astype(dtype) if dtype == "int32" else numbers
    except (IndexError, ValueError, OverflowError):
        raise InvalidModelError(
            f"a line of the asset {name!r} has no {dtype} in column {index}"
        ) from None


def live_contents(handle: Any) -> tuple[np.ndarray, np.ndarray]:
    """What a table that a concrete function has captured holds now. Its dtypes are not recorded."""
    tf = tensorflow()
    for keys in (tf.string, tf.int64, tf.int32):
        for values in (tf.int64, tf.string, tf.int32, tf.float32, tf.float64, tf.bool):
            try:  # a lookup checks the dtypes, and an export aborts on wrong ones
                tf.raw_ops.LookupTableFindV2(
                    table_handle=handle,
                    keys=tf.zeros([0], keys),
                    default_value=tf.zeros([], values),
                )
            except tf.errors.OpError:
                continue
            held = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
            return held[0].numpy(), held[1].numpy()
    raise UnsupportedOpError("that is an unknown kind of resource")
