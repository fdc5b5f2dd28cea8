"""The CTC decoders and the set operations, whose results are sparse."""

from typing import NamedTuple

from ... import op
from ...ir.scalars import Dim, as_expr, maximum, negate, outside, product
from ...limits import MOST_OUTPUTS
from ...op.checks import equal_shapes
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast, compute
from ..library.indexing import flat_positions, gather, row_major
from ..library.ragged import Runs, neighbours, splits_of_ids
from ..library.reductions import log_softmax
from ..library.shapes import column, concatenate, flatten, iota, pack, vector, window
from ..library.sparse import sparse
from ..registry import converter
from ..string_values import as_spans, from_spans, moved, together
from ..values import Value


def _require_sequences(c: Context, logits: Value, lengths: Value) -> Value:
    expect(logits.rank == 3, "the logits must have rank 3")
    c.require(as_expr(logits.size) > 0, ["the logits must not be empty"])
    lengths = c.with_shape(lengths, logits.shape[1:2], "the lengths")
    c.require_all(
        (Term(c, lengths) <= logits.shape[0]).value, "a sequence is longer than the logits"
    )
    return lengths


def _decoded(c: Context, labels: Value, counts: Value, scores: Value) -> list[Value]:
    """A decoder's outputs: the indices of each path, their values, their shapes, and the scores."""
    paths, batch, steps = labels.shape
    triples = []
    for path in range(paths):
        runs = Runs(c, window(c, counts, [path, 0], [1, batch]))
        own = c.reshape(window(c, labels, [path, 0, 0], [1, batch, steps]), [batch, steps])
        indices = runs.indices()
        triples.append(
            [indices, c.apply(op.gather_nd, own, indices), vector([batch, runs.longest])]
        )
    return [*(triple[part] for part in range(3) for triple in triples), scores]


@converter("CTCGreedyDecoder", ranks={0: 3, 1: 1})
def greedy(
    c: Context,
    logits: Value,
    lengths: Value,
    *,
    merge_repeated: bool = False,
    blank_index: int = -1,
) -> list[Value]:
    lengths, classes = _require_sequences(c, logits, lengths), logits.shape[2]
    blank = blank_index + classes if blank_index < 0 else blank_index
    c.require(negate(outside(as_expr(blank), classes)), [f"there is no class {blank_index}"])
    return _decoded(c, *c.apply(op.ctc_greedy, logits, lengths, blank, merges=merge_repeated))


@converter("CTCBeamSearchDecoder", ranks={0: 3, 1: 1})
def beam_search(
    c: Context,
    logits: Value,
    lengths: Value,
    *,
    beam_width: int,
    top_paths: int,
    merge_repeated: bool = True,
) -> list[Value]:
    expect(0 < top_paths <= min(beam_width, MOST_OUTPUTS), "top_paths must be from 1 to beam_width")
    lengths = _require_sequences(c, logits, lengths)
    options = {"width": beam_width, "paths": top_paths, "merges": merge_repeated, "node": c.node}
    return _decoded(c, *c.apply(op.ctc_beam_search, log_softmax(c, logits), lengths, **options))


class _Sets(NamedTuple):
    """A tensor as one set along its last axis for each index of the others."""

    values: Value
    splits: Value
    groups: list[Dim]


def _dense_sets(c: Context, x: Value) -> _Sets:
    expect(x.rank >= 2, "the sets must have rank 2 or more")
    *groups, width = x.shape
    splits = Term(c, iota(c, c.name_size(product(groups) + 1))) * width
    return _Sets(moved(c, x, lambda own: flatten(c, own, own.rank)), splits.value, groups)


def _sparse_sets(
    c: Context, indices: Value, values: Value, shape: Value, *, validate: bool
) -> _Sets:
    x = sparse(c, indices, as_spans(c, values)[1] if values.dtype == "string" else values, shape)
    expect(len(x.shape) >= 2, "the sets must have rank 2 or more")
    places, groups = Term(c, flat_positions(c, x.indices, x.shape)), c.new_shape(x.shape[:-1])
    if validate:
        c.require_all(
            compute(c, "Less", *neighbours(c, places.value)),
            "the indices are out of order or repeat",
        )
    rows = window(c, x.indices, [0, 0], [x.indices.shape[0], len(groups)])
    return _Sets(
        values, splits_of_ids(c, row_major(c, rows, groups), product(groups), "groups"), groups
    )


def _combined(c: Context, a: _Sets, b: _Sets, operation: str) -> tuple[Value, Value]:
    """The resulting sets, with gaps between them, and the length of each."""
    c.require(*equal_shapes("the second sets", b.groups, a.groups))
    count, dtype = c.name_size(product(a.groups)), a.values.dtype
    later = Term(c, c.relabel(b.splits, a.splits.shape)) + a.values.shape[0]
    splits = concatenate(c, [window(c, a.splits, [0], [count]), later.value], 0)
    data, halves = None, [a.values, b.values]
    if dtype == "string":
        data, halves = together(c, halves)
    values = cast(c, concatenate(c, halves, 0), DstT="int64")
    values, splits = (c.relabel(x, [c.name_size(x.size)]) for x in (values, splits))
    if data is None:
        kept, lengths = c.apply(op.combine_sets, values, splits, count, operation=operation)
        return kept, lengths
    spans, lengths = c.apply(op.combine_sets, values, splits, count, data, operation=operation)
    return from_spans(c, data, spans), lengths


@converter(
    *(f"{kinds}SetOperation" for kinds in ("DenseToDense", "DenseToSparse", "SparseToSparse")),
    strings=True,
)
def set_operation(
    c: Context, *operands: Value, set_operation: str, validate_indices: bool = True
) -> list[Value]:
    def sets(*parts: Value) -> _Sets:
        if len(parts) == 1:
            return _dense_sets(c, *parts)
        return _sparse_sets(c, *parts, validate=validate_indices)

    second = 1 if c.op.startswith("Dense") else 3
    a, b = sets(*operands[:second]), sets(*operands[second:])
    kept, lengths = _combined(c, a, b, set_operation.lower())
    runs = Runs(c, lengths)
    pairs = runs.indices()
    group, place = (column(c, pairs, axis) for axis in (0, 1))
    sources = Term(c, gather(c, a.splits, group)) + gather(c, b.splits, group) + place
    values = moved(c, kept, lambda own: gather(c, own, sources.value))
    coordinates, rest = [place], Term(c, group)
    for size in reversed(a.groups[1:]):
        coordinates.append((rest % maximum(size, 1)).value)
        rest //= maximum(size, 1)
    indices = pack(c, rest.value, *reversed(coordinates), axis=1)
    return [indices, cast(c, values, DstT=a.values.dtype), vector([*a.groups, runs.longest])]


@converter("SetSize", strings=True, sizes=[2])
def set_size(
    c: Context, indices: Value, values: Value, shape: Value, *, validate_indices: bool = True
) -> Value:
    sets = _sparse_sets(c, indices, values, shape, validate=validate_indices)
    return cast(c, c.reshape(_combined(c, sets, sets, "union")[1], sets.groups), DstT="int32")
