"""The pass that gives the VM one call to make for a whole function."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ..ir.bindings import without_unused_functions
from ..ir.scalars import Expr, nodes_in, static
from ..ir.values import constant_array, known_shape
from ..limits import DEFAULT_MEMORY_LIMIT
from ..runtime.signature import TensorSpec
from . import codegen, targets
from .code import module_of
from .program import Kernel, NeedsTheVm, Program, write_program
from .vm_entry import MOST_AXES, grow_function, packed_function


def WholeProgram(memory_limit: int = DEFAULT_MEMORY_LIMIT) -> tvm.transform.Pass:
    """Compiles each public function into one native function, as `tse.compile` does.

    Before::

        n = tensor_to_shape(call_tir(count, x)); a = call_tir(pick, x): [n]; y = call_tir(sum, a)

    After, with the code in the module's `external_mods`::

        y = call_pure_packed("main_program", x)

    It leaves alone a function that needs the VM: one that still has operators, or calls a packed
    function, a closure or itself. For a GPU it changes nothing.
    """

    def transform(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        target = Target.current(allow_none=True) or targets.host_target()
        if not targets.runs_programs(target):
            return mod
        functions = {n: f for n, f in mod.functions_items() if isinstance(f, relax.Function)}
        called = set(nodes_in(list(functions.values()), tvm.ir.GlobalVar))
        result, written = mod.clone(), [grow_function()]
        kernels: dict[str, Kernel] = {}
        for name, function in sorted(functions.items(), key=lambda item: item[0].name_hint):
            is_entry = "global_symbol" in function.attrs and name not in called
            if not is_entry or not re.fullmatch(r"\w+", name.name_hint, re.ASCII):
                continue
            with suppress(NeedsTheVm):
                program = write_program(mod, name.name_hint, target, memory_limit)
                inputs = [_spec(x.name, x.ty) for x in function.params]
                outputs = [_spec("", ty) for ty in _tensor_types(function.ret_ty)]
                entry = f"{name.name_hint}_program"
                written += [packed_function(entry, program, inputs, outputs), *program.functions]
                kernels |= {kernel.symbol: kernel for kernel in program.kernels}
                del result[name]
                result[name.name_hint] = _caller(function, entry, program)
        if len(written) == 1:
            return mod
        code = codegen.lower_kernels(list(kernels.values()), target, is_native=False)
        code.update(codegen.lower_routines(module_of(written), target))
        modules = [*(mod.attrs.get("external_mods") or ()), codegen.llvm_module(code, target)]
        return without_unused_functions(result).with_attr("external_mods", modules)

    return tvm.transform.module_pass(transform, opt_level=0, name="WholeProgram")


def _spec(name: str, ty: Any) -> TensorSpec:
    if not isinstance(ty, relax.TensorType) or ty.dtype is None or not 0 <= ty.ndim <= MOST_AXES:
        raise NeedsTheVm("a result is not a tensor of known rank and type")
    shape = known_shape(ty)
    sizes = (None,) * ty.ndim if shape is None else tuple(map(static, shape))
    return TensorSpec(name, str(ty.dtype.dtype), sizes)


def _tensor_types(ty: Any) -> list[Any]:
    if not isinstance(ty, tvm.ir.TupleType):
        return [ty]
    return [leaf for member in ty.fields for leaf in _tensor_types(member)]


def _caller(function: relax.Function, entry: str, program: Program) -> relax.Function:
    """The function that calls the program. That checks its operands, so the VM is told no types
    that it would check again."""
    parameters = [relax.Var(x.name, relax.AnyType()) for x in function.params]
    # TVM cannot load some empty constants, and nothing reads them.
    constants = [x if constant_array(x).size else relax.const(0) for x in program.constants]
    count, is_tuple = len(program.output_places), isinstance(function.ret_ty, tvm.ir.TupleType)
    bb = relax.BlockBuilder()

    def nested(ty: Any, members: Iterator[Expr]) -> Expr:
        is_nest = isinstance(ty, tvm.ir.TupleType)
        return relax.Tuple([nested(x, members) for x in ty.fields]) if is_nest else next(members)

    with bb.function("caller", parameters):
        is_flat = not is_tuple or 1 < count == len(function.ret_ty.fields)
        if is_flat or count == 1:
            ty = relax.AnyType()
        else:
            ty = tvm.ir.TupleType([relax.AnyType()] * count)
        result = bb.emit(relax.call_pure_packed(entry, *parameters, *constants, ty_args=ty))
        if not is_flat:
            members = [result] if count == 1 else [result[i] for i in range(count)]
            result = nested(function.ret_ty, iter(members))
        caller = bb.emit_func_output(result)
    return bb.get()[caller].with_attrs(dict(function.attrs))
