"""One call of a model on a GPU: its inputs go up in one copy, and it waits once.

The first run is hasty: it takes every check to pass, and a kernel that finds otherwise sets the
status word, after which the others do nothing. Only then follows a careful run, which waits for
each check, and so can name the fault or take the slow path.
"""

from ctypes import sizeof

from ....errors import OUT_OF_MEMORY
from ....ir.scalars import Expr, all_of, any_of, equal, maximum, select
from ....kernels.language.gpu_threads import VECTOR_BYTES
from ....runtime.native.abi import Slot, Spec, Status
from ...code import At, Code, Routine
from ..blocks import aligned
from ..frames import STRING, each_part
from ..libc import formatted
from ..records import CURRENT, Gpu, GpuWork, Workspace
from . import driver, memory, results, stream

OWN_STREAM = -1
_ALIGNMENT = 64
_CAREFUL_CALLS = 16  # after valid inputs have needed a careful run, as unsorted ones do


@Routine
def _prepare(c: Code, gpu: At[Gpu], workspace: At[Workspace], chosen: Expr) -> None:
    """Readies the workspace's side on the device and its stream, and says whether it could."""
    is_new = ~c.is_set(workspace.on_gpu)
    with c.if_(is_new):
        workspace.on_gpu = c.invoke("calloc", sizeof(GpuWork), 1)
        c.give_unless(workspace.on_gpu)
    work = workspace.on_gpu
    work.gpu, work.error = gpu, 0
    with c.if_(all_of(equal(chosen, OWN_STREAM), ~c.is_set(work.own_stream))):
        driver.note(
            work, driver.call(c, "cuStreamCreate", work.field("own_stream"), driver.NON_BLOCKING)
        )
    work.stream = select(equal(chosen, OWN_STREAM), work.own_stream, chosen)
    with c.if_(is_new):
        memory.reserve(c, work, work.status, 8)
        c.give_unless(stream.post(c, work, 0))
        stream.copy(c, work.status.address, 0, 8)
    c.give(equal(work.error, 0))


@Routine
def _stage_inputs(c: Code, workspace: At[Workspace]) -> None:
    """Gives each input an aligned address on the device. One that is there already comes as the
    complement of its address. Says whether it could."""
    work = workspace.on_gpu
    inputs = work.gpu.description.inputs, work.gpu.description.input_count

    def is_misaligned(address: Expr) -> Expr:
        return all_of(address < 0, c.is_set(~address & (VECTOR_BYTES - 1)))

    from_host, moved = c.cell(0), c.cell(0)
    with each_part(c, workspace, *inputs) as part:
        room = aligned(part.byte_count(c), _ALIGNMENT)
        from_host.add(select(part.words[0] < 0, 0, room))
        moved.add(select(is_misaligned(part.words[0]), room, 0))
    work.staged_bytes = total = from_host.get()
    pinned = memory.reserve(c, work, work.staged_on_host, total, is_pinned=True)
    staged = memory.reserve(c, work, work.staged, total + moved.get())
    from_host.set(0)
    moved.set(staged + total)
    with each_part(c, workspace, *inputs) as part:
        address, size = part.words[0], part.byte_count(c)
        part.words[0] = ~address
        with c.if_(address >= 0):
            c.invoke("memcpy", pinned + from_host.get(), address, size)
            part.words[0] = staged + from_host.get()
            from_host.add(aligned(size, _ALIGNMENT))
        with c.if_(is_misaligned(address)):
            stream.copy(c, moved.get(), ~address, size)
            part.words[0] = moved.get()
            moved.add(aligned(size, _ALIGNMENT))
    with c.if_(total):
        driver.enqueue(c, work, "cuMemcpyHtoDAsync", staged, pinned, total)
    c.give(True)


@Routine
def _own_slot(c: Code, workspace: At[Workspace], address: Expr, size: Expr, kept: At[Slot]) -> None:
    """Moves the memory of an output into `kept`, or a copy if it lies in an input, a weight, or
    another output. Says whether it could."""
    work = workspace.on_gpu
    description = work.gpu.description
    with c.loop(0, description.result_slot_count) as i:
        slot = At(c, Slot, workspace.frame)[description.result_slots[i]]
        with c.if_(all_of(c.is_set(address), equal(slot.address, address))):
            kept.address, kept.capacity = address, slot.capacity
            slot.address = slot.capacity = 0
            c.give(True)
    c.give_unless(memory.grow(c, work, kept, size, True))
    stream.copy(c, kept.address, address, size)
    c.give(True)


