"""What the current target is."""

import tvm


def on_gpu() -> bool:
    """Whether the current target is a GPU. As in TOPI, kernels are written for that target."""
    target = tvm.target.Target.current(allow_none=True)
    return target is not None and "gpu" in target.keys


def target_triple(target: tvm.target.Target | None = None) -> str:
    """The triple of a CPU target: by default of the current one, or else of this machine."""
    target = target or tvm.target.Target.current(allow_none=True)
    named = target is not None and target.attrs.get("mtriple")
    return str(named or tvm.target.codegen.llvm_get_system_triple())


def target_architecture(target: tvm.target.Target | None = None) -> str:
    return target_triple(target).partition("-")[0].replace("arm64", "aarch64")
