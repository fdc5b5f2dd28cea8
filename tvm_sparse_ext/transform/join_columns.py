"""Looks up dense ids straight into the concatenation that reads them."""

import tvm
from tvm import relax

from ..ir.scalars import Dim, Expr, dtype_of, product, same, simplify, static
from ..ir.values import attributes_of, shape_of
from ..op.columns import JOIN_COLUMNS, Column, call_for, columns_of
from ..op.indexing import GATHER
from ..op.operands import INDEX_DTYPES
from . import matching
from .dense_forms import Forms, has_named_sizes
from .rewriting import Block, Declined, block_pass

_DTYPES = ("float32", "float64", *INDEX_DTYPES)
_WIDEST = 1 << 14  # the threads share out rows, so longer ones are left to `concat`


def JoinColumns() -> tvm.transform.Pass:
    """Makes a concatenation of lookups one loop over the columns, which checks each id and copies
    its row.

    Before::

        y = concat([gather(users, user), gather(items, item), dense], axis=1)

    After::

        y = join_columns(n, users, user, items, item, dense)
    """
    return block_pass("JoinColumns", join_columns)


def join_columns(block: Block) -> None:
    forms = Forms(block)

    def join(block: Block, value: Expr) -> Expr | None:
        if (found := matching.concat(block, value)) is None:
            return None
        (parts, axis), shape = found, shape_of(value)
        lookups = [call for part in parts if (call := _lookup(block, part)) is not None]
        if not lookups and len(parts) < 3:
            return None
        if (obstacle := _obstacle(value, axis)) and lookups:
            raise Declined(lookups[0], obstacle)
        if obstacle:
            return None
        rows = simplify(product(shape[:axis]))
        columns = [
            column
            for part in parts
            for column in _columns(block, part, rows, int(product(shape_of(part)[axis:])))
        ]
        return forms.reshape(forms.emit(call_for(columns, rows, dtype_of(value))), shape)

    block.apply(join)


def _obstacle(concat: Expr, axis: int) -> str:
    if dtype_of(concat) not in _DTYPES:
        return f"it is concatenated as {dtype_of(concat)}"
    if not 0 < (static(simplify(product(shape_of(concat)[axis:]))) or 0) <= _WIDEST:
        return "it is concatenated into rows that are long, or not static"
    return ""


def _unshaped(block: Block, value: Expr) -> Expr:
    while (call := block.maker(value, "reshape")) is not None and has_named_sizes(call.args[0]):
        value = call.args[0]
    return block.unaliased(value)


def _lookup(block: Block, part: Expr) -> relax.Call | None:
    call = block.maker(_unshaped(block, part), GATHER)
    if call is None or attributes_of(call)["axis"] or dtype_of(call.args[1]) not in INDEX_DTYPES:
        return None
    return call if all(map(static, shape_of(call.args[0]))) else None


def _columns(block: Block, part: Expr, rows: Dim, size: int) -> list[Column]:
    """The columns that give the `size` elements which a part has in each row."""
    if (lookup := _lookup(block, part)) is not None:
        table, ids = map(block.unaliased, lookup.args)
        width = int(product(shape_of(table)[1:]))
        if size % width == 0:
            return [Column(table, ids, size // width, width, attributes_of(lookup).get("node", ""))]
    source = _unshaped(block, part)
    inner = block.maker(source, JOIN_COLUMNS)
    if inner is not None and same(shape_of(source)[0], rows) and block.is_used_once(part):
        return columns_of(inner)
    return [Column(source, None, 1, size)]
