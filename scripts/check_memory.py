"""Runs the conformance table and the workloads under Valgrind, and lists what kernels do wrong.

Pools would hide an overrun or a leak, so here each tensor has an allocation of its exact size.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tvm
import tvm_ffi
from pack_bundle import Bundle
from tvm import tirx

from tvm_sparse_ext import api
from tvm_sparse_ext.backend import targets
from tvm_sparse_ext.kernels.language.builder import ALLOCATE, FREE
from tvm_sparse_ext.runtime import artefact

TARGET = {"kind": "llvm", "mcpu": "x86-64-v3"}  # Valgrind has no AVX-512
RUN = """
import runpy, sys
from tvm_sparse_ext.runtime import tvm_runtime
tvm_runtime._POOLED_ALLOCATOR = 1  # the naive one
sys.argv[1:] = ["--entries", "0"]
runpy.run_path("run_bundle.py", run_name="__main__")
"""


def unpooled(call):
    name = getattr(call.args[0], "value", None) if call.args else None
    if not isinstance(name, str) or name not in (ALLOCATE, FREE):
        return call
    kind, function = ("handle", "malloc") if name == ALLOCATE else ("void", "free")
    return tirx.call_extern(kind, function, call.args[3])


class ExactBundle(Bundle):
    SHAPES = ("dynamic", "static")

    def save_model(self, mod, path):
        target = targets.resolve(self.target)
        with tvm.transform.PassContext(disabled_pass=["BoundAllocations"]):
            lowered = api.lower(mod, target)
        for name, function in lowered.mod.functions_items():
            if isinstance(function, tirx.PrimFunc):
                body = tvm_ffi.structural_map(function.body, (tvm.ir.Call, unpooled))
                lowered.mod[name] = function.with_body(body)
        library = api.link(api.generate(lowered.mod, target))
        parts = lowered.signature, targets.platform_of(target), library, lowered.weights
        artefact.save(artefact.Artefact(*parts), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of cases and workloads")
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        ExactBundle(Path(folder), TARGET).add_checks(names)
        options = ["--leak-check=full", "--show-leak-kinds=definite", "--error-limit=no"]
        options += ["--keep-debuginfo=yes", "--fair-sched=yes", "--log-file=valgrind.log"]
        settings = {"PYTHONMALLOC": "malloc", "TVM_THREAD_POOL_SPIN_COUNT": "0"}
        command = ["valgrind", *options, sys.executable, "-c", RUN]
        status = subprocess.run(command, cwd=folder, env={**os.environ, **settings}).returncode
        reports = re.split(r"==\d+== \n", Path(folder, "valgrind.log").read_text())
    # Python and the dynamic loader have reports of their own.
    ours = [report for report in reports if re.search(r"model\.so|IRModule\.CodeGenLLVM", report)]
    print(*ours, f"{len(ours)} reports from kernels", sep="\n")
    return int(bool(status or ours))


if __name__ == "__main__":
    sys.exit(main())
