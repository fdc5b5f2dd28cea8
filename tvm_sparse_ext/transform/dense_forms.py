"""Emits dense operators in their simplest form, and each value once."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from .. import op
from ..ir.bindings import callee_name
from ..ir.scalars import Dim, Expr, dtype_of, is_float, product, same, same_shape, simplify, static
from ..ir.values import (
    attributes_of,
    constant,
    constant_array,
    is_constant,
    known_shape,
    shape_expr,
    shape_of,
)
from ..op.indexing import BROADCAST
from ..op.matmul import MATMUL
from . import matching
from .layouts import Layout, layout_of, order_of
from .rewriting import Block

_COPIED_ELEMENTS = 1 << 16
_COMPARED_BYTES = 256  # smaller constants are the same if their contents are


class Forms:
    """Emits dense operators into a block. Each method gives a variable, and all but `emit` take
    operands whose sizes have names."""

    def __init__(self, block: Block) -> None:
        self.block, self._bb = block, relax.BlockBuilder()
        self._known: dict[Hashable, Expr] = {}

    def emit(self, call: Expr) -> Expr:
        call = self._bb.normalize(call)
        if (simpler := self.simpler(call)) is not None:
            return simpler
        return self._emit_once(call)

    def _emit_once(self, call: Expr) -> Expr:
        if (key := self._key(call)) not in self._known:
            self._known[key] = self.block.emit(call)
        return self._known[key]

    def first_of(self, binding: relax.VarBinding) -> Expr:
        """The variable that first had this binding's value, which may be its own."""
        return self._known.setdefault(self._key(binding.value), binding.var)

    def simpler(self, call: relax.Call) -> Expr | None:
        rule = _elementwise if matching.is_elementwise(call) else _RULES.get(callee_name(call))
        tensors = [x for x in (call, *call.args) if isinstance(x.ty, relax.TensorType)]
        return rule(self, call) if rule and all(map(has_named_sizes, tensors)) else None

    def reshape(self, x: Expr, shape: Sequence[Dim]) -> Expr:
        if same_shape(shape_of(x), shape):
            return x
        return self.emit(relax.op.reshape(x, shape_expr(list(map(simplify, shape)))))

    def transpose(self, x: Expr, order: Sequence[int]) -> Expr:
        return self.emit(relax.op.permute_dims(x, list(order)))

    def flip(self, matrices: Expr) -> Expr:
        *batch, rows, columns = range(matrices.ty.ndim)
        return self.transpose(matrices, [*batch, columns, rows])

    def with_unit_axis(self, x: Expr, axis: int) -> Expr:
        shape = shape_of(x)
        return self.reshape(x, [*shape[:axis], 1, *shape[axis:]])

    def window(self, x: Expr, begin: Sequence[Dim], shape: Sequence[Dim]) -> Expr:
        return self.emit(op.window(x, begin, list(map(simplify, shape)), [1] * len(shape)))

    def broadcast(self, x: Expr, shape: Sequence[Dim]) -> Expr:
        return self.emit(op.broadcast(x, shape))

    def sum_of_products(self, left: Expr, right: Expr, axis: int) -> Expr:
        terms = self.emit(relax.op.multiply(left, right))
        return self.emit(op.reduce(terms, combiner="sum", axes=[axis % terms.ty.ndim]))

    def arranged(self, layout: Layout, shape: Sequence[Dim]) -> Expr:
        layout = layout.merged()
        if layout.is_plain:
            return self.reshape(layout.source, shape)
        stored = self.reshape(layout.source, [part.size for part in layout.stored])
        call = self._bb.normalize(
            relax.op.permute_dims(stored, list(map(layout.stored.index, layout.parts)))
        )
        # Not through `emit`, which may come here again if the source is a reshape.
        return self.reshape(self._emit_once(call), shape)

    def _key(self, value: Expr) -> Hashable:
        """A key that is equal for equal values. It leaves out the node, since the first would be
        the one to fail."""
        if tvm.ir.is_prim_expr(value) or isinstance(value, relax.ShapeExpr):
            return tvm_ffi.StructuralKey(value)
        if isinstance(value, relax.Tuple):
            return tuple(map(self._key, value.fields))
        if isinstance(value, relax.TupleGetItem):
            return self._key(value.tuple_value), value.index
        if isinstance(value, relax.Call):
            own = {name: repr(x) for name, x in attributes_of(value).items() if name != "node"}
            is_stock = value.attrs is not None and not isinstance(value.attrs, tvm.ir.DictAttrs)
            attributes = tvm_ffi.StructuralKey(value.attrs) if is_stock else frozenset(own.items())
            return callee_name(value), attributes, *map(self._key, value.args)
        value = self.block.unaliased(value)
        if is_constant(value) and product(shape_of(value)) * 8 <= _COMPARED_BYTES:
            return dtype_of(value), tuple(shape_of(value)), constant_array(value).tobytes()
        return "variable", hash(value)


def has_named_sizes(tensor: Expr) -> bool:
    """Whether all the sizes have names, and none is a static zero, which TVM mistakes."""
    shape = known_shape(tensor.ty) if isinstance(tensor.ty, relax.TensorType) else None
    return shape is not None and 0 not in map(static, shape)


def _small_array(forms: Forms, x: Expr) -> np.ndarray | None:
    """A constant that may be copied outside the budget of `FoldConstants`."""
    source = forms.block.unaliased(x)
    is_small = is_constant(source) and product(shape_of(source)) <= _COPIED_ELEMENTS
    return constant_array(source) if is_small else None


