"""Finds each variable's value by reading the model's restore operation as data."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InvalidModelError
from ..graph import Node, Tensor, in_order, origin
from .graph_def import VARIABLE_OPS, GraphReader, Loader
from .protobuf import tensorflow


def variable_loaders(meta_graph: Any, folder: Path) -> dict[str, Loader]:
    """How to load each variable, by node name. This works for every version of the format."""
    restore = meta_graph.saver_def.restore_op_name
    if not restore:
        return {}
    checkpoint = _Checkpoint(folder / "variables" / "variables")
    loaders: dict[str, Loader] = {}
    for node in in_order([GraphReader(meta_graph.graph_def).node(restore)]):
        if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
            variable, source = (origin(tensor) for tensor in node.inputs)
            if variable.node.op in VARIABLE_OPS and source.node.op == "RestoreV2":
                loaders[variable.node.name] = functools.partial(checkpoint.restore, source)
    return loaders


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

    def restore(self, source: Tensor) -> np.ndarray:
        key, part = _text(source.node, 1, source.port), _text(source.node, 2, source.port)
        try:
            whole = self._reader.get_tensor(key)
        except (tensorflow().errors.OpError, IndexError, RuntimeError, ValueError) as error:
            reason = str(getattr(error, "message", error)).splitlines()[0]
            raise InvalidModelError(
                f"cannot read the variable {key!r} from {self._prefix.parent}: {reason!r}"
            ) from None
        array = np.asarray(whole, object if isinstance(whole, bytes) else None)
        return array[_slices(part)] if part else array


def _slices(part: str) -> tuple[slice, ...]:
    """The piece of a partitioned variable that `10 4 0,5:-` describes."""
    ranges = [[] if axis == "-" else axis.split(",") for axis in part.split()[-1].split(":")]
    return tuple(slice(int(r[0]), int(r[0]) + int(r[1])) if r else slice(None) for r in ranges)
