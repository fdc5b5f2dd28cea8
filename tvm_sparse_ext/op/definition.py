"""Registers an operator with Relax from its builder, type relation and legalization."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import tvm
import tvm.relax.script.parser
from tvm import relax, tirx

from ..errors import InvalidInputError
from ..ir.scalars import Expr, as_expr, dtype_of, symbols_in
from ..ir.values import attributes_of, fields, known_shape, shape_of, tensor_type
from .kernel_calls import call_kernel
from .traits import Trait, declare

Function = TypeVar("Function", bound=Callable[..., Any])

SCRIPT_NAMESPACE = types.SimpleNamespace()
"""`R.sparse` in TVMScript."""
tvm.relax.script.parser.sparse = SCRIPT_NAMESPACE

_OPERATORS: dict[str, "Operator"] = {}
_levels = itertools.count(10)

_KINDS: dict[str, tuple[str, Any]] = {
    "Tensor": ("a tensor", relax.TensorType),
    "Shape": ("a shape or an integer vector", (relax.ShapeType, relax.TensorType)),
    "Scalar": ("an integer expression", tvm.ir.PrimType),
    "Tuple": ("a tuple", tvm.ir.TupleType),
    "Any": ("any value", object),
}


class _Argument(NamedTuple):
    name: str
    kind: str
    #: Whether any number of operands may stand here, none too.
    repeats: bool

    @classmethod
    def parse(cls, text: str) -> "_Argument":
        name, _, kind = (part.strip() for part in text.partition(":"))
        if kind not in _KINDS:
            raise ValueError(f"the argument {name} must be one of {', '.join(_KINDS)}")
        return cls(name.removeprefix("*"), kind, name.startswith("*"))


class Operator:
    """The Relax operator `relax.sparse.<name>`.

    `arguments` is like `"data: Tensor, shape: Shape, *others: Any"`. A `Scalar` is an integer
    expression, a `Shape` a Relax shape or an integer vector, and a `Tuple` a list of values.

    Its three parts take the operands by position and the attributes by keyword. The relation may
    put new symbols in its types, for sizes that depend on data; Relax sees those as unknown.
    """

    def __init__(self, name: str, arguments: str, traits: Trait = Trait.NONE) -> None:
        self.name = name
        self._key = f"relax.sparse.{name}"
        self._relation: Callable[..., Any]
        self._arguments = [_Argument.parse(text) for text in arguments.split(",") if text.strip()]
        if self._key in _OPERATORS:
            raise ValueError(f"there is an operator named {name} already")
        _OPERATORS[self._key] = self
        declare(self._key, traits)
        self._register("FPurity", True)
        self._register("FDataDependent", True)
        self._register("RequiresArgumentShapes", False)
        registered = tvm.ir.Op.get(self._key)
        for argument in self._arguments:
            registered.add_argument(argument.name, argument.kind, _KINDS[argument.kind][0])
        repeats = any(argument.repeats for argument in self._arguments)
        registered.set_num_inputs(-1 if repeats else len(self._arguments))

    def __call__(self, *operands: Any, **attributes: Any) -> relax.Call:
        arguments = [_operand(operand) for operand in operands]
        given = {
            key: value for key, value in attributes.items() if value is not None and value != ""
        }
        attrs = tvm.ir.make_node("ir.DictAttrs", **given) if given else None
        return relax.Call(tvm.ir.Op.get(self._key), arguments, attrs)

    def matches(self, value: Expr | None) -> bool:
        return operator_of(value) is self

    def builder(self, function: Function) -> Function:
        setattr(SCRIPT_NAMESPACE, self.name, function)
        return function

    def relation(self, function: Function) -> Function:
        self._relation = function
        self._register("FInferType", self._infer_type)
        return function

    def legalization(self, function: Function) -> Function:
        def legalize(bb: relax.BlockBuilder, call: relax.Call) -> Expr:
            operands = [_with_named_sizes(bb, operand) for operand in call.args]
            return function(bb, *operands, **attributes_of(call))

        self._register("FLegalize", legalize)
        return function

    def is_kernel(self, compute: Callable[..., Any]) -> None:
        """A legalization that passes the operands and the attributes straight to one kernel."""

        @self.legalization
        def legalize(bb: relax.BlockBuilder, *operands: Expr, **attributes: Any) -> Expr:
            unpacked = (list(x.fields) if isinstance(x, relax.Tuple) else x for x in operands)
            return call_kernel(bb, compute, *unpacked, **attributes)

    def result_types(self, call: relax.Call) -> list[Any]:
        attributes = attributes_of(call)
        try:
            self._check_operands(list(call.args))
            result = self._relation(*call.args, **attributes)
        except InvalidInputError as error:
            shown = ", ".join(_show(operand) for operand in call.args)
            where = attributes.get("node") or self.name
            raise InvalidInputError(f"{where}: {error}; the operands are {shown}") from None
        return result if isinstance(result, list) else [result]

    def _check_operands(self, operands: list[Expr]) -> None:
        fixed = [argument for argument in self._arguments if not argument.repeats]
        rest = self._arguments[len(fixed) :]
        if len(operands) < len(fixed) or (len(operands) > len(fixed) and not rest):
            raise InvalidInputError(f"it takes {', '.join(x.name for x in self._arguments)}")
        for argument, operand in zip([*fixed, *rest * len(operands)], operands, strict=False):
            wanted, types = _KINDS[argument.kind]
            if not isinstance(operand.ty, types):
                raise InvalidInputError(f"{argument.name} must be {wanted}")

    def _infer_type(self, call: relax.Call, _bb: relax.BlockBuilder) -> Any:
        scalars = [x for x in _flatten(call.args) if tvm.ir.is_prim_expr(x)]
        defined = set(symbols_in([*scalars, *(operand.ty for operand in call.args)]))
        results = [
            ty
            if defined.issuperset(symbols_in([ty]))
            else relax.TensorType(None, ty.dtype, ndim=ty.ndim)
            for ty in self.result_types(call)
        ]
        return results[0] if len(results) == 1 else tvm.ir.TupleType(results)

    def _register(self, key: str, value: Any) -> None:
        """Sets an attribute of the operator. A later value replaces an earlier one, which TVM
        allows only at a higher level."""
        tvm.ir.register_op_attr(self._key, key, value, next(_levels))


def kernel_operator(
    kernel: Callable[..., Any], arguments: str, relation: Callable[..., Any]
) -> Callable[..., relax.Call]:
    """The builder of an operator that is one call of a kernel, whose name and docstring it has.
    It takes the operands by position, and the kernel's other arguments by keyword."""
    operator = Operator(kernel.__name__, arguments)
    operator.relation(relation)
    operator.is_kernel(kernel)

    @functools.wraps(kernel)
    def build(*operands: Any, **attributes: Any) -> relax.Call:
        return operator(*operands, **attributes)

    return operator.builder(build)


