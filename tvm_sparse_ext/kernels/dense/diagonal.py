"""Bands of diagonals, packed as TensorFlow packs them."""

from dataclasses import dataclass

from tvm import te, tirx

from ...ir.scalars import (
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    clamp,
    equal,
    maximum,
    minimum,
    select,
    simplify,
)
from ..language.stage import injective

ALIGNMENTS = ("RIGHT_LEFT", "LEFT_LEFT", "LEFT_RIGHT", "RIGHT_RIGHT")
_NARROW_BAND = 8


@dataclass(frozen=True)
class Band:
    """Diagonals `low` to `high` of a matrix. `align` is for superdiagonals, then subdiagonals."""

    low: int
    high: int
    align: str
    rows: Dim
    columns: Dim

    @property
    def length(self) -> Expr:
        """The length of the longest diagonal."""
        return minimum(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def packed_shape(self) -> list[Dim]:
        return [self.length] if self.low == self.high else [self.high - self.low + 1, self.length]

    @property
    def fits(self) -> Expr:
        ends = [self.low, self.high]
        return all_of(*(any_of(k == 0, all_of(-k < self.rows, k < self.columns)) for k in ends))

    def padding(self, diagonal: Dim) -> Expr:
        """The unused places before a diagonal in its packed row."""
        own = minimum(self.rows + minimum(diagonal, 0), self.columns - maximum(diagonal, 0))
        above, below = (side == "RIGHT" for side in self.align.split("_"))
        on_right = select(as_expr(diagonal) >= 0, above, below)
        return select(on_right, self.length - own, 0)

    def packed_index(self, diagonal: Dim, row: Expr) -> list[Dim]:
        """Where the cell of `diagonal` in `row` is packed. Always inside the packed shape."""
        place = clamp(row + minimum(diagonal, 0) + self.padding(diagonal), 0, self.length - 1)
        return [place] if self.low == self.high else [self.high - diagonal, place]


def matrix_set_diag(
    data: te.Tensor, diagonal: te.Tensor, k: tuple[int, int] = (0, 0), align: str = "RIGHT_LEFT"
) -> te.Tensor:
    """`data` with the diagonals `k[0]` to `k[1]` replaced. The shapes must be valid."""
    band = Band(k[0], k[1], align, data.shape[-2], data.shape[-1])

    def element(*index: Expr) -> Expr:
        *batch, row, column = index
        result, offset = as_expr(data[index]), column - row
        if band.high - band.low >= _NARROW_BAND:
            inside = all_of(offset >= band.low, offset <= band.high)
            packed = diagonal(*batch, *band.packed_index(offset, row))
            return tirx.if_then_else(inside, packed, result)
        # These loads do not depend on the column, so a row is a vector copy with blends.
        for d in range(band.low, band.high + 1):
            result = select(
                equal(column, row + d), diagonal(*batch, *band.packed_index(d, row)), result
            )
        return result

    return injective("matrix_set_diag", data.shape, element)


def matrix_diag_part(
    data: te.Tensor, padding: te.Tensor, k: tuple[int, int], align: str
) -> te.Tensor:
    """The diagonals `k[0]` to `k[1]`, packed. The band must fit."""
    band = Band(k[0], k[1], align, data.shape[-2], data.shape[-1])
    batch = len(data.shape) - 2

    def element(*index: Expr) -> Expr:
        diagonal = band.high - (0 if band.low == band.high else index[-2])
        step = index[-1] - band.padding(diagonal)
        row, column = step - minimum(diagonal, 0), step + maximum(diagonal, 0)
        inside = all_of(step >= 0, row < band.rows, column < band.columns)
        return tirx.if_then_else(inside, data(*index[:batch], row, column), padding())

    return injective(
        "matrix_diag_part", [*data.shape[:-2], *map(simplify, band.packed_shape)], element
    )
