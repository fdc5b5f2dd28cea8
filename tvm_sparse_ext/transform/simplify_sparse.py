"""Small rewrites that remove work from sparse graphs, whether or not a lookup then fuses."""

import tvm
from tvm import relax, tirx

from .. import op
from ..ir.scalars import Expr, dtype_of, is_float, product, same_shape, static
from ..ir.values import attributes_of, is_constant, shape_expr, shape_of
from ..kernels.language.memory import byte_count
from ..op.checks import CHECK_ALL, equal_shapes
from ..op.dense import REDUCE
from ..op.indexing import GATHER, GATHER_ND
from ..op.reshape import SPARSE_RESHAPE, reshape_requirements
from ..op.segment import SEGMENT_COUNT, SEGMENT_REDUCE
from ..op.selection import NONZERO, UNIQUE
from . import matching
from .rewriting import Block, block_pass


def SimplifySparse() -> tvm.transform.Pass:
    """Removes identity reshapes, a `unique` that only serves a gather, and needless filters.

    Before::

        indices, _ = sparse_reshape(given, [b, w], [b, w])
        distinct, place = unique(ids)
        rows = clip_by_norm(gather(table, distinct))
        y = gather(rows, place)

    After, where `FoldConstants` then clips the table once::

        indices = given
        y = gather(clip_by_norm(table), ids)
    """
    rules = (
        _drop_identity_reshape,
        _recognize_safe_division,
        _hoist_into_table,
        _drop_unique,
        _drop_all_before_check,
        _check_before_filtering,
        _count_segments_in_place,
    )
    return block_pass("SimplifySparse", lambda block: block.apply(*rules))


def _drop_identity_reshape(block: Block, value: Expr) -> Expr | None:
    call = block.member(value, SPARSE_RESHAPE, 0)
    if call is None or not all(isinstance(x, relax.ShapeExpr) for x in call.args[1:]):
        return None
    indices, old, new = call.args[0], shape_of(call.args[1]), shape_of(call.args[2])
    if not same_shape(old, new) or not same_shape(shape_of(indices), shape_of(value)):
        return None
    block.require(reshape_requirements(shape_of(indices), old), attributes_of(call).get("node", ""))
    return indices


def _recognize_safe_division(block: Block, value: Expr) -> Expr | None:
    """`where(y == 0, 0, x / y)`, which is how TFLite writes DivNoNan."""
    where = block.call(value, "where")
    if where is None or matching.uniform(block, where.args[1]) != 0:
        return None
    test, divide = block.call(where.args[0], "equal"), block.call(where.args[2], "divide")
    if test is None or divide is None or matching.uniform(block, test.args[1]) != 0:
        return None
    fits = is_float(dtype_of(value)) and same_shape(shape_of(divide), shape_of(value))
    if not fits or not block.same(test.args[0], divide.args[1]):
        return None
    return op.elementwise(*divide.args, function="divide_no_nan")


def _hoist_into_table(block: Block, value: Expr) -> Expr | None:
    """A row-wise function of rows of a constant table, such as `max_norm`, moves to the table."""
    if not (GATHER.matches(value) or SEGMENT_REDUCE.matches(value)):
        return None

    def is_table_rows(tensor: Expr) -> bool:
        gather = matching.row_gather(block, tensor)
        return gather is not None and is_constant(block.origin(gather.args[0]))

    data = value.args[0]
    if is_table_rows(data) or not isinstance(shape_of(data)[0], tirx.Var):
        return None
    rows = matching.rowwise_source(block, data, is_table_rows)
    if rows is None or not all(map(static, [*shape_of(data)[1:], *shape_of(rows)[1:]])):
        return None
    gather = block.definition(rows)
    new_bytes, old_bytes = (byte_count(shape_of(x)[1:], dtype_of(x)) for x in (data, rows))
    if new_bytes > old_bytes:
        return None  # the table would grow
    table = matching.recompute(block, data, rows, gather.args[0])
    picked = block.emit(relax.Call(gather.op, [table, gather.args[1]], gather.attrs))
    return relax.Call(value.op, [picked, *value.args[1:]], value.attrs)


def _drop_unique(block: Block, value: Expr) -> Expr | None:
    """`table[distinct][place]` is `table[ids]`, also when a segment reduction does the second."""
    indexed = SEGMENT_REDUCE.matches(value) and len(value.args) == 4
    if not indexed and matching.row_gather(block, value) is None:
        return None
    inner = matching.row_gather(block, value.args[0])
    unique = block.member(value.args[-1], UNIQUE, 1)
    if inner is None or unique is None:
        return None
    distinct = block.member(inner.args[1], UNIQUE, 0)
    if distinct is None or not distinct.same_as(unique):
        return None
    direct = relax.Call(inner.op, [inner.args[0], unique.args[0]], inner.attrs)
    if not indexed:
        return direct
    node = attributes_of(value).get("node", "")
    block.require(
        [equal_shapes("segment_ids", shape_of(value.args[1]), shape_of(value.args[3]))], node
    )
    return relax.Call(value.op, [block.emit(direct), *value.args[1:3]], value.attrs)


def _drop_all_before_check(block: Block, value: Expr) -> Expr | None:
    inner = block.call(value.args[0], REDUCE) if CHECK_ALL.matches(value) else None
    if inner is None or attributes_of(inner)["combiner"] != "all":
        return None
    return relax.Call(value.op, [inner.args[0]], value.attrs)


def _check_before_filtering(block: Block, value: Expr) -> Expr | None:
    """`all(test(x[mask]))` is `all(test(x) or not mask)`, which needs no filter."""
    if not CHECK_ALL.matches(value) or value.args[0].ty.ndim != 1:
        return None
    picked = matching.rowwise_source(
        block, value.args[0], lambda x: block.call(x, GATHER_ND) is not None
    )
    if picked is None or picked.ty.ndim != 1 or not isinstance(shape_of(picked)[0], tirx.Var):
        return None
    data, positions = block.definition(picked).args
    nonzero = block.call(positions, NONZERO)
    mask = None if nonzero is None else nonzero.args[0]
    if mask is None or dtype_of(mask) != "bool" or not same_shape(shape_of(mask), shape_of(data)):
        return None
    flat_shape = shape_expr([product(shape_of(data))])
    flat = block.emit(relax.op.reshape(data, flat_shape))
    passed = matching.recompute(block, value.args[0], picked, flat)
    skipped = block.emit(relax.op.logical_not(block.emit(relax.op.reshape(mask, flat_shape))))
    return relax.Call(value.op, [block.emit(relax.op.logical_or(passed, skipped))], value.attrs)


def _count_segments_in_place(block: Block, value: Expr) -> Expr | None:
    column = matching.as_column(block, value.args[0]) if SEGMENT_COUNT.matches(value) else None
    return relax.Call(value.op, [column[0]], value.attrs) if column and column[1] == 0 else None
