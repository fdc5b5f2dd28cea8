"""Which operators treat the rows of a batch independently, and where those rows then lie."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tvm import relax

from ..ir.bindings import callee_name
from ..ir.factors import factors_of, quotient
from ..ir.scalars import Dim, Expr, product, same, simplify, static, symbols_in
from ..ir.values import attributes_of, known_shape, shape_of
from ..op.indexing import BROADCAST, TILE, WINDOW
from . import matching
from .layouts import order_of


class Rows(NamedTuple):
    """Where the rows lie in a tensor. Its `axis` is `[repeats, size, rest]` flattened, and the
    middle one is the rows. They repeat where attention heads were moved into the batch."""

    axis: int
    size: Expr
    repeats: int = 1
    #: Whether all the rows are the same, so that any number of repeats would do.
    is_uniform: bool = False

    def leading(self, shape: Sequence[Dim]) -> Dim:
        """How many times the tensor goes through all the rows."""
        return simplify(product(shape[: self.axis]) * self.repeats)


AxisMap = dict[int, int]
"""From the axes of an operand to those of the result, for the axes along which element `i` of the
result needs element `i` of the operand alone."""


def tensors_of(call: relax.Call) -> list[Expr]:
    groups = (x.fields if isinstance(x, relax.Tuple) else [x] for x in call.args)
    return [x for group in groups for x in group if isinstance(x.ty, relax.TensorType)]


def find_rows(tensor: Expr, sizes: Collection[Expr]) -> Rows | None:
    """The rows of a tensor whose shape has exactly one of these symbols, or else None."""
    shape = known_shape(tensor.ty) or []
    axes = [axis for axis, size in enumerate(shape) if mentions([size], sizes)]
    if len(axes) != 1 or (factors := factors_of(shape[axes[0]])) is None:
        return None
    found = [size for size in factors.symbols.elements() if size in sizes]
    return Rows(axes[0], found[0]) if len(found) == 1 else None


def mentions(values: Sequence[object], sizes: Collection[Expr]) -> bool:
    return any(size in sizes for size in symbols_in(values))


def is_known(call: Expr) -> bool:
    """Whether the call is of an operator that may treat rows independently."""
    name = callee_name(call).rpartition(".")[2]
    is_ours = callee_name(call) in (f"relax.{name}", f"relax.sparse.{name}")
    return matching.is_elementwise(call) or (is_ours and (name in _AXES or name in _FLAT))


def rows_of_result(
    call: relax.Call, given: Sequence[Rows | None], sizes: Collection[Expr]
) -> Rows | None:
    """The rows of the result, given those of each of the call's tensors that has any of the
    `sizes`. None if the operator does not keep them apart."""
    if (result := find_rows(call, sizes)) is None:
        return None
    name, tensors = callee_name(call).rpartition(".")[2], tensors_of(call)
    if name in _FLAT:
        repeats = _FLAT[name](call, given, result)
    elif any(given) and (along := _along_the_rows(call, given, result, sizes)) is not None:
        repeats = along
    else:
        scalars = [x for x in call.args if not isinstance(x.ty, relax.TensorType | relax.ShapeType)]
        scalars = [x for x in scalars if not (isinstance(x, relax.Tuple) and _holds_tensors(x))]
        if mentions(scalars, sizes):
            return None
        maps = _aligned(call) if matching.is_elementwise(call) else _AXES[name](call)
        repeats = _mapped(call, list(zip(tensors, given, maps, strict=True)), result)
    whole = factors_of(shape_of(call)[result.axis])
    is_valid = repeats is not None and whole is not None and whole.number % repeats == 0
    is_uniform = all(rows is None or rows.is_uniform for rows in given)
    return Rows(*result[:2], repeats or 1, is_uniform) if is_valid else None


def _holds_tensors(group: relax.Tuple) -> bool:
    return any(isinstance(x.ty, relax.TensorType) for x in group.fields)


def _mapped(
    call: relax.Call, operands: Sequence[tuple[Expr, Rows | None, AxisMap]], result: Rows
) -> int | None:
    length, repeats = shape_of(call)[result.axis], set()
    for tensor, rows, axes in operands:
        shape = shape_of(tensor)
        if rows is None:
            if any(static(shape[own]) != 1 for own, axis in axes.items() if axis == result.axis):
                return None
            continue
        is_stretched = same(shape[rows.axis], rows.size) and same(length, result.size)
        fits = same(shape[rows.axis], length) or (BROADCAST.matches(call) and is_stretched)
        if axes.get(rows.axis) != result.axis or not fits:
            return None
        if not rows.is_uniform:
            repeats.add(rows.repeats)
    if not repeats:
        has_rows = BROADCAST.matches(call) or any(rows for _, rows, _ in operands)
        return 1 if has_rows else None
    return repeats.pop() if len(repeats) == 1 else None


def _along_the_rows(
    call: relax.Call, given: Sequence[Rows | None], result: Rows, sizes: Collection[Expr]
) -> int | None:
    """The repeats of an operator that joins, cuts or tiles whole runs of the rows."""
    first, axis = given[0], result.axis
    if first is None or (first.axis, first.size) != result[:2]:
        return None
    run = quotient(shape_of(tensors_of(call)[0])[axis], first.repeats)
    if run is None or not (repeats := static(quotient(shape_of(call)[axis], run) or 0)):
        return None
    if WINDOW.matches(call):
        begin = list(call.args[1].fields)
        start = quotient(begin.pop(axis), run)
        is_cut = start is not None and static(start) is not None and not mentions(begin, sizes)
        return repeats if is_cut and attributes_of(call)["strides"][axis] == 1 else None
    if callee_name(call) == "relax.concat" and _concat_axis(call) == axis:
        pairs = zip(tensors_of(call), given, strict=True)
        are_runs = all(rows and same(shape_of(x)[axis], run * rows.repeats) for x, rows in pairs)
        return repeats if are_runs else None
    return repeats if TILE.matches(call) and call.args[0].ty.ndim == call.ty.ndim else None


def _reshaped(call: relax.Call, given: Sequence[Rows | None], result: Rows) -> int | None:
    [rows] = given
    if rows is None or not rows.size.same_as(result.size):
        return None
    before = simplify(product(shape_of(call)[: result.axis]))
    repeats = quotient(rows.leading(shape_of(call.args[0])), before)
    return None if repeats is None else static(repeats)


def _joined(call: relax.Call, given: Sequence[Rows | None], result: Rows) -> int | None:
    tensors, leads = tensors_of(call), set()
    for source, ids, *_ in attributes_of(call)["layout"]:
        place = source if ids < 0 else ids
        rows = given[place]
        if rows is None or not rows.size.same_as(result.size) or (ids >= 0 and given[source]):
            return None
        leads.add(static(rows.leading(shape_of(tensors[place]))))
    return leads.pop() if len(leads) == 1 else None


#: These take their operands as flat runs of elements. Each gives the result's repeats.
_FLAT: dict[str, Callable[[relax.Call, Sequence[Rows | None], Rows], int | None]] = {
    "reshape": _reshaped,
    "join_columns": _joined,
}


def _first(count: int) -> AxisMap:
    return {axis: axis for axis in range(count)}


def _aligned(call: relax.Call) -> list[AxisMap]:
    shifts = (call.ty.ndim - x.ty.ndim for x in tensors_of(call))
    return [{axis - shift: axis for axis in range(shift, call.ty.ndim)} for shift in shifts]


def _all_but(call: relax.Call, axis: int) -> list[AxisMap]:
    return [{own: own for own in range(call.ty.ndim) if own != axis}] * len(tensors_of(call))


def _concat_axis(call: relax.Call) -> int:
    return int(call.attrs.axis or 0) % call.ty.ndim


def _unmoved(call: relax.Call) -> list[AxisMap]:
    """The axes that a window or a pad neither shifts nor strides."""
    strides = attributes_of(call).get("strides", [1] * call.ty.ndim)
    steps = enumerate(zip(call.args[1].fields, strides, strict=True))
    kept = {axis: axis for axis, (start, step) in steps if (static(start), step) == (0, 1)}
    return [kept] if WINDOW.matches(call) else [kept, {}]  # a pad has its value too


def _reduced(call: relax.Call) -> list[AxisMap]:
    kept = (axis for axis in range(call.args[0].ty.ndim) if axis not in attributes_of(call)["axes"])
    return [{own: axis for axis, own in enumerate(kept)}]


def _gathered(call: relax.Call) -> list[AxisMap]:
    (data, indices), attributes = call.args, attributes_of(call)
    axis, batch = attributes["axis"], attributes["batch_dims"]
    added = indices.ty.ndim - batch
    after = {own: own + added - 1 for own in range(axis + 1, data.ty.ndim)}
    picks = {batch + own: axis + own for own in range(added)}
    return [{**_first(axis), **after}, {**_first(batch), **picks}]


def _multiplied(call: relax.Call) -> list[AxisMap]:
    rank = call.ty.ndim
    order = attributes_of(call).get("order") or range(rank)
    left = {own: axis for axis, own in enumerate(order) if axis < rank - 1}
    maps = [left, _first(call.args[1].ty.ndim - 3)]
    has_bias = len(tensors_of(call)) > 2
    return [*maps, {}] if has_bias else maps


def _by_last_operand(call: relax.Call) -> list[AxisMap]:
    return [*[{}] * (len(tensors_of(call)) - 1), _first(call.ty.ndim)]


_AXES: dict[str, Callable[[relax.Call], list[AxisMap]]] = {
    "broadcast": _aligned,
    "concat": lambda call: _all_but(call, _concat_axis(call)),
    "cumsum": lambda call: _all_but(call, attributes_of(call)["axis"]),
    "equal_strings": lambda call: [{}, _first(call.ty.ndim)] * 2,
    "find_keys": _by_last_operand,
    "fingerprint": _by_last_operand,
    "gather": _gathered,
    "matrix_set_diag": lambda call: [_first(call.ty.ndim - 2)] * 2,
    "one_hot": lambda call: [_first(call.ty.ndim - 1), {}, {}],
    "pack_panels": lambda call: [_first(call.ty.ndim - 3)],
    "packed_matmul": _multiplied,
    "pad": _unmoved,
    "patches": lambda _: [_first(1)],
    "permute_dims": lambda call: [{own: axis for axis, own in enumerate(order_of(call))}],
    "pick": lambda call: [{}, _first(call.args[1].ty.ndim), {}],
    "reduce": _reduced,
    "search_sorted": lambda _: [_first(1), _first(2)],
    "sliding_matmul": lambda _: [_first(1), {}],
    "tile": _aligned,
    "top_positions": lambda _: [_first(1)],
    "widen_rows": lambda call: _all_but(call, call.ty.ndim - 1),
    "window": _unmoved,
}
