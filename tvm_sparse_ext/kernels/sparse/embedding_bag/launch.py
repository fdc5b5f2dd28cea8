"""Fills the table of jobs and runs it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te

from ....ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    const,
    equal,
    maximum,
    minimum,
    negate,
    product,
    select,
)
from ...language.messages import (
    Piece,
    index_message,
    row_message,
    segment_message,
    unsorted_message,
)
from ...language.primitives import Job, JobKind, Primitives
from ...language.stage import opaque
from .columns import Lookup
from .jobs import Field, Kind, kind_of
from .pooling import reduction_of
from .repair import regularize

_JOBS_PER_BLOCK = 8


def _run(k: Primitives, table: Buffer, kinds: Sequence[Kind]) -> None:
    """Runs the jobs, and again after repairing any that are irregular. `kinds` has one for each
    job, with equal kinds and equal layouts side by side."""
    job_kinds = [
        JobKind(jobs, kind.width, 3 if kind.prefetch else 1, reduction_of(k, kind))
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
                    regularize(k, table, job, layout, address.get())
                    address.add(size)
        k.reduce_jobs(table, job_kinds)
        irregular = k.cell(False)
        copied.set(0)
        with k.loop(0, len(kinds)) as job, k.if_(table[job, Job.IRREGULAR] > 0):
            irregular.set(const(True, "bool"))
            copied.add(table[job, Job.ENTRIES])
        again.set(all_of(irregular.get(), negate(retry)))


def _runs(items: Sequence[Any]) -> list[tuple[Any, range]]:
    """Each run of equal items, as the item and its positions."""
    groups = [list(places) for _, places in itertools.groupby(range(len(items)), items.__getitem__)]
    return [(items[places[0]], range(places[0], places[-1] + 1)) for places in groups]


def _lookup_fields(
    k: Primitives, lookup: Lookup, buffer: Callable[[te.Tensor], Expr]
) -> dict[int, Dim]:
    rows, ids, weights, pooling = lookup.rows, lookup.ids, lookup.weights, lookup.pooling
    id_count = product(ids.shape) if rows is None else ids.shape[0]
    usable = minimum(lookup.entries, id_count)
    fields: dict[int, Dim] = {}
    for field, tensor in ((Field.ROWS, rows), (Field.WEIGHTS, weights)):
        if tensor is not None:
            usable, fields[field] = minimum(usable, tensor.shape[0]), buffer(tensor)

    def text(node: str, message: Sequence[Piece]) -> Expr:
        return k.text(f"{node}: {message[0]}" if node else str(message[0])).astype("int64")

    row_words = segment_message if pooling.order == "sorted" else row_message
    inner = ids.shape[1:] if rows is None else lookup.inner_shape
    return {
        **fields,
        Job.ENTRIES: usable,
        Field.TABLE: buffer(lookup.table),
        Field.VOCABULARY: lookup.table.shape[0],
        Field.DEFAULT_ID: pooling.default_id,
        Field.DEFAULT_WEIGHT: int(np.float64(pooling.default_weight).view(np.int64)),
        Field.IDS: buffer(ids) + pooling.id_column * tvm.DataType(str(ids.dtype)).itemsize,
        Field.GIVEN: lookup.entries,
        Field.ID_COUNT: id_count,
        Field.WEIGHT_COUNT: 0 if weights is None else weights.shape[0],
        Field.ROW_TEXT: text(pooling.row_node, row_words(0, 0)),
        Field.ID_TEXT: text(pooling.id_node, index_message(0, 0)),
        Field.ORDER_TEXT: text(pooling.row_node, unsorted_message(0)),
        **{Field.INNER_SHAPE + axis: size for axis, size in enumerate(inner)},
    }


def embedding_bags(
    outputs: Sequence[tuple[Dim, Sequence[Lookup | te.Tensor]]],
) -> list[te.Tensor]:
    """For each `(bags, columns)`, a matrix of `bags` rows with the columns side by side.

    A column is a lookup in a table with at least one row, or a dense tensor of `bags` rows.
    """
    columns = [(index, column) for index, (_, group) in enumerate(outputs) for column in group]
    kinds = [kind_of(column) for _, column in columns]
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
        by_tensor = {id(x): buffer for x, buffer in zip(inputs, buffers, strict=False)}

        def address(buffer: Buffer) -> Expr:
            return k.address(buffer.data).astype("int64")

        outs = list(map(address, buffers[len(inputs) :]))
        inner_rank = max(kind.layout.inner_rank for kind in kinds if kind.layout)
        table = k.stack([len(order), Field.INNER_SHAPE + max(inner_rank, 1)], "int64")

        def fill(job: int, i: int) -> None:
            (index, column), itemsize = columns[i], tvm.DataType(kinds[i].dtype).itemsize
            bags = outputs[index][0]
            if isinstance(column, Lookup):
                fields = _lookup_fields(k, column, lambda x: address(by_tensor[id(x)]))
                # No bag would look at these entries.
                unseen = select(equal(bags, 0), 0, fields[Job.ENTRIES]) < column.entries
                fields[Job.IRREGULAR] = unseen.astype("int64")
            else:
                fields = {
                    Job.ENTRIES: 0,
                    Job.IRREGULAR: 0,
                    Field.TABLE: address(by_tensor[id(column)]),
                }
            fields[Job.SEGMENTS], fields[Field.OUT_STRIDE] = bags, widths[index]
            fields[Field.OUT] = outs[index] + offsets[i] * itemsize
            for field, value in fields.items():
                k.store(table, [job, int(field)], value)

        for first in range(0, len(order), _JOBS_PER_BLOCK):
            # Always true. LLVM takes quadratic time on a long run of statements without a branch.
            with k.if_(first == 0 or negate(equal(address(table), 64 * first))):
                for job in range(first, min(first + _JOBS_PER_BLOCK, len(order))):
                    fill(job, order[job])
        _run(k, table, [kinds[i] for i in order])

    dtypes = {index: kind.dtype for (index, _), kind in zip(columns, kinds, strict=True)}
    shapes = [([bags, widths[i]], dtypes[i]) for i, (bags, _) in enumerate(outputs)]
    return opaque("embedding_bags", inputs, shapes, body)
