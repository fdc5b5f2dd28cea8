"""Folds the operators around a gather and a segment reduction into one embedding bag."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..ir.scalars import Dim, Expr, as_expr, dtype_of, product, same, same_shape, select, static
from ..ir.values import attributes_of, constant, shape_of
from ..kernels.sparse.embedding_bag import Lookup, Pooling
from ..op.checks import equal_shapes, valid_shape
from ..op.embedding_bag import EMBEDDING_BAGS, TABLE_DTYPES, Bags, results_of
from ..op.fill_empty_rows import SPARSE_FILL_EMPTY_ROWS, fill_requirements
from ..op.indexing import GATHER, GATHER_ND
from ..op.operands import INDEX_DTYPES, as_tensor
from ..op.reshape import SPARSE_RESHAPE, reshape_requirements
from ..op.segment import SEGMENT_REDUCE
from ..op.selection import NONZERO
from . import matching
from .rewriting import Block, Declined, Rule, block_pass, rewrite_blocks


def FuseLookups() -> tvm.transform.Pass:
    """Turns each sparse embedding lookup into one kernel. It expects `SimplifySparse` first.

    Before::

        keep = reshape(nonzero(ids >= 0))
        indices2, ids2, empty, _ = sparse_fill_empty_rows(indices[keep], ids[keep], [b, w], 0)
        pooled = segment_reduce(gather(table, ids2), indices2[:, 0], b, combiner="mean")
        y = where(empty[:, None], 0, pooled)

    After::

        y = embedding_bags(table, ids, indices, b)  # mean, min_id=0, empty rows give zero

    Whatever else reads an intermediate keeps it.
    """
    return block_pass("FuseLookups", _fuse)


def unfused_lookups(function: relax.Function) -> dict[str, str]:
    """For each node that `FuseLookups` would leave outside its lookup, the reason."""
    reasons: dict[str, str] = {}

    def fuse(block: Block) -> None:
        _fuse(block)
        reasons.update(block.declined)

    rewrite_blocks(function, fuse)
    return reasons


def _fuse(block: Block) -> None:
    block.apply(
        _pool_gathered_rows,
        _fold_division,
        _fold_fill,
        _fold_zeroing,
        _fold_columns,
        _fold_filter,
        _fold_reshape,
        _fold_dense_ids,
    )


def _node(call: relax.Call) -> str:
    return attributes_of(call).get("node", "")


def _single(block: Block, value: Expr) -> tuple[Dim, Lookup] | None:
    call = block.call(value, EMBEDDING_BAGS)
    results = [] if call is None else results_of(call)
    if len(results) != 1 or len(results[0].columns) != 1:
        return None
    return results[0].count, results[0].columns[0]


def _on_lookup(improve: Callable[[Block, Dim, Lookup], Lookup | None]) -> Rule:
    @functools.wraps(improve)
    def rule(block: Block, value: Expr) -> Expr | None:
        found = _single(block, value)
        better = found and improve(block, *found)
        return Bags(found[0], [better]).call() if found and better else None

    return rule


def _with(lookup: Lookup, **pooling: object) -> Lookup:
    return replace(lookup, pooling=replace(lookup.pooling, **pooling))  # type: ignore[arg-type]


def _pool_gathered_rows(block: Block, value: Expr) -> Expr | None:
    """A segment reduction of `table[ids]`, each row perhaps times a weight."""
    if not SEGMENT_REDUCE.matches(value):
        return None
    data, rows, count, *indices = value.args
    combiner, weights, id_node = attributes_of(value)["combiner"], None, _node(value)
    if indices:
        table, ids = data, indices[0]
    else:
        scaled = matching.product(block, data)
        for factor, other in (scaled.args, scaled.args[::-1]) if scaled is not None else ():
            factor, other = (matching.unbroadcast(block, x) for x in (factor, other))
            vector = matching.as_vector(block, other)
            if vector is not None and matching.row_gather(block, factor) is not None:
                data, weights = factor, vector
        gather = matching.row_gather(block, data)
        if gather is None:
            return None
        (table, ids), id_node = gather.args, _node(gather)
    shape = shape_of(table)
    if len(shape) == 1:
        return None  # a reduction of numbers, not a lookup of rows
    if combiner == "latest_max" or (weights is not None and combiner in ("mean", "sqrtn")):
        raise Declined(value, f"the combiner is {combiner}")
    if len(shape) != 2 or not static(shape[1]) or static(shape[0]) == 0:
        raise Declined(value, "the table is empty, or is not a matrix of static width")
    if (
        dtype_of(table) not in TABLE_DTYPES[weights is not None :]
        or dtype_of(ids) not in INDEX_DTYPES
    ):
        raise Declined(value, f"the table is {dtype_of(table)} and the ids {dtype_of(ids)}")
    if not same_shape(shape_of(value), [count, shape[1]]):
        raise Declined(value, "the rows of the table are broadcast")
    if weights is not None:  # one of the two may have a single element
        length = shape_of(value.args[0])[:1]
        if not same_shape(shape_of(ids), length):
            _check_first_id(block, ids, shape[0], id_node)
        ids, weights = (
            x if same_shape(shape_of(x), length) else block.emit(op.broadcast(x, length))
            for x in (ids, weights)
        )
    lengths = equal_shapes("segment_ids", shape_of(rows), shape_of(ids))
    block.require([lengths, valid_shape([count, shape[1]])], _node(value))
    pooling = Pooling(
        combiner, order=attributes_of(value)["order"], row_node=_node(value), id_node=id_node
    )
    return Bags(count, [Lookup(table, ids, shape_of(rows)[0], rows, weights, (), pooling)]).call()


def _check_first_id(block: Block, ids: Expr, vocabulary: Dim, node: str) -> None:
    """A single id beside no weights is broadcast to none, and the lookup would never see it."""
    first = op.pick(ids, constant(np.zeros((1, 1), "int64")), as_tensor(0, dtype_of(ids)))
    bound = select(as_expr(shape_of(ids)[0]) > 0, vocabulary, 1)
    block.keep(op.in_bounds(block.emit(first), [bound], node=node))


def _fold_division(block: Block, value: Expr) -> Expr | None:
    """A weighted sum over the sum of the weights, or over the root of the sum of their squares."""
    safe = matching.function_call(block, value, "divide_no_nan")
    divide = block.call(value, "divide") if safe is None else safe
    found = None if divide is None else _single(block, divide.args[0])
    if (
        divide is None
        or found is None
        or found[1].weights is None
        or found[1].pooling.combiner != "sum"
    ):
        return None
    count, lookup = found
    root = block.call(divide.args[1], "sqrt")
    total = block.call(divide.args[1] if root is None else root.args[0], SEGMENT_REDUCE)
    if total is None or len(total.args) != 3 or attributes_of(total)["combiner"] != "sum":
        return None
    terms = total.args[0]
    if root is not None:
        square = matching.product(block, terms)
        if square is None or not block.same(*square.args):
            return None
        terms = square.args[0]
    weights = matching.as_vector(block, terms)
    if weights is None or not block.same(weights, matching.unbroadcast(block, lookup.weights)):
        return None
    if attributes_of(total)["order"] != lookup.pooling.order:
        return None
    if not block.same(total.args[1], lookup.rows) or not same(total.args[2], count):
        return None
    block.require(
        [equal_shapes("segment_ids", shape_of(lookup.rows), shape_of(weights))], _node(total)
    )
    combiner = "mean" if root is None else "sqrtn"
    return Bags(count, [_with(lookup, combiner=combiner, safe_divide=safe is not None)]).call()


def _fills_alike(block: Block, fill: relax.Call | None, indices: Expr, count: Dim) -> bool:
    """Whether `fill` adds the same entries as filling `indices` up to `count` rows does."""
    if fill is None or not isinstance(fill.args[2], relax.ShapeExpr):
        return False
    return block.same(fill.args[0], indices) and same(shape_of(fill.args[2])[0], count)


@_on_lookup
def _fold_fill(block: Block, count: Dim, lookup: Lookup) -> Lookup | None:
    """Rows, ids and weights that all come from SparseFillEmptyRows."""
    column = not lookup.pooling.empty and matching.as_column(block, lookup.rows, narrowed=True)
    fill = block.member(column[0], SPARSE_FILL_EMPTY_ROWS, 0) if column and column[1] == 0 else None
    if fill is None:
        return None
    indices, fills = fill.args[0], [fill]

    def unfilled(values: Expr) -> tuple[Expr, object] | None:
        source = block.member(values, SPARSE_FILL_EMPTY_ROWS, 1)
        if source is None or not _fills_alike(block, source, indices, count):
            return None
        fills.append(source)
        default = matching.uniform(block, source.args[3])
        return None if default is None else (source.args[1], default)

    ids, id_column = unfilled(lookup.ids), 0
    if (place := matching.as_column(block, lookup.ids)) and place[1] > 0:
        if _fills_alike(block, block.member(place[0], SPARSE_FILL_EMPTY_ROWS, 0), indices, count):
            ids, id_column = (indices, 0), place[1]
    weights = (None, 1.0) if lookup.weights is None else unfilled(lookup.weights)
    if ids is None or weights is None or not _fills_alike(block, fill, indices, count):
        raise Declined(fill, "its default is not constant, or its results change before the lookup")
    if (
        ids[1] not in range(static(shape_of(lookup.table)[0]) or 0)
        or static(shape_of(indices)[1]) is None
    ):
        raise Declined(fill, f"the default id {ids[1]} is not known to be in the table")
    for source in fills:
        block.require(
            fill_requirements(source.args[0], source.args[1], shape_of(source.args[2])),
            _node(source),
        )
    unfolded = replace(
        lookup, ids=ids[0], rows=indices, weights=weights[0], entries=shape_of(indices)[0]
    )
    return _with(
        unfolded,
        order="valid",
        empty="default",
        default_id=ids[1],
        default_weight=weights[1],
        id_column=id_column,
        row_node=_node(fill),
    )


def _fold_zeroing(block: Block, value: Expr) -> Expr | None:
    """`where(row was empty, 0, pooled)`."""
    where = block.call(value, "where")
    found = None if where is None else _single(block, where.args[2])
    if where is None or found is None or matching.uniform(block, where.args[1]) != 0:
        return None
    count, lookup = found
    indicator = matching.as_vector(block, matching.unbroadcast(block, where.args[0]))
    fill = None if indicator is None else block.member(indicator, SPARSE_FILL_EMPTY_ROWS, 2)
    if lookup.pooling.empty != "default" or not _fills_alike(block, fill, lookup.rows, count):
        return None
    if fill is None or not same_shape(shape_of(value), shape_of(where.args[2])):
        return None
    block.require(
        fill_requirements(fill.args[0], fill.args[1], shape_of(fill.args[2])), _node(fill)
    )
    return Bags(count, [_with(lookup, empty="zero", default_id=0, default_weight=1.0)]).call()


@_on_lookup
def _fold_columns(block: Block, _count: Dim, lookup: Lookup) -> Lookup | None:
    """Rows or ids that are a column of the indices are read in place."""
    if lookup.rows is None:
        return None
    if (rows := matching.as_column(block, lookup.rows)) and rows[1] == 0:
        return replace(lookup, rows=rows[0])
    if ids := matching.as_column(block, lookup.ids):
        return _with(replace(lookup, ids=ids[0]), id_column=ids[1])
    return None


def _with_conditions(block: Block, lookup: Lookup, mask: Expr) -> Lookup | None:
    """The lookup that leaves out what `mask` does, if that tests only its ids and weights."""
    for term in matching.conjuncts(block, mask):
        test = block.definition(term)
        bound = matching.uniform(block, test.args[-1]) if matching.is_elementwise(test) else None
        if bound is None or len(test.args) != 2:
            return None
        subject, pooling = test.args[0], lookup.pooling
        name = attributes_of(test).get("function") or test.op.name.removeprefix("relax.")
        on_ids = block.same(
            matching.unwidened(block, subject), matching.unwidened(block, lookup.ids)
        )
        if on_ids and name in ("greater_equal", "greater") and abs(bound) < 2**62:
            least = bound + (name == "greater")
            lookup = _with(
                lookup, min_id=least if pooling.min_id is None else max(least, pooling.min_id)
            )
        elif on_ids and name == "not_equal" and pooling.skip_id in (None, bound):
            lookup = _with(lookup, skip_id=bound)
        elif (
            lookup.weights is not None
            and block.same(subject, lookup.weights)
            and (name, bound) == ("greater", 0)
        ):
            lookup = _with(lookup, positive_weights=True)
        else:
            return None
    return lookup


@_on_lookup
def _fold_filter(block: Block, _count: Dim, lookup: Lookup) -> Lookup | None:
    """Rows, ids and weights that were all filtered by one mask."""
    rows = lookup.rows is not None and matching.as_filtered(block, lookup.rows)
    if not rows or lookup.pooling.order == "sorted":
        return None
    mask, gather = rows[1], block.definition(lookup.rows)
    parts: dict[str, Expr] = {}
    for name in ("ids", "weights"):
        if (tensor := getattr(lookup, name)) is not None:
            filtered = matching.as_filtered(block, tensor)
            if filtered is None and not parts and block.call(tensor, GATHER) is None:
                return None  # only the rows come from a filter
            if filtered is None or not block.same(filtered[1], mask):
                raise Declined(gather, f"the {name} change between this filter and the lookup")
            parts[name] = filtered[0]
    unfiltered = replace(lookup, rows=rows[0], entries=shape_of(mask)[0], **parts)
    # The kernel reads an id or a weight past the end only where the mask has broadcast it.
    tested = _with_conditions(block, unfiltered, mask)
    if tested is None:
        raise Declined(gather, "this filter tests more than the ids and weights")
    return tested


@_on_lookup
def _fold_reshape(block: Block, count: Dim, lookup: Lookup) -> Lookup | None:
    """Indices whose leading axes SparseReshape has merged into the row."""
    call = None if lookup.rows is None else block.member(lookup.rows, SPARSE_RESHAPE, 0)
    if call is None or lookup.inner_shape or not lookup.pooling.empty:
        return None
    indices, shapes = call.args[0], call.args[1:]
    old, new = (shape_of(x) if isinstance(x, relax.ShapeExpr) else [] for x in shapes)
    merges = len(old) > 2 and same_shape(new, [product(old[:-1]), old[-1]])
    if not merges or static(shape_of(indices)[1]) is None:
        raise Declined(call, "this reshape does more than merge the leading axes")
    block.require(reshape_requirements(shape_of(indices), old, changes=True), _node(call))
    return replace(lookup, rows=indices, inner_shape=old[1:])


@_on_lookup
def _fold_dense_ids(block: Block, count: Dim, lookup: Lookup) -> Lookup | None:
    """A dense matrix of ids that was made sparse only to be looked up."""
    nonzero = None if lookup.rows is None else block.call(lookup.rows, NONZERO)
    picked = block.call(matching.unwidened(block, lookup.ids), GATHER_ND)
    if nonzero is None or picked is None or not block.same(picked.args[1], lookup.rows):
        return None
    ids, mask = picked.args[0], nonzero.args[0]
    shape = shape_of(ids)
    if len(shape) != 2 or not same(shape[0], count) or not same_shape(shape_of(mask), shape):
        raise Declined(nonzero, "the dense ids are not a matrix with a row for each bag")
    if lookup.weights is not None or not lookup.pooling.empty or lookup.inner_shape:
        raise Declined(nonzero, "dense ids fuse only in a safe lookup without weights")
    dense = replace(lookup, ids=ids, rows=None, entries=product(shape))
    tested = _with_conditions(block, dense, mask)
    if tested is None:
        raise Declined(nonzero, "this mask tests more than the ids")
    return tested
