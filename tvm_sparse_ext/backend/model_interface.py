"""Gives `main` the calling convention of a saved model."""

from collections.abc import Callable, Collection

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..ir.bindings import callee_name, map_operands, variables_in, with_blocks
from ..ir.relax_workarounds import GET_ITEM, function_scope
from ..ir.scalars import Expr, const, dtype_of, is_float
from ..ir.values import constant_array, is_constant
from ..op.checks import AFTER
from ..op.loops import LOOP
from ..op.traits import Trait, has_trait
from .program.writer import WEIGHT

_EMBEDDED_BYTES = 16384


def _lifted(
    function: relax.Function,
    weights: dict[Expr, int],
    is_weight: Callable[[Expr], bool],
    reader: str,
    *operands: Expr,
) -> relax.Function:
    """The function with `reader(*operands, number)` for each such constant, added to `weights`."""
    reads: dict[Expr, relax.VarBinding] = {}
    bb = relax.BlockBuilder()

    def lift(operand: Expr) -> Expr:
        if not is_constant(operand) or not is_weight(operand):
            return operand
        if operand not in reads:
            number = const(weights.setdefault(operand, len(weights)))
            read = relax.call_pure_packed(reader, *operands, number, ty_args=operand.ty)
            reads[operand] = relax.VarBinding(relax.Var("weight", operand.ty), bb.normalize(read))
        return reads[operand].var

    blocks = [
        type(block)([map_operands(binding, lift) for binding in block.bindings])
        for block in function.body.blocks
    ]
    first = [relax.BindingBlock(list(reads.values()))] if reads else []
    return with_blocks(function, [*first, *blocks])


def _taking(main: relax.Function, unused: Collection[str], *more: Expr) -> relax.Function:
    parameters = [parameter for parameter in main.params if parameter.name not in unused]
    return with_blocks(main, main.body.blocks, [*parameters, *more])


def for_program(
    mod: tvm.IRModule, unused: Collection[str]
) -> tuple[tvm.IRModule, list[np.ndarray]]:
    """The module as a program takes it, and its weights. `main` loses its `unused` parameters, and
    each function reads `WEIGHT(number)` for what training changes, so that none of that becomes
    part of a kernel."""

    def is_weight(constant: Expr) -> bool:
        return is_float(dtype_of(constant)) or not _is_embedded(constant_array(constant))

    weights: dict[Expr, int] = {}
    mod = mod.clone()
    for name, function in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(function, relax.Function):
            mod[name] = _lifted(function, weights, is_weight, WEIGHT)
    mod["main"] = _taking(mod["main"], unused)
    return mod, list(map(constant_array, weights))


def for_vm(mod: tvm.IRModule, unused: Collection[str]) -> tuple[tvm.IRModule, list[np.ndarray]]:
    """The module as the VM takes it, and its large constants. `main` loses its `unused` parameters
    and gains a last one, the list of those constants. Each of its results becomes a tensor of its
    own."""
    table = relax.Var("weights", relax.AnyType())
    weights: dict[Expr, int] = {}
    # This builtin gives a typed result without a check of its own; each kernel has one.
    main = _lifted(
        _with_own_results(mod["main"]),
        weights,
        lambda x: not _is_embedded(constant_array(x)),
        GET_ITEM,
        table,
    )
    mod = mod.clone()
    mod["main"] = _taking(main, unused, table) if weights else _taking(main, unused)
    return mod, list(map(constant_array, weights))


def _is_embedded(array: np.ndarray) -> bool:
    """Whether a constant may stay in the code. TVM cannot load one that is empty, unless its first
    size is zero."""
    return array.nbytes <= _EMBEDDED_BYTES and (array.size > 0 or not len(array))


def _with_own_results(main: relax.Function) -> relax.Function:
    """Copies a result that would share memory with an input, a constant or another result."""
    values = {b.var: b.value for block in main.body.blocks for b in block.bindings}

    def owner(value: Expr) -> Expr:
        while True:
            made = values.get(value, value)
            if isinstance(made, relax.TupleGetItem) and isinstance(
                owner(made.tuple_value), relax.Tuple
            ):
                value = owner(made.tuple_value).fields[made.index]
            elif has_trait(made, Trait.VIEW):
                value = made.args[0]
            elif isinstance(made, tvm.ir.Var | tvm.ir.Constant) and not made.same_as(value):
                value = made
            else:
                return made if isinstance(made, relax.Tuple) else value

    def is_chosen(source: Expr) -> bool:
        """Whether a branch or a loop gives it, which may pass on any tensor."""
        made = values.get(source, source)
        if isinstance(made, relax.TupleGetItem):
            made = values.get(owner(made.tuple_value))
        return isinstance(made, relax.If) or LOOP.matches(made)

    bb, result, taken = relax.BlockBuilder(), main.body.body, set(main.params)
    with function_scope(bb, "copies", []):
        is_tuple = isinstance(result.ty, tvm.ir.TupleType)
        members = [result]
        if is_tuple:
            members = [relax.TupleGetItem(result, i) for i in range(len(result.ty.fields))]
        owned, copied = [], False
        for member in members:
            source = owner(member)
            if source in taken or is_constant(source) or is_chosen(source):
                member, copied = bb.emit(op.copy(member)), True
            owned.append(member)
            taken.add(source)
        copies = bb.emit_func_output(owned if is_tuple and len(owned) > 1 else owned[0])
    if not copied and not (is_tuple and len(owned) == 1):
        return main
    body = bb.get()[copies].body
    return with_blocks(main, [*main.body.blocks, *body.blocks], result=body.body)


def size_parameters(main: relax.Function) -> list[str]:
    """The parameters that are only ever read as sizes, and so need not be on the device."""
    on_device = set(variables_in(main.body.body))
    for binding in reversed([binding for block in main.body.blocks for binding in block.bindings]):
        value = binding.value
        is_view = has_trait(value, Trait.VIEW) and not AFTER.matches(value)
        only_passes_on = is_view or isinstance(value, tvm.ir.Var)
        reads_sizes = callee_name(value) == "relax.tensor_to_shape"
        if not reads_sizes and (binding.var in on_device or not only_passes_on):
            on_device.update(variables_in(value))
    return [parameter.name for parameter in main.params if parameter not in on_device]
