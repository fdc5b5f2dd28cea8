"""Gives the control flow of TensorFlow 1 the form that it has in TensorFlow 2.

There a loop is a frame of Enter, Merge, Switch, NextIteration and Exit nodes, and a conditional
is what lies between some Switch and Merge nodes. Here each becomes one node with subgraphs.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ...errors import InvalidModelError
from ..graph import Graph, Node, Subgraph, Tensor, constant_node, in_order, parameter

SWITCHES, _MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")
_ENTERS, _EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")


class _Side(NamedTuple):
    predicate: Tensor
    is_true: bool


def raise_control_flow(graph: Graph) -> None:
    roots = [tensor.node for tensor in graph.outputs.values()]
    _raise_loops(roots)
    _raise_conditionals(roots)


def with_back_edges(roots: Sequence[Node]) -> list[Node]:
    """The nodes that `roots` need, those that only the next round of a loop reads among them."""
    found, pending = dict.fromkeys(roots), list(roots)
    while pending:
        for earlier in pending.pop().predecessors:
            if earlier not in found:
                found[earlier] = None
                pending.append(earlier)
    return list(found)


def _become(node: Node, op: str, *inputs: Tensor) -> None:
    node.op, node.inputs, node.attrs, node.stated = op, list(inputs), {}, frozenset()


def _raise_loops(roots: list[Node]) -> None:
    members: dict[str, list[Node]] = defaultdict(list)
    for node in with_back_edges(roots):
        if (frame := _frame_of(node)) is not None:
            members[frame].append(node)
    for name, nodes in members.items():
        _raise_loop(name, nodes)


def _frame_of(node: Node) -> str | None:
    """The name of the loop whose machinery this node is part of."""
    for ops in (_EXITS, SWITCHES, _MERGES):
        if node.op in ops:
            if ops is SWITCHES and node.inputs[1].node.op != "LoopCond":
                return None
            if ops is _MERGES and node.inputs[-1].node.op != "NextIteration":
                return None
            node = node.inputs[0].node
    return node.attrs["frame_name"] if node.op in _ENTERS else None


def _raise_loop(name: str, nodes: list[Node]) -> None:
    enters, merges, switches, exits = (
        [node for node in nodes if node.op in ops] for ops in (_ENTERS, _MERGES, SWITCHES, _EXITS)
    )
    if not switches:
        raise InvalidModelError(f"a tensor inside the loop {name!r} cannot be an output")
    constants = [enter for enter in enters if enter.attrs["is_constant"]]
    entries = [*(merge.inputs[0].node for merge in merges), *constants]
    parameters, test = [*merges, *constants], switches[0].inputs[1].node
    following = [merge.inputs[-1].node for merge in merges]
    loop = Node(name, "While", [enter.inputs[0] for enter in entries])
    loop.controls = [control for enter in entries for control in enter.controls]
    loop.attrs = {
        "cond": Subgraph(parameters, [test[0]]),
        "body": Subgraph(parameters, [node[0] for node in (*following, *constants)]),
    }
    for node in exits:
        _become(node, "Identity", loop[merges.index(node.inputs[0].node.inputs[0].node)])
    for node in switches:
        _become(node, "IdentityN", node.inputs[0], node.inputs[0])
    for node in (test, *following):
        _become(node, "Identity", *node.inputs)
    for node in parameters:
        _become(node, "Parameter")
        node.controls = []


def _raise_conditionals(roots: list[Node]) -> None:
    order = in_order(roots)
    for node in order:
        if node.subgraphs:
            _raise_conditionals([root for x in node.subgraphs for root in x.roots])
    if any(node.op in _MERGES for node in order):
        conditionals = _Conditionals()
        for node in order:
            conditionals.visit(node)


def _predicate(switch: Node) -> Tensor:
    """A Switch's predicate, traced to its source so that all switches of a conditional agree."""
    tensor = switch.inputs[1]
    while tensor.node.op in ("Identity", *SWITCHES) and tensor.node.inputs:
        tensor = tensor.node.inputs[0]
    return tensor


def _branch(conditional: Node, is_true: bool) -> Subgraph:
    return conditional.attrs["then_branch" if is_true else "else_branch"]


class _Conditionals:
    """Visits nodes in order, and makes each Merge an output of an `If`."""

    def __init__(self) -> None:
        #: The branches that each node lies in, outermost first.
        self._sides: dict[Node, tuple[_Side, ...]] = {}
        #: The latest `If` in each place, and its copy of each node and tensor for each side.
        self._latest: dict[Hashable, tuple[Node, dict[Hashable, Any]]] = {}

    def _sides_of(self, tensor: Tensor) -> tuple[_Side, ...]:
        node, sides = tensor.node, self._sides.get(tensor.node, ())
        if node.op in SWITCHES:
            return (*sides, _Side(_predicate(node), bool(tensor.port)))
        return sides

    def visit(self, node: Node) -> None:
        found = [*map(self._sides_of, node.inputs), *(self._sides[x] for x in node.controls)]
        self._sides[node] = max(found, key=len, default=())
        if node.op in _MERGES and len(node.inputs) == 2 and found[0] and found[1]:
            (predicate, first), (other, second) = found[0][-1], found[1][-1]
            if predicate == other and first != second and found[0][:-1] == found[1][:-1]:
                self._sides[node] = found[0][:-1]
                self._raise(node, predicate, first)

    def _raise(self, merge: Node, predicate: Tensor, first_is_true: bool) -> None:
        place = predicate, self._sides[merge]
        if place not in self._latest or self._latest[place][0] in in_order([merge]):
            branches = {"then_branch": Subgraph([], []), "else_branch": Subgraph([], [])}
            node = Node(merge.name, "If", [predicate], branches)
            self._latest[place], self._sides[node] = (node, {}), self._sides[merge]
        node, copies = self._latest[place]
        for number, tensor in enumerate(merge.inputs):
            is_true = first_is_true == (number == 0)
            branch = _branch(node, is_true)
            result = self._copy_branch(node, copies, tensor, is_true)
            branch.results += [result, constant_node(number, "int32")]
        ports = len(node.subgraphs[0].results)
        _become(merge, "IdentityN", node[ports - 2], node[ports - 1])

    def _copy_branch(
        self, node: Node, copies: dict[Hashable, Any], result: Tensor, is_true: bool
    ) -> Tensor:
        """Copies what a tensor needs into a branch, and passes in what lies outside that."""
        depth = len(self._sides[node])

        def is_inside(member: Node) -> bool:
            return len(self._sides[member]) > depth

        def copied(tensor: Tensor) -> Tensor:
            if is_inside(tensor.node):
                return copies[is_true, tensor.node][tensor.port]
            if len(self._sides_of(tensor)) > depth:  # it comes through this conditional's Switch
                node.controls += tensor.node.controls
                tensor = tensor.node.inputs[0]
            if tensor not in copies:
                copies[tensor] = len(node.inputs) - 1
                node.inputs.append(tensor)
                for branch in node.subgraphs:
                    branch.parameters.append(parameter(tensor.node.name))
            return _branch(node, is_true).parameters[copies[tensor]][0]

        members = in_order([result.node], is_inside) if is_inside(result.node) else []
        for member in members:
            if (is_true, member) not in copies:
                node.controls += [x for x in member.controls if not is_inside(x)]
                controls = [copies[is_true, x] for x in member.controls if is_inside(x)]
                inputs = list(map(copied, member.inputs))
                copies[is_true, member] = dataclasses.replace(
                    member, inputs=inputs, controls=controls
                )
        return copied(result)
