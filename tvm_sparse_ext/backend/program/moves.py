"""Moves tensors from slot to slot, for the variables of loops and for writes in place.

A tensor that alone holds its slot moves by swapping two records. Any other is copied.
"""

import functools

from ...ir.scalars import Dim, Expr, any_of, equal, maximum, minimum, negate, symbol
from ...kernels.language.memory import byte_count
from ...runtime.native.abi import Slot
from ..code import At, Code, Function
from .frame import Tensor
from .steps import GROW, Steps


def _swap(c: Code, first: At[Slot], second: At[Slot]) -> None:
    for name, *_ in Slot._fields_:
        values = getattr(first, name), getattr(second, name)
        setattr(first, name, values[1])
        setattr(second, name, values[0])


def _fit_function(name: str, steps: Steps) -> Function:
    """The function that makes a slot start with the `held` bytes at an address, and have room for
    `needed`."""
    c, parameters = Code(), list(map(symbol, ("slot", "spare", "address", "held", "needed")))
    slot, spare = (At(c, Slot, address) for address in parameters[:2])
    address, held, needed = parameters[2:]
    limit = min(steps.memory_limit, 1 << 52)
    with c.if_(any_of(negate(equal(slot.address, address)), needed >= slot.capacity, needed < 0)):
        room = c.cell(needed)
        with c.if_(equal(slot.address, address)):
            _swap(c, slot, spare)
            room.set(maximum(needed, minimum(2 * needed, limit)))  # so that appending is linear
        with c.if_(any_of(needed >= slot.capacity, needed < 0)):
            c.pass_on_error(c.invoke(GROW, slot, room.get(), False, result="int32"))
        steps.copy_bytes(c, slot.address, address, held)
    return Function(name, parameters, c.finish(), c)


class Moves:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._memory = steps, steps.memory

    @functools.cached_property
    def _spare(self) -> Expr:
        """A slot for what another held before it grew."""
        return self._memory.address_of(self._memory.new_slot())

    def swap(self, first: int, second: int) -> None:
        c = self._steps.c
        _swap(c, *(At(c, Slot, self._memory.address_of(slot)) for slot in (first, second)))

    def move(self, tensor: Tensor, slot: int, sizes: list[Dim] | None = None) -> Tensor:
        """Lets go of the tensor, and gives it in this slot, as the start of one of these sizes."""
        steps, c, memory = self._steps, self._steps.c, self._memory
        sizes, address = sizes or tensor.sizes, c.let(steps.load(tensor.address))
        for own in memory.owned_by(tensor):
            if own != slot:
                with c.if_(equal(At(c, Slot, memory.address_of(own)).address, address)):
                    self.swap(own, slot)
        name = f"{steps.name}.fit"
        if name not in steps.functions:
            steps.functions[name] = _fit_function(name, steps)
        held = steps.load(byte_count(tensor.sizes, tensor.dtype))
        arguments = self._spare, address, held, steps.needed_bytes(sizes, tensor.dtype)
        c.pass_on_error(c.invoke(name, memory.address_of(slot), *arguments, result="int32"))
        moved = steps.in_slot(slot, sizes, tensor.dtype)
        memory.hold(moved)
        memory.let_go(tensor)
        return moved

    def write_rows(self, data: Tensor, rows: Dim, begin: Dim, parts: list[Tensor]) -> Tensor:
        """Does what the operator does, in place unless something else holds `data`."""
        steps, c, row = self._steps, self._steps.c, data.sizes[1:]
        owned = self._memory.owned_by(data)
        slot = owned[0] if owned else self._memory.new_slot()
        result = self.move(data, slot, [rows, *row])
        start, width = steps.load(result.address), c.let(steps.load(byte_count(row, data.dtype)))
        stored, begin = c.let(steps.load(data.sizes[0])), c.let(steps.load(begin))
        with c.if_(begin > stored):
            steps.clear_bytes(c, start + stored * width, (begin - stored) * width)
        for part in parts:
            size = steps.load(part.sizes[0]) * width
            steps.copy_bytes(c, start + begin * width, steps.load(part.address), size)
        self._memory.let_go(parts)
        return result
