"""A loaded model: adopting its library, running it, and closing it."""

from ctypes import c_uint8, sizeof

from ...errors import OUT_OF_MEMORY
from ...ir.scalars import Expr, all_of, any_of, equal, minimum, select
from ...runtime.native import abi
from ...runtime.native.abi import Status, Word
from ..code import At, Code, Routine, Variable
from . import memory, pool
from .blocks import free_spares
from .cores import usable_cores
from .errors import raise_parts, raise_text, refuse
from .gpu import stream
from .gpu.device import leave_device
from .gpu.running import OWN_STREAM, run_on_gpu
from .libc import formatted
from .records import CURRENT, MOST_THREADS, Model, Workspace

HOOKS = (
    pool.launch,
    memory.take_scratch,
    memory.free_scratch,
    raise_text,
    raise_parts,
    pool.thread_count,
    memory.grow_for_model,
)
"""The routines behind `abi.HOOKS`, in their order."""

ONCE = Variable("tse.once", Word)
_CLOSE_ON_EXEC, _RTLD_NOW = 1, 2
_CANNOT_LOAD = "cannot load the model's code: %m"


@Routine
def _open_library(c: Code, model: At[Model], code: Expr, size: Expr, error: At[Word]) -> None:
    """Loads a library from a copy in memory, which cannot be overwritten and needs no folder. Its
    file stays open, so that no other library gets its path and debuggers find it."""
    model.library_file = file = c.invoke("memfd_create", "model.so", _CLOSE_ON_EXEC, result="int32")
    with c.if_(file < 0):
        refuse(c, error, Status.FAILED, _CANNOT_LOAD)
    with c.unless(equal(c.invoke("write", file, code, size), size)):
        refuse(c, error, Status.FAILED, _CANNOT_LOAD)
    process = c.new(c_uint8, 32)
    c.invoke("readlink", "/proc/self", process, 31)
    path = formatted(c, "/proc/%s/fd/%ld", process, file)
    with c.unless(path):
        refuse(c, error, Status.FAILED, _CANNOT_LOAD)
    model.library = c.invoke("dlopen", path, _RTLD_NOW)
    c.invoke("free", path)
    with c.unless(model.library):
        refuse(c, error, Status.FAILED, "cannot load the model's code: %s", c.invoke("dlerror"))
    model.description = c.invoke("dlsym", model.library, abi.DESCRIPTION)
    with c.if_(model.description):
        version = model.description.version
        c.give_if(any_of(equal(version, abi.VERSION), equal(version, abi.GPU_VERSION)))
    message = "the model is from another release; use the libtvm_sparse.so that came with it"
    refuse(c, error, Status.INVALID_MODEL, message)


@Routine
def close(c: Code, model: At[Model]) -> None:
    c.give_unless(model)
    with c.loop(0, MOST_THREADS + 1) as i:
        memory.drop_workspace(c, model.idle[i])
    free_spares(c)
    leave_device(c, model)
    with c.if_(model.weight_memory):
        c.invoke("munmap", model.weight_memory, model.weight_memory_bytes)
        c.invoke("free", model.weights)
    with c.if_(model.library):
        c.invoke("dlclose", model.library)
    c.invoke("close", model.library_file)
    c.invoke("free", model)


@Routine
def adopt(
    c: Code, code: Expr, size: Expr, weights: Expr, threads: Expr, made: At[Word], error: At[Word]
) -> None:
    """Makes a model of a library's bytes and the addresses of its weights, and gives a status. One
    for a GPU must then `use_device`."""
    c.invoke("pthread_once", c.variable(ONCE), pool.prepare_pool.address(c))
    model = At(c, Model, c.invoke("calloc", sizeof(Model), 1))
    with c.unless(model):
        refuse(c, error, Status.FAILED, _CANNOT_LOAD)
    status = _open_library(c, model, code, size, error)
    with c.if_(status):
        close(c, model)
        c.give(status)
    for place, hook in enumerate(HOOKS):
        c.write(model.description.hooks[place], hook.address(c))
    with c.if_(equal(model.description.version, abi.GPU_VERSION)):
        for place, hook in enumerate(stream.HOOKS, len(HOOKS)):
            c.write(model.description.hooks[place], hook.address(c))
    model.weights, model.cores = weights, usable_cores(c)
    chosen, setting = c.cell(threads), c.invoke("getenv", "TVM_NUM_THREADS")
    with c.if_(all_of(threads < 1, c.is_set(setting))):
        chosen.set(c.invoke("strtol", setting, 0, 10))
    model.threads = minimum(select(chosen.get() > 0, chosen.get(), model.cores), MOST_THREADS)
    made[0] = model


@Routine
def run_main(c: Code, model: At[Model], work: At[Workspace]) -> None:
    """Runs on the inputs in the frame, and gives a status. An error leaves `work.message`."""
    with c.if_(model.gpu):
        c.give(run_on_gpu(c, model.gpu, work, OWN_STREAM, 0))
    work.scratch_depth = work.shared_time = 0
    c.variable(CURRENT)[0] = work
    pool.count_call(c, 1)
    failed = c.invoke(model.description.main, work.frame, model.weights, result="int32")
    pool.count_call(c, -1)
    c.give_unless(failed)
    c.give_if(work.message, work.status)
    work.message = c.invoke("strdup", OUT_OF_MEMORY)  # the one failure that kernels do not name
    c.give(int(Status.INVALID_INPUT))
