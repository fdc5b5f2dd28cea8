"""SparseToDense: an injective stage finds each entry's place, then a scatter writes it."""

from collections.abc import Sequence

from tvm import te

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_index,
    describe,
    equal,
    maximum,
    outside,
    ravel,
    select,
)
from ..language.primitives import Primitives
from ..language.stage import injective, opaque


def dense_places(sparse_indices: te.Tensor, shape: Sequence[Dim]) -> te.Tensor:
    """The row-major position of each entry, or -1 for one that is out of bounds."""
    rank = len(sparse_indices.shape)

    def place(entry: Expr) -> Expr:
        # The indices may be a matrix, a vector or a scalar.
        index = [as_index(sparse_indices[(entry, axis)[:rank]]) for axis in range(len(shape))]
        return select(any_of(*map(outside, index, shape)), -1, ravel(index, shape))

    return injective("dense_places", [sparse_indices.shape[0] if rank else 1], place)


def scatter_values(
    places: te.Tensor,
    shape: Sequence[Dim],
    sparse_values: te.Tensor,
    default_value: te.Tensor,
    validate_indices: bool = True,
    node: str = "",
) -> te.Tensor:
    """A tensor of `default_value` with each entry at its place from `dense_places`. With
    `validate_indices` the places must increase; without, the last of equal ones wins."""
    entries = places.shape[0]

    def body(k: Primitives, places: Buffer, values: Buffer, default: Buffer, out: Buffer) -> None:
        def value(entry: Expr) -> Expr:
            return values[entry] if len(values.shape) else values[()]

        bad, unordered = k.find(
            entries,
            lambda i: places[i] < 0,
            lambda i: all_of(i > 0, places[i] <= places[maximum(i - 1, 0)]),
        )
        if validate_indices:
            with k.if_(unordered < bad):
                with k.if_(equal(k.read(places, unordered), k.read(places, unordered - 1))):
                    k.fail("the index of entry ", unordered, " is repeated")
                k.fail("the index of entry ", unordered, " is out of order")
        k.require(
            bad >= entries, "the index of entry ", bad, " is out of bounds for ", *describe(shape)
        )
        flat = k.flat(out)
        with k.if_(any_of(validate_indices, unordered >= entries)):
            k.spread(entries, lambda i: places[i], value, lambda _: default[()], flat)
        with k.else_():
            k.map(flat.shape, lambda place: k.store(flat, place, default[()]))
            k.scatter(entries, lambda i: places[i], value, flat)

    inputs = [places, sparse_values, default_value]
    return opaque("scatter_values", inputs, [(shape, str(sparse_values.dtype))], body, node)[0]
