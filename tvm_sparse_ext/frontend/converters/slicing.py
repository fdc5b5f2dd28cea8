"""Operators that cut windows out of a tensor."""

from collections.abc import Sequence

from ... import op
from ...ir.scalars import (
    Dim,
    all_of,
    any_of,
    as_expr,
    clamp,
    describe,
    equal,
    maximum,
    select,
    static,
)
from ...ir.workarounds import divisor
from ...op.checks import valid_shape
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term
from ..library.indexing import gather
from ..library.shapes import concatenate, flatten, iota, permute, window
from ..registry import EVERY, converter
from ..values import Value


@converter("Slice", sizes=[1, 2], folds=True, moves=EVERY)
def slice_(c: Context, x: Value, begin: Value, size: Value) -> Value:
    starts, given = c.sizes(begin), c.sizes(size)
    expect(len(starts) == len(given) == x.rank, f"begin and size must have {x.rank} elements")
    sizes = [
        c.simplify(select(equal(count, -1), own - start, count))
        for own, start, count in zip(x.shape, starts, given, strict=True)
    ]
    inside = (
        all_of(start >= 0, count >= 0, start <= own, count <= own - start)
        for own, start, count in zip(x.shape, starts, sizes, strict=True)
    )
    where = [*describe(given), " at ", *describe(starts)]
    c.require(all_of(*inside), ["the slice of ", *where, " leaves the shape ", *describe(x.shape)])
    return window(c, x, starts, sizes)


def _strided_range(size: Dim, begin: Dim | None, end: Dim | None, stride: int) -> tuple[Dim, Dim]:
    """The first position and the length of `[begin:end:stride]`."""
    low, high = (0, size) if stride > 0 else (-1, size - 1)

    def resolve(position: Dim | None, default: Dim) -> Dim:
        if position is None:
            return default
        return clamp(select(as_expr(position) < 0, position + size, position), low, high)

    first = resolve(begin, low if stride > 0 else high)
    last = resolve(end, high if stride > 0 else low)
    span = last - first if stride > 0 else first - last
    return first, (maximum(span, 0) + abs(stride) - 1) // abs(stride)


