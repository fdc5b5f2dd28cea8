"""Runs a model in TensorFlow, to check and to time a compiled one against.

Unlike the importers, this executes the model.
"""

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
from ..frontend.readers.tflite_tensors import is_quantized
from ..runtime.signature import Signature

Arrays = Mapping[str, np.ndarray]


def reference_model(
    path: Any, wanted: Signature, signature: str | None = None, tags: Tags | None = None
) -> Callable[[Arrays], dict[str, np.ndarray]]:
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
        except tf.errors.OpError as error:
            raise InvalidInputError(f"TensorFlow refuses: {_first_line(error)}") from None

    return call


def is_quantized_file(path: Path) -> bool:
    return is_tflite_source(path) and is_quantized(tflite.Model.GetRootAs(path.read_bytes()))


def _first_line(error: Exception) -> str:
    return repr(str(getattr(error, "message", error)).strip().partition("\n")[0])


def _session(
    source: Source, inputs: Sequence[str], outputs: Sequence[str]
) -> Callable[..., Sequence[np.ndarray]]:
    tf = tensorflow().compat.v1
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        if source.saved_as is None:
            tf.import_graph_def(source.reader.graph_def, name="")
            session.run([n.name for n in source.reader.graph_def.node if n.op in INITIALIZERS])
        else:
            tf.saved_model.loader.load(session, source.saved_as[1], str(source.saved_as[0]))
    options = tensorflow("core.protobuf.config_pb2").CallableOptions()
    for names, known, listed in (
        (inputs, source.inputs, options.feed),
        (outputs, source.outputs, options.fetch),
    ):
        tensors = (known.get(name, name) for name in names)
        listed.extend(tensor if ":" in tensor else f"{tensor}:0" for tensor in tensors)
    return session._make_callable_from_options(options)


def _interpreter(
    path: Any, signature: str | None, inputs: Sequence[str], outputs: Sequence[str]
) -> Callable[..., Sequence[np.ndarray]]:
    interpreter = tensorflow().lite.Interpreter(model_content=Path(path).read_bytes())
    if any(op["op_name"].startswith("Flex") for op in interpreter._get_ops_details()):
        raise Error(
            "TensorFlow's interpreter has no Flex operators; name the model that this one was "
            "converted from with --reference"
        )
    if offered := interpreter.get_signature_list():
        only = next(iter(offered)) if len(offered) == 1 else "serving_default"
        runner = interpreter.get_signature_runner(signature or only)
        feeds, fetches = runner.get_input_details(), runner.get_output_details()
        unused = {n: np.zeros(d["shape"], d["dtype"]) for n, d in feeds.items() if n not in inputs}

        def run_signature(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            interpreter.reset_all_variables()  # each of our calls starts from fresh state
            results = runner(**unused, **dict(zip(inputs, arrays, strict=True)))
            return [results[name] for name in outputs]

        return run_signature
    feeds = {details["name"]: details["index"] for details in interpreter.get_input_details()}
    fetches = {details["name"]: details["index"] for details in interpreter.get_output_details()}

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
