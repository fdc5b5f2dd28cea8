"""Runs a model in TensorFlow, to check and to time a compiled one against.

Unlike the importers, this executes the model.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from ..errors import Error, InvalidInputError
from ..frontend.importers import is_tflite_source
from ..frontend.readers.protobuf import tensorflow
from ..frontend.readers.saved_model import Tags
from ..frontend.readers.source import Source
from ..frontend.readers.tables import INITIALIZERS
from ..frontend.readers.tensorflow import open_source
from ..frontend.readers.tflite import read_tflite
from ..frontend.readers.tflite_tensors import is_quantized
from ..runtime.signature import DEFAULT_KEY, Signature

Arrays = Mapping[str, np.ndarray]
Reference = Callable[[Arrays], dict[str, np.ndarray]]


def reference_model(
    path: Any, wanted: Signature, signature: str | None = None, tags: Tags | None = None
) -> Reference:
    """A function from the flat inputs of `wanted` to its outputs, by TensorFlow's cheapest call."""
    inputs = [spec.name for spec in wanted.inputs if spec.name not in wanted.unused]
    outputs = [spec.name for spec in wanted.outputs]
    tf = tensorflow()
    try:
        if is_tflite_source(path):
            run = _interpreter(path, signature, inputs, outputs)
        else:
            run = _session(open_source(path, signature, tags), inputs, outputs)
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise Error(f"TensorFlow cannot load the model: {_first_line(error)}") from None

    def call(arrays: Arrays) -> dict[str, np.ndarray]:
        try:
            return dict(zip(outputs, run(*[arrays[name] for name in inputs]), strict=True))
        except (tf.errors.OpError, RuntimeError) as error:  # the latter is TFLite's
            raise InvalidInputError(f"TensorFlow refuses: {_first_line(error)}") from None

    return call


def is_quantized_file(path: Path) -> bool:
    return is_tflite_source(path) and is_quantized(tflite.Model.GetRootAs(path.read_bytes()))


def _first_line(error: Exception) -> str:
    return repr(str(getattr(error, "message", error)).strip().partition("\n")[0])


def _session(
    source: Source, inputs: Sequence[str], outputs: Sequence[str]
) -> Callable[..., Sequence[np.ndarray]]:
    tf, reader = tensorflow().compat.v1, source.reader
    for name in source.outputs.values():  # which reads the functions that names may lie in
        reader.tensor(name)
    feeds, fetches = (
        [reader.full_name(known.get(name, name)) for name in names]
        for names, known in ((inputs, source.inputs), (outputs, source.outputs))
    )
    is_inside = not all(map(reader.definition, [*feeds, *fetches]))
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        if source.saved_as is None:
            graph_def = _inlined(reader.graph_def) if is_inside else reader.graph_def
            tf.import_graph_def(graph_def, name="")
            session.run([n.name for n in reader.graph_def.node if n.op in INITIALIZERS])
        else:
            folder, tags = source.saved_as
            loader = tensorflow("python.saved_model.loader_impl").SavedModelLoader(str(folder))
            if is_inside:
                saved = loader.get_meta_graph_def_from_tags(tags).graph_def
                saved.CopyFrom(_inlined(saved))
            loader.load(session, tags)
    options = tensorflow("core.protobuf.config_pb2").CallableOptions(feed=feeds, fetch=fetches)
    return session._make_callable_from_options(options)


def _inlined(graph_def: Any) -> Any:
    """The graph with its calls inlined, since a session sees no tensor inside a function."""
    meta_graph = tensorflow("core.protobuf.meta_graph_pb2").MetaGraphDef(graph_def=graph_def)
    functions = meta_graph.graph_def.library.function
    for node in itertools.chain(meta_graph.graph_def.node, *(x.node_def for x in functions)):
        node.attr.pop("_lower_using_switch_merge", None)
    kept = (node.name for node in graph_def.node)
    meta_graph.collection_def["train_op"].node_list.value.extend(kept)
    config = tensorflow().compat.v1.ConfigProto()
    rewrites = config.graph_options.rewrite_options
    rewrites.optimizers.append("function")
    rewrites.min_graph_nodes, rewrites.function_optimization = -1, rewrites.AGGRESSIVE
    return tensorflow("python.grappler.tf_optimizer").OptimizeGraph(config, meta_graph)


def _tensor_places(interpreter: Any, subgraph: int) -> dict[str, int]:
    count = interpreter._interpreter.NumTensors(subgraph)
    return {interpreter._interpreter.TensorName(i, subgraph): i for i in range(count)}


def _interpreter(
    path: Any, signature: str | None, inputs: Sequence[str], outputs: Sequence[str]
) -> Callable[..., Sequence[np.ndarray]]:
    own = list(read_tflite(path, signature).outputs)
    interpreter = tensorflow().lite.Interpreter(
        model_content=Path(path).read_bytes(),
        experimental_preserve_all_tensors=not set(own).issuperset(outputs),
    )
    if any(op["op_name"].startswith("Flex") for op in interpreter._get_ops_details()):
        raise Error(
            "TensorFlow's interpreter has no Flex operators; name the model that this one was "
            "converted from with --reference"
        )
    if offered := interpreter.get_signature_list():
        interpreter.allocate_tensors()  # or state cannot be reset before the first call
        only = next(iter(offered)) if len(offered) == 1 else DEFAULT_KEY
        runner = interpreter.get_signature_runner(signature or only)
        feeds, subgraph = runner.get_input_details(), runner._subgraph_index
        places = _tensor_places(interpreter, subgraph)
        unused = {n: np.zeros(d["shape"], d["dtype"]) for n, d in feeds.items() if n not in inputs}

        def run_signature(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            interpreter.reset_all_variables()  # each of our calls starts from fresh state
            results = runner(**unused, **dict(zip(inputs, arrays, strict=True)))
            return [
                results[name] if name in results else interpreter.get_tensor(places[name], subgraph)
                for name in outputs
            ]

        return run_signature
    feeds = {details["name"]: details["index"] for details in interpreter.get_input_details()}
    fetches = _tensor_places(interpreter, 0)
    fetches |= {details["name"]: details["index"] for details in interpreter.get_output_details()}

    def run(*arrays: np.ndarray) -> Sequence[np.ndarray]:
        for name, array in zip(inputs, arrays, strict=True):
            interpreter.resize_tensor_input(feeds[name], array.shape)
        interpreter.allocate_tensors()
        for name, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(feeds[name], array)
        interpreter.reset_all_variables()
        interpreter.invoke()
        return [interpreter.get_tensor(fetches[name]) for name in outputs]

    return run
