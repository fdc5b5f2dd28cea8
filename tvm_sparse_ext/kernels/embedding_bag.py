"""Embedding lookups with pooling, for any number of columns in one launch.

Each column is a row of a table of addresses and sizes, so columns of one kind share their code.
The fast path assumes sorted rows and valid ids, and notices as it goes when that is wrong. Such a
column is then checked in full, and either raises or is copied in sorted order and run again.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx

from ..tir_utils import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    as_index,
    const,
    equal,
    maximum,
    minimum,
    negate,
    outside,
    product,
    ravel,
    select,
    signed,
    static,
)
from . import scalar
from .dense import COMBINERS
from .messages import Piece, Text, index_message, row_message, segment_message, unsorted_message
from .primitives import Item, Job, JobKind, Primitives, Reduction
from .segment import empty_value, initial_value
from .stage import opaque

_CACHED_TABLE_BYTES = 1 << 20
_PREFETCH_BYTES = 8192  # how far ahead of the sum the loads run
_CACHE_LINE = 64


@dataclass(frozen=True)
class Pooling:
    """What a lookup does with its entries."""

    #: sum, mean, sqrtn, max, min or prod.
    combiner: str = "sum"
    #: Whether a total weight of zero gives 0, as opposed to dividing by it.
    safe_divide: bool = True
    #: What the rows must be, as for `segment_reduce`: "sorted", "valid" or "any".
    order: str = "sorted"
    #: What an empty row gives: "zero", the "default" id with its weight, or else what it would
    #: in `segment_reduce`.
    empty: str = ""
    default_id: int = 0
    default_weight: float = 1.0
    #: Entries are left out if their id is below `min_id` or is `skip_id`, or with
    #: `positive_weights` if their weight is not above zero.
    min_id: int | None = None
    skip_id: int | None = None
    positive_weights: bool = False
    #: Which column holds the ids, when they are a matrix beside `rows`.
    id_column: int = 0
    #: How errors name the nodes that check the rows and the ids.
    row_node: str = ""
    id_node: str = ""


@dataclass(frozen=True)
class Lookup:
    """One column. Without `rows`, the ids are a dense matrix with a row for each bag.

    `rows` is a vector or COO indices. Given `inner_shape`, all their axes but the last count as
    the row, and it holds the dense sizes after the first.
    """

    table: te.Tensor
    ids: te.Tensor
    entries: Dim
    rows: te.Tensor | None = None
    weights: te.Tensor | None = None
    inner_shape: Sequence[Dim] = ()
    pooling: Pooling = Pooling()


class _Field(IntEnum):
    """The columns of the job table after those of `Job`."""

    OUT = len(Job)
    OUT_STRIDE = OUT + 1
    TABLE = OUT + 2
    VOCABULARY = OUT + 3
    DEFAULT_ID = OUT + 4
    IDS = OUT + 5
    ROWS = OUT + 6
    WEIGHTS = OUT + 7
    #: The entries that the lookup is given, and the lengths of its ids and weights.
    GIVEN = OUT + 8
    ID_COUNT = OUT + 9
    WEIGHT_COUNT = OUT + 10
    #: The start of each message, up to its first number.
    ROW_TEXT = OUT + 11
    ID_TEXT = OUT + 12
    ORDER_TEXT = OUT + 13
    #: The bits of a float64. As a constant, TVM would fold a weight of 0 times NaN to 0.
    DEFAULT_WEIGHT = OUT + 14
    INNER_SHAPE = OUT + 15


@dataclass(frozen=True)
class _Layout:
    """All that the code which reads a column's entries depends on."""

    id_dtype: str
    id_stride: int
    row_dtype: str | None
    row_stride: int
    inner_rank: int
    weight_dtype: str | None
    order: str
    min_id: int | None
    skip_id: int | None
    positive_weights: bool

    @property
    def copy_words(self) -> int:
        """For each entry of a sorted copy."""
        return self.id_stride + self.row_stride + 1


@dataclass(frozen=True)
class _Kind:
    """All that a column's code depends on. Without a layout, a dense operand to be copied."""

    dtype: str
    width: int
    layout: _Layout | None = None
    pooling: Pooling = Pooling()
    prefetch: bool = False


