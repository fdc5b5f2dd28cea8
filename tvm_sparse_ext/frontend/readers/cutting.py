"""Cuts a TensorFlow graph down to what lies between its inputs and its outputs."""

from collections.abc import Iterable, Mapping, Sequence

from ...errors import InvalidModelError
from ..graph import Graph, Node, Tensor, in_order, placeholder, with_nested
from . import tables
from .frames import SWITCHES, raise_control_flow, with_back_edges
from .initialization import apply_assignments
from .protobuf import dtype_name, shape_list
from .source import Source


def cut(source: Source, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> Graph:
    """The graph from the source's own inputs, or the named ones, to its or the named outputs."""
    reader = source.reader
    own_outputs = {key: reader.tensor(name) for key, name in source.outputs.items()}
    own_inputs = {key: reader.tensor(name) for key, name in source.inputs.items()}
    results = own_outputs
    if outputs is not None:
        results = {name: own_outputs.get(name) or reader.find(name) for name in _names(outputs)}
    if not results:
        raise InvalidModelError(source.no_outputs)
    cuts = {name: own_inputs.get(name) or reader.find(name) for name in _names(inputs or [])}
    feeds = {**{k: t for k, t in own_inputs.items() if t not in cuts.values()}, **cuts}
    nodes = {key: _placeholder(source, key, tensor) for key, tensor in feeds.items()}
    replaced = {feeds[key]: node[0] for key, node in nodes.items()}
    results = {key: replaced.get(tensor, tensor) for key, tensor in results.items()}
    roots = [tensor.node for tensor in results.values()]
    # After the names are resolved, since this reads functions whose nodes would confuse them.
    files = tables.asset_nodes(reader, source.assets)
    apply_assignments(reader, source.init_nodes, set(files))
    _rewire(roots, replaced)
    if cuts:
        _drop_effects_before(cuts.values(), roots, replaced)
    graph = Graph(nodes, results, signature_name=source.signature_name)
    raise_control_flow(graph)
    needed = set(with_nested(roots))
    if inputs is not None or outputs is not None:
        graph.inputs = {key: node for key, node in nodes.items() if node in needed or key in cuts}
    tables.fill_tables(needed, reader, source.init_nodes, files, source.restored_tables)
    graph.composites = [c for c in source.composites if set(c.parts) <= graph.inputs.keys()]
    return graph


def _names(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _placeholder(source: Source, key: str, tensor: Tensor) -> Node:
    dtype, shape = source.reader.describe(tensor)
    if key in source.declared:
        info = source.declared[key]
        dtype = dtype or dtype_name(info.dtype)
        if shape is None and info.HasField("tensor_shape"):
            shape = shape_list(info.tensor_shape)
    if dtype is None:
        raise InvalidModelError(f"the graph does not record a dtype for the input {key!r}")
    node = placeholder(key, dtype, shape)
    node.attrs["likely_shape"] = tensor.node.attrs.get("likely_shape")
    return node


def _rewire(roots: list[Node], replaced: Mapping[Tensor, Tensor]) -> None:
    """Makes readers of the fed tensors read placeholders."""
    fed = {tensor.node for tensor in replaced}
    for node in with_back_edges(roots):
        node.inputs = [replaced.get(tensor, tensor) for tensor in node.inputs]
        node.controls = [control for control in node.controls if control not in fed]


def _drop_effects_before(
    cuts: Iterable[Tensor], roots: list[Node], replaced: Mapping[Tensor, Tensor]
) -> None:
    """Drops the lookups and assertions of the part that has been cut off. A function's results
    wait for them all, so they would bring that part and its inputs back."""
    before = _sources(tensor.node for tensor in cuts)
    before |= {new.node for old, new in replaced.items() if old.node in before}
    before -= _sources(roots) | {replaced[tensor].node for tensor in cuts}
    order = in_order(roots)
    varying: set[Node] = set()
    dropped: set[Node] = set()
    for node in order:
        sources = [tensor.node for tensor in node.inputs]
        if node.op == "Placeholder" or not varying.isdisjoint(sources):
            varying.add(node)
        if (node in before and node in varying) or not dropped.isdisjoint(sources):
            dropped.add(node)
        if any(control in dropped and _is_pivot(control) for control in node.controls):
            dropped.add(node)
    for node in order:
        node.controls = [x for x in node.controls if x not in dropped and x not in before]


def _is_pivot(node: Node) -> bool:
    """Whether waiting for this node means being in a branch."""
    return any(tensor.node.op in SWITCHES for tensor in node.inputs)


def _sources(roots: Iterable[Node]) -> set[Node]:
    """The nodes that the values of `roots` come from, or that choose their branch."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [*(tensor.node for tensor in node.inputs), *filter(_is_pivot, node.controls)]
    return found
