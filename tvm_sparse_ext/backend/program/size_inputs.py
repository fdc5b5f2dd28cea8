"""Reads the inputs of a GPU program that hold sizes, such as the dense shapes of sparse tensors.

Most callers have them on the host. Reading them from the device takes a wait before any work can
start, so where they have been predictable they are guessed instead: each is what it was last time,
or the batch size if it was that. A kernel compares, and gives up on the run if a guess is wrong.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

from tvm import relax, tirx

from ...ir.bindings import callee_name
from ...ir.functions import kernel_function
from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    as_expr,
    dtype_of,
    equal,
    minimum,
    negate,
    select,
    static,
    symbol,
    tensor_buffer,
)
from ...ir.values import shape_of
from ...kernels.language.gpu import Gpu
from ...runtime.native import abi
from .frame import Tensor
from .kernels import Kernel
from .steps import Steps

_TRUSTED, _AFTER_A_MISS = 1, -64  # right guesses in a row


class _Field(IntEnum):
    """The columns of a table with a row for each size. It lasts from call to call."""

    ADDRESS = 0
    IS_FIRST = 1
    VALUE = 2
    IS_BATCH = 3


def _read_from_device(k: Gpu, table: Buffer, record: Buffer, batch: Expr) -> None:
    count, is_careful = table.shape[0], k.host.is_careful()
    is_trusted = k.let(record[0] >= _TRUSTED)
    guesses = k.let(all_of(is_trusted, negate(is_careful)))
    with k.loop(0, count) as i:
        k.store(
            table,
            [i, _Field.VALUE],
            select(table[i, _Field.IS_BATCH] > 0, batch, table[i, _Field.VALUE]),
        )
    shared, found = k.share(table), k.scratch([count], "int64")

    def compare(i: Expr) -> None:
        size = k.let(k.view(shared[i, _Field.ADDRESS].astype("uint64"), [1], "int64")[0])
        k.store(found, i, size)
        with k.if_(all_of(guesses, negate(equal(size, shared[i, _Field.VALUE])))):
            k.host.give_up()

    k.map([count], compare)
    with k.if_(negate(guesses)):
        sizes, is_right = k.fetch(found), k.cell(True)
        with k.loop(0, count) as i:
            size = k.let(sizes[i])
            is_right.set(all_of(is_right.get(), equal(size, table[i, _Field.VALUE])))
            is_batch = all_of(table[i, _Field.IS_FIRST] > 0, equal(size, batch))
            k.store(table, [i, _Field.VALUE], size)
            k.store(table, [i, _Field.IS_BATCH], is_batch.astype("int64"))
        after_miss = select(is_trusted, _AFTER_A_MISS, minimum(record[0], 0))
        k.store(record, 0, select(is_right.get(), record[0] + 1, after_miss))


def _reader(count: int) -> tirx.PrimFunc:
    k, batch = Gpu(), symbol("batch")
    table = tensor_buffer([count, len(_Field)], "int64", "table")
    record, are_on_host = tensor_buffer([1], "int64", "record"), k.cell(True)
    with k.loop(0, count) as i:
        twin = k.let(tirx.call_extern("int32", abi.HAS_TWIN, table[i, _Field.ADDRESS]))
        are_on_host.set(all_of(are_on_host.get(), twin > 0))
    with k.if_(are_on_host.get()), k.loop(0, count) as i:
        size = k.view(k.let(table[i, _Field.ADDRESS]).astype("uint64"), [1], "int64")
        k.store(table, [i, _Field.VALUE], k.read(size, 0))
    with k.else_():
        _read_from_device(k, table, record, batch)
    return kernel_function([table, record, batch], k.finish())


def size_inputs(function: relax.Function) -> list[Expr]:
    """The parameters that the function reads as sizes, outside any branch or loop."""
    values = (binding.value for block in function.body.blocks for binding in block.bindings)
    read = {x.args[0] for x in values if callee_name(x) == "relax.tensor_to_shape"}
    return [
        x
        for x in function.params
        if x in read and dtype_of(x) == "int64" and static(shape_of(x)[0])
    ]


def read_size_inputs(
    steps: Steps, tensors: Sequence[Tensor], batch: Dim
) -> tuple[Kernel, list[Tensor]]:
    """Adds the step that reads the tensors. Gives the kernel that it calls, and the tensors with
    their values."""
    frame, count = steps.frame, sum(int(tensor.sizes[0]) for tensor in tensors)
    table, read, row = frame.reserve(count * len(_Field)), [], 0

    def field(row: int, which: _Field) -> Expr:
        return table + 8 * (row * len(_Field) + which)

    for tensor in tensors:
        rows = range(row, row + int(tensor.sizes[0]))
        row = rows.stop
        for place, own in enumerate(rows):
            steps.c.write(field(own, _Field.ADDRESS), steps.load(tensor.address) + 8 * place)
            steps.c.write(field(own, _Field.IS_FIRST), int(place == 0))
        read.append(
            replace(tensor, values=tuple(frame.word_at(field(i, _Field.VALUE)) for i in rows))
        )
        steps.count_step()
    kernel = Kernel("read_sizes", _reader(count))
    record = Tensor(frame.reserve(1), [1], "int64")
    steps.call(kernel, [Tensor(table, [count, len(_Field)], "int64"), record, as_expr(batch)])
    return kernel, read
