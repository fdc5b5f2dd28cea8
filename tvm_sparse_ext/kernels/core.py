"""Each core operator as one TE function, for `te.create_prim_func` or `bb.emit_te`.

Sizes may be symbols, but operands that must agree must have the same ones. Bad values raise
`InvalidInputError` when the kernel runs. The stages are written for the current target.
"""

from collections.abc import Sequence

from tvm import te

from ..errors import InvalidInputError
from ..ir.scalars import Dim, is_false, same_shape, simplify
from .dense import diagonal as bands
from .language.stage import injective
from .sparse import fill_empty_rows
from .sparse import sparse_reshape as reshaping
from .sparse import sparse_to_dense as scattering


def _expect_shape(name: str, tensor: te.Tensor, *allowed: Sequence[Dim]) -> None:
    if not any(same_shape(tensor.shape, shape) for shape in allowed):
        wanted = " or ".join(str(list(map(simplify, shape))) for shape in allowed)
        raise InvalidInputError(f"{name} must have shape {wanted}, not {list(tensor.shape)}")


def sparse_reshape(
    sparse_indices: te.Tensor, prev_shape: te.Tensor, new_shape: te.Tensor
) -> list[te.Tensor]:
    """The COO indices and the shape of a sparse tensor after reshaping it. All are int64."""
    entries, width = sparse_indices.shape
    shape, plan = reshaping.reshape_plan(entries, width, prev_shape, new_shape)
    return [reshaping.reshape_indices(sparse_indices, plan, shape.shape[0]), shape]


def filled_entries(sparse_indices: te.Tensor, dense_shape: Sequence[Dim]) -> te.Tensor:
    """The number of entries that `sparse_fill_empty_rows` gives, as an int64 scalar."""
    sizes, _, _ = fill_empty_rows.group_rows(sparse_indices, dense_shape[0])
    return injective("filled_entries", [], lambda: sizes[0])


def sparse_fill_empty_rows(
    sparse_indices: te.Tensor,
    sparse_values: te.Tensor,
    dense_shape: Sequence[Dim],
    default_value: te.Tensor,
    filled: Dim,
) -> list[te.Tensor]:
    """The indices, the values, the empty row indicator and the reverse index map.

    A TE tensor's size cannot depend on data, so the new number of entries is an argument, `filled`.
    It is checked, and `filled_entries` computes it.
    """
    entries, rows = sparse_indices.shape[0], dense_shape[0]
    _expect_shape("sparse_indices", sparse_indices, [entries, len(dense_shape)])
    _expect_shape("sparse_values", sparse_values, [entries])
    sizes, starts, ranks = fill_empty_rows.group_rows(sparse_indices, rows)
    indices, values, reverse_map = fill_empty_rows.fill_rows(
        sparse_indices, sparse_values, default_value, starts, ranks, sizes, filled, check_total=True
    )
    return [indices, values, fill_empty_rows.empty_row_indicator(starts, rows), reverse_map]


def matrix_set_diag(
    data: te.Tensor, diagonal: te.Tensor, k: int | Sequence[int] = 0, align: str = "RIGHT_LEFT"
) -> te.Tensor:
    """`data` with the diagonal `k`, or the band `(low, high)`, replaced, as one injective stage."""
    if not isinstance(k, int) and len(k) not in (1, 2):
        raise InvalidInputError(f"k={k} must be one offset or two")
    low, high = (k, k) if isinstance(k, int) else (k[0], k[-1])
    band = bands.Band(low, high, align, data.shape[-2], data.shape[-1])
    if align not in bands.ALIGNMENTS or low > high or is_false(band.fits):
        raise InvalidInputError(f"k={k} with align={align!r} is no band of {list(data.shape)}")
    _expect_shape("diagonal", diagonal, [*data.shape[:-2], *band.packed_shape])
    return bands.matrix_set_diag(data, diagonal, (low, high), align)


def sparse_to_dense(
    sparse_indices: te.Tensor,
    output_shape: Sequence[Dim],
    sparse_values: te.Tensor,
    default_value: te.Tensor,
    validate_indices: bool = True,
) -> te.Tensor:
    """The dense form of COO entries. Their values may be one scalar."""
    entries = sparse_indices.shape[0] if len(sparse_indices.shape) else 1
    is_vector = len(output_shape) == 1
    matrix = [entries, len(output_shape)]
    _expect_shape("sparse_indices", sparse_indices, matrix, *([[entries], []] if is_vector else []))
    _expect_shape("sparse_values", sparse_values, [entries], [])
    places = scattering.dense_places(sparse_indices, output_shape)
    return scattering.scatter_values(
        places, output_shape, sparse_values, default_value, validate_indices
    )
