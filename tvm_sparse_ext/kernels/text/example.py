"""Parses serialized tf.train.Example and SequenceExample records.

One stage checks every record and finds each feature's list. Another then reads one feature.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum

from tvm import te, tirx

from ...ir.scalars import Buffer, Dim, Expr, all_of, any_of, const, equal, maximum, negate, select
from ..language.builder import Builder
from ..language.messages import Requirement
from ..language.primitives import Primitives
from ..language.stage import opaque
from .spans import String, read_word
from .vocabulary import find_string
from .wire import WireReader

#: The tag of each kind of list in a Feature.
KINDS = {"string": 0x0A, "float32": 0x12, "int64": 0x1A}
_FIELD_1, _FIELD_2 = 0x0A, 0x12  # both with a length
_ONE_FLOAT, _ONE_INTEGER = 0x0D, 0x08
STEPS = "steps"
"""Stands for the dtype of a FeatureList, whose values are the spans of its Features."""

_MALFORMED = -1
_RECORD_COST, _FEATURE_COST = 2000, 100


class Rule(IntEnum):
    """The columns of a table that has a row for each feature."""

    KIND = 0
    #: A dense feature's length must be this, or a multiple if it is negative. Else zero.
    LENGTH = 1
    #: 0 for a sparse feature, 1 for a dense one, 2 for a dense one with no default.
    NEED = 2


class _Reader(WireReader):
    """Reads the messages that examples are made of."""

    #: For a SequenceExample, TensorFlow wants each key before its value and nothing after a list.
    is_strict = False

    def features(self, record: String, tag: int, visit: Callable[[Expr, Expr], None]) -> None:
        """Calls `visit` with the spans of each key and its value, in the map with this tag."""
        k, end = self.k, self.k.let(record.end)
        self.position.set(record.start)
        with k.while_(self.position.peek() < end):
            with k.if_(equal(self.peek(end), tag)):
                self.position.add(1)
                with self.fields(end) as stop:
                    self.expect(_FIELD_1, stop)
                    self._entry(self.end_of(self.varint(stop), stop), visit)
            with k.else_():
                self.skip_field(end)

    def _entry(self, end: Expr, visit: Callable[[Expr, Expr], None]) -> None:
        k = self.k
        key, value = k.cell(0), k.cell(0)
        with k.loop(0, 2) as place:
            tag = self.varint(end)
            self.require(any_of(equal(tag, _FIELD_1), equal(tag, _FIELD_2)), end)
            if self.is_strict:
                self.require(equal(tag, select(place > 0, _FIELD_2, _FIELD_1)), end)
            field = self.skip(self.varint(end), end)
            key.set(select(equal(tag, _FIELD_1), field, key.get()))
            value.set(select(equal(tag, _FIELD_2), field, value.get()))
        self.require(self.position.get() >= end, end)
        visit(key.get(), value.get())

    def values(self, feature: String, dtype: str, visit: Callable[[Expr], None]) -> None:
        """Calls `visit` with each value of a Feature that is not empty and is of this kind."""
        k, end = self.k, self.k.let(feature.end)
        tag_bytes = 0 if dtype == STEPS else 1
        self.position.set(feature.start + tag_bytes)
        if dtype in ("string", STEPS):
            stop = end if dtype == STEPS else self.end_of(self.varint(end), end)
            with k.while_(self.position.peek() < stop):
                self.expect(_FIELD_1, stop)
                visit(self.skip(self.varint(stop), stop))
            return
        limit = k.cell(self.end_of(self.varint(end), end))
        packed = k.let(equal(self.peek(limit.get()), _FIELD_1))
        with k.if_(packed):  # TensorFlow reads one packed run, and nothing after it
            self.position.add(1)
            outer = limit.get()
            limit.set(self.end_of(self.varint(outer), outer))
        stop = limit.get()
        with k.while_(self.position.peek() < stop):
            with k.if_(negate(packed)):
                self.expect(_ONE_FLOAT if dtype == "float32" else _ONE_INTEGER, stop)
            if dtype == "int64":
                visit(self.varint(stop))
            else:
                start, after = self.position.get(), self.end_of(const(4), stop)
                with k.if_(equal(after - start, 4)):
                    bits = read_word(self.data, start, 4).astype("uint32")
                    visit(tirx.reinterpret("float32", bits))
                self.position.set(after)


def locate_features(
    data: te.Tensor,
    records: te.Tensor,
    table: Sequence[te.Tensor],
    rules: te.Tensor,
    demands: Sequence[str],
    part: str = "example",
    node: str = "",
) -> list[te.Tensor]:
    """For each feature and record its span, and the values before it when counted by feature.
    Then for each feature the number of its values, and its longest list.

    `part` is what to read: an `example`, the `context` or the `lists` of a SequenceExample, or a
    `step` of one of those, which is the one Feature that the table names.
    """
    batch, width = records.shape[0], len(demands)

    def body(k: Primitives, data: Buffer, records: Buffer, rules: Buffer, *rest: Buffer) -> None:
        *table, spans, starts, sizes = rest
        counts, faults = k.scratch([width * batch + 1], "int64"), k.scratch([batch], "int64")

        def parse(row: Expr) -> None:
            reader, fault = _Reader(k, data), k.cell(0)
            reader.is_strict = part != "example"

            def note(key: Expr, value: Expr) -> None:
                place = find_string(k, table, String.at(k, data, key))
                feature = String.at(k, data, value)
                with k.if_(place >= 0):
                    if part != "example":
                        k.store(spans, [place, row], value)
                        return
                    kind = k.let(
                        tirx.if_then_else(
                            feature.length > 0, feature.word(0, 1).astype("int64"), const(-1)
                        )
                    )
                    with k.if_(
                        negate(any_of(*(equal(kind, tag) for tag in (-1, *KINDS.values()))))
                    ):
                        reader.bad.set(const(True, "bool"))
                    # The last wins, but for a dense feature one that holds no list does not count.
                    with k.if_(any_of(kind >= 0, equal(rules[place, Rule.NEED], 0))):
                        k.store(spans, [place, row], value)

            with k.loop(0, width) as place:
                k.store(spans, [place, row], 0)
            if part == "step":
                k.store(spans, [0, row], records[row])
            else:
                tag = _FIELD_2 if part == "lists" else _FIELD_1
                reader.features(String.at(k, data, records[row]), tag, note)
            count_items = _count_steps if part == "lists" else _count_values
            with k.loop(0, width) as place:
                count, fits = count_items(
                    reader,
                    String.at(k, data, spans[place, row]),
                    [k.let(rules[place, int(c)]) for c in Rule],
                )
                k.store(counts, place * batch + row, count)
                fault.set(select(fits, fault.get(), place + 1))
            k.store(faults, row, select(reader.bad.get(), _MALFORMED, fault.get()))

        def measure(place: Expr) -> None:
            longest = k.cell(0)
            with k.loop(place * batch, (place + 1) * batch) as i:
                longest.set(maximum(longest.peek(), counts[i]))
            k.store(sizes, 2 * place, starts[(place + 1) * batch] - starts[place * batch])
            k.store(sizes, 2 * place + 1, longest.get())

        k.map([batch], parse, _RECORD_COST)
        k.hides_values = False
        [row] = k.find(batch, lambda i: negate(equal(faults[i], 0)))
        with k.if_(row < batch):
            fault = k.read(faults, row)
            causes = {_MALFORMED: "is malformed or cut off", **dict(enumerate(demands, 1))}
            k.require_all(
                [
                    Requirement(
                        negate(equal(fault, n)),
                        ["step " if part == "step" else "record ", row, f" {cause}"],
                    )
                    for n, cause in causes.items()
                ]
            )
        k.write(counts, width * batch, 0)
        k.scan(width * batch + 1, counts.__getitem__, lambda i, before: k.store(starts, i, before))
        k.map([width], measure, batch)

    shapes = [width, batch], [width * batch + 1], [2 * width]
    inputs = [data, records, rules, *table]
    return opaque("locate_features", inputs, [(shape, "int64") for shape in shapes], body, node)


def _is_present(feature: String) -> Expr:
    """Whether the record has a feature, even an empty one. Only a record can start at byte 0."""
    return feature.start > 0


def _count_steps(reader: _Reader, steps: String, rule: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The length of a FeatureList, and whether it is there if it must be."""
    count = reader.k.cell(0)
    reader.values(steps, STEPS, lambda _: count.add(1))
    return count.get(), any_of(_is_present(steps), rule[Rule.NEED] < 2)


