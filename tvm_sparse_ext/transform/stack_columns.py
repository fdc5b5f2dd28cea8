"""Computes side by side what a model computes for each feature in turn."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from .. import op
from ..ir.bindings import callee_name
from ..ir.scalars import Dim, Expr, dtype_of, product, same, same_shape, static
from ..ir.values import attributes_of, constant, constant_array, is_constant, shape_of
from ..op.dense import REDUCE
from ..op.indexing import WINDOW
from ..op.matmul import MATMUL
from . import matching
from .dense_forms import Forms, has_named_sizes
from .rewriting import Block, block_pass

_LEAST_PARTS = 3
_WIDEST_PART = 64  # a wider one fills its vectors, and is worth a kernel, by itself
_LARGEST_WEIGHTS = 256  # a larger product is faster in register tiles
_DEEPEST = 64


def StackColumns() -> tvm.transform.Pass:
    """Moves a concatenation up through the operators that its parts have in common. One of pieces
    of a tensor, as of attention heads, becomes a transpose.

    Before::

        y = concat([log(x[:, 0:1]) * 2, log(x[:, 1:2]) * 3, log(x[:, 2:3]) * 4], axis=1)

    After::

        y = log(x) * [2, 3, 4]
    """

    def rewrite(block: Block) -> None:
        block.apply(_Stacker(block).improve)

    return block_pass("StackColumns", rewrite)


class _Stacker:
    def __init__(self, block: Block) -> None:
        self._block, self._forms = block, Forms(block)
        self._depth = 0

    def improve(self, block: Block, value: Expr) -> Expr | None:
        if (found := matching.concat(block, value)) is None:
            return None
        parts, axis = found
        pieces = []
        for _, alike in itertools.groupby(map(block.unaliased, parts), self._kind):
            run = list(alike)
            if len(run) < 2 or (stacked := self._combined(run, axis)) is None:
                pieces += run
                continue
            shape = shape_of(run[0])
            shape[axis] *= len(run)
            pieces.append(self._forms.reshape(stacked, shape))
        if len(pieces) == 1:
            return pieces[0]
        return self._forms.emit(relax.op.concat(pieces, axis)) if len(pieces) < len(parts) else None

    def _kind(self, x: Expr) -> Hashable:
        """A key that is equal for tensors of one type that one operator makes of such."""
        if (call := self._block.maker(x)) is None:
            return tvm_ffi.StructuralKey(x.ty)
        own = {name: value for name, value in attributes_of(call).items() if name != "node"}
        if matching.is_elementwise(call) or MATMUL.matches(call):
            operands = call.args
        else:
            operands = call.args[:1] if _is_view(call) else []
        types = tvm_ffi.StructuralKey([x.ty, *(operand.ty for operand in operands)])
        return callee_name(call), repr(own), types

    def _stacked(self, parts: Sequence[Expr], axis: int) -> Expr:
        """The parts along a new axis, which has size 1 if they are all the same."""
        parts, forms = list(map(self._block.unaliased, parts)), self._forms
        if len(set(parts)) == 1:
            return forms.with_unit_axis(parts[0], axis)
        if all(map(is_constant, parts)):
            return constant(np.stack(list(map(constant_array, parts)), axis))
        if (combined := self._combined(parts, axis)) is not None:
            return combined
        return forms.emit(relax.op.concat([forms.with_unit_axis(x, axis) for x in parts], axis))

    def _whole(self, parts: Sequence[Expr], axis: int) -> Expr:
        shape = shape_of(parts[0])
        shape.insert(axis, len(parts))
        return self._forms.broadcast(self._stacked(parts, axis), shape)

    def _combined(self, parts: list[Expr], axis: int) -> Expr | None:
        """The parts along a new axis, if that can be had without copying each."""
        distinct = list(dict.fromkeys(parts))
        if len(distinct) == 1:
            return self._whole(parts, axis)
        if self._depth < _DEEPEST and len(set(map(self._kind, parts))) == 1:
            self._depth += 1
            result = self._through_operator(parts, axis)
            self._depth -= 1
            if result is not None:
                return result
        if 2 * len(distinct) > len(parts):
            return None
        places = {part: place for place, part in enumerate(distinct)}
        return self._gathered(self._stacked(distinct, axis), [places[x] for x in parts], axis)

    def _gathered(self, x: Expr, places: Sequence[int], axis: int) -> Expr:
        return self._forms.emit(op.gather(x, constant(np.array(places, "int32")), axis))

    def _through_operator(self, parts: list[Expr], axis: int) -> Expr | None:
        calls = [x for part in parts if (x := self._block.maker(part)) is not None]
        shape = shape_of(parts[0])
        if len(calls) < len(parts):
            return None
        first = calls[0]
        operands = [list(alike) for alike in zip(*(call.args for call in calls), strict=False)]
        tensors = (x for x in first.args if isinstance(x.ty, relax.TensorType))
        if not all(map(has_named_sizes, tensors)):
            return None
        if WINDOW.matches(first):
            return self._windows(calls, axis)
        if callee_name(first) == "relax.reshape":
            return self._reshapes(operands[0], shape, axis)
        is_narrow = (static(product(shape[axis:])) or _WIDEST_PART + 1) <= _WIDEST_PART
        if (
            len(parts) < _LEAST_PARTS
            or not is_narrow
            or any(self._block.use_count(x) > count for x, count in Counter(parts).items())
        ):
            return None
        if matching.is_elementwise(first):
            stacked = [self._aligned(alike, axis - len(shape)) for alike in operands]
            result = self._forms.emit(relax.Call(first.op, stacked, first.attrs))
            return self._forms.broadcast(result, [*shape[:axis], len(parts), *shape[axis:]])
        if REDUCE.matches(first):
            return self._reductions(first, operands[0], axis)
        return self._products(operands[0], operands[1], axis) if MATMUL.matches(first) else None

    def _aligned(self, operands: list[Expr], axis_from_end: int) -> Expr:
        """Operands that broadcast to the parts, stacked so that they still do."""
        shape = shape_of(operands[0])
        if len(shape) < -axis_from_end:
            stacked = self._stacked(operands, 0)
            count, *rest = shape_of(stacked)
            return self._forms.reshape(stacked, [count, *[1] * (-axis_from_end - len(rest)), *rest])
        return self._stacked(operands, len(shape) + axis_from_end)

    def _reshapes(self, sources: list[Expr], shape: list[Dim], axis: int) -> Expr | None:
        own = shape_of(sources[0])
        before = product(shape[:axis])
        place = next((i for i in range(len(own) + 1) if same(product(own[:i]), before)), None)
        if place is None:
            return None
        stacked = self._combined(list(map(self._block.unaliased, sources)), place)
        wanted = [*shape[:axis], len(sources), *shape[axis:]]
        return None if stacked is None else self._forms.reshape(stacked, wanted)

    def _reductions(self, first: relax.Call, sources: list[Expr], axis: int) -> Expr | None:
        attributes, shape = attributes_of(first), shape_of(sources[0])
        if not all(same_shape(shape_of(x), shape) for x in sources):
            return None
        kept = [own for own in range(len(shape)) if own not in attributes["axes"]]
        place = kept[axis - 1] + 1 if axis else 0
        axes = [own + (own >= place) for own in attributes["axes"]]
        stacked = self._whole(sources, place)
        return self._forms.emit(op.reduce(stacked, combiner=attributes["combiner"], axes=axes))

    def _products(self, lefts: list[Expr], rights: list[Expr], axis: int) -> Expr | None:
        forms, rights = self._forms, list(map(self._block.unaliased, rights))
        *lead, depth = shape_of(lefts[0])
        if rights[0].ty.ndim != 2 or axis > len(lead) or not lead:
            return None
        if len(set(rights)) == 1:
            return forms.emit(op.matmul(self._whole(lefts, axis), rights[0]))
        if not all(map(is_constant, rights)) or static(product(lead[axis:])) != 1:
            return None
        weights = np.stack(list(map(constant_array, rights)))
        wanted = [*lead[:axis], len(lefts), *lead[axis:], weights.shape[-1]]
        if len(set(map(self._block.unaliased, lefts))) == 1:
            wide = constant(np.concatenate(weights, 1))
            return forms.reshape(forms.emit(op.matmul(lefts[0], wide)), wanted)
        if weights[0].size > _LARGEST_WEIGHTS or dtype_of(lefts[0]) not in ("float32", "float64"):
            return None
        factors = forms.reshape(self._whole(lefts, axis), [*lead[:axis], len(lefts), depth, 1])
        return forms.reshape(forms.sum_of_products(factors, constant(weights), -2), wanted)

    def _windows(self, calls: list[relax.Call], axis: int) -> Expr | None:
        """Stacks pieces of one tensor that differ in where they start along one axis."""
        forms, source, shape = self._forms, calls[0].args[0], shape_of(calls[0])
        sources = {self._block.unaliased(call.args[0]) for call in calls}
        if len(sources) > 1 or set(attributes_of(calls[0])["strides"]) != {1}:
            return None
        starts = list(zip(*(call.args[1].fields for call in calls), strict=True))
        moving = [own for own, row in enumerate(starts) if not all(same(x, row[0]) for x in row)]
        if len(moving) != 1:
            return None
        [along] = moving
        begin, sizes = [row[0] for row in starts], list(shape)
        size, firsts = shape[along], list(map(static, starts[along]))
        if all(same(x, begin[along] + i * size) for i, x in enumerate(starts[along])):
            sizes[along] = len(calls) * size
            joined = forms.window(source, begin, sizes)
        elif None not in firsts and static(size) == 1 and static(shape_of(source)[along]):
            begin[along], sizes[along] = 0, shape_of(source)[along]
            places = [first or 0 for first in firsts]
            joined = self._gathered(forms.window(source, begin, sizes), places, along)
        else:
            return None
        order = [own + (own >= along) for own in range(len(shape))]
        order.insert(axis, along)
        split = forms.reshape(joined, [*shape[:along], len(calls), *shape[along:]])
        return forms.transpose(split, order)


def _is_view(call: relax.Call) -> bool:
    return WINDOW.matches(call) or callee_name(call) == "relax.reshape"
