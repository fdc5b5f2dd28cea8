"""Opens a SavedModel: chooses its graph and its signature."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import InvalidModelError
from ...runtime.signature import Composite
from ..graph import bare_name
from . import structure
from .assets import listed_assets
from .checkpoint import restored_values
from .files import MODEL_FILES, choose_signature
from .graph_def import GraphReader
from .initialization import init_nodes
from .protobuf import parameter_name, parse_file, tensorflow
from .source import Source, flat_names

Tags = str | Sequence[str]
"""The `tags=` option: a list, or one string with commas between them."""

_NOT_FOR_SERVING = {"train", "eval"}


def open_saved_model(folder: Path, signature: str | None, tags: Tags | None) -> Source:
    path = model_file(folder)
    meta_graph = _read_graph(path, tags)
    variables, tables = restored_values(meta_graph, path.parent)
    reader = GraphReader(meta_graph.graph_def, variables)
    source = Source(reader, {}, {}, saved_as=(path.parent, list(meta_graph.meta_info_def.tags)))
    source.init_nodes, source.restored_tables = init_nodes(meta_graph), tables
    source.assets = listed_assets(meta_graph, path.parent)
    offered = _offered(meta_graph)
    if not offered:
        source.no_outputs = _no_signature(meta_graph, path.parent)
        if signature is not None:
            raise InvalidModelError(source.no_outputs)
        source.inputs = reader.placeholders()
        return source
    source.signature_name = choose_signature(offered, signature)
    _read_signature(meta_graph.signature_def[source.signature_name], source)
    source.composites += _saved_composites(meta_graph, source)
    return source


def saved_signatures(folder: Path, tags: Tags | None) -> list[str]:
    return _offered(_read_graph(model_file(folder), tags))


def _offered(meta_graph: Any) -> list[str]:
    return [key for key in meta_graph.signature_def if not key.startswith("__")]


def _read_graph(path: Path, tags: Tags | None) -> Any:
    saved = parse_file(path, tensorflow("core.protobuf.saved_model_pb2").SavedModel())
    if not saved.meta_graphs:
        raise InvalidModelError(f"{path} holds no graph")
    return _choose_graph(saved.meta_graphs, tags)


def model_file(folder: Path) -> Path:
    """The file that holds a SavedModel's graphs. As in TensorFlow Serving, a folder of numbered
    versions stands for the newest."""
    versions = [child for child in folder.iterdir() if child.name.isdecimal() and child.is_dir()]
    for candidate in [folder, *sorted(versions, key=lambda child: -int(child.name))]:
        for name in MODEL_FILES:
            if (candidate / name).exists():
                return candidate / name
    raise InvalidModelError(f"{folder} is not a SavedModel: it has no saved_model.pb")


def _choose_graph(graphs: Sequence[Any], tags: Tags | None) -> Any:
    """The graph with exactly these tags, or else the one for serving."""
    tagged = [(set(graph.meta_info_def.tags), graph) for graph in graphs]
    if tags is not None:
        words = tags.split(",") if isinstance(tags, str) else tags
        wanted = {word.strip() for word in words} - {""}
        found = [graph for own, graph in tagged if own == wanted]
        problem = f"no graph with the tags {sorted(wanted)}"
    else:
        usable = [(own, graph) for own, graph in tagged if not own & _NOT_FOR_SERVING]
        found = (
            [graph for own, graph in usable if own == {"serve"}][:1]
            or [graph for own, graph in usable if "serve" in own]
            or [graph for _, graph in usable]
        )
        problem = "several graphs for serving" if found else "no graph for serving"
    if not found or (tags is None and len(found) > 1):
        offered = " or ".join(str(sorted(own)) for own, _ in tagged)
        raise InvalidModelError(f"the model has {problem}; choose with tags={offered}")
    return found[0]


def _no_signature(meta_graph: Any, folder: Path) -> str:
    """Says how to compile a model that was saved without a signature."""
    objects = meta_graph.object_graph_def.nodes
    functions = [
        child.local_name
        for child in (objects[0].children if objects else [])
        if objects[child.node_id].function.concrete_functions
    ]
    if not functions:
        return "the model has no signature; save it with one, or name tensors with outputs="
    name = min(functions, key=lambda name: (name != "__call__", name.startswith("_"), name))
    return (
        f"the model has no signature. Save it with one, or compile one of its functions "
        f"{sorted(functions)}: model = tf.saved_model.load({str(folder)!r}); "
        f"tse.compile(getattr(model, {name!r}).concrete_functions[0])"
    )


def _read_signature(definition: Any, source: Source) -> None:
    inputs, outputs = (
        flat_names({key: _tensor_names(info) for key, info in ends.items()})
        for ends in (definition.inputs, definition.outputs)
    )
    for key, parts in inputs.items():
        source.inputs.update(parts)
        info = definition.inputs[key]
        if info.HasField("name"):
            source.declared[key] = info
        elif info.HasField("coo_sparse"):
            source.composites.append(Composite(key, "sparse", tuple(parts)))
        elif kind := structure.kind_of(info.composite_tensor.type_spec):
            source.composites.append(Composite(key, kind, tuple(parts)))
    for parts in outputs.values():
        source.outputs.update(parts)


def _tensor_names(info: Any) -> list[str]:
    if info.HasField("coo_sparse"):
        coo = info.coo_sparse
        return [coo.indices_tensor_name, coo.values_tensor_name, coo.dense_shape_tensor_name]
    if info.HasField("composite_tensor"):
        return [name for part in info.composite_tensor.components for name in _tensor_names(part)]
    return [info.name]


def _saved_composites(meta_graph: Any, source: Source) -> list[Composite]:
    """The sparse and ragged inputs of a signature. It calls a flat wrapper, which calls the
    function that kept their structure."""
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
            names = [parameter_name(attrs[i].attr, key) for i, key in enumerate(operands)]
            return structure.composites(
                saved[callee].canonicalized_input_signature, operands, names
            )
    return []
