"""Outputs that stay on the device. The caller owns each, and its memory then serves a later call.

That call must be on the same stream, since the caller may free a tensor that a kernel of its own
has yet to read.
"""

from ctypes import Structure, sizeof

from ....ir.scalars import Expr, all_of, equal
from ....runtime.native.abi import Slot, Word, fields
from ...code import At, Code, Routine, Variable
from ..dlpack import ManagedTensor
from ..records import GpuWork
from . import driver

_SPARE_COUNT, _SMALL_BYTES = 64, 1 << 20


class Result(Structure):
    """An output that the caller owns. The tensor's sizes follow it, and without a capacity its
    elements follow those."""

    _fields_ = [
        *fields(tensor=ManagedTensor),
        *fields("capacity", "context", "stream", sizes=Word * 0),
    ]


class _Spares(Structure):
    _fields_ = fields("turn", results=Word * _SPARE_COUNT)


SPARES = Variable("tse.gpu_spares", _Spares)


@Routine
def _discard(c: Code, result: At[Result]) -> None:
    c.give_unless(result)
    with c.if_(result.capacity), driver.on_device(c, result.context):
        driver.call(c, "cuMemFree", result.tensor.data)
    c.invoke("free", result)


@Routine
def delete_result(c: Code, result: At[Result]) -> None:
    """DLPack's deleter. Where there is no room, the spares take turns to go."""
    with c.unless(result.capacity):
        c.give(_discard(c, result))
    spares = c.variable(SPARES)
    with c.loop(0, _SPARE_COUNT) as i:
        c.give_if(c.swap_if_equal(spares.field("results") + 8 * i, 0, result))
    turn = c.atomic("add", spares.field("turn"), 1) & (_SPARE_COUNT - 1)
    _discard(c, c.atomic("xchg", spares.field("results") + 8 * turn, result))


@Routine
def reuse(c: Code, work: At[GpuWork], slot: At[Slot], size: Expr) -> None:
    """Gives an empty slot the memory of a deleted result, and says whether one was suitable."""
    with c.loop(0, _SPARE_COUNT) as i:
        place = c.variable(SPARES).field("results") + 8 * i
        with c.if_(c.atomic_read(place)):
            spare = At(c, Result, c.atomic("xchg", place, 0))
            with c.if_(spare):
                fits = all_of(size < spare.capacity, spare.capacity <= 4 * size + _SMALL_BYTES)
                is_own = all_of(
                    equal(spare.context, work.gpu.context), equal(spare.stream, work.stream)
                )
                with c.if_(all_of(fits, is_own)):
                    slot.address, slot.capacity = spare.tensor.data, spare.capacity
                    c.invoke("free", spare)
                    c.give(True)
                with c.unless(c.swap_if_equal(place, 0, spare)):
                    _discard(c, spare)


@Routine
def discard_spares(c: Code) -> None:
    with c.loop(0, _SPARE_COUNT) as i:
        _discard(c, c.atomic("xchg", c.variable(SPARES).field("results") + 8 * i, 0))


def new_result(c: Code, rank: Expr, host_bytes: Expr) -> At[Result]:
    """A zeroed `Result` with room for its sizes and `host_bytes`. Without memory the routine gives
    0."""
    result = At(c, Result, c.invoke("calloc", sizeof(Result) + 8 * rank + host_bytes, 1))
    c.give_unless(result)
    result.tensor.shape, result.tensor.deleter = result.sizes, delete_result.address(c)
    return result
