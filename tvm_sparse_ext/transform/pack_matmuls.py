"""Gives matrix products a kernel that runs near the CPU's peak."""

import tvm
from tvm import relax

from .. import op
from ..ir.scalars import Expr, dtype_of, product, same, same_shape, static
from ..ir.targets import on_gpu
from ..ir.values import attributes_of, shape_expr, shape_of
from ..kernels.dense.matmul import ACTIVATIONS
from ..op.definition import find_operator
from ..op.matmul import PACKED_MATMUL, cpu_product
from . import matching
from .rewriting import Block, block_pass


def PackMatmuls() -> tvm.transform.Pass:
    """Packs the right operand for the current target, and folds in the bias and the activation.

    Before::

        y = relu(matmul(x, w) + b)

    After, where `FoldConstants` then packs constant weights once::

        y = packed_matmul(x, pack_panels(w, width=64), 256, b, activation="relu")
    """

    def rewrite(block: Block) -> None:
        if not on_gpu():
            block.apply(_pack, _skip_patches, _fold_bias, _fold_activation)

    return block_pass("PackMatmuls", rewrite)


def _pack(block: Block, value: Expr) -> Expr | None:
    call = matching.matmul(block, value)
    return None if call is None else cpu_product(block.emit, call)


def _skip_patches(block: Block, value: Expr) -> Expr | None:
    """Along one axis and without dilation, each patch is a stretch of the image."""
    flat = block.call(value.args[0], "reshape") if PACKED_MATMUL.matches(value) else None
    cut = None if flat is None else block.call(flat.args[0], find_operator("patches"))
    if (
        cut is None
        or len(value.args) > 3
        or "activation" in attributes_of(value)
        or value.args[1].ty.ndim != 3
    ):
        return None
    (batch, height, width, channels), options = shape_of(cut.args[0]), attributes_of(cut)
    is_line = options["window"][0] == options["dilations"][1] == 1 and same(height, cut.args[1])
    if (
        not is_line
        or options["strides"][0] != 1
        or not same(shape_of(flat)[-1], options["window"][1] * channels)
        or static(channels) is None
    ):
        return None
    lines = block.emit(
        relax.op.reshape(cut.args[0], shape_expr([batch * height, width * channels]))
    )
    sums = op.sliding_matmul(
        lines, *value.args[1:3], cut.args[2], stride=options["strides"][1] * channels
    )
    return relax.op.reshape(block.emit(sums), shape_expr(shape_of(value)))


def _open_product(block: Block, value: Expr) -> relax.Call | None:
    """The product that makes `value`, if nothing else reads it and it has no activation yet."""
    call = block.call(value, PACKED_MATMUL)
    is_open = call is not None and "activation" not in attributes_of(call)
    return call if is_open and block.is_used_once(value) else None


def _fold_bias(block: Block, value: Expr) -> Expr | None:
    add = block.call(value, "add")
    for first, bias in (add.args, add.args[::-1]) if add is not None else ():
        call = _open_product(block, first)
        if call is None or len(call.args) > 3 or not same_shape(shape_of(value), shape_of(first)):
            continue
        columns, shape = call.args[2], shape_of(bias)
        if shape and same(shape[-1], columns) and static(product(shape[:-1])) == 1:
            vector = (
                bias
                if len(shape) == 1
                else block.emit(relax.op.reshape(bias, shape_expr([columns])))
            )
            return op.packed_matmul(call.args[0], call.args[1], columns, vector)
    return None


def _fold_activation(block: Block, value: Expr) -> Expr | None:
    if not matching.is_elementwise(value) or dtype_of(value) != "float32":
        return None
    name = attributes_of(value).get("function") or value.op.name.rpartition(".")[2]
    call = _open_product(block, value.args[0]) if name in ACTIVATIONS else None
    return None if call is None else op.packed_matmul(*call.args, activation=name)
