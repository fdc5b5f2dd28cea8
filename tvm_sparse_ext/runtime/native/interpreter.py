"""Tells the native entry about this process's CPython and NumPy."""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from ...errors import Error, InvalidInputError, InvalidModelError
from . import abi

_IS_NUMPY_1 = np.lib.NumpyVersion(np.__version__) < "2.0.0"
_ERRORS = Error, InvalidInputError, InvalidModelError, Error  # by `abi.Status`
_OTHER_ELEMENTS = {"O": abi.OBJECTS, "S": abi.PADDED_BYTES, "U": abi.PADDED_TEXT}
_METH_O = 8


class ArrowCapsules(NamedTuple):
    """What `__arrow_c_array__` gives."""

    schema: Any
    array: Any


class _Method(ctypes.Structure):
    _fields_ = abi.fields(name=ctypes.c_char_p, function=abi.Word, flags=abi.Word, doc=abi.Word)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


@functools.cache
def _method(function: int) -> _Method:
    return _Method(b"run", function, _METH_O)


def builtin(function: int, bound: object) -> Any:
    """A Python function that calls the native `function(bound, argument)`."""
    words = ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    make = _python_function("PyCFunction_NewEx", ctypes.py_object, *words)
    return make(ctypes.addressof(_method(function)), bound, None)


def _element_type(dtype: np.dtype) -> int:
    is_number = dtype.kind in "biuf" and dtype.name in abi.TYPES
    return abi.TYPES.index(dtype.name) if is_number else _OTHER_ELEMENTS.get(dtype.char, -1)


def _numpy_functions() -> dict[str, int]:
    package = "core" if _IS_NUMPY_1 else "_core"
    capsule = sys.modules[f"numpy.{package}._multiarray_umath"]._ARRAY_API
    pointer = _python_function("PyCapsule_GetPointer", abi.Words, ctypes.py_object, ctypes.c_char_p)
    table = pointer(capsule, None)
    return {name: table[place] for name, place in abi.NUMPY_FUNCTIONS.items()}


@functools.cache
def interpreter() -> abi.Interpreter:
    dtypes = [np.dtype(code) for code in np.typecodes["All"]]
    numbers = {int(dtype.num): _element_type(dtype) for dtype in dtypes}
    scalars = {id(d.type): _element_type(d) for d in dtypes if d.char != "O"}
    known = [abi.ScalarType(*pair) for pair in scalars.items() if pair[1] >= 0]
    classes = dict, list, tuple, int, bool, float, str, bytes, np.ndarray
    made = abi.Interpreter(
        **{name: address_of(getattr(ctypes.pythonapi, name)) for name in abi.PYTHON_FUNCTIONS},
        **_numpy_functions(),
        **{kind.__name__: id(kind) for kind in classes},
        none=id(None),
        arrow=id(ArrowCapsules),
        item_size_offset=32 if _IS_NUMPY_1 else 40,
        tuple_offset=tuple.__basicsize__,
        scalar_count=len(known),
        scalars=(abi.ScalarType * len(known))(*known),
        types=tuple(numbers.get(number, -1) for number in range(abi.NUMPY_TYPE_NUMBERS)),
        errors=tuple(map(id, _ERRORS)),
    )
    if not _has_known_layouts(made):
        raise Error("running a model needs CPython with the GIL, and NumPy 1 or 2")
    return made


def _has_known_layouts(made: abi.Interpreter) -> bool:
    """Whether real objects are laid out as the entry expects, which reads them without asking."""
    if object.__basicsize__ != ctypes.sizeof(abi.PyObject):
        return False
    array, text, number = np.zeros((3, 5), ">U7"), b"text", np.int16(-9)
    items, members = [text, array], (number, text)
    seen = abi.PyArray.from_address(id(array))
    dtype = seen.dtype.contents
    return (
        (seen.data, seen.rank, seen.flags) == (array.ctypes.data, 2, array.flags.num)
        and (*seen.shape[:2], *seen.strides[:2]) == (*array.shape, *array.strides)
        and (dtype.byte_order, dtype.type_number) == (ord(">"), array.dtype.num)
        and ctypes.c_int32.from_address(id(array.dtype) + made.item_size_offset).value == 28
        and ctypes.c_int16.from_address(id(number) + ctypes.sizeof(abi.PyObject)).value == number
        and abi.PyList.from_address(id(items)).items[1] == id(array)
        and abi.Word.from_address(id(members) + made.tuple_offset).value == id(number)
        and ctypes.string_at(id(text) + abi.PyBytes.data.offset) == text
    )
