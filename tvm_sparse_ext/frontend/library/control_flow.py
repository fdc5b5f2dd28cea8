"""Conditionals and loops over values."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm import relax

from ... import op
from ...errors import InvalidModelError, UnsupportedOpError
from ...ir.relax_workarounds import add_callback, as_function, emitted, own_block
from ...ir.scalars import Dim, Expr, as_expr, symbols_in
from ...ir.values import fields, tensor_type
from ...limits import DEEPEST_LOOP
from ...op.barriers import split_blocks
from ..context import Context
from ..squeezes import require_rank
from ..values import HOST_SIZE, Kind, Value
from .arithmetic import cast, select_v2, with_number
from .outlines import common_outline, openness, outline_of, tensors_of, value_of
from .text import string_lengths


@dataclass(frozen=True)
class Body:
    """A subgraph, as the converter of its node gets it."""

    #: Converts it for these operands, and gives its results.
    run: Callable[[Sequence[Value]], list[Value]]
    #: Whether it may run although its branch is not taken.
    is_total: bool = False
    #: For the body of a loop, the variables that only count, with what each round adds.
    strides: Mapping[int, int] = field(default_factory=dict)


class _Recording:
    """Code that has been converted apart, and that may become a function."""

    def __init__(self, c: Context, convert: Callable[[], list[Value]]) -> None:
        self._c, self._known = c, c.known_sizes()
        self._blocks: list[relax.BindingBlock] = []
        with c.branch(), own_block(c.bb, self._blocks):
            self.values = convert()
            for value in self.values:
                require_rank(c, value)
            self._tokens = c.pending_checks()

    def outline(self, place: int) -> Value:
        return outline_of(self.values[place], self._known)

    def body(self, outlines: Mapping[int, Value], first: Value) -> Expr:
        """The code as a function's body. It gives `first`, once all its checks have run, and then
        the tensors of the values that have an outline."""
        c = self._c
        with c.branch(), own_block(c.bb, self._blocks):
            parts = [x for i, own in outlines.items() for x in tensors_of(c, self.values[i], own)]
            head = c.bb.emit(op.after(c.tensor(first), *self._tokens, *c.pending_checks()))
            result = c.bb.emit([head, *map(c.tensor, parts)])
        return relax.SeqExpr(self._blocks, result)


def _received(
    c: Context, tensors: Sequence[Expr], outlines: Mapping[int, Value]
) -> dict[int, Value]:
    """The values in what a `_Recording.body` has given."""
    c.tokens.append(tensors[0])
    rest = iter(tensors[1:])

    def take(dtype: str, shape: list[Dim]) -> Expr:
        return c.bb.match_cast(next(rest), tensor_type(shape, dtype))

    return {place: value_of(c, outline, take) for place, outline in outlines.items()}


def _are_same(first: Value, second: Value) -> bool:
    if first.is_constant and second.is_constant and first.dtype == second.dtype:
        if first.shape == second.shape and first.size <= HOST_SIZE:
            # As text, NaN equals itself and the two zeros differ.
            one, other = (repr(np.asarray(x.elements).tolist()) for x in (first, second))
            return one == other
    return first is second


def truth(c: Context, x: Value) -> Value:
    """TensorFlow's test: a scalar is true unless it is zero, and any other unless it is empty."""
    if x.rank:
        return Value.of_elements(c.simplify(as_expr(x.size) > 0), "bool")
    if x.dtype == "string":
        return with_number(c, "Greater", string_lengths(c, x), 0)
    return cast(c, x, DstT="bool")


def conditional(
    c: Context, test: Value, sides: Sequence[Body], operands: Sequence[Value]
) -> list[Value]:
    """The results of the first of two bodies if the bool scalar `test` holds, else the other's."""
    if test.is_constant:
        return sides[0 if test.elements else 1].run(operands)
    if all(side.is_total for side in sides):
        if (chosen := _without_branch(c, test, sides, operands)) is not None:
            return chosen
    first, second = (_Recording(c, functools.partial(side.run, operands)) for side in sides)
    outlines = {
        place: common_outline(c, first.outline(place), second.outline(place))
        for place, pair in enumerate(zip(first.values, second.values, strict=True))
        if not _are_same(*pair)
    }

    def call(side: _Recording) -> Expr:
        function, arguments = as_function(side.body(outlines, c.scalar(True, "bool")))
        callee = c.bb.add_func(split_blocks(function), "branch")
        return emitted(c.bb, lambda: callee(*arguments))

    results = c.bb.emit(relax.If(c.tensor(test), call(first), call(second)))
    received = _received(c, fields(c.bb, results), outlines)
    return [received.get(place, value) for place, value in enumerate(first.values)]


