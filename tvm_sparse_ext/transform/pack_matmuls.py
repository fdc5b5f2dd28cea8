"""Gives matrix products a kernel that suits the target."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..ir.scalars import Dim, Expr, dtype_of, product, same, same_shape, static
from ..ir.values import attributes_of, constant, constant_array, is_constant, shape_expr, shape_of
from ..kernels.dense.products import ACTIVATIONS
from ..op.definition import find_operator
from ..op.matmul import PACK_PANELS, PACKED_MATMUL, tuned_product
from . import matching
from .layouts import order_of
from .rewriting import Block, block_pass

_MILD = 1 << 10


def PackMatmuls() -> tvm.transform.Pass:
    """Packs the right operand for the current target, and folds in a transpose of the left one,
    a bias, a constant scale and the activation.

    Before::

        y = relu(matmul(x, w) + b)

    After, where `FoldConstants` then packs constant weights once::

        y = packed_matmul(x, pack_panels(w, width=64), 256, b, activation="relu")
    """

    def rewrite(block: Block) -> None:
        block.apply(_pack, _skip_patches, _read_transposed, _fold_neighbours)

    return block_pass("PackMatmuls", rewrite)


def _pack(block: Block, value: Expr) -> Expr | None:
    call = matching.matmul(block, value)
    return None if call is None else tuned_product(block.emit, call)


def _skip_patches(block: Block, value: Expr) -> Expr | None:
    """Reads the input of a convolution in place. Along one axis and without dilation, each patch is
    a stretch of the image."""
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


def _read_transposed(block: Block, value: Expr) -> Expr | None:
    is_plain = PACKED_MATMUL.matches(value) and "order" not in attributes_of(value)
    transpose = block.maker(value.args[0], "permute_dims") if is_plain else None
    if transpose is None:
        return None
    options: dict[str, Any] = attributes_of(value) | {"order": order_of(transpose)}
    return op.packed_matmul(transpose.args[0], *value.args[1:], **options)


def _open_product(block: Block, value: Expr) -> relax.Call | None:
    """The product that `value` is in some shape, if it has no other reader and no activation."""
    while block.is_used_once(value) and (call := block.maker(value)) is not None:
        if PACKED_MATMUL.matches(call):
            return None if "activation" in attributes_of(call) else call
        if block.call(call, "reshape") is None:
            break
        value = call.args[0]
    return None


def _along_columns(operand: Expr, shape: Sequence[Dim], columns: Dim) -> bool:
    """Whether an operand that broadcasts to `shape` has one element for each of the columns."""
    own = list(itertools.dropwhile(lambda size: static(size) == 1, shape_of(operand)))
    return same(product(own), columns) and same_shape(own, shape[len(shape) - len(own) :])


def _with_shape_of(block: Block, value: Expr, made: relax.Call) -> Expr:
    result = block.emit(made)
    is_same = same_shape(shape_of(result), shape_of(value))
    return result if is_same else relax.op.reshape(result, shape_expr(shape_of(value)))


def _finite_array(block: Block, value: Expr) -> np.ndarray | None:
    array = constant_array(block.origin(value)) if is_constant(block.origin(value)) else None
    return array if array is not None and np.isfinite(array).all() else None


def _fold_neighbours(block: Block, value: Expr) -> Expr | None:
    if not matching.is_elementwise(value):
        return None
    name = matching.name_of(value)
    if name in ACTIVATIONS and dtype_of(value) == "float32":
        if (call := _open_product(block, value.args[0])) is not None:
            made = op.packed_matmul(*call.args, activation=name, **attributes_of(call))
            return _with_shape_of(block, value, made)
    if name not in ("add", "multiply"):
        return None
    for first, other in (value.args, value.args[::-1]):
        call = _open_product(block, first)
        if call is not None and same_shape(shape_of(value), shape_of(first)):
            fold = _fold_bias if name == "add" else _fold_scale
            if (made := fold(block, call, other, shape_of(value))) is not None:
                return _with_shape_of(block, value, made)
    return None


def _fold_bias(block: Block, call: relax.Call, bias: Expr, shape: list[Dim]) -> relax.Call | None:
    left, panels, columns, *earlier = call.args
    if not _along_columns(bias, shape, columns):
        return None
    if earlier:
        first, second = (_finite_array(block, x) for x in (*earlier, bias))
        if first is None or second is None or not _is_mild(first) or not _is_mild(second):
            return None
        bias = constant(first + second.ravel())
    elif is_constant(block.origin(bias)):
        bias = constant(constant_array(block.origin(bias)).ravel())
    elif bias.ty.ndim != 1:
        bias = block.emit(relax.op.reshape(bias, shape_expr([columns])))
    return op.packed_matmul(left, panels, columns, bias, **attributes_of(call))


def _is_mild(numbers: np.ndarray) -> bool:
    """Whether the numbers are small enough that applying them earlier overflows nothing."""
    return bool(np.all(np.abs(numbers) < _MILD))


def _fold_scale(block: Block, call: relax.Call, scale: Expr, shape: list[Dim]) -> relax.Call | None:
    """Folds a constant scale, such as that of a batch normalisation, into the weights and the
    bias."""
    left, panels, columns, *bias = call.args
    packing, factors = block.maker(panels, PACK_PANELS), _finite_array(block, scale)
    if (
        packing is None
        or factors is None
        or not (factors.all() and _is_mild(factors) and _is_mild(1 / factors))
    ):
        return None
    if factors.size != 1 and not _along_columns(scale, shape, columns):
        return None
    scaled = []
    for operand in (packing.args[0], *bias):
        if (array := _finite_array(block, operand)) is None or not _is_mild(array):
            return None
        scaled.append(constant(array * factors.ravel()))
    panels = block.emit(op.pack_panels(scaled[0], **attributes_of(packing)))
    return op.packed_matmul(left, panels, columns, *scaled[1:], **attributes_of(call))
