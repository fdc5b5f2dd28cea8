"""Losses and metrics that models give beside their scores."""

import numpy as np

from ... import op
from ...ir.scalars import as_expr
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast, compute
from ..library.indexing import gather
from ..library.reductions import log_softmax, reduce, softmax
from ..library.shapes import flatten, iota
from ..registry import converter
from ..values import Value


@converter("L2Loss")
def l2_loss(c: Context, x: Value) -> Value:
    halves = Term(c, x).apply("Square") * 0.5
    return reduce(c, flatten(c, halves.value, x.rank), "sum", [0])


@converter("SoftmaxCrossEntropyWithLogits", ranks={0: 2, 1: 2})
def cross_entropy(c: Context, logits: Value, labels: Value) -> list[Value]:
    """The loss, and its gradient."""
    shape = c.common_shape(logits.shape, labels.shape)
    expect(len(shape) == 2, "the logits and the labels must broadcast to a matrix")
    logits, labels = (c.broadcast_to(x, shape) for x in (logits, labels))
    terms = -Term(c, log_softmax(c, logits)) * labels
    return [reduce(c, terms.value, "sum", [1]), compute(c, "Sub", softmax(c, logits), labels)]


@converter("SparseSoftmaxCrossEntropyWithLogits", ranks={0: 2, 1: 1})
def sparse_cross_entropy(c: Context, logits: Value, labels: Value) -> list[Value]:
    expect(logits.rank == 2, "the logits must be a matrix")
    c.require(as_expr(logits.shape[1]) > 0, ["there must be a class"])
    labels = c.with_shape(labels, logits.shape[:1], "the labels")
    loss = compute(c, "Neg", gather(c, log_softmax(c, logits), labels, 1, 1))
    hot = c.apply(op.one_hot, labels, logits.shape[1], *(c.scalar(n, logits.dtype) for n in (1, 0)))
    return [loss, compute(c, "Sub", softmax(c, logits), hot)]


@converter("InTopK", "InTopKV2", ranks={0: 2, 1: 1})
def in_top_k(
    c: Context, scores: Value, targets: Value, count: Value | None = None, *, k: int = 0
) -> Value:
    """Whether each target is among the k best of its row. It is not if it is out of range, or if
    the row is not all finite."""
    expect(scores.rank == 2, "the predictions must be a matrix")
    rows, classes = scores.shape
    wanted = Term(c, c.with_shape(targets, [rows], "the targets")).cast("int64")
    places = (Term(c, iota(c, rows)) * classes + wanted).where(
        (wanted >= 0) & (wanted < classes), -1
    )
    own = Term(
        c, c.apply(op.pick, flatten(c, scores, 2), places.value, c.scalar(np.nan, scores.dtype))
    )
    everyone = Term(c, scores)
    # A score that is not finite weighs more than all the others together.
    ahead = (
        (everyone > c.reshape(own.value, [rows, 1]))
        .cast("int64")
        .where(everyone.apply("IsFinite"), 2**31)
    )
    most = k if count is None else cast(c, count, DstT="int64")
    rank = Term(c, reduce(c, ahead.value, "sum", [1]))
    return ((rank < most) & (rank < 2**31) & own.apply("IsFinite")).value
