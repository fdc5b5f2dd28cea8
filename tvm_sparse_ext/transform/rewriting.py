"""Applies small rules to the bindings of dataflow blocks.

It stands in for `relax.dpl`, whose patterns cannot look through `match_cast`, keep the checks of
what they remove, or say why they did not fire.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from .. import op
from ..ir.bindings import bound_value, variables_in, with_blocks
from ..ir.scalars import Expr, same_shape, symbols_in
from ..ir.values import attributes_of, known_shape
from ..op.barriers import join_blocks, split_blocks
from ..op.checks import Requirement, check_requirements
from ..op.definition import Operator

Rule = Callable[["Block", Expr], Expr | None]
"""Given a binding's value, gives an equal one of the same shape, or None to leave it."""

_STAYS_JOINED = "tse.stays_joined"


class Declined(Exception):
    """Raised by a rule that found its pattern but cannot use it, for a reason worth telling."""

    def __init__(self, call: relax.Call, reason: str) -> None:
        self.node = attributes_of(call).get("node") or call.op.name.rpartition(".")[2]
        self.reason = reason

    def note(self) -> None:
        if (reasons := _reasons.get()) is not None:
            reasons[self.node] = self.reason


_reasons: ContextVar[dict[str, str] | None] = ContextVar("reasons", default=None)


@contextmanager
def noting_reasons() -> Iterator[dict[str, str]]:
    """Gives a dictionary in which the passes that run inside say, by node, why they declined."""
    reasons: dict[str, str] = {}
    token = _reasons.set(reasons)
    try:
        yield reasons
    finally:
        _reasons.reset(token)


class _Outside(NamedTuple):
    """The symbols that the function defines before a block, and those that it uses after."""

    defined: list[Expr]
    used: list[Expr]


