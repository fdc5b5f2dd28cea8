"""The exceptions that this package raises."""

from types import ModuleType


class Error(Exception):
    """Base of every error that this package raises on purpose."""


class UnsupportedOpError(Error):
    """The model uses operators, or forms of them, that have no converter."""


class InvalidModelError(Error):
    """The model file or the artefact cannot be read, or the options do not fit it."""


class InvalidInputError(Error, ValueError):
    """An operand or a model input is one that TensorFlow refuses too."""


def register_with_tvm(tvm_ffi: ModuleType) -> None:
    """Kernels raise by class name, so a stock VM then gives the same exceptions as `Model`."""
    for error in (UnsupportedOpError, InvalidModelError, InvalidInputError):
        tvm_ffi.register_error(error.__name__, error)


OUT_OF_MEMORY = "these inputs need a tensor over the model's memory limit, or the machine's"

ON_CONSTANTS = "(fed by constants alone)"
"""Follows the name of a node that no input reaches. If that fails, the model is at fault."""

CUDA_DRIVER = "libcuda.so.1"
# Templates for both printf and Python's `%`.
NO_CUDA_DRIVER = "the model is for cuda, and this machine has no CUDA driver: %s"
NO_CUDA_DEVICE = "the model is for cuda, and this machine has no CUDA device %ld: %s"
OLD_CUDA_DRIVER = (
    "the NVIDIA driver is too old: it supports CUDA %ld.%ld, and the model needs CUDA %ld"
)