def find_operator(name: str) -> Operator:
    """The operator `relax.sparse.<name>`, such as `"gather"`."""
    if (operator := _OPERATORS.get(f"relax.sparse.{name}")) is None:
        raise ValueError(f"there is no operator named {name}")
    return operator


def operator_of(value: Expr | None) -> Operator | None:
    if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
        return _OPERATORS.get(value.op.name)
    return None


def emit(bb: relax.BlockBuilder, call: relax.Call) -> Any:
    """Emits one of these operators and gives each data-dependent size a fresh symbol.

    Stock operators need every size named before they can be compiled. Returns the result, or a
    list when the operator has several.
    """
    call = bb.normalize(call)
    results = fields(bb, bb.emit(call))
    operator = operator_of(call)
    if operator is not None and any(known_shape(result.ty) is None for result in results):
        results = [
            bb.match_cast(result, ty) if known_shape(result.ty) is None else result
            for result, ty in zip(results, operator.result_types(call), strict=True)
        ]
    return results[0] if len(results) == 1 else results


def _operand(value: Any) -> Expr:
    if isinstance(value, list | tuple):
        return relax.Tuple([_operand(member) for member in value])
    value = as_expr(value)
    # Relax would bind a bare scalar call to a variable, which the VM cannot use as a size.
    is_scalar_call = isinstance(value, relax.Call) and tvm.ir.is_prim_expr(value)
    return tirx.Select(as_expr(True), value, value) if is_scalar_call else value


def _flatten(operands: Any) -> list[Expr]:
    groups = (_flatten(x.fields) if isinstance(x, relax.Tuple) else [x] for x in operands)
    return [member for group in groups for member in group]


def _with_named_sizes(bb: relax.BlockBuilder, operand: Expr) -> Expr:
    ty = operand.ty
    if isinstance(operand, relax.Tuple):
        return relax.Tuple([_with_named_sizes(bb, member) for member in operand.fields])
    if isinstance(ty, relax.TensorType) and not isinstance(ty.shape, relax.ShapeExpr):
        return bb.match_cast(operand, tensor_type(shape_of(operand), dtype_of(operand)))
    if isinstance(ty, relax.ShapeType) and ty.values is None:
        return bb.match_cast(operand, relax.ShapeType(shape_of(operand)))
    return operand


def _show(operand: Expr) -> str:
    ty = operand.ty
    if isinstance(operand, relax.Tuple):
        return f"({', '.join(map(_show, operand.fields))})"
    if not isinstance(ty, relax.TensorType | relax.ShapeType):
        return str(operand)
    shape = ["..."] if ty.ndim < 0 else (known_shape(ty) or ["?"] * ty.ndim)
    kind = "shape" if isinstance(ty, relax.ShapeType) else ty.dtype and ty.dtype.dtype
    return f"{kind}[{', '.join(map(str, shape))}]"
