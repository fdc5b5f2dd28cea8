"""Matrix products, and their form on a CPU: register tiles over panels of the right operand."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import tvm
from tvm import te
from tvm.target import Target, codegen

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    as_expr,
    const,
    equal,
    maximum,
    minimum,
    product,
    select,
    static,
    unravel,
)
from ...ir.targets import on_gpu
from ..language.cpu import Cpu
from ..language.cpu_loops import vector_pieces
from ..language.stage import injective, opaque
from .gpu_matmul import GpuProduct
from .products import Product

_BLOCK_TILES = 8  # row tiles that reuse a stretch of a panel while it is in the cache
_DEPTH_STEP = 256
_TALLEST_TILE = 12


@dataclass(frozen=True)
class VectorUnit:
    bits: int
    registers: int
    #: A wasm engine does all of a step's loads before its arithmetic, so each needs a register.
    loads_first: bool = False

    @classmethod
    def current(cls) -> "VectorUnit":
        target = Target.current(allow_none=True) or Target("llvm")
        features = set(map(str, codegen.llvm_get_cpu_features(target)))
        if "avx512f" in features:
            return cls(512, 32)
        if "avx" in features:
            return cls(256, 16)
        if "simd128" in features:
            return cls(128, 16, loads_first=True)
        return cls(128, 16 if "sse2" in features else 32)

    def lanes(self, dtype: str) -> int:
        return self.bits // tvm.DataType(dtype).bits

    def panel_width(self, columns: Dim, dtype: str) -> int:
        """The width that suits the registers best, among those that pad the least."""
        lanes, known = self.lanes(dtype), static(columns)
        vectors = [*range(self.registers // 8, 1, -1), 4 if self.loads_first else 3, 1]
        if known is None:
            return lanes * vectors[0]
        if known <= lanes:
            return 1 << (known - 1).bit_length()
        # A single vector takes a load for each product, which pays only to save many of them.
        return lanes * min(
            vectors, key=lambda n: (known + -known % (lanes * n)) * (9 if n == 1 else 8)
        )

    def tile_rows(self, panel_width: int, dtype: str) -> int:
        """The rows of a tile: as many as fit beside one row of the panel and one broadcast."""
        vectors = -(-panel_width // self.lanes(dtype))
        if self.loads_first:  # and the engine keeps one register
            return (self.registers - vectors - 2) // (vectors + 1)
        return min((self.registers - vectors - 1) // vectors, _TALLEST_TILE)

    @property
    def lone_vectors(self) -> int:
        """The sums that a lone row keeps under way."""
        return 6 if self.loads_first else 8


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
    order: Sequence[int] = (),
) -> te.Tensor:
    """`activation(left @ right + bias)`. `panels` has the batch axes of `left`, or none. With an
    `order`, `left` is read as if its axes had been permuted by that."""
    order = order or range(len(left.shape))
    *lead, _ = (left.shape[axis] for axis in order)
    *strides, step = (product(left.shape[axis + 1 :]) for axis in order)
    return _stage(Product(left, lead, strides, step, panels, columns, bias, activation))


def sliding_matmul(
    left: te.Tensor, panels: te.Tensor, columns: Dim, count: Dim, stride: int
) -> te.Tensor:
    """`packed_matmul` of `count` windows of each row of `left`, which start `stride` apart and may
    overlap. So a convolution along one axis needs no copy of its patches."""
    lead, strides = [left.shape[0], count], [left.shape[1], stride]
    return _stage(Product(left, lead, strides, 1, panels, columns, None, ""))


def _stage(described: Product) -> te.Tensor:
    output = [*described.lead, described.columns], str(described.left.dtype)
    form = GpuProduct if on_gpu() else Tiles
    return opaque(
        "packed_matmul", described.inputs, [output], lambda *xs: form(described, *xs).write()
    )[0]


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal groups, of `most` at most, that cover `count`."""
    return math.ceil(count / math.ceil(count / most))


