"""The best candidates for each query on a CPU, without a matrix of all the scores."""

from tvm import te

from ...ir.scalars import Buffer, Dim, Expr, clamp, const, minimum, unravel
from ...ir.workarounds import divisor
from ..dense.matmul import Tiles
from ..dense.products import Product
from ..language.cpu import Cpu
from ..language.stage import opaque
from .top_k import Winners, float_of, key_dtype, ordered_bits

_LEAST_TASKS = 8  # with few queries the candidates are shared out, and each share has its own heaps


def top_products(
    left: te.Tensor, panels: te.Tensor, columns: Dim, count: Dim, bias: te.Tensor | None = None
) -> list[te.Tensor]:
    """The `count` largest of each row of `packed_matmul`, and their columns."""
    (rows, depth), dtype = left.shape, str(left.dtype)
    described = Product(left, [rows], [depth], 1, panels, columns, bias, "")
    outputs = [([rows, count], dtype), ([rows, count], "int64")]

    def body(k: Cpu, *buffers: Buffer) -> None:
        with k.if_(count > 0):
            _Retrieval(described, k, count, *buffers).write()

    return opaque("top_products", described.inputs, outputs, body)


class _Retrieval(Tiles):
    """Offers each tile of scores to the heaps of its rows, where `Tiles` would store it."""

    def __init__(self, described: Product, k: Cpu, count: Dim, *buffers: Buffer) -> None:
        *operands, self._scores, self._positions = buffers
        super().__init__(described, k, *operands, self._scores)
        self._count, self._share = count, const(0)
        self._blocks = k.let((self.rows + self.block_rows - 1) // self.block_rows)
        self._shares = k.let(clamp(_LEAST_TASKS // divisor(self._blocks), 1, _LEAST_TASKS))
        size = self._shares * self.rows * count
        self._keys = k.scratch([size], key_dtype(self.dtype))
        self._columns = k.scratch([size], "int64")

    def _winners(self, share: Dim, row: Expr) -> Winners:
        start = (share * self.rows + row) * self._count
        return Winners(self.k, self._keys, self._columns, start, self._count)

    def write(self) -> None:
        k, grid = self.k, [self._blocks, self._shares]
        work = minimum(self.rows, self.block_rows) * self.panel_count * self.row_cost
        k.map(
            [self._blocks * self._shares],
            lambda i: self._search(*unravel(i, grid)),
            work // self._shares,
        )
        k.map([self.rows], self._finish, cost=100 * self._count * self._shares)

    def _search(self, number: Expr, share: Expr) -> None:
        k, number, self._share = self.k, self.k.let(number), self.k.let(share)
        top = number * self.block_rows
        with k.loop(top, minimum(top + self.block_rows, self.rows)) as row:
            self._winners(self._share, row).clear()

        def own(count: Dim) -> list[Expr]:
            return [count * end // self._shares for end in (self._share, self._share + 1)]

        with k.if_(self.rows > 1), k.loop(*own(self.panel_count)) as panel:
            self.block(const(0), number, panel)
        with k.else_(), k.loop(*own(self.lone_groups)) as group:
            self.lone_row(const(0), group)

    def store(
        self, batch: Expr, panel: Expr, count: Dim, top: Expr, totals: Buffer, first_total: Dim
    ) -> None:
        k, first = self.k, self.k.let(panel * self.width)
        used, biases = k.let(minimum(self.described.columns - first, self.width)), None
        if self.bias is not None:
            biases = k.local([self.width], self.dtype)
            with k.loop(0, self.width) as c:
                k.store(biases, c, self.bias[first + minimum(c, used - 1)])
        with k.loop(0, count) as r:
            winners = self._winners(self._share, top + r)
            for start in range(0, self.width, 16):

                def key(c: Expr, start: int = start) -> Expr:
                    score = totals[first_total + r, start + c]
                    return ordered_bits(score if biases is None else score + biases[start + c])

                winners.offer_run(key, first + start, min(self.width - start, 16), used - start)

    def _finish(self, row: Expr) -> None:
        k, winners = self.k, self._winners(0, row)
        with k.loop(1, self._shares) as share, k.loop(0, self._count) as place:
            winners.offer(*self._winners(share, row).entry(place))
        winners.sort()
        with k.loop(0, self._count) as place:
            key, column = winners.entry(place)
            k.store(self._scores, [row, place], float_of(key))
            k.store(self._positions, [row, place], column)
