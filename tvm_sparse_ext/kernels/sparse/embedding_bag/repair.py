"""The slow path, for a column whose rows are not sorted or whose entries are not valid."""

from ....ir.scalars import Buffer, Expr, all_of, maximum, minimum, outside, select
from ...language.messages import Text, index_message
from ...language.primitives import Item, Job, Primitives
from .jobs import Entries, Field, Layout, array_at


def regularize(k: Primitives, table: Buffer, job: Expr, layout: Layout, address: Expr) -> None:
    """Raises what TensorFlow would, or points the job at a sorted copy of its kept entries."""
    entries = Entries(k, table, job, layout)
    field = entries.field
    given, usable, bags = field(Field.GIVEN), field(Job.ENTRIES), field(Job.SEGMENTS)
    last_id, last_weight = field(Field.ID_COUNT) - 1, field(Field.WEIGHT_COUNT) - 1
    vocabulary = field(Field.VOCABULARY)

    def keep(entry: Expr) -> Expr:
        # The condition may have been broadcast from a single id or weight.
        return entries.keeps(
            entries.id(minimum(entry, last_id)), entries.weight(minimum(entry, last_weight))
        )

    def is_placed(entry: Expr) -> Expr:
        return all_of(keep(entry), layout.order != "any" or entries.row(entry) >= 0)

    def text(which: Field) -> Text:
        return Text(field(which).astype("uint64"))

    # TensorFlow prunes by id first, and fails there whatever the weight.
    [beyond] = k.find(
        given - usable, lambda i: entries.keeps(entries.id(minimum(usable + i, last_id)), None)
    )
    k.require(
        beyond >= given - usable,
        text(Field.ID_TEXT),
        usable + beyond,
        " is not an entry of all of indices, ids and weights",
    )
    bad_row, unsorted, bad_id = k.find(
        usable,
        lambda i: all_of(is_placed(i), outside(entries.row(i), bags)),
        lambda i: all_of(layout.order == "sorted", entries.row(i) < entries.row(maximum(i - 1, 0))),
        lambda i: all_of(keep(i), outside(entries.id(i), vocabulary)),
    )
    k.require(unsorted >= usable, text(Field.ORDER_TEXT), unsorted)
    culprit = k.scratch([1], "int64")
    for bad, value, which, size in [
        (bad_row, entries.row, Field.ROW_TEXT, bags),
        (bad_id, entries.id, Field.ID_TEXT, vocabulary),
    ]:
        with k.if_(bad < usable):
            k.map([1], lambda _, bad=bad, value=value: k.store(culprit, 0, value(bad)))
            k.fail(text(which), *index_message(k.read(culprit, 0), size)[1:])
    if layout.order != "sorted" and layout.row_dtype:
        _copy_sorted(k, table, job, entries, is_placed, address)


def _copy_sorted(
    k: Primitives, table: Buffer, job: Expr, entries: Entries, keep: Item, address: Expr
) -> None:
    layout, usable, bags = entries.layout, entries.field(Job.ENTRIES), entries.field(Job.SEGMENTS)
    starts, ranks = k.scratch([bags + 2], "int64"), k.scratch([usable], "int64")
    k.sort(usable, lambda i: select(keep(i), entries.row(i), bags), bags + 1, starts, ranks)
    offsets = {Field.WEIGHTS: 0, Field.IDS: 1, Field.ROWS: 1 + layout.id_stride}
    addresses = {field: k.let(address + usable * 8 * words) for field, words in offsets.items()}
    ids = array_at(k, addresses[Field.IDS], layout.id_dtype)
    rows = array_at(k, addresses[Field.ROWS], str(layout.row_dtype))
    weights: Buffer = None
    if layout.weight_dtype:
        weights = array_at(k, addresses[Field.WEIGHTS], layout.weight_dtype)

    def place(entry: Expr) -> None:
        rank = k.let(ranks[entry])
        k.store(ids, rank * layout.id_stride, entries.ids[entry * layout.id_stride])
        for axis in range(layout.inner_rank + 1):
            k.store(
                rows,
                rank * layout.row_stride + axis,
                entries.rows[entry * layout.row_stride + axis],
            )
        if weights is not None:
            k.store(weights, rank, entries.weights[entry])

    k.map([usable], place, cost=4)
    k.store(table, [job, Job.ENTRIES], k.read(starts, bags))
    for field, value in addresses.items():
        k.store(table, [job, field], value)
