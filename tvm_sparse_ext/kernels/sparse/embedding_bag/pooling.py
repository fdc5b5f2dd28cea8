"""The fast path: a column as a segmented reduction."""

import math
from collections.abc import Callable

import tvm
from tvm import tirx

from ....ir.scalars import Buffer, Expr, as_expr, const, maximum, minimum, negate, select
from ....ir.targets import on_gpu
from ...dense.arithmetic import COMBINERS, SUMS
from ...dense.tables import row_reader, stored_width
from ...language import scalar
from ...language.gpu_threads import VECTOR_BYTES
from ...language.primitives import Item, Job, Primitives, Reduction
from ..segment import empty_value, initial_value
from .columns import Pooling
from .jobs import Entries, Field, Kind, array_at, fields_of

_PREFETCH_BYTES = 4096  # how far ahead of the sum the loads run
_CACHE_LINE = 64


def reduction_of(k: Primitives, kind: Kind) -> Callable[[Buffer, Expr], tuple[Item, Reduction]]:
    """The `describe` of a `JobKind`, for the columns of one kind."""
    working, width, pooling = scalar.working_dtype(kind.dtype), kind.width, kind.pooling
    zero, combine = const(0, working), COMBINERS[pooling.combiner]
    initial = initial_value(pooling.combiner, kind.dtype, pooling.order)
    empty = zero if pooling.empty else empty_value(pooling.combiner, kind.dtype, pooling.order)

    def describe(table: Buffer, job: Expr) -> tuple[Item, Reduction]:
        field = fields_of(k, table, job)
        out, stride = array_at(k, field(Field.OUT), kind.dtype), field(Field.OUT_STRIDE)
        if kind.layout is None:
            source = array_at(k, field(Field.TABLE), kind.dtype)

            def copy(row: Expr) -> Callable[[Expr, Expr], None]:
                return lambda _, c: k.store(out, row * stride + c, source[row * width + c])

            return as_expr, Reduction(width, zero, lambda _: (lambda total, _: total, []), copy, [])
        entries = Entries(k, table, job, kind.layout)
        vocabulary, last = field(Field.VOCABULARY), field(Job.ENTRIES) - 1
        row_length = stored_width(width, kind.table_dtype)
        row_bytes = row_length * tvm.DataType(kind.table_dtype).itemsize
        start = k.aligned(field(Field.TABLE).astype("uint64"), math.gcd(row_bytes, VECTOR_BYTES))
        source = k.view(start, [2**56], kind.table_dtype)
        default = k.let(field(Field.DEFAULT_ID) * row_length)
        default_weight = k.let(
            tirx.reinterpret("float64", field(Field.DEFAULT_WEIGHT)).astype(working)
        )
        weighted = kind.layout.weight_dtype is not None

        def step(entry: Expr) -> tuple[Callable[[Expr, Expr], Expr], list[Expr]]:
            if kind.prefetch:
                _prefetch_row(
                    k, kind, source, lambda ahead: entries.id(minimum(entry + ahead, last))
                )
            identifier = k.let(entries.id(entry))
            weight = k.let(entries.weight(entry)) if weighted else None
            keep = k.let(entries.keeps(identifier, weight))
            # Entries that are left out read row 0, which is cheaper than a branch on the data.
            wanted = k.let(select(keep, identifier, 0))
            valid = k.let(wanted.astype("uint64") < vocabulary.astype("uint64"))
            with k.if_(negate(valid)):
                k.store(table, [job, Job.IRREGULAR], 1)
            row = row_reader(
                k, source, k.let(select(valid, wanted, 0) * row_length), width, working
            )

            def update(total: Expr, column: Expr) -> Expr:
                # As a statement, or CUDA would branch around each load and not join them.
                element = k.cell(row(column)).peek() if on_gpu() else row(column)
                return select(
                    keep, combine(total, element if weight is None else element * weight), total
                )

            tallies = [keep.astype("int64")]
            if weight is not None:
                tallies.append(select(keep, _share(pooling, weight), zero))
            return update, tallies

        def finish(
            row: Expr, count: Expr, mass: Expr | None = None
        ) -> Callable[[Expr, Expr], None]:
            filled = count > 0
            if mass is None:
                mass = maximum(count, 1).astype(working)
            elif pooling.empty == "default":
                mass = select(filled, mass, _share(pooling, default_weight))
            mass = k.let(tirx.sqrt(mass) if pooling.combiner == "sqrtn" else mass)
            scale = k.let(const(1, working) / mass)
            if pooling.empty == "default":
                default_row = row_reader(k, source, default, width, working)

            def store(total: Expr, column: Expr) -> None:
                if pooling.empty == "default":
                    fallback = default_row(column)
                    total = select(
                        filled, total, fallback * default_weight if weighted else fallback
                    )
                if pooling.combiner not in ("mean", "sqrtn"):
                    as_it_is = pooling.empty == "default" or empty.value == initial.value
                    total = total if as_it_is else select(filled, total, empty)
                elif not weighted:
                    total = total * scale
                else:
                    total = (
                        scalar.divide_no_nan(total, mass) if pooling.safe_divide else total / mass
                    )
                    total = select(filled, total, zero) if pooling.empty == "zero" else total
                k.store(out, row * stride + column, total.astype(kind.dtype))

            return store

        tallies = ["int64", working] if weighted else ["int64"]
        return entries.row, Reduction(
            width, initial, step, finish, tallies, pooling.combiner in SUMS
        )

    return describe


def _share(pooling: Pooling, weight: Expr) -> Expr:
    """What a weight adds to the total that its bag is divided by, before any root."""
    return weight * weight if pooling.combiner == "sqrtn" else weight


def _prefetch_row(
    k: Primitives, kind: Kind, table: Buffer, id_ahead: Callable[[int], Expr]
) -> None:
    per_line = _CACHE_LINE // tvm.DataType(kind.table_dtype).itemsize
    length = stored_width(kind.width, kind.table_dtype)
    lines = -(-length // per_line)
    start = k.let(id_ahead(max(4, min(64, _PREFETCH_BYTES // _CACHE_LINE // lines))) * length)
    straddles = [length - 1] if length % per_line and per_line % length else []
    for offset in [*range(0, length, per_line), *straddles]:
        k.prefetch(table, start + offset)
