"""Compilation targets."""

from typing import Any

import tvm
from tvm.target import Target, codegen

from .errors import Error
from .runtime import host
from .runtime.artefact import Platform
from .runtime.tvm_runtime import tvm_version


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
    try:
        resolved = Target(target)
    except (ValueError, TypeError, RuntimeError, tvm.error.InternalError) as error:
        reason = str(error).strip().splitlines()[0]
        raise Error(f"{target!r} is not a TVM target: {reason}") from None
    if resolved.kind.name != "llvm":
        raise Error(f"the target must be llvm, not {resolved.kind.name}")
    return resolved


def platform_of(target: Target) -> Platform:
    cpu = target.host or target
    triple = cpu.attrs.get("mtriple") or codegen.llvm_get_system_triple()
    features = host.optional_features(map(str, codegen.llvm_get_cpu_features(cpu)))
    return Platform(
        str(target), "cpu", host.architecture(triple.split("-")[0]), features, tvm_version()
    )
