"""Runs the conformance table and the workloads under Valgrind, and lists what kernels do wrong.

Slots would hide an overrun or a leak, so here each tensor has an allocation of its exact size.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from pack_bundle import Bundle

from tvm_sparse_ext.backend import cache
from tvm_sparse_ext.backend.program import frame, steps
from tvm_sparse_ext.backend.services import blocks, memory

TARGET = {"kind": "llvm", "mcpu": "x86-64-v3"}  # Valgrind has no AVX-512


class ExactBundle(Bundle):
    SHAPES = ("dynamic", "static")


def allocate_exactly():
    os.environ[cache.FOLDER_VARIABLE] = ""  # which knows the runtime library only by its source
    blocks.ALIGNMENT, memory.SLACK_SHIFT, blocks.MAPPED_BYTES = 1, 63, 2**62
    memory.KEPT_BYTES, memory.LEASED_BYTES = -1, -1
    memory.STACKED_SCRATCH = 0
    steps.FRAME_TENSOR_BYTES = -1
    frame.MemoryPlan.let_go = lambda _plan, _value: None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of cases and workloads")
    names = parser.parse_args().only
    allocate_exactly()
    with tempfile.TemporaryDirectory() as folder:
        bundle = ExactBundle(Path(folder), TARGET)
        bundle.add_checks(names)
        bundle.finish()
        options = ["--leak-check=full", "--show-leak-kinds=definite", "--error-limit=no"]
        options += ["--keep-debuginfo=yes", "--fair-sched=yes", "--log-file=valgrind.log"]
        settings = {"PYTHONMALLOC": "malloc"}
        command = ["valgrind", *options, sys.executable, "run_bundle.py", "--entries", "0"]
        status = subprocess.run(command, cwd=folder, env={**os.environ, **settings}).returncode
        reports = re.split(r"==\d+== \n", Path(folder, "valgrind.log").read_text())
    # Python and the dynamic loader have reports of their own.
    ours = [
        report
        for report in reports
        if re.search(r"kernel\.|tse[._]|model\.so|libtvm_sparse", report)
    ]
    print(*ours, f"{len(ours)} reports from generated code", sep="\n")
    return int(bool(status or ours))


if __name__ == "__main__":
    sys.exit(main())
