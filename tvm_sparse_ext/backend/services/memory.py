"""Slots of memory, and the workspaces that hold them from one call to the next."""

from ctypes import sizeof

from ...ir.scalars import Expr, all_of, any_of, equal, maximum, minimum, select
from ...runtime.native.abi import CUDA_DEVICE, Slot, Word
from ..code import At, Code, Routine
from .blocks import contents, free_block, free_spares, new_block
from .gpu import memory as gpu_memory
from .records import MOST_THREADS, SCRATCH_SLOTS, Model, Workspace, current

# `make memcheck` changes the public ones of these, to get an exact allocation for each tensor.
STACKED_SCRATCH = SCRATCH_SLOTS
SLACK_SHIFT = 2  # a slot grows by a quarter more than it must
COPIED_BYTES = 2048
"""A smaller result is copied, and leaves its slot for the next call."""

KEPT_BYTES = 1 << 25
"""A workspace that holds more is dropped after its call, unless such calls keep coming."""

ENTRY_SLOTS, SLOTS_PER_INPUT = 2, 2

LEASED_BYTES, _LEASED_CALLS, _SOON = 1 << 28, 64, 8


def _forget(work: At[Workspace], slot: At[Slot]) -> None:
    work.held_bytes -= slot.capacity
    slot.address = slot.capacity = slot.block = 0


@Routine
def release(c: Code, work: At[Workspace], slot: At[Slot]) -> None:
    free_block(c, slot.block)
    _forget(work, slot)


@Routine
def grow(c: Code, work: At[Workspace], slot: At[Slot], size: Expr, is_result: Expr) -> None:
    """Gives the slot new memory of more than `size` bytes, and says whether it could. A result
    gets no more than it needs, since the caller is going to own it."""
    c.give_if(any_of(size < 0, size > 1 << 56))
    release(c, work, slot)
    room = c.let(size + select(is_result > 0, 0, size >> SLACK_SHIFT))
    slot.block = new_block(c, room)
    c.give_unless(slot.block)
    # One more, so that a slot without memory is too small even for an empty tensor.
    slot.address, slot.capacity = contents(slot.block), room + 1
    work.held_bytes += room + 1
    c.give(True)


@Routine
def extend(c: Code, work: At[Workspace], slot: At[Slot], size: Expr, kept: Expr) -> None:
    """Grows a slot, and keeps its first `kept` bytes."""
    larger = c.new(Slot)
    c.give_unless(grow(c, work, larger, maximum(size, 2 * kept), False))
    c.invoke("memcpy", larger.address, slot.address, kept)
    release(c, work, slot)
    c.invoke("memcpy", slot, larger, sizeof(Slot))
    c.give(True)


def reserve(c: Code, work: At[Workspace], slot: At[Slot], size: Expr, kept: Expr = 0) -> Expr:
    """The address of at least `size` bytes in the slot. Without them the routine gives 0."""
    with c.if_(size >= slot.capacity):
        c.give_unless(extend(c, work, slot, size, kept))
    return slot.address


@Routine
def grow_for_model(c: Code, slot: At[Slot], size: Expr, is_result: Expr) -> None:
    work = current(c)
    with c.if_(work.on_gpu):
        c.give(select(c.is_set(gpu_memory.grow(c, work.on_gpu, slot, size, is_result)), 0, -1))
    c.give(select(c.is_set(grow(c, work, slot, size, is_result)), 0, -1))


@Routine
def take_scratch(c: Code, device: Expr, _number: Expr, size: Expr) -> None:
    """`TVMBackendAllocWorkspace`. Kernels free in reverse order, so the slots form a stack."""
    work = current(c)
    depth = work.scratch_depth
    c.give_if(size < 0)
    with c.if_(equal(device & 0xFF, CUDA_DEVICE)):
        c.give(gpu_memory.take_scratch(c, work.on_gpu, size))
    with c.if_(depth >= STACKED_SCRATCH):
        block = c.new(Word)
        c.invoke("posix_memalign", block, 64, size, result="int32")
        c.give(block[0])
    slot = work.slots[depth]
    with c.if_(size >= slot.capacity):
        c.give_unless(grow(c, work, slot, size, False))
    work.scratch_depth = depth + 1
    c.give(slot.address)


