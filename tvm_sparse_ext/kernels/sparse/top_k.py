"""The largest elements of each row, earlier ones first among equals.

Each row has a heap of its winners so far. Nearly all elements fall short of the worst of those, and
that is found out a vector at a time.
"""

import functools
from collections.abc import Callable

import tvm
from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    as_expr,
    bit_length,
    const,
    dtype_of,
    equal,
    is_float,
    minimum,
    negate,
    select,
    static,
)
from ...ir.targets import on_gpu
from ...ir.workarounds import divisor, same_bits
from ..language.primitives import Primitives
from ..language.scalar import like, widen
from ..language.stage import opaque

_SIEVE = 16  # the elements that are tested together
_GROUPS = 32
_NOBODY = 2**62  # the column of a place in a heap that no element has taken yet


def ordered_bits(value: Expr) -> Expr:
    """An int32, or if need be an int64, that sorts as the value does."""
    dtype = dtype_of(value)
    if not is_float(dtype):
        if dtype in ("uint32", "uint64"):
            return same_bits(value, dtype[1:]) ^ tirx.min_value(dtype[1:])
        return value.astype("int64" if dtype == "int64" else "int32")
    value = widen(value)
    bits = tirx.reinterpret(f"int{tvm.DataType(dtype_of(value)).bits}", value)
    signs = bits >> like(tvm.DataType(dtype_of(bits)).bits - 1, bits)
    return ((bits & tirx.max_value(dtype_of(bits))) ^ signs) - signs


def float_of(key: Expr) -> Expr:
    """Undoes `ordered_bits`, but for the sign of zero."""
    dtype = dtype_of(key)
    sign_bit = like(tvm.DataType(dtype).bits - 1, key)
    signs = key >> sign_bit
    bits = ((key ^ signs) - signs) | signs << sign_bit
    return tirx.reinterpret(dtype.replace("int", "float"), bits)


def key_dtype(dtype: str) -> str:
    return "int64" if dtype in ("int64", "uint64", "float64") else "int32"


class Winners:
    """A heap of `count` keys and their columns, from `start` on in two vectors. The worst is on
    top."""

    def __init__(
        self, k: Primitives, keys: Buffer, columns: Buffer, start: Dim, count: Dim
    ) -> None:
        self._k, self._keys, self._columns = k, keys, columns
        self._start, self._count = k.let(start), count

    def clear(self, floor: Expr | None = None) -> None:
        """Empties the heap. At least `count` of the keys to come must reach the `floor`."""
        floor = tirx.min_value(str(self._keys.dtype)) if floor is None else floor
        with self._k.loop(0, self._count) as place:
            self._put(place, (floor, const(_NOBODY)))

    def entry(self, place: Dim) -> tuple[Expr, Expr]:
        at = self._start + place
        return self._k.let(self._keys[at]), self._k.let(self._columns[at])

    def _put(self, place: Dim, entry: tuple[Expr, Expr]) -> None:
        self._k.store(self._keys, self._start + place, entry[0])
        self._k.store(self._columns, self._start + place, entry[1])

    def _is_worse(self, left: tuple[Expr, Expr], right: tuple[Expr, Expr]) -> Expr:
        return self._k.let((left[0] < right[0]) | (equal(left[0], right[0]) & (left[1] > right[1])))

    def _replace_top(self, entry: tuple[Expr, Expr], size: Dim) -> None:
        k = self._k
        hole, sinks = k.cell(0), k.cell(size > 1)
        with k.while_(sinks.peek()):
            left = k.let(2 * hole.get() + 1)
            right = k.let(minimum(left + 1, size - 1))
            child = k.let(select(self._is_worse(self.entry(right), self.entry(left)), right, left))
            below = self.entry(child)
            sinks.set(self._is_worse(below, entry))
            with k.if_(sinks.get()):
                self._put(hole.get(), below)
                hole.set(child)
                sinks.set(2 * child + 1 < size)
        self._put(hole.get(), entry)

    def offer(self, key: Expr, column: Expr) -> None:
        entry = self._k.let(key), self._k.let(column)
        with self._k.if_(self._is_worse(self.entry(0), entry)):
            self._replace_top(entry, self._count)

    def offer_run(self, key: Callable[[Expr], Expr], first: Expr, size: int, used: Dim) -> None:
        """Offers `used` columns from `first` on. The keys of `size` of them may be read."""
        k = self._k
        worst, flags = self.entry(0)[0], k.local([size], "int32")
        with k.lanes(size) as i:
            k.store(
                flags,
                i,
                select(key(i) >= worst, const(1, "int32") << i.astype("int32"), const(0, "int32")),
            )
        mask = k.cell(const(0, "int32"))
        for i in range(size):
            mask.set(mask.peek() | flags[i])
        with k.while_(mask.peek() > 0):
            # The lowest bit that is set.
            i = k.let(31 - tirx.clz(mask.get() & -mask.get()).astype("int64"))
            mask.set(mask.get() & (mask.get() - 1))
            with k.if_(i < used):
                self.offer(key(i), first + i)

    def sort(self) -> None:
        """Puts the best first."""
        with self._k.loop(1, self._count) as done:
            size = self._k.let(self._count - done)
            last = self.entry(size)
            self._put(size, self.entry(0))
            self._replace_top(last, size)


