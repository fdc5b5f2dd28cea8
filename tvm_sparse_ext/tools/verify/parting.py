"""Finds the first node at which our model and TensorFlow's part.

The nodes are put in order, and the graph is cut after some of them. If all that crosses the cut
agrees, the fault lies later. Each cut is compiled whole, so what comes before it fuses as usual.
"""

from collections.abc import Callable, Iterator
from typing import Any

import tvm

from ...api import signature_of
from ...errors import Error
from ...frontend.graph import Node, Tensor, in_order
from ...runtime.model import Model
from ..comparison import compare
from ..reference import Arrays
from .original import Original

_MOST_TRIES = 6  # of neighbouring cuts, where one cannot be made
# TensorFlow cannot give what these do: a list, or a value that only one branch has.
_NO_ARRAYS = {"Switch", "EmptyTensorList", "TensorArrayV3"}
_NO_ARRAYS |= {f"TensorList{x}" for x in ("Reserve", "FromTensor", "SetItem", "PushBack")}


class _Search:
    def __init__(self, ours: Original, output: str) -> None:
        graph, self._names = ours.graph()
        self._result, varying = graph.outputs[output], set(graph.inputs.values())
        nodes = in_order([self._result.node])
        for node in nodes:
            if any(tensor.node in varying for tensor in node.inputs):
                varying.add(node)
        self.nodes = [node for node in nodes if node in varying and node.op != "Placeholder"]

    def crossing(self, count: int) -> list[str] | None:
        """The tensors that the first nodes pass to the others, unless some cannot be had."""
        before, after = set(self.nodes[:count]), self.nodes[count:]
        read = [self._result, *(tensor for node in after for tensor in node.inputs)]
        tensors = list(dict.fromkeys(x for x in read if x.node in before))
        names = [None if x.node.op in _NO_ARRAYS else self._name(x) for x in tensors]
        return None if None in names else [name for name in dict.fromkeys(names) if name]

    def _name(self, tensor: Tensor) -> str | None:
        while tensor not in self._names and tensor.node.op == "Identity":  # a call's result
            tensor = tensor.node.inputs[0]
        return self._names.get(tensor)


def _around(low: int, high: int) -> Iterator[int]:
    middle = (low + high) // 2
    yield from sorted(range(low + 1, high), key=lambda x: abs(x - middle))


def first_parting(
    ours: Original,
    theirs: Original,
    output: str,
    inputs: Arrays,
    build: Callable[[tvm.IRModule], Model],
    is_quantized: bool = False,
) -> str:
    """A sentence that names the node, given that the two differ in `output`."""
    search = _Search(ours, output)

    def difference(names: list[str]) -> str:
        mod = ours.cut_at(names).imported()
        signature = signature_of(mod)
        given: dict[str, Any] = {x.name: inputs[x.name] for x in signature.used_inputs}
        expected, actual = theirs.in_tensorflow(signature)(given), build(mod)(given)
        verdicts = {name: compare(actual[name], expected[name], is_quantized) for name in names}
        return next((f"{name!r}: {why}" for name, (same, why) in verdicts.items() if not same), "")

    agrees, differs, detail = 0, len(search.nodes), ""
    while differs - agrees > 1:
        cuts = ((count, search.crossing(count)) for count in _around(agrees, differs))
        possible = ((count, names) for count, names in cuts if names is not None)
        for _, (count, names) in zip(range(_MOST_TRIES), possible, strict=False):
            try:
                found = difference(names) if names else ""
            except (Error, KeyError):  # such as a tensor of unknown rank, or one that only we have
                continue
            agrees, differs, detail = (agrees, count, found) if found else (count, differs, detail)
            break
        else:
            break
    return _sentence(search.nodes[agrees:differs], detail)


def _sentence(suspects: list[Node], detail: str) -> str:
    working = [node for node in suspects if node.op != "Identity"] or suspects
    if not working:
        return "no input reaches that output, so they part in its constants"
    where = f"first part at {working[0]}"
    if len(working) > 1:
        where = f"part between {working[0]} and {working[-1]}, where they cannot be cut"
        where += "".join(f", around {node}" for node in working[1:-1] if node.subgraphs)
    return f"they {where}" + (f" ({detail})" if detail else "")
