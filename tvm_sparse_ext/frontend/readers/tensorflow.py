"""Reads SavedModels, GraphDefs and concrete functions."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InvalidModelError
from ...signature import Composite
from ..graph import Graph, Node, Tensor, bare_name, in_order, placeholder
from . import structure, tables
from .checkpoint import variable_loaders
from .files import choose_signature
from .graph_def import GraphReader, Loader
from .protobuf import dtype_name, output_arguments, parse_file, shape_list, tensorflow

_NEVER_OUTPUTS = ("Placeholder", "Const", "NoOp", "Assert", *tables.INITIALIZERS)
_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


@dataclass
class Source:
    """A graph, and its inputs and outputs as tensor names by key."""

    reader: GraphReader
    inputs: dict[str, str]
    outputs: dict[str, str]
    composites: list[Composite] = field(default_factory=list)
    #: A signature's types, by key, for inputs whose nodes do not say.
    declared: dict[str, Any] = field(default_factory=dict)
    #: For a SavedModel, its folder and the tags of this graph.
    saved_as: tuple[Path, list[str]] | None = None
    #: The nodes that initialise tables, and the files that they may read.
    init_nodes: list[str] = field(default_factory=list)
    assets: dict[str, tuple[Path, str]] = field(default_factory=dict)


def read_tensorflow(
    source: Any,
    signature: str | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Graph:
    return _cut(open_source(source, signature), inputs, outputs)


def open_source(source: Any, signature: str | None) -> Source:
    tf = tensorflow()
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.is_dir() or path.name in _MODEL_FILES:
            folder = path if path.is_dir() else path.parent
            return _saved_model(folder, signature)
        source = parse_file(path, tf.compat.v1.GraphDef())
    if signature is not None:
        raise InvalidModelError("signature= applies to a SavedModel or a TFLite model only")
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return _concrete_function(source)
    if isinstance(source, tf.compat.v1.GraphDef):
        return _graph_def(source)
    raise InvalidModelError(
        f"cannot import a {type(source).__name__}; give a SavedModel folder, a .pb, .pbtxt or "
        ".tflite file, a GraphDef, or a ConcreteFunction from get_concrete_function()"
    )


def _graph_def(graph_def: Any) -> Source:
    """Its inputs are its placeholders, and its outputs the tensors that nothing reads."""
    read = {name.lstrip("^").partition(":")[0] for node in graph_def.node for name in node.input}
    outputs = {}
    for node in graph_def.node:
        if node.name not in read and node.op not in _NEVER_OUTPUTS:
            ports = range(len(output_arguments(node)) or 1)
            outputs.update({bare_name(f"{node.name}:{p}"): f"{node.name}:{p}" for p in ports})
    inputs = {node.name: node.name for node in graph_def.node if node.op == "Placeholder"}
    return Source(GraphReader(graph_def), inputs, outputs)


def _concrete_function(function: Any) -> Source:
    tf = tensorflow()
    count = len(function.inputs) - len(function.captured_inputs)
    variables = {id(variable.handle): variable for variable in function.variables}
    constants: dict[str, Loader] = {}
    handles = {}
    for inner, captured in zip(function.inputs[count:], function.captured_inputs, strict=True):
        held = variables.get(id(captured), captured)
        if held.dtype != tf.resource:
            constants[inner.op.name] = functools.partial(_current_value, held)
        else:
            handles[inner.op.name] = held
    keys = [tensor.op.name for tensor in function.inputs[:count]]
    names = [_parameter_name(t.op.node_def.attr, t.op.name) for t in function.inputs[:count]]
    coder = tensorflow("python.saved_model.nested_structure_coder")
    arguments = coder.encode_structure(
        tf.nest.map_structure(
            lambda leaf: leaf if isinstance(leaf, tf.TypeSpec) else None,
            function.structured_input_signature,
        )
    )
    results = function.structured_outputs
    if isinstance(results, Mapping):
        results = dict(sorted(results.items()))  # the order in which TensorFlow flattens them
    else:
        results = {f"output_{i}": result for i, result in enumerate(tf.nest.flatten(results))}
    returned, outputs = iter(function.outputs), {}
    for key in results:
        parts = [x for x in tf.nest.flatten(results[key], expand_composites=True) if x is not None]
        outputs.update(_flat(key, [next(returned).name for _ in parts]))
    graph_def = function.graph.as_graph_def()
    effects = [f"^{operation.name}" for operation in function.graph.control_outputs]
    for node in graph_def.node:
        if f"{node.name}:0" in outputs.values() and f"^{node.name}" not in effects:
            node.input.extend(effects)
    composites = structure.composites(arguments, keys, names)
    reader = GraphReader(graph_def, constants)
    for name, handle in handles.items():
        table = reader.node(name)
        table.op, table.attrs = (
            "HashTableV2",
            {"contents": functools.partial(tables.live_contents, handle)},
        )
    return Source(reader, {k: k for k in keys}, outputs, composites)


def _current_value(held: Any) -> np.ndarray:
    value = tensorflow().convert_to_tensor(held).numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _parameter_name(attrs: Any, default: str) -> str:
    return attrs["_user_specified_name"].s.decode() if "_user_specified_name" in attrs else default


def _flat(key: str, parts: Sequence[str]) -> dict[str, str]:
    return {f"{key}_{i}" if i else key: part for i, part in enumerate(parts)}


def _model_file(folder: Path) -> Path:
    """As in TensorFlow Serving, a folder of numbered versions stands for the newest."""
    versions = [child for child in folder.iterdir() if child.name.isdecimal() and child.is_dir()]
    for candidate in [folder, *sorted(versions, key=lambda child: -int(child.name))]:
        for name in _MODEL_FILES:
            if (candidate / name).exists():
                return candidate / name
    raise InvalidModelError(f"{folder} is not a SavedModel: it has no saved_model.pb")


def _saved_model(folder: Path, signature: str | None) -> Source:
    path = _model_file(folder)
    saved = parse_file(path, tensorflow("core.protobuf.saved_model_pb2").SavedModel())
    # The graph for serving on a CPU comes first.
    graphs = sorted(saved.meta_graphs, key=lambda g: list(g.meta_info_def.tags) != ["serve"])
    offered = {key: g for g in reversed(graphs) for key in g.signature_def if key[:2] != "__"}
    if not graphs:
        raise InvalidModelError(f"{path} holds no graph")
    key = choose_signature(list(offered), signature) if offered or signature else None
    meta_graph = offered[key] if key else graphs[0]
    reader = GraphReader(meta_graph.graph_def, variable_loaders(meta_graph, path.parent))
    source = Source(reader, {}, {}, saved_as=(path.parent, list(meta_graph.meta_info_def.tags)))
    source.init_nodes = tables.init_nodes(meta_graph)
    source.assets = tables.asset_files(meta_graph, path.parent)
    if key is None:
        source.inputs = _graph_def(meta_graph.graph_def).inputs
        return source
    definition = meta_graph.signature_def[key]
    for name, info in sorted(definition.inputs.items()):
        parts = _flat(name, _tensor_names(info))
        source.inputs.update(parts)
        if info.HasField("name"):
            source.declared[name] = info
        elif (
            kind := "sparse"
            if info.HasField("coo_sparse")
            else structure.kind_of(info.composite_tensor.type_spec)
        ):
            source.composites.append(Composite(name, kind, tuple(parts)))
    for name, info in definition.outputs.items():
        source.outputs.update(_flat(name, _tensor_names(info)))
    source.composites += _saved_composites(meta_graph, source)
    return source


def _tensor_names(info: Any) -> list[str]:
    if info.HasField("coo_sparse"):
        coo = info.coo_sparse
        return [coo.indices_tensor_name, coo.values_tensor_name, coo.dense_shape_tensor_name]
    if info.HasField("composite_tensor"):
        return [name for part in info.composite_tensor.components for name in _tensor_names(part)]
    return [info.name]


def _saved_composites(meta_graph: Any, source: Source) -> list[Composite]:
    """A signature calls a flat wrapper, which calls the function that kept its structure."""
    functions, saved = source.reader.functions, meta_graph.object_graph_def.concrete_functions
    call = source.reader.definition(next(iter(source.outputs.values()), ""))
    wrapper = functions.get(call.attr["f"].func.name) if call and "f" in call.attr else None
    if wrapper is None:
        return []
    by_tensor = {bare_name(tensor): key for key, tensor in source.inputs.items()}
    passed = zip(wrapper.signature.input_arg, call.input, strict=False)
    keys = {argument.name: by_tensor.get(bare_name(tensor)) for argument, tensor in passed}
    for node in wrapper.node_def:
        callee = node.attr["f"].func.name if "f" in node.attr else ""
        if callee in saved and callee in functions:
            operands = [key for name in node.input if (key := keys.get(name))]
            attrs = functions[callee].arg_attr
            names = [_parameter_name(attrs[i].attr, key) for i, key in enumerate(operands)]
            return structure.composites(
                saved[callee].canonicalized_input_signature, operands, names
            )
    return []


def _cut(source: Source, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> Graph:
    """The graph from the source's own inputs, or the named ones, to its or the named outputs."""
    reader = source.reader
    own_outputs = {key: reader.tensor(name) for key, name in source.outputs.items()}
    own_inputs = {key: reader.tensor(name) for key, name in source.inputs.items()}
    results = own_outputs
    if outputs is not None:
        results = {name: own_outputs.get(name) or reader.find(name) for name in _names(outputs)}
    if not results:
        raise InvalidModelError("the model has no outputs; name some with outputs=")
    cuts = {name: own_inputs.get(name) or reader.find(name) for name in _names(inputs or [])}
    feeds = {**{k: t for k, t in own_inputs.items() if t not in cuts.values()}, **cuts}
    nodes = {key: _placeholder(source, key, tensor) for key, tensor in feeds.items()}
    replaced = {feeds[key]: node[0] for key, node in nodes.items()}
    results = {key: replaced.get(tensor, tensor) for key, tensor in results.items()}
    needed = _rewire([tensor.node for tensor in results.values()], replaced)
    if inputs is not None or outputs is not None:
        nodes = {key: node for key, node in nodes.items() if node in needed or key in cuts}
    tables.fill_tables(needed, reader, source.init_nodes, source.assets)
    composites = [c for c in source.composites if set(c.parts) <= nodes.keys()]
    return Graph(nodes, results, composites)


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
    return placeholder(key, dtype, shape)


def _rewire(roots: list[Node], replaced: Mapping[Tensor, Tensor]) -> set[Node]:
    """Makes readers of the cut tensors read placeholders, and returns the nodes still needed."""
    fed = {tensor.node for tensor in replaced}
    for node in in_order(roots):
        node.inputs = [replaced.get(tensor, tensor) for tensor in node.inputs]
        node.controls = [control for control in node.controls if control not in fed]
    return set(in_order(roots))