class Tiles:
    """Writes a product as tiles of sums in registers: some rows by one panel, or a lone row by
    several panels."""

    def __init__(
        self, described: Product, k: Cpu, left: Buffer, panels: Buffer, *rest: Buffer
    ) -> None:
        self.described, self.k, self.dtype = described, k, str(left.dtype)
        *batch_shape, self.panel_count, self._depth, width = panels.shape
        self.width = int(width)
        self._batches, self.rows = (
            product(batch_shape),
            product(described.lead[len(batch_shape) :]),
        )
        self._left, self.bias = k.flat(left), None if described.bias is None else rest[0]
        self._panels = k.flat(panels, [self._batches, self.panel_count, self._depth, width])
        self._out = k.flat(rest[-1], [self._batches, self.rows, described.columns])
        unit, known = VectorUnit.current(), static(self.rows)
        self._lanes = min(unit.lanes(self.dtype), self.width)
        self._height = min(unit.tile_rows(self.width, self.dtype), known or _TALLEST_TILE)
        if known and known < _BLOCK_TILES * self._height:  # equal tiles, which overlap the least
            self._height = _even_share(known, self._height)
        self.block_rows = min(self._height * _BLOCK_TILES, known or self._height * _BLOCK_TILES)
        #: The work for one row by one panel.
        self.row_cost = (self._depth + 8) * (self.width // self._lanes) // 2
        # A sum waits for its last product, so a lone row needs those of several panels under way.
        most, known = (
            max(unit.lone_vectors * self._lanes // self.width, 1),
            static(self.panel_count),
        )
        self._span = most if known is None else _even_share(known, most)
        self.lone_groups = (self.panel_count + self._span - 1) // self._span

    def write(self) -> None:
        k, rows, known = self.k, self.rows, static(self.rows)

        def for_each(grid: list[Dim], body: Callable[..., None], cost: Dim) -> None:
            k.map([product(grid)], lambda i: body(*map(k.let, unravel(i, grid))), cost)

        if known in (None, 1):
            # Each weight is loaded for one product, so memory and not arithmetic sets the time.
            with k.if_(equal(rows, 1)):
                cost = 4 * self._span * self.row_cost
                for_each([self._batches, self.lone_groups], self.lone_row, cost)
        if known != 1:
            with k.if_(as_expr(rows) > 1):
                blocks = (rows + self.block_rows - 1) // self.block_rows
                cost = minimum(rows, self.block_rows) * self.row_cost
                for_each([self._batches, blocks, self.panel_count], self.block, cost)

    def lone_row(self, batch: Expr, group: Expr) -> None:
        k, first, count = self.k, group * self._span, self.panel_count
        panels = [k.let(minimum(first + i, count - 1)) for i in range(self._span)]
        totals = k.local([self._span, self.width], self.dtype)
        with self._stretches() as steps:
            self._tile(batch, [const(0)], panels, steps, totals, 0)
        with k.loop(0, minimum(self._span, count - first)) as i:
            self.store(batch, first + i, 1, const(0), totals, i)

    def block(self, batch: Expr, number: Expr, panel: Expr) -> None:
        k, height = self.k, self._height
        top = k.let(number * self.block_rows)
        count = k.let(minimum(self.rows - top, self.block_rows))
        is_shallow = (static(self._depth) or _DEPTH_STEP + 1) <= _DEPTH_STEP
        room = height if is_shallow else -(-self.block_rows // height) * height
        totals = k.local([room, self.width], self.dtype)
        with self._stretches() as steps, k.loop(0, (count + height - 1) // height) as tile:
            first = k.let(top + tile * height)
            # Past the last row it computes that again, which costs less than code for fewer rows.
            rows = [minimum(first + r, self.rows - 1) if r else first for r in range(height)]
            self._tile(batch, rows, [panel], steps, totals, 0 if is_shallow else tile * height)
            if is_shallow:
                self.store(batch, panel, minimum(height, self.rows - first), first, totals, 0)
        if not is_shallow:
            self.store(batch, panel, count, top, totals, 0)

    @contextmanager
    def _stretches(self) -> Iterator[tuple[Dim, Dim]]:
        """Stretches of the depth, over which a panel stays cached and a sum does not drift."""
        if (static(self._depth) or _DEPTH_STEP + 1) <= _DEPTH_STEP:
            yield 0, self._depth
            return
        count = maximum((self._depth + _DEPTH_STEP - 1) // _DEPTH_STEP, 1)
        with self.k.loop(0, count) as i:
            yield i * _DEPTH_STEP, minimum((i + 1) * _DEPTH_STEP, self._depth)

    def _tile(
        self,
        batch: Expr,
        rows: Sequence[Expr],
        panels: Sequence[Expr],
        steps: tuple[Dim, Dim],
        totals: Buffer,
        first_total: Dim,
    ) -> None:
        """Adds a stretch of products to `totals`, which has a row for each row and panel."""
        k, p, size = self.k, self.described, self._lanes
        starts = [k.let(p.row_start(batch, k.let(row))) for row in rows]
        # One array for each register, since LLVM takes apart a vector of three.
        places = list(itertools.product(panels, range(0, self.width, size)))
        sums = [[k.local([size], self.dtype) for _ in places] for _ in rows]
        for vector in itertools.chain(*sums):
            with k.lanes(size) as c:
                k.store(vector, c, const(0, self.dtype))
        with k.loop(*steps) as step:
            for start, vectors in zip(starts, sums, strict=True):
                factor = k.let(self._left[start + step * p.step])
                for vector, (panel, column) in zip(vectors, places, strict=True):
                    with k.lanes(size) as c:
                        weight = self._panels[batch, panel, step, column + c]
                        k.store(vector, c, vector[c] + factor * weight)

        def put(is_first: bool) -> None:
            for number, vector in enumerate(itertools.chain(*sums)):
                row, column = divmod(number * size, self.width)
                with k.lanes(size) as c:
                    place = (first_total + row, column + c)
                    k.store(totals, place, vector[c] if is_first else vector[c] + totals[place])

        if static(steps[0]) == 0:
            return put(is_first=True)
        with k.if_(steps[0] <= 0):
            put(is_first=True)
        with k.else_():
            put(is_first=False)

    def store(
        self, batch: Expr, panel: Expr, count: Dim, top: Expr, totals: Buffer, first_total: Dim
    ) -> None:
        """Finishes `count` rows of `totals`, and writes them from the row `top` on."""
        k, width, columns = self.k, self.width, self.described.columns
        first = k.let(panel * width)

        def write(used: Dim) -> None:
            with k.loop(0, count) as r:
                for start, size in vector_pieces(used):
                    with k.lanes(size) as c:
                        total = totals[first_total + r, start + c]
                        value = self.described.finished(total, self.bias, first + start + c)
                        k.store(self._out, [batch, top + r, first + start + c], value)

        known = static(columns)
        if known is not None and (known < width or known % width == 0):
            return write(min(known, width))
        with k.if_(first + width <= columns):
            write(width)
        with k.else_():
            write(columns - first if known is None else known % width)
