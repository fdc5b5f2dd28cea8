"""The records that a model's library, its runtime library and Python share.

They are part of artefact format 2, since a saved artefact brings its own runtime library: a later
release may add to them only under a new `VERSION`. The compiler writes code against the same
declarations, so each layout is written once. `tvm_sparse.h` repeats the public ones for C.
"""

import ctypes
from ctypes import POINTER, Structure
from enum import IntEnum
from typing import Any

VERSION, GPU_VERSION = 1, 2
"""The version of a `Description`, and that of a `GpuDescription`."""

Word = ctypes.c_int64
"""An integer or an address."""

Words = POINTER(Word)


def fields(*names: str, **typed: Any) -> list[tuple[str, Any]]:
    """The fields of a structure: first words by their names, then those of other types."""
    return [*((name, Word) for name in names), *typed.items()]


class Status(IntEnum):
    OK = 0
    INVALID_INPUT = 1
    INVALID_MODEL = 2
    FAILED = 3


TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "string"),
)
"""The element types. A type's number is its place here."""


class Tensor(Structure):
    """`tse_tensor`. For strings, `data` holds where each one ends in `text`."""

    _fields_ = fields("name", "type", "rank", shape=Words, data=Word, text=Word)


class Spec(Structure):
    """An input or an output. Its first six fields are `tse_spec`."""

    _fields_ = [
        *fields("name", "type", "rank", shape=Words),
        *fields("whole", "part"),
        # The bytes of an element; where its words start in the frame; axes to drop at size 1.
        *fields("item_bytes", "place", "squeezed"),
    ]


class Slot(Structure):
    """Memory that tensors take turns in. `block` is for whoever has allocated it."""

    _fields_ = fields("address", "capacity", "block")


HOOKS = (
    "__TVMBackendParallelLaunch",
    "__TVMBackendAllocWorkspace",
    "__TVMBackendFreeWorkspace",
    "__TVMFFIErrorSetRaisedFromCStr",
    "tse_hook_raise",
    "tse_hook_threads",
    "tse_hook_grow",
)
"""The variables through which a model's library calls the runtime, which sets them on opening.
TVM's code generator chooses the first four names."""

DESCRIPTION = "tse_description"


class Description(Structure):
    """All that a model's library exports.

    `main(frame, weights)` gives 0, or -1 on an error. The frame is an array of words. The slots,
    zero at first, lie before it and have negative numbers. At its `place`, a tensor has its address
    and then its sizes; a string tensor has those of its ends, and then those of its text. `weights`
    lists addresses.
    """

    _fields_ = [
        *fields("version", "main", "frame_words", "slot_count"),
        *fields("result_slot_count", result_slots=Words),
        *fields("input_count", inputs=POINTER(Spec)),
        *fields("output_count", outputs=POINTER(Spec)),
        *fields("unused_count", unused_names=Words),
        *fields("weight_count", "weight_bytes", weight_offsets=Words),
        *fields(hooks=Words),
    ]


CUDA_DEVICE = 2  # kDLCUDA
LAUNCH, UPLOAD, DOWNLOAD, COPY, IS_CAREFUL, HAS_TWIN = GPU_SERVICES = tuple(
    f"tse_{name}" for name in ("launch", "upload", "download", "copy", "is_careful", "has_twin")
)
"""What the library of a GPU model calls besides. Their hooks follow the `HOOKS`."""


class Launch(Structure):
    """The words of a launch. The kernel's arguments follow, and then as many words to spare. The
    first two arguments are for the runtime to set: see `backend.gpu_code`."""

    _fields_ = [
        *fields("name", grid=Word * 3, block=Word * 3),
        *fields("shared_bytes", "argument_count", arguments=Word * 0),
    ]


class GpuDescription(Structure):
    """The `Description` of a model whose tensors, slots and weights are on a GPU. `toolkit` is as
    `CUDA_VERSION` has it."""

    _fields_ = [*Description._fields_, *fields("device_code", "toolkit", weight_sizes=Words)]


