"""Compilation targets."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm.target import Target, codegen

from ..errors import Error
from ..ir.targets import is_wasm, target_architecture, target_triple
from ..runtime import cuda_driver, host
from ..runtime.host import Platform
from ..runtime.vm.tvm_runtime import tvm_version

OLDEST_GPU = "sm_75"
# What browsers have had since 2023. Relaxed SIMD would add FMA, but Safari and Node 20 lack it.
_WASM_FEATURES = "simd128", "bulk-memory", "nontrapping-fptoint", "sign-ext", "mutable-globals"
WASM = {
    "kind": "llvm",
    "mtriple": "wasm32-unknown-unknown",
    "mcpu": "mvp",
    "vector-width": 128,
    "mattr": [f"+{name}" for name in _WASM_FEATURES],
}


def host_target() -> Target:
    """This machine's CPU with its vector instructions. TVM's plain "llvm" has none."""
    options = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
    options["mtriple"] = codegen.llvm_get_system_triple()
    # A virtual machine may hide instructions that the CPU model has.
    hidden = host.missing_features(codegen.llvm_get_cpu_features(Target(options)))
    return Target({**options, "mattr": [f"-{name}" for name in hidden]} if hidden else options)


def resolve(target: Any) -> Target:
    if isinstance(target, str) and target == "llvm":
        return host_target()
    if isinstance(target, str) and target == "wasm":
        target = WASM
    elif isinstance(target, str) and target == "cuda":
        target = {"kind": "cuda", "arch": _local_architecture()}
    elif isinstance(target, str) and re.fullmatch(r"sm_\d+\w?", target):
        target = {"kind": "cuda", "arch": target}
    try:
        resolved = Target(target)
    except (ValueError, TypeError, RuntimeError, tvm.error.InternalError) as error:
        reason = str(error).strip().splitlines()[0]
        raise Error(f"{target!r} is not a TVM target: {reason}") from None
    if resolved.kind.name not in ("llvm", "cuda"):
        raise Error(f"the target must be llvm, cuda or wasm, not {resolved.kind.name}")
    if resolved.kind.name == "cuda" and resolved.host is None:
        return resolved.with_host(Target("llvm"))  # host code only launches, so any CPU will do
    return resolved


def _local_architecture() -> str:
    """The architecture of the local GPU, or else the oldest supported, whose code runs on later
    ones."""
    return cuda_driver.architecture() or OLDEST_GPU


def _system(target: Target) -> str:
    triple = target_triple(target)
    names = {"linux": "linux", "darwin": "darwin", "macos": "darwin", "windows": "win32"}
    return next((name for word, name in names.items() if word in triple), triple)


def runs_programs(target: Target) -> bool:
    """Whether a whole function can be one native program: its words must be addresses."""
    return target.kind.name == "llvm" and target_architecture(target) in ("x86_64", "aarch64")


def has_runtime(target: Target) -> bool:
    """Whether the runtime library can be built, and so an artefact needs nothing of TVM."""
    return is_wasm(target) or (runs_programs(target.host or target) and _system(target) == "linux")


def platform_of(target: Target) -> Platform:
    cpu = target.host or target
    return Platform(
        target=str(target),
        device="cuda" if target.kind.name == "cuda" else "cpu",
        architecture=host.architecture(target_architecture(cpu)),
        cpu_features=host.optional_features(map(str, codegen.llvm_get_cpu_features(cpu))),
        tvm_version=None,
        host_inputs=[],
        system=_system(cpu),
    )


def vm_platform_of(target: Target, host_inputs: Sequence[str]) -> Platform:
    return replace(platform_of(target), tvm_version=tvm_version(), host_inputs=list(host_inputs))
