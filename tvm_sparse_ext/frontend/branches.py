"""Follows Switch and Merge nodes, which is also the form that readers give to `If`.

A branch on a constant is left out. A branch on data is converted as if it were always taken,
which suits the common case of a guard around an assertion.
"""

from collections.abc import Sequence

from ..errors import UnsupportedOpError
from .graph import Node, Tensor
from .values import Guard, Value

_SWITCHES = ("Switch", "RefSwitch")


class Branches:
    def __init__(self) -> None:
        self._guards: dict[Node, Guard] = {}
        self._dead: set[Node] = set()
        self._predicates: dict[Node, Value] = {}

    def _guard(self, tensor: Tensor) -> Guard | None:
        """None for a tensor that never exists."""
        if tensor.node in self._dead:
            return None
        guard = self._guards.get(tensor.node, ())
        predicate = self._predicates.get(tensor.node)
        if predicate is None:
            return guard
        if predicate.is_constant:
            return guard if bool(predicate.elements) == bool(tensor.port) else None
        return (*guard, (predicate, bool(tensor.port)))

    def is_guarded(self, tensor: Tensor) -> bool:
        return self._guard(tensor) != ()

    def live_inputs(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in node.inputs if self._guard(tensor) is not None]

    def enter(self, node: Node) -> bool:
        """Works out when `node` runs, and returns whether it ever does."""
        guards = [self._guard(tensor) for tensor in node.inputs]
        if node.op == "Merge":
            live = [guard for guard in guards if guard is not None]
            guards = [tuple(t for t in live[0] if all(t in g for g in live)) if live else None]
        elif node.op != "ControlTrigger":
            guards += [None if c in self._dead else self._guards.get(c, ()) for c in node.controls]
        if None in guards:
            self._dead.add(node)
            return False
        self._guards[node] = tuple(dict.fromkeys(t for guard in guards for t in guard or ()))
        return True

    def leave(self, node: Node, operands: Sequence[Value]) -> None:
        if node.op in _SWITCHES:
            self._predicates[node] = operands[1]

    def guard_for(self, node: Node, total: bool) -> Guard:
        """When an assertion applies, or when a merge takes its first input."""
        guard = self._guards[node]
        if guard and not total:
            raise UnsupportedOpError("in a branch that depends on data")
        if node.op == "Merge":
            return tuple(t for t in self._guard(self.live_inputs(node)[0]) or () if t not in guard)
        return guard if node.op == "Assert" else ()
