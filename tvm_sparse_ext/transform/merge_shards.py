"""Turns a lookup in the shards of a constant table into a lookup in one table."""

import numpy as np
import tvm
from tvm import relax

from ..ir.scalars import Expr
from ..ir.values import constant, constant_array, is_constant
from ..op.indexing import BROADCAST
from ..op.sequences import IOTA, PARTITION, STITCH
from . import matching
from .fold_constants import evaluate
from .rewriting import Block, Declined, block_pass


def MergeShards() -> tvm.transform.Pass:
    """Joins the shards of a constant table. It works for any rule that gives each id in `[0, rows)`
    a place of its own and others none, which it finds out by evaluating the rule.

    Before::

        groups = partition(ids % 3, 3)
        y = stitch(groups, [gather(shard, (ids // 3)[group]) for shard, group in ...])

    After::

        y = gather(whole_table, ids)
    """
    return block_pass("MergeShards", lambda block: block.apply(_merge))


def _merge(block: Block, value: Expr) -> Expr | None:
    if not STITCH.matches(value):
        return None
    gathers, partitions, within = [], [], []
    for group, (places, rows) in enumerate(
        zip(value.args[0].fields, value.args[1].fields, strict=True)
    ):
        numbered, gather = matching.row_gather(block, places), matching.row_gather(block, rows)
        picked = None if gather is None else matching.row_gather(block, gather.args[1])
        if (
            numbered is None
            or gather is None
            or picked is None
            or not is_constant(block.origin(gather.args[0]))
        ):
            return None
        cast = block.call(numbered.args[0], "astype")
        partition = block.member(picked.args[1], PARTITION, group)
        counts_up = block.call(numbered.args[0] if cast is None else cast.args[0], IOTA) is not None
        if partition is None or not counts_up or not block.same(numbered.args[1], picked.args[1]):
            return None
        gathers.append(gather)
        partitions.append(partition)
        within.append(block.origin(picked.args[0]))
    if (
        len(set(partitions)) != 1
        or len(set(within)) != 1
        or len(partitions[0].ty.fields) != len(gathers)
    ):
        return None

    def is_source(tensor: Expr) -> bool:
        made = block.definition(tensor)
        return not matching.is_elementwise(made) and not BROADCAST.matches(made)

    rules = partitions[0].args[0], within[0]
    ids, other = (matching.rowwise_source(block, rule, is_source) for rule in rules)
    if ids is None or other is None or not ids.same_as(other) or ids.ty.ndim != 1:
        raise Declined(value, "the shard and the place in it depend on more than the id")
    shards = [constant_array(block.origin(gather.args[0])) for gather in gathers]
    table = _whole_table(block, ids, rules, shards)
    if table is None:
        raise Declined(value, "the shards do not hold each id of one range exactly once")
    return relax.Call(gathers[0].op, [constant(table), ids], gathers[0].attrs)


def _whole_table(
    block: Block, ids: Expr, rules: tuple[Expr, Expr], shards: list[np.ndarray]
) -> np.ndarray | None:
    sizes = np.array([len(shard) for shard in shards])
    total = int(sizes.sum())
    probes = np.concatenate([np.arange(2 * total + 1), -1 - np.arange(total)])
    scratch = block.scratch()
    source = constant(probes.astype(str(ids.ty.dtype.dtype)))
    results = [matching.recompute(scratch, rule, ids, source) for rule in rules]
    shard, place = (x.numpy() for x in evaluate(scratch.emitted, results))
    valid = (shard >= 0) & (shard < len(shards)) & (place >= 0)
    valid &= place < sizes[np.clip(shard, 0, len(shards) - 1)]
    if not valid[:total].all() or valid[total:].any():
        return None
    table = np.empty((total, *shards[0].shape[1:]), shards[0].dtype)
    for number, rows in enumerate(shards):
        members = np.flatnonzero(shard[:total] == number)
        table[members] = rows[place[members]]
    return table
