"""From a model in any form to a `Model`."""

import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from . import pipeline, targets
from .errors import Error, InvalidModelError, UnsupportedOpError
from .frontend.importers import from_tensorflow, from_tflite, is_tflite_source
from .relax_utils import packed_functions, tensor_spec
from .runtime import threads
from .runtime.artefact import Artefact
from .runtime.loading import model_of
from .runtime.model import Model
from .signature import ATTRIBUTE, Signature
from .transform.model_interface import model_interface, size_parameters

# These do nothing for scheduled kernels, and take most of the time on those with many branches.
_NEEDLESS_PASSES = ["s_tir.CompactBufferAllocation", "s_tir.HoistIfThenElse"]
_KEEP_CUDA_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"


def compile(
    source: Any,
    target: Any = "llvm",
    *,
    memory_limit: int = pipeline.DEFAULT_MEMORY_LIMIT,
    progress: Callable[[str], None] = lambda stage: None,
    **importer_options: Any,
) -> Model:
    """Compiles a TensorFlow model, a TFLite model or an IRModule with the tuned pipeline.

    `"llvm"` is this machine's CPU with its vector instructions, and `"cuda"` its GPU. A GPU
    architecture such as `"sm_90"`, or a full TVM target, cross-compiles.
    The model refuses inputs that need a tensor of more than `memory_limit` bytes.
    `progress` is called with the name of each stage. Other options go to the importer.
    """
    resolved = targets.resolve(target)
    progress("importing")
    mod = import_model(source, **importer_options)
    lowered = lower(mod, resolved, memory_limit, progress)
    progress("generating code")
    executable = generate(lowered.mod, resolved)
    kernels = targets.device_code(executable, resolved)
    progress("linking")
    platform = targets.platform_of(resolved, lowered.host_inputs)
    return model_of(
        Artefact(lowered.signature, platform, link(executable), lowered.weights, kernels)
    )


class Lowered(NamedTuple):
    mod: tvm.IRModule
    signature: Signature
    weights: list[np.ndarray]
    host_inputs: list[str]


def lower(
    mod: tvm.IRModule,
    target: Target,
    memory_limit: int = pipeline.DEFAULT_MEMORY_LIMIT,
    progress: Callable[[str], None] = lambda stage: None,
) -> Lowered:
    """The tuned pipeline, with the large constants taken out half way."""
    signature = signature_of(mod)
    threads.prepare()  # before constant folding makes a smaller pool
    with target:
        progress("optimising")
        mod, weights = model_interface(pipeline.optimize()(mod), signature.unused)
        progress("writing kernels")
        mod = pipeline.write_kernels(memory_limit)(mod)
        host_inputs = size_parameters(mod["main"])
        return Lowered(pipeline.lower(memory_limit)(mod), signature, weights, host_inputs)


def generate(mod: tvm.IRModule, target: Target) -> Any:
    if callbacks := sorted(name for name in packed_functions(mod) if name.startswith("relax.run.")):
        raise UnsupportedOpError(f"the model needs Python at run time, for {', '.join(callbacks)}")
    # Compiled calls halve the cost of a small request. Beside a kernel launch they gain nothing.
    is_cuda = target.kind.name == "cuda"
    mode = "bytecode" if is_cuda else "compiled"
    # With a driver present TVM would compile the CUDA source its own way, and without one not.
    keep_source = targets.environment_flag(_KEEP_CUDA_SOURCE) if is_cuda else nullcontext()
    with keep_source, tvm.transform.PassContext(disabled_pass=_NEEDLESS_PASSES):
        return relax.build(mod, target, relax_pipeline=None, exec_mode=mode)


def import_model(source: Any, **options: Any) -> tvm.IRModule:
    options = {key: value for key, value in options.items() if value is not None}
    allowed = {"signature", "tags", "shape", "inputs", "outputs"}
    importer: Callable[..., tvm.IRModule] = from_tensorflow
    if isinstance(source, tvm.IRModule):
        importer, allowed = lambda mod: mod, set()
    elif is_tflite_source(source):
        importer, allowed = from_tflite, {"signature", "shape"}
    if extra := sorted(options.keys() - allowed):
        raise InvalidModelError(f"the option {extra[0]!r} does not apply to this kind of model")
    return importer(source, **options)


def signature_of(mod: tvm.IRModule) -> Signature:
    """What the importer recorded, or else `main`'s parameters and `output_0`, `output_1`, ..."""
    if "main" not in mod or not isinstance(mod["main"], relax.Function):
        raise InvalidModelError("the module has no Relax function named main")
    main = mod["main"]
    if ATTRIBUTE in main.attrs:
        return Signature.from_json(str(main.attrs[ATTRIBUTE]))
    is_tuple = isinstance(main.ret_ty, tvm.ir.TupleType)
    results = [
        relax.Var("result", ty) for ty in (main.ret_ty.fields if is_tuple else [main.ret_ty])
    ]
    if not all(
        isinstance(x.ty, relax.TensorType) and x.ty.ndim >= 0 for x in [*main.params, *results]
    ):
        raise InvalidModelError("main must take and return tensors of known rank")
    return Signature(
        tuple(tensor_spec(parameter.name, parameter) for parameter in main.params),
        tuple(tensor_spec(f"output_{i}", result) for i, result in enumerate(results)),
    )


def link(executable: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        try:
            executable.export_library(os.fspath(path))
        except (RuntimeError, ValueError, OSError) as error:
            raise Error(
                f"cannot link the model; set CXX to a C++ compiler for the target: {error}"
            ) from None
        return path.read_bytes()
