"""The words that a frame has for each input and output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...ir.scalars import Expr, all_of, equal, minimum, select
from ...runtime.native import abi
from ...runtime.native.abi import Spec, Word
from ..code import At, Code
from .records import Workspace

STRING = abi.TYPES.index("string")


def words_of(c: Code, work: At[Workspace], spec: At[Spec]) -> At[Word]:
    """The address and the sizes of an input or an output, in the frame."""
    return At(c, Word, work.frame.pointer + 8 * spec.place)


def element_count(c: Code, shape: At[Word], rank: Expr) -> Expr:
    """The product of a real tensor's sizes. It may wrap on the way only if one is zero."""
    count = c.cell(1)
    with c.loop(0, rank) as axis:
        count.set((count.get().astype("int128") * shape[axis].astype("int128")).astype("int64"))
    return count.get()


def output_shape(c: Code, spec: At[Spec], words: At[Word], shape: At[Word]) -> Expr:
    """Writes the sizes of an output without the axes that it drops, and gives their number."""
    rank = c.cell(0)
    with c.loop(0, spec.rank) as axis:
        size = words[axis + 1]
        with c.unless(all_of(equal(size, 1), c.is_set((spec.squeezed >> minimum(axis, 63)) & 1))):
            shape[rank.get()] = size
            rank.add(1)
    return rank.get()


class Part(NamedTuple):
    """A tensor as the program sees it. Strings are two: their ends, and then their text."""

    number: Expr
    spec: At[Spec]
    is_text: Expr
    words: At[Word]
    rank: Expr

    def byte_count(self, c: Code) -> Expr:
        count = element_count(c, At(c, Word, self.words.pointer + 8), self.rank)
        return c.let(count * select(self.is_text, 1, self.spec.item_bytes))


@contextmanager
def each_part(c: Code, work: At[Workspace], specs: At[Spec], count: Expr) -> Iterator[Part]:
    with c.loop(0, count) as i:
        spec = specs[i]
        with c.loop(0, select(equal(spec.type, STRING), 2, 1)) as later:
            words = At(c, Word, words_of(c, work, spec).pointer + 8 * later * (spec.rank + 1))
            yield Part(i, spec, later > 0, words, c.let(select(later > 0, 1, spec.rank)))
