"""From a module of operators to an artefact."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tvm
from tvm.target import Target

from ..errors import UnsupportedOpError
from ..ir.targets import is_wasm, program_target
from ..ir.values import constant_array
from ..limits import DEFAULT_MEMORY_LIMIT
from ..runtime.artefact import Artefact
from ..runtime.native import abi
from ..runtime.signature import Signature
from . import model_interface, native, pipeline, targets, vm, wasm
from .program import NeedsTheVm, Program, write_program
from .weights import share

Show = Callable[[str, tvm.IRModule], None]
"""A function that is given the name of each phase, and the module after it."""


class Lowered(NamedTuple):
    """A module that is ready for the VM."""

    mod: tvm.IRModule
    weights: list[np.ndarray]
    host_inputs: list[str]


def _show_nothing(_phase: str, _mod: tvm.IRModule) -> None:
    pass


def build(
    mod: tvm.IRModule,
    signature: Signature,
    target: Target,
    memory_limit: int,
    progress: Callable[[str], None],
    show: Show | None = None,
    tables: str = "float32",
    earlier: Sequence[np.ndarray] = (),
) -> Artefact:
    """Builds one native program where that can be had, and else a library for TVM's VM. The
    artefact's weights start with the `earlier` ones, those of the model's other signatures."""
    show = show or _show_nothing
    show("imported", mod)
    progress("optimising")
    optimized = pipeline.optimize(target, tables)(mod)
    show("optimized", optimized)
    progress("writing kernels")
    try:
        program, own = lower_to_program(optimized, signature, target, memory_limit, show)
        progress("generating code")
        weights, platform = share(own, earlier), targets.platform_of(target)
        backend = wasm if is_wasm(target) else native
        library, runtime = backend.libraries(program, signature, weights, target)
        return Artefact(
            signature, platform, library, weights.arrays, runtime=runtime, uses=weights.uses
        )
    except NeedsTheVm as reason:
        if is_wasm(target):
            raise UnsupportedOpError(f"the model cannot be WebAssembly: {reason}") from None
    lowered = lower_for_vm(optimized, signature, target, memory_limit, show)
    progress("generating code")
    return vm_artefact(lowered, signature, target, earlier)


def vm_artefact(
    lowered: Lowered, signature: Signature, target: Target, earlier: Sequence[np.ndarray] = ()
) -> Artefact:
    executable = vm.generate(lowered.mod, target)
    platform = targets.vm_platform_of(target, lowered.host_inputs)
    kernels = vm.device_code(executable, target)
    arrays, uses = share(lowered.weights, earlier)
    return Artefact(signature, platform, vm.link(executable), arrays, kernels, uses=uses)


def lower_to_program(
    optimized: tvm.IRModule,
    signature: Signature,
    target: Target,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    show: Show = _show_nothing,
) -> tuple[Program, list[np.ndarray]]:
    """The program and all its weights. Raises `NeedsTheVm`."""
    dtypes = {spec.dtype for spec in (*signature.used_inputs, *signature.outputs)}
    if not targets.has_runtime(target) or not dtypes.issubset(abi.TYPES):
        raise NeedsTheVm("the runtime library is not for this target or these types")
    target = program_target(target)
    mod, weights = model_interface.for_program(
        pipeline.block_rows(target)(optimized), signature.unused
    )
    mod = pipeline.write_kernels(target, memory_limit)(mod)
    show("kernels", mod)
    specs = {spec.name: spec for spec in signature.inputs}
    program = write_program(mod, "main", target, memory_limit, specs, len(weights))
    show("program", program.module)
    return program, [*weights, *map(constant_array, program.constants)]


def lower_for_vm(
    optimized: tvm.IRModule,
    signature: Signature,
    target: Target,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    show: Show = _show_nothing,
) -> Lowered:
    mod, weights = model_interface.for_vm(optimized, signature.unused)
    mod = pipeline.write_kernels(target, memory_limit)(mod)
    show("kernels", mod)
    lowered = pipeline.lower_calls(target, memory_limit)(mod)
    show("program", lowered)
    return Lowered(lowered, weights, model_interface.size_parameters(mod["main"]))
