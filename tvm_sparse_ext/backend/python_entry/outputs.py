"""Makes NumPy's arrays of the outputs in the frame."""

from ...ir.scalars import Expr, equal
from ...runtime.native.abi import Interpreter, Named, PyArray, Spec, Word
from ..code import At, Code, Routine, Variable
from ..services.blocks import free_block
from ..services.frames import STRING, element_count, output_shape, words_of
from ..services.memory import hand_over
from .arrays import ALIGNED, CONTIGUOUS, WRITABLE
from .inputs import Call

_MOST_AXES = 64

CAPSULE_READER = Variable("tse.capsule_reader", Word)
"""`PyCapsule_GetPointer`, for when an array outlives its model."""


@Routine
def free_capsule(c: Code, capsule: Expr) -> None:
    free_block(c, c.invoke(c.variable(CAPSULE_READER)[0], capsule, 0))


def _new_array(
    c: Code, python: At[Interpreter], dtype: Expr, rank: Expr, shape: At[Word], data: Expr | int
) -> At[PyArray]:
    """An array on `data`, or with memory of its own if that is null."""
    flags = 0 if isinstance(data, int) else CONTIGUOUS | ALIGNED | WRITABLE
    c.invoke(python.Py_IncRef, dtype)
    make = python.PyArray_NewFromDescr
    return At(c, PyArray, c.invoke(make, python.ndarray, dtype, rank, shape, 0, data, flags, 0))


def _drop(c: Code, python: At[Interpreter], value: Expr | At) -> None:
    """Lets go of the object, and ends the routine with null."""
    c.invoke(python.Py_DecRef, value)
    c.give()


@Routine
def _output_array(c: Code, call: At[Call], spec: At[Spec], dtype: Expr, shape: At[Word]) -> None:
    python, words = call.plan.python, words_of(c, call.work, spec)
    c.give_if(spec.rank > _MOST_AXES)
    rank = output_shape(c, spec, words, shape)
    count, data = element_count(c, shape, rank), words[0]
    block = c.cell(0)
    with c.unless(equal(spec.type, STRING)):
        block.set(hand_over(c, call.model, call.work, data, count * spec.item_bytes))
    with c.if_(block.get()):
        c.variable(CAPSULE_READER)[0] = python.PyCapsule_GetPointer
        owner = c.invoke(python.PyCapsule_New, block.get(), 0, free_capsule.address(c))
        with c.unless(owner):
            free_block(c, block.get())
            c.give()
        array = _new_array(c, python, dtype, rank, shape, data)
        with c.unless(array):
            _drop(c, python, owner)
        c.invoke(python.PyArray_SetBaseObject, array, owner)
        c.give(array)
    array = _new_array(c, python, dtype, rank, shape, 0)
    c.give_unless(array)
    with c.unless(equal(spec.type, STRING)):
        c.invoke("memcpy", array.data, data, count * spec.item_bytes)
        c.give(array)
    text, start, items = words[spec.rank + 1], c.cell(0), At(c, Word, array.data)
    with c.loop(0, count) as i:
        end = At(c, Word, data)[i]
        item = c.invoke(python.PyBytes_FromStringAndSize, text + start.get(), end - start.get())
        with c.unless(item):
            _drop(c, python, array)
        items[i] = item
        start.set(end)
    c.give(array)


@Routine
def output_dictionary(c: Code, call: At[Call]) -> None:
    """Gives the outputs by name, or null if there is no memory for them."""
    python, description = call.plan.python, call.model.description
    outputs, shape = c.invoke(python.PyDict_New), c.unset(_MOST_AXES)
    c.give_unless(outputs)
    with c.loop(0, description.output_count) as i:
        named: At[Named] = call.plan.outputs[i]
        array = _output_array(c, call, description.outputs[i], named.dtype, shape)
        with c.unless(array):
            _drop(c, python, outputs)
        failed = c.invoke(python.PyDict_SetItem, outputs, named.key, array, result="int32")
        c.invoke(python.Py_DecRef, array)
        with c.if_(failed):
            _drop(c, python, outputs)
    c.give(outputs)
