"""DLPack's tensors, and the arguments of tvm-ffi's functions that hold them."""

from ctypes import Structure, c_int32

import tvm

from ...ir.scalars import Expr, all_of, any_of, equal, select
from ...runtime.native.abi import Word, Words, fields
from ..code import At, Code, Routine

TENSOR, CPU = 70, 1  # kTVMFFITensor, kDLCPU
_TENSOR_POINTER, _OBJECT_BYTES = 7, 24


class Argument(Structure):
    """`TVMFFIAny`."""

    _fields_ = fields(type=c_int32, value=Word)


class ManagedTensor(Structure):
    _fields_ = [
        *fields("data", device=c_int32, number=c_int32, rank=c_int32, dtype=c_int32),
        *fields(shape=Words, strides=Words, offset=Word),
        *fields("context", "deleter"),
    ]


def dtype_bits(dtype: str) -> int:
    """`DLDataType` as an integer."""
    parsed = tvm.DataType(dtype)
    return int(parsed.type_code) | parsed.bits << 8 | parsed.lanes << 16


def tensor_of(c: Code, argument: At[Argument]) -> At[ManagedTensor]:
    header = select(equal(argument.type, TENSOR), _OBJECT_BYTES, 0)
    return At(c, ManagedTensor, argument.value + header)


@Routine
def take_tensor(c: Code, argument: At[Argument], rank: Expr, words: At[Word]) -> None:
    """Writes the address and the sizes of a compact tensor of this rank, and gives it, or null."""
    c.give_unless(any_of(equal(argument.type, TENSOR), equal(argument.type, _TENSOR_POINTER)))
    tensor = tensor_of(c, argument)
    c.give_unless(equal(tensor.rank, rank))
    words[0] = tensor.data + tensor.offset
    stride, is_compact = c.cell(1), c.cell(True)
    with c.loop(0, rank) as back:
        axis = rank - 1 - back
        words[axis + 1] = size = tensor.shape[axis]
        with c.if_(all_of(size > 1, c.is_set(tensor.strides))):
            is_compact.set(all_of(is_compact.get(), equal(tensor.strides[axis], stride.get())))
        stride.set(stride.get() * size)
    c.give_if(any_of(is_compact.get(), equal(stride.get(), 0)), tensor)
