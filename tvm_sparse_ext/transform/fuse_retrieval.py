"""Finds the best candidates while it scores them."""

import functools

import tvm
from tvm import relax

from ..ir.scalars import Expr, dtype_of, static
from ..ir.targets import on_gpu
from ..ir.values import attributes_of, shape_of
from ..kernels.language.memory import byte_count
from ..op.indexing import GATHER
from ..op.matmul import PACKED_MATMUL
from ..op.ordering import TOP_POSITIONS, top_products
from .rewriting import Block, Declined, block_pass
from .row_costs import LARGEST_BYTES


def FuseRetrieval() -> tvm.transform.Pass:
    """Fuses a product and its top-k, so that the scores of a large catalogue never reach memory.
    Those of a small one stay in the cache, by `BlockRows`. It expects `PackMatmuls` first.

    Before::

        scores = packed_matmul(queries, panels, n); best = top_positions(scores, k)
        top = gather(scores, best, axis=1, batch_dims=1)

    After::

        top, best = top_products(queries, panels, n, k)
    """
    return block_pass("FuseRetrieval", fuse_retrieval)


def fuse_retrieval(block: Block) -> None:
    if on_gpu() or not any(TOP_POSITIONS.matches(binding.value) for binding in block.bindings):
        return
    # The variables that are the scores at some top positions, and those positions.
    takers = {
        b.var: top for b in block.bindings if (top := _positions_taken(block, b.value)) is not None
    }
    best_scores: dict[Expr, Expr] = {}
    for binding in block.bindings:
        if (scores := best_scores.get(takers.get(binding.var))) is not None:
            block.rebind(binding.var, scores)
            continue
        readers = 1 + sum(top.same_as(binding.var) for top in takers.values())
        call = block.attempt(functools.partial(_fused, readers=readers), binding.value)
        if call is None:
            block.carry(binding)
            continue
        both = block.emit(call)
        best_scores[binding.var] = block.emit(relax.TupleGetItem(both, 0))
        block.rebind(binding.var, relax.TupleGetItem(both, 1))
    block.commit()


def _positions_taken(block: Block, value: Expr) -> Expr | None:
    top = block.call(value.args[1], TOP_POSITIONS) if GATHER.matches(value) else None
    if top is None or (attributes_of(value)["axis"], attributes_of(value)["batch_dims"]) != (1, 1):
        return None
    return block.origin(value.args[1]) if block.same(top.args[0], value.args[0]) else None


def _fused(block: Block, value: Expr, readers: int) -> relax.Call | None:
    call = block.maker(value.args[0], PACKED_MATMUL) if TOP_POSITIONS.matches(value) else None
    if call is None or call.ty.ndim != 2:
        return None
    left, panels, columns, *bias = call.args
    size = static(byte_count(shape_of(panels), dtype_of(panels)))
    if size is not None and size <= LARGEST_BYTES:
        return None
    if block.use_count(value.args[0]) > readers:
        raise Declined(value, "something else reads all the scores")
    if attributes_of(call):
        raise Declined(value, "the scores have an activation, or the queries are transposed")
    return top_products(left, panels, columns, value.args[1], *bias)
