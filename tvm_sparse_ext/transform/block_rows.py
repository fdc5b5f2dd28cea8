"""Takes a block of rows at a time through all the operators that treat rows independently."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from ..ir.bindings import callee_name, variables_in
from ..ir.factors import factors_of
from ..ir.relax_workarounds import add_callback, as_function
from ..ir.scalars import (
    Expr,
    as_expr,
    static,
    symbols_in,
)
from ..ir.values import known_shape, shape_expr, shape_of
from ..op.indexing import BROADCAST
from ..op.rows import map_rows
from ..op.traits import Trait, has_trait
from . import matching
from .dense_forms import has_named_sizes
from .rewriting import Block, Declined, rewrite_blocks
from .row_axes import Rows, find_rows, is_known, mentions, rows_of_result, tensors_of
from .row_costs import costs_of_a_row, is_small

_LEAST_OPERATORS = 3
#: One of these makes blocks worth their cost. The rest fuse, and so never reach memory anyway.
_ANCHORS = "packed_matmul sliding_matmul join_columns gather fingerprint find_keys".split()


def BlockRows() -> tvm.transform.Pass:
    """Runs operators that treat rows independently on a block of rows at a time. Activations then
    stay in the cache, and the threads start once. It is for a CPU.

    Before::

        x = join_columns(n, ...); h = packed_matmul(x, ...); y = sigmoid(packed_matmul(h, ...))

    After, where `rows` is a function of those three::

        y = map_rows(rows, ..., [n], ...)
    """

    def transform(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        bb = relax.BlockBuilder(mod)
        for name, function in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
            if isinstance(function, relax.Function) and _has_anchor(function):
                bb.update_func(
                    name, rewrite_blocks(function, lambda block: _Planner(bb, block).run())
                )
        return bb.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="BlockRows")


def _has_anchor(function: relax.Function) -> bool:
    return any(
        matching.name_of(b.value) in _ANCHORS
        for block in function.body.blocks
        for b in block.bindings
    )


def _families(bindings: Sequence[relax.Binding]) -> dict[Expr, list[Expr]]:
    """For each symbol that is broadcast, or is broadcast to: the one that they all end in, and then
    the others, which are that or 1."""
    targets: dict[Expr, set[Expr]] = {}
    for call in (binding.value for binding in bindings if BROADCAST.matches(binding.value)):
        for own, size in zip(shape_of(call.args[0])[::-1], shape_of(call)[::-1], strict=False):
            if all(static(x) is None and tvm.ir.is_prim_var(x) for x in (own, size)):
                if not as_expr(own).same_as(size):
                    targets.setdefault(own, set()).add(size)
    families: dict[Expr, list[Expr]] = {}
    for size in targets:
        reached: set[Expr] = set()
        pending = [size]
        while pending:
            new = targets.get(pending.pop(), set()) - reached
            reached |= new
            pending += new
        if len(ends := reached - targets.keys()) == 1:
            top = ends.pop()
            families[size] = families.setdefault(top, [top])
            families[size].append(size)
    return families


class _Planner:
    """Holds back each operator that works row by row until something else needs its result."""

    def __init__(self, bb: relax.BlockBuilder, block: Block) -> None:
        self._bb, self._block = bb, block
        self._families = _families(block.bindings)
        self._held: dict[Expr, relax.Binding] = {}
        self._rows: dict[Expr, Rows] = {}
        self._readers = Counter(x for b in block.bindings for x in variables_in(b.value))
        #: The held variables that are connected to each, as one list that they share.
        self._groups: dict[Expr, list[Expr]] = {}
        self._places = {binding.var: place for place, binding in enumerate(block.bindings)}

    def run(self) -> None:
        for binding in self._block.bindings:
            if (rows := self._rows_of(binding)) is not None:
                self._hold(binding, rows)
                continue
            for variable in variables_in(binding.value):
                if self._release(variable) and (reason := self._obstacle(binding.value)):
                    Declined(binding.value, reason).note()
            self._block.carry(binding)
        while self._held:
            self._release(next(iter(self._held)))
        self._block.commit()

    def _obstacle(self, value: Expr) -> str:
        """Why an operator cannot be held, unless it only passes a result on."""
        if not callee_name(value) or has_trait(value, Trait.VIEW):
            return ""
        if is_known(value) and all(map(has_named_sizes, [value, *tensors_of(value)])):
            if not is_small(value, symbols_in([value.ty])):
                return "its rows or its weights are large enough to share out by themselves"
        return "it does not treat the rows of the batch independently"

    def _family(self, size: Expr) -> list[Expr]:
        return self._families.get(size, [size])

    def _rows_of(self, binding: relax.Binding) -> Rows | None:
        value = binding.value
        if not isinstance(binding, relax.VarBinding):
            return None
        if type(value) in (relax.Var, relax.DataflowVar):
            return self._rows.get(value)
        if not is_known(value) or not all(map(has_named_sizes, [value, *tensors_of(value)])):
            return None
        if matching.name_of(value) == "concat" and not isinstance(value.args[0], relax.Tuple):
            return None
        tensors = tensors_of(value)
        held = [self._rows[x].size for x in tensors if x in self._rows]
        if not held and matching.name_of(value) == "reshape":
            return None  # it costs nothing where it is
        for size in dict.fromkeys([*held, *map(_leading_symbol, [value, *tensors])]):
            if size is not None and (rows := self._rows_along(value, self._family(size))):
                return rows
        return None

    def _rows_along(self, call: relax.Call, family: list[Expr]) -> Rows | None:
        sizes, given = set(family), []
        for tensor in tensors_of(call):
            rows = self._rows.get(tensor)
            if rows is None and mentions([tensor.ty], sizes):
                rows = find_rows(tensor, sizes)
                if rows is None or static(rows.leading(shape_of(tensor))) != 1:
                    return None
            if rows is not None and rows.size not in sizes:
                return None
            given.append(rows)
        result = rows_of_result(call, given, sizes)
        return result if result is not None and is_small(call, family) else None

    def _hold(self, binding: relax.Binding, rows: Rows) -> None:
        groups = {id(g): g for x in variables_in(binding.value) if (g := self._groups.get(x))}
        group, *others = sorted(groups.values(), key=len, reverse=True) or [[]]
        for variable in [*(x for other in others for x in other), binding.var]:
            group.append(variable)
            self._groups[variable] = group
        self._held[binding.var], self._rows[binding.var] = binding, rows

    def _release(self, variable: Expr) -> bool:
        """Emits the held operators that are connected to this one. Gives whether in blocks."""
        if variable not in self._held:
            return False
        group = [
            self._held.pop(x) for x in sorted(self._groups[variable], key=self._places.__getitem__)
        ]
        family = self._family(self._rows[variable].size)
        inside, results = self._outlinable(group, family[0])
        operators = [matching.name_of(binding.value) for binding in inside]
        count = sum(name not in ("", "reshape") for name in operators)
        if count >= _LEAST_OPERATORS and set(operators) & set(_ANCHORS) and results:
            self._outline(inside, results, family)
        else:
            inside = []
        done = {binding.var for binding in inside}
        for binding in group:
            del self._rows[binding.var], self._groups[binding.var]
            if binding.var not in done:
                self._block.carry(binding)
        return bool(inside)

    def _outlinable(
        self, group: list[relax.Binding], top: Expr
    ) -> tuple[list[relax.Binding], list[Expr]]:
        """The bindings that can go into a function whose results all start with the rows, and
        those results."""
        while True:
            reads = Counter(x for binding in group for x in variables_in(binding.value))
            results = [
                x
                for x in (binding.var for binding in group)
                if self._readers[x] > reads[x] or not isinstance(x, relax.DataflowVar)
            ]
            unfit = {x for x in results if not self._starts_with(x, top)}
            if not unfit:
                return group, results
            for binding in group:
                if not unfit.isdisjoint(variables_in(binding.value)):
                    unfit.add(binding.var)
            group = [binding for binding in group if binding.var not in unfit]

    def _starts_with(self, variable: Expr, size: Expr) -> bool:
        rows = self._rows[variable]
        return rows.size.same_as(size) and static(rows.leading(shape_of(variable))) == 1

    def _outline(self, group: list[relax.Binding], results: list[Expr], family: list[Expr]) -> None:
        bb = relax.BlockBuilder()
        members = bb.normalize(relax.Tuple(results))
        whole = relax.Var("results", members.ty)
        body = relax.SeqExpr(
            [relax.DataflowBlock([*group, relax.VarBinding(whole, members)])], whole
        )
        function, (sizes, *tensors) = as_function(body)
        places = {size: place for place, size in enumerate(sizes.values)}
        calls = [binding.value for binding in group if isinstance(binding.value, relax.Call)]
        made = self._block.emit(
            map_rows(
                add_callback(self._bb, function, "rows"),
                costs_of_a_row(calls, family),
                [shape_expr(shape_of(x)) for x in results],
                sizes,
                *tensors,
                row_sizes=[places[size] for size in family if size in places],
            )
        )
        for place, variable in enumerate(results):
            member = relax.TupleGetItem(made, place) if len(results) > 1 else made
            self._block.rebind(variable, member)


def _leading_symbol(tensor: Expr) -> Expr | None:
    """The one symbol in the first size that is not 1."""
    first = next((size for size in known_shape(tensor.ty) or () if static(size) != 1), 1)
    symbols = [] if (factors := factors_of(first)) is None else list(factors.symbols.elements())
    return symbols[0] if len(symbols) == 1 else None
