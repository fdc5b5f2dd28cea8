"""The public importers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tflite
import tvm

from ..errors import Error, InvalidModelError
from ..limits import DEFAULT_STEP_LIMIT
from .convert import to_relax
from .graph import Shapes
from .readers.files import is_tflite
from .readers.saved_model import Tags
from .readers.tensorflow import read_tensorflow
from .readers.tflite import read_tflite


def from_tensorflow(
    source: Any,
    *,
    signature: str | None = None,
    tags: Tags | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    shape: Shapes | None = None,
    step_limit: int = DEFAULT_STEP_LIMIT,
) -> tvm.IRModule:
    """Imports a SavedModel folder, a `.pb` or `.pbtxt` file, a GraphDef or a ConcreteFunction.

    The module's `main` takes the flat inputs under their names. Several outputs form a tuple, in
    the sorted order of theirs. `tags` chooses among the graphs of a SavedModel, by default the one
    for serving. `inputs` and `outputs` cut the graph at named tensors, and `shape` supplies a rank
    or pins sizes, as in `{"x": [None, 8]}`. A loop that takes more than `step_limit` rounds is
    stopped with an error.
    """
    try:
        graph = read_tensorflow(source, signature, tags, inputs, outputs)
        return to_relax(graph, shape, step_limit)
    except Error:
        raise
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        # Nothing else checks that each node has the attributes and operands of its operator.
        raise InvalidModelError(f"the graph is malformed: {error!r}") from error


def from_tflite(
    source: Any,
    *,
    signature: str | None = None,
    shape: Shapes | None = None,
    step_limit: int = DEFAULT_STEP_LIMIT,
) -> tvm.IRModule:
    """Imports a TFLite model from a path, bytes or a `tflite.Model`, as `from_tensorflow` does."""
    return to_relax(read_tflite(source, signature), shape, step_limit)


def is_tflite_source(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.suffix.lower() == ".tflite" or not (path.is_file() and os.access(path, os.R_OK)):
            return path.suffix.lower() == ".tflite"
        with path.open("rb") as file:
            return is_tflite(file.read(8))
    return isinstance(source, bytes | bytearray | memoryview | tflite.Model)
