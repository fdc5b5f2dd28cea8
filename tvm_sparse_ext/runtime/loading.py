"""From an artefact to the kind of model that runs it."""

import os
from pathlib import Path

from ..errors import Error
from . import artefact as artefacts
from .any_rank import AnyRankModel
from .artefact import Artefact
from .model import Model
from .native.model import NativeModel


def model_of(artefact: Artefact, threads: int | None = None) -> Model:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise Error(f"threads must be a positive integer or None, not {threads!r}")
    model = _model_of(artefact, threads)
    return AnyRankModel(model) if artefact.signature.shaped_like else model


def _model_of(artefact: Artefact, threads: int | None) -> Model:
    if artefact.runtime:
        return NativeModel(artefact, threads)
    try:
        from .vm.cuda_model import CudaModel
        from .vm.model import VmModel
    except ModuleNotFoundError as error:
        raise Error(f"this model runs on TVM's VM, so it needs apache-tvm: {error}") from None
    return (CudaModel if artefact.platform.device == "cuda" else VmModel)(artefact, threads)


def load(path: str | os.PathLike[str], threads: int | None = None, verify: bool = True) -> Model:
    """Opens a saved model. It holds native code: trust it as you would a program.

    `threads` is the most that a call uses: by default `TVM_NUM_THREADS`, or else the cores that the
    process may use. With `verify=False` the weights are not compared with their checksum.
    """
    model = model_of(artefacts.load(Path(path), verify), threads)
    model._start()
    return model
