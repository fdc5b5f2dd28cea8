"""Checks all the sizes that are known at one point in one call."""

import tvm
import tvm_ffi
from tvm import relax

from .. import op
from ..ir.relax_workarounds import is_opaque_shape
from ..ir.scalars import Expr
from ..ir.values import attributes_of
from ..op.checks import CHECK_SIZES
from .rewriting import Block, block_pass, reads

_MOST_CONDITIONS = 64  # in one kernel, since compiling takes more than linear time


def MergeChecks() -> tvm.transform.Pass:
    """Moves each `check_sizes` up to where its sizes are known, and merges those that meet.

    Before::

        a = check_sizes([b >= 0]); x = f(...); c = check_sizes([b >= 0, n == m]); y = g(x)

    After::

        a = c = check_sizes([b >= 0, n == m]); x = f(...); y = g(x)
    """
    return block_pass("MergeChecks", merge_checks)


def merge_checks(block: Block) -> None:
    # A stage is the number of other bindings that must come first.
    stage_of: dict[Expr, int] = {}
    work: list[relax.Binding] = []
    early: dict[int, list[relax.Binding]] = {}
    for binding, names in zip(block.bindings, block.definitions(block.bindings), strict=True):
        is_size = isinstance(binding.var.ty, relax.ShapeType) and isinstance(
            binding.var, relax.DataflowVar
        )
        if CHECK_SIZES.matches(binding.value) or (is_size and _cannot_fail(block, binding, names)):
            stage = max((stage_of.get(name, 0) for name in reads(binding)), default=0)
            early.setdefault(stage, []).append(binding)
        else:
            work.append(binding)
            stage = len(work)
        stage_of.update(dict.fromkeys(names, stage))
    for stage in range(len(work) + 1):
        checks = [b for b in early.get(stage, []) if CHECK_SIZES.matches(b.value)]
        for binding in early.get(stage, []):
            if not CHECK_SIZES.matches(binding.value):
                block.carry(binding)
        if checks:
            tokens = list(map(block.emit, _combined([binding.value for binding in checks])))
            token = block.emit(op.after(*tokens)) if len(tokens) > 1 else tokens[0]
            for binding in checks:
                block.rebind(binding.var, token)
        if stage < len(work):
            block.carry(work[stage])
    block.commit()


def _cannot_fail(block: Block, binding: relax.Binding, names: list[Expr]) -> bool:
    if isinstance(binding, relax.MatchCast):
        return len(names) == 1 + binding.ty.ndim  # it only names sizes
    return (
        is_opaque_shape(binding.value) or block.call(binding.value, "tensor_to_shape") is not None
    )


def _combined(calls: list[relax.Call]) -> list[relax.Call]:
    distinct: dict[int, list[Expr]] = {}
    kept = []
    for call in calls:
        parts = call.args[0].fields, call.args[1].fields, attributes_of(call)["texts"]
        for condition, numbers, texts in zip(*parts, strict=True):
            alike = distinct.setdefault(tvm_ffi.structural_hash(condition), [])
            if not any(tvm_ffi.structural_equal(condition, other) for other in alike):
                alike.append(condition)
                kept.append((condition, list(numbers.fields), texts))
    groups = (
        kept[start : start + _MOST_CONDITIONS] for start in range(0, len(kept), _MOST_CONDITIONS)
    )
    return [op.check_sizes(*map(list, zip(*group, strict=True))) for group in groups]
