"""Widens a large input on the pool's threads.

That is little work, but each thread then finds its share of the input in its own cache.
"""

from ctypes import Structure

from tvm import tirx

from ...ir.scalars import Expr, any_of, minimum
from ...runtime.native.abi import fields
from ..code import At, Code, Routine
from ..services import pool
from ..services.records import CURRENT
from .numbers import widen
from .sink import Sink

# The elements that are worth sharing with workers that are awake, and worth waking them for.
_SHARED, _WAKING = 4096, 200_000


class _Job(Structure):
    _fields_ = fields(
        "type", "wide", "source", "target", "rows", "row_step", "columns", "column_step", "shares"
    )


@Routine
def widen_share(c: Code, share: Expr, tasks: At[pool.Tasks], job: At[_Job]) -> None:
    """A task for the pool, which fails if the result is not exact."""
    share, rows, columns = c.let(share & 0xFFFF), job.rows, job.columns  # the first is an int32
    shares = c.let(minimum(job.shares, tasks.count))
    c.give_if(share >= shares)
    first, end = (c.let(tirx.truncdiv(rows * s, shares)) for s in (share, share + 1))
    with c.loop(0, columns) as column:
        source = job.source + first * job.row_step + column * job.column_step
        target = job.target + 8 * (first * columns + column)
        c.give_unless(
            widen(c, job.type, source, job.row_step, job.wide, target, 8 * columns, end - first), -1
        )


@Routine
def _widen_on_pool(c: Code, sink: At[Sink], job: At[_Job]) -> None:
    c.variable(CURRENT)[0] = sink.work
    pool.count_call(c, 1)
    job.shares = pool.thread_count(c)
    failed = pool.launch(c, widen_share.address(c), job)
    pool.count_call(c, -1)
    c.give(~c.is_set(failed))


def widen_matrix(
    c: Code,
    sink: At[Sink],
    type: Expr,
    source: Expr,
    target: Expr,
    rows: tuple[Expr, Expr],
    columns: tuple[Expr, Expr] = (1, 0),
) -> None:
    """Widens a matrix, and ends the routine with whether the result is exact. `rows` and `columns`
    are each a number, and the bytes from one to the next."""
    job, count = c.new(_Job), rows[0] * columns[0]
    job.type, job.wide, job.source, job.target, job.shares = type, sink.wide, source, target, 1
    (job.rows, job.row_step), (job.columns, job.column_step) = rows, columns
    with c.if_(count >= _SHARED), c.if_(any_of(count >= _WAKING, pool.is_awake(c))):
        c.give(_widen_on_pool(c, sink, job))
    alone = c.new(pool.Tasks)
    alone.count = 1
    c.give(~c.is_set(widen_share(c, 0, alone, job)))
