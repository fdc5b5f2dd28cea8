"""Gathers, and operators that pick out a data-dependent number of elements."""

import numpy as np

from ... import op
from ...op.operands import expect
from ..context import Context
from ..registry import converter
from ..values import Value


@converter("GatherV2", folds=True)
def gather_v2(c: Context, x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    along = c.axis(axis, x.rank)
    return gather(c, x, indices, along if along or not batch_dims else batch_dims, batch_dims)


@converter("Gather", "ResourceGather", folds=True)
def gather_rows(c: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    return gather(c, x, indices, batch_dims, batch_dims)


def gather(c: Context, x: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Value:
    small = x.fits_on_host and indices.fits_on_host and not batch_dims and axis < x.rank
    if small and indices.is_constant and (arrays := c.on_host(x, indices)):
        inside = np.all((arrays[1] >= 0) & (arrays[1] < x.shape[axis]))
        expect(bool(inside), f"an index of {arrays[1]} is not in [0, {x.shape[axis]})")
        return Value.of_elements(arrays[0].take(arrays[1], axis), x.dtype)
    return c.apply(op.gather, x, indices, axis, batch_dims, node=c.node)


@converter("GatherNd", "ResourceGatherNd")
def gather_nd(c: Context, x: Value, indices: Value) -> Value:
    return c.apply(op.gather_nd, x, indices, node=c.node)


@converter("Where")
def where(c: Context, x: Value) -> Value:
    return c.apply(op.nonzero, x, node=c.node)


@converter("Unique")
def unique(c: Context, x: Value, *, out_idx: str = "int32") -> list[Value]:
    return c.apply(op.unique, x, out_idx, node=c.node)