@converter("StridedSlice", sizes=[1, 2], folds=True, moves=EVERY)
def strided_slice(
    c: Context,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    specs = list(zip(c.sizes(begin), c.sizes(end), c.integers(strides, "strides"), strict=True))
    expect(ellipsis_mask.bit_count() <= 1, "there may be only one ellipsis")
    ellipsis_mask = ellipsis_mask or 1 << len(specs)
    named = sum(not (ellipsis_mask | new_axis_mask) >> place & 1 for place in range(len(specs)))
    expect(named <= x.rank, f"too many indices for rank {x.rank}")
    starts: list[Dim] = []
    sizes: list[Dim] = []
    steps: list[int] = []
    shape: list[Dim] = []
    for place in range(max(len(specs), ellipsis_mask.bit_length())):
        if ellipsis_mask >> place & 1:
            whole = x.shape[len(starts) :][: x.rank - named]
            starts += [0] * len(whole)
            steps += [1] * len(whole)
            sizes += whole
            shape += whole
            continue
        if new_axis_mask >> place & 1:
            shape.append(1)
            continue
        own, (first, last, stride) = x.shape[len(starts)], specs[place]
        expect(stride != 0, "a stride must not be zero")
        if shrink_axis_mask >> place & 1:
            expect(stride > 0, "the stride of a single index must be positive")
            message = ["index ", first, " is outside an axis of size ", own]
            c.require(all_of(first >= -own, first < own), message)
            first, count, stride = select(as_expr(first) < 0, first + own, first), 1, 1
        else:
            first = None if begin_mask >> place & 1 else first
            last = None if end_mask >> place & 1 else last
            first, count = _strided_range(own, first, last, stride)
            shape.append(c.name_size(count))
        starts.append(first)
        sizes.append(count)
        steps.append(stride)
    result = c.reshape(window(c, x, starts, sizes, steps), shape)
    is_first_column = x.rank == 2 and result.rank == 1 and static(c.simplify(starts[1])) == 0
    if is_first_column and steps[0] == 1 and c.same_shape(result.shape, x.shape[:1]):
        result.covered_rows = x.covered_rows if shrink_axis_mask == 2 else None
    return result


def _pieces(c: Context, x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    pieces = []
    begin: list[Dim] = [0] * x.rank
    for length in lengths:
        pieces.append(window(c, x, begin, [*x.shape[:axis], length, *x.shape[axis + 1 :]]))
        begin[axis] += length
    return pieces


@converter("Unpack", folds=True, moves=EVERY)
def unpack(c: Context, x: Value, *, num: int, axis: int = 0) -> list[Value]:
    axis = c.axis(axis, x.rank)
    c.require(equal(x.shape[axis], num), [f"cannot unpack {num} from a size of ", x.shape[axis]])
    shape = [*x.shape[:axis], *x.shape[axis + 1 :]]
    return [c.reshape(piece, shape) for piece in _pieces(c, x, axis, [1] * num)]


@converter("Split", folds=True, moves=EVERY)
def split(c: Context, axis: Value, x: Value, *, num_split: int) -> list[Value]:
    along = c.axis(axis, x.rank)
    size = x.shape[along]
    c.require(equal(size % num_split, 0), ["cannot split a size of ", size, f" in {num_split}"])
    return _pieces(c, x, along, [size // num_split] * num_split)


@converter("SplitV", ignores=["num_split"], sizes=[1], folds=True, moves=EVERY)
def split_v(c: Context, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, given = c.axis(axis, x.rank), c.sizes(sizes)
    rest = x.shape[along] - sum(maximum(size, 0) for size in given)
    lengths = [c.simplify(select(equal(size, -1), rest, size)) for size in given]
    valid = all_of(equal(sum(lengths), x.shape[along]), *(size >= 0 for size in lengths))
    valid = all_of(valid, sum(select(equal(size, -1), 1, 0) for size in given) <= 1)
    c.require(valid, ["cannot split a size of ", x.shape[along], " into ", *describe(given)])
    return _pieces(c, x, along, lengths)


@converter("ReverseV2", folds=True, moves=EVERY)
def reverse(c: Context, x: Value, axes: Value) -> Value:
    listed = [c.axis(axis, x.rank) for axis in c.integers(axes, "axes")]
    expect(len(set(listed)) == len(listed), f"the axes {listed} repeat")
    begin = [size - 1 if axis in listed else 0 for axis, size in enumerate(x.shape)]
    return window(c, x, begin, x.shape, [-1 if axis in listed else 1 for axis in range(x.rank)])


@converter("Pad", "PadV2", sizes=[1], moves=EVERY)
def pad(c: Context, x: Value, paddings: Value, value: Value | None = None) -> Value:
    amounts = c.sizes(c.reshape(c.with_shape(paddings, [x.rank, 2], "the paddings"), [2 * x.rank]))
    c.require(*valid_shape(amounts))
    c.note_sizes(amounts)
    before, behind = amounts[::2], amounts[1::2]
    shape = c.new_shape(
        [c.simplify(sum(sizes)) for sizes in zip(before, x.shape, behind, strict=True)]
    )
    return c.apply(op.pad, x, before, shape, value or c.scalar(0, x.dtype))


@converter("MirrorPad", sizes=[1], moves=EVERY)
def mirror_pad(c: Context, x: Value, paddings: Value, *, mode: str) -> Value:
    amounts = c.sizes(flatten(c, c.with_shape(paddings, [x.rank, 2], "the paddings"), 2))
    skipped = int(mode == "REFLECT")  # the edge itself
    for axis, (before, behind) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        size = x.shape[axis]
        fits = (all_of(n >= 0, any_of(equal(n, 0), n <= size - skipped)) for n in (before, behind))
        c.require(
            all_of(*fits), ["cannot mirror a size of ", size, " by ", *describe([before, behind])]
        )
        if static(before) == static(behind) == 0:
            continue
        parts = []
        for first, count in ((before - 1 + skipped, before), (size - 1 - skipped, behind)):
            begin, shape, steps = [0] * x.rank, list(x.shape), [1] * x.rank
            begin[axis], shape[axis], steps[axis] = first, count, -1
            parts.append(window(c, x, begin, shape, steps))
        x = concatenate(c, [parts[0], x, parts[1]], axis)
        x = c.relabel(x, list(map(c.name_size, x.shape)))
    return x


@converter("Roll", sizes=[1], moves=EVERY)
def roll(c: Context, x: Value, shift: Value, axes: Value) -> Value:
    expect(shift.rank == axes.rank, "there must be a shift for each axis")
    shifts = c.sizes(c.with_shape(shift, axes.shape, "the shifts"))
    for amount, listed in zip(shifts, c.integers(axes, "axes"), strict=True):
        axis = c.axis(listed, x.rank)
        size = x.shape[axis]
        last = c.name_size(as_expr(amount) % divisor(size))
        head, tail = _pieces(c, x, axis, [c.name_size(size - last), last])
        x = c.relabel(concatenate(c, [tail, head], axis), x.shape)
    return x


@converter("ReverseSequence", ranks={1: 1}, moves=EVERY)
def reverse_sequence(
    c: Context, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0
) -> Value:
    expect(
        seq_dim != batch_dim and min(seq_dim, batch_dim) >= 0,
        "the axes must differ, and not be negative",
    )
    order = [batch_dim, seq_dim, *(a for a in range(x.rank) if a not in (batch_dim, seq_dim))]
    x = permute(c, x, order)
    batch, steps = x.shape[:2]
    lengths = c.with_shape(lengths, [batch], "the lengths")
    ends = Term(c, c.reshape(lengths, [batch, 1])).cast("int64")
    c.require_all(
        ((ends >= 0) & (ends <= steps)).value, "a length is negative or over that of the axis"
    )
    places = Term(c, iota(c, steps))
    sources = (ends - places - 1).where(places < ends, places)
    return permute(c, gather(c, x, sources.value, 1, 1), [order.index(a) for a in range(x.rank)])
