"""SparseFillEmptyRows: group the entries by row, size the result, then place the entries."""

from tvm import te, tirx

from ...ir.scalars import Buffer, Dim, Expr, as_expr, equal, maximum, outside, select, static
from ..language.messages import row_message
from ..language.primitives import Primitives
from ..language.stage import injective, opaque


def group_rows(sparse_indices: te.Tensor, rows: Dim, node: str = "") -> list[te.Tensor]:
    """Checks the rows and groups the entries by them. Returns:

    - `sizes`: the number of entries after filling, and whether the rows were sorted already;
    - `starts[row]`: the entries in earlier rows, for one row past the end too;
    - `ranks[entry]`: its position in a stable sort by row, set only for unsorted rows.
    """
    entries = sparse_indices.shape[0]

    def body(k: Primitives, indices: Buffer, sizes: Buffer, starts: Buffer, ranks: Buffer) -> None:
        def row(entry: Expr) -> Expr:
            return indices[entry, 0]

        bad, unsorted = k.find(
            entries, lambda i: outside(row(i), rows), lambda i: row(i) < row(maximum(i - 1, 0))
        )
        with k.if_(bad < entries):
            k.fail(*row_message(k.read(indices, bad, 0), rows))
        with k.if_(unsorted < entries):
            k.sort(entries, row, rows, starts, ranks)
        with k.else_():
            k.segment_starts(entries, row, rows, starts)
        k.count(rows, lambda r: _is_empty(starts, r), sizes, plus=entries)
        k.write(sizes, 1, (unsorted >= entries).astype("int64"))

    outputs = [([2], "int64"), ([rows + 1], "int64"), ([entries], "int64")]
    return opaque("group_rows", [sparse_indices], outputs, body, node)


def _is_empty(starts: Buffer | te.Tensor, row: Expr) -> Expr:
    return equal(as_expr(starts[row + 1]), as_expr(starts[row]))


def empty_row_indicator(starts: te.Tensor, rows: Dim) -> te.Tensor:
    return injective("empty_row_indicator", [rows], lambda row: _is_empty(starts, row))


def fill_rows(
    sparse_indices: te.Tensor,
    sparse_values: te.Tensor,
    default_value: te.Tensor,
    starts: te.Tensor,
    ranks: te.Tensor,
    sizes: te.Tensor,
    total: Dim,
    check_total: bool = False,
) -> list[te.Tensor]:
    """The filled indices and values, and the reverse index map, from what `group_rows` gave.
    `total` is the first of its `sizes`."""
    entries, width = sparse_indices.shape
    rows = starts.shape[0] - 1

    def body(k: Primitives, *buffers: Buffer) -> None:
        indices, values, default, starts, ranks, sizes, *outputs = buffers
        out_indices, out_values, reverse_map = outputs
        if check_total:
            counted = k.read(sizes, 0)
            k.require(equal(total, counted), "filling gives ", counted, " entries, not ", total)
        fillers_before = k.scratch([rows], "int64")
        kind = tirx.ForKind.SERIAL if static(width) is None else tirx.ForKind.UNROLLED

        def place_filler(row: Expr, earlier: Expr) -> None:
            k.store(fillers_before, row, earlier)
            with k.if_(_is_empty(starts, row)):
                position = k.let(starts[row] + earlier)
                k.store(out_values, position, default[()])
                with k.loop(0, width, kind) as axis:
                    k.store(out_indices, [position, axis], select(equal(axis, 0), row, 0))

        def place_entry(entry: Expr) -> None:
            rank = tirx.if_then_else(sizes[1] > 0, entry, ranks[entry])
            position = k.let(rank + fillers_before[indices[entry, 0]])
            k.store(reverse_map, entry, position)
            k.store(out_values, position, values[entry])
            with k.loop(0, width, kind) as axis:
                k.store(out_indices, [position, axis], indices[entry, axis])

        k.scan(rows, lambda row: _is_empty(starts, row).astype("int64"), place_filler)
        k.map([entries], place_entry, cost=4)

    inputs = [sparse_indices, sparse_values, default_value, starts, ranks, sizes]
    outputs = [([total, width], "int64"), ([total], str(sparse_values.dtype)), ([entries], "int64")]
    return opaque("fill_rows", inputs, outputs, body)
