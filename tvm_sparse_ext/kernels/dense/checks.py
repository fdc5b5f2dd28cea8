"""Stages that only check. Each returns a token for later stages to wait on."""

from collections.abc import Sequence

from tvm import te

from ...ir.scalars import Buffer, Dim, Expr, as_index, negate, outside, product
from ..language.messages import Requirement, index_message
from ..language.primitives import Item, Primitives
from ..language.stage import TOKEN, opaque


def check_sizes(requirements: Sequence[Requirement]) -> te.Tensor:
    def body(k: Primitives, _token: Buffer) -> None:
        k.require_all(requirements)

    return opaque("check_sizes", [], [TOKEN], body)[0]


def check_all(conditions: te.Tensor, message: str) -> te.Tensor:
    """Raises `message` unless every element is true."""

    def body(k: Primitives, conditions: Buffer, _token: Buffer) -> None:
        flat, count = k.flat(conditions), product(conditions.shape)
        [failed] = k.find(count, lambda i: negate(flat[i]))
        k.require(failed >= count, message)

    return opaque("check_all", [conditions], [TOKEN], body)[0]


def check_indices(
    indices: te.Tensor, sizes: Sequence[Dim], applies: Expr, node: str = ""
) -> te.Tensor:
    """Raises if `applies` and an index is out of range. The indices cycle through `sizes`."""

    def body(k: Primitives, indices: Buffer, _token: Buffer) -> None:
        count = product(indices.shape) // len(sizes)
        grouped = k.flat(indices, [count, len(sizes)])

        def is_bad(axis: int) -> Item:
            return lambda i: outside(as_index(grouped[i, axis]), sizes[axis])

        with k.if_(applies):
            for axis, bad in enumerate(k.find(count, *map(is_bad, range(len(sizes))))):
                with k.if_(bad < count):
                    k.fail(*index_message(k.read(grouped, bad, axis), sizes[axis]))

    return opaque("check_indices", [indices], [TOKEN], body, node)[0]
