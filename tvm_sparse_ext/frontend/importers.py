"""The public importers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tflite
import tvm

from ..errors import Error, InvalidModelError
from ..limits import DEFAULT_STEP_LIMIT
from ..runtime.signature import DEFAULT_KEY
from .convert import to_relax
from .graph import Shapes
from .provenance import fingerprint, with_provenance
from .readers.files import is_tflite, saved_model_folder
from .readers.saved_model import Tags, saved_signatures
from .readers.tensorflow import read_tensorflow
from .readers.tflite import read_tflite, tflite_signatures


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
        mod = to_relax(graph, shape, step_limit)
        return _noting(mod, source, step_limit, shape, tags=tags, inputs=inputs, outputs=outputs)
    except Error:
        raise
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        # Nothing else checks that each node has the attributes and operands of its operator.
        raise InvalidModelError(f"the graph is malformed: {error!r}") from error


def from_tflite(
    source: Any,
    *,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    shape: Shapes | None = None,
    step_limit: int = DEFAULT_STEP_LIMIT,
) -> tvm.IRModule:
    """Imports a TFLite model from a path, bytes or a `tflite.Model`, as `from_tensorflow` does."""
    outputs = [outputs] if isinstance(outputs, str) else outputs
    mod = to_relax(read_tflite(source, signature, outputs), shape, step_limit)
    return _noting(mod, source, step_limit, shape, outputs=outputs)


def _noting(
    mod: tvm.IRModule, source: Any, step_limit: int, shape: Shapes | None, **names: Any
) -> tvm.IRModule:
    """The module with its source's fingerprint, and the options that it was imported with."""
    options: dict[str, Any] = {
        key: value if isinstance(value, str) else list(value)
        for key, value in names.items()
        if value is not None
    }
    if shape:
        options["shape"] = {k: [n if n is None else int(n) for n in v] for k, v in shape.items()}
    if step_limit != DEFAULT_STEP_LIMIT:
        options["step_limit"] = step_limit
    return with_provenance(mod, fingerprint=fingerprint(source), options=options)


def signature_names(source: Any, tags: Tags | None = None) -> list[str]:
    """The signatures that a model has, its default first."""
    names: list[str] = []
    if is_tflite_source(source):
        names = tflite_signatures(source)
    elif (folder := saved_model_folder(source)) is not None:
        names = saved_signatures(folder, tags)
    return sorted(names, key=lambda name: (name != DEFAULT_KEY, name))


def is_tflite_source(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.suffix.lower() == ".tflite":
            return True
        if not (path.is_file() and os.access(path, os.R_OK)):
            return False
        with path.open("rb") as file:
            return is_tflite(file.read(8))
    return isinstance(source, bytes | bytearray | memoryview | tflite.Model)
