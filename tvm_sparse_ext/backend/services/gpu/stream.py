"""What a program does on its stream: launches, copies and waits."""

from ....ir.scalars import Expr, all_of, any_of, equal, maximum, minimum, select
from ....runtime.native.abi import Launch, Word
from ...code import At, Code, Routine
from ..blocks import aligned
from ..records import CACHED_KERNELS, GpuWork, current
from . import driver, memory

STATUS_BYTES = 64
"""The start of the mail, the pinned memory for small copies, is where the status word arrives."""

_LEAST_MAIL, _MOST_MAIL = 1 << 16, 1 << 24


@Routine
def wait(c: Code, work: At[GpuWork]) -> None:
    """Waits for the stream, and says whether the run can go on."""
    status = At(c, Word, work.mail.address)
    with c.if_(status):  # unless there was no memory for it
        status[0] = 0
        driver.enqueue(c, work, "cuMemcpyDtoHAsync", status, work.status.address, 8)
    driver.enqueue(c, work, "cuStreamSynchronize")
    c.give_unless(status)
    work.mail_bytes, work.has_given_up = STATUS_BYTES, status[0]
    c.give(equal(work.has_given_up | work.error, 0))


@Routine
def post(c: Code, work: At[GpuWork], size: Expr) -> None:
    """Pinned memory that is the caller's until after the next wait, or null."""
    with c.if_(work.mail_bytes + size >= work.mail.capacity):
        wanted = maximum(minimum(2 * work.mail.capacity, _MOST_MAIL), _LEAST_MAIL)
        needed = c.let(maximum(wanted, STATUS_BYTES + size))
        with c.if_(needed < work.mail.capacity):
            driver.enqueue(c, work, "cuStreamSynchronize")
        memory.reserve(c, work, work.mail, needed, is_pinned=True)
        work.mail_bytes = STATUS_BYTES
    start = work.mail.address + work.mail_bytes
    work.mail_bytes = aligned(work.mail_bytes + size, 64)
    c.give(start)


@Routine
def _kernel(c: Code, work: At[GpuWork], name: Expr) -> None:
    place = c.let((name ^ name >> 10) & (CACHED_KERNELS - 1))
    with c.unless(equal(work.kernel_names[place], name)):
        found = c.new(Word)
        driver.note(work, driver.call(c, "cuModuleGetFunction", found, work.gpu.module, name))
        c.give_unless(found[0])
        work.kernel_names[place], work.kernels[place] = name, found[0]
    c.give(work.kernels[place])


@Routine
def launch(c: Code, words: At[Launch]) -> None:
    work = current(c).on_gpu
    c.give_if(any_of(*(words.grid[axis] < 1 for axis in range(3))))
    kernel, arguments, count = _kernel(c, work, words.name), words.arguments, words.argument_count
    c.give_if(work.error)
    work.launches += 1
    arguments[0], arguments[1] = work.status.address, select(work.is_careful > 0, 0, work.launches)
    pointers = At(c, Word, arguments.pointer + 8 * count)
    with c.loop(0, count) as i:
        pointers[i] = arguments.pointer + 8 * i
    # Any size that the driver refuses, where it would read only the low half of one.
    sizes = [minimum(x[axis], 2**32 - 1) for x in (words.grid, words.block) for axis in range(3)]
    rest = words.shared_bytes, work.stream, pointers, 0
    driver.note(work, driver.call(c, "cuLaunchKernel", kernel, *sizes, *rest))


@Routine
def upload(c: Code, address: Expr, source: Expr, size: Expr) -> None:
    c.give_unless(size)
    work = current(c).on_gpu
    pinned = post(c, work, size)
    with c.if_(pinned):
        c.invoke("memcpy", pinned, source, size)
        driver.enqueue(c, work, "cuMemcpyHtoDAsync", address, pinned, size)


@Routine
def _twin_on_host(c: Code, work: At[GpuWork], address: Expr) -> None:
    """Where the host has what a staged input or a weight has at this address, or null."""
    offset = c.let(address - work.staged.address)
    c.give_if(all_of(offset >= 0, offset < work.staged_bytes), work.staged_on_host.address + offset)
    gpu = work.gpu
    offset = c.let(address - gpu.weight_memory)
    c.give_if(any_of(offset < 0, offset >= gpu.description.weight_bytes))
    with c.loop(0, gpu.description.weight_count) as i:
        offset = c.let(address - gpu.weights[i])
        is_inside = all_of(offset >= 0, offset < gpu.description.weight_sizes[i])
        c.give_if(is_inside, gpu.host_weights[i] + offset)


@Routine
def download(c: Code, target: Expr, address: Expr, size: Expr) -> None:
    """Copies bytes to the host. Gives 0, or -1 if the run cannot go on."""
    c.give_unless(size)
    work = current(c).on_gpu
    source = c.cell(_twin_on_host(c, work, address))
    with c.unless(source.get()):
        source.set(post(c, work, size))
        c.give_unless(source.get(), -1)
        driver.enqueue(c, work, "cuMemcpyDtoHAsync", source.get(), address, size)
        c.give_unless(wait(c, work), -1)
    c.invoke("memcpy", target, source.get(), size)


@Routine
def copy(c: Code, target: Expr, source: Expr, size: Expr) -> None:
    """Copies bytes within the device. Without a source it writes zeros."""
    c.give_unless(size)
    work = current(c).on_gpu
    with c.if_(source):
        driver.enqueue(c, work, "cuMemcpyDtoDAsync", target, source, size)
    with c.else_():
        driver.enqueue(c, work, "cuMemsetD8Async", target, 0, size)


@Routine
def is_careful(c: Code) -> None:
    c.give(current(c).on_gpu.is_careful)


@Routine
def has_twin(c: Code, address: Expr) -> None:
    """Whether a download from here needs no wait."""
    c.give(c.is_set(_twin_on_host(c, current(c).on_gpu, address)))


HOOKS = (launch, upload, download, copy, is_careful, has_twin)
"""The routines behind `abi.GPU_SERVICES`, in their order."""
