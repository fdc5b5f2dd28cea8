"""Segment reductions."""

import re

from ... import op
from ...tir_utils import Dim
from ..context import Context
from ..registry import converter
from ..values import Value


def _combiner(c: Context) -> str:
    return re.split("Segment|WithNum", c.op)[1].lower()


def _segment_count(c: Context, ids: Value) -> Dim:
    def count() -> Dim:
        [segments] = c.sizes(c.apply(op.segment_count, ids, node=c.node))
        return c.name_size(segments)

    return c.shared(("segments", ids), count) if ids.covered_rows is None else ids.covered_rows


@converter("SegmentSum", "SegmentMean", "SegmentProd", "SegmentMax", "SegmentMin")
def segment(c: Context, data: Value, ids: Value) -> Value:
    count = _segment_count(c, ids)
    return c.apply(op.segment_reduce, data, ids, count, combiner=_combiner(c), node=c.node)


@converter(
    *(
        f"SparseSegment{name}{form}"
        for name in ("Sum", "Mean", "SqrtN")
        for form in ("", "WithNumSegments")
    ),
    sizes=[3],
)
def sparse_segment(
    c: Context, data: Value, indices: Value, ids: Value, segments: Value | None = None
) -> Value:
    count = _segment_count(c, ids) if segments is None else c.new_shape([c.size(segments)])[0]
    return c.apply(op.segment_reduce, data, ids, count, indices, combiner=_combiner(c), node=c.node)
