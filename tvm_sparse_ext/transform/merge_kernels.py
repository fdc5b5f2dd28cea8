"""Lets one kernel call a run of others, which spares the VM's work for each."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..kernels.driver import Driver, allocator, as_subroutine, sizes_for
from ..limits import DEFAULT_MEMORY_LIMIT
from ..op.checks import AFTER
from ..relax_utils import (
    COPY,
    GET_ITEM,
    add_kernel,
    bound_value,
    callee_name,
    known_shape,
    map_operands,
    shape_expr,
    shape_of,
    variables_in,
    with_blocks,
    without_unused_kernels,
)
from ..tir_utils import Expr, dtype_of, product, same, same_shape, symbols_in
from .rewriting import definitions, reads

# TVM's passes for bfloat16 and float8 fail on pointers.
_POINTER_DTYPES = ("int", "uint", "bool", "float16", "float32", "float64")
_KERNEL, _RESHAPE, _READ_SIZES = "relax.call_tir", "relax.reshape", "relax.tensor_to_shape"


def MergeKernels(memory_limit: int = DEFAULT_MEMORY_LIMIT) -> tvm.transform.Pass:
    """On a CPU, the VM takes longer to allocate for a small kernel and call it than it runs.

    Before::

        n = tensor_to_shape(call_tir(count, x)); a = call_tir(pick, x): [n]; y = call_tir(sum, a)

    After, where `n` and `a` never reach the VM::

        y = alloc_tensor([]); driver(x, y)

    A result whose size a kernel finds is left to a further driver. The pass expects
    `RemovePurityChecking` first, and `HideSubroutines` last.
    """

    def transform(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        if Target.current().kind.name != "llvm":
            return mod
        module = _Module(mod.clone(), memory_limit)
        for name, function in mod.functions_items():
            if isinstance(function, relax.Function):
                module.mod[name] = _merge_function(module, function)
        return without_unused_kernels(module.mod)

    return tvm.transform.module_pass(transform, opt_level=0, name="MergeKernels")


class _Module:
    def __init__(self, mod: tvm.IRModule, memory_limit: int) -> None:
        self.mod, self.memory_limit = mod, memory_limit
        self.allocator = add_kernel(mod, "allocate", allocator())
        self.drivers: set[Expr] = set()
        self._subroutines: dict[Expr, Expr] = {}

    def subroutine(self, kernel: Expr) -> Expr:
        if kernel not in self._subroutines:
            function = as_subroutine(self.mod[kernel])
            self._subroutines[kernel] = add_kernel(self.mod, kernel.name_hint, function)
        return self._subroutines[kernel]


@dataclass(eq=False)
class _Step:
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
        if self.callee == _RESHAPE:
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


def _is_mergeable(mod: tvm.IRModule, step: _Step) -> bool:
    value = step.binding.value
    if step.callee == _KERNEL:
        operands = [x for x in value.args[1].fields if not tvm.ir.is_prim_expr(x)]
        fits = all(isinstance(x.ty, relax.TensorType) and _is_plain(x.ty) for x in operands)
        return fits and _is_plain(value.ty) and _takes_pointers(mod[value.args[0]])
    if step.callee == GET_ITEM:
        return isinstance(value.args[0].ty, relax.AnyType)  # a weight
    if step.callee in (_RESHAPE, _READ_SIZES, COPY):
        return _is_plain(value.args[0].ty) and _is_plain(value.ty)
    if isinstance(step.binding, relax.MatchCast):
        is_tuple = isinstance(value.ty, tvm.ir.TupleType)
        return not is_tuple and _is_plain(value.ty) and _is_plain(step.binding.ty)
    passes_on = isinstance(value, tvm.ir.Var | tvm.ir.Constant | relax.Tuple | relax.TupleGetItem)
    return passes_on and not tvm.ir.is_prim_expr(value)


def _takes_pointers(kernel: Any) -> bool:
    if not isinstance(kernel, tirx.PrimFunc):
        return False
    buffers = list(filter(tirx.is_buffer_var, kernel.params))
    scalars = list(filter(tvm.ir.is_prim_var, kernel.params))
    return len(buffers) + len(scalars) == len(kernel.params) and not any(x.strides for x in buffers)


def _steps_of(function: relax.Function) -> list[_Step]:
    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    named = definitions(bindings, symbols_in([x.ty for x in function.params]))
    steps: list[_Step] = []
    latest_check: list[Expr] = []
    for binding, names in zip(bindings, named, strict=True):
        waits = set(latest_check)
        if AFTER.matches(binding.value):
            waits.update(variables_in(binding.value))
            binding = bound_value(binding, binding.var, binding.value.args[0])
        needs = set(reads(binding)).difference(names)
        steps.append(_Step(binding, names, needs, callee_name(binding.value), waits))
        if steps[-1].callee == _KERNEL and not variables_in(binding.value):
            latest_check = [binding.var]  # a check of sizes, which all later steps may rely on
    return steps


def _merge_function(module: _Module, function: relax.Function) -> relax.Function:
    steps = _steps_of(function)
    groups = [
        (mergeable, list(group))
        for mergeable, group in itertools.groupby(steps, lambda s: _is_mergeable(module.mod, s))
    ]
    result = function.body.body
    wanted = {*variables_in(result), *symbols_in([result, result.ty])}
    backwards: list[relax.Binding] = []
    for mergeable, group in reversed(groups):
        while group:
            group, run = _split(group, wanted) if mergeable else ([], group)
            if mergeable and any(step.callee == _KERNEL for step in run):
                merged = _Run(module, run, wanted).bindings()
            else:
                merged = [step.binding for step in run]
            backwards += reversed(merged)
            wanted.update(name for binding in merged for name in reads(binding))
    return _check_parameters_once(module, function, backwards[::-1])


def _check_parameters_once(
    module: _Module, function: relax.Function, bindings: list[relax.Binding]
) -> relax.Function:
    """A driver checks its operands, so the VM need not know the type of what only drivers read."""
    operands: set[Expr] = set()
    known = {*variables_in(function.body.body), *symbols_in([function.ret_ty])}
    for binding in bindings:
        if getattr(binding.value, "op", None) in module.drivers:
            operands.update(binding.value.args)
            known.update(filter(tvm.ir.is_prim_var, binding.value.args))
        else:
            known.update(reads(binding))
    shapes = [
        known_shape(x.ty) if isinstance(x.ty, relax.TensorType | relax.ShapeType) else None
        for x in function.params
    ]
    mentions = Counter(
        name for shape in shapes for size in shape or () for name in symbols_in([size])
    )
    known.update(name for name, count in mentions.items() if count > 1)  # they must be equal
    untyped = {
        x: relax.Var(x.name, relax.AnyType())
        for x, shape in zip(function.params, shapes, strict=True)
        if x in operands
        and "global_symbol" in function.attrs
        and not known.intersection([x, *symbols_in(shape or ())])
    }
    block = relax.BindingBlock([map_operands(b, lambda x: untyped.get(x, x)) for b in bindings])
    return with_blocks(function, [block], [untyped.get(x, x) for x in function.params])


def _sources(steps: Sequence[_Step], wanted: set[Expr]) -> list[_Step]:
    """The steps that define what is wanted, as far back as the results of kernels."""
    wanted, found = set(wanted), []
    for step in reversed(steps):
        if wanted.intersection(step.names):
            found.append(step)
            is_kernel = step.callee == _KERNEL
            wanted.update(symbols_in([step.binding.value.ty]) if is_kernel else step.needs)
    return found[::-1]


def _results(steps: Sequence[_Step], wanted: set[Expr]) -> list[_Step]:
    return [step for step in _sources(steps, wanted) if step.callee == _KERNEL]


def _size_sources(steps: Sequence[_Step], results: Sequence[_Step]) -> list[_Step]:
    """What the VM must have done before it can allocate these results."""
    return _sources(steps, set(symbols_in([step.binding.value.ty for step in results])))


def _split(steps: Sequence[_Step], wanted: set[Expr]) -> tuple[list[_Step], list[_Step]]:
    """Earlier steps, and as few as must wait for them because the VM needs sizes from them."""
    late = [
        result
        for result in _results(steps, wanted)
        if any(s.callee == _KERNEL or s.can_fail for s in _size_sources(steps, [result]))
    ]
    needed = {name for step in _size_sources(steps, late) for name in step.names}
    for step in reversed(steps):
        if needed.intersection(step.names):
            needed.update(step.needs, step.waits)
    postponed = {step.binding.var for step in late} - needed
    first: list[_Step] = []
    last: list[_Step] = []
    for step in steps:
        waits = not late or postponed.intersection([step.binding.var, *step.needs, *step.waits])
        (last if waits else first).append(step)
        postponed.update(step.names if waits else ())
    return first, last


@dataclass(eq=False)
class _Memory:
    """A tensor, under whatever shape, that a kernel of the run writes."""

    pointer: Expr


class _Run:
    """Does in a driver what the VM would do. A value is a `_Memory`, a list for a tuple or a
    shape, or else the Relax value itself, which the VM then holds before the run."""

    def __init__(self, module: _Module, steps: Sequence[_Step], wanted: set[Expr]) -> None:
        self._module, self._steps = module, steps
        self._driver = Driver(module.allocator, module.memory_limit)
        self._bb = relax.BlockBuilder()
        self._early = set(_size_sources(steps, _results(steps, wanted)))
        self._wanted = set(_sources(steps, wanted))
        self._values: dict[Expr, Any] = {}
        self._inputs: dict[Expr, Expr] = {}
        self._outputs: list[Expr] = []
        self._before: list[relax.Binding] = []
        self._after: list[relax.Binding] = []

    def bindings(self) -> list[relax.Binding]:
        ends = _last_readers(self._steps)
        for step in self._steps:
            if step in self._early or self._is_for_the_vm(step):
                self._before.append(step.binding)
            elif step.callee == _KERNEL:
                self._call(step)
            else:
                self._values[step.binding.var] = self._follow(step)
                if step in self._wanted:
                    self._after.append(step.binding)
            for finished in ends.get(step, ()):
                made = self._values[finished.binding.var]
                for memory in made if isinstance(made, list) else [made]:
                    self._driver.release(memory.pointer)
        mod, driver = self._module.mod, self._driver
        entry = add_kernel(mod, "driver", driver.entry(add_kernel(mod, "steps", driver.body())))
        self._module.drivers.add(entry)
        arguments = [*self._inputs, *driver.scalars, *self._outputs]
        self._bind(self._before, relax.Call(entry, arguments, ret_ty=tvm.ir.TupleType([])))
        return [*self._before, *self._after]

    def _bind(self, bindings: list[relax.Binding], value: Expr) -> Expr:
        value = self._bb.normalize(value)
        bindings.append(relax.VarBinding(relax.Var("gv", value.ty), value))
        return bindings[-1].var

    def _is_for_the_vm(self, step: _Step) -> bool:
        """It takes apart what the VM holds, or only gives that another name."""
        value = step.binding.value
        if isinstance(step.binding, relax.MatchCast) and isinstance(value.ty, relax.TensorType):
            return False
        opens = step.callee == GET_ITEM or not isinstance(value, relax.Call)
        return opens and not any(x in self._values or self._driver.defines(x) for x in step.needs)

    def _value(self, operand: Expr) -> Any:
        if isinstance(operand, relax.ShapeExpr):
            return list(map(self._driver.value, operand.values))
        if isinstance(operand, relax.Tuple):
            return list(map(self._value, operand.fields))
        return self._values.get(operand, operand)

    def _pointer(self, operand: Expr) -> Expr:
        value = self._value(operand)
        if isinstance(value, _Memory):
            return value.pointer
        if value not in self._inputs:
            self._inputs[value] = self._driver.add_input(shape_of(value), dtype_of(value))
        return self._inputs[value]

    def _follow(self, step: _Step) -> Any:
        binding, value, driver = step.binding, step.binding.value, self._driver
        if step.callee == _READ_SIZES:
            return driver.read(self._pointer(value.args[0]), value.ty.ndim, dtype_of(value.args[0]))
        if step.callee == _RESHAPE and step.can_fail:
            driver.require_equal(
                *(driver.value(product(shape_of(x))) for x in (value.args[0], value))
            )
        if isinstance(value, relax.Call):
            return self._value(value.args[0])
        if isinstance(value, relax.TupleGetItem):
            whole = self._value(value.tuple_value)
            if isinstance(whole, list):
                return whole[value.index]
            return self._bind(self._before, relax.TupleGetItem(whole, value.index))
        if isinstance(binding, relax.MatchCast):
            is_tensor = isinstance(value.ty, relax.TensorType)
            sizes = list(map(driver.value, shape_of(value))) if is_tensor else self._value(value)
            for name, size in zip(known_shape(binding.ty) or (), sizes, strict=False):
                if name in set(step.names) and not driver.defines(name):
                    driver.define(name, size)
                else:
                    driver.require_equal(size, driver.value(name))
        return self._value(value)

    def _call(self, step: _Step) -> None:
        call, driver = step.binding.value, self._driver
        operands = list(call.args[1].fields)
        arguments = [None if tvm.ir.is_prim_expr(x) else self._pointer(x) for x in operands]
        arguments = [
            driver.value(x) if a is None else a for x, a in zip(operands, arguments, strict=True)
        ]
        is_tuple = isinstance(call.ty, tvm.ir.TupleType)
        results = [relax.Var("result", ty) for ty in (call.ty.fields if is_tuple else [call.ty])]
        allocate = driver.add_output if step in self._wanted else driver.allocate
        made = [_Memory(allocate(shape_of(x), dtype_of(x))) for x in results]
        shapes = [[] if tvm.ir.is_prim_expr(x) else shape_of(x) for x in [*operands, *results]]
        sizes = map(driver.value, sizes_for(self._module.mod[call.args[0]], shapes))
        driver.call(
            self._module.subroutine(call.args[0]), [*arguments, *(x.pointer for x in made), *sizes]
        )
        self._values[step.binding.var] = made if is_tuple else made[0]
        if step in self._wanted:
            tensors = list(map(self._output, results))
            value = self._bb.normalize(relax.Tuple(tensors)) if is_tuple else tensors[0]
            self._after.append(relax.VarBinding(step.binding.var, value))

    def _output(self, result: Expr) -> Expr:
        shape, dtype = shape_of(result), dtype_of(result)
        given = self._driver.output_shape(shape, dtype)
        tensor = self._bind(
            self._before, relax.op.builtin.alloc_tensor(shape_expr(given), dtype, 0)
        )
        self._outputs.append(tensor)
        if same_shape(given, shape):
            return tensor
        view = relax.Call(
            relax.ExternFunc("vm.builtin.reshape"), [tensor, shape_expr(shape)], ty_args=[result.ty]
        )
        return self._bind(self._after, view)


def _last_readers(steps: Sequence[_Step]) -> dict[_Step, list[_Step]]:
    """For a step, the kernels whose results nothing after it reads."""
    roots: dict[Expr, set[_Step]] = {}
    last: dict[_Step, _Step] = {}
    for step in steps:
        read = {root for name in step.needs for root in roots.get(name, ())}
        if step.callee == _KERNEL:
            roots[step.binding.var], last[step] = {step}, step
        elif step.callee != _READ_SIZES:
            roots[step.binding.var], read = read, set()
        last.update(dict.fromkeys(read, step))
    ends: dict[_Step, list[_Step]] = {}
    for kernel, reader in last.items():
        ends.setdefault(reader, []).append(kernel)
    return ends
