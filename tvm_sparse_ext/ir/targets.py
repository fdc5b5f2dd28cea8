"""What the current target is."""

import tvm

_PROGRAM = "tse_program"


def on_gpu() -> bool:
    """Whether the current target is a GPU. As in TOPI, kernels are written for that target."""
    target = tvm.target.Target.current(allow_none=True)
    return target is not None and "gpu" in target.keys


def target_triple(target: tvm.target.Target | None = None) -> str:
    """The triple of a target's CPU: by default of the current one, or else of this machine."""
    target = target or tvm.target.Target.current(allow_none=True)
    named = target is not None and (target.host or target).attrs.get("mtriple")
    return str(named or tvm.target.codegen.llvm_get_system_triple())


def target_architecture(target: tvm.target.Target | None = None) -> str:
    return target_triple(target).partition("-")[0].replace("arm64", "aarch64")


def program_target(target: tvm.target.Target) -> tvm.target.Target:
    """The target for kernels that a native program calls, and not TVM's VM."""
    if "gpu" not in target.keys:
        return target
    return tvm.target.Target({**target.export(), "keys": [*target.keys, _PROGRAM]})


def in_gpu_program() -> bool:
    """Whether the current target is a GPU's `program_target`."""
    return on_gpu() and _PROGRAM in tvm.target.Target.current().keys


def is_wasm(target: tvm.target.Target | None = None) -> bool:
    return target_architecture(target) == "wasm32"
