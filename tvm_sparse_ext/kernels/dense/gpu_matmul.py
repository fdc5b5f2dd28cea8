"""Matrix products on a GPU: tiles through shared memory, or a warp for each of few columns."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import tvm
from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    const,
    equal,
    minimum,
    product,
    static,
)
from ..language.gpu import Gpu
from ..language.gpu_threads import BLOCK_THREADS, WARP, Block
from ..language.long_sums import RUN
from .products import Product

_SIDE = 16  # a block's threads form a square
_FEW_COLUMNS = 4
_ENOUGH_BLOCKS = 128  # for one on each processor of a large GPU
_PADDING = 4  # spreads a transposed store over the banks, and keeps vectors aligned


class _Tile(NamedTuple):
    """The sums of one thread, and the depth that a block loads at once."""

    rows: int
    columns: int
    depth: int


_LARGE, _SMALL = _Tile(8, 4, 16), _Tile(2, 4, 32)


def small_matmul(left: te.Tensor, right: te.Tensor) -> te.Tensor:
    """Products of many matrices that are smaller than a tile, with a thread for each sum. It fuses
    with the transposes that it reads."""
    step = te.reduce_axis((const(0), left.shape[-1]), "step")

    def element(*i: Expr) -> Expr:
        return te.sum(left(*i[:-1], step) * right(*i[:-2], step, i[-1]), axis=step)

    return te.compute([*left.shape[:-1], right.shape[-1]], lambda *i: element(*i), name="products")


class GpuProduct:
    """Writes a product on a GPU. The right operand is one panel, and so a plain matrix."""

    def __init__(
        self, described: Product, k: Gpu, left: Buffer, right: Buffer, *rest: Buffer
    ) -> None:
        self.described, self.k, self.dtype = described, k, str(left.dtype)
        *batch_shape, _, self.depth, _ = right.shape
        self._batches, self.columns = product(batch_shape), described.columns
        self.rows = product(described.lead[len(batch_shape) :])
        self.left, self._bias = k.flat(left), None if described.bias is None else rest[0]
        self.right = k.flat(right, [self._batches, self.depth, self.columns])
        self._out = k.flat(rest[-1], [self._batches, self.rows, self.columns])

    def write(self) -> None:
        k = self.k
        if (static(self.columns) or _FEW_COLUMNS + 1) <= _FEW_COLUMNS:
            return k.map_warps([self._batches, self.rows, self.columns], self._sum_in_warp)
        if self.dtype != "float32" or (static(self.rows) or _SIDE * 4) < _SIDE * 4:
            return self._write_tiles(_SMALL)
        is_tall = as_expr(self.rows) >= _SIDE * 4
        with k.if_(all_of(is_tall, as_expr(product(self._grid(_LARGE))) >= _ENOUGH_BLOCKS)):
            self._write_tiles(_LARGE)
        with k.else_():
            self._write_tiles(_SMALL)

    def _is_deeper_than(self, most: int) -> bool:
        """Whether the sums are float32 and may have over `most` terms, and so could drift."""
        return self.dtype == "float32" and (static(self.depth) or most + 1) > most

    def _store(self, batch: Expr, row: Expr, column: Expr, total: Expr) -> None:
        value = self.described.finished(total, self._bias, column, lambda x: self.k.cell(x).peek())
        self.k.store(self._out, [batch, row, column], value)

    def _sum_in_warp(self, block: Block, batch: Expr, row: Expr, column: Expr) -> None:
        k, p = self.k, self.described
        working = "float64" if self._is_deeper_than(WARP * RUN) else self.dtype
        total, start = k.cell(const(0, working)), k.let(p.row_start(batch, row))
        with k.strided(block.lane, self.depth, WARP) as step:
            term = self.left[start + step * p.step] * self.right[batch, step, column]
            total.add(term.astype(working))
        whole = block.reduce_warp(total.get(), operator.add)
        with k.if_(equal(block.lane, 0)):
            self._store(batch, row, column, k.cell(whole.astype(self.dtype)).get())

    def _grid(self, tile: _Tile) -> list[Dim]:
        sizes = (self.rows, _SIDE * tile.rows), (self.columns, _SIDE * tile.columns)
        return [self._batches, *((size + side - 1) // side for size, side in sizes)]

    @contextmanager
    def _each_sum(self, tile: _Tile) -> Iterator[tuple[Expr, Expr]]:
        with self.k.unrolled(tile.rows) as row, self.k.unrolled(tile.columns) as column:
            yield row, column

    def _new_sums(self, tile: _Tile) -> Buffer:
        sums = self.k.local([tile.rows, tile.columns], self.dtype)
        with self._each_sum(tile) as place:
            self.k.store(sums, place, 0)
        return sums

    def _write_tiles(self, tile: _Tile) -> None:
        k, grid = self.k, [self.k.let(size) for size in self._grid(tile)]
        height, width = _SIDE * tile.rows, _SIDE * tile.columns
        room = tile.depth * (height + _PADDING + width) * tvm.DataType(self.dtype).itemsize
        with k.launch(product(grid), room) as block:
            batch, down, across = k.coordinates(block.index, grid)
            top, first = k.let(down * height), k.let(across * width)
            own = (
                k.let(block.thread // _SIDE * tile.rows),
                k.let(block.thread % _SIDE * tile.columns),
            )
            totals = self._add_up(_Slices(self, block, tile, batch, top, first), tile, *own)
            with self._each_sum(tile) as (r, c):
                row, column = k.let(top + own[0] + r), k.let(first + own[1] + c)
                with k.if_(all_of(row < self.rows, column < self.columns)):
                    self._store(batch, row, column, k.let(totals[r, c]))

    def _add_up(self, slices: "_Slices", tile: _Tile, row: Expr, column: Expr) -> Buffer:
        k, sums = self.k, self._new_sums(tile)
        totals = self._new_sums(tile) if self._is_deeper_than(RUN) else sums
        slices.fetch(const(0))
        with k.strided(0, self.depth, tile.depth) as start:
            slices.share()
            slices.fetch(k.let(start + tile.depth))  # which arrives while these are multiplied
            with k.unrolled(tile.depth) as step, self._each_sum(tile) as (r, c):
                term = slices.left[step, row + r] * slices.right[step, column + c]
                k.store(sums, [r, c], sums[r, c] + term)
            if totals is not sums:
                end = start + tile.depth
                with k.if_(any_of(equal(end % RUN, 0), end >= self.depth)):
                    with self._each_sum(tile) as place:
                        k.store(totals, place, totals[place] + sums[place])
                        k.store(sums, place, 0)
        return totals


class _Slices:
    """What a block needs of both operands for a stretch of the depth. Each thread fetches some of
    it into registers, and later shares that. The last row and column stand for later ones."""

    def __init__(
        self, whole: GpuProduct, block: Block, tile: _Tile, batch: Expr, top: Expr, first: Expr
    ) -> None:
        self._whole, self._block, self._batch = whole, block, batch
        k, height, width = whole.k, _SIDE * tile.rows, _SIDE * tile.columns
        self.left = block.shared([tile.depth, height + _PADDING], whole.dtype)
        self.right = block.shared([tile.depth, width], whole.dtype)
        thread, rows_apart = block.thread, BLOCK_THREADS // tile.depth
        self._left_step, self._column = k.let(thread % tile.depth), k.let(thread % width)
        self._rows = [k.let(thread // tile.depth + r) for r in range(0, height, rows_apart)]
        self._right_steps = [
            k.let(thread // width + step) for step in range(0, tile.depth, BLOCK_THREADS // width)
        ]
        rows = (k.let(minimum(top + row, whole.rows - 1)) for row in self._rows)
        self._starts = [k.let(whole.described.row_start(batch, row)) for row in rows]
        self._read_column = k.let(minimum(first + self._column, whole.columns - 1))
        self._fetched = k.local([len(self._rows) + len(self._right_steps)], whole.dtype)

    def fetch(self, start: Expr) -> None:
        whole, step = self._whole, start + self._left_step
        elements = [(step, whole.left[row + step * whole.described.step]) for row in self._starts]
        elements += [
            (start + own, whole.right[self._batch, start + own, self._read_column])
            for own in self._right_steps
        ]
        for place, (own, element) in enumerate(elements):
            value = tirx.if_then_else(own < whole.depth, element, const(0, whole.dtype))
            whole.k.store(self._fetched, place, value)

    def share(self) -> None:
        places = [(self.left, [self._left_step, row]) for row in self._rows]
        places += [(self.right, [step, self._column]) for step in self._right_steps]
        self._block.barrier()
        for number, (array, index) in enumerate(places):
            self._whole.k.store(array, index, self._fetched[number])
        self._block.barrier()
