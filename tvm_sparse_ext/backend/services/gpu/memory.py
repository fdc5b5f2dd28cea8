"""Slots of device memory and of pinned memory. They only grow, so most calls allocate nothing."""

from ....ir.scalars import Expr, any_of, equal, maximum, negate, select
from ....runtime.native.abi import Slot
from ...code import At, Code, Routine
from ..records import GPU_SCRATCH_SLOTS, GpuWork, Workspace
from . import driver, results

_PINNED = -1  # as a slot's block


def _empty(c: Code, slot: At[Slot]) -> None:
    with c.if_(equal(slot.block, _PINNED)):
        driver.call(c, "cuMemFreeHost", slot.address)
    with c.else_(), c.if_(slot.address):
        driver.call(c, "cuMemFree", slot.address)
    slot.address = slot.capacity = slot.block = 0


@Routine
def _replace(c: Code, work: At[GpuWork], slot: At[Slot], size: Expr, is_pinned: Expr) -> None:
    """Gives a slot new memory, and says whether it could. One that has been too small once gets
    half as much again."""
    room = c.let(maximum(size + select(c.is_set(slot.address), size >> 1, 0), 1))
    with c.if_(slot.address):
        driver.enqueue(c, work, "cuStreamSynchronize")  # for what still uses it
        _empty(c, slot)
    error = c.cell(0)
    with c.if_(is_pinned):
        error.set(driver.call(c, "cuMemAllocHost", slot.field("address"), room))
    with c.else_():
        error.set(driver.call(c, "cuMemAlloc", slot.field("address"), room))
    with c.if_(error.get()):
        driver.note(work, error.get())
        slot.address = 0
        c.give()
    slot.capacity, slot.block = room + 1, select(c.is_set(is_pinned), _PINNED, 0)
    c.give(True)


@Routine
def grow(c: Code, work: At[GpuWork], slot: At[Slot], size: Expr, is_result: Expr) -> None:
    """Gives a slot of the program's room for `size` bytes, and says whether it could."""
    c.give_if(any_of(size < 0, size > 1 << 56))
    with c.if_(is_result), c.unless(slot.address):
        c.give_if(results.reuse(c, work, slot, size), True)
    c.give(_replace(c, work, slot, size, False))


def reserve(
    c: Code, work: At[GpuWork], slot: At[Slot], size: Expr, is_pinned: bool = False
) -> Expr:
    """The address of at least `size` bytes in the slot. Without them the routine gives 0."""
    with c.if_(negate(size < slot.capacity)):
        c.give_unless(_replace(c, work, slot, size, is_pinned))
    return slot.address


@Routine
def take_scratch(c: Code, work: At[GpuWork], size: Expr) -> None:
    """A kernel's scratch memory, or null. Its slots form a stack, and one stream uses them in turn,
    so freeing one needs no wait."""
    c.give_if(work.scratch_depth >= GPU_SCRATCH_SLOTS)
    address = reserve(c, work, work.scratch[work.scratch_depth], size)
    work.scratch_depth += 1
    c.give(address)


@Routine
def empty_all(c: Code, slots: At[Slot], count: Expr) -> None:
    with c.loop(0, count) as i:
        _empty(c, slots[i])


@Routine
def drop(c: Code, workspace: At[Workspace]) -> None:
    """Frees all that a workspace has on a device, where nothing of its own may be running."""
    work = workspace.on_gpu
    c.give_unless(work)
    count = work.gpu.description.slot_count
    with driver.on_device(c, work.gpu.context):
        empty_all(c, At(c, Slot, workspace.frame)[-count], count)
        empty_all(c, work.scratch, GPU_SCRATCH_SLOTS)
        for slot in (work.status, work.staged, work.staged_on_host, work.mail):
            empty_all(c, slot, 1)
        with c.if_(work.own_stream):
            driver.call(c, "cuStreamDestroy", work.own_stream)
    c.invoke("free", work)
    workspace.on_gpu = 0
