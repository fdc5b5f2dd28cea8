"""The functions of `tvm_sparse.h`, which documents them, other than opening and closing."""

from ctypes import Structure, sizeof
from typing import Any

from ...errors import OUT_OF_MEMORY
from ...ir.scalars import Expr, all_of, any_of, const, equal, select
from ...runtime.native import abi
from ...runtime.native.abi import Description, Spec, Status, Tensor, Word, Words, fields
from ..code import At, Code, Routine
from . import memory
from .blocks import contents, free_block, new_block
from .errors import refuse
from .frames import STRING, element_count, output_shape, words_of
from .libc import same_text
from .models import run_main
from .records import Model, Workspace


class _Outputs(Structure):
    """What lies before the tensors that `tse_run` gives: two blocks to free for each."""

    _fields_ = fields("count", blocks=Words, tensors=Tensor * 0)


@Routine
def input_count(c: Code, model: At[Model]) -> None:
    c.give(model.description.input_count)


@Routine
def output_count(c: Code, model: At[Model]) -> None:
    c.give(model.description.output_count)


@Routine
def input(c: Code, model: At[Model], number: Expr) -> None:
    description = model.description
    c.give_if(all_of(number >= 0, number < description.input_count), description.inputs[number])


@Routine
def output(c: Code, model: At[Model], number: Expr) -> None:
    description = model.description
    c.give_if(all_of(number >= 0, number < description.output_count), description.outputs[number])


@Routine
def threads(c: Code, model: At[Model]) -> None:
    c.give(model.threads)


@Routine
def type_name(c: Code, number: Expr) -> None:
    for place, name in enumerate(abi.TYPES):
        c.give_if(equal(number, place), name)
    c.give("unknown")


def _invalid(c: Code, error: At[Word], template: str, *arguments: Any) -> None:
    refuse(c, error, Status.INVALID_INPUT, template, *arguments)


@Routine
def _find_input(c: Code, description: At[Description], name: Expr, guess: Expr) -> None:
    """The spec of this name, or null. Callers mostly keep the model's order."""
    with c.if_(guess < description.input_count):
        c.give_if(same_text(c, description.inputs[guess].name, name), description.inputs[guess])
    with c.loop(0, description.input_count) as i:
        c.give_if(same_text(c, description.inputs[i].name, name), description.inputs[i])


@Routine
def _place_input(
    c: Code, spec: At[Spec], given: At[Tensor], words: At[Word], error: At[Word]
) -> None:
    """Checks one input and writes it into the frame. The model itself compares the sizes with those
    that it takes."""
    name, rank = spec.name, spec.rank
    with c.if_(words[0]):
        _invalid(c, error, "input '%s' is given twice", name)
    with c.unless(all_of(equal(given.type, spec.type), equal(given.rank, rank))):
        wanted, got = (type_name(c, spec.type), rank), (type_name(c, given.type), given.rank)
        _invalid(
            c, error, "input '%s' must be %s of rank %ld, not %s of rank %ld", name, *wanted, *got
        )
    with c.if_(all_of(rank > 0, ~c.is_set(given.shape))):
        _invalid(c, error, "input '%s' has no shape", name)
    is_negative, elements = c.cell(False), c.cell(const(1, "float64"))  # a float cannot wrap
    with c.loop(0, rank) as axis:
        words[axis + 1] = size = given.shape[axis]
        is_negative.set(any_of(is_negative.get(), size < 0))
        elements.set(elements.get() * size.astype("float64"))
    with c.if_(any_of(is_negative.get(), ~(elements.get() < const(2.0**52, "float64")))):
        _invalid(c, error, "input '%s' has an impossible size", name)
    count = c.let(elements.get().astype("int64"))
    has_elements = count > 0
    is_misplaced = any_of(equal(given.data, 0), c.is_set(given.data & (spec.item_bytes - 1)))
    with c.if_(all_of(has_elements, is_misplaced)):
        _invalid(c, error, "the data of input '%s' is null or not aligned for its type", name)
    words[0] = select(has_elements, given.data, words.pointer)
    with c.if_(equal(spec.type, STRING)):
        words[rank + 1], words[rank + 2] = select(given.text > 0, given.text, words.pointer), 0
        with c.if_(has_elements):
            words[rank + 2] = At(c, Word, given.data)[count - 1]
        with c.if_(all_of(c.is_set(words[rank + 2]), equal(given.text, 0))):
            _invalid(c, error, "input '%s' has no text", name)


