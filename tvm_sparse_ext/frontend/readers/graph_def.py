"""Turns the part of a GraphDef that some tensors need into neutral nodes.

Calls are inlined, and the functions of conditionals and loops become subgraphs.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import InvalidModelError
from ...limits import DEEPEST_CALL, MOST_NODES, Allowance, implied_elements
from ..graph import CASES, IFS, LOOPS, Node, Subgraph, Tensor, parameter
from .protobuf import attributes, output_arguments, padded_elements, stated_attributes

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
#: The attributes that name the functions of an operator with subgraphs.
_SUBGRAPHS = {
    **dict.fromkeys(IFS, ("then_branch", "else_branch")),
    **dict.fromkeys(CASES, ("branches",)),
    **dict.fromkeys(LOOPS, ("cond", "body")),
}
_FIRST_WITH_SCALAR_PLACEHOLDERS = 22  # before this version of GraphDef, no sizes meant any shape

Loader = Callable[[], np.ndarray]


@dataclass(eq=False)
class _Scope:
    """The top-level graph, or one call of a function."""

    definitions: Mapping[str, Any]
    function: Any = None
    arguments: dict[str, Tensor] = field(default_factory=dict)
    depth: int = 0
    #: In a subgraph, the start of each name. One such as `Assert` says nothing on its own.
    prefix: str = ""
    #: The names of the calls that lead here, each with a slash after it.
    path: str = ""
    nodes: dict[str, Node] = field(default_factory=dict)
    call_results: dict[tuple[str, int], Node] = field(default_factory=dict)
    #: The scope that each call opens.
    callees: dict[str, "_Scope"] = field(default_factory=dict)


class GraphReader:
    """Reads the nodes of a GraphDef on demand. They are made empty and filled from a queue, so
    that a deep graph needs no recursion."""

    def __init__(self, graph_def: Any, constants: Mapping[str, Loader] | None = None) -> None:
        """`constants` gives the values of top-level variables and captured tensors, by node."""
        self.graph_def = graph_def
        self.functions = {f.signature.name: f for f in graph_def.library.function}
        self._top = _Scope({node.name: node for node in graph_def.node})
        self._constants = constants or {}
        self._queue: list[Callable[[], None]] = []
        self._scopes = [self._top]
        self._nodes, self._implied = Allowance(MOST_NODES, "nodes"), implied_elements()
        self._inlined_sizes: dict[str, int] = {}
        self._attributes: dict[tuple[str, str], dict[str, Any]] = {}

    def definition(self, name: str) -> Any:
        """The NodeDef behind a top-level tensor, or None."""
        return self._top.definitions.get(name.partition(":")[0])

    def placeholders(self) -> dict[str, str]:
        return {node.name: node.name for node in self.graph_def.node if node.op == "Placeholder"}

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
        tensor = self._output(*self._locate(name))
        self._drain()
        return tensor

    def full_name(self, name: str) -> str:
        """The name that TensorFlow gives the tensor `find(name)`, once it has inlined all calls."""
        scope, node_name, port = self._locate(name)
        return f"{scope.path}{node_name}:{port}"

    def full_names(self) -> dict[Node, str]:
        """The full names of the nodes that have been read, except calls and those in subgraphs."""
        return {
            node: scope.path + name
            for scope in self._scopes
            for name, node in scope.nodes.items()
            if not scope.prefix and not self._is_call(scope.definitions[name])
        }

    def _locate(self, name: str) -> tuple[_Scope, str, int]:
        node_name, port = _split(name)
        for scope in self._scopes:  # the top level first
            own = node_name.removeprefix(scope.path)
            if node_name.startswith(scope.path) and not scope.prefix and own in scope.definitions:
                return scope, own, port
        found = [scope for scope in self._scopes if node_name in scope.definitions]
        if found and all(scope.prefix for scope in found):
            raise InvalidModelError(f"the tensor {name!r} is inside a conditional or a loop")
        if not found:
            raise InvalidModelError(f"the tensor {name!r} is not in the graph")
        if len(found) > 1:
            full = " or ".join(repr(x.path + name) for x in found[:4] if not x.prefix)
            raise InvalidModelError(
                f"the tensor {name!r} is in several functions; name it as {full}"
            )
        return found[0], node_name, port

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
        self._nodes.take(1)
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
        if not self._is_call(definition):
            return self._node(scope, name)[port]
        if (name, port) not in scope.call_results:
            result = scope.call_results[name, port] = self._new_node(name, "Identity")
            self._queue.append(lambda: self._fill_call_result(scope, definition, result, port))
        return scope.call_results[name, port][0]

    def _is_call(self, definition: Any) -> bool:
        return definition.op in _CALL_OPS or definition.op in self.functions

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
        if self._is_call(definition):
            # What is left of a call is its effects, such as assertions.
            node.op = "NoOp"
            node.controls += self._effects(self._callee(scope, definition))
            return
        node.inputs = self._operands(scope, definition)
        if node.op in _SUBGRAPHS:
            self._fill_subgraphs(scope, definition, node)
            return
        node.attrs = dict(self._attributes_of(scope, definition))
        is_resource = node.op == "VarHandleOp" or node.attrs.get("dtype") == "resource"
        is_known = scope is self._top and node.name in self._constants
        node.is_variable = node.op in VARIABLE_OPS or (is_known and is_resource)
        if is_known:
            node.op, node.attrs = "Const", {"value": self._constants[node.name]}
        else:
            node.stated = stated_attributes(definition)
        if node.is_variable:
            node.attrs["is_resource"] = is_resource
            node.attrs["reason"] = "with no saved value (freeze the graph, or use a SavedModel)"
        if node.op == "Placeholder" and node.attrs["shape"] == []:
            self._doubt_scalar(node)

    def _doubt_scalar(self, placeholder: Node) -> None:
        producer = self.graph_def.versions.producer
        if producer < _FIRST_WITH_SCALAR_PLACEHOLDERS:
            recorded = placeholder.attrs.get("_output_shapes", [])
            placeholder.attrs["shape"] = next(iter(recorded), None)
        if producer == 0:  # tools that freeze a graph drop its version, so it is probably later
            placeholder.attrs["likely_shape"] = []

    def _attributes_of(self, scope: _Scope, definition: Any) -> dict[str, Any]:
        """A node's attributes, read once for all calls of a function so these share constants."""
        key = scope.function.signature.name if scope.function else "", definition.name
        if key not in self._attributes:
            if definition.op == "Const":
                self._implied.take(padded_elements(definition.attr["value"].tensor))
            self._attributes[key] = attributes(definition)
        return self._attributes[key]

    def _effects(self, callee: _Scope) -> list[Node]:
        return [self._node(callee, name) for name in sorted(callee.function.control_ret.values())]

    def _result(self, callee: _Scope, port: int) -> Tensor:
        function, outputs = callee.function, callee.function.signature.output_arg
        if port >= len(outputs) or outputs[port].name not in function.ret:
            raise InvalidModelError(
                f"the function {function.signature.name!r} has no output {port}"
            )
        return self._resolve(callee, function.ret[outputs[port].name])

    def _fill_call_result(self, scope: _Scope, definition: Any, result: Node, port: int) -> None:
        result.inputs = [self._result(self._callee(scope, definition), port)]
        result.controls = [self._node(scope, definition.name)]

    def _fill_subgraphs(self, scope: _Scope, definition: Any, node: Node) -> None:
        operands = node.inputs if node.op in LOOPS else node.inputs[1:]
        subgraphs = []
        for name in self._callee_names(definition):
            self._nodes.take(len(operands))
            parameters = [parameter(tensor.node.name) for tensor in operands]
            callee = self._open(scope, name, [x[0] for x in parameters], f"{node.name}/")
            ports = range(len(callee.function.signature.output_arg))
            results = [self._result(callee, port) for port in ports]
            subgraphs.append(Subgraph(parameters, results, self._effects(callee)))
        values = [subgraphs] if node.op in CASES else subgraphs
        node.attrs = dict(zip(_SUBGRAPHS[node.op], values, strict=True))

    def _callee(self, scope: _Scope, definition: Any) -> _Scope:
        if definition.name not in scope.callees:
            [name], operands = self._callee_names(definition), self._operands(scope, definition)
            callee = scope.callees[definition.name] = self._open(
                scope, name, operands, scope.prefix
            )
            callee.path = f"{scope.path}{definition.name}/"
        return scope.callees[definition.name]

    def _open(self, caller: _Scope, name: str, operands: list[Tensor], prefix: str) -> _Scope:
        function = self.functions.get(name)
        if function is None or len(function.signature.input_arg) != len(operands):
            raise InvalidModelError(f"the graph has no function {name!r} of {len(operands)} inputs")
        Allowance(MOST_NODES, "nodes").take(self._inlined_size(name, caller.depth))
        names = (argument.name for argument in function.signature.input_arg)
        definitions = {node.name: node for node in function.node_def}
        arguments = dict(zip(names, operands, strict=True))
        self._scopes.append(_Scope(definitions, function, arguments, caller.depth + 1, prefix))
        return self._scopes[-1]

    def _inlined_size(self, name: str, depth: int) -> int:
        """The number of nodes that a function has once its calls are inlined. It is counted
        without inlining, since a few functions that each call the next twice are huge."""
        if depth >= DEEPEST_CALL:
            raise InvalidModelError(f"calls to {name!r} nest deeper than {DEEPEST_CALL}")
        if name not in self._inlined_sizes:
            nodes = self.functions[name].node_def
            callees = (x for node in nodes for x in self._callee_names(node) if x in self.functions)
            inner = sum(self._inlined_size(callee, depth + 1) for callee in callees)
            self._inlined_sizes[name] = len(nodes) + inner
        return self._inlined_sizes[name]

    def _callee_names(self, definition: Any) -> list[str]:
        if definition.op in _SUBGRAPHS:
            values = [definition.attr[key] for key in _SUBGRAPHS[definition.op]]
            return [f.name for value in values for f in value.list.func or [value.func]]
        return [definition.attr["f"].func.name if definition.op in _CALL_OPS else definition.op]


def _split(reference: str) -> tuple[str, int]:
    name, _, port = reference.rpartition(":")
    return (name, int(port)) if name and port.isdecimal() else (reference, 0)