class Block:
    """The bindings of one dataflow block, and ways to look at and add to them."""

    def __init__(self, bindings: Sequence[relax.Binding], outside: "_Outside") -> None:
        self.bindings = list(bindings)
        self._outside = outside
        self._values: dict[Expr, Expr] = {b.var: b.value for b in bindings}
        self._uses: Counter[Expr] | None = None
        self.emitted: list[relax.Binding] = []
        self._kept: list[Expr] = []
        self._reads: dict[relax.Binding, set[Expr]] = {}
        self._bb = relax.BlockBuilder()

    # Looking

    def origin(self, value: Expr) -> Expr:
        """The first variable that holds this value, looking through aliases and `match_cast`."""
        while isinstance(earlier := self._values.get(value), tvm.ir.Var | tvm.ir.Constant):
            value = earlier
        return value

    def definition(self, value: Expr) -> Expr:
        origin = self.origin(value)
        return self._values.get(origin, origin)

    def unaliased(self, value: Expr) -> Expr:
        """`origin`, but not through a `match_cast` that gives the sizes other names."""
        while isinstance(earlier := self._values.get(value), tvm.ir.Var | tvm.ir.Constant):
            if not _have_one_shape(value.ty, earlier.ty):
                break
            value = earlier
        return value

    def maker(self, value: Expr, operator: Operator | str = "") -> relax.Call | None:
        """The call that makes `value` with these very sizes, if it is to `operator` or any is."""
        made = self._values.get(self.unaliased(value))
        if not isinstance(made, relax.Call) or not isinstance(made.op, tvm.ir.Op):
            return None
        return self.call(made, operator) if operator else made

    def same(self, left: Expr, right: Expr) -> bool:
        return self.origin(left).same_as(self.origin(right))

    def call(self, value: Expr, operator: Operator | str) -> relax.Call | None:
        """The call that makes `value`, if it is to `operator`: ours, or a stock one by name."""
        made = self.definition(value)
        if isinstance(operator, Operator):
            return made if operator.matches(made) else None
        is_op = isinstance(made, relax.Call) and isinstance(made.op, tvm.ir.Op)
        return made if is_op and made.op.name == f"relax.{operator}" else None

    def member(self, value: Expr, operator: Operator, index: int) -> relax.Call | None:
        """The call to `operator` whose result number `index` is `value`."""
        made = self.definition(value)
        if isinstance(made, relax.TupleGetItem) and made.index == index:
            return self.call(made.tuple_value, operator)
        return None

    def is_used_once(self, value: Expr) -> bool:
        return self.use_count(value) <= 1

    def use_count(self, value: Expr) -> int:
        """The readers that the value had, under all its names, when this sweep began."""
        if self._uses is None:
            self._uses = Counter()
            for binding in self.bindings:
                is_alias = isinstance(binding.value, tvm.ir.Var)
                if not is_alias or not isinstance(binding.var, relax.DataflowVar):
                    self._uses.update(map(self.origin, variables_in(binding.value)))
                if not isinstance(binding.var, relax.DataflowVar):
                    self._uses[self.origin(binding.var)] += 1
        return self._uses[self.origin(value)]

    # Adding

    def scratch(self) -> "Block":
        """A block that sees the same values, and whose `emitted` bindings go nowhere."""
        other = Block([], self._outside)
        other._values = dict(self._values)
        return other

    def emit(self, value: Expr) -> Expr:
        """Binds a value, whose operands are bound already, before the binding being rewritten."""
        value = self._bb.normalize(value)
        variable = relax.DataflowVar("lv", value.ty)
        self._add(relax.VarBinding(variable, value))
        return variable

    def require(self, requirements: Sequence[Requirement], node: str) -> None:
        """Keeps the checks of an operator that a rule does away with."""
        if (check := check_requirements(requirements, node)) is not None:
            self.keep(check)

    def keep(self, check: Expr) -> None:
        """Emits a call that must run although nothing reads its result."""
        self._kept.append(self.emit(check))

    def rebind(self, variable: Expr, value: Expr) -> None:
        value = self._bb.normalize(value)
        if self._uses is not None and isinstance(value, tvm.ir.Var):
            self._uses[self.origin(value)] += self._uses[variable]
        if not tvm_ffi.structural_equal(value.ty, variable.ty):
            self._add(relax.MatchCast(variable, self.emit(value), variable.ty))
        else:
            self._add(relax.VarBinding(variable, value))

    def carry(self, binding: relax.Binding) -> None:
        self._add(binding)

    def _add(self, binding: relax.Binding) -> None:
        self.emitted.append(binding)
        self._values[binding.var] = binding.value

    # Rewriting

    def apply(self, *rules: Rule) -> None:
        """Makes one sweep for each rule, which is applied to each binding until it declines."""
        for rule in rules:
            for binding in self.bindings:
                value = original = binding.value
                while isinstance(value, relax.Call | relax.TupleGetItem):
                    if (better := self.attempt(rule, value)) is None:
                        break
                    value = self._bb.normalize(better)
                if value is original:
                    self._add(binding)
                elif isinstance(binding, relax.MatchCast):
                    self._add(relax.MatchCast(binding.var, self.emit(value), binding.ty))
                else:
                    self.rebind(binding.var, value)
            self.commit()

    def attempt(self, rule: Rule, value: Expr) -> Expr | None:
        """What the rule gives. If it declines, its reason is noted."""
        try:
            return rule(self, value)
        except Declined as declined:
            declined.note()
            return None

    def commit(self) -> None:
        """Makes what was emitted or carried the block's bindings, less those that nothing needs."""
        if self._kept:
            self._tie_kept()
        changed = len(self.emitted) != len(self.bindings) or any(
            new is not old for new, old in zip(self.emitted, self.bindings, strict=True)
        )
        if changed:
            self.bindings, self._uses = self._live(self.emitted), None
        self.emitted = []

    def _tie_kept(self) -> None:
        results = (b for b in reversed(self.emitted) if not isinstance(b.var, relax.DataflowVar))
        last = next(results, self.emitted[-1])
        place = next(i for i, binding in enumerate(self.emitted) if binding is last)
        later, self.emitted = self.emitted[place + 1 :], self.emitted[:place]
        inner = relax.DataflowVar("lv", last.var.ty)
        self._add(bound_value(last, inner, last.value))
        self.rebind(last.var, op.after(inner, *self._kept))
        self.emitted += later
        self._kept = []

    @property
    def earlier_symbols(self) -> list[Expr]:
        """The symbols that the function defines before this block."""
        return self._outside.defined

    def definitions(self, bindings: Iterable[relax.Binding]) -> list[list[Expr]]:
        return definitions(bindings, self._outside.defined)

    def _live(self, bindings: list[relax.Binding]) -> list[relax.Binding]:
        needed, live = set(self._outside.used), []
        for binding, names in reversed(
            list(zip(bindings, self.definitions(bindings), strict=True))
        ):
            if not isinstance(binding.var, relax.DataflowVar) or needed.intersection(names):
                live.append(binding)
                if binding not in self._reads:
                    self._reads[binding] = set(reads(binding))
                needed |= self._reads[binding]
        return live[::-1]


