"""Folds the operators around a gather and a segment reduction into one embedding bag.

A rule looks for its pattern, raises `Declined` if a check fails, and then builds the replacement.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..ir.scalars import Dim, Expr, as_expr, dtype_of, product, same, same_shape, select, static
from ..ir.values import attributes_of, constant, shape_of
from ..kernels.sparse.embedding_bag import Lookup, Pooling
from ..op.checks import equal_shapes, valid_shape
from ..op.embedding_bag import EMBEDDING_BAGS, TABLE_DTYPES, Bags, bags_of
from ..op.fill_empty_rows import SPARSE_FILL_EMPTY_ROWS, fill_requirements
from ..op.indexing import GATHER, GATHER_ND
from ..op.operands import INDEX_DTYPES, as_tensor
from ..op.reshape import SPARSE_RESHAPE, reshape_requirements
from ..op.segment import SEGMENT_REDUCE
from ..op.selection import NONZERO
from . import matching
from .rewriting import Block, Declined, Rule, block_pass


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
    results = [] if call is None else bags_of(call)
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


class _Gathered(NamedTuple):
    """`table[ids]`, each row perhaps times a weight."""

    table: Expr
    ids: Expr
    weights: Expr | None
    node: str


def _match_gathered(block: Block, reduction: relax.Call) -> _Gathered | None:
    data, _, _, *indices = reduction.args
    if indices:
        return _Gathered(data, indices[0], None, _node(reduction))
    scaled, weights = matching.product(block, data), None
    for factor, other in (scaled.args, scaled.args[::-1]) if scaled is not None else ():
        factor, other = (matching.unbroadcast(block, x) for x in (factor, other))
        vector = matching.as_vector(block, other)
        if vector is not None and matching.row_gather(block, factor) is not None:
            data, weights = factor, vector
    gather = matching.row_gather(block, data)
    if gather is None:
        return None
    return _Gathered(gather.args[0], gather.args[1], weights, _node(gather))


def _check_gathered(reduction: relax.Call, found: _Gathered) -> None:
    combiner, shape = attributes_of(reduction)["combiner"], shape_of(found.table)
    is_weighted, dtypes = found.weights is not None, (dtype_of(found.table), dtype_of(found.ids))
    if combiner == "latest_max" or (is_weighted and combiner in ("mean", "sqrtn")):
        raise Declined(reduction, f"the combiner is {combiner}")
    if len(shape) != 2 or not static(shape[1]) or static(shape[0]) == 0:
        raise Declined(reduction, "the table is empty, or is not a matrix of static width")
    has_kernel = dtypes[0] in TABLE_DTYPES and not (is_weighted and dtypes[0] == "float16")
    if not has_kernel or dtypes[1] not in INDEX_DTYPES:
        raise Declined(reduction, f"the table is {dtypes[0]} and the ids {dtypes[1]}")
    if not same_shape(shape_of(reduction), [reduction.args[2], shape[1]]):
        raise Declined(reduction, "the rows of the table are broadcast")


def _as_lookup(block: Block, reduction: relax.Call, found: _Gathered) -> Expr:
    (data, rows, count, *_), attributes = reduction.args, attributes_of(reduction)
    table, ids, weights, id_node = found
    vocabulary, width = shape_of(table)
    if weights is not None:  # one of the two may have a single element
        length = shape_of(data)[:1]
        if not same_shape(shape_of(ids), length):
            _check_first_id(block, ids, vocabulary, id_node)
        ids, weights = (
            x if same_shape(shape_of(x), length) else block.emit(op.broadcast(x, length))
            for x in (ids, weights)
        )
    lengths = equal_shapes("segment_ids", shape_of(rows), shape_of(ids))
    block.require([lengths, valid_shape([count, width])], _node(reduction))
    pooling = Pooling(
        attributes["combiner"],
        order=attributes["order"],
        row_node=_node(reduction),
        id_node=id_node,
    )
    return Bags(count, [Lookup(table, ids, shape_of(rows)[0], rows, weights, (), pooling)]).call()


def _pool_gathered_rows(block: Block, value: Expr) -> Expr | None:
    """Makes a lookup of a segment reduction of gathered rows, but not of gathered numbers."""
    found = _match_gathered(block, value) if SEGMENT_REDUCE.matches(value) else None
    if found is None or found.table.ty.ndim == 1:
        return None
    _check_gathered(value, found)
    return _as_lookup(block, value, found)


def _check_first_id(block: Block, ids: Expr, vocabulary: Dim, node: str) -> None:
    """Checks the first id apart. A single id beside no weights is broadcast to none, and the lookup
    would never see it."""
    first = op.pick(ids, constant(np.zeros((1, 1), "int64")), as_tensor(0, dtype_of(ids)))
    bound = select(as_expr(shape_of(ids)[0]) > 0, vocabulary, 1)
    block.keep(op.in_bounds(block.emit(first), [bound], node=node))


class _WeightTotal(NamedTuple):
    """The sum of each segment's weights, or for `sqrtn` the root of that of their squares."""

    reduction: relax.Call
    weights: Expr
    combiner: str


def _match_weight_total(block: Block, value: Expr) -> _WeightTotal | None:
    root = block.call(value, "sqrt")
    total = block.call(value if root is None else root.args[0], SEGMENT_REDUCE)
    if total is None or len(total.args) != 3 or attributes_of(total)["combiner"] != "sum":
        return None
    terms = total.args[0]
    if root is not None:
        square = matching.product(block, terms)
        if square is None or not block.same(*square.args):
            return None
        terms = square.args[0]
    weights = matching.as_vector(block, terms)
    if weights is None:
        return None
    return _WeightTotal(total, weights, "mean" if root is None else "sqrtn")


