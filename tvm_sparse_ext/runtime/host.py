"""What this machine's processor can run."""

import functools
import platform
from collections.abc import Iterable
from pathlib import Path

# Optional instructions that LLVM uses on its own, by its name and by Linux's.
_FLAGS = {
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


def architecture(name: str = platform.machine()) -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name.lower(), name.lower())


@functools.cache
def _host_flags() -> frozenset[str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    listed = next((line for line in lines if line.startswith(("flags", "Features"))), None)
    return frozenset(_FLAGS.values() if listed is None else listed.split())


def optional_features(features: Iterable[str]) -> list[str]:
    return sorted(_FLAGS.keys() & set(features))


def missing_features(features: Iterable[str]) -> list[str]:
    return [name for name in optional_features(features) if _FLAGS[name] not in _host_flags()]
