"""From a model in any form to a `Model`."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from .backend import targets
from .backend.build import Show, build
from .errors import InvalidModelError
from .frontend.importers import from_tensorflow, from_tflite, is_tflite_source
from .frontend.interface import tensor_spec
from .limits import DEFAULT_MEMORY_LIMIT
from .runtime.loading import check_options, model_of
from .runtime.model import Model
from .runtime.signature import ATTRIBUTE, Signature
from .transform.narrow_tables import check_table_kind


def compile(
    source: Any,
    target: Any = "llvm",
    *,
    tables: str = "float32",
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    threads: int | None = None,
    device: int = 0,
    progress: Callable[[str], None] = lambda stage: None,
    show: Show | None = None,
    **importer_options: Any,
) -> Model:
    """Compiles a TensorFlow model, a TFLite model or an IRModule with the tuned pipeline.

    `"llvm"` is this machine's CPU with its vector instructions, and `"cuda"` its GPU. A GPU
    architecture such as `"sm_90"`, or a full TVM target, cross-compiles.
    `tables` of `"float16"` or `"int8"` stores embedding tables so, which loses precision.
    The model refuses inputs that need a tensor of more than `memory_limit` bytes.
    `threads` and `device` are as for `load`. `progress` is called with the name of each stage, and
    `show` with that of each phase and the module after it. Other options go to the importer.
    """
    resolved = targets.resolve(target)
    check_table_kind(tables)
    check_options(threads, device, resolved.kind.name)
    progress("importing")
    mod = import_model(source, **importer_options)
    artefact = build(mod, signature_of(mod), resolved, memory_limit, progress, show, tables)
    return model_of(artefact, threads, device)


def import_model(source: Any, **options: Any) -> tvm.IRModule:
    options = {key: value for key, value in options.items() if value is not None}
    allowed = {"signature", "tags", "shape", "inputs", "outputs", "step_limit"}
    importer: Callable[..., tvm.IRModule] = from_tensorflow
    if isinstance(source, tvm.IRModule):
        importer, allowed = lambda mod: mod, set()
    elif is_tflite_source(source):
        importer, allowed = from_tflite, {"signature", "shape", "step_limit"}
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