def _floor(k: Primitives, key: Callable[[Expr], Expr], length: Dim, count: int, dtype: str) -> Expr:
    """A key that `count` elements reach, and not many more: the `count`th largest of the maxima of
    some groups. It spares the heap the early winners, whose branches cannot be predicted."""
    lowest = tirx.min_value(dtype)
    largest, ranks = k.local([_GROUPS], dtype), k.local([_GROUPS], dtype)
    with k.lanes(_GROUPS) as i:
        k.store(largest, i, lowest)
    with k.lanes(_GROUPS) as i:
        k.store(ranks, i, 0)
    with k.loop(0, length // _GROUPS) as row, k.lanes(_GROUPS) as i:
        k.store(largest, i, tirx.max(largest[i], key(row * _GROUPS + i)))
    with k.loop(0, _GROUPS) as other:
        own = k.let(largest[other])
        with k.lanes(_GROUPS) as i:
            k.store(ranks, i, ranks[i] + (own >= largest[i]).astype(dtype))
    floor = k.cell(lowest)
    with k.loop(0, _GROUPS) as i:
        floor.set(
            tirx.max(floor.peek(), select(k.let(ranks[i]) >= count, k.let(largest[i]), lowest))
        )
    return floor.get()


def _rank_short_row(
    k: Primitives, key: Callable[[Expr], Expr], length: Dim, emit: Callable[[Expr, Expr], None]
) -> None:
    """Calls `emit(rank, column)` for each column. It counts the better ones, without a branch."""
    size = max(1 << ((static(length) or _GROUPS) - 1).bit_length(), 2)
    keys, ranks = k.local([size], dtype_of(key(const(0)))), k.local([size], "int32")
    for array in (keys, ranks):
        with k.lanes(size) as i:
            k.store(array, i, 0)
    with k.loop(0, length) as column:
        k.store(keys, column, key(column))
    with k.loop(0, length) as other:
        own = k.let(keys[other])
        with k.lanes(size) as i:
            is_earlier = other.astype("int32") < i.astype("int32")
            is_better = select(
                is_earlier, (own >= keys[i]).astype("int32"), (own > keys[i]).astype("int32")
            )
            k.store(ranks, i, ranks[i] + is_better)
    with k.loop(0, length) as column:
        emit(k.let(ranks[column].astype("int64")), column)


def _rank_in_parts(k: Primitives, data: Buffer, out: Buffer) -> None:
    """Ranks each row on a GPU. Each thread finds the winners of one part of the columns, and then
    one ranks those. About `sqrt(length / count)` parts make the two steps equally long."""
    (rows, length), count, dtype = data.shape, out.shape[1], key_dtype(str(data.dtype))
    with k.if_(as_expr(count) > 0):
        parts = k.let(const(1) << (bit_length(k.let(length // divisor(count))) >> 1))
        keys, columns = (k.scratch([rows * parts * count], x) for x in (dtype, "int64"))
        best_keys = k.scratch([rows * count], dtype)

        def rank_part(row: Expr, part: Expr) -> None:
            winners = Winners(k, keys, columns, (row * parts + part) * count, count)
            winners.clear()
            with k.loop(0, (length - part + parts - 1) // parts) as step:
                column = k.let(part + step * parts)
                winners.offer(ordered_bits(data[row, column]), column)

        def rank_row(row: Expr) -> None:
            winners = Winners(k, best_keys, k.flat(out), row * count, count)
            winners.clear()
            with k.loop(row * parts * count, (row + 1) * parts * count) as i:
                winners.offer(keys[i], columns[i])
            winners.sort()

        k.map([rows, parts], rank_part)
        k.map([rows], rank_row)


def top_positions(data: te.Tensor, count: Dim) -> te.Tensor:
    """The columns of the `count` largest elements of each row."""
    (rows, length), dtype = data.shape, key_dtype(str(data.dtype))
    has_floor = (static(count) or _GROUPS) <= _GROUPS * 3 // 4

    def body(k: Primitives, data: Buffer, out: Buffer) -> None:
        def keys_of(row: Expr) -> Callable[[Expr], Expr]:
            return lambda column: ordered_bits(data[row, column])

        def rank_short(row: Expr) -> None:
            order = k.local([_GROUPS], "int64")
            _rank_short_row(k, keys_of(row), length, lambda rank, i: k.store(order, rank, i))
            with k.loop(0, count) as rank:
                k.store(out, [row, rank], order[rank])

        def rank_long(keys: Buffer, row: Expr) -> None:
            key, whole = keys_of(row), length // _SIEVE
            winners = Winners(k, keys, k.flat(out), row * count, count)
            winners.clear(_floor(k, key, length, int(count), dtype) if has_floor else None)
            with k.loop(0, whole) as run:
                first = k.let(run * _SIEVE)
                winners.offer_run(lambda i: key(first + i), first, _SIEVE, _SIEVE)
            with k.loop(whole * _SIEVE, length) as column:
                winners.offer(key(column), column)
            winners.sort()

        is_short = as_expr(length) <= _GROUPS
        if static(is_short) != 0:
            with k.if_(all_of(count > 0, is_short)):
                k.map([rows], rank_short, cost=8 * length)
        if static(is_short) != 1:
            with k.if_(all_of(count > 0, negate(is_short))):
                rank = functools.partial(rank_long, k.scratch([rows * count], dtype))
                k.map([rows], rank, cost=length // 2 + 100 * count)

    write = _rank_in_parts if on_gpu() else body
    return opaque("top_positions", [data], [([rows, count], "int64")], write)[0]