def _is_total_of(block: Block, total: _WeightTotal, count: Dim, lookup: Lookup) -> bool:
    if lookup.weights is None or lookup.pooling.combiner != "sum":
        return False
    return (
        block.same(total.weights, matching.unbroadcast(block, lookup.weights))
        and attributes_of(total.reduction)["order"] == lookup.pooling.order
        and block.same(total.reduction.args[1], lookup.rows)
        and same(total.reduction.args[2], count)
    )


def _fold_division(block: Block, value: Expr) -> Expr | None:
    """Folds in the division of a weighted sum by the total of its weights."""
    safe = matching.function_call(block, value, "divide_no_nan")
    if (divide := block.call(value, "divide") if safe is None else safe) is None:
        return None
    found, total = _single(block, divide.args[0]), _match_weight_total(block, divide.args[1])
    if found is None or total is None or not _is_total_of(block, total, *found):
        return None
    count, lookup = found
    lengths = equal_shapes("segment_ids", shape_of(lookup.rows), shape_of(total.weights))
    block.require([lengths], _node(total.reduction))
    divided = _with(lookup, combiner=total.combiner, safe_divide=safe is not None)
    return Bags(count, [divided]).call()


def _fills_alike(block: Block, fill: relax.Call | None, indices: Expr, count: Dim) -> bool:
    """Whether `fill` adds the same entries as filling `indices` up to `count` rows does."""
    if fill is None or not isinstance(fill.args[2], relax.ShapeExpr):
        return False
    return block.same(fill.args[0], indices) and same(shape_of(fill.args[2])[0], count)


class _Unfilled(NamedTuple):
    """Values as they were before a fill, and the number that it adds for an empty row."""

    fill: relax.Call
    values: Expr
    default: Any
    #: Which column of the values, where they are the indices themselves.
    column: int = 0


def _match_unfilled(block: Block, values: Expr, indices: Expr, count: Dim) -> _Unfilled | None:
    fill = block.member(values, SPARSE_FILL_EMPTY_ROWS, 1)
    if fill is None or not _fills_alike(block, fill, indices, count):
        return None
    default = matching.uniform(block, fill.args[3])
    return None if default is None else _Unfilled(fill, fill.args[1], default)


def _match_unfilled_ids(block: Block, ids: Expr, fill: relax.Call, count: Dim) -> _Unfilled | None:
    indices = fill.args[0]
    if (place := matching.as_column(block, ids)) and place[1] > 0:
        if _fills_alike(block, block.member(place[0], SPARSE_FILL_EMPTY_ROWS, 0), indices, count):
            return _Unfilled(fill, indices, 0, place[1])
    return _match_unfilled(block, ids, indices, count)


def _keep_checks_of_fill(block: Block, fill: relax.Call) -> None:
    requirements = fill_requirements(fill.args[0], fill.args[1], shape_of(fill.args[2]))
    block.require(requirements, _node(fill))


def _without_fill(
    block: Block, lookup: Lookup, fill: relax.Call, ids: _Unfilled, weights: _Unfilled | None
) -> Lookup:
    _keep_checks_of_fill(block, fill)
    _keep_checks_of_fill(block, ids.fill)
    if weights is not None:
        _keep_checks_of_fill(block, weights.fill)
    indices, values = fill.args[0], None if weights is None else weights.values
    return _with(
        replace(lookup, ids=ids.values, rows=indices, weights=values, entries=shape_of(indices)[0]),
        order="valid",
        empty="default",
        default_id=ids.default,
        default_weight=1.0 if weights is None else weights.default,
        id_column=ids.column,
        row_node=_node(fill),
    )


@_on_lookup
def _fold_fill(block: Block, count: Dim, lookup: Lookup) -> Lookup | None:
    """Folds in a SparseFillEmptyRows that the rows, ids and weights all come from."""
    column = not lookup.pooling.empty and matching.as_column(block, lookup.rows, narrowed=True)
    fill = block.member(column[0], SPARSE_FILL_EMPTY_ROWS, 0) if column and column[1] == 0 else None
    if fill is None:
        return None
    indices, is_weighted = fill.args[0], lookup.weights is not None
    ids = _match_unfilled_ids(block, lookup.ids, fill, count)
    weights = _match_unfilled(block, lookup.weights, indices, count) if is_weighted else None
    if (
        ids is None
        or (is_weighted and weights is None)
        or not _fills_alike(block, fill, indices, count)
    ):
        raise Declined(fill, "its default is not constant, or its results change before the lookup")
    vocabulary = static(shape_of(lookup.table)[0]) or 0
    if ids.default not in range(vocabulary) or static(shape_of(indices)[1]) is None:
        raise Declined(fill, f"the default id {ids.default} is not known to be in the table")
    return _without_fill(block, lookup, fill, ids, weights)


def _fold_zeroing(block: Block, value: Expr) -> Expr | None:
    """Folds in `where(row was empty, 0, pooled)`."""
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
    _keep_checks_of_fill(block, fill)
    return Bags(count, [_with(lookup, empty="zero", default_id=0, default_weight=1.0)]).call()


@_on_lookup
def _fold_columns(block: Block, _count: Dim, lookup: Lookup) -> Lookup | None:
    """Reads in place the rows or ids that are a column of the indices."""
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
    """Folds in one mask that has filtered the rows, ids and weights."""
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
    """Folds in a SparseReshape that merges the leading axes of the indices into the row."""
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
    """Reads in place a dense matrix of ids that was made sparse only to be looked up."""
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
