"""From an artefact to the kind of model that runs it."""

import os
from pathlib import Path

from ..errors import Error
from . import artefact as artefacts
from .any_rank import AnyRankModel
from .artefact import Artefact
from .model import Model
from .native.gpu_model import GpuModel
from .native.model import NativeModel


def model_of(artefact: Artefact, threads: int | None = None, device: int = 0) -> Model:
    check_options(threads, device, artefact.platform.device)
    model = _class_of(artefact)(artefact, threads, device)
    return AnyRankModel(model) if artefact.signature.shaped_like else model


def check_options(threads: int | None, device: int, device_kind: str) -> None:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise Error(f"threads must be a positive integer or None, not {threads!r}")
    if not isinstance(device, int) or not 0 <= device < 2**31:
        raise Error(f"device must be the number of a GPU, not {device!r}")
    if device and device_kind != "cuda":
        raise Error(f"the model is for a CPU, so it cannot run on device {device}")


def _class_of(artefact: Artefact) -> type[Model]:
    is_for_gpu = artefact.platform.device == "cuda"
    if artefact.platform.is_wasm:
        from .wasm.model import WasmModel

        return WasmModel
    if artefact.runtime:
        return GpuModel if is_for_gpu else NativeModel
    try:
        from .vm.cuda_model import CudaModel
        from .vm.model import VmModel
    except ModuleNotFoundError as error:
        raise Error(f"this model runs on TVM's VM, so it needs apache-tvm: {error}") from None
    return CudaModel if is_for_gpu else VmModel


def load(
    path: str | os.PathLike[str], threads: int | None = None, verify: bool = True, device: int = 0
) -> Model:
    """Opens a saved model. It holds native code: trust it as you would a program.

    `threads` is the most that a call uses: by default `TVM_NUM_THREADS`, or else the cores that the
    process may use. With `verify=False` the weights are not compared with their checksum.
    `device` is the number of the GPU that a model for cuda runs on.
    """
    model = model_of(artefacts.load(Path(path), verify), threads, device)
    model._start()
    return model
