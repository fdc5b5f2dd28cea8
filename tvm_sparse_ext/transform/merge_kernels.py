"""Lets one kernel call a run of others, which spares the VM's work for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ..kernels.driver import Driver, allocator, as_subroutine, sizes_for, unproven_sizes
from ..limits import DEFAULT_MEMORY_LIMIT
from ..relax_utils import (
    GET_ITEM,
    add_kernel,
    known_shape,
    map_operands,
    shape_expr,
    shape_of,
    variables_in,
    with_blocks,
    without_unused_kernels,
)
from ..tir_utils import Expr, dtype_of, product, same_shape, symbols_in
from .rewriting import reads
from .steps import (
    KERNEL,
    READ_SIZES,
    RESHAPE,
    Step,
    groups_of,
    last_readers,
    results_among,
    results_of,
    size_sources,
    sources_of,
    split_off_last,
)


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


def _merge_function(module: _Module, function: relax.Function) -> relax.Function:
    result = function.body.body
    wanted = {*variables_in(result), *symbols_in([result, result.ty])}
    backwards: list[relax.Binding] = []
    for mergeable, group in reversed(groups_of(module.mod, function)):
        while group:
            group, run = split_off_last(group, wanted) if mergeable else ([], group)
            if mergeable and any(step.callee == KERNEL for step in run):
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


@dataclass(eq=False)
class _Memory:
    """A tensor, under whatever shape, that a kernel of the run writes."""

    pointer: Expr


class _Run:
    """Does in a driver what the VM would do. A value is a `_Memory`, a list for a tuple or a
    shape, or else the Relax value itself, which the VM then holds before the run."""

    def __init__(self, module: _Module, steps: Sequence[Step], wanted: set[Expr]) -> None:
        self._module, self._steps = module, steps
        self._driver = Driver(module.allocator, module.memory_limit)
        self._bb = relax.BlockBuilder()
        self._early = set(size_sources(steps, results_among(steps, wanted)))
        self._wanted = set(sources_of(steps, wanted))
        self._values: dict[Expr, Any] = {}
        self._inputs: dict[Expr, Expr] = {}
        self._outputs: list[Expr] = []
        self._before: list[relax.Binding] = []
        self._after: list[relax.Binding] = []

    def bindings(self) -> list[relax.Binding]:
        ends = last_readers(self._steps)
        for step in self._steps:
            if step in self._early or self._is_for_the_vm(step):
                self._before.append(step.binding)
            elif step.callee == KERNEL:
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

    def _is_for_the_vm(self, step: Step) -> bool:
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

    def _follow(self, step: Step) -> Any:
        binding, value, driver = step.binding, step.binding.value, self._driver
        if step.callee == READ_SIZES:
            return driver.read(self._pointer(value.args[0]), value.ty.ndim, dtype_of(value.args[0]))
        if step.callee == RESHAPE and step.can_fail:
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

    def _call(self, step: Step) -> None:
        call, driver = step.binding.value, self._driver
        kernel, operands = self._module.mod[call.args[0]], call.args[1].fields
        is_tuple, results = isinstance(call.ty, tvm.ir.TupleType), results_of(call)
        pointers = {x: self._pointer(x) for x in operands if not tvm.ir.is_prim_expr(x)}
        arguments = [pointers[x] if x in pointers else driver.value(x) for x in operands]
        shapes = [[x] if tvm.ir.is_prim_expr(x) else shape_of(x) for x in [*operands, *results]]
        for pair in unproven_sizes(kernel, shapes):
            driver.require_equal(*map(driver.value, pair))
        allocate = driver.add_output if step in self._wanted else driver.allocate
        made = [_Memory(allocate(shape_of(x), dtype_of(x))) for x in results]
        arguments += [*(x.pointer for x in made), *map(driver.value, sizes_for(kernel, shapes))]
        driver.call(self._module.subroutine(call.args[0]), arguments)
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
