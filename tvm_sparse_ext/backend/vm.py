"""The library of an artefact that runs on TVM's VM."""

import os
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from .. import cuda_toolkit
from ..errors import UnsupportedOpError
from ..ir.bindings import packed_functions
from .codegen import NEEDLESS_PASSES, keeping_cuda_source, source_of
from .linker import link_error


def generate(mod: tvm.IRModule, target: Target) -> Any:
    """The executable for a module that has been through the whole pipeline."""
    if callbacks := sorted(name for name in packed_functions(mod) if name.startswith("relax.run.")):
        raise UnsupportedOpError(f"the model needs Python at run time, for {', '.join(callbacks)}")
    with keeping_cuda_source(), tvm.transform.PassContext(disabled_pass=NEEDLESS_PASSES):
        return relax.build(mod, target, relax_pipeline=None)


def device_code(executable: Any, target: Target) -> bytes:
    """The CUDA kernels of an executable, compiled."""
    modules = executable.mod._collect_from_import_tree(lambda module: module.kind == "cuda")
    if not modules:
        return b""
    return cuda_toolkit.compile_source(source_of(modules[0]), str(target.attrs["arch"]))


def link(executable: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        try:
            executable.export_library(os.fspath(path))
        except (RuntimeError, ValueError, OSError) as error:
            raise link_error(error) from None
        return path.read_bytes()
