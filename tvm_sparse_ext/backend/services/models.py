"""A loaded model: adopting its library, running it, and closing it."""

from ctypes import c_uint8, sizeof

from ...errors import OUT_OF_MEMORY
from ...ir.scalars import Expr, all_of, equal, minimum, select
from ...runtime.native import abi
from ...runtime.native.abi import Spec, Status, Word
from ..code import At, Code, Routine, Variable
from . import memory, pool
from .blocks import free_spares
from .cores import usable_cores
from .errors import raise_parts, raise_text, refuse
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
STRING = abi.TYPES.index("string")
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
        c.give_if(equal(model.description.version, abi.VERSION))
    message = "the model is from another release; use the libtvm_sparse.so that came with it"
    refuse(c, error, Status.INVALID_MODEL, message)


@Routine
def close(c: Code, model: At[Model]) -> None:
    c.give_unless(model)
    with c.loop(0, MOST_THREADS + 1) as i:
        memory.drop_workspace(c, model.idle[i])
    free_spares(c)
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
    """Makes a model of a library's bytes and the addresses of its weights, and gives a status."""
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
    model.weights, model.cores = weights, usable_cores(c)
    chosen, setting = c.cell(threads), c.invoke("getenv", "TVM_NUM_THREADS")
    with c.if_(all_of(threads < 1, c.is_set(setting))):
        chosen.set(c.invoke("strtol", setting, 0, 10))
    model.threads = minimum(select(chosen.get() > 0, chosen.get(), model.cores), MOST_THREADS)
    made[0] = model


@Routine
def run_main(c: Code, model: At[Model], work: At[Workspace]) -> None:
    """Runs on the inputs in the frame, and gives a status. An error leaves `work.message`."""
    work.scratch_depth = work.shared_time = 0
    c.variable(CURRENT)[0] = work
    pool.count_call(c, 1)
    failed = c.invoke(model.description.main, work.frame, model.weights, result="int32")
    pool.count_call(c, -1)
    c.give_unless(failed)
    c.give_if(work.message, work.status)
    work.message = c.invoke("strdup", OUT_OF_MEMORY)  # the one failure that kernels do not name
    c.give(int(Status.INVALID_INPUT))


def words_of(c: Code, work: At[Workspace], spec: At[Spec]) -> At[Word]:
    """The address and the sizes of an input or an output, in the frame."""
    return At(c, Word, work.frame.pointer + 8 * spec.place)


def element_count(c: Code, shape: At[Word], rank: Expr) -> Expr:
    """The product of a real tensor's sizes. It may wrap on the way only if one is zero."""
    count = c.cell(1)
    with c.loop(0, rank) as axis:
        count.set((count.get().astype("int128") * shape[axis].astype("int128")).astype("int64"))
    return count.get()


def output_shape(c: Code, spec: At[Spec], words: At[Word], shape: At[Word]) -> Expr:
    """Writes the sizes of an output without the axes that it drops, and gives their number."""
    rank = c.cell(0)
    with c.loop(0, spec.rank) as axis:
        size = words[axis + 1]
        with c.unless(all_of(equal(size, 1), c.is_set((spec.squeezed >> minimum(axis, 63)) & 1))):
            shape[rank.get()] = size
            rank.add(1)
    return rank.get()
