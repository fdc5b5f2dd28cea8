"""Gives `main` the calling convention of a saved model."""

from collections.abc import Collection

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..ir.bindings import map_operands, variables_in, with_blocks
from ..ir.relax_workarounds import GET_ITEM, function_scope
from ..ir.scalars import Expr, const, dtype_of, is_float
from ..ir.values import constant_array, is_constant
from ..op.checks import AFTER

_EMBEDDED_BYTES = 16384
_VIEWS = {f"relax.{name}" for name in ("reshape", "expand_dims", "squeeze", "flatten")}


def with_weights_apart(
    mod: tvm.IRModule, unused: Collection[str], all_floats: bool = False
) -> tuple[tvm.IRModule, list[np.ndarray]]:
    """`main` loses its `unused` parameters and gains a last one, the list of large constants that
    is returned too. With `all_floats` nothing that training changes can become part of a kernel."""
    main = mod["main"]
    table = relax.Var("weights", relax.AnyType())
    reads: dict[Expr, relax.VarBinding] = {}
    bb = relax.BlockBuilder()

    def lift(operand: Expr) -> Expr:
        if not is_constant(operand):
            return operand
        if _is_embedded(constant_array(operand)) and not (
            all_floats and is_float(dtype_of(operand))
        ):
            return operand
        if operand not in reads:
            # This builtin gives a typed result without a check of its own; each kernel has one.
            read = relax.call_pure_packed(GET_ITEM, table, const(len(reads)), ty_args=operand.ty)
            reads[operand] = relax.VarBinding(relax.Var("weight", operand.ty), bb.normalize(read))
        return reads[operand].var

    blocks = [
        type(block)([map_operands(binding, lift) for binding in block.bindings])
        for block in main.body.blocks
    ]
    parameters = [parameter for parameter in main.params if parameter.name not in unused]
    if reads:
        blocks, parameters = (
            [relax.BindingBlock(list(reads.values())), *blocks],
            [*parameters, table],
        )
    mod = mod.clone()
    mod["main"] = with_blocks(main, blocks, parameters)
    return mod, [constant_array(constant) for constant in reads]


def _is_embedded(array: np.ndarray) -> bool:
    """TVM cannot load a constant that is empty, unless its first size is zero."""
    return array.nbytes <= _EMBEDDED_BYTES and (array.size > 0 or not len(array))


def with_own_results(mod: tvm.IRModule) -> tvm.IRModule:
    """Copies a result that would share memory with an input, a constant or another result."""
    main = mod["main"]
    values = {b.var: b.value for block in main.body.blocks for b in block.bindings}

    def owner(value: Expr) -> Expr:
        while True:
            made = values.get(value, value)
            if isinstance(made, relax.TupleGetItem) and isinstance(
                owner(made.tuple_value), relax.Tuple
            ):
                value = owner(made.tuple_value).fields[made.index]
            elif isinstance(made, relax.Call) and (
                AFTER.matches(made) or getattr(made.op, "name", "") in _VIEWS
            ):
                value = made.args[0]
            elif isinstance(made, tvm.ir.Var | tvm.ir.Constant) and not made.same_as(value):
                value = made
            else:
                return made if isinstance(made, relax.Tuple) else value

    bb, result, taken = relax.BlockBuilder(), main.body.body, set(main.params)
    with function_scope(bb, "copies", []):
        is_tuple = isinstance(result.ty, tvm.ir.TupleType)
        members = (
            [relax.TupleGetItem(result, i) for i in range(len(result.ty.fields))]
            if is_tuple
            else [result]
        )
        owned, copied = [], False
        for member in members:
            source = owner(member)
            if source in taken or is_constant(source) or isinstance(values.get(source), relax.If):
                member, copied = bb.emit(op.copy(member)), True
            owned.append(member)
            taken.add(source)
        copies = bb.emit_func_output(owned if is_tuple and len(owned) > 1 else owned[0])
    if not copied and not (is_tuple and len(owned) == 1):
        return mod
    body, mod = bb.get()[copies].body, mod.clone()
    mod["main"] = with_blocks(main, [*main.body.blocks, *body.blocks], result=body.body)
    return mod


def size_parameters(main: relax.Function) -> list[str]:
    """The parameters that are only ever read as sizes, and so need not be on the device."""
    on_device = set(variables_in(main.body.body))
    for binding in reversed([binding for block in main.body.blocks for binding in block.bindings]):
        value = binding.value
        name = getattr(value.op, "name", "") if isinstance(value, relax.Call) else ""
        only_passes_on = name in _VIEWS or isinstance(value, tvm.ir.Var)
        if name != "relax.tensor_to_shape" and (binding.var in on_device or not only_passes_on):
            on_device.update(variables_in(value))
    return [parameter.name for parameter in main.params if parameter not in on_device]
