"""What this machine can run."""

import functools
import os
import platform
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import InvalidModelError

# Optional instructions that LLVM uses on its own, by its name and by Linux's.
FLAGS = {
    **{name: name for name in "avx avx2 fma f16c bmi2 movbe popcnt ssse3 sse4a gfni".split()},
    **{f"avx512{name}": f"avx512{name}" for name in "f bw cd dq vl vbmi ifma".split()},
    **{
        f"avx512{name}": f"avx512_{name}"
        for name in "vnni bf16 fp16 vbmi2 bitalg vpopcntdq".split()
    },
    **{
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
    },
    **{"sve": "sve", "sve2": "sve2", "dotprod": "asimddp", "fullfp16": "asimdhp", "i8mm": "i8mm"},
}
FLAG_LINES = "flags", "Features"  # of /proc/cpuinfo


@dataclass(frozen=True)
class Platform:
    """What a library was built for."""

    target: str
    device: str
    architecture: str
    cpu_features: list[str]
    #: Only for a library that runs on TVM's VM.
    tvm_version: str | None
    #: Inputs that hold only sizes, and so stay on the host.
    host_inputs: list[str]
    #: As `sys.platform` names it. Format 1 does not say.
    system: str | None = None

    @property
    def is_wasm(self) -> bool:
        return self.architecture == "wasm32"


def core_count() -> int:
    """The cores that affinity leaves to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def architecture(name: str = platform.machine()) -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name.lower(), name.lower())


@functools.cache
def _host_flags() -> frozenset[str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    listed = next((line for line in lines if line.startswith(FLAG_LINES)), None)
    return frozenset(FLAGS.values() if listed is None else listed.split())


def optional_features(features: Iterable[str]) -> list[str]:
    return sorted(FLAGS.keys() & set(features))


def missing_features(features: Iterable[str]) -> list[str]:
    return [name for name in optional_features(features) if FLAGS[name] not in _host_flags()]


def check_platform(built: Platform, tvm_version: str | None = None) -> None:
    """Refuses a library that cannot run here."""
    if built.system not in (None, sys.platform):
        problem = f"{built.system}, and this machine is {sys.platform}"
    elif built.architecture != architecture():
        problem = f"{built.architecture}, and this machine is {architecture()}"
    elif missing := missing_features(built.cpu_features):
        problem = f"a CPU with {', '.join(missing)}, which this one lacks"
    elif str(built.tvm_version).split(".")[:2] != str(tvm_version).split(".")[:2]:
        problem = f"TVM {built.tvm_version}, and this is TVM {tvm_version}"
    else:
        return
    raise InvalidModelError(f"the model was compiled for {problem}; compile it again")
