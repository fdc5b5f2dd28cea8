"""MatrixSetDiag and MatrixDiagPart."""

from collections.abc import Sequence
from numbers import Integral

from tvm import relax

from ..errors import InvalidInputError
from ..ir.scalars import Dim, Expr, describe, dtype_of, is_false, simplify
from ..ir.values import shape_of, tensor_type
from ..kernels.dense import diagonal as kernels
from ..kernels.dense.diagonal import ALIGNMENTS, Band
from ..kernels.language.messages import Requirement
from .checks import equal_shapes, require
from .definition import Operator
from .kernel_calls import call_kernel
from .operands import expect, expect_equal, tensor_shape

MATRIX_SET_DIAG = Operator("matrix_set_diag", "data: Tensor, diagonal: Tensor")
MATRIX_DIAG_PART = Operator("matrix_diag_part", "data: Tensor, padding: Tensor")


@MATRIX_SET_DIAG.builder
def matrix_set_diag(
    data: Expr,
    diagonal: Expr,
    k: int | Sequence[int] = 0,
    align: str = "RIGHT_LEFT",
    *,
    node: str = "",
) -> relax.Call:
    """Replaces diagonals of each matrix in `data`, which is dense and `[..., rows, columns]`.

    `k` is one diagonal, positive above the main one, or a band `(low, high)`. `diagonal` is
    `[..., longest]` for one, and `[..., high - low + 1, longest]` with the highest first for a
    band. `align` says on which side shorter superdiagonals, then subdiagonals, are packed. Nothing
    broadcasts. `node` names the call in its errors.

    Example: zeros of shape `[2, 3]` with diagonal `[1, 2]` and `k=1` give `[[0, 1, 0], [0, 0, 2]]`.
    """
    return MATRIX_SET_DIAG(data, diagonal, k=band_ends(k), align=align, node=node)


def band_ends(k: int | Sequence[int]) -> tuple[int, int]:
    ends = list(k) if isinstance(k, Sequence) else [k]
    if len(ends) not in (1, 2) or not all(isinstance(end, Integral) for end in ends):
        raise InvalidInputError(f"k must be one diagonal or the two ends of a band, not {k}")
    return int(ends[0]), int(ends[-1])


def checked_band(shape: Sequence[Dim], k: tuple[int, int], align: str) -> Band:
    expect(len(shape) >= 2, "the matrices must have rank 2 or more")
    expect(align in ALIGNMENTS, f"align must be one of {', '.join(ALIGNMENTS)}, not {align!r}")
    expect(k[0] <= k[1], f"the band k={list(k)} must give its lowest diagonal first")
    band = Band(k[0], k[1], align, shape[-2], shape[-1])
    expect(not is_false(band.fits), f"k={list(k)} is outside the matrix")
    return band


def band_fits(band: Band) -> Requirement:
    size = describe([band.rows, band.columns])
    return Requirement(band.fits, [f"k={[band.low, band.high]} is outside a matrix of ", *size])


def packed_shape(shape: Sequence[Dim], band: Band) -> list[Dim]:
    return [*shape[:-2], *map(simplify, band.packed_shape)]


@MATRIX_SET_DIAG.relation
def _relation(
    data: Expr, diagonal: Expr, k: tuple[int, int], align: str, node: str = ""
) -> relax.TensorType:
    shape = tensor_shape(data, "data")
    expected = packed_shape(shape, checked_band(shape, k, align))
    given = tensor_shape(diagonal, "diagonal", [len(expected)], [dtype_of(data)])
    for size, expected_size in zip(given, expected, strict=True):
        expect_equal(size, expected_size, f"diagonal must have shape {expected}")
    return data.ty


@MATRIX_SET_DIAG.legalization
def _legalize(
    bb: relax.BlockBuilder,
    data: Expr,
    diagonal: Expr,
    k: tuple[int, int],
    align: str,
    node: str = "",
) -> Expr:
    band = checked_band(shape_of(data), k, align)
    packed = equal_shapes("diagonal", shape_of(diagonal), packed_shape(shape_of(data), band))
    # The check hangs on the small operand, so that `data` still fuses with what makes it.
    diagonal = require(bb, diagonal, [band_fits(band), packed], node)
    return call_kernel(bb, kernels.matrix_set_diag, data, diagonal, k, align)


@MATRIX_DIAG_PART.builder
def matrix_diag_part(
    data: Expr,
    padding: Expr,
    k: int | Sequence[int] = 0,
    align: str = "RIGHT_LEFT",
    *,
    node: str = "",
) -> relax.Call:
    """The diagonals `k` of each matrix, packed as `matrix_set_diag` takes them. The scalar
    `padding` fills what the shorter ones leave."""
    return MATRIX_DIAG_PART(data, padding, k=band_ends(k), align=align, node=node)


@MATRIX_DIAG_PART.relation
def _part_type(
    data: Expr, padding: Expr, k: tuple[int, int], align: str, node: str = ""
) -> relax.TensorType:
    shape = tensor_shape(data, "data")
    tensor_shape(padding, "padding", [0], [dtype_of(data)])
    return tensor_type(packed_shape(shape, checked_band(shape, k, align)), dtype_of(data))


@MATRIX_DIAG_PART.legalization
def _legalize_part(
    bb: relax.BlockBuilder,
    data: Expr,
    padding: Expr,
    k: tuple[int, int],
    align: str,
    node: str = "",
) -> Expr:
    padding = require(bb, padding, [band_fits(checked_band(shape_of(data), k, align))], node)
    return call_kernel(bb, kernels.matrix_diag_part, data, padding, k, align)
