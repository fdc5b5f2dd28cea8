"""TensorFlow's sparse operators for Apache TVM, with importers and a tuned pipeline."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Error, InvalidInputError, InvalidModelError, UnsupportedOpError
from .runtime.loading import load
from .runtime.model import Model

if TYPE_CHECKING:
    from . import extend, kernels, op, transform
    from .api import compile
    from .frontend.importers import from_tensorflow, from_tflite

__version__ = "0.3.0"
__all__ = [
    "Error",
    "InvalidInputError",
    "InvalidModelError",
    "Model",
    "UnsupportedOpError",
    "compile",
    "extend",
    "from_tensorflow",
    "from_tflite",
    "kernels",
    "load",
    "op",
    "transform",
]

# These need TVM's compiler, which a process that only loads and runs a model never imports.
_HOMES = {
    "compile": ".api",
    "from_tensorflow": ".frontend.importers",
    "from_tflite": ".frontend.importers",
}


def __getattr__(name: str) -> Any:
    if name in ("op", "transform", "kernels", "backend", "extend"):
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
