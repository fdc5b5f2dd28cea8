"""The two kinds of TE stage that kernels are made of."""

from collections.abc import Callable, Sequence

from tvm import te, tirx, topi

from ...ir.scalars import Buffer, Dim, Expr, as_expr, tensor_buffer
from ...ir.targets import on_gpu
from .cpu import Cpu
from .gpu import Gpu
from .primitives import Primitives

Output = tuple[Sequence[Dim], str]
"""A shape and a dtype."""

TOKEN: Output = ([], "bool")
"""The output of a stage that only checks. Its value means nothing."""


def injective(name: str, shape: Sequence[Dim], element: Callable[..., Expr]) -> te.Tensor:
    """A stage that computes each element on its own, and so fuses with its neighbours."""
    dims = [as_expr(dim) for dim in shape]
    return te.compute(dims, lambda *i: element(*i), name=name, tag=topi.tag.INJECTIVE)


def primitives_for_target(node: str = "") -> Primitives:
    return (Gpu if on_gpu() else Cpu)(node)


def opaque(
    name: str,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[Output],
    body: Callable[..., None],
    node: str = "",
) -> list[te.Tensor]:
    """A stage that `body(primitives, *inputs, *outputs)` writes, for the current target."""

    def write(ins: list[Buffer], outs: list[Buffer]) -> tirx.Stmt:
        k = primitives_for_target(node)
        k.has_bfloat16 = any(str(buffer.dtype) == "bfloat16" for buffer in ins)
        body(k, *ins, *outs)
        return k.finish()

    out_buffers = [tensor_buffer(shape, dtype, name) for shape, dtype in outputs]
    results = te.extern(
        [list(buffer.shape) for buffer in out_buffers],
        list(inputs),
        write,
        name=name,
        in_buffers=[tensor_buffer(x.shape, str(x.dtype), x.op.name) for x in inputs],
        out_buffers=out_buffers,
    )
    return results if isinstance(results, list) else [results]
