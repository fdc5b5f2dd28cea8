"""Drops what conditionals and loops compute and nothing reads.

An exported RNN carries dozens of accumulators for its gradients, in operators that have no
converter. A dropped operand or result becomes a constant, so every port keeps its number.
"""

from collections import defaultdict
from collections.abc import Iterable

from ..errors import InvalidModelError
from .graph import LOOPS, Graph, Node, Subgraph, Tensor, constant_node


def drop_unread(graph: Graph) -> None:
    reads = _Reads(graph.outputs.values())
    nothing = constant_node(False, name="unread")
    for node in reads.nodes:
        if not node.subgraphs:
            continue
        first = len(node.inputs) - len(node.subgraphs[0].parameters)
        for place, alike in enumerate(zip(*(x.parameters for x in node.subgraphs), strict=True)):
            if reads.nodes.keys().isdisjoint(alike):
                node.inputs[first + place] = nothing
                if node.op in LOOPS:
                    node.attrs["body"].results[place] = alike[-1][0]
        if node.op in LOOPS:
            continue
        for branch in node.subgraphs:
            for port in set(range(len(branch.results))) - reads.ports[branch]:
                branch.results[port] = nothing


class _Reads:
    """Finds the nodes that some outputs need, looking into subgraphs and round loops."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.nodes: dict[Node, None] = {}
        #: The results of each branch that are read.
        self.ports: dict[Subgraph, set[int]] = defaultdict(set)
        #: What else is needed once a parameter is.
        self._sources: dict[Node, list[Tensor]] = defaultdict(list)
        self._pending: list[Tensor | Node] = list(outputs)
        while self._pending:
            item = self._pending.pop()
            self._visit(item if isinstance(item, Node) else item.node)
            if isinstance(item, Tensor) and item.node.subgraphs:
                self._visit_port(*item)

    def _visit(self, node: Node) -> None:
        if node in self.nodes:
            return
        self.nodes[node] = None
        self._pending += [*node.controls, *self._sources[node]]
        if not node.subgraphs:
            self._pending += node.inputs
            return
        _require_fit(node)
        is_loop = node.op in LOOPS
        self._pending += node.attrs["cond"].results if is_loop else node.inputs[:1]
        operands = node.inputs if is_loop else node.inputs[1:]
        for subgraph in node.subgraphs:
            self._pending += subgraph.effects
            for place, own in enumerate(subgraph.parameters):
                sources = [operands[place]]
                if is_loop:
                    sources.append(node.attrs["body"].results[place])
                if own in self.nodes:
                    self._pending += sources
                else:
                    self._sources[own] += sources

    def _visit_port(self, node: Node, port: int) -> None:
        if port >= len(node.subgraphs[-1].results):
            raise InvalidModelError(f"{node} has no output {port}")
        if node.op in LOOPS:
            self._pending.append(node.attrs["body"].parameters[port])
            return
        for branch in node.subgraphs:
            if port not in self.ports[branch]:
                self.ports[branch].add(port)
                self._pending.append(branch.results[port])


def _require_fit(node: Node) -> None:
    results = [len(subgraph.results) for subgraph in node.subgraphs]
    is_loop = node.op in LOOPS
    fits = results == [1, len(node.inputs)] if is_loop else len(set(results)) == 1
    operands = len(node.inputs) if is_loop else len(node.inputs) - 1
    if not fits or any(len(subgraph.parameters) != operands for subgraph in node.subgraphs):
        raise InvalidModelError(f"the subgraphs of {node} do not fit its operands and results")