def _count_values(reader: _Reader, feature: String, rule: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The length of a feature's list, and whether it keeps the rule."""
    k, (kind, length, need) = reader.k, rule
    count, fits = k.cell(0), k.cell(select(_is_present(feature), equal(need, 0), need < 2))
    with k.if_(feature.length > 0):
        found = k.let(feature.word(0, 1).astype("int64"))
        for dtype, tag in KINDS.items():
            with k.if_(equal(found, tag)):
                reader.values(feature, dtype, lambda _: count.add(1))
        if reader.is_strict:
            reader.require(reader.position.get() >= feature.end, k.let(feature.end))
        is_multiple = equal(tirx.truncmod(count.get(), k.let(maximum(-length, 1))), 0)
        right_length = select(length < 0, is_multiple, equal(count.get(), length))
        fits.set(all_of(equal(found, kind), any_of(equal(need, 0), right_length)))
    return count.get(), fits.get()


def _read_values(
    k: Builder, data: Buffer, value: Expr, dtype: str, visit: Callable[[Expr, Expr], None]
) -> None:
    feature, column = String.at(k, data, value), k.cell(0)

    def numbered(item: Expr) -> None:
        visit(column.get(), item)
        column.add(1)

    with k.if_(feature.length > 0):
        _Reader(k, data).values(feature, dtype, numbered)


def stored_dtype(dtype: str) -> str:
    return "int64" if dtype in ("string", STEPS) else dtype


def sparse_feature(
    data: te.Tensor, spans: te.Tensor, starts: te.Tensor, place: te.Tensor, count: Dim, dtype: str
) -> list[te.Tensor]:
    """The indices and the values of the feature at `place`, which has `count` of them."""
    batch = spans.shape[1]

    def body(
        k: Primitives,
        data: Buffer,
        spans: Buffer,
        starts: Buffer,
        place: Buffer,
        indices: Buffer,
        values: Buffer,
    ) -> None:
        def read(row: Expr) -> None:
            own = k.let(place[()])
            first = k.let(starts[own * batch + row] - starts[own * batch])

            def store(column: Expr, value: Expr) -> None:
                k.store(indices, [first + column, 0], row)
                k.store(indices, [first + column, 1], column)
                k.store(values, first + column, value)

            _read_values(k, data, spans[own, row], dtype, store)

        k.map([batch], read, _FEATURE_COST)

    outputs = [([count, 2], "int64"), ([count], stored_dtype(dtype))]
    return opaque("sparse_feature", [data, spans, starts, place], outputs, body)


def dense_feature(
    data: te.Tensor, spans: te.Tensor, place: te.Tensor, default: te.Tensor, width: Dim, dtype: str
) -> te.Tensor:
    """A row for each record. `default`, of one element or `width`, fills what it leaves open."""
    batch = spans.shape[1]

    def body(
        k: Primitives, data: Buffer, spans: Buffer, place: Buffer, default: Buffer, out: Buffer
    ) -> None:
        def read(row: Expr) -> None:
            with k.loop(0, width) as column:
                k.store(out, [row, column], default[tirx.min(column, default.shape[0] - 1)])
            _read_values(
                k, data, spans[place[()], row], dtype, lambda j, x: k.store(out, [row, j], x)
            )

        k.map([batch], read, _FEATURE_COST + width)

    outputs = [([batch, width], stored_dtype(dtype))]
    return opaque("dense_feature", [data, spans, place, default], outputs, body)[0]
