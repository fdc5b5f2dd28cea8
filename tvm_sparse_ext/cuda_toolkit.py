"""NVIDIA's compiler, from the `PATH` or from the extra `cuda`."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from .errors import Error

INSTALL = "install the extra `cuda` of tvm-sparse-ext"


class Release(NamedTuple):
    banner: str
    #: The release as `CUDA_VERSION` has it, such as 12040 for 12.4.
    version: int


def nvcc_path() -> str:
    found = shutil.which("nvcc") or _packaged_nvcc()
    if found is None:
        raise Error(f"compiling for cuda needs nvcc: {INSTALL}, or put nvcc on the PATH")
    return found


def _packaged_nvcc() -> str | None:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return None
    return find_nvidia_binary_utility("nvcc")


def _run(nvcc: str, *arguments: str) -> str:
    finished = subprocess.run([nvcc, *arguments], capture_output=True, text=True, errors="replace")
    if finished.returncode:
        raise Error(f"nvcc failed: {(finished.stderr or finished.stdout).strip()}")
    return finished.stdout


def release() -> Release:
    return _release_of(nvcc_path())


@functools.cache
def _release_of(nvcc: str) -> Release:
    banner = _run(nvcc, "--version")
    major, minor = re.findall(r"release (\d+)\.(\d+)", banner)[0]
    return Release(banner, 1000 * int(major) + 10 * int(minor))


def compile_source(source: str, architecture: str) -> bytes:
    """A fat binary, with code for an architecture such as `sm_90` and PTX for later ones."""
    number = architecture.removeprefix("sm_")
    codes = "-gencode", f"arch=compute_{number},code=[sm_{number},compute_{number}]"
    # Denormals are flushed as in TensorFlow. Warnings would bury an error.
    flags = "--fatbin", "--ftz=true", "--disable-warnings"
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "kernels.cu"), Path(folder, "kernels.fatbin")
        text.write_text(source, "utf-8")
        _run(nvcc_path(), *flags, *codes, "-o", str(binary), str(text))
        return binary.read_bytes()
