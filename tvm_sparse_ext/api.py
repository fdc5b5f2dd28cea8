"""From a model in any form to a `Model`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from . import __version__
from .backend import targets
from .backend.build import Show, build
from .errors import Error, InvalidModelError
from .frontend.importers import from_tensorflow, from_tflite, is_tflite_source, signature_names
from .frontend.interface import tensor_spec
from .frontend.provenance import provenance_of
from .limits import DEFAULT_MEMORY_LIMIT
from .runtime.artefact import Artefact
from .runtime.loading import check_options, model_of
from .runtime.model import Model
from .runtime.signature import ATTRIBUTE, Signature
from .transform.narrow_tables import check_table_kind

ALL_SIGNATURES = "all"


def compile(
    source: Any,
    target: Any = "llvm",
    *,
    signature: str | Sequence[str] | None = None,
    tables: str = "float32",
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    threads: int | None = None,
    device: int = 0,
    progress: Callable[[str], None] = lambda stage: None,
    show: Show | None = None,
    **importer_options: Any,
) -> Model:
    """Compiles a TensorFlow model, a TFLite model or an IRModule with the tuned pipeline.

    `"llvm"` is this machine's CPU with its vector instructions, `"cuda"` its GPU, and `"wasm"`
    browsers and Node. A GPU architecture such as `"sm_90"`, or a full TVM target, cross-compiles.
    `signature` may be a list, or `"all"`. The model then calls the first, which for `"all"` is the
    default, and `model.signatures` has each.
    `tables` of `"float16"` or `"int8"` stores embedding tables so, which loses precision.
    The model refuses inputs that need a tensor of more than `memory_limit` bytes.
    `threads` and `device` are as for `load`. `progress` is called with the name of each stage, and
    `show` with that of each phase and the module after it. Other options go to the importer.
    """
    resolved = targets.resolve(target)
    check_table_kind(tables)
    check_options(threads, device, resolved.kind.name)
    built: list[Artefact] = []
    names = chosen_signatures(source, signature, importer_options.get("tags"))
    for name in names:
        with _naming(name if len(names) > 1 else None):
            progress("importing")
            mod = import_model(source, signature=name, **importer_options)
            earlier = built[-1].weights if built else []
            artefact = build(
                mod, signature_of(mod), resolved, memory_limit, progress, show, tables, earlier
            )
        imported = provenance_of(mod)
        options = imported.options | ({} if tables == "float32" else {"tables": tables})
        provenance = replace(imported, version=__version__, options=options)
        built.append(replace(artefact, provenance=provenance))
        del mod  # and with it the copies of weights that an earlier signature has
    first, *others = (replace(artefact, weights=built[-1].weights) for artefact in built)
    return model_of(replace(first, others=tuple(others)), threads, device)


def chosen_signatures(
    source: Any, signature: str | Sequence[str] | None, tags: Any
) -> Sequence[str | None]:
    """What the option `signature` means. None stands for the model's default."""
    names = [signature] if isinstance(signature, str | None) else list(dict.fromkeys(signature))
    if not names:
        raise InvalidModelError("signature= names no signature")
    if names == [ALL_SIGNATURES] and ALL_SIGNATURES not in (own := signature_names(source, tags)):
        return own or [None]
    return names


@contextmanager
def _naming(signature: str | None) -> Iterator[None]:
    """Makes an error say which of several signatures it is about."""
    try:
        yield
    except Error as error:
        if signature is None:
            raise
        raise type(error)(f"signature {signature!r}: {error}") from error


def import_model(source: Any, **options: Any) -> tvm.IRModule:
    options = {key: value for key, value in options.items() if value is not None}
    allowed = {"signature", "tags", "shape", "inputs", "outputs", "step_limit"}
    importer: Callable[..., tvm.IRModule] = from_tensorflow
    if isinstance(source, tvm.IRModule):
        importer, allowed = lambda mod: mod, set()
    elif is_tflite_source(source):
        importer, allowed = from_tflite, {"signature", "outputs", "shape", "step_limit"}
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
