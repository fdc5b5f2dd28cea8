"""Compilation targets."""

import os
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tvm
from tvm.support import nvcc
from tvm.target import Target, codegen

from ..errors import Error
from ..ir.targets import target_architecture, target_triple
from ..runtime import host
from ..runtime.host import Platform
from ..runtime.vm.tvm_runtime import tvm_version

OLDEST_GPU = "sm_75"
_NO_FAST_MATH = "TVM_CUDA_NVCC_NO_FAST_MATH"  # or TVM gives nvcc --use_fast_math
_environment_lock = threading.RLock()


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
    if isinstance(target, str) and target == "cuda":
        target = {"kind": "cuda", "arch": _local_architecture()}
    elif isinstance(target, str) and re.fullmatch(r"sm_\d+\w?", target):
        target = {"kind": "cuda", "arch": target}
    try:
        resolved = Target(target)
    except (ValueError, TypeError, RuntimeError, tvm.error.InternalError) as error:
        reason = str(error).strip().splitlines()[0]
        raise Error(f"{target!r} is not a TVM target: {reason}") from None
    if resolved.kind.name not in ("llvm", "cuda"):
        raise Error(f"the target must be llvm or cuda, not {resolved.kind.name}")
    if resolved.kind.name == "cuda" and resolved.host is None:
        return resolved.with_host(Target("llvm"))  # host code only launches, so any CPU will do
    return resolved


def _local_architecture() -> str:
    """That of this machine's GPU, or else the oldest supported, whose code runs on later ones."""
    device = tvm.cuda()
    return f"sm_{device.compute_version.replace('.', '')}" if device.exist else OLDEST_GPU


@contextmanager
def environment_flag(name: str) -> Iterator[None]:
    """Sets a variable for a while. Some of TVM's switches can be reached in no other way."""
    # One at a time, or a thread that has finished would clear it under another.
    with _environment_lock:
        earlier, os.environ[name] = os.environ.get(name), "1"
        try:
            yield
        finally:
            if earlier is None:
                del os.environ[name]
            else:
                os.environ[name] = earlier


def device_code(executable: Any, target: Target) -> bytes:
    """The CUDA kernels of an executable, compiled for its GPU and as PTX for later ones."""
    modules = executable.mod._collect_from_import_tree(lambda module: module.kind == "cuda")
    if not modules:
        return b""
    if shutil.which("nvcc") is None:
        raise Error("compiling for cuda needs nvcc on the PATH")
    number = str(target.attrs["arch"]).removeprefix("sm_")
    codes = ["-gencode", f"arch=compute_{number},code=[sm_{number},compute_{number}]"]
    # Denormals are flushed as in TensorFlow. Warnings would bury an error.
    source, flags = modules[0].inspect_source(), ["--ftz=true", "--disable-warnings"]
    try:
        with target, environment_flag(_NO_FAST_MATH):
            return bytes(nvcc.compile_cuda(source, "fatbin", codes, flags, compiler="nvcc"))
    except RuntimeError as error:
        raise Error(
            f"nvcc failed: {str(error).rpartition('Compilation error:')[2].strip()}"
        ) from None


def _system(target: Target) -> str:
    triple = target_triple(target)
    names = {"linux": "linux", "darwin": "darwin", "macos": "darwin", "windows": "win32"}
    return next((name for word, name in names.items() if word in triple), triple)


def runs_programs(target: Target) -> bool:
    """Whether a whole function can be one native program: its words must be addresses."""
    return target.kind.name == "llvm" and target_architecture(target) in ("x86_64", "aarch64")


def has_runtime(target: Target) -> bool:
    """Whether the runtime library can be built, and so an artefact needs nothing of TVM."""
    return runs_programs(target) and _system(target) == "linux"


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