def _kind(column: Lookup | te.Tensor) -> _Kind:
    if not isinstance(column, Lookup):
        return _Kind(str(column.dtype), int(product(column.shape[1:])))
    rows, ids, p = column.rows, column.ids, column.pooling
    layout = _Layout(
        str(ids.dtype),
        1 if rows is None else int(product(ids.shape[1:])),
        None if rows is None else str(rows.dtype),
        0 if rows is None else int(product(rows.shape[1:])),
        len(column.inner_shape),
        None if column.weights is None else str(column.weights.dtype),
        p.order,
        p.min_id,
        p.skip_id,
        p.positive_weights,
    )
    dtype, (vocabulary, width) = str(column.table.dtype), column.table.shape
    size = (static(vocabulary) or _CACHED_TABLE_BYTES) * int(width) * tvm.DataType(dtype).itemsize
    shared = replace(p, default_id=0, default_weight=1.0, id_column=0, row_node="", id_node="")
    return _Kind(dtype, int(width), layout, shared, size > _CACHED_TABLE_BYTES)


class _Entries:
    """Reads the entries of one job."""

    def __init__(self, k: Primitives, table: Buffer, job: Expr, layout: _Layout) -> None:
        self.k, self.layout = k, layout
        self.field = _fields(k, table, job)
        self.ids = _array(k, self.field(_Field.IDS), layout.id_dtype)
        self.rows: Buffer = layout.row_dtype and _array(
            k, self.field(_Field.ROWS), layout.row_dtype
        )
        self.weights: Buffer = layout.weight_dtype and _array(
            k, self.field(_Field.WEIGHTS), layout.weight_dtype
        )
        self.inner = [self.field(_Field.INNER_SHAPE + i) for i in range(max(layout.inner_rank, 1))]

    def id(self, entry: Expr) -> Expr:
        return as_index(self.ids[entry * self.layout.id_stride])

    def weight(self, entry: Expr) -> Expr | None:
        return None if self.weights is None else self.weights[entry]

    def _index(self, entry: Expr) -> list[Expr]:
        first = entry * self.layout.row_stride
        return [as_index(self.rows[first + axis]) for axis in range(self.layout.inner_rank + 1)]

    def row(self, entry: Expr) -> Expr:
        """As SparseReshape gives it, even for an index that is out of bounds."""
        if self.rows is None:
            return tirx.truncdiv(entry, maximum(self.inner[0], 1))
        index = self._index(entry)
        if len(index) == 1:
            return index[0]
        unsigned = [x.astype("uint64") for x in [*index, const(1), *self.inner]]
        flat = signed(ravel(unsigned[: len(index)], unsigned[len(index) :], "uint64"))
        divided = tirx.truncdiv(flat, maximum(self.inner[-1], 1))
        leading = ravel(unsigned[: len(index) - 1], unsigned[len(index) : -1], "uint64")
        sizes = [const(2**31), *self.inner]
        inside = negate(any_of(*map(outside, index, sizes), product(self.inner) >= 2**31))
        return tirx.if_then_else(inside, signed(leading), divided)

    def keeps(self, identifier: Expr, weight: Expr | None) -> Expr:
        layout = self.layout
        return all_of(
            layout.min_id is None or identifier >= layout.min_id,
            layout.skip_id is None or negate(equal(identifier, layout.skip_id)),
            weight is None or not layout.positive_weights or weight > scalar.like(0, weight),
        )


def _fields(k: Primitives, table: Buffer, job: Expr) -> Callable[[int], Expr]:
    return lambda field: k.let(table[job, int(field)])


def _array(k: Primitives, address: Expr, dtype: str) -> Buffer:
    return k.view(address.astype("uint64"), [2**56], dtype)


