"""What a converter uses to emit Relax and to reason about sizes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from .. import op
from ..errors import InvalidInputError, UnsupportedOpError
from ..ir.relax_workarounds import opaque_shape
from ..ir.scalars import (
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    describe,
    dtype_of,
    equal,
    is_expr,
    plain,
    select,
    static,
    symbol,
    symbols_in,
)
from ..ir.values import constant, known_shape, read_sizes, shape_expr, shape_of, tensor_type
from ..ir.workarounds import signed, unsigned_where
from ..limits import DEFAULT_STEP_LIMIT, FoldingBudget
from ..op.checks import Requirement, check_requirements, equal_shapes, valid_shape
from ..op.definition import operator_of
from ..op.operands import expect
from .values import Guard, Kind, Value, object_array

_LARGEST_SIZE = 2**60


class Context:
    """The state of one import: the block builder, what is known of sizes, and the checks."""

    def __init__(self, bb: relax.BlockBuilder, step_limit: int = DEFAULT_STEP_LIMIT) -> None:
        self.bb = bb
        #: The most rounds that a loop may take.
        self.step_limit = step_limit
        #: The operator of the node being converted, and how errors name that node.
        self.op = ""
        self.node = ""
        #: Whether that node's result is used as a size.
        self.wanted_on_host = False
        #: When an assertion applies, in a branch that is converted as if it were always taken.
        self.guard: Guard = ()
        #: Whether the code may not run at all, and the number of loops that it lies in.
        self.is_conditional, self.loop_depth = False, 0
        #: Checks that must run although no output needs them.
        self.tokens: list[Expr] = []
        self.folding = FoldingBudget()
        self._analyzer = tvm.sym.Analyzer()
        self._sizes: set[Expr] = set()
        self._existing_shapes: set[Hashable] = set()
        self._named_sizes: list[tuple[Expr, Expr]] = []
        self._shared: dict[Hashable, Any] = {}
        self._int32_values: dict[Expr, str] = {}
        #: For each size that is the result of a broadcast, the sizes that were broadcast to it.
        self._broadcast_from: dict[Hashable, frozenset[Hashable]] = {}
        #: Values that a branch has changed, each with its earlier `expr` and `elements`.
        self._undo: list[tuple[Value, Expr | None, np.ndarray | None]] = []

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Opens a branch. What is emitted or learnt inside it does not hold outside."""
        outside, self._undo, self.tokens = dict(vars(self)), [], []
        self._analyzer, self._int32_values = self._analyzer.clone(), {}
        self.is_conditional = True
        for name in ("_sizes", "_existing_shapes", "_named_sizes", "_shared", "_broadcast_from"):
            setattr(self, name, getattr(self, name).copy())
        try:
            yield
        finally:
            for value, expr, elements in reversed(self._undo):
                value.expr, value.elements = expr, elements
            vars(self).update(outside)

    # Emitting

    def tensor(self, value: Value) -> Expr:
        if value.expr is None:
            if value.kind is not Kind.TENSOR:
                raise UnsupportedOpError(f"on {value.kind.value}")
            if value.elements is None or "complex" in value.dtype:
                raise UnsupportedOpError(f"on {value.dtype} values")
            is_empty = not value.elements.size and value.shape[0]
            if (
                is_empty or not value.is_constant
            ):  # a constant outlasts a branch, and is stored once
                self._undo.append((value, None, value.elements))
            if is_empty:  # TVM cannot load such a constant
                zero = constant(np.zeros((), value.dtype))
                value.expr = self.bb.emit(op.broadcast(zero, value.shape))
            elif value.is_constant:
                value.expr = constant(value.elements)
            else:
                scalars = [as_expr(item) for item in value.elements.ravel().tolist()]
                value.expr = self.bb.emit(op.from_scalars(scalars, value.shape, value.dtype))
        return value.expr

    def apply(self, builder: Callable[..., Expr], *operands: Any, **attributes: Any) -> Any:
        """Emits a Relax operator on values, and gives a value or a list of them."""

        def lower(operand: Any) -> Any:
            if isinstance(operand, list) and any(isinstance(item, Value) for item in operand):
                return [self.tensor(item) for item in operand]
            return self.tensor(operand) if isinstance(operand, Value) else operand

        call = self.bb.normalize(builder(*map(lower, operands), **attributes))
        if operator_of(call) is None and 0 in map(static, known_shape(call.ty) or ()):
            # A stock pass may turn it into a reshape, where a zero means "as in the input".
            return self.broadcast_to(self.scalar(0, dtype_of(call)), shape_of(call))
        results = op.emit(self.bb, call)
        if isinstance(results, list):
            return [self.adopt(result) for result in results]
        return self.adopt(results)

    def adopt(self, tensor: Expr) -> Value:
        value = Value.of_tensor(tensor)
        self.note_sizes(value.shape)
        self._existing_shapes.add(_signature(value.shape))
        self._existing_shapes.update(_signature([size]) for size in value.shape)
        return value

    def scalar(self, number: float, dtype: str) -> Value:
        return Value.of_array(np.asarray(number, dtype))

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave the first time that this key was seen."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    # Values on the host

    def elements(self, value: Value) -> np.ndarray:
        """The elements of a small integer tensor, read at run time if need be."""
        if value.elements is None:
            if not value.fits_on_host:
                raise UnsupportedOpError("with a shape operand whose length is not static")
            self._undo.append((value, value.expr, None))
            vector = self.reshape(value, [value.size])
            if value.dtype == "bool":
                vector = self.apply(relax.op.astype, vector, "int64")
            read, _ = read_sizes(self.bb, self.tensor(vector), "n")
            read = [as_expr(item) > 0 if value.dtype == "bool" else signed(item) for item in read]
            value.elements = object_array(read).reshape(value.shape)
        return value.elements

    def numbers(self, value: Value) -> np.ndarray:
        """The `elements` of a value, for arithmetic. They are int64 here, so each int32 among
        them is noted, and `pending_checks` checks that it has not wrapped."""
        elements = self.elements(value)
        if value.dtype == "int32" and not value.is_constant:
            for item in filter(is_expr, elements.flat):
                # TensorFlow's `Shape` does not wrap, and a check would keep the tensor alive.
                if _signature([self.simplify(item)]) not in self._existing_shapes:
                    self._int32_values.setdefault(item, self.node)
        return elements

    def pending_checks(self) -> list[Expr]:
        """The tokens that the function or the branch must end with. The int32 values that
        `numbers` noted are checked here, last, since a check in between would split kernels."""
        requirements = [
            Requirement(fits, [f"{node}: the size ", item, " has overflowed int32"])
            for item, node in self._int32_values.items()
            if not self.proves(fits := self.simplify(all_of(item >= -(2**31), item < 2**31)))
        ]
        if (check := check_requirements(requirements)) is not None:
            self.tokens.append(self.bb.emit(check))
        return self.tokens

    def sizes(self, value: Value) -> list[Dim]:
        expect(
            value.rank <= 1 and "int" in value.dtype, "a size operand must be a vector of integers"
        )
        return [self.simplify(size) for size in self.numbers(value).ravel().tolist()]

    def size(self, value: Value) -> Dim:
        expect(value.rank == 0, "a count must be a scalar")
        return self.sizes(value)[0]

    def integers(self, value: Value, what: str) -> list[int]:
        if not value.is_constant:
            raise UnsupportedOpError(f"with {what} known only at run time")
        return [int(item) for item in self.sizes(value)]

    def axis(self, value: Value | int, rank: int) -> int:
        axes = [value] if isinstance(value, int) else self.integers(value, "an axis")
        expect(len(axes) == 1 and -rank <= axes[0] < rank, f"axis {axes} is not in rank {rank}")
        return axes[0] % rank

    def on_host(self, *values: Value) -> list[np.ndarray] | None:
        """The elements of all the operands, if this node can be worked out during import."""
        if all(v.elements is not None or (self.wanted_on_host and v.fits_on_host) for v in values):
            if all(v.is_constant for v in values) or all(v.fits_on_host for v in values):
                return [self.elements(value) for value in values]
        return None

    def to_copy(self, *values: Value) -> list[np.ndarray] | None:
        """`on_host`, for a node whose result would be a copy of as many bytes as its operands."""
        arrays = self.on_host(*values)
        small = all(value.fits_on_host for value in values)
        if arrays and (small or self.folding.allows(sum(x.nbytes for x in arrays))):
            return arrays
        return None

    # Sizes

    def simplify(self, value: Dim) -> Dim:
        if isinstance(value, int):
            return value
        return plain(
            self._analyzer.simplify(unsigned_where(as_expr(value), self._sizes.__contains__))
        )

    def proves(self, condition: Expr | bool) -> bool:
        return static(self.simplify(condition)) == 1

    def same(self, left: Dim, right: Dim) -> bool:
        return left is right or self.proves(equal(left, right))

    def same_shape(self, left: Sequence[Dim], right: Sequence[Dim]) -> bool:
        return len(left) == len(right) and all(map(self.same, left, right))

    def note_sizes(self, sizes: Sequence[Dim]) -> None:
        """Records that the symbols among these sizes are not negative."""
        for size in map(_as_size, sizes):
            if tvm.ir.is_prim_var(size) and size not in self._sizes:
                self._sizes.add(size)
                self._analyzer.update(size, tvm.sym.ConstIntBound(0, _LARGEST_SIZE), True)

    def is_made_of_sizes(self, value: Dim) -> bool:
        return self._sizes.issuperset(symbols_in([value]))

    def known_sizes(self) -> set[Expr]:
        return set(self._sizes)

    def new_size(self, name: str, most: int = _LARGEST_SIZE) -> Expr:
        self._sizes.add(size := symbol(name))
        self._analyzer.update(size, tvm.sym.ConstIntBound(0, most), True)
        return size

    def name_size(self, size: Dim) -> Dim:
        """A valid size as a number, a symbol or a product, which TVM's operators reason about."""
        self.note_sizes([size])
        size = self.simplify(size)
        if isinstance(size, tirx.Mul) and self.is_made_of_sizes(size):
            return self.simplify(self.name_size(plain(size.a)) * self.name_size(plain(size.b)))
        if isinstance(size, int | tirx.Var):
            return size
        for definition, name in self._named_sizes:
            if self.same(definition, size):
                return name
        name = self.new_size("size")
        self.bb.match_cast(self.bb.emit(opaque_shape([size])), relax.ShapeType([name]))
        self._named_sizes.append((size, name))
        return name

    def new_shape(self, sizes: Sequence[Dim]) -> list[Dim]:
        """Checks that a tensor can have these sizes, and names them."""
        if _signature(sizes) not in self._existing_shapes:
            self.require(*valid_shape(sizes))
        return [self.name_size(size) for size in sizes]

    def require(self, condition: Expr | bool, message: Sequence[str | Dim]) -> None:
        """Raises InvalidInputError when the model runs, or now if it always would."""
        condition = self.simplify(condition)
        if static(condition) == 0:
            raise InvalidInputError("".join(map(str, message)))
        check = check_requirements([Requirement(as_expr(condition), message)], self.node)
        if check is not None:
            self.tokens.append(self.bb.emit(check))

    def require_all(self, conditions: Value, message: str) -> None:
        """`require` for every element of a tensor."""
        may_wait = (
            self.is_conditional and conditions.is_constant and not np.all(conditions.elements)
        )
        if conditions.elements is None or may_wait:
            self.tokens.append(
                self.tensor(self.apply(op.check_all, conditions, f"{self.node}: {message}"))
            )
        elif conditions.is_constant:
            self.require(bool(conditions.elements.all()), [message])
        else:
            self.require(all_of(*conditions.elements.ravel().tolist()), [message])

    # Shapes

    def with_shape(self, value: Value, shape: Sequence[Dim], what: str) -> Value:
        """`value`, checked to have `shape` and from here on known by those sizes."""
        if self.same_shape(value.shape, shape):
            return value
        self.require(*equal_shapes(what, value.shape, shape))
        return self.relabel(value, shape)

    def relabel(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` under other names for the same sizes."""
        if self.same_shape(value.shape, shape):
            return value
        return self.adopt(self.bb.match_cast(self.tensor(value), tensor_type(shape, value.dtype)))

    def reshape(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` reshaped to `shape`, which must be known to have as many elements."""
        if self.same_shape(value.shape, shape):
            return value
        if value.elements is not None and all(isinstance(size, int) for size in shape):
            return Value.of_elements(value.elements.reshape(shape), value.dtype)
        if 0 in map(static, [*shape, *value.shape]):  # TVM's reshape would divide by zero
            return self.broadcast_to(self.scalar(0, value.dtype), shape)
        return self.apply(relax.op.reshape, value, shape_expr(shape))

    def broadcast_to(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` broadcast to `shape`. It must be known to fit, as nothing is checked."""
        if self.same_shape(value.shape, shape):
            return value
        if value.elements is not None and Value(value.dtype, tuple(shape)).fits_on_host:
            return Value.of_elements(np.broadcast_to(value.elements, shape), value.dtype)
        return self.apply(op.broadcast, value, shape)

    def common_shape(self, *shapes: Sequence[Dim]) -> list[Dim]:
        """The shape that these broadcast to, after checking that they do."""
        common: list[Dim] = [1] * max(map(len, shapes))
        shown = [piece for shape in shapes for piece in (" and ", *describe(shape))]
        message = ["the shapes ", *shown[1:], " do not broadcast"]
        for shape in shapes:
            for axis, size in enumerate(shape, -len(shape)):
                held = common[axis]
                if static(size) == 1 or self.same(size, held):
                    continue
                sources = [self._sources_of(x) for x in (held, size)]
                if sources[0] >= sources[1] or sources[1] >= sources[0]:  # it has been checked
                    common[axis] = held if sources[0] >= sources[1] else size
                    continue
                self.require(any_of(equal(size, held), equal(size, 1), equal(held, 1)), message)
                if static(held) == 1 or static(size) is not None:
                    common[axis] = size
                elif static(held) is None:
                    common[axis] = self.name_size(select(equal(held, 1), size, held))
                    if _signature([common[axis]]) not in sources[0] | sources[1]:
                        self._broadcast_from.setdefault(
                            _signature([common[axis]]), sources[0] | sources[1]
                        )
        return common

    def _sources_of(self, size: Dim) -> frozenset[Hashable]:
        """The sizes that were broadcast to this one, or else itself. Only symbols and numbers
        have a signature that lasts, so any other size matches nothing."""
        key = _signature([size]) if isinstance(size, int | tirx.Var) else object()
        return self._broadcast_from.get(key, frozenset([key]))

    def stretch(self, value: Value, shape: Sequence[Dim]) -> Value:
        """Broadcasts the axes whose size may be 1 at run time, which Relax leaves undecided."""
        wanted = shape[len(shape) - value.rank :]
        pairs = zip(value.shape, wanted, strict=True)
        return self.broadcast_to(value, [1 if static(own) == 1 else size for own, size in pairs])

    def broadcast(self, *values: Value) -> list[Value]:
        """The operands of an element-wise operator, ready for Relax's static broadcasting."""
        shape = self.common_shape(*(value.shape for value in values))
        return [self.stretch(value, shape) for value in values]


def _signature(shape: Sequence[Dim]) -> Hashable:
    """A key that shapes with the same sizes share, ones aside. Symbols count by identity."""
    return tuple(
        size if isinstance(size, int) else ("at", hash(size)) for size in shape if static(size) != 1
    )


def _as_size(size: Dim) -> Dim:
    return size if isinstance(size, int) else unsigned_where(size, tvm.ir.is_prim_var)
