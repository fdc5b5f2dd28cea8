"""The neutral graph. Nodes use TensorFlow's operator names, operands and attributes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidModelError
from ..runtime.signature import Composite

Shapes = Mapping[str, Sequence[int | None]]
"""The `shape=` option: for some inputs, a size for each axis, or None or -1 to leave it open."""

IFS, CASES = ("If", "StatelessIf"), ("Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")


@dataclass(eq=False, repr=False)
class Node:
    name: str
    op: str
    inputs: list["Tensor"] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    #: Nodes that must run too, such as assertions.
    controls: list["Node"] = field(default_factory=list)
    #: The attributes that the model has set to other than their defaults. None may be overlooked.
    stated: frozenset[str] = frozenset()
    #: Whether this is a variable in the model, whatever operator now gives its value.
    is_variable: bool = False

    def __getitem__(self, index: int) -> "Tensor":
        return Tensor(self, index)

    def __repr__(self) -> str:
        return f"{self.op} node {self.name!r}"

    @property
    def predecessors(self) -> list["Node"]:
        return [*self.controls, *(tensor.node for tensor in self.inputs)]

    @property
    def subgraphs(self) -> list["Subgraph"]:
        """The branches of a conditional, or the condition and the body of a loop."""
        if self.op in LOOPS:
            return [self.attrs["cond"], self.attrs["body"]]
        if self.op in IFS:
            return [self.attrs["then_branch"], self.attrs["else_branch"]]
        return self.attrs["branches"] if self.op in CASES else []


class Tensor(NamedTuple):
    node: Node
    port: int


@dataclass(eq=False)
class Subgraph:
    """A branch, or a part of a loop. It sees the graph around it only through its parameters,
    which stand for the last operands of the node that has it."""

    parameters: list[Node]
    results: list[Tensor]
    #: Nodes that must run although no result needs them.
    effects: list[Node] = field(default_factory=list)

    @property
    def roots(self) -> list[Node]:
        return [*self.effects, *(tensor.node for tensor in self.results)]


@dataclass
class Graph:
    #: Placeholder nodes by input name.
    inputs: dict[str, Node]
    outputs: dict[str, Tensor]
    composites: list[Composite] = field(default_factory=list)
    signature_name: str | None = None
    #: The name of each tensor of a TFLite model, where tensors have names of their own.
    tensor_names: dict[Tensor, str] = field(default_factory=dict)


def placeholder(name: str, dtype: str, shape: Sequence[int | None] | None) -> Node:
    return Node(name, "Placeholder", attrs={"dtype": dtype, "shape": shape})


def parameter(name: str) -> Node:
    return Node(name, "Parameter")


def constant_node(value: Any, dtype: str | None = None, name: str = "constant") -> Tensor:
    array = np.asarray(value, dtype)
    return Node(name, "Const", attrs={"value": lambda: array})[0]


def in_order(roots: Iterable[Node], within: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `roots` need, each after its predecessors. A loop of TensorFlow 1 is
    cut where it closes."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    for root in roots:
        stack = [(root, False)]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                finished[node] = True
                order.append(node)
            elif node not in finished:
                finished[node] = False
                stack.append((node, True))
                if node.op != "NextIteration":
                    earlier = reversed(node.predecessors)
                    stack.extend((n, False) for n in earlier if within is None or within(n))
            elif not finished[node]:
                raise InvalidModelError(f"the graph has a cycle through {node}")
    return order


def with_nested(roots: Iterable[Node]) -> list[Node]:
    """`in_order`, and then the nodes of all the subgraphs that those have."""
    nodes = in_order(roots)
    for node in nodes:  # which grows on the way
        nodes += in_order(root for subgraph in node.subgraphs for root in subgraph.roots)
    return list(dict.fromkeys(nodes))


def origin(tensor: Tensor) -> Tensor:
    """The tensor, seen through the nodes that only pass it on."""
    while tensor.node.op in ("Identity", "IdentityN") and tensor.port < len(tensor.node.inputs):
        tensor = tensor.node.inputs[tensor.port]
    return tensor


def bare_name(name: str) -> str:
    """A tensor's name without the `:0` that users may or may not write."""
    return name.removesuffix(":0")


def apply_shapes(graph: Graph, shapes: Shapes) -> None:
    """Supplies missing ranks and pins sizes."""
    nodes = {bare_name(name): node for name, node in graph.inputs.items()}
    for name, sizes in shapes.items():
        if bare_name(name) not in nodes:
            raise InvalidModelError(
                f"shape= names {name!r}, but the inputs are {list(graph.inputs)}"
            )
        attrs = nodes[bare_name(name)].attrs
        given = [None if size is None or size == -1 else int(size) for size in sizes]
        own = given if attrs["shape"] is None else list(attrs["shape"])
        pairs = list(zip(own, given, strict=False))
        clash = any(None not in pair and pair[0] != pair[1] for pair in pairs)
        if len(own) != len(given) or clash or any((size or 0) < 0 for size in given):
            raise InvalidModelError(f"shape= gives {given} for input {name!r}, which is {own}")
        attrs["shape"] = [b if a is None else a for a, b in pairs]


def composites_by_name(graph: Graph) -> list[Composite]:
    """Sparse inputs `x`, `x_1`, `x_2` of a model that saved no structure, told by their types."""
    taken = {part for composite in graph.composites for part in composite.parts}
    found = []
    for name in graph.inputs:
        parts = (name, f"{name}_1", f"{name}_2")
        if taken.intersection(parts) or not set(parts) <= graph.inputs.keys():
            continue
        indices, values, shape = (graph.inputs[part].attrs for part in parts)
        ranks = [len(attrs["shape"] or ()) for attrs in (indices, values, shape)]
        if ranks == [2, 1, 1] and indices["dtype"] == shape["dtype"] == "int64":
            found.append(Composite(name, "sparse", parts))
    return found
