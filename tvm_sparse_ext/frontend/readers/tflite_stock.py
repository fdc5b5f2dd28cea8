"""The few image operators that are left to TVM's own importer, one at a time.

That importer checks no index and overlooks some options, so it gets only operators that take no
index, and that the tests compare with TFLite.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm.relax.frontend.tflite import tflite_frontend as stock

from .tflite_tensors import buffer_bytes, items

LEFT_TO_TVM = (
    "CONV_3D DEPTH_TO_SPACE LOCAL_RESPONSE_NORMALIZATION RESIZE_BILINEAR SPACE_TO_DEPTH".split()
)


class _Overlay:
    """A table of the file, with some of its fields replaced."""

    def __init__(self, table: Any, **fields: Callable[..., Any]) -> None:
        vars(self).update(fields, _table=table)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


def stock_attributes(
    model: Any, subgraph: Any, operator: Any, kind: str, fed: list[int]
) -> dict[str, Any]:
    """The attributes of a `TFLiteBuiltin` node on the `fed` tensors. TVM reads other operands."""

    def buffer(number: int) -> Any:  # TVM does not look for one after the flatbuffer
        data = np.frombuffer(buffer_bytes(model, number), np.uint8)
        return _Overlay(
            model.Buffers(number), DataAsNumpy=lambda: data, DataLength=lambda: data.size
        )

    def emit(bb: Any, tensors: list[Any]) -> Any:
        table = stock.ExprTable()
        for index, tensor in zip(fed, tensors, strict=True):
            table.set_expr(stock.get_tensor_name(subgraph, index), tensor)
        alone = _Overlay(subgraph, Operators=lambda _: operator, OperatorsLength=lambda: 1)
        converter = stock.OperatorConverter(_Overlay(model, Buffers=buffer), alone, table, bb)
        converter.check_unsupported_ops()
        return converter.convert_map[converter.get_op_code_str(operator)](op=operator)

    return {
        "kind": kind,
        "shapes": [items(subgraph.Tensors(i), "Shape") for i in fed],
        "emit": emit,
    }
