"""Set operations on groups of integers or strings."""

from collections.abc import Callable

from tvm import te

from ...ir.scalars import Buffer, Dim, Expr, all_of, any_of, maximum, minimum, negate, select
from ...ir.workarounds import divisor
from ..language.primitives import Primitives
from ..language.stage import opaque
from ..text.spans import String, is_before

#: Whether each keeps what is only in the first set, what is in both, and what is only in the other.
OPERATIONS = {
    "a-b": (True, False, False),
    "b-a": (False, False, True),
    "intersection": (False, True, False),
    "union": (True, True, True),
}

Order = Callable[[Expr, Expr], Expr]


def _heap_sort(k: Primitives, items: Buffer, begin: Expr, count: Expr, precedes: Order) -> None:
    """Sorts `count` items in place. The first rounds build the heap, and each later one moves its
    top to the end."""
    building = k.let(count >> 1)
    with k.loop(0, building + maximum(count - 1, 0)) as step:
        size = k.let(count - maximum(step - building + 1, 0))
        hole = k.cell(maximum(building - 1 - step, 0))
        item = k.cell(items[begin + hole.get()])
        with k.if_(step >= building):
            top = item.get()
            item.set(items[begin + size])
            k.store(items, begin + size, top)
        sinks = k.cell(2 * hole.get() + 1 < size)
        with k.while_(sinks.peek()):
            left = k.let(2 * hole.get() + 1)
            right = k.let(minimum(left + 1, size - 1))
            child = k.let(select(precedes(items[begin + left], items[begin + right]), right, left))
            sinks.set(precedes(item.get(), items[begin + child]))
            with k.if_(sinks.get()):
                k.store(items, begin + hole.get(), items[begin + child])
                hole.set(child)
                sinks.set(2 * child + 1 < size)
        k.store(items, begin + hole.get(), item.get())


def combine_sets(
    values: te.Tensor, splits: te.Tensor, groups: Dim, *data: te.Tensor, operation: str
) -> list[te.Tensor]:
    """Combines run `g` of int64 `values` with run `g + groups`. With `data` they are its spans.

    Gives a vector in which each sorted result starts at the sum of its operands' offsets in their
    own halves, and the length of each result.
    """
    keeps = OPERATIONS[operation]

    def body(k: Primitives, values: Buffer, splits: Buffer, *rest: Buffer) -> None:
        *data, out, counts = rest
        items = k.scratch(values.shape, "int64")
        k.hides_values = True

        def precedes(left: Expr, right: Expr) -> Expr:
            if data:
                return is_before(k, String.at(k, data[0], left), String.at(k, data[0], right))
            return k.let(left < right)

        def sort(run: Expr) -> None:
            with k.loop(splits[run], splits[run + 1]) as i:
                k.store(items, i, values[i])
            _heap_sort(k, items, k.let(splits[run]), k.let(splits[run + 1] - splits[run]), precedes)

        def merge(group: Expr) -> None:
            cursors = [k.cell(splits[run]) for run in (group, group + groups)]
            ends = [k.let(splits[run + 1]) for run in (group, group + groups)]
            first, count = k.let(cursors[0].get() + cursors[1].get() - splits[groups]), k.cell(0)
            with k.while_(any_of(*(x.peek() < end for x, end in zip(cursors, ends, strict=True)))):
                a, b = (x.get() for x in cursors)
                place = k.cell(select(a < ends[0], a, b))
                with k.if_(all_of(a < ends[0], b < ends[1])):
                    place.set(select(precedes(items[b], items[a]), b, a))
                least = k.let(items[place.get()])
                for cursor, end in zip(cursors, ends, strict=True):
                    goes_on = k.cell(cursor.get() < end)
                    with k.while_(goes_on.peek()):
                        is_equal = k.let(negate(precedes(least, items[cursor.get()])))
                        cursor.add(is_equal.astype("int64"))
                        goes_on.set(all_of(is_equal, cursor.get() < end))
                in_a, in_b = cursors[0].get() > a, cursors[1].get() > b
                k.store(out, first + count.get(), least)
                count.add(select(in_a, select(in_b, int(keeps[1]), int(keeps[0])), int(keeps[2])))
            k.store(counts, group, count.get())

        cost = 16 * (values.shape[0] // divisor(groups) + 1)
        k.map([2 * groups], sort, cost)
        k.map([groups], merge, cost)

    outputs = [(values.shape, "int64"), ([groups], "int64")]
    return opaque("combine_sets", [values, splits, *data], outputs, body)
