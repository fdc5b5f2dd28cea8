"""Gives one name to sizes that the model checks to be equal."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from .. import op
from ..ir.relax_workarounds import is_opaque_shape
from ..ir.scalars import Dim, Expr, as_expr, simplify, static, substitute, symbols_in
from ..ir.values import attributes_of, known_shape, shape_expr, tensor_type
from ..op.checks import AFTER, CHECK_SIZES
from ..op.operands import as_tensor
from .merge_checks import merge_checks
from .rewriting import Block, block_pass, reads


def UnifySizes() -> tvm.transform.Pass:
    """Gives one name to sizes that the model checks to be equal. Each input has a batch size of its
    own, so the importer checks and broadcasts wherever two meet. A check that fails anywhere fails
    the call, so all may be made first, and relied on.

    Before::

        y = broadcast(a, [size]) + broadcast(b, [size]); check_sizes([n == m]); concat([a, b])

    After, where `SimplifyDense` then drops the broadcasts::

        check_sizes([n == m]); b = match_cast(b, [n]); y = broadcast(a, [n]) + broadcast(b, [n])
    """
    return block_pass("UnifySizes", _unify)


def _unify(block: Block) -> None:
    checks = (binding.value for binding in block.bindings if CHECK_SIZES.matches(binding.value))
    if any(_equalities(condition) for check in checks for condition in check.args[0].fields):
        merge_checks(block)
        _Unifier(block).run()


def _is_name(size: Dim) -> bool:
    """Whether the size may stand for a symbol. Some of TVM's operators fail on a static zero."""
    return (static(size) or 0) > 0 or (not isinstance(size, int) and tvm.ir.is_prim_var(size))


def _equalities(condition: Expr) -> list[tuple[Expr, Expr]]:
    if isinstance(condition, tirx.And):
        return [*_equalities(condition.a), *_equalities(condition.b)]
    is_equality = isinstance(condition, tirx.EQ) and _is_name(condition.a) and _is_name(condition.b)
    return [(condition.a, condition.b)] if is_equality else []


class _Unifier:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._ages = {name: age for age, name in enumerate(dict.fromkeys(block.earlier_symbols))}
        #: What stands for a symbol, or for a variable, from here on.
        self._names: dict[Expr, Expr] = {}
        self._variables: dict[Expr, Expr] = {}
        #: What each symbol that only names an expression is.
        self._formulas: dict[Expr, Expr] = {}

    def run(self) -> None:
        block = self._block
        for binding, names in zip(block.bindings, block.definitions(block.bindings), strict=True):
            self._ages.update({name: len(self._ages) + i for i, name in enumerate(names[1:])})
            if self._is_affected(binding):
                self._rewrite(binding)
            else:
                block.carry(binding)
            made = block.definition(self._variables.get(binding.var, binding.var))
            if CHECK_SIZES.matches(binding.value) and CHECK_SIZES.matches(made):
                self._learn([pair for test in made.args[0].fields for pair in _equalities(test)])
            elif names[1:] and is_opaque_shape(made):
                pairs = zip(binding.ty.values, made.args[1].values, strict=True)
                self._formulas.update(pair for pair in pairs if pair[0] in set(names))
                self._learn([])
        block.commit()

    def _is_affected(self, binding: relax.Binding) -> bool:
        if not self._names:
            return False
        return any(x in self._names or x in self._variables for x in reads(binding))

    def _learn(self, equalities: list[tuple[Expr, Expr]]) -> None:
        while True:
            for left, right in equalities:
                self._join(self._names.get(left, left), self._names.get(right, right))
            formulas = [(name, self._scalar(formula)) for name, formula in self._formulas.items()]
            equalities = [pair for pair in formulas if _is_name(pair[1])]
            if not equalities:
                return
            for name, _ in equalities:
                del self._formulas[name]

    def _join(self, left: Expr, right: Expr) -> None:
        older, newer = sorted((left, right), key=lambda size: self._ages.get(size, -1))
        if static(newer) is None and not older.same_as(newer):
            self._names = {k: older if v.same_as(newer) else v for k, v in self._names.items()}
            self._names[newer] = older

    def _scalar(self, value: Expr) -> Expr:
        if self._names.keys().isdisjoint(symbols_in([value])):
            return value
        result = simplify(substitute(value, self._names))
        return tirx.const(result, value.ty.dtype) if isinstance(result, int) else result

    def _type(self, ty: Any) -> Any:
        if isinstance(ty, tvm.ir.TupleType):
            return tvm.ir.TupleType(list(map(self._type, ty.fields)))
        if self._names.keys().isdisjoint(symbols_in([ty])):
            return ty
        if not isinstance(ty, relax.TensorType | relax.ShapeType):
            return ty
        sizes = [self._scalar(as_expr(size)) for size in known_shape(ty) or ()]
        if isinstance(ty, relax.ShapeType):
            return relax.ShapeType(sizes)
        return tensor_type(sizes, ty.dtype)

    def _variable(self, variable: Expr) -> Expr:
        """The variable's value, with the names that its sizes have now."""
        known = self._variables.get(variable, variable)
        if not tvm_ffi.structural_equal(ty := self._type(known.ty), known.ty):
            self._variables[variable] = cast = relax.DataflowVar(variable.name, ty)
            self._block.carry(relax.MatchCast(cast, known, ty))
            return cast
        return known

    def _value(self, value: Expr) -> Expr:
        if tvm.ir.is_prim_expr(value):
            scalar = self._scalar(value)
            if isinstance(scalar, relax.Call):  # which Relax would bind to a variable
                return tirx.Select(as_expr(True), scalar, scalar)
            return scalar
        if isinstance(value, relax.ShapeExpr):
            return shape_expr(list(map(self._scalar, value.values)))
        if isinstance(value, relax.Tuple):
            return relax.BlockBuilder().normalize(relax.Tuple(list(map(self._value, value.fields))))
        if isinstance(value, relax.TupleGetItem):
            member = relax.TupleGetItem(self._value(value.tuple_value), value.index)
            return relax.BlockBuilder().normalize(member)
        if isinstance(value, relax.Call):
            first = 1 if AFTER.matches(value) else len(value.args)
            operands = list(map(self._value, value.args[:first]))
            operands += (self._variables.get(x, x) for x in value.args[first:])
            types = list(map(self._type, value.ty_args))
            return relax.Call(value.op, operands, value.attrs, types, ret_ty=self._type(value.ty))
        return self._variable(value) if type(value) in (relax.Var, relax.DataflowVar) else value

    def _rewrite(self, binding: relax.Binding) -> None:
        block, value = self._block, self._value(binding.value)
        if CHECK_SIZES.matches(value):
            value = _without_true_conditions(value)
        ty = self._type(binding.ty) if isinstance(binding, relax.MatchCast) else value.ty
        if not tvm_ffi.structural_equal(ty, value.ty):
            result = relax.DataflowVar("lv", ty)
            block.carry(relax.MatchCast(result, value, ty))
        else:
            result = value if type(value) in (relax.Var, relax.DataflowVar) else block.emit(value)
        self._variables[binding.var] = result
        if not isinstance(binding.var, relax.DataflowVar):
            block.rebind(binding.var, result)


def _without_true_conditions(check: relax.Call) -> Expr:
    parts = zip(*(x.fields for x in check.args), attributes_of(check)["texts"], strict=True)
    kept = [
        (test, list(numbers.fields), texts) for test, numbers, texts in parts if static(test) != 1
    ]
    return op.check_sizes(*map(list, zip(*kept, strict=True))) if kept else as_tensor(True, "bool")
