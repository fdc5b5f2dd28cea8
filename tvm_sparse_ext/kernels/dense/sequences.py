"""Running sums, row partitions and partitions by label."""

from tvm import te

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    as_index,
    const,
    equal,
    is_integer,
    maximum,
    outside,
    product,
    static,
)
from ...ir.workarounds import divisor
from ..language.messages import index_message
from ..language.primitives import Primitives
from ..language.scalar import working_dtype
from ..language.stage import injective, opaque
from .arithmetic import COMBINERS


def iota(count: Dim) -> te.Tensor:
    return injective("iota", [count], lambda i: i)


def cumsum(
    data: te.Tensor, axis: int, exclusive: bool, reverse: bool, multiplies: bool = False
) -> te.Tensor:
    combine = COMBINERS["prod" if multiplies else "sum"]
    dtype, length = str(data.dtype), data.shape[axis]
    shape = [product(data.shape[:axis]), length, product(data.shape[axis + 1 :])]

    def body(k: Primitives, data: Buffer, out: Buffer) -> None:
        data, out = k.flat(data, shape), k.flat(out, shape)

        def place(outer: Dim, step: Expr, inner: Dim) -> tuple[Dim, ...]:
            return outer, length - 1 - step if reverse else step, inner

        def emit(index: tuple[Dim, ...], earlier: Expr) -> None:
            total = earlier if exclusive else combine(earlier, data[index].astype(earlier.ty.dtype))
            k.store(out, index, total.astype(dtype))

        def along_line(outer: Expr, inner: Expr) -> None:
            total = k.cell(const(int(multiplies), working_dtype(dtype)))
            with k.loop(0, length) as step:
                emit(place(outer, step, inner), total.get())
                element = data[place(outer, step, inner)].astype(working_dtype(dtype))
                total.set(combine(total.get(), element))

        # Floats are added in order, as in TensorFlow, so only their lines run in parallel.
        if is_integer(dtype) and not multiplies and static(shape[0]) == static(shape[2]) == 1:
            zero = const(0)
            k.scan(
                length,
                lambda i: as_index(data[place(zero, i, zero)]),
                lambda i, s: emit(place(zero, i, zero), s),
            )
        else:
            k.map([shape[0], shape[2]], along_line, cost=2 * length)

    return opaque("cumsum", [data], [(data.shape, dtype)], body)[0]


def row_ids(splits: te.Tensor, count: Dim, node: str = "") -> te.Tensor:
    """The row of each of `count` items, after checking that the splits partition them."""
    rows = splits.shape[0] - 1

    def body(k: Primitives, splits: Buffer, out: Buffer) -> None:
        k.require(rows >= 0, "the row splits must not be empty")
        first, last = (as_index(k.read(splits, i)) for i in (0, rows))
        k.require(equal(first, 0), "the row splits must start at 0, not ", first)
        k.require(equal(last, count), "the row splits must end at ", count, ", not ", last)
        [unsorted] = k.find(rows, lambda r: splits[r + 1] < splits[r])
        k.require(unsorted >= rows, "the row splits decrease at position ", unsorted + 1)

        def label(row: Expr) -> None:
            with k.loop(as_index(splits[row]), as_index(splits[row + 1])) as item:
                k.store(out, item, row)

        k.map([rows], label, cost=count // divisor(rows) + 8)

    return opaque("row_ids", [splits], [([count], "int64")], body, node)[0]


def group_labels(labels: te.Tensor, groups: int, node: str = "") -> list[te.Tensor]:
    """Where each group starts, and the positions in a stable order by label."""
    count = labels.shape[0]

    def body(k: Primitives, labels: Buffer, starts: Buffer, order: Buffer) -> None:
        [bad] = k.find(count, lambda i: outside(as_index(labels[i]), groups))
        with k.if_(bad < count):
            k.fail(*index_message(k.read(labels, bad), groups))
        ranks = k.scratch([count], "int64")
        k.sort(count, lambda i: as_index(labels[i]), groups, starts, ranks)
        k.map([count], lambda i: k.store(order, ranks[i], i))

    return opaque(
        "group_labels", [labels], [([groups + 1], "int64"), ([count], "int64")], body, node
    )


def count_runs(lengths: te.Tensor) -> list[te.Tensor]:
    """The splits of runs of these lengths, none negative, and then their sum and the largest."""
    count = lengths.shape[0]

    def body(k: Primitives, lengths: Buffer, splits: Buffer, sizes: Buffer) -> None:
        def summarize(_: Expr) -> None:
            longest = k.cell(0)
            with k.loop(0, count) as i:
                longest.set(maximum(longest.peek(), lengths[i]))
            k.store(splits, 0, 0)
            k.store(sizes, 0, splits[count])
            k.store(sizes, 1, longest.get())

        k.scan(
            count,
            lengths.__getitem__,
            lambda i, before: k.store(splits, i + 1, before + lengths[i]),
        )
        k.map([1], summarize)

    return opaque("count_runs", [lengths], [([count + 1], "int64"), ([2], "int64")], body)


def run_indices(splits: te.Tensor, count: Dim) -> te.Tensor:
    """For each of the `count` items of runs that `count_runs` has split: its run, and its place."""
    runs = splits.shape[0] - 1

    def body(k: Primitives, splits: Buffer, out: Buffer) -> None:
        def label(run: Expr) -> None:
            first = k.let(splits[run])
            with k.loop(0, splits[run + 1] - first) as place:
                k.store(out, [first + place, 0], run)
                k.store(out, [first + place, 1], place)

        k.map([runs], label, cost=count // divisor(runs) + 8)

    return opaque("run_indices", [splits], [([count, 2], "int64")], body)[0]