def _fill_of(forms: Forms, x: Expr) -> Expr | None:
    """The scalar that `x` is a broadcast of."""
    call = forms.block.maker(x, BROADCAST)
    return call.args[0] if call is not None and call.args[0].ty.ndim == 0 else None


def _reshape(forms: Forms, call: relax.Call) -> Expr | None:
    x, shape = call.args[0], shape_of(call)
    if same_shape(shape_of(x), shape):
        return x
    if (array := _small_array(forms, x)) is not None:
        return constant(array.reshape(shape))
    if (inner := forms.block.maker(x, "reshape")) is not None and has_named_sizes(inner.args[0]):
        return forms.reshape(inner.args[0], shape)
    fill = _fill_of(forms, x)
    return None if fill is None else forms.broadcast(fill, shape)


def _transpose(forms: Forms, call: relax.Call) -> Expr | None:
    x, order = call.args[0], order_of(call)
    if (array := _small_array(forms, x)) is not None:
        return constant(array.transpose(order))
    if Layout.plain(x).transposed(order).is_plain:
        return forms.reshape(x, shape_of(call))
    if (layout := layout_of(forms.block, x).transposed(order)).transposes > 1:
        return forms.arranged(layout, shape_of(call))
    matmul, rank = forms.block.maker(x, MATMUL), len(order)
    is_flip = order == [*range(rank - 2), rank - 1, rank - 2]
    if matmul is not None and is_flip and forms.block.is_used_once(x):
        if all(operand.ty.ndim == rank > 2 for operand in matmul.args):
            return forms.emit(op.matmul(*map(forms.flip, reversed(matmul.args))))
    return None


def _broadcast(forms: Forms, call: relax.Call) -> Expr | None:
    x, shape = call.args[0], shape_of(call)
    if same_shape(shape_of(x), shape):
        return x
    inner = forms.block.maker(x, BROADCAST)
    return None if inner is None else forms.broadcast(inner.args[0], shape)


def _window(forms: Forms, call: relax.Call) -> Expr | None:
    x, shape = call.args[0], shape_of(call)
    if (fill := _fill_of(forms, x)) is not None:
        return forms.broadcast(fill, shape)
    is_whole = set(attributes_of(call)["strides"]) <= {1} and same_shape(shape_of(x), shape)
    return x if is_whole else None


def _elementwise(forms: Forms, call: relax.Call) -> Expr | None:
    """Leaves to the operator the broadcasts that it does itself."""

    def narrowed(x: Expr) -> Expr:
        if (wide := forms.block.maker(x, BROADCAST)) is None or not has_named_sizes(wide.args[0]):
            return x
        own = shape_of(wide.args[0])
        pairs = zip(own, shape_of(x)[x.ty.ndim - len(own) :], strict=True)
        needed = [1 if static(size) == 1 else stretched for size, stretched in pairs]
        return x if same_shape(needed, shape_of(x)) else forms.broadcast(wide.args[0], needed)

    operands = list(map(narrowed, call.args))
    if all(new.same_as(old) for new, old in zip(operands, call.args, strict=True)):
        return None
    return forms.broadcast(forms.emit(relax.Call(call.op, operands, call.attrs)), shape_of(call))


def _matmul(forms: Forms, call: relax.Call) -> Expr | None:
    left, right = call.args
    if min(left.ty.ndim, right.ty.ndim) < 2 or not same(shape_of(left)[-1], shape_of(right)[-2]):
        return None
    if right.ty.ndim > 2:
        return _batched_matmul(forms, call)
    if is_constant(forms.block.origin(left)) and left.ty.ndim == 2:
        if static(shape_of(right)[1]) is None:  # the batch is along the columns
            return forms.flip(forms.emit(op.matmul(forms.flip(right), forms.flip(left))))
    # Without the reshapes around it, which Keras's Dense has, its neighbours fuse.
    if (flat := forms.block.maker(left, "reshape")) is None or not has_named_sizes(flat.args[0]):
        return None
    rows = flat.args[0]
    if rows.ty.ndim < 2 or not same(shape_of(rows)[-1], shape_of(left)[-1]):
        return None
    return forms.reshape(forms.emit(op.matmul(rows, right)), shape_of(call))


def _batched_matmul(forms: Forms, call: relax.Call) -> Expr | None:
    left, right = call.args
    (*batch, rows, columns), depth = shape_of(call), shape_of(left)[-1]
    if not is_float(dtype_of(call)):
        return None
    if not all(same_shape(shape_of(x)[:-2], batch) for x in call.args):
        return None
    if static(depth) == 1:
        return forms.emit(relax.op.multiply(left, right))
    if static(columns) == 1 and static(depth):
        return forms.reshape(forms.sum_of_products(left, forms.flip(right), -1), shape_of(call))
    if static(rows) == 1 and static(depth):
        return forms.reshape(forms.sum_of_products(forms.flip(left), right, -2), shape_of(call))
    # Heads that were moved into the batch get an axis again, so the product can read them in place.
    for operand in call.args:
        axes = layout_of(forms.block, operand).merged().axes[:-2]
        if any(len(axis) > 1 for axis in axes):
            sizes = [part.size for axis in axes for part in axis]
            split = (forms.reshape(x, [*sizes, *shape_of(x)[-2:]]) for x in call.args)
            return forms.reshape(forms.emit(op.matmul(*split)), shape_of(call))
    return None


_RULES: dict[str, Callable[[Forms, relax.Call], Expr | None]] = {
    "relax.reshape": _reshape,
    "relax.permute_dims": _transpose,
    "relax.sparse.broadcast": _broadcast,
    "relax.sparse.window": _window,
    "relax.sparse.matmul": _matmul,
}
