"""From a module of operators to an artefact."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import tvm
from tvm.target import Target

from ..ir.values import constant_array
from ..limits import DEFAULT_MEMORY_LIMIT
from ..runtime.artefact import Artefact
from ..runtime.native import abi
from ..runtime.signature import Signature
from . import native, pipeline, targets, vm
from .model_interface import size_parameters, with_own_results, with_weights_apart
from .program import NeedsTheVm, Program, write_program

Progress = Callable[[str], None]


def build(
    mod: tvm.IRModule, signature: Signature, target: Target, memory_limit: int, progress: Progress
) -> Artefact:
    """One native program where that can be had, and else a library for TVM's VM."""
    progress("optimising")
    with target:
        optimized = pipeline.optimize()(mod)
    progress("writing kernels")
    with suppress(NeedsTheVm):
        program, weights = lower_to_program(optimized, signature, target, memory_limit)
        progress("generating code")
        library, runtime = native.libraries(program, signature, weights, target)
        return Artefact(signature, targets.platform_of(target), library, weights, runtime=runtime)
    lowered = lower_for_vm(optimized, signature, target, memory_limit)
    progress("generating code")
    executable = vm.generate(lowered.mod, target)
    platform = targets.vm_platform_of(target, lowered.host_inputs)
    kernels = targets.device_code(executable, target)
    return Artefact(signature, platform, vm.link(executable), lowered.weights, kernels)


def lower_to_program(
    optimized: tvm.IRModule,
    signature: Signature,
    target: Target,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> tuple[Program, list[np.ndarray]]:
    """The program and all its weights. Raises `NeedsTheVm`."""
    dtypes = {spec.dtype for spec in (*signature.used_inputs, *signature.outputs)}
    if not targets.has_runtime(target) or not dtypes.issubset(abi.TYPES):
        raise NeedsTheVm("the runtime library is not for this target or these types")
    mod, weights = with_weights_apart(optimized, signature.unused, all_floats=True)
    with target:
        mod = pipeline.write_kernels(memory_limit)(mod)
        specs = {spec.name: spec for spec in signature.inputs}
        program = write_program(mod, "main", memory_limit, specs, len(weights))
    return program, [*weights, *map(constant_array, program.constants)]


class Lowered(NamedTuple):
    mod: tvm.IRModule
    weights: list[np.ndarray]
    host_inputs: list[str]


def lower_for_vm(
    optimized: tvm.IRModule,
    signature: Signature,
    target: Target,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> Lowered:
    mod, weights = with_weights_apart(with_own_results(optimized), signature.unused)
    with target:
        mod = pipeline.write_kernels(memory_limit)(mod)
        host_inputs = size_parameters(mod["main"])
        return Lowered(pipeline.lower_calls(memory_limit)(mod), weights, host_inputs)
