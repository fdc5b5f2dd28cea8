"""Finds each variable and mutable table by reading the model's restore operation as data."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InvalidModelError
from ...ir.large_arrays import is_too_large
from ..graph import Node, Tensor, in_order, origin
from .graph_def import VARIABLE_OPS, GraphReader, Loader
from .large_variables import read_in_chunks
from .protobuf import tensorflow
from .tables import INITIALIZERS, Contents, identity_of


def restored_values(meta_graph: Any, folder: Path) -> tuple[dict[str, Loader], dict[Any, Contents]]:
    """How to load each variable, by node name, and each mutable table, by its identity. This
    works for every version of the format."""
    restore = meta_graph.saver_def.restore_op_name
    checkpoint = _Checkpoint(folder / "variables" / "variables")
    variables: dict[str, Loader] = {}
    tables: dict[Any, Contents] = {}
    for node in in_order([GraphReader(meta_graph.graph_def).node(restore)] if restore else []):
        sources = [origin(tensor) for tensor in node.inputs]
        if len(sources) < 2 or any(source.node.op != "RestoreV2" for source in sources[1:]):
            continue
        target = sources[0].node
        if node.op in ("Assign", "AssignVariableOp") and target.op in VARIABLE_OPS:
            variables[target.name] = functools.partial(checkpoint.restore, sources[1])
        elif node.op in INITIALIZERS:
            tables[identity_of(target)] = functools.partial(checkpoint.restore_pair, *sources[1:])
    return variables, tables


def _text(node: Node, operand: int, position: int) -> str:
    return origin(node.inputs[operand]).node.attrs["value"]().flat[position].decode()


class _Checkpoint:
    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix

    @functools.cached_property
    def _reader(self) -> Any:
        return tensorflow("python.training.py_checkpoint_reader").NewCheckpointReader(
            str(self._prefix.absolute())  # so that no name is taken for a URL
        )

    @functools.cached_property
    def _types(self) -> tuple[dict[str, list[int]], dict[str, Any]]:
        return self._reader.get_variable_to_shape_map(), self._reader.get_variable_to_dtype_map()

    def _read(self, key: str) -> Any:
        shapes, dtypes = self._types
        if key in shapes and dtypes[key].is_numeric:
            dtype = np.dtype(dtypes[key].as_numpy_dtype)
            if is_too_large(math.prod(shapes[key]) * dtype.itemsize):
                if (array := read_in_chunks(self._prefix, key, dtype)) is not None:
                    return array
        return self._reader.get_tensor(key)

    def restore_pair(self, keys: Tensor, values: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return self.restore(keys), self.restore(values)

    def restore(self, source: Tensor) -> np.ndarray:
        key, part = _text(source.node, 1, source.port), _text(source.node, 2, source.port)
        try:
            whole = self._read(key)
        except (
            tensorflow().errors.OpError,
            LookupError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            reason = str(getattr(error, "message", error)).splitlines()[0]
            raise InvalidModelError(
                f"cannot read the variable {key!r} from {self._prefix.parent}: {reason!r}"
            ) from None
        array = np.asarray(whole, object if isinstance(whole, bytes) else None)
        return array[_slices(part)] if part else array


def _slices(part: str) -> tuple[slice, ...]:
    """The piece of a partitioned variable that `10 4 0,5:-` describes."""
    slices = []
    for axis in part.split()[-1].split(":"):
        if axis == "-":
            slices.append(slice(None))
        else:
            numbers = axis.split(",")
            start, length = int(numbers[0]), int(numbers[1])
            slices.append(slice(start, start + length))
    return tuple(slices)
