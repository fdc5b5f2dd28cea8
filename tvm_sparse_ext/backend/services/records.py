"""The records that only the runtime library sees."""

from ctypes import POINTER, Structure

from ...runtime.native.abi import ModelStart, Slot, Word, Words, fields
from ..code import Variable

MOST_THREADS = 256
SCRATCH_SLOTS = 48


class Workspace(Structure):
    """All that one call needs. A model keeps it for a later call, so most calls allocate nothing.

    Its slots lie in one array: those for kernels' scratch, those for the Python entry, and then
    the model's own, after which the frame starts.
    """

    _fields_ = [
        *fields("slot_count", "held_bytes", "lease", slots=POINTER(Slot), frame=Words),
        *fields("scratch_depth", "threads", "cores", "shared_time", "status", "message"),
    ]


class Model(Structure):
    """`tse_model`. It owns `weight_memory`, a mapping, only if it was opened from C."""

    _fields_ = [
        *ModelStart._fields_,
        *fields("library", "library_file", weights=Words),
        *fields("weight_memory", "weight_memory_bytes", "threads", "cores", "calls_since_drop"),
        *fields(idle=Word * (MOST_THREADS + 1)),
    ]


CURRENT = Variable("tse.current", Word, "thread_local")
"""The workspace of the call that this thread is running."""