@Routine
def _fetch_outputs(c: Code, workspace: At[Workspace], kept: At[Slot]) -> None:
    """Starts to copy the outputs into pinned memory, and points the frame there. Given a slot for
    each, all but strings go there instead. Says whether it could."""
    work = workspace.on_gpu
    outputs, end = (work.gpu.description.outputs, work.gpu.description.output_count), c.cell(0)

    def is_fetched(spec: At[Spec]) -> Expr:
        return any_of(~c.is_set(kept), equal(spec.type, STRING))

    with each_part(c, workspace, *outputs) as part, c.if_(is_fetched(part.spec)):
        end.add(aligned(part.byte_count(c), _ALIGNMENT))
    end.set(stream.post(c, work, end.get()))
    c.give_unless(end.get())
    with each_part(c, workspace, *outputs) as part:
        address, size = part.words[0], part.byte_count(c)
        with c.if_(is_fetched(part.spec)):
            with c.if_(size):
                driver.enqueue(c, work, "cuMemcpyDtoHAsync", end.get(), address, size)
            part.words[0] = end.get()
            end.add(aligned(size, _ALIGNMENT))
        with c.else_():
            c.give_unless(_own_slot(c, workspace, address, size, kept[part.number]))
    c.give(True)


@Routine
def _attempt(c: Code, workspace: At[Workspace], kept: At[Slot], is_careful: Expr) -> None:
    """Runs the program once, and says whether it has given the outputs. Either way the stream is
    idle afterwards."""
    work = workspace.on_gpu
    description = work.gpu.description
    work.is_careful = is_careful
    work.has_given_up = work.scratch_depth = workspace.scratch_depth = 0
    has_outputs = c.cell(0)
    with c.unless(c.invoke(description.main, workspace.frame, work.gpu.weights, result="int32")):
        has_outputs.set(_fetch_outputs(c, workspace, kept))
    goes_on = stream.wait(c, work)
    c.give_if(all_of(c.is_set(goes_on), c.is_set(has_outputs.get())), True)
    with c.if_(kept):
        memory.empty_all(c, kept, description.output_count)


@Routine
def _run(c: Code, gpu: At[Gpu], workspace: At[Workspace], chosen: Expr, kept: At[Slot]) -> None:
    """Runs the program, again and carefully if it gives up. Says whether it has given the
    outputs."""
    c.give_unless(_prepare(c, gpu, workspace, chosen))
    c.give_unless(_stage_inputs(c, workspace))
    work, counter = workspace.on_gpu, gpu.field("careful_calls")
    careful_calls = c.atomic_read(counter)  # a lost update does no harm
    c.atomic_write(counter, maximum(careful_calls - 1, 0))
    c.give_if(_attempt(c, workspace, kept, careful_calls), True)
    c.give_unless(work.has_given_up)
    # Any error since then may come of what the check would have refused.
    c.invoke("free", workspace.message)
    workspace.message = work.error = 0
    stream.copy(c, work.status.address, 0, 8)
    c.give_unless(_attempt(c, workspace, kept, True))
    c.atomic_write(counter, _CAREFUL_CALLS)
    c.give(True)


@Routine
def run_on_gpu(
    c: Code, gpu: At[Gpu], workspace: At[Workspace], chosen: Expr, kept: At[Slot]
) -> None:
    """Runs on a stream, and gives a status. An error leaves `workspace.message`."""
    c.variable(CURRENT)[0] = workspace
    error = c.cell(driver.OUT_OF_MEMORY)
    with driver.on_device(c, gpu.context):
        has_outputs = _run(c, gpu, workspace, chosen, kept)
        with c.if_(workspace.on_gpu):
            error.set(workspace.on_gpu.error)
            with c.if_(error.get()):
                driver.enqueue(c, workspace.on_gpu, "cuStreamSynchronize")
    c.give_if(has_outputs)
    with c.unless(error.get()):
        c.give_if(workspace.message, workspace.status)
    c.invoke("free", workspace.message)
    with c.if_(error.get()):  # so that the next call starts afresh, and has all the memory
        memory.drop(c, workspace)
        results.discard_spares(c)
    with c.if_(any_of(equal(error.get(), 0), equal(error.get(), driver.OUT_OF_MEMORY))):
        workspace.message = c.invoke("strdup", OUT_OF_MEMORY)
        c.give(int(Status.INVALID_INPUT))
    workspace.message = formatted(c, "CUDA failed: %s", driver.describe(c, error.get()))
    c.give(int(Status.FAILED))
