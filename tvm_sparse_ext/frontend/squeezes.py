"""Follows the results of `Squeeze` without axes, whose rank depends on the inputs.

Ranks are static here, so such a tensor keeps its open axes, and `Value.squeezable` lists them.
Element-wise operators pass that on, and the model drops those axes from an output when they have
size 1. Any other reader gets a check that they do not.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..ir.scalars import all_of, describe, equal, static
from .context import Context
from .registry import CONVERTERS
from .values import Value

_IGNORE_THE_RANK = ("Reshape", "Size")


def track_squeezes(
    c: Context, operands: Sequence[Value], attributes: Mapping[str, Any], results: list[Value]
) -> list[Value]:
    """The results of the current node, with the axes that TensorFlow's may lack."""
    if c.op == "Squeeze" and not attributes.get("squeeze_dims"):
        axes = tuple(a for a, size in enumerate(results[0].shape) if static(size) is None)
        return [_with_axes(results[0], axes)]
    squeezed = [x for x in operands if x.squeezable]
    if not squeezed or CONVERTERS[c.op].passes_on:
        return results
    if c.op in _IGNORE_THE_RANK and squeezed == [operands[0]]:
        return [_with_axes(results[0], ())]
    if CONVERTERS[c.op].elementwise or CONVERTERS[c.op].keeps_shape:
        axes_left = _after_broadcast(c, operands, results[0].rank)
        if axes_left is not None:
            return [_with_axes(results[0], axes_left)]
    for value in squeezed:
        require_rank(c, value)
    return [_with_axes(x, ()) for x in results]


def require_rank(c: Context, value: Value) -> None:
    """Refuses the inputs for which TensorFlow's tensor would have fewer axes than this one."""
    message = ["a Squeeze without axes before it would drop an axis of ", *describe(value.shape)]
    sizes = (value.shape[axis] for axis in value.squeezable)
    c.require(all_of(*(~equal(size, 1) for size in sizes)), [*message, "; give it its axes"])


def _after_broadcast(c: Context, operands: Sequence[Value], rank: int) -> tuple[int, ...] | None:
    """The squeezable axes of an element-wise result, or None if dropping some would make the
    operands line up in another way."""
    if all(x.squeezable in ((), (0,)) for x in operands):  # to broadcasting, a first 1 is nothing
        return (0,) if all(x.squeezable for x in operands if x.rank == rank) else ()
    first = next(x for x in operands if x.squeezable not in ((), (0,)))
    trailing = first.rank - 1 - first.squeezable[-1]
    alike = (
        x.squeezable == first.squeezable and c.same_shape(x.shape, first.shape)
        if x.squeezable
        else x.rank <= trailing
        for x in operands
    )
    return first.squeezable if all(alike) else None


def _with_axes(value: Value, axes: tuple[int, ...]) -> Value:
    return value if value.squeezable == axes else dataclasses.replace(value, squeezable=axes)
