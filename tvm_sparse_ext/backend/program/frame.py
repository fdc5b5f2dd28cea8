"""Where a program keeps its sizes, addresses and tensors.

Everything lives in the frame, an array of words, or in the slots before it. So a branch is only
two sets of stores, and a long program can be cut into functions anywhere.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from ctypes import sizeof
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...ir.scalars import Dim, Expr, as_expr, substitute, symbol, symbols_in
from ...runtime.native.abi import Slot
from ..code import Code

FRAME, WEIGHTS = symbol("frame"), symbol("weights")
"""The parameters of each function of a program."""


@dataclass(frozen=True)
class Tensor:
    """A tensor, whose address and sizes are expressions of the frame's words."""

    address: Expr
    sizes: list[Dim]
    dtype: str
    #: The slots that it may lie in: several after a branch, and none for an input or a weight.
    slots: frozenset[int] = frozenset()
    #: Its elements, where it lies on a GPU and the host has made it.
    values: tuple[Expr, ...] | None = None


class Shape(list[Dim]):
    """The value of a Relax shape. That of a tuple is a plain list."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) is list:
        for member in value:
            yield from tensors_in(member)


class Frame:
    """Hands out words. Each has a symbol that stands for its value until `load` reads it."""

    def __init__(self) -> None:
        self.word_count = 0
        self._addresses: dict[Expr, Expr] = {}

    def reserve(self, count: int) -> Expr:
        """The address of this many new words."""
        self.word_count += count
        return FRAME + 8 * (self.word_count - count)

    def word_at(self, address: Expr) -> Expr:
        word = symbol("word")
        self._addresses[word] = address
        return word

    def new_word(self) -> Expr:
        return self.word_at(self.reserve(1))

    def store(self, c: Code, word: Expr, value: Expr) -> None:
        c.write(self._addresses[word], value)

    def load(self, c: Code, value: Dim) -> Expr:
        """The expression with its words read."""
        value = as_expr(value)
        if isinstance(value, tirx.IntImm):
            return value
        if value in self._addresses:
            return c.read(self._addresses[value])
        words = (word for word in symbols_in([value]) if word in self._addresses)
        return substitute(value, {word: c.read(self._addresses[word]) for word in words})


class MemoryPlan:
    """Decides at compile time which tensors take turns in a slot.

    Sizes are known only at run time, so a slot grows there when it must. It keeps its memory
    from call to call, and so most calls allocate nothing.
    """

    def __init__(self) -> None:
        self.slot_count = 0
        #: The slots of tensors that may be outputs. They are not shared, since they are given away.
        self.result_slots: list[int] = []
        self._holders: Counter[int] = Counter()
        self._sizes: dict[int, Hashable] = {}
        self._free: list[int] = []

    def new_slot(self) -> int:
        """A slot that is never shared."""
        self.slot_count += 1
        return -self.slot_count

    @staticmethod
    def address_of(slot: int) -> Expr:
        """The address of a slot's record. Slots have negative numbers, since they lie before the
        frame."""
        return FRAME + slot * sizeof(Slot)

    def take(self, size: Hashable, is_result: bool) -> int:
        """A free slot: the latest that held a tensor of this size, or else just the latest, which
        is the likeliest to be in the cache."""
        if is_result or not self._free:
            slot = self.new_slot()
        else:
            alike = (slot for slot in reversed(self._free) if self._sizes[slot] == size)
            slot = next(alike, self._free[-1])
            self._free.remove(slot)
        if is_result:
            self.result_slots.append(slot)
        else:
            self._sizes[slot] = size
        return slot

    def owned_by(self, tensor: Tensor) -> list[int]:
        """The slots that only this tensor holds, so that their memory may be changed or taken."""
        alone = (slot for slot in tensor.slots if self._holders[slot] == 1)
        return sorted(slot for slot in alone if slot not in self.result_slots)

    @contextmanager
    def alternative(self) -> Iterator[None]:
        """Restores the holders after one arm of a branch, since the next starts from the same."""
        before = self._holders.copy()
        yield
        self._holders = before
        self._free = [slot for slot in self._sizes if not before[slot]]

    def hold(self, value: Any) -> None:
        self._holders.update(slot for tensor in tensors_in(value) for slot in tensor.slots)
        if self._free:
            self._free = [slot for slot in self._free if not self._holders[slot]]

    def let_go(self, value: Any) -> None:
        for slot in (slot for tensor in tensors_in(value) for slot in sorted(tensor.slots)):
            self._holders[slot] -= 1
            if not self._holders[slot] and slot in self._sizes:
                self._free.append(slot)
