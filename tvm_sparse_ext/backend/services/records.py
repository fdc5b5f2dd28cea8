"""The records that only the runtime library sees."""

from ctypes import POINTER, Structure

from ...runtime.native.abi import GpuDescription, ModelStart, Slot, Word, Words, fields
from ..code import At, Code, Variable

MOST_THREADS = 256
SCRATCH_SLOTS, GPU_SCRATCH_SLOTS = 48, 256
CACHED_KERNELS = 1024


class Gpu(Structure):
    """What a model has on its device."""

    _fields_ = [
        *fields("number", "context", "module", "weight_memory", "careful_calls"),
        *fields(weights=Words, host_weights=Words, description=POINTER(GpuDescription)),
    ]


class GpuWork(Structure):
    """What one call has on the device, and in pinned memory."""

    _fields_ = [
        *fields("stream", "own_stream", "error", gpu=POINTER(Gpu)),
        *fields("is_careful", "has_given_up", "launches", status=Slot),
        *fields("staged_bytes", staged=Slot, staged_on_host=Slot),
        *fields("mail_bytes", "scratch_depth", mail=Slot, scratch=Slot * GPU_SCRATCH_SLOTS),
        *fields(kernel_names=Word * CACHED_KERNELS, kernels=Word * CACHED_KERNELS),
    ]


class Workspace(Structure):
    """All that one call needs. A model keeps it for a later call, so most calls allocate nothing.

    Its slots lie in one array: those for kernels' scratch, those for the Python entry, and then
    the model's own, after which the frame starts.
    """

    _fields_ = [
        *fields("slot_count", "held_bytes", "lease", slots=POINTER(Slot), frame=Words),
        *fields("scratch_depth", "threads", "cores", "shared_time", "status", "message"),
        *fields(on_gpu=POINTER(GpuWork)),
    ]


class Model(Structure):
    """`tse_model`. It owns `weight_memory`, a mapping, only if it was opened from C."""

    _fields_ = [
        *ModelStart._fields_,
        *fields("library", "library_file", weights=Words),
        *fields("weight_memory", "weight_memory_bytes", "threads", "cores", "calls_since_drop"),
        *fields(gpu=POINTER(Gpu), idle=Word * (MOST_THREADS + 1)),
    ]


CURRENT = Variable("tse.current", Word, "thread_local")
"""The workspace of the call that this thread is running."""


def current(c: Code) -> At[Workspace]:
    return At(c, Workspace, c.variable(CURRENT)[0])
