"""Updates the rows of a dense tensor."""

from collections.abc import Callable

from tvm import te

from ...ir.scalars import Buffer, Expr, as_index, minimum, negate, outside, select
from ..language import scalar
from ..language.messages import index_message
from ..language.primitives import Primitives
from ..language.stage import opaque

_STRETCH = 256

UPDATES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "update": lambda _, new: new,
    "add": scalar.add,
    "sub": scalar.subtract,
    "max": lambda old, new: select(new > old, new, old),
    "min": lambda old, new: select(new < old, new, old),
}


def scatter_rows(data: te.Tensor, places: te.Tensor, updates: te.Tensor, how: str) -> te.Tensor:
    """The matrix `data`, after each row of `updates` has in turn been applied to the row at its
    place. A place that is out of range is skipped."""
    (rows, width), dtype = data.shape, str(data.dtype)

    def body(k: Primitives, data: Buffer, places: Buffer, updates: Buffer, out: Buffer) -> None:
        def apply(stretch: Expr) -> None:
            first = k.let(stretch * _STRETCH)
            length = k.let(minimum(width - first, _STRETCH))
            with k.loop(0, places.shape[0]) as i:
                row = k.let(places[i])
                with k.if_(negate(outside(row, rows))):
                    with k.loop(first, first + length) as j:
                        value = UPDATES[how](scalar.widen(out[row, j]), scalar.widen(updates[i, j]))
                        k.store(out, [row, j], value.astype(dtype))

        source, target = k.flat(data), k.flat(out)
        k.map(source.shape, lambda i: k.store(target, i, source[i]))
        k.map(
            [(width + _STRETCH - 1) // _STRETCH],
            apply,
            places.shape[0] * select(width > _STRETCH, _STRETCH, 0),
        )

    return opaque("scatter_rows", [data, places, updates], [(data.shape, dtype)], body)[0]


def invert_permutation(places: te.Tensor, node: str = "") -> te.Tensor:
    """For each number, where it is in a vector that must hold each of its own positions once."""
    count, dtype = places.shape[0], str(places.dtype)

    def body(k: Primitives, places: Buffer, out: Buffer) -> None:
        [bad] = k.find(count, lambda i: outside(as_index(places[i]), count))
        with k.if_(bad < count):
            k.fail(*index_message(k.read(places, bad), count))
        k.map([count], lambda i: k.store(out, i, -1))
        k.scatter(count, lambda i: as_index(places[i]), lambda i: i.astype(dtype), out)
        [missing] = k.find(count, lambda i: out[i] < 0)
        k.require(missing >= count, "a number is there twice, and ", missing, " is not there")

    return opaque("invert_permutation", [places], [([count], dtype)], body, node)[0]
