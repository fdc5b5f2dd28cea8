"""Works out when each node runs, from Switch and Merge, the form that readers give `If` too."""

from typing import NamedTuple

from .graph import Node, Tensor


class Term(NamedTuple):
    predicate: Tensor
    side: bool


Conditions = tuple[Term, ...]
"""What must all hold for a node to run or a tensor to exist, outermost first."""

SWITCHES = ("Switch", "RefSwitch")


class Branches:
    def __init__(self) -> None:
        #: None for a node that never runs.
        self._conditions: dict[Node, Conditions | None] = {}
        #: Predicates that are constant, or whose branch is being converted.
        self.decided: dict[Tensor, bool] = {}

    def fork(self, term: Term) -> "Branches":
        inner = Branches()
        inner._conditions = self._conditions.copy()
        inner.decided = {**self.decided, term.predicate: term.side}
        return inner

    def _open(self, conditions: Conditions | None) -> Conditions | None:
        if conditions is None or any(self.decided.get(p, side) != side for p, side in conditions):
            return None
        return tuple(term for term in conditions if term.predicate not in self.decided)

    def of_node(self, node: Node) -> Conditions | None:
        return self._open(self._conditions.get(node, ()))

    def of_tensor(self, tensor: Tensor) -> Conditions | None:
        conditions = self._conditions.get(tensor.node, ())
        if conditions is not None and tensor.node.op in SWITCHES:
            conditions = (*conditions, Term(predicate_of(tensor.node), bool(tensor.port)))
        return self._open(conditions)

    def live_inputs(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in node.inputs if self.of_tensor(tensor) is not None]

    def enter(self, node: Node) -> Conditions | None:
        """Records and returns when `node` runs. Its predecessors have been entered."""
        found = [*map(self.of_tensor, node.inputs)]
        found += [] if node.op == "Merge" else map(self.of_node, node.controls)
        live = [conditions for conditions in found if conditions is not None]
        if node.op == "ControlTrigger":  # it runs whichever of the effects that it waits for do
            self._conditions[node] = (
                self.of_node(node.attrs["pivot"]) if node.attrs.get("pivot") else ()
            )
        elif node.op == "Merge" and live:
            self._conditions[node] = tuple(t for t in live[0] if all(t in other for other in live))
        elif len(live) < len(found):
            self._conditions[node] = None
        else:
            self._conditions[node] = tuple(dict.fromkeys(term for terms in live for term in terms))
        return self.of_node(node)


def predicate_of(switch: Node) -> Tensor:
    """Seen through what merely passes it on, so that all switches of a conditional agree."""
    tensor = switch.inputs[1]
    while tensor.node.op in ("Identity", *SWITCHES) and tensor.node.inputs:
        tensor = tensor.node.inputs[0]
    return tensor