def _describe(k: Primitives, kind: _Kind) -> Callable[[Buffer, Expr], tuple[Item, Reduction]]:
    working, width, pooling = scalar.working_dtype(kind.dtype), kind.width, kind.pooling
    zero, combine = const(0, working), COMBINERS[pooling.combiner]
    initial = initial_value(pooling.combiner, kind.dtype, pooling.order)
    empty = zero if pooling.empty else empty_value(pooling.combiner, kind.dtype, pooling.order)

    def describe(table: Buffer, job: Expr) -> tuple[Item, Reduction]:
        field = _fields(k, table, job)
        source = _array(k, field(_Field.TABLE), kind.dtype)
        out, stride = _array(k, field(_Field.OUT), kind.dtype), field(_Field.OUT_STRIDE)
        if kind.layout is None:

            def copy(row: Expr) -> Callable[[Expr, Expr], None]:
                return lambda _, c: k.store(out, row * stride + c, source[row * width + c])

            return as_expr, Reduction(width, zero, lambda _: (lambda total, _: total, []), copy, [])
        entries = _Entries(k, table, job, kind.layout)
        vocabulary, last = field(_Field.VOCABULARY), field(Job.ENTRIES) - 1
        default = k.let(field(_Field.DEFAULT_ID) * width)
        default_weight = k.let(
            tirx.reinterpret("float64", field(_Field.DEFAULT_WEIGHT)).astype(working)
        )
        weighted = kind.layout.weight_dtype is not None

        def step(entry: Expr) -> tuple[Callable[[Expr, Expr], Expr], list[Expr]]:
            if kind.prefetch:
                _prefetch_row(
                    k, kind, source, lambda ahead: entries.id(minimum(entry + ahead, last))
                )
            identifier = k.let(entries.id(entry))
            weight = k.let(entries.weight(entry)) if weighted else None
            keep = k.let(entries.keeps(identifier, weight))
            # Entries that are left out read row 0, which is cheaper than a branch on the data.
            wanted = k.let(select(keep, identifier, 0))
            valid = k.let(wanted.astype("uint64") < vocabulary.astype("uint64"))
            with k.if_(negate(valid)):
                k.store(table, [job, Job.IRREGULAR], 1)
            start = k.let(select(valid, wanted, 0) * width)

            def update(total: Expr, column: Expr) -> Expr:
                element = source[start + column].astype(working)
                return select(
                    keep, combine(total, element if weight is None else element * weight), total
                )

            tallies = [keep.astype("int64")]
            if weight is not None:
                tallies.append(select(keep, _share(pooling, weight), zero))
            return update, tallies

        def finish(
            row: Expr, count: Expr, mass: Expr | None = None
        ) -> Callable[[Expr, Expr], None]:
            filled = count > 0
            if mass is None:
                mass = maximum(count, 1).astype(working)
            elif pooling.empty == "default":
                mass = select(filled, mass, _share(pooling, default_weight))
            mass = k.let(tirx.sqrt(mass) if pooling.combiner == "sqrtn" else mass)
            scale = k.let(const(1, working) / mass)

            def store(total: Expr, column: Expr) -> None:
                if pooling.empty == "default":
                    fallback = source[default + column].astype(working)
                    total = select(
                        filled, total, fallback * default_weight if weighted else fallback
                    )
                if pooling.combiner not in ("mean", "sqrtn"):
                    as_it_is = pooling.empty == "default" or empty.value == initial.value
                    total = total if as_it_is else select(filled, total, empty)
                elif not weighted:
                    total = total * scale
                else:
                    total = (
                        scalar.divide_no_nan(total, mass) if pooling.safe_divide else total / mass
                    )
                    total = select(filled, total, zero) if pooling.empty == "zero" else total
                k.store(out, row * stride + column, total.astype(kind.dtype))

            return store

        return entries.row, Reduction(
            width, initial, step, finish, ["int64", working][: 1 + weighted]
        )

    return describe


def _share(pooling: Pooling, weight: Expr) -> Expr:
    return weight * weight if pooling.combiner == "sqrtn" else weight


