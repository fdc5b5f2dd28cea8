"""The two libraries of a native artefact: the model's own, and the runtime that runs any model."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tvm
from tvm.target import Target

from .. import cuda_toolkit
from ..ir.targets import target_architecture
from ..runtime import artefact, host
from ..runtime.native import abi
from ..runtime.signature import Signature
from . import cache, codegen, gpu_code, linker
from .code import module_of
from .description import describe_model
from .program import Program
from .python_entry.call import python_entry
from .python_entry.outputs import CAPSULE_READER, free_capsule
from .python_entry.sharing import widen_share
from .services import blocks, c_interface, models, opening, pool
from .services.gpu import driver, results, stream
from .services.gpu.device import share_device, use_device
from .services.gpu.tensor_entry import tensor_entry
from .services.records import CURRENT
from .weights import Weights

_EXPORTED = (
    opening.open,
    opening.open_signature,
    models.close,
    c_interface.run,
    c_interface.free_outputs,
    c_interface.free_error,
    c_interface.input_count,
    c_interface.input,
    c_interface.output_count,
    c_interface.output,
    c_interface.threads,
    c_interface.type_name,
    models.adopt,
    python_entry,
    use_device,
    share_device,
    tensor_entry,
)
_CALLED_BACK = (
    *models.HOOKS,
    *stream.HOOKS,
    results.delete_result,
    pool.worker,
    pool.prepare_pool,
    pool.reset_pool,
    free_capsule,
    widen_share,
)
_VARIABLES = (
    CURRENT,
    pool.POOL,
    models.ONCE,
    CAPSULE_READER,
    blocks.SPARES,
    driver.FUNCTIONS,
    results.SPARES,
)


def _baseline(architecture: str) -> Target:
    """The target for any processor of the architecture, since this code is what refuses one that is
    too old."""
    cpu = "x86-64" if architecture == "x86_64" else "generic"
    return Target({"kind": "llvm", "mtriple": f"{architecture}-unknown-linux-gnu", "mcpu": cpu})


def runtime_objects(architecture: str) -> list[bytes]:
    routines = (*_EXPORTED, *_CALLED_BACK)
    definitions = [*(r.c_function() for r in routines), *(v.definition() for v in _VARIABLES)]
    with _baseline(architecture) as target:
        code = codegen.routine_code(module_of([], routines), target)
        return [code, codegen.llvm_code("\n".join(definitions), target)]


@functools.cache
def runtime_library(architecture: str, link_command: tuple[str, ...]) -> bytes:
    """`libtvm_sparse.so`. It is never unloaded, since the pool's threads live in it."""

    def generate() -> bytes:
        options = [f"-Wl,-soname,{artefact.C_LIBRARY},-z,nodelete,-z,defs", "-pthread", "-ldl"]
        return linker.link(runtime_objects(architecture), [r.c_name for r in _EXPORTED], options)

    return cache.cached(["runtime", architecture, *link_command], generate)


def model_units(
    program: Program, signature: Signature, weights: Weights, target: Target
) -> dict[str, Callable[[], bytes]]:
    """What generates each object of a model's library, by a key that says what that holds."""
    units: dict[str, Callable[[], bytes]] = {}
    if target.kind.name == "cuda":
        toolkit = cuda_toolkit.release()
        key = cache.key_of([toolkit.banner, *(kernel.symbol for kernel in program.kernels)])
        units[key] = functools.partial(gpu_code.kernel_code, program.kernels, target)
        description = describe_model(program, signature, weights, toolkit.version)
    else:
        for kernel in program.kernels:
            generate = functools.partial(codegen.kernel_code, kernel, target)
            units[f"{kernel.name} {kernel.digest}"] = generate
        description = describe_model(program, signature, weights)
    steps, cpu = program.module, target.host or target
    units[cache.key_of([tvm.ir.save_json(steps)])] = lambda: codegen.routine_code(steps, cpu)
    baseline = _baseline(target_architecture(target))
    units[cache.key_of([description])] = lambda: codegen.llvm_code(description, baseline)
    return units


def libraries(
    program: Program, signature: Signature, weights: Weights, target: Target
) -> tuple[bytes, bytes]:
    """The model's library, which holds none of its weights, and the runtime's."""
    units, command = model_units(program, signature, weights, target), tuple(linker.command())
    # TVM lets go of the GIL while it compiles.
    with ThreadPoolExecutor(host.core_count()) as workers:
        runtime = workers.submit(runtime_library, target_architecture(target), command)

        def generate() -> bytes:
            objects = workers.map(lambda key: cache.cached([str(target), key], units[key]), units)
            library = linker.link(objects, [abi.DESCRIPTION], ["-lm"])
            cache.trim()
            return library

        return cache.cached([str(target), *command, *units], generate), runtime.result()
