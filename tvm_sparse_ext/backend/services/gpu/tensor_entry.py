"""Calls a model with DLPack's tensors, some of them on its device, and gives such tensors.

It is a function of tvm-ffi's, which converts each library's tensors and says which stream that
library is using. The model runs on that stream.
"""

from ctypes import sizeof

from ....errors import OUT_OF_MEMORY
from ....ir.scalars import Expr, all_of, equal, select
from ....runtime.native import abi
from ....runtime.native.abi import CUDA_DEVICE, Slot, Status, TensorCall
from ...code import At, Code, Routine
from .. import memory
from ..dlpack import CPU, Argument, ManagedTensor, dtype_bits, take_tensor
from ..frames import Part, each_part, output_shape
from ..records import Model, Workspace
from . import driver, results
from . import memory as gpu_memory
from .running import run_on_gpu


@Routine
def _dtype_of(c: Code, number: Expr, is_text: Expr) -> None:
    c.give_if(is_text, dtype_bits("uint8"))
    for place, name in enumerate(abi.TYPES):
        c.give_if(equal(number, place), dtype_bits("int64" if name == "string" else name))


@Routine
def _place_inputs(
    c: Code, model: At[Model], work: At[Workspace], tensors: At[Argument], are_converted: Expr
) -> None:
    """Writes the tensors into the frame. Gives the number of the first input that one does not fit,
    or -1. Those on the host that Python has converted need only have elements of the right size."""
    description, place = model.description, c.cell(0)
    with each_part(c, work, description.inputs, description.input_count) as part:
        tensor = At(c, ManagedTensor, take_tensor(c, tensors[place.get()], part.rank, part.words))
        c.give_unless(tensor, part.number)
        dtype = _dtype_of(c, part.spec.type, part.is_text)
        with c.if_(equal(tensor.device, CPU)):
            ignored = select(c.is_set(are_converted), 8, 0)
            c.give_unless(equal(tensor.dtype >> ignored, dtype >> ignored), part.number)
        with c.else_():
            is_there = all_of(
                equal(tensor.device, CUDA_DEVICE), equal(tensor.number, model.gpu.number)
            )
            c.give_unless(all_of(is_there, equal(tensor.dtype, dtype)), part.number)
            part.words[0] = ~part.words[0]
        place.add(1)
    c.give(-1)


def _new_output(c: Code, work: At[Workspace], part: Part, slot: At[Slot]) -> At[results.Result]:
    """An output on the slot's memory if it has any, and else on a copy of what has come to the
    host."""
    host_bytes = c.let(select(c.is_set(slot.address), 0, part.byte_count(c)))
    result = results.new_result(c, part.rank, host_bytes)
    tensor = result.tensor
    tensor.dtype = _dtype_of(c, part.spec.type, part.is_text)
    with c.if_(part.is_text):
        tensor.rank, tensor.shape[0] = 1, part.words[1]
    with c.else_():
        tensor.rank = output_shape(c, part.spec, part.words, tensor.shape)
    with c.if_(slot.address):
        tensor.data, tensor.device, tensor.number = (
            slot.address,
            CUDA_DEVICE,
            work.on_gpu.gpu.number,
        )
        result.capacity, result.context = slot.capacity, work.on_gpu.gpu.context
        result.stream, slot.address = work.on_gpu.stream, 0
    with c.else_():
        start = result.sizes.pointer + 8 * part.rank
        tensor.data, tensor.device = c.invoke("memcpy", start, part.words[0], host_bytes), CPU
    return result


@Routine
def _give_outputs(c: Code, call: At[TensorCall], work: At[Workspace], kept: At[Slot]) -> None:
    """Makes the call's outputs, and says whether it could make all."""
    description, place = At(c, Model, call.model).description, c.cell(0)
    with each_part(c, work, description.outputs, description.output_count) as part:
        call.outputs[place.get()] = _new_output(c, work, part, kept[part.number])
        place.add(1)
    c.give(True)


@Routine
def _run_in(
    c: Code, call: At[TensorCall], work: At[Workspace], tensors: Expr, kept: At[Slot]
) -> None:
    """Runs the call in a workspace, and says whether it has had the memory for an answer."""
    model = At(c, Model, call.model)
    call.refused = _place_inputs(c, model, work, tensors, call.are_converted)
    c.give_if(call.refused >= 0, True)
    stream = c.invoke(call.stream_of, CUDA_DEVICE, model.gpu.number)
    call.status = run_on_gpu(c, model.gpu, work, stream, kept)
    call.message, work.message = work.message, 0
    c.give_if(call.status, True)
    c.give_if(_give_outputs(c, call, work, kept), True)
    with driver.on_device(c, model.gpu.context):
        gpu_memory.empty_all(c, kept, model.description.output_count)


@Routine
def tensor_entry(c: Code, _self: Expr, arguments: At[Argument], _count: Expr, _made: Expr) -> None:
    """Takes the address of a `TensorCall`, and a tensor for each part of each input."""
    call = At(c, TensorCall, arguments[0].value)
    model, has_answered = At(c, Model, call.model), c.cell(0)
    call.refused = -1
    kept = c.invoke("calloc", model.description.output_count + 1, sizeof(Slot))
    work = memory.take_workspace(c, model)
    with c.if_(work):
        with c.if_(kept):
            has_answered.set(_run_in(c, call, work, arguments[1], kept))
        memory.return_workspace(c, model, work)
    c.invoke("free", kept)
    with c.unless(has_answered.get()):
        call.status, call.message = int(Status.INVALID_INPUT), c.invoke("strdup", OUT_OF_MEMORY)
