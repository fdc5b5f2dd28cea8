"""A program as a packed function, for the VM: tensors in and out, on TVM's pools of memory and
threads. It stands where the runtime library does in an artefact."""

from collections.abc import Sequence
from ctypes import Structure, sizeof

from tvm import tirx

from ..errors import OUT_OF_MEMORY
from ..ir.scalars import Expr, all_of, const, equal, symbol
from ..kernels.language.messages import Text
from ..runtime.native.abi import Slot, Word, fields
from ..runtime.signature import TensorSpec
from .code import At, Code, Function, Routine
from .program import Program
from .program.steps import GROW
from .services.blocks import aligned, ask_for_huge_pages
from .services.dlpack import (
    CPU,
    TENSOR,
    Argument,
    ManagedTensor,
    dtype_bits,
    take_tensor,
    tensor_of,
)
from .services.frames import element_count

MOST_AXES = 32


class _Tensor(Structure):
    """A DLPack tensor with room for its shape. It starts the block that holds a result."""

    _fields_ = [*ManagedTensor._fields_, *fields(sizes=Word * MOST_AXES)]


@Routine
def _new_result(c: Code, slot: At[Slot], size: Expr) -> None:
    slot.block = block = c.invoke("malloc", sizeof(_Tensor) + size + 64)
    c.give_unless(block)
    ask_for_huge_pages(c, block, size)
    slot.address = aligned(block + sizeof(_Tensor), 64)
    c.give(True)


@Routine
def _free_slot(c: Code, slot: At[Slot]) -> None:
    with c.if_(all_of(c.is_set(slot.address), equal(slot.block, 0))):
        c.free(tirx.reinterpret("handle", slot.address.astype("uint64")))
    c.invoke("free", slot.block)
    slot.address = slot.block = 0


def grow_function() -> Function:
    c, (address, size, is_result) = Code(), map(symbol, ("slot", "size", "is_result"))
    slot = At(c, Slot, address)
    _free_slot(c, slot)
    c.require(all_of(size >= 0, size < const(1 << 56)), OUT_OF_MEMORY)
    with c.if_(is_result):
        c.require(c.is_set(_new_result(c, slot, size)), OUT_OF_MEMORY)
    with c.else_():
        c.require_memory(size)
        slot.address = c.allocate(size)
        ask_for_huge_pages(c, slot.address, size)
    slot.capacity = size + 1
    return Function(GROW, [address, size, is_result], c.finish(), c)


@Routine
def _take_input(c: Code, argument: At[Argument], dtype: Expr, rank: Expr, words: At[Word]) -> None:
    """Writes an argument's words, and says whether it is a compact tensor of this kind on the
    CPU."""
    tensor = At(c, ManagedTensor, take_tensor(c, argument, rank, words))
    c.give_unless(tensor)
    c.give(all_of(equal(tensor.dtype, dtype), equal(tensor.device, CPU)))


@Routine
def _give_tensor(
    c: Code,
    slots: At[Slot],
    count: Expr,
    words: At[Word],
    dtype: Expr,
    rank: Expr,
    made: At[Argument],
) -> None:
    """Makes a tensor of an output, on its slot's block if that is still there, and else a copy."""
    own, shape = c.new(Slot), At(c, Word, words.pointer + 8)
    with c.loop(0, count) as i:
        with c.if_(all_of(c.is_set(slots[i].block), equal(slots[i].address, words[0]))):
            own.block, own.address = slots[i].block, words[0]
            slots[i].block = slots[i].address = 0
    with c.unless(own.block):
        size = element_count(c, shape, rank) * ((((dtype >> 8) & 0xFF) + 7) >> 3)
        c.give_unless(_new_result(c, own, size))
        c.invoke("memcpy", own.address, words[0], size)
    tensor = At(c, _Tensor, c.invoke("memset", own.block, 0, _Tensor.sizes.offset))
    tensor.data, tensor.device, tensor.rank, tensor.dtype = own.address, CPU, rank, dtype
    tensor.shape = c.invoke("memcpy", tensor.sizes, shape, 8 * rank)
    tensor.deleter = c.function_address("free")  # which outlives this code
    c.give_if(c.invoke("TVMFFITensorFromDLPack", tensor, 0, 0, made.field("value"), result="int32"))
    made.type = TENSOR
    c.give(True)


@Routine
def _make_tuple(c: Code, members: Expr, count: Expr, made: Expr) -> None:
    name, function = c.new(Word, 2), c.new(Word)
    name[0], name[1] = "ffi.Array", len("ffi.Array")
    c.invoke("TVMFFIFunctionGetGlobal", name, function, result="int32")
    failed = c.invoke("TVMFFIFunctionCall", function[0], members, count, made, result="int32")
    c.invoke("TVMFFIObjectDecRef", function[0], result="int32")
    c.give(equal(failed, 0))


def packed_function(
    name: str, program: Program, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Function:
    """A function from the inputs and then the constants to one output, or a tuple of them."""
    c, parameters = Code(), list(map(symbol, ("context", "arguments", "count", "made")))
    arguments, made = At(c, Argument, parameters[1]), parameters[3]
    slot_bytes, weight_count = sizeof(Slot) * program.slot_count, len(program.constants)
    member_words = 2 * len(outputs)
    words = slot_bytes // 8 + member_words + program.frame_words + weight_count
    slots = At(c, Slot, c.allocate(const(8 * words)))
    frame = slots.pointer + slot_bytes
    weights = At(c, Word, frame + 8 * program.frame_words)
    members = At(c, Argument, weights.pointer + 8 * weight_count)
    c.invoke("memset", slots, 0, slot_bytes)
    c.invoke("memset", members, 0, 8 * member_words)
    with c.loop(0, weight_count) as i:
        weights[i] = tensor_of(c, arguments[len(inputs) + i]).data
    problem, status = c.cell(0), c.cell(-1)
    for number, (spec, place) in enumerate(zip(inputs, program.input_places, strict=True)):
        kind = dtype_bits(spec.dtype), len(spec.shape)
        with c.unless(_take_input(c, arguments[number], *kind, frame + 8 * place)):
            problem.set(c.word(f"input {spec.name!r} must be a compact {spec} on the CPU"))
    with c.unless(problem.get()):
        status.set(c.invoke(program.name, frame, weights, result="int32"))
    with c.unless(status.get()):
        for number, (spec, place) in enumerate(zip(outputs, program.output_places, strict=True)):
            kind, target = (dtype_bits(spec.dtype), len(spec.shape)), members[number]
            with c.unless(
                _give_tensor(c, slots, program.slot_count, frame + 8 * place, *kind, target)
            ):
                problem.set(c.word(OUT_OF_MEMORY))
        with c.unless(problem.get()):
            if len(outputs) == 1:
                c.invoke("memcpy", made, members, sizeof(Argument))
                members[0].value = 0
            else:
                status.set(_make_tuple(c, members, len(outputs), made) - 1)
    with c.loop(0, len(outputs)) as i:
        c.invoke("TVMFFIObjectDecRef", members[i].value, result="int32")
    with c.loop(0, program.slot_count) as i:
        _free_slot(c, slots[i])
    c.free(tirx.reinterpret("handle", slots.pointer.astype("uint64")))
    c.require(equal(problem.get(), 0), Text(problem.get().astype("uint64")))
    c.pass_on_error(status.get())
    return Function(f"__tvm_ffi_{name}", parameters, c.finish(), c)
