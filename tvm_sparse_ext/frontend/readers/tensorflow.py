"""Reads SavedModels, GraphDefs and concrete functions."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InvalidModelError
from ..graph import Graph, bare_name
from . import structure, tables
from .cutting import cut
from .files import saved_model_folder
from .graph_def import GraphReader, Loader
from .protobuf import output_arguments, parameter_name, parse_file, tensorflow
from .saved_model import Tags, open_saved_model
from .served_arithmetic import rewrite_as_served
from .source import Source, flat_names

_NEVER_OUTPUTS = ("Placeholder", "Const", "NoOp", "Assert", *tables.INITIALIZERS)


def read_tensorflow(
    source: Any,
    signature: str | None = None,
    tags: Tags | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Graph:
    graph = cut(open_source(source, signature, tags), inputs, outputs)
    rewrite_as_served(graph)
    return graph


def open_source(source: Any, signature: str | None, tags: Tags | None) -> Source:
    tf = tensorflow()
    if (folder := saved_model_folder(source)) is not None:
        return open_saved_model(folder, signature, tags)
    if isinstance(source, str | os.PathLike):
        source = parse_file(Path(source), tf.compat.v1.GraphDef())
    if signature is not None:
        raise InvalidModelError("signature= applies to a SavedModel or a TFLite model only")
    if tags is not None:
        raise InvalidModelError("tags= applies to a SavedModel only")
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return _concrete_function(source)
    if isinstance(source, tf.compat.v1.GraphDef):
        return _graph_def(source)
    raise InvalidModelError(
        f"cannot import a {type(source).__name__}; give a SavedModel folder, a .pb, .pbtxt or "
        ".tflite file, a GraphDef, or a ConcreteFunction from get_concrete_function()"
    )


def _graph_def(graph_def: Any) -> Source:
    """A graph whose inputs are its placeholders, and its outputs the tensors that nothing reads."""
    read = {name.lstrip("^").partition(":")[0] for node in graph_def.node for name in node.input}
    outputs = {}
    for node in graph_def.node:
        if node.name not in read and node.op not in _NEVER_OUTPUTS:
            ports = range(len(output_arguments(node)) or 1)
            outputs.update({bare_name(f"{node.name}:{p}"): f"{node.name}:{p}" for p in ports})
    reader = GraphReader(graph_def)
    return Source(reader, reader.placeholders(), outputs)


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
    names = [parameter_name(t.op.node_def.attr, t.op.name) for t in function.inputs[:count]]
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
    returned, groups = iter(function.outputs), {}
    for key in results:
        parts = [x for x in tf.nest.flatten(results[key], expand_composites=True) if x is not None]
        groups[str(key)] = [next(returned).name for _ in parts]
    outputs = {name: x for group in flat_names(groups).values() for name, x in group.items()}
    graph_def = function.graph.as_graph_def()
    effects = [f"^{operation.name}" for operation in function.graph.control_outputs]
    for node in graph_def.node:
        if f"{node.name}:0" in outputs.values() and f"^{node.name}" not in effects:
            node.input.extend(effects)
    composites = structure.composites(arguments, keys, names)
    reader = GraphReader(graph_def, constants)
    for name, handle in handles.items():
        table = reader.node(name)
        table.op, table.stated = "HashTableV2", frozenset()
        table.attrs = {"contents": functools.partial(tables.live_contents, handle)}
    return Source(reader, {k: k for k in keys}, outputs, composites)


def _current_value(held: Any) -> np.ndarray:
    value = tensorflow().convert_to_tensor(held).numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)
