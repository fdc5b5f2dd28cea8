"""What the readers of each kind of table have in common."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from ...errors import InvalidInputError
from ...runtime.signature import Signature

BLOCK_BYTES = 1 << 22
"""Text is read in blocks of this size, so no row may be longer."""


class Batch(NamedTuple):
    inputs: dict[str, Any]
    kept: list[pa.Array]
    rows: int


@dataclass
class Source:
    """A table that is open for reading."""

    #: Runs of rows as the file has them. They can be sliced, which is how a bad row is found.
    chunks: Iterator[Any]
    convert: Callable[[Any], Batch]
    kept: list[pa.Field]
    total: int | None = None
    #: What the items of a chunk are to the user.
    unit: str = "row"


class Column(NamedTuple):
    """What a model takes from each cell of a column."""

    dtype: str
    #: Whether that is one value, so that it need not be in a list.
    is_single: bool


@dataclass(frozen=True)
class Request:
    """What to read from a table."""

    signature: Signature
    keep: Sequence[str]
    batch_size: int

    def missing(self, names: Iterable[str]) -> list[str]:
        present = set(names)
        bare = {name.removesuffix(":0") for name in present}
        inputs = (x for x in self.signature.whole_names if x.removesuffix(":0") not in bare)
        return [*inputs, *(name for name in self.keep if name not in present)]

    def columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Those of a table's columns that the model reads. Refuses a table that lacks any."""
        if missing := self.missing(names):
            near = difflib.get_close_matches(missing[0], names, 1) or [
                name for name in names if name.casefold() == missing[0].casefold()
            ]
            hint = f"the nearest is {near[0]!r}" if near else f"it has {str(list(names))[:300]}"
            raise InvalidInputError(f"the table has no column {missing[0]!r}; {hint}")
        wholes = {name.removesuffix(":0"): name for name in self.signature.whole_names}
        used = [name for name in names if name.removesuffix(":0") in wholes]
        for name in [*used, *self.keep]:
            if names.count(name) > 1:
                raise InvalidInputError(f"the table has several columns named {name!r}")
        return {name: self._column(wholes[name.removesuffix(":0")]) for name in used}

    def _column(self, name: str) -> Column:
        specs = {spec.name: spec for spec in self.signature.inputs}
        whole = next((x for x in self.signature.composites if x.name == name), None)
        if whole is None:
            return Column(specs[name].dtype, set(specs[name].shape[1:]) <= {1})
        values = specs.get(whole.parts[1 if whole.kind == "sparse" else 0])
        return Column(values.dtype if values else "string", False)


def rebatched(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows, `size` at a time but for the last."""
    waiting: list[pa.RecordBatch] = []
    count = 0
    for batch in batches:
        waiting.append(batch)
        count += len(batch)
        if count >= size:
            joined = waiting[0] if len(waiting) == 1 else pa.concat_batches(waiting)
            whole, count = count - count % size, count % size
            yield from (joined.slice(start, size) for start in range(0, whole, size))
            waiting = [joined.slice(whole)] if count else []
    if count:
        yield pa.concat_batches(waiting)
