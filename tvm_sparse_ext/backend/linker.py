"""Links object code with the system's C compiler."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tvm.support import cc

from ..errors import Error
from ..runtime.artefact import ALIGNMENT


def command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or cc.get_cc() or "cc")


def link(objects: Iterable[bytes], exports: Sequence[str], options: Sequence[str]) -> bytes:
    """A shared library that keeps its symbols for profilers, but exports only `exports`."""
    with tempfile.TemporaryDirectory() as folder:
        names = []
        for number, code in enumerate(objects):
            names.append(f"{number}.o")
            Path(folder, names[-1]).write_bytes(code)
        Path(folder, "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};")
        flags = "-Wl,--version-script=exports,--as-needed,--strip-debug,--build-id,-z,noexecstack"
        try:
            subprocess.run(
                [*command(), "-shared", flags, *names, *options, "-o", "library.so"],
                cwd=folder,
                check=True,
                capture_output=True,
                text=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise link_error(getattr(error, "stderr", error)) from None
        library = Path(folder, "library.so").read_bytes()
    return library + bytes(-len(library) % ALIGNMENT)  # for the checksum that C computes


def link_error(cause: object) -> Error:
    return Error(f"cannot link the model; set CXX to a C or C++ compiler for the target: {cause}")