@Routine
def free_scratch(c: Code, device: Expr, _number: Expr, address: Expr) -> None:
    work = current(c)
    with c.if_(equal(device & 0xFF, CUDA_DEVICE)):
        work.on_gpu.scratch_depth -= 1
        c.give()
    top = work.scratch_depth - 1
    with c.if_(top >= 0), c.if_(equal(work.slots[top].address, address)):
        work.scratch_depth = top
        c.give()
    c.invoke("free", address)


@Routine
def hand_over(c: Code, model: At[Model], work: At[Workspace], address: Expr, size: Expr) -> None:
    """The block around an output, for the caller to free, or null if the output must be copied:
    it is small, or lies in an input, a weight, or a block that has gone with another output."""
    c.give_if(size <= COPIED_BYTES)
    description = model.description
    with c.loop(0, description.result_slot_count) as i:
        slot = At(c, Slot, work.frame)[description.result_slots[i]]
        with c.if_(all_of(equal(slot.address, address), slot.capacity <= size + (size >> 3))):
            block = slot.block
            _forget(work, slot)
            c.give(block)


@Routine
def new_workspace(c: Code, slot_count: Expr, frame_words: Expr) -> None:
    size = sizeof(Workspace) + slot_count * sizeof(Slot) + frame_words * 8
    work = At(c, Workspace, c.invoke("calloc", size, 1))
    c.give_unless(work)
    work.slots = work.pointer + sizeof(Workspace)
    work.frame, work.slot_count = work.slots[slot_count], slot_count
    c.give(work)


@Routine
def release_all(c: Code, work: At[Workspace]) -> None:
    with c.loop(0, work.slot_count) as i:
        release(c, work, work.slots[i])


@Routine
def drop_workspace(c: Code, work: At[Workspace]) -> None:
    with c.if_(work):
        gpu_memory.drop(c, work)
        release_all(c, work)
        c.invoke("free", work)


def _idle_places(model: At[Model]) -> Expr:
    """How many idle workspaces a model keeps. More calls cannot run at once for long."""
    return minimum(model.cores, MOST_THREADS) + 1


@Routine
def take_workspace(c: Code, model: At[Model]) -> None:
    """An idle workspace or a new one. There is no lock, so a fork can leave none held."""
    with c.loop(0, _idle_places(model)) as i:
        place = model.field("idle") + 8 * i
        with c.if_(c.atomic_read(place)):
            idle = c.atomic("xchg", place, 0)
            c.give_if(idle, idle)
    description = model.description
    own = SCRATCH_SLOTS + ENTRY_SLOTS + SLOTS_PER_INPUT * description.input_count
    work = At(c, Workspace, new_workspace(c, own + description.slot_count, description.frame_words))
    with c.if_(work):
        work.threads, work.cores = model.threads, model.cores
    c.give(work)


@Routine
def return_workspace(c: Code, model: At[Model], work: At[Workspace]) -> None:
    """Keeps a workspace for the next call, unless it is large. Fresh pages cost as much as small
    kernels do, so a large one is kept too, for some calls, if another had to be dropped shortly
    before."""
    counter = model.field("calls_since_drop")
    since_drop = c.atomic_read(counter)  # 0 if that was long ago; a lost update does no harm
    with c.if_(since_drop):
        c.atomic_write(counter, select(since_drop < _SOON, since_drop + 1, 0))
    with c.if_(work.held_bytes > KEPT_BYTES):
        renewed = select(since_drop > 0, _LEASED_CALLS, 0)
        work.lease = select(work.lease > 0, work.lease - 1, renewed)
        with c.if_(any_of(equal(work.lease, 0), work.held_bytes > LEASED_BYTES)):
            c.atomic_write(counter, 1)
            drop_workspace(c, work)
            c.give(free_spares(c))
    with c.loop(0, _idle_places(model)) as i:
        c.give_if(c.swap_if_equal(model.field("idle") + 8 * i, 0, work))
    drop_workspace(c, work)
