"""Computes at compile time whatever depends on constants alone."""

import tvm
from tvm import relax, tirx

from ..ir.bindings import variables_in
from ..ir.scalars import Expr, dtype_of
from ..ir.values import constants_in, is_constant, known_shape, shape_of
from ..kernels.language.cpu_loops import on_one_thread
from ..kernels.language.memory import byte_count
from ..limits import FoldingBudget
from ..op.indexing import BROADCAST
from ..op.traits import Trait, has_trait
from .flush_denormals import FlushDenormals
from .rewriting import Block, block_pass


def FoldConstants() -> tvm.transform.Pass:
    """Folds constants as TVM's FoldConstant does, but in one build for the whole function. It never
    stores a broadcast, and leaves to run time operators that can fail and results far larger than
    the model.

    Before::

        y = packed_matmul(x, pack_panels(permute_dims(constant), width=64), 256)

    After::

        y = packed_matmul(x, packed_constant, 256)
    """
    return block_pass("FoldConstants", _fold)


def _size(tensor: Expr) -> int:
    return int(byte_count(shape_of(tensor), dtype_of(tensor)))


def _fold(block: Block) -> None:
    known: dict[Expr, relax.Binding] = {}
    budget = FoldingBudget()
    for constant in constants_in([binding.value for binding in block.bindings]):
        budget.note_constant(_size(constant))
    for binding in block.bindings:
        value = binding.value
        shape = known_shape(value.ty) if isinstance(value.ty, relax.TensorType) else None
        is_static = shape is not None and all(isinstance(size, int) for size in shape)
        if (
            is_static
            and isinstance(binding.var, relax.DataflowVar)
            and known.keys() >= set(variables_in(value))
        ):
            if not isinstance(value, relax.Call) or (
                # TVM cannot load some empty constants.
                has_trait(value, Trait.FOLDS) and _size(value) and budget.allows(_size(value))
            ):
                known[binding.var] = binding
    needed = [x for b in block.bindings if b.var not in known for x in variables_in(b.value)]
    wanted: dict[Expr, None] = {}
    while needed:
        variable = needed.pop()
        if variable not in known or is_constant(block.origin(variable)):
            continue
        if block.call(variable, BROADCAST) is None:
            wanted[variable] = None
        else:
            needed += variables_in(known[variable].value)
    if not wanted:
        return
    results = dict(zip(wanted, evaluate(list(known.values()), list(wanted)), strict=True))
    for binding in block.bindings:
        folded = results.get(binding.var)
        block.carry(
            binding if folded is None else relax.VarBinding(binding.var, relax.const(folded))
        )
    block.commit()


@tirx.transform.prim_func_pass(opt_level=0, name="SerialLoops")
def _serial(function: tirx.PrimFunc, _mod: tvm.IRModule, _context: object) -> tirx.PrimFunc:
    """Keeps a kernel on one thread. TVM's pool, once started, spins beside the model's and makes a
    forked child abort."""
    return function.with_body(on_one_thread(function.body))


def evaluate(bindings: list[relax.Binding], wanted: list[Expr]) -> list[tvm.runtime.Tensor]:
    """The values of the `wanted` variables of bindings that depend on constants alone."""
    # The constants become parameters, since TVM's passes copy and hash constants.
    parameters: dict[Expr, Expr] = {}
    renamed: dict[Expr, Expr] = {}

    def rename(operand: Expr) -> Expr:
        if is_constant(operand):
            return parameters.setdefault(operand, relax.Var("constant", operand.ty))
        if isinstance(operand, relax.Tuple):
            return relax.Tuple(list(map(rename, operand.fields)))
        if isinstance(operand, relax.Call):
            return relax.Call(operand.op, list(map(rename, operand.args)), operand.attrs)
        return renamed.get(operand, operand)

    bb = relax.BlockBuilder()
    with bb.function("main"):
        with bb.dataflow():
            for binding in bindings:
                renamed[binding.var] = bb.emit(rename(binding.value))
            results = bb.emit_output([renamed[variable] for variable in wanted])
        bb.emit_func_output(results, list(parameters.values()))
    host = tvm.target.Target("llvm")
    pipeline = tvm.transform.Sequential(
        [relax.get_default_pipeline(host), _serial, FlushDenormals()]
    )
    executable = relax.build(bb.get(), host, relax_pipeline=pipeline)
    machine = relax.VirtualMachine(executable, tvm.cpu(), memory_cfg="naive")
    return list(machine["main"](*(constant.value for constant in parameters)))
