"""What the converters' declarations say about a whole graph."""

from collections.abc import Collection, Mapping

import numpy as np

from ..errors import UnsupportedOpError
from .graph import Graph, Node, Subgraph, origin, with_nested
from .registry import CONVERTERS

_NAMED_NODES = 3
_LONGEST_SETTING = 40
_LONGEST_STRIDE = 64


def is_total(subgraph: Subgraph) -> bool:
    """Whether nothing in a subgraph can fail or take long, so that it may run where it need not."""
    return all(
        node.op == "Parameter" or (node.op in CONVERTERS and CONVERTERS[node.op].total)
        for node in with_nested(subgraph.roots)
    )


def strides(body: Subgraph) -> dict[int, int]:
    """The variables of a loop that only count, with what each round adds. A variable that stays
    as it is has a stride of 0."""
    found = {}
    for place, (own, result) in enumerate(zip(body.parameters, body.results, strict=True)):
        node = origin(result).node
        terms = [origin(tensor).node for tensor in node.inputs]
        if node is own:
            found[place] = 0
        elif node.op in ("Add", "AddV2") and len(terms) == 2 and terms[0] is own:
            added = terms[1].attrs["value"]() if terms[1].op == "Const" else np.zeros(0)
            if added.ndim == 0 and added.dtype.kind == "i" and 0 < abs(added) <= _LONGEST_STRIDE:
                found[place] = int(added)
    return found


def used_as_sizes(order: list[Node]) -> set[Node]:
    """The nodes whose results end up as sizes, directly or through shape arithmetic."""
    wanted: set[Node] = set()
    for node in reversed(order):
        if converter := CONVERTERS.get(node.op):
            passes_on = converter.folds and node in wanted
            wanted.update(
                tensor.node
                for position, tensor in enumerate(node.inputs)
                if passes_on or position in converter.sizes
            )
    return wanted


def infer_ranks(order: list[Node]) -> None:
    """Gives a placeholder of unknown rank the rank that an operator which reads it demands,
    or else the shape that its reader thinks likely."""
    for node in order:
        ranks = CONVERTERS[node.op].ranks if node.op in CONVERTERS else {}
        for position, (source, _) in enumerate(node.inputs):
            while source.op == "Identity" and source.inputs and position in ranks:
                source = source.inputs[0].node
            if position in ranks and source.op == "Placeholder" and source.attrs["shape"] is None:
                source.attrs["shape"] = [None] * ranks[position]
    for node in order:
        if node.op == "Placeholder" and node.attrs["shape"] is None:
            node.attrs["shape"] = node.attrs.get("likely_shape")


def flatten_unranked(graph: Graph, order: list[Node]) -> dict[str, str]:
    """Makes a vector of an input that may have any rank, if the model treats each of its elements
    alone and alike. Gives, for each output that then has an input's shape, that input's name."""
    found: dict[str, str] = {}
    for name, source in graph.inputs.items():
        if source.attrs["shape"] is not None or not source.attrs.get("takes_any_rank"):
            continue
        reached, scalars = {source}, set()
        for node in order:
            operands, converter = {tensor.node for tensor in node.inputs}, CONVERTERS.get(node.op)
            is_pointwise = converter and (converter.elementwise or converter.passes_on)
            if node.op == "Const" and not node.attrs["value"]().ndim:
                scalars.add(node)
            elif operands & reached:
                if not is_pointwise or operands - reached - scalars:
                    break
                reached.add(node)
        else:
            source.attrs["shape"] = [None]
            found |= {key: name for key, tensor in graph.outputs.items() if tensor.node in reached}
    return found


def require_known(node: Node) -> None:
    """Refuses a node that has no converter, or that sets an attribute which its converter lacks."""
    if node.op not in CONVERTERS:
        raise UnsupportedOpError(node.attrs.get("reason", ""))
    converter = CONVERTERS[node.op]
    if unknown := sorted(node.stated - converter.attributes - converter.ignores):
        settings = (f"{key}={str(node.attrs[key])[:_LONGEST_SETTING]}" for key in unknown)
        raise UnsupportedOpError(f"with {', '.join(settings)}")


def refuse_unsupported(unsupported: Mapping[str, Collection[str]]) -> None:
    lines = []
    for what, names in sorted(unsupported.items()):
        shown = list(map(repr, list(names)[:_NAMED_NODES]))
        if len(names) > _NAMED_NODES:
            shown.append("...")
        lines.append(f"\n  {repr(what)[1:-1]} ({len(names)}x): {', '.join(shown)}")
    if lines:
        raise UnsupportedOpError("the model has unsupported operators:" + "".join(lines))