def _have_one_shape(first: Any, second: Any) -> bool:
    if tvm_ffi.structural_equal(first, second):
        return True
    if not isinstance(first, relax.TensorType) or not isinstance(second, relax.TensorType):
        return False
    left, right = known_shape(first), known_shape(second)
    return left is not None and right is not None and same_shape(left, right)


def definitions(bindings: Iterable[relax.Binding], named: Iterable[Expr]) -> list[list[Expr]]:
    """For each binding, its variable and the symbols that it is the first to name."""
    seen, defined = set(named), []
    for binding in bindings:
        own = symbols_in([binding.ty]) if isinstance(binding, relax.MatchCast) else []
        defined.append([binding.var, *(symbol for symbol in own if symbol not in seen)])
        seen.update(own)
    return defined


def reads(binding: relax.Binding) -> list[Expr]:
    """The variables and symbols that a binding mentions."""
    return [*variables_in(binding.value), *symbols_in([binding.value, binding.var.ty])]


def rewrite_blocks(function: relax.Function, rewrite: Callable[[Block], Any]) -> relax.Function:
    stays_joined = _STAYS_JOINED in function.attrs and len(function.body.blocks) == 1
    function = function if stays_joined else join_blocks(function)
    blocks = list(function.body.blocks)
    named = symbols_in([parameter.ty for parameter in function.params])
    for place, old in enumerate(blocks):
        if isinstance(old, relax.DataflowBlock):
            block = Block(
                old.bindings,
                _Outside(named, symbols_in([*blocks[place + 1 :], function.body.body])),
            )
            rewrite(block)
            blocks[place] = relax.DataflowBlock(block.bindings)
        if place + 1 < len(blocks):
            named = [*named, *symbols_in([binding.var.ty for binding in blocks[place].bindings])]
    function = with_blocks(function, blocks)
    return function if stays_joined else split_blocks(function)


def block_pass(name: str, rewrite: Callable[[Block], Any]) -> tvm.transform.Pass:
    """An ordinary TVM pass that rewrites each dataflow block."""

    def transform(function: relax.Function, _mod: tvm.IRModule, _context: Any) -> relax.Function:
        return rewrite_blocks(function, rewrite)

    return relax.transform.function_pass(transform, opt_level=0, name=name)


def in_one_block(passes: Sequence[tvm.transform.Pass], name: str) -> tvm.transform.Pass:
    """Runs block passes in turn. Each alone joins a function's blocks and splits them again, which
    takes longer than most rewrites do, so here that happens once for all."""

    def join(function: relax.Function, _mod: tvm.IRModule, _context: Any) -> relax.Function:
        return join_blocks(function).with_attr(_STAYS_JOINED, True)

    def split(function: relax.Function, _mod: tvm.IRModule, _context: Any) -> relax.Function:
        return split_blocks(function.without_attr(_STAYS_JOINED))

    first = relax.transform.function_pass(join, opt_level=0, name="JoinBlocks")
    last = relax.transform.function_pass(split, opt_level=0, name="SplitBlocks")
    return tvm.transform.Sequential([first, *passes, last], name=name)
