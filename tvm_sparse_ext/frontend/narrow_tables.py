"""Keeps a table as narrow as the model stores it, by widening the rows that are looked up and not
the whole of it."""

import functools

import numpy as np

from .graph import Graph, Node, Tensor, constant_node, with_nested

_PASS_ON = ("Identity", "ReadVariableOp")
_ARITHMETIC = ("Add", "AddV2", "Sub", "Mul", "RealDiv")
_LONGEST_CHAIN = 8


def widen_after_gathering(graph: Graph) -> None:
    """Turns `gather(cast(table) * scale)` into `cast(gather(table)) * scale`, in place."""
    for node in with_nested(tensor.node for tensor in graph.outputs.values()):
        if _takes_rows(node) and (rows := _Lookup(node).of(node.inputs[0], _LONGEST_CHAIN)):
            node.op, node.inputs, node.attrs, node.stated = "Identity", [rows], {}, frozenset()


def _takes_rows(node: Node) -> bool:
    if node.op not in ("Gather", "GatherV2") or node.attrs.get("batch_dims") or not node.inputs[1:]:
        return False
    axes = [_array(axis) for axis in node.inputs[2:]]
    return all(axis is not None and axis.size == 1 and not axis.any() for axis in axes)


def _array(tensor: Tensor) -> np.ndarray | None:
    node = tensor.node
    while node.op in _PASS_ON and len(node.inputs) == 1:
        node = node.inputs[0].node
    if node.op != "Const":
        return None
    node.attrs["value"] = functools.cache(node.attrs["value"])  # a variable is read just once
    return node.attrs["value"]()


class _Lookup:
    """Writes one gather again, before the operators that widen its table."""

    def __init__(self, gather: Node) -> None:
        self._gather = gather
        self._shape: tuple[int, ...] = ()

    def of(self, table: Tensor, depth: int) -> Tensor | None:
        """The rows of a table that is made of a narrow constant, else None."""
        node = table.node
        if not depth or not node.inputs:
            return None
        if node.op == "TFLiteDequantize":
            rows = self._widened(node)
            if rows is None:
                return None
            for op, name in (("Sub", "zero_point"), ("Mul", "scale")):
                operand = self._operand(constant_node(node.attrs[name], "float32"))
                if operand is None:
                    return None
                rows = Node(node.name, op, [rows, operand])[0]
            return rows
        is_cast = node.op == "Cast" and node.attrs["DstT"] == "float32"
        if is_cast and (rows := self._widened(node)):
            return rows
        if not is_cast and node.op not in ("Identity", *_ARITHMETIC):
            return None
        for place, source in enumerate(node.inputs):
            if rows := self.of(source, depth - 1):
                inputs = [
                    rows if i == place else self._operand(x) for i, x in enumerate(node.inputs)
                ]
                if None not in inputs:
                    return Node(
                        node.name,
                        node.op,
                        list(filter(None, inputs)),
                        node.attrs,
                        node.controls,
                        node.stated,
                    )[0]
        return None

    def _widened(self, node: Node) -> Tensor | None:
        array = _array(node.inputs[0])
        if array is None or array.ndim < 2 or array.itemsize >= 4:
            return None
        self._shape = array.shape
        rows = self._rows(node.inputs[0])
        return Node(node.name, "Cast", [rows], {"DstT": "float32"}, node.controls)[0]

    def _rows(self, table: Tensor) -> Tensor:
        own = self._gather
        return Node(own.name, own.op, [table, *own.inputs[1:]], own.attrs, [], own.stated)[0]

    def _operand(self, tensor: Tensor) -> Tensor | None:
        """What stands beside the rows where this constant stood beside the table."""
        array, shape = _array(tensor), self._shape
        if array is None or array.ndim > len(shape):
            return None
        if any(
            own not in (1, size) for own, size in zip(array.shape[::-1], shape[::-1], strict=False)
        ):
            return None
        if array.ndim < len(shape):
            return tensor
        return self._rows(tensor) if len(array) == shape[0] else constant_node(array[0])
