"""Turns the part of a GraphDef that some tensors need into neutral nodes, inlining functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import InvalidModelError
from ..graph import Node, Tensor
from .protobuf import attributes, output_arguments

MOST_NODES = 1_000_000
DEEPEST_CALL = 100

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
_IF_OPS = ("If", "StatelessIf")

Loader = Callable[[], np.ndarray]


@dataclass(eq=False)
class _Scope:
    """The top-level graph, or one call of a function."""

    definitions: Mapping[str, Any]
    function: Any = None
    arguments: dict[str, Tensor] = field(default_factory=dict)
    depth: int = 0
    #: In a branch, a node that runs only when the branch is taken.
    pivot: Node | None = None
    nodes: dict[str, Node] = field(default_factory=dict)
    call_results: dict[tuple[str, int], Node] = field(default_factory=dict)
    #: The scopes that a call or a conditional opens.
    callees: dict[str, list["_Scope"]] = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        """Nodes in a branch have names such as `Assert`, which say nothing on their own."""
        return f"{self.pivot.name}/" if self.pivot else ""


class GraphReader:
    """Nodes are made empty and filled from a queue, so that a deep graph needs no recursion."""

    def __init__(self, graph_def: Any, constants: Mapping[str, Loader] | None = None) -> None:
        """`constants` gives the values of top-level variables and captured tensors, by node."""
        self.graph_def = graph_def
        self.functions = {f.signature.name: f for f in graph_def.library.function}
        self._top = _Scope({node.name: node for node in graph_def.node})
        self._constants = constants or {}
        self._queue: list[Callable[[], None]] = []
        self._scopes = [self._top]
        self._made = 0

    def definition(self, name: str) -> Any:
        """The NodeDef behind a top-level tensor, or None."""
        return self._top.definitions.get(name.partition(":")[0])

    def tensor(self, name: str) -> Tensor:
        tensor = self._resolve(self._top, name)
        self._drain()
        return tensor

    def node(self, name: str) -> Node:
        node = self._node(self._top, name.partition(":")[0])
        self._drain()
        return node

    def find(self, name: str) -> Tensor:
        """A tensor by the name that a user knows: top-level, or in a function already read."""
        node_name, port = _split(name)
        if node_name in self._top.definitions:
            return self.tensor(name)
        found = [scope for scope in self._scopes if node_name in scope.definitions]
        if len(found) != 1:
            problem = "is in several functions" if found else "is not in the graph"
            raise InvalidModelError(f"the tensor {name!r} {problem}")
        tensor = self._output(found[0], node_name, port)
        self._drain()
        return tensor

    def describe(self, tensor: Tensor) -> tuple[str | None, Any]:
        """The dtype and the shape that the graph recorded for a tensor, where it did."""
        node, port = tensor
        if node.op == "Placeholder":
            return node.attrs["dtype"], node.attrs["shape"]
        scope = next((s for s in self._scopes if s.nodes.get(node.name) is node), None)
        outputs = output_arguments(scope.definitions[node.name]) if scope else []
        shapes = node.attrs.get("_output_shapes", [])
        return (
            outputs[port][1] if port < len(outputs) else None,
            shapes[port] if port < len(shapes) else None,
        )

    def _drain(self) -> None:
        while self._queue:
            self._queue.pop()()

    def _new_node(self, name: str, op: str) -> Node:
        self._made += 1
        if self._made > MOST_NODES:
            raise InvalidModelError(f"the graph is over the limit of {MOST_NODES:,} nodes")
        return Node(name, op)

    def _definition(self, scope: _Scope, name: str) -> Any:
        if name not in scope.definitions:
            raise InvalidModelError(f"the graph has no node {name!r}")
        return scope.definitions[name]

    def _resolve(self, scope: _Scope, reference: str) -> Tensor:
        if reference in scope.arguments:
            return scope.arguments[reference]
        if scope.function is None or reference.count(":") != 2:
            return self._output(scope, *_split(reference))
        name, argument, _ = reference.split(":")
        names = [output[0] for output in output_arguments(self._definition(scope, name))]
        first = names.index(argument) if argument in names else 0
        return self._output(scope, name, first + _split(reference)[1])

    def _output(self, scope: _Scope, name: str, port: int) -> Tensor:
        definition = self._definition(scope, name)
        if not self._opens_scopes(definition):
            return self._node(scope, name)[port]
        if (name, port) not in scope.call_results:
            result = scope.call_results[name, port] = self._new_node(name, "Identity")
            self._queue.append(lambda: self._fill_call_result(scope, definition, result, port))
        return scope.call_results[name, port][0]

    def _opens_scopes(self, definition: Any) -> bool:
        return definition.op in (*_CALL_OPS, *_IF_OPS) or definition.op in self.functions

    def _node(self, scope: _Scope, name: str) -> Node:
        if name in scope.arguments:
            return scope.arguments[name].node
        if name not in scope.nodes:
            definition = self._definition(scope, name)
            node = scope.nodes[name] = self._new_node(scope.prefix + name, definition.op)
            self._queue.append(lambda: self._fill(scope, definition, node))
        return scope.nodes[name]

    def _operands(self, scope: _Scope, definition: Any) -> list[Tensor]:
        return [self._resolve(scope, x) for x in definition.input if not x.startswith("^")]

    def _fill(self, scope: _Scope, definition: Any, node: Node) -> None:
        node.controls = [self._node(scope, x[1:]) for x in definition.input if x.startswith("^")]
        node.controls += [scope.pivot] if scope.pivot else []
        if self._opens_scopes(definition):
            # What is left of a call is its effects, such as assertions.
            node.op, node.attrs = "ControlTrigger", {"pivot": scope.pivot}
            for callee in self._callees(scope, definition):
                effects = sorted(callee.function.control_ret.values())
                node.controls += [self._node(callee, effect) for effect in effects]
        elif scope is self._top and node.name in self._constants:
            node.op, node.attrs = "Const", {"value": self._constants[node.name]}
        else:
            node.inputs, node.attrs = self._operands(scope, definition), attributes(definition)
            if node.op in VARIABLE_OPS:
                node.attrs["reason"] = "with no saved value (freeze the graph, or use a SavedModel)"

    def _fill_call_result(self, scope: _Scope, definition: Any, result: Node, port: int) -> None:
        returned = []
        for callee in self._callees(scope, definition):
            outputs = callee.function.signature.output_arg
            if port >= len(outputs) or outputs[port].name not in callee.function.ret:
                raise InvalidModelError(f"the call {definition.name!r} has no output {port}")
            returned.append(self._resolve(callee, callee.function.ret[outputs[port].name]))
        if len(returned) > 1:
            returned = [Node(result.name, "Merge", returned)[0]]
        result.inputs, result.controls = returned, [self._node(scope, definition.name)]

    def _callees(self, scope: _Scope, definition: Any) -> list[_Scope]:
        name = definition.name
        if name in scope.callees:
            return scope.callees[name]
        operands = self._operands(scope, definition)
        if definition.op in _IF_OPS and operands:
            predicate = operands[0]
            pivot, *switches = (Node(name, "Switch", [x, predicate]) for x in operands)
            callees = [
                self._open(
                    scope,
                    definition.attr[branch].func.name,
                    [switch[side] for switch in switches],
                    Node(name, "Identity", [pivot[side]]),
                )
                for branch, side in (("then_branch", 1), ("else_branch", 0))
            ]
        else:
            is_call = definition.op in _CALL_OPS
            function = definition.attr["f"].func.name if is_call else definition.op
            callees = [self._open(scope, function, operands, scope.pivot)]
        scope.callees[name] = callees
        return callees

    def _open(
        self, caller: _Scope, name: str, operands: list[Tensor], pivot: Node | None
    ) -> _Scope:
        function = self.functions.get(name)
        if function is None or len(function.signature.input_arg) != len(operands):
            raise InvalidModelError(f"the graph has no function {name!r} of {len(operands)} inputs")
        if caller.depth >= DEEPEST_CALL:
            raise InvalidModelError(f"calls to {name!r} nest deeper than {DEEPEST_CALL}")
        names = (argument.name for argument in function.signature.input_arg)
        definitions = {node.name: node for node in function.node_def}
        arguments = dict(zip(names, operands, strict=True))
        self._scopes.append(_Scope(definitions, function, arguments, caller.depth + 1, pivot))
        return self._scopes[-1]


def _split(reference: str) -> tuple[str, int]:
    name, _, port = reference.rpartition(":")
    return (name, int(port)) if name and port.isdecimal() else (reference, 0)
