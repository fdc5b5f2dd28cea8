"""The library of an artefact that runs on TVM's VM."""

import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ..errors import UnsupportedOpError
from ..ir.bindings import packed_functions
from . import targets
from .codegen import NEEDLESS_PASSES
from .linker import link_error

_KEEP_CUDA_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"


def generate(mod: tvm.IRModule, target: Target) -> Any:
    """The executable for a module that has been through the whole pipeline."""
    if callbacks := sorted(name for name in packed_functions(mod) if name.startswith("relax.run.")):
        raise UnsupportedOpError(f"the model needs Python at run time, for {', '.join(callbacks)}")
    # With a driver present TVM would compile the CUDA source its own way, and without one not.
    is_cuda = target.kind.name == "cuda"
    keep_source = targets.environment_flag(_KEEP_CUDA_SOURCE) if is_cuda else nullcontext()
    with keep_source, tvm.transform.PassContext(disabled_pass=NEEDLESS_PASSES):
        return relax.build(mod, target, relax_pipeline=None)


def link(executable: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        try:
            executable.export_library(os.fspath(path))
        except (RuntimeError, ValueError, OSError) as error:
            raise link_error(error) from None
        return path.read_bytes()
