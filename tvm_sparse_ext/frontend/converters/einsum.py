"""Einsum of one or two operands, as sums, transposes and one matrix product."""

from ...errors import UnsupportedOpError
from ...ir.scalars import product
from ...op.operands import expect
from ..context import Context
from ..library.reductions import matrix_product, reduce
from ..library.shapes import permute
from ..registry import converter
from ..values import Value

_SPARE_LABELS = "0123456789"


def _spell_out(term: str, count: int) -> str:
    """Labels the axes of an ellipsis from the last, so that those that broadcast line up."""
    return term.replace("...", _SPARE_LABELS[: max(count, 0)][::-1])


def _arranged(c: Context, x: Value, labels: str, order: str) -> Value:
    """`x` with the axes of `order`, after summing over its others."""
    x = reduce(c, x, "sum", [a for a, label in enumerate(labels) if label not in order])
    kept = [label for label in labels if label in order]
    return permute(c, x, [kept.index(label) for label in order])


@converter("Einsum")
def einsum(c: Context, *operands: Value, equation: str) -> Value:
    given, wanted = equation.replace(" ", "").split("->")
    terms = [
        _spell_out(t, x.rank - len(t) + len("..."))
        for t, x in zip(given.split(","), operands, strict=True)
    ]
    expect(
        all(len(t) == x.rank for t, x in zip(terms, operands, strict=True)),
        f"the ranks do not fit {equation!r}",
    )
    wanted = _spell_out(wanted, len(set(_SPARE_LABELS).intersection("".join(terms))))
    if any(len(set(term)) < len(term) for term in [*terms, wanted]):
        raise UnsupportedOpError("with a label repeated in one term")
    if len(operands) == 1:
        return _arranged(c, operands[0], terms[0], wanted)
    (x, y), (left, right) = operands, terms
    sizes = dict(zip(left, x.shape, strict=True))
    shared = [
        own if label in _SPARE_LABELS else sizes.get(label, own)
        for label, own in zip(right, y.shape, strict=True)
    ]
    y = c.with_shape(y, shared, "the second operand")
    batch = "".join(label for label in wanted if label in left and label in right)
    depth = "".join(label for label in left if label in right and label not in wanted)
    rows, columns = ("".join(a for a in wanted if a in term and a not in batch) for term in terms)
    x = _arranged(c, x, left, batch + rows + depth)
    y = _arranged(c, y, right, batch + depth + columns)

    def as_matrices(operand: Value, first: int) -> Value:
        lead, rest = operand.shape[: len(batch)], operand.shape[len(batch) :]
        return c.reshape(
            operand, [*lead, *(c.name_size(product(s)) for s in (rest[:first], rest[first:]))]
        )

    result = matrix_product(c, as_matrices(x, len(rows)), as_matrices(y, len(depth)), False, False)
    shape = [
        *result.shape[:-2],
        *x.shape[len(batch) :][: len(rows)],
        *y.shape[len(batch + depth) :],
    ]
    return _arranged(c, c.reshape(result, shape), batch + rows + columns, wanted)
