"""Matrix products on a CPU: register tiles over packed panels of the right operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm
from tvm import te, tirx
from tvm.target import Target, codegen

from ...ir.scalars import Buffer, Dim, Expr, const, minimum, product, select, static, unravel
from ..language import scalar
from ..language.cpu import Cpu
from ..language.stage import injective, opaque
from ..language.vector_math import VECTOR_FORMS

ACTIVATIONS = {"relu": scalar.relu, "relu6": scalar.relu6, **VECTOR_FORMS}

_BLOCK_TILES = 8  # row tiles that reuse a stretch of a panel while it is in the cache
_DEPTH_STEP = 256
_TALLEST_TILE = 12


@dataclass(frozen=True)
class VectorUnit:
    bits: int
    registers: int

    @classmethod
    def current(cls) -> "VectorUnit":
        target = Target.current(allow_none=True) or Target("llvm")
        features = set(map(str, codegen.llvm_get_cpu_features(target)))
        if "avx512f" in features:
            return cls(512, 32)
        if "avx" in features:
            return cls(256, 16)
        return cls(128, 16 if "sse2" in features else 32)

    def lanes(self, dtype: str) -> int:
        return self.bits // tvm.DataType(dtype).bits

    def panel_width(self, columns: Dim, dtype: str) -> int:
        """The widest panel that the registers suit, among those that pad the least."""
        lanes, known = self.lanes(dtype), static(columns)
        widths = [lanes * vectors for vectors in range(self.registers // 8, 1, -1)]
        if known is None:
            return widths[0]
        if known <= lanes:
            return 1 << (known - 1).bit_length()
        return min(widths, key=lambda width: -known % width)

    def tile_rows(self, panel_width: int, dtype: str) -> int:
        """The rows of a tile: as many as fit beside one row of the panel and one broadcast."""
        vectors = -(-panel_width // self.lanes(dtype))
        return min((self.registers - vectors - 1) // vectors, _TALLEST_TILE)


def pack_panels(matrix: te.Tensor, panel_width: int) -> te.Tensor:
    """`[..., depth, columns]` as `[..., panels, depth, panel_width]`, padded with zeros."""
    *batch, depth, columns = matrix.shape

    def element(*index: Expr) -> Expr:
        *outer, panel, step, lane = index
        column = panel * panel_width + lane
        value = matrix(*outer, step, minimum(column, columns - 1))
        return select(column < columns, value, const(0, str(matrix.dtype)))

    panels = (columns + panel_width - 1) // panel_width
    return injective("pack_panels", [*batch, panels, depth, panel_width], element)


def packed_matmul(
    left: te.Tensor,
    panels: te.Tensor,
    columns: Dim,
    bias: te.Tensor | None = None,
    activation: str = "",
) -> te.Tensor:
    """`activation(left @ right + bias)`. `panels` has the batch axes of `left`, or none."""
    depth = panels.shape[-2]
    return _product(
        left, left.shape[:-1], lambda row: row * depth, panels, columns, bias, activation
    )


def sliding_matmul(
    left: te.Tensor, panels: te.Tensor, columns: Dim, count: Dim, stride: int
) -> te.Tensor:
    """`packed_matmul` of `count` windows of each row of `left`, which start `stride` apart and may
    overlap. So a convolution along one axis needs no copy of its patches."""

    def start(row: Expr) -> Expr:
        line, window = unravel(row, [left.shape[0], count])
        return line * left.shape[1] + window * stride

    return _product(left, [left.shape[0], count], start, panels, columns, None, "")


def _product(
    left: te.Tensor,
    lead: Sequence[Dim],
    row_start: Callable[[Expr], Expr],
    panels: te.Tensor,
    columns: Dim,
    bias: te.Tensor | None,
    activation: str,
) -> te.Tensor:
    """The result has the `lead` axes, and each of its rows is from one that starts in `left`."""
    dtype = str(left.dtype)
    *batch_shape, panel_count, depth, width = panels.shape
    batches, rows = product(batch_shape), product(lead[len(batch_shape) :])
    unit = VectorUnit.current()
    lanes = unit.lanes(dtype)
    height = min(unit.tile_rows(int(width), dtype), static(rows) or _TALLEST_TILE)
    block_rows = min(height * _BLOCK_TILES, static(rows) or height * _BLOCK_TILES)
    grid = [batches, (rows + block_rows - 1) // block_rows, panel_count]

    def body(k: Cpu, left: Buffer, panels: Buffer, *rest: Buffer) -> None:
        a = k.flat(left)
        b = k.flat(panels, [batches, panel_count, depth, width])
        out = k.flat(rest[-1], [batches, rows, columns])

        def block(position: Expr) -> None:
            batch, block_index, panel = map(k.let, unravel(position, grid))
            top, first_column = k.let(block_index * block_rows), k.let(panel * width)
            count = k.let(minimum(rows - top, block_rows))
            partial = k.local([block_rows, width], dtype)

            def tile(first_row: Expr, tile_rows: int, steps: Sequence[Dim]) -> None:
                # One array for each register, since LLVM takes apart a vector of three.
                starts, size = range(0, int(width), lanes), min(int(width), lanes)
                sums = {(r, s): k.local([size], dtype) for r in range(tile_rows) for s in starts}
                for vector in sums.values():
                    with k.lanes(size) as c:
                        k.store(vector, c, const(0, dtype))
                firsts = [
                    k.let(row_start(batch * rows + top + first_row + r)) for r in range(tile_rows)
                ]
                with k.loop(*steps) as step:
                    for (r, start), vector in sums.items():
                        if not start:
                            factor = k.let(a[firsts[r] + step])
                        with k.lanes(size) as c:
                            k.store(
                                vector, c, vector[c] + factor * b[batch, panel, step, start + c]
                            )
                for first_stretch in (True, False):
                    with k.if_(steps[0] <= 0) if first_stretch else k.else_():
                        for (r, start), vector in sums.items():
                            with k.lanes(size) as c:
                                place = (first_row + r, start + c)
                                total = vector[c] if first_stretch else vector[c] + partial[place]
                                k.store(partial, place, total)

            stretches = tirx.max((depth + _DEPTH_STEP - 1) // _DEPTH_STEP, const(1))
            with k.loop(0, stretches) as stretch:
                steps = [stretch * _DEPTH_STEP, minimum((stretch + 1) * _DEPTH_STEP, depth)]
                with k.loop(0, count // height) as index:
                    tile(index * height, height, steps)
                with k.loop(count // height * height, count) as row:
                    tile(row, 1, steps)
            whole = static(columns) is not None and (
                int(columns) % int(width) == 0 or int(panel_count) == 1
            )
            used = (
                min(int(width), int(columns)) if whole else minimum(columns - first_column, width)
            )
            with k.loop(0, count) as r, k.lanes(used) as c:
                value = partial[r, c] if bias is None else partial[r, c] + rest[0][first_column + c]
                value = ACTIVATIONS[activation](value) if activation else value
                k.store(out, [batch, top + r, first_column + c], value)

        vectors = -(-int(width) // lanes)
        k.map([product(grid)], block, cost=minimum(rows, block_rows) * (depth + 8) * vectors // 2)

    inputs = [left, panels] + ([] if bias is None else [bias])
    return opaque("packed_matmul", inputs, [([*lead, columns], dtype)], body)[0]
