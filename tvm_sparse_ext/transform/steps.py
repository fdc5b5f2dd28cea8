"""The bindings of a lowered function as steps, and which of them can share a driver."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx

from ..op.checks import AFTER
from ..relax_utils import (
    COPY,
    GET_ITEM,
    bound_value,
    callee_name,
    known_shape,
    shape_of,
    variables_in,
)
from ..tir_utils import Expr, dtype_of, product, same, same_shape, static, symbols_in
from .rewriting import definitions, reads

# TVM's passes for bfloat16 and float8 fail on pointers.
_POINTER_DTYPES = ("int", "uint", "bool", "float16", "float32", "float64")
_MOST_KERNELS = 150  # LLVM takes more than linear time on one function
KERNEL, RESHAPE, READ_SIZES = "relax.call_tir", "relax.reshape", "relax.tensor_to_shape"


@dataclass(eq=False)
class Step:
    binding: relax.Binding
    #: The variables and symbols that it defines, and those that it needs.
    names: list[Expr]
    needs: set[Expr]
    callee: str
    #: The checks that it waits for, without reading them.
    waits: set[Expr]

    @property
    def can_fail(self) -> bool:
        """Of a step that is not a kernel: whether it relies on an earlier check."""
        value, ty = self.binding.value, self.binding.var.ty
        if self.callee == RESHAPE:
            return not same(product(shape_of(value.args[0])), product(shape_of(value)))
        if isinstance(self.binding, relax.MatchCast) and isinstance(ty, relax.TensorType):
            return not same_shape(shape_of(value), shape_of(self.binding.var))
        return isinstance(self.binding, relax.MatchCast) and len(self.names) <= ty.ndim


def _is_plain(ty: Any) -> bool:
    if isinstance(ty, tvm.ir.TupleType):
        return all(map(_is_plain, ty.fields))
    if isinstance(ty, relax.TensorType):
        has_pointer = ty.dtype is not None and str(ty.dtype.dtype).startswith(_POINTER_DTYPES)
        return has_pointer and known_shape(ty) is not None
    return isinstance(ty, relax.ShapeType) and ty.ndim >= 0


def _is_mergeable(mod: tvm.IRModule, step: Step) -> bool:
    value = step.binding.value
    if step.callee == KERNEL:
        kernel, operands = mod[value.args[0]], [*value.args[1].fields, *results_of(value)]
        is_known = isinstance(kernel, tirx.PrimFunc) and bool(kernel.attrs.get("s_tir"))
        return (
            is_known
            and len(kernel.params) == len(operands)
            and all(map(_fits, operands, kernel.params))
        )
    if step.callee == GET_ITEM:
        return isinstance(value.args[0].ty, relax.AnyType)  # a weight
    if step.callee in (RESHAPE, READ_SIZES, COPY):
        return _is_plain(value.args[0].ty) and _is_plain(value.ty)
    if isinstance(step.binding, relax.MatchCast):
        is_tuple = isinstance(value.ty, tvm.ir.TupleType)
        return not is_tuple and _is_plain(value.ty) and _is_plain(step.binding.ty)
    passes_on = isinstance(value, tvm.ir.Var | tvm.ir.Constant | relax.Tuple | relax.TupleGetItem)
    return passes_on and not tvm.ir.is_prim_expr(value)


def _fits(operand: Expr, parameter: Expr) -> bool:
    """Whether a plain pointer or a number is all that the parameter needs of the operand."""
    if not tirx.is_buffer_var(parameter):
        return tvm.ir.is_prim_expr(operand) and operand.ty == parameter.ty
    if not isinstance(operand.ty, relax.TensorType) or not _is_plain(operand.ty):
        return False
    alike = (dtype_of(operand), operand.ty.ndim) == (str(parameter.dtype), len(parameter.shape))
    return alike and not parameter.strides and static(parameter.elem_offset) == 0


def results_of(call: relax.Call) -> list[Expr]:
    """Stand-ins for the tensors that a kernel writes."""
    is_tuple = isinstance(call.ty, tvm.ir.TupleType)
    return [relax.Var("result", ty) for ty in (call.ty.fields if is_tuple else [call.ty])]


def _steps_of(function: relax.Function) -> list[Step]:
    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    named = definitions(bindings, symbols_in([x.ty for x in function.params]))
    steps: list[Step] = []
    latest_check: list[Expr] = []
    for binding, names in zip(bindings, named, strict=True):
        waits = set(latest_check)
        if AFTER.matches(binding.value):
            waits.update(variables_in(binding.value))
            binding = bound_value(binding, binding.var, binding.value.args[0])
        needs = set(reads(binding)).difference(names)
        steps.append(Step(binding, names, needs, callee_name(binding.value), waits))
        if steps[-1].callee == KERNEL and not variables_in(binding.value):
            latest_check = [binding.var]  # a check of sizes, which all later steps may rely on
    return steps


def groups_of(mod: tvm.IRModule, function: relax.Function) -> list[tuple[bool, list[Step]]]:
    """Consecutive steps, and whether a driver can take them."""
    steps = _steps_of(function)
    kernels = itertools.accumulate(int(step.callee == KERNEL) for step in steps)
    keys = {
        s: (_is_mergeable(mod, s), n // _MOST_KERNELS) for s, n in zip(steps, kernels, strict=True)
    }
    return [(key[0], list(group)) for key, group in itertools.groupby(steps, keys.__getitem__)]


def sources_of(steps: Sequence[Step], wanted: set[Expr]) -> list[Step]:
    """The steps that define what is wanted, as far back as the results of kernels."""
    wanted, found = set(wanted), []
    for step in reversed(steps):
        if wanted.intersection(step.names):
            found.append(step)
            is_kernel = step.callee == KERNEL
            wanted.update(symbols_in([step.binding.value.ty]) if is_kernel else step.needs)
    return found[::-1]


def results_among(steps: Sequence[Step], wanted: set[Expr]) -> list[Step]:
    return [step for step in sources_of(steps, wanted) if step.callee == KERNEL]


def size_sources(steps: Sequence[Step], results: Sequence[Step]) -> list[Step]:
    """What the VM must have done before it can allocate these results."""
    return sources_of(steps, set(symbols_in([step.binding.value.ty for step in results])))


def split_off_last(steps: Sequence[Step], wanted: set[Expr]) -> tuple[list[Step], list[Step]]:
    """Earlier steps, and as few as must wait for them because the VM needs sizes from them."""
    late = [
        result
        for result in results_among(steps, wanted)
        if any(s.callee == KERNEL or s.can_fail for s in size_sources(steps, [result]))
    ]
    needed = {name for step in size_sources(steps, late) for name in step.names}
    for step in reversed(steps):
        if needed.intersection(step.names):
            needed.update(step.needs, step.waits)
    postponed = {step.binding.var for step in late} - needed
    first: list[Step] = []
    last: list[Step] = []
    for step in steps:
        waits = not late or postponed.intersection([step.binding.var, *step.needs, *step.waits])
        (last if waits else first).append(step)
        postponed.update(step.names if waits else ())
    return first, last


def last_readers(steps: Sequence[Step]) -> dict[Step, list[Step]]:
    """For a step, the kernels whose results nothing after it reads."""
    roots: dict[Expr, set[Step]] = {}
    last: dict[Step, Step] = {}
    for step in steps:
        read = {root for name in step.needs for root in roots.get(name, ())}
        if step.callee == KERNEL:
            roots[step.binding.var], last[step] = {step}, step
        elif step.callee != READ_SIZES:
            roots[step.binding.var], read = read, set()
        last.update(dict.fromkeys(read, step))
    ends: dict[Step, list[Step]] = {}
    for kernel, reader in last.items():
        ends.setdefault(reader, []).append(kernel)
    return ends
