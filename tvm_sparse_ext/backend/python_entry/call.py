"""The entry itself: finds the values, has them read, runs the model without the GIL."""

from typing import Any

from ...errors import OUT_OF_MEMORY
from ...ir.scalars import Expr, all_of, equal, select
from ...runtime.native.abi import Interpreter, Plan, PyBytes, Status
from ..code import At, Code, Routine
from ..services import memory
from ..services.models import run_main
from .inputs import HELD_PER_VALUE, HELD_SLOT, IRREGULAR, Call, read_flat, read_whole
from .objects import type_of
from .outputs import output_dictionary


def _give_none(c: Code, python: At[Interpreter]) -> None:
    c.invoke(python.Py_IncRef, python.none)
    c.give(python.none)


def _raise(c: Code, python: At[Interpreter], status: Any, message: Any) -> None:
    c.invoke(python.PyErr_SetString, python.errors[status], message)


@Routine
def _find_whole(c: Code, call: At[Call], given: Expr, number: Expr) -> None:
    """If parts of a tensor are missing, looks for it whole. Gives how many more keys that has
    used, or -1 if the keys make no sense."""
    plan, held, input_count = call.plan, call.held, call.model.description.input_count
    whole, present, missing = plan.wholes[number], c.cell(0), c.cell(0)
    with c.loop(0, whole.part_count) as part, c.if_(whole.parts[part] >= 0):
        with c.if_(held[whole.parts[part]]):
            present.add(1)
        with c.else_():
            missing.add(1)
    c.give_unless(missing.get())
    value = c.invoke(plan.python.PyDict_GetItem, given, whole.key)
    c.give_unless(value, -1)
    c.invoke(plan.python.Py_IncRef, value)
    held[input_count + number] = value
    c.give_unless(present.get(), 1)
    # The tensor may share its name with a part, which then is not given.
    with c.loop(0, whole.part_count) as part:
        own = whole.parts[part]
        with c.if_(all_of(own >= 0, equal(present.get(), 1))):
            with c.if_(equal(plan.inputs[own].key, whole.key)):
                c.invoke(plan.python.Py_DecRef, held[own])
                held[own] = 0
                c.give(0)
    c.give(-1)


@Routine
def _find_values(c: Code, call: At[Call], given: Expr) -> None:
    """Holds the value of each input, and says whether the keys are just those that the model
    takes."""
    plan, python, input_count = call.plan, call.plan.python, call.model.description.input_count
    found = c.cell(0)
    with c.loop(0, input_count) as i:
        call.held[i] = value = c.invoke(python.PyDict_GetItem, given, plan.inputs[i].key)
        c.invoke(python.Py_IncRef, value)
        found.add(c.word(c.is_set(value)))
    with c.loop(0, plan.whole_count) as i:
        call.held[input_count + i] = 0
    call.held_count = input_count + plan.whole_count
    is_flat, covered = c.let(equal(found.get(), input_count)), c.cell(0)
    with c.unless(is_flat):
        with c.loop(0, plan.whole_count) as i:
            more, whole = _find_whole(c, call, given, i), plan.wholes[i]
            c.give_if(more < 0)
            found.add(more)
            with c.if_(call.held[input_count + i]), c.loop(0, whole.part_count) as part:
                covered.add(c.word(whole.parts[part] >= 0))
        with c.loop(0, input_count) as i:
            covered.add(c.word(c.is_set(call.held[i])))
        c.give_unless(equal(covered.get(), input_count))
    size = c.invoke(python.PyDict_Size, given)
    c.give_if(equal(found.get(), size), True)
    with c.loop(0, plan.unused_count - select(is_flat, 0, plan.unused_part_count)) as i:
        found.add(c.word(c.is_set(c.invoke(python.PyDict_GetItem, given, plan.unused_keys[i]))))
    c.give(equal(found.get(), size))


@Routine
def _read_and_run(c: Code, call: At[Call], given: Expr) -> None:
    plan, python, work = call.plan, call.plan.python, call.work
    input_count = call.model.description.input_count
    with c.unless(_find_values(c, call, given)):
        _give_none(c, python)
    with c.loop(0, input_count + plan.whole_count) as i:
        value, outcome = call.held[i], c.cell(0)
        with c.if_(value):
            with c.if_(i < input_count):
                outcome.set(read_flat(c, call, i, value))
            with c.else_():
                outcome.set(read_whole(c, call, plan.wholes[i - input_count], i, value))
        with c.if_(equal(outcome.get(), IRREGULAR)):
            _give_none(c, python)
        c.give_if(outcome.get())
    thread = c.invoke(python.PyEval_SaveThread)
    status = run_main(c, call.model, work)
    c.invoke(python.PyEval_RestoreThread, thread)
    with c.if_(status):
        _raise(c, python, status, select(c.is_set(work.message), work.message, c.word("")))
        c.invoke("free", work.message)
        work.message = 0
        c.give()
    outputs = output_dictionary(c, call)
    with c.unless(outputs):
        _raise(c, python, int(Status.INVALID_INPUT), OUT_OF_MEMORY)
    c.give(outputs)


@Routine
def _reserve_held(c: Code, call: At[Call]) -> None:
    count = call.model.description.input_count + call.plan.whole_count
    slot = call.work.slots[HELD_SLOT]
    call.held = memory.reserve(c, call.work, slot, 8 * HELD_PER_VALUE * count)
    c.give(True)


@Routine
def python_entry(c: Code, bound: Expr, given: Expr) -> None:
    """A `METH_O` function, bound to the bytes of a `Plan`. It gives the outputs, or None for a
    call that is irregular."""
    plan = At(c, Plan, At(c, PyBytes, bound).field("data"))
    python, call, result = plan.python, c.new(Call), c.cell(0)
    with c.unless(equal(type_of(c, given), python.dict)):
        _give_none(c, python)
    call.plan, call.model = plan, plan.model
    call.work = memory.take_workspace(c, call.model)
    has_memory = c.cell(c.is_set(call.work))
    with c.if_(has_memory.get()):
        has_memory.set(c.is_set(_reserve_held(c, call)))
    with c.if_(has_memory.get()):
        result.set(_read_and_run(c, call, given))
    with c.else_():
        _raise(c, python, int(Status.INVALID_INPUT), OUT_OF_MEMORY)
    with c.loop(0, call.held_count) as i:
        c.invoke(python.Py_DecRef, call.held[i])
    with c.if_(call.work):
        memory.return_workspace(c, call.model, call.work)
    c.give(result.get())