class TensorCall(Structure):
    """The first argument of `tse_gpu_tensor_entry`. `stream_of` is `TVMFFIEnvGetStream`.

    Afterwards `refused` is the number of an input that its tensor does not fit, or -1. Without an
    error, `outputs` has a `DLManagedTensor` for each output, and two for strings.
    """

    _fields_ = [
        *fields("model", "stream_of", "are_converted"),
        *fields("refused", "status", "message", outputs=Words),
    ]


class ModelStart(Structure):
    """What a `tse_model` starts with."""

    _fields_ = fields(description=POINTER(Description))


# What the Python entry is told about the interpreter and the model. Objects are addresses.

PYTHON_FUNCTIONS = """
    Py_IncRef Py_DecRef PyDict_New PyDict_GetItem PyDict_SetItem PyDict_Size PyErr_SetString
    PyErr_Clear PyEval_SaveThread PyEval_RestoreThread PyLong_AsLongLongAndOverflow
    PyLong_FromLongLong PyUnicode_AsUTF8AndSize PyBytes_FromStringAndSize PyCapsule_New
    PyCapsule_GetPointer PyObject_Vectorcall
""".split()
NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
"""The NumPy functions that the entry calls, with their places in NumPy's table."""

NUMPY_TYPE_NUMBERS = 24
OBJECTS, PADDED_BYTES, PADDED_TEXT = range(100, 103)
"""Elements that only a caller's array has: NumPy's `O`, `S` and `U`."""


class ScalarType(Structure):
    """A class of NumPy's scalars, and the number of what it holds."""

    _fields_ = fields("python_type", "type")


class Interpreter(Structure):
    _fields_ = [
        *fields(*PYTHON_FUNCTIONS, *NUMPY_FUNCTIONS),
        *fields("none", "dict", "list", "tuple", "int", "bool", "float", "str", "bytes"),
        # `arrow` is the class of the pair of capsules that Arrow's C data interface gives.
        *fields("ndarray", "arrow", "item_size_offset", "tuple_offset"),
        *fields("scalar_count", scalars=POINTER(ScalarType)),
        *fields(types=Word * NUMPY_TYPE_NUMBERS, errors=Word * len(Status)),
    ]


class Named(Structure):
    """The Python side of a `Spec`."""

    _fields_ = fields("key", "dtype", "type_number")


class Layout(IntEnum):
    """What the entry can make of rows for a whole tensor."""

    NONE = 0
    SPARSE = 1
    RAGGED = 2


class Whole(Structure):
    """A sparse or ragged input. Its parts are numbers of inputs, and -1 for an unused one."""

    _fields_ = fields("key", "layout", "part_count", parts=Words)


class Plan(Structure):
    """What the Python entry knows of one model. `convert(number, value, is_last_try)` is asked for
    a value that the entry cannot read. The whole tensors are numbered after the inputs. None from
    it makes the entry give None."""

    _fields_ = [
        *fields("model", "convert", python=POINTER(Interpreter)),
        *fields(inputs=POINTER(Named), outputs=POINTER(Named)),
        *fields("whole_count", wholes=POINTER(Whole)),
        # The unused inputs. Those that are parts of a whole tensor come last.
        *fields("unused_count", "unused_part_count", unused_keys=Words),
    ]


# The layouts of CPython 3.10 and later with the GIL, and of NumPy 1 and 2.


class PyObject(Structure):
    _fields_ = fields("references", "type")


class PyList(Structure):
    _fields_ = fields("references", "type", "size", items=Words)


class PyTuple(Structure):
    """The head of a tuple. Where its items start depends on the release: see
    `Interpreter.tuple_offset`."""

    _fields_ = fields("references", "type", "size")


class PyBytes(Structure):
    _fields_ = fields("references", "type", "size", "hash", data=ctypes.c_uint8 * 0)


class PyDtype(Structure):
    _fields_ = [
        *fields("references", "type", "scalar_type"),
        *fields(kind=ctypes.c_uint8, code=ctypes.c_uint8, byte_order=ctypes.c_uint8),
        *fields(flags=ctypes.c_uint8, type_number=ctypes.c_int32),
    ]


class PyArray(Structure):
    _fields_ = [
        *fields("references", "type", "data", rank=ctypes.c_int32, shape=Words, strides=Words),
        *fields("base", dtype=POINTER(PyDtype), flags=ctypes.c_int32),
    ]