@Routine
def _place_inputs(
    c: Code, model: At[Model], work: At[Workspace], inputs: At[Tensor], count: Expr, error: At[Word]
) -> None:
    description = model.description
    with c.loop(0, description.input_count) as i:
        words_of(c, work, description.inputs[i])[0] = 0
    with c.loop(0, count) as i:
        name = inputs[i].name
        with c.unless(name):
            _invalid(c, error, "input %ld has no name", i)
        spec = At(c, Spec, _find_input(c, description, name, i))
        with c.if_(spec):
            status = _place_input(c, spec, inputs[i], words_of(c, work, spec), error)
            c.give_if(status, status)
        with c.else_():
            is_unused = c.cell(False)
            with c.loop(0, description.unused_count) as j:
                with c.if_(same_text(c, description.unused_names[j], name)):
                    is_unused.set(c.is_set(1))
            with c.unless(is_unused.get()):
                _invalid(c, error, "input '%s' is unknown", name)
    with c.loop(0, description.input_count) as i:
        with c.unless(words_of(c, work, description.inputs[i])[0]):
            _invalid(c, error, "input '%s' is missing", description.inputs[i].name)


@Routine
def _own(
    c: Code, model: At[Model], work: At[Workspace], address: Expr, size: Expr, block: At[Word]
) -> None:
    """The bytes at `address` in a block that the caller is to free, or null."""
    block[0] = memory.hand_over(c, model, work, address, size)
    c.give_if(block[0], address)
    block[0] = new_block(c, size)
    c.give_unless(block[0])
    c.give(c.invoke("memcpy", contents(block[0]), address, size))


@Routine
def free_outputs(c: Code, tensors: Expr) -> None:
    c.give_unless(tensors)
    outputs = At(c, _Outputs, tensors - sizeof(_Outputs))
    with c.loop(0, 2 * outputs.count) as i:
        free_block(c, outputs.blocks[i])
    c.invoke("free", outputs)


@Routine
def _take_outputs(c: Code, model: At[Model], work: At[Workspace]) -> None:
    """The outputs as the tensors that `tse_run` gives, or null without memory."""
    description = model.description
    count, axes = description.output_count, c.cell(0)
    with c.loop(0, count) as i:
        axes.add(description.outputs[i].rank)
    size = sizeof(_Outputs) + count * (sizeof(Tensor) + 16) + 8 * axes.get()
    outputs = At(c, _Outputs, c.invoke("calloc", size, 1))
    c.give_unless(outputs)
    outputs.count, outputs.blocks = count, outputs.tensors[count]
    shapes, is_whole = c.cell(outputs.blocks.pointer + 16 * count), c.cell(True)
    with c.loop(0, count) as i:
        spec, tensor = description.outputs[i], outputs.tensors[i]
        blocks = outputs.blocks.pointer + 16 * i
        words, rank = words_of(c, work, spec), spec.rank
        tensor.name, tensor.type, tensor.shape = spec.name, spec.type, shapes.get()
        tensor.rank = output_shape(c, spec, words, tensor.shape)
        shapes.add(8 * rank)
        size = element_count(c, tensor.shape, tensor.rank) * spec.item_bytes
        tensor.data = _own(c, model, work, words[0], size, blocks)
        is_whole.set(all_of(is_whole.get(), c.is_set(tensor.data)))
        with c.if_(equal(spec.type, STRING)):
            tensor.text = _own(c, model, work, words[rank + 1], words[rank + 2], blocks + 8)
            is_whole.set(all_of(is_whole.get(), c.is_set(tensor.text)))
    c.give_if(is_whole.get(), outputs.tensors)
    free_outputs(c, outputs.tensors)


@Routine
def _run_in(
    c: Code,
    model: At[Model],
    work: At[Workspace],
    inputs: Expr,
    count: Expr,
    outputs: At[Word],
    error: At[Word],
) -> None:
    status = _place_inputs(c, model, work, inputs, count, error)
    c.give_if(status, status)
    status = run_main(c, model, work)
    with c.if_(status):
        with c.if_(error):
            error[0] = work.message
        with c.else_():
            c.invoke("free", work.message)
        work.message = 0
        c.give(status)
    outputs[0] = _take_outputs(c, model, work)
    with c.unless(outputs[0]):
        _invalid(c, error, OUT_OF_MEMORY)


@Routine
def run(
    c: Code, model: At[Model], inputs: Expr, count: Expr, outputs: At[Word], error: At[Word]
) -> None:
    outputs[0] = 0
    with c.if_(error):
        error[0] = 0
    work = memory.take_workspace(c, model)
    with c.unless(work):
        _invalid(c, error, OUT_OF_MEMORY)
    status = _run_in(c, model, work, inputs, count, outputs, error)
    memory.return_workspace(c, model, work)
    c.give(status)


@Routine
def free_error(c: Code, message: Expr) -> None:
    c.invoke("free", message)
