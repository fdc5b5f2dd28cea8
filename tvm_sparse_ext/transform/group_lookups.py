"""Runs independent lookups in one launch, writing straight into concatenated results."""

import tvm
from tvm import relax

from ..ir.bindings import bound_value
from ..ir.scalars import Expr, product, same, static
from ..ir.values import known_shape, shape_expr, shape_of
from ..op.embedding_bag import EMBEDDING_BAGS, Bags, bags_of, call_for
from .rewriting import Block, block_pass, reads


def GroupLookups() -> tvm.transform.Pass:
    """Merges the `embedding_bags` that `FuseLookups` made.

    Before::

        a = embedding_bags(user_table, ...)
        b = embedding_bags(item_table, ...)
        c = embedding_bags(tag_table, ...)
        y = concat([dense, a, b], axis=1)

    After::

        y, c = embedding_bags([dense, user_table, ..., item_table, ...], [tag_table, ...])
    """

    def rewrite(block: Block) -> None:
        block.apply(_absorb_concat)
        _merge_independent(block)

    return block_pass("GroupLookups", rewrite)


def _absorb_concat(block: Block, value: Expr) -> Expr | None:
    call = block.call(value, "concat")
    shape = None if call is None else known_shape(call.ty)
    if call is None or not shape or len(shape) < 2 or call.attrs.axis is None:
        return None
    parts = block.definition(call.args[0])
    axis = int(call.attrs.axis) % len(shape)
    # Each part must be a run of columns in the result seen as a matrix.
    if not isinstance(parts, relax.Tuple) or axis == 0 or static(product(shape[1:axis])) != 1:
        return None
    if not all(static(product(shape_of(part)[1:])) for part in parts.fields):
        return None
    pooled = [_pooled_columns(block, part) for part in parts.fields]
    if not any(pooled):
        return None
    columns = [c for part, own in zip(parts.fields, pooled, strict=True) for c in own or [part]]
    matrix = Bags(shape[0], columns).call()
    return matrix if len(shape) == 2 else relax.op.reshape(block.emit(matrix), shape_expr(shape))


def _pooled_columns(block: Block, part: Expr) -> list[object]:
    while block.is_used_once(part):
        if (call := block.call(part, EMBEDDING_BAGS)) is not None:
            return list(bags_of(call)[0].columns)
        reshape = block.call(part, "reshape")
        if reshape is None or not same(shape_of(reshape)[0], [*shape_of(reshape.args[0]), 1][0]):
            break
        part = reshape.args[0]
    return []


def _merge_independent(block: Block) -> None:
    """Holds back each lookup, and all that needs it, until nothing else is left to do."""
    pending = list(zip(block.bindings, block.definitions(block.bindings), strict=True))
    while pending:
        lookups, waiting = [], []
        unready: set[Expr] = set()
        for binding, names in pending:
            if unready.intersection(reads(binding)):
                waiting.append((binding, names))
            elif EMBEDDING_BAGS.matches(binding.value) and isinstance(
                binding.var.ty, relax.TensorType
            ):
                lookups.append(binding)
            else:
                block.carry(binding)
                continue
            unready.update(names)
        if len(lookups) == 1:
            block.carry(lookups[0])
        elif lookups:
            merged = block.emit(call_for([bags_of(b.value)[0] for b in lookups]))
            for index, binding in enumerate(lookups):
                block.carry(
                    bound_value(binding, binding.var, block.emit(relax.TupleGetItem(merged, index)))
                )
        pending = waiting
    block.commit()
