"""Segmented reductions on a GPU. Neighbouring threads take neighbouring columns, and each adds the
entries of its segment in their order."""

from collections.abc import Sequence

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    const,
    dtype_of,
    equal,
    maximum,
    minimum,
    select,
)
from .gpu_threads import BLOCK_THREADS, WARP, Block, GpuThreads
from .long_sums import Runs
from .primitives import Item, Job, JobKind, Reduction

_VECTOR = 4


def _team(width: int) -> tuple[int, int]:
    """The threads that share a segment, a warp at most, and the columns that each takes at once."""
    vector = 1 if width % _VECTOR else _VECTOR
    return min(1 << (width // vector - 1).bit_length(), WARP), vector


class GpuSegments(GpuThreads):
    def segment_starts(self, count: Dim, key: Item, key_count: Dim, starts: Buffer) -> None:
        def mark(i: Expr) -> None:
            with self.if_(any_of(equal(i, 0), key(maximum(i - 1, 0)) < key(i))):
                self.store(starts, key(i), i)

        def search_unmarked(k: Expr) -> None:
            with self.if_(starts[k] < 0):
                self.store(starts, k, self.lower_bound(count, key, k))

        self.map([key_count + 1], lambda k: self.store(starts, k, -1))
        self.map([count], mark)
        self.map([key_count + 1], search_unmarked)

    def reduce_segments(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        starts = self.scratch([segment_count + 1], "int64")
        self.segment_starts(count, segment, segment_count, starts)
        self.map(
            [segment_count, reduction.width],
            lambda s, column: self._reduce(starts[s], starts[s + 1], s, [column], reduction),
        )

    def _reduce(
        self, begin: Expr, end: Expr, segment: Expr, columns: Sequence[Expr], reduction: Reduction
    ) -> None:
        totals = self.local([len(columns)], dtype_of(reduction.initial))
        for place in range(len(columns)):
            self.store(totals, place, reduction.initial)
        tallies = [self.cell(const(0, dtype)) for dtype in reduction.tallies]
        sums = [(totals, len(columns))] if reduction.adds else []
        sums += [(cell.buffer, 1) for cell in tallies]
        runs, next_entry = Runs(self, sums), self.cell(begin)
        with runs.until(next_entry, self.let(end)) as stop:
            with self.loop(next_entry.get(), stop) as entry:
                update, addends = reduction.step(entry)
                for place, column in enumerate(columns):
                    self.store(totals, place, update(self.let(totals[place]), column))
                for tally, addend in zip(tallies, addends, strict=True):
                    tally.add(addend)
            next_entry.set(stop)
        store = reduction.finish(segment, *(tally.get() for tally in tallies))
        for place, column in enumerate(columns):
            store(self.let(totals[place]), column)

    def reduce_jobs(self, table: Buffer, kinds: Sequence[JobKind]) -> None:
        blocks = self.cell(0)
        for kind in kinds:
            per_block = BLOCK_THREADS // _team(kind.width)[0]
            with self.loop(kind.jobs.start, kind.jobs.stop) as job:
                self.store(table, [job, Job.START], blocks.get())
                blocks.add((table[job, Job.SEGMENTS] + per_block - 1) // per_block)
        jobs, (job_count, field_count) = self.share(table), table.shape
        with self.launch(blocks.get(), 8 * (BLOCK_THREADS + 2)) as block:
            starts = block.shared([BLOCK_THREADS + 1], "int64")
            job = self.let(
                self.lower_bound(job_count, lambda j: jobs[j, Job.START], block.index + 1) - 1
            )
            # In registers, so that no store keeps nvcc from starting the next entry's loads early.
            own = self.local([1, field_count], "int64")
            for field in range(int(field_count)):
                self.store(own, [0, field], jobs[job, field])
            for kind in kinds:
                with self.if_(all_of(job >= kind.jobs.start, job < kind.jobs.stop)):
                    self._reduce_in_block(block, own, kind, starts)
            with self.if_(own[0, Job.IRREGULAR] > 0):
                self.store(jobs, [job, Job.IRREGULAR], 1)
                self.host.give_up()
        with self.if_(self.host.is_careful()):
            self.download(table, jobs)

    def _reduce_in_block(self, block: Block, job: Buffer, kind: JobKind, starts: Buffer) -> None:
        """Reduces some consecutive segments of one job, with a team of threads for each."""
        (team, vector), (segment, reduction) = _team(kind.width), kind.describe(job, const(0))
        first = self.let((block.index - job[0, Job.START]) * (BLOCK_THREADS // team))
        end = self.let(minimum(first + BLOCK_THREADS // team, job[0, Job.SEGMENTS]))
        self._find_starts(block, job, segment, first, end, starts)
        own = self.let(block.thread // team)
        with self.if_(first + own < end):
            with self.strided(block.thread % team * vector, kind.width, team * vector) as column:
                columns = [column + place for place in range(vector)]
                self._reduce(
                    starts[own], starts[own + 1], self.let(first + own), columns, reduction
                )

    def _find_starts(
        self, block: Block, job: Buffer, segment: Item, first: Expr, end: Expr, starts: Buffer
    ) -> None:
        """Finds the entries of the block's segments, and then reads each to see where a segment
        starts. The blocks' entries tile those of the job even if they are not sorted."""
        count, is_last = self.let(job[0, Job.ENTRIES]), equal(end, job[0, Job.SEGMENTS])
        low = block.lower_bound(self.let(select(equal(first, 0), 0, count)), segment, first)
        high = block.lower_bound(self.let(select(is_last, 0, count)), segment, end)
        high = self.let(select(is_last, count, high))
        with self.strided(block.thread, end - first + 1, BLOCK_THREADS) as place:
            self.store(starts, place, high)
        block.barrier()
        with self.strided(low + block.thread, high, BLOCK_THREADS) as entry:
            own, before = self.let(segment(entry)), self.let(segment(maximum(entry - 1, low)))
            with self.if_(all_of(first <= before, before <= own, own < end)):
                with self.loop(select(entry > low, before + 1, first), own + 1) as started:
                    self.store(starts, started - first, entry)
            with self.else_():
                self.store(job, [0, Job.IRREGULAR], 1)
        block.barrier()
