"""TFLite builtins that have no TensorFlow twin here."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from ...errors import UnsupportedOpError
from ...ir.scalars import product, static
from ...ir.values import fields, known_shape
from ..context import Context
from ..library.arithmetic import compute
from ..library.indexing import flat_positions, gather, scatter
from ..library.shapes import window
from ..registry import converter
from ..values import Value


@converter("TFLiteEmbeddingLookupSparse", sizes=[2])
def embedding_lookup_sparse(
    c: Context,
    ids: Value,
    indices: Value,
    shape: Value,
    weights: Value,
    table: Value,
    *,
    combiner: str,
) -> Value:
    bags = c.new_shape(c.sizes(shape)[:-1])
    indices = c.with_shape(indices, [ids.shape[0], len(bags) + 1], "the indices")
    rows = flat_positions(c, window(c, indices, [0, 0], [ids.shape[0], len(bags)]), bags)
    weights = c.reshape(
        c.with_shape(weights, ids.shape, "the weights"), [*ids.shape, *[1] * (table.rank - 1)]
    )
    count = c.name_size(product(bags))
    pooled = scatter(c, compute(c, "Mul", gather(c, table, ids), weights), rows, count)
    if combiner != "SUM":
        mass = scatter(
            c, weights if combiner == "MEAN" else compute(c, "Square", weights), rows, count
        )
        pooled = compute(
            c, "DivNoNan", pooled, mass if combiner == "MEAN" else compute(c, "Sqrt", mass)
        )
    return c.reshape(pooled, [*bags, *table.shape[1:]])


@converter("TFLiteBuiltin")
def stock_builtin(
    c: Context, *operands: Value, kind: str, shapes: list[list[int]], emit: Callable[..., Any]
) -> list[Value]:
    """Left to TVM's own importer, which knows sizes only from the file. So only a batch may be
    open, and it must still be open in the result."""
    tensors, is_open = [], False
    for operand, shape in zip(operands, shapes, strict=True):
        if (
            any(static(size) is None for size in operand.shape[1:])
            or list(operand.shape[1:]) != shape[1:]
        ):
            raise UnsupportedOpError(f"{kind} with sizes other than those in the file")
        is_open |= list(operand.shape) != shape
        tensors.append(c.tensor(operand))
    try:
        results = fields(c.bb, c.bb.emit(emit(c.bb, tensors)))
    except Exception as error:  # it refuses in many ways, assertions among them
        raise UnsupportedOpError(
            f"{kind}: {str(error).strip().partition(chr(10))[0][:200]}"
        ) from None
    for result in results:
        sizes = known_shape(result.ty) if isinstance(result.ty, relax.TensorType) else None
        if sizes is None or (is_open and not c.same_shape(sizes[:1], operands[0].shape[:1])):
            raise UnsupportedOpError(f"{kind} with an open size; pin the inputs with shape=")
    return [c.adopt(result) for result in results]