def _prefetch_row(
    k: Primitives, kind: _Kind, table: Buffer, id_ahead: Callable[[int], Expr]
) -> None:
    per_line = _CACHE_LINE // tvm.DataType(kind.dtype).itemsize
    lines = -(-kind.width // per_line)
    start = k.let(id_ahead(max(4, min(64, _PREFETCH_BYTES // _CACHE_LINE // lines))) * kind.width)
    straddles = [kind.width - 1] if kind.width % per_line and per_line % kind.width else []
    for offset in [*range(0, kind.width, per_line), *straddles]:
        k.prefetch(table, start + offset)


def _regularize(k: Primitives, table: Buffer, job: Expr, layout: _Layout, address: Expr) -> None:
    """Raises what TensorFlow would, or points the job at a sorted copy of its kept entries."""
    entries = _Entries(k, table, job, layout)
    field = entries.field
    given, usable, bags = field(_Field.GIVEN), field(Job.ENTRIES), field(Job.SEGMENTS)
    last_id, last_weight = field(_Field.ID_COUNT) - 1, field(_Field.WEIGHT_COUNT) - 1
    vocabulary = field(_Field.VOCABULARY)

    def keep(entry: Expr) -> Expr:
        # The condition may have been broadcast from a single id or weight.
        return entries.keeps(
            entries.id(minimum(entry, last_id)), entries.weight(minimum(entry, last_weight))
        )

    def is_placed(entry: Expr) -> Expr:
        return all_of(keep(entry), layout.order != "any" or entries.row(entry) >= 0)

    def text(which: _Field) -> Text:
        return Text(field(which).astype("uint64"))

    # TensorFlow prunes by id first, and fails there whatever the weight.
    [beyond] = k.find(
        given - usable, lambda i: entries.keeps(entries.id(minimum(usable + i, last_id)), None)
    )
    k.require(
        beyond >= given - usable,
        *(
            text(_Field.ID_TEXT),
            usable + beyond,
            " is not an entry of all of indices, ids and weights",
        ),
    )
    bad_row, unsorted, bad_id = k.find(
        usable,
        lambda i: all_of(is_placed(i), outside(entries.row(i), bags)),
        lambda i: all_of(layout.order == "sorted", entries.row(i) < entries.row(maximum(i - 1, 0))),
        lambda i: all_of(keep(i), outside(entries.id(i), vocabulary)),
    )
    k.require(unsorted >= usable, text(_Field.ORDER_TEXT), unsorted)
    culprit = k.scratch([1], "int64")
    for bad, value, which, size in [
        (bad_row, entries.row, _Field.ROW_TEXT, bags),
        (bad_id, entries.id, _Field.ID_TEXT, vocabulary),
    ]:
        with k.if_(bad < usable):
            k.map([1], lambda _, bad=bad, value=value: k.store(culprit, 0, value(bad)))
            k.fail(text(which), *index_message(k.read(culprit, 0), size)[1:])
    if layout.order != "sorted" and layout.row_dtype:
        _copy_sorted(k, table, job, entries, is_placed, address)


def _copy_sorted(
    k: Primitives, table: Buffer, job: Expr, entries: _Entries, keep: Item, address: Expr
) -> None:
    layout, usable, bags = entries.layout, entries.field(Job.ENTRIES), entries.field(Job.SEGMENTS)
    starts, ranks = k.scratch([bags + 2], "int64"), k.scratch([usable], "int64")
    k.sort(usable, lambda i: select(keep(i), entries.row(i), bags), bags + 1, starts, ranks)
    offsets = {_Field.WEIGHTS: 0, _Field.IDS: 1, _Field.ROWS: 1 + layout.id_stride}
    addresses = {field: k.let(address + usable * 8 * words) for field, words in offsets.items()}
    ids = _array(k, addresses[_Field.IDS], layout.id_dtype)
    rows = _array(k, addresses[_Field.ROWS], str(layout.row_dtype))
    weights: Buffer = layout.weight_dtype and _array(
        k, addresses[_Field.WEIGHTS], layout.weight_dtype
    )

    def place(entry: Expr) -> None:
        rank = k.let(ranks[entry])
        k.store(ids, rank * layout.id_stride, entries.ids[entry * layout.id_stride])
        for axis in range(layout.inner_rank + 1):
            k.store(
                rows,
                rank * layout.row_stride + axis,
                entries.rows[entry * layout.row_stride + axis],
            )
        if weights is not None:
            k.store(weights, rank, entries.weights[entry])

    k.map([usable], place, cost=4)
    k.store(table, [job, Job.ENTRIES], k.read(starts, bags))
    for field, value in addresses.items():
        k.store(table, [job, field], value)


def _run(k: Primitives, table: Buffer, kinds: Sequence[_Kind]) -> None:
    """`kinds` has one for each job, with equal kinds and equal layouts side by side."""
    job_kinds = [
        JobKind(jobs, kind.width, 3 if kind.prefetch else 1, _describe(k, kind))
        for kind, jobs in _runs(kinds)
    ]
    layouts = [(layout, jobs) for layout, jobs in _runs([kind.layout for kind in kinds]) if layout]
    words = max(layout.copy_words for layout, _ in layouts)
    again, copied = k.cell(True), k.cell(-1)  # the entries to copy, or -1 before the first run
    with k.while_(again.peek()):
        retry = k.let(copied.get() >= 0)
        copies = k.address(k.scratch([maximum(copied.get(), 0) * words], "int64").data)
        with k.if_(retry):
            address = k.cell(copies.astype("int64"))
            for layout, jobs in layouts:
                with k.loop(jobs.start, jobs.stop) as job, k.if_(table[job, Job.IRREGULAR] > 0):
                    size = k.let(table[job, Job.ENTRIES] * words * 8)
                    _regularize(k, table, job, layout, address.get())
                    address.add(size)
        k.reduce_jobs(table, job_kinds)
        irregular = k.cell(False)
        copied.set(0)
        with k.loop(0, len(kinds)) as job, k.if_(table[job, Job.IRREGULAR] > 0):
            irregular.set(const(True, "bool"))
            copied.add(table[job, Job.ENTRIES])
        again.set(all_of(irregular.get(), negate(retry)))


def _runs(items: Sequence[Any]) -> list[tuple[Any, range]]:
    groups = [list(places) for _, places in itertools.groupby(range(len(items)), items.__getitem__)]
    return [(items[places[0]], range(places[0], places[-1] + 1)) for places in groups]


def _lookup_fields(
    k: Primitives, lookup: Lookup, buffer: Callable[[te.Tensor], Expr]
) -> dict[int, Dim]:
    rows, ids, weights, pooling = lookup.rows, lookup.ids, lookup.weights, lookup.pooling
    id_count = product(ids.shape) if rows is None else ids.shape[0]
    usable = minimum(lookup.entries, id_count)
    fields: dict[int, Dim] = {}
    for field, tensor in ((_Field.ROWS, rows), (_Field.WEIGHTS, weights)):
        if tensor is not None:
            usable, fields[field] = minimum(usable, tensor.shape[0]), buffer(tensor)

    def text(node: str, message: Sequence[Piece]) -> Expr:
        return k.text(f"{node}: {message[0]}" if node else str(message[0])).astype("int64")

    row_words = segment_message if pooling.order == "sorted" else row_message
    inner = ids.shape[1:] if rows is None else lookup.inner_shape
    return {
        **fields,
        Job.ENTRIES: usable,
        _Field.TABLE: buffer(lookup.table),
        _Field.VOCABULARY: lookup.table.shape[0],
        _Field.DEFAULT_ID: pooling.default_id,
        _Field.DEFAULT_WEIGHT: int(np.float64(pooling.default_weight).view(np.int64)),
        _Field.IDS: buffer(ids) + pooling.id_column * tvm.DataType(str(ids.dtype)).itemsize,
        _Field.GIVEN: lookup.entries,
        _Field.ID_COUNT: id_count,
        _Field.WEIGHT_COUNT: 0 if weights is None else weights.shape[0],
        _Field.ROW_TEXT: text(pooling.row_node, row_words(0, 0)),
        _Field.ID_TEXT: text(pooling.id_node, index_message(0, 0)),
        _Field.ORDER_TEXT: text(pooling.row_node, unsorted_message(0)),
        **{_Field.INNER_SHAPE + axis: size for axis, size in enumerate(inner)},
    }


def embedding_bags(
    outputs: Sequence[tuple[Dim, Sequence[Lookup | te.Tensor]]],
) -> list[te.Tensor]:
    """For each `(bags, columns)`, a matrix of `bags` rows with the columns side by side.

    A column is a lookup in a table with at least one row, or a dense tensor of `bags` rows.
    """
    columns = [(index, column) for index, (_, group) in enumerate(outputs) for column in group]
    kinds = [_kind(column) for _, column in columns]
    widths, offsets = [0] * len(outputs), []
    for (index, _), kind in zip(columns, kinds, strict=True):
        offsets.append(widths[index])
        widths[index] += kind.width
    order = sorted(range(len(kinds)), key=lambda i: (repr(kinds[i].layout), repr(kinds[i])))
    used = (
        [c.table, c.ids, c.rows, c.weights] if isinstance(c, Lookup) else [c] for _, c in columns
    )
    inputs = list({id(x): x for tensors in used for x in tensors if x is not None}.values())

    def body(k: Primitives, *buffers: Buffer) -> None:
        addresses = [k.address(buffer.data).astype("int64") for buffer in buffers]
        by_tensor = {id(x): address for x, address in zip(inputs, addresses, strict=False)}
        inner_rank = max(kind.layout.inner_rank for kind in kinds if kind.layout)
        table = k.stack([len(order), _Field.INNER_SHAPE + max(inner_rank, 1)], "int64")
        for job, i in enumerate(order):
            (index, column), itemsize = columns[i], tvm.DataType(kinds[i].dtype).itemsize
            bags = outputs[index][0]
            if isinstance(column, Lookup):
                fields = _lookup_fields(k, column, lambda x: by_tensor[id(x)])
                # No bag would look at these entries.
                unseen = select(equal(bags, 0), 0, fields[Job.ENTRIES]) < column.entries
                fields[Job.IRREGULAR] = unseen.astype("int64")
            else:
                fields = {Job.ENTRIES: 0, Job.IRREGULAR: 0, _Field.TABLE: by_tensor[id(column)]}
            fields[Job.SEGMENTS], fields[_Field.OUT_STRIDE] = bags, widths[index]
            fields[_Field.OUT] = addresses[len(inputs) + index] + offsets[i] * itemsize
            for field, value in fields.items():
                k.store(table, [job, int(field)], value)
        _run(k, table, [kinds[i] for i in order])

    dtypes = {index: kind.dtype for (index, _), kind in zip(columns, kinds, strict=True)}
    shapes = [([bags, widths[i]], dtypes[i]) for i, (bags, _) in enumerate(outputs)]
    return opaque("embedding_bags", inputs, shapes, body)