def _without_branch(
    c: Context, test: Value, sides: Sequence[Body], operands: Sequence[Value]
) -> list[Value] | None:
    """Runs both sides and selects, if their results allow. Most conditionals guard an assertion."""
    outer, results = c.guard, []
    try:
        for side, holds in zip(sides, (True, False), strict=True):
            c.guard = (*outer, (test, holds))
            results.append(side.run(operands))
    finally:
        c.guard = outer
    pairs = list(zip(*results, strict=True))
    for a, b in pairs:
        if not _are_same(a, b) and (
            a.kind is not Kind.TENSOR or not c.same_shape(a.shape, b.shape)
        ):
            return None
    return [a if _are_same(a, b) else select_v2(c, test, a, b) for a, b in pairs]


class Loop:
    """Converts a loop's body until the outlines of its variables fit what it gives."""

    def __init__(self, c: Context, cond: Body, body: Body, initial: Sequence[Value]) -> None:
        self._c, self._cond, self._body, self._initial = c, cond, body, initial
        #: Variables that follow from the number of the round, and so cost nothing.
        self._strides = {
            place: stride
            for place, stride in body.strides.items()
            if not stride or (initial[place].elements is not None and initial[place].rank == 0)
        }
        self._strides |= {
            i: 0 for i, x in enumerate(initial) if x.kind in (Kind.TABLE, Kind.MESSAGE)
        }
        self._parameters: list[Expr] = []

    def results(self) -> list[Value]:
        c = self._c
        if c.loop_depth >= DEEPEST_LOOP:
            raise InvalidModelError(f"loops nest deeper than {DEEPEST_LOOP}")
        goes_on = self._test(self._initial)
        if goes_on.is_constant and not goes_on.elements:
            return list(self._initial)
        known = c.known_sizes()
        carried = (i for i in range(len(self._initial)) if i not in self._strides)
        outlines = {place: outline_of(self._initial[place], known) for place in carried}
        try:
            step, outlines = self._settle(outlines)
        except InvalidModelError:  # perhaps only for the first sizes, such as an empty accumulator
            opened = {i: _with_open_sizes(outline) for i, outline in outlines.items()}
            step, outlines = self._settle(opened)
        fresh = set(symbols_in([x.ty for x in self._parameters])) - known
        function, arguments = as_function(
            step.body(outlines, step.values[-1]), self._parameters, fresh
        )
        state = [x for i, own in outlines.items() for x in tensors_of(c, self._initial[i], own)]
        name = add_callback(c.bb, split_blocks(function), "step")
        call = op.loop(name, c.tensor(goes_on), *arguments, *map(c.tensor, state))
        *tensors, count = fields(c.bb, c.bb.emit(call))
        rounds = c.new_size("rounds", c.step_limit)
        c.bb.match_cast(count, relax.ShapeType([rounds]))
        return self._variables(_received(c, tensors, outlines), rounds)

    def _test(self, variables: Sequence[Value]) -> Value:
        return truth(self._c, *self._cond.run(variables))

    def _variables(self, carried: Mapping[int, Value], rounds: Dim) -> list[Value]:
        c, values = self._c, [carried.get(i, x) for i, x in enumerate(self._initial)]
        for place, stride in self._strides.items():
            if stride:
                count = c.simplify(c.size(values[place]) + stride * rounds)
                values[place] = Value.of_elements(count, values[place].dtype)
        return values

    def _settle(self, outlines: dict[int, Value]) -> tuple[_Recording, dict[int, Value]]:
        while True:
            step = _Recording(self._c, functools.partial(self._round, outlines))
            wider = {i: common_outline(self._c, x, step.outline(i)) for i, x in outlines.items()}
            if all(openness(wider[i]) == openness(outlines[i]) for i in outlines):
                return step, outlines
            outlines = wider

    def _round(self, outlines: Mapping[int, Value]) -> list[Value]:
        """The variables after one round, and then whether another follows."""
        c, self._parameters = self._c, []
        c.loop_depth += 1

        def take(dtype: str, shape: list[Dim]) -> Expr:
            self._parameters.append(relax.Var("carried", tensor_type(shape, dtype)))
            return self._parameters[-1]

        carried = {place: value_of(c, outline, take) for place, outline in outlines.items()}
        done = c.new_size("round", c.step_limit)
        self._parameters.append(relax.Var("round", relax.ShapeType([done])))
        c.require(
            done < c.step_limit, [f"the loop is over the step limit of {c.step_limit:,} rounds"]
        )
        before = self._variables(carried, done)
        after = self._body.run(before)
        for old, new in zip(before, after, strict=True):
            if old.kind is Kind.TABLE and new is not old:
                raise UnsupportedOpError("that chooses between tables")
        after = self._variables({place: after[place] for place in outlines}, done + 1)
        return [*after, self._test(after)]


def _with_open_sizes(outline: Value) -> Value:
    return outline if outline.kind is Kind.LIST else Value(outline.dtype, (None,) * outline.rank)
