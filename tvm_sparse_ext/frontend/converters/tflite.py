"""TFLite builtins that have no TensorFlow twin here."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import all_of, as_expr, clamp, product, static
from ...ir.values import fields, known_shape
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, compute, select_v2
from ..library.indexing import flat_positions, gather, scatter
from ..library.shapes import insert_axis, iota, window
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
    """A builtin that is left to TVM's own importer. That knows sizes only from the file, so only
    a batch may be open, and it must still be open in the result."""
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
        first_line = str(error).strip().partition("\n")[0]
        raise UnsupportedOpError(f"{kind}: {first_line[:200]}") from None
    for result in results:
        sizes = known_shape(result.ty) if isinstance(result.ty, relax.TensorType) else None
        if sizes is None or (is_open and not c.same_shape(sizes[:1], operands[0].shape[:1])):
            raise UnsupportedOpError(f"{kind} with an open size; pin the inputs with shape=")
    return [c.adopt(result) for result in results]


@converter("TFLiteDepthwiseFilters")
def depthwise_filters(c: Context, filters: Value, x: Value) -> Value:
    """The filters in TensorFlow's shape. TFLite keeps the channels and their copies on one axis."""
    _, height, width, count = filters.shape
    if (channels := static(x.shape[-1])) is None:
        raise UnsupportedOpError("on channels that are known only at run time")
    expect(channels > 0 and count % channels == 0, "the channels do not fit the filters")
    return c.reshape(filters, [height, width, channels, count // channels])


@converter("TFLiteUpdateSlice", sizes=[2])
def update_slice(c: Context, x: Value, part: Value, starts: Value) -> Value:
    """`x` with a part written over it. The starts are moved as far as it takes for that to fit."""
    room = [whole - own for whole, own in zip(x.shape, part.shape, strict=True)]
    c.require(all_of(*(as_expr(n) >= 0 for n in room)), ["the update is larger than the tensor"])
    begin = [c.simplify(clamp(start, 0, n)) for start, n in zip(c.sizes(starts), room, strict=True)]
    if x.rank and c.same_shape(x.shape[1:], part.shape[1:]):
        return c.apply(op.write_rows, x, x.shape[0], begin[0], part)
    ones = c.broadcast_to(c.scalar(True, "bool"), part.shape)
    is_new, new = (
        c.apply(op.pad, own, begin, x.shape, c.scalar(0, own.dtype)) for own in (ones, part)
    )
    return select_v2(c, is_new, new, x)


@converter("TFLiteSortedLookup", moves=slice(1))
def sorted_lookup(c: Context, wanted: Value, keys: Value, rows: Value) -> list[Value]:
    """The row of each key, or zeros, and whether it was found."""
    below = (
        c.apply(op.search_sorted, insert_axis(c, keys, 0), insert_axis(c, wanted, 0), right)
        for right in (False, True)
    )
    first, end = (Term(c, c.reshape(own, wanted.shape)) for own in below)
    found = c.apply(op.pick, rows, first.where(first < end, -1).value, c.scalar(0, rows.dtype))
    return [found, (first < end).cast("uint8").value]


@converter("TFLiteResizeNearest", sizes=[1])
def resize_nearest(
    c: Context, x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    for axis, count in enumerate(c.new_shape(c.sizes(size)), 1):
        own = x.shape[axis]
        ends = c.simplify(all_of(bool(align_corners), as_expr(count) > 1).astype("int64"))
        extent = Term(c, Value.of_elements(c.simplify(own - ends), "int64")).cast("float32")
        scale = extent / (count - ends)
        places = (Term(c, iota(c, count)).cast("float32") + 0.5 * half_pixel_centers) * scale
        places = places.round() if align_corners else places.apply("Floor")
        x = gather(c, x, places.cast("int64").clip(0, as_expr(own) - 1).value, axis)
    return x
