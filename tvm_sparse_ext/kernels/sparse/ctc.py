"""Decoders for connectionist temporal classification.

Each takes `[steps, batch, classes]` logits and the checked length of each sequence. It gives, for
each path and sequence, a row of labels, their number and the path's score.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import te, tirx

from ...errors import OUT_OF_MEMORY
from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    as_index,
    const,
    dtype_of,
    equal,
    is_integer,
    maximum,
    minimum,
    select,
)
from ..language import scalar
from ..language.memory import fits_in
from ..language.primitives import Item, Primitives
from ..language.stage import Output, opaque


def _outputs(logits: te.Tensor, paths: int) -> list[Output]:
    steps, batch, _ = logits.shape
    shapes = [paths, batch, steps], [paths, batch], [batch, paths]
    return list(zip(shapes, ("int64", "int64", str(logits.dtype)), strict=True))


def ctc_greedy(logits: te.Tensor, lengths: te.Tensor, blank: Dim, merges: bool) -> list[te.Tensor]:
    """The best label of each step, less blanks and, if it `merges`, repeats."""
    steps, batch, classes = logits.shape

    def body(
        k: Primitives,
        logits: Buffer,
        lengths: Buffer,
        labels: Buffer,
        counts: Buffer,
        scores: Buffer,
    ) -> None:
        def decode(row: Expr) -> None:
            count, previous, score = k.cell(0), k.cell(-1), k.cell(const(0, str(logits.dtype)))
            with k.loop(0, as_index(lengths[row])) as step:
                best, label = k.cell(logits[step, row, 0]), k.cell(0)
                with k.loop(1, classes) as other:
                    wins = k.let(logits[step, row, other] > best.get())
                    best.set(select(wins, logits[step, row, other], best.get()))
                    label.set(select(wins, other, label.get()))
                score.set(score.get() - best.get())
                k.store(labels, [0, row, count.get()], label.get())
                repeats = all_of(merges, equal(label.get(), previous.get()))
                count.add(select(any_of(equal(label.get(), blank), repeats), 0, 1))
                previous.set(label.get())
            k.store(counts, [0, row], count.get())
            k.store(scores, [row, 0], score.get())

        k.map([batch], decode, 2 * steps * classes)

    return opaque("ctc_greedy", [logits, lengths], _outputs(logits, 1), body)


class _Row:
    """The part of a scratch tensor that one sequence uses, indexed like a list."""

    def __init__(self, k: Primitives, buffer: Buffer, *first: Dim) -> None:
        self._k, self._buffer, self._first = k, buffer, first

    def __getitem__(self, index: Dim) -> Expr:
        value = self._buffer[(*self._first, index)]
        return self._k.cell(as_index(value) if is_integer(dtype_of(value)) else value).get()

    def __setitem__(self, index: Dim, value: Dim) -> None:
        self._k.store(
            self._buffer, [*self._first, index], as_expr(value).astype(self._buffer.dtype)
        )


class _BeamSearch:
    """TensorFlow's search for one sequence, in its order, since that decides what is pruned.

    Each prefix is a node of a tree. The beam is a list of nodes, best first. During a step the
    leaves, which become the next beam, are entries of it or children of those.
    """

    def __init__(self, k: Primitives, row: Expr, width: int, *scratch: Buffer) -> None:
        tree, beam, scores, children = scratch
        self.k, self.width, self.blank = k, width, children.shape[1] - 1
        self.parent, self.label, self.child, self.sibling, self.entry = (
            _Row(k, tree, row, i) for i in range(5)
        )
        self.node, self.leaf_entry, self.leaf_label, self.leaf_node = (
            _Row(k, beam, row, i) for i in range(4)
        )
        #: Log probabilities of each entry: in all, and ending in a blank or in a label.
        (
            self.total,
            self.ends_blank,
            self.ends_label,
            self.old_total,
            self.old_blank,
            self.leaf_total,
        ) = (_Row(k, scores, row, i) for i in range(6))
        self.entry_by_label = _Row(k, children, row)
        self.never = const(-math.inf, str(scores.dtype))
        self.size, self.leaves, self.nodes = k.cell(1), k.cell(0), k.cell(0)
        self.node[0] = self._new_node(const(-1), const(-1))
        self.entry[0], self.ends_label[0] = 0, self.never
        self.total[0] = self.ends_blank[0] = scalar.like(0, self.never)
        with k.loop(0, self.blank) as label:
            self.entry_by_label[label] = -1

    def _new_node(self, parent: Expr, label: Expr) -> Expr:
        node = self.nodes.get()
        self.parent[node], self.label[node] = parent, label
        self.child[node] = self.sibling[node] = self.entry[node] = -1
        self.nodes.add(1)
        return node

    def _log_sum(self, a: Expr, b: Expr) -> Expr:
        high, low = (self.k.cell(select(a > b, *pair)).get() for pair in ((a, b), (b, a)))
        added = tirx.log(scalar.like(1, low) + self.k.cell(tirx.exp(low - high)).get())
        return self.k.cell(select(equal(low, self.never), high, high + added)).get()

    def _threshold(self) -> Expr:
        """The score that a new leaf must beat."""
        return select(
            self.leaves.get() < self.width, self.never, self.leaf_total[self.leaves.get() - 1]
        )

    def _push(self, total: Expr, entry: Expr, label: Dim) -> None:
        k, place = self.k, self.k.cell(minimum(self.leaves.get(), self.width - 1))
        self.leaves.set(place.get() + 1)
        rises = k.cell(place.get() > 0)
        with k.while_(rises.peek()):
            here = place.get()
            rises.set(self.leaf_total[here - 1] < total)
            with k.if_(rises.get()):
                for column in (self.leaf_total, self.leaf_entry, self.leaf_label):
                    column[here] = column[here - 1]
                place.set(here - 1)
                rises.set(here > 1)
        here = place.get()
        self.leaf_total[here], self.leaf_entry[here], self.leaf_label[here] = total, entry, label

    def _before(self, entry: Expr, label: Expr) -> Expr:
        """The log probability of an entry as the start of itself and a label."""
        repeats = equal(label, self.label[self.node[entry]])
        return select(repeats, self.old_blank[entry], self.old_total[entry])

    def step(self, log_probability: Item) -> None:
        k, size = self.k, self.size.get()
        self.leaves.set(0)
        with k.loop(0, size) as i:
            self.old_total[i], self.old_blank[i] = self.total[i], self.ends_blank[i]
        with k.loop(0, size) as i:
            self._stay(i, log_probability)
        with k.loop(0, size) as i, k.if_(self.old_total[i] > self._threshold()):
            self._extend(i, log_probability)
        self._adopt_leaves()

    def _stay(self, i: Expr, log_probability: Item) -> None:
        k, node = self.k, self.node[i]
        with k.if_(node > 0):
            label, parent = self.label[node], self.entry[self.parent[node]]
            with k.if_(parent >= 0), k.if_(self.total[parent] > self.never):
                self.ends_label[i] = self._log_sum(self.ends_label[i], self._before(parent, label))
            self.ends_label[i] += log_probability(label)
        self.ends_blank[i] = self.old_total[i] + log_probability(self.blank)
        self.total[i] = self._log_sum(self.ends_blank[i], self.ends_label[i])
        self._push(self.total[i], i, -1)

    @contextmanager
    def _children(self, node: Expr) -> Iterator[Expr]:
        child = self.k.cell(self.child[node])
        with self.k.while_(child.peek() >= 0):
            yield child.get()
            child.set(self.sibling[child.get()])

    def _extend(self, i: Expr, log_probability: Item) -> None:
        k = self.k
        with self._children(self.node[i]) as child:
            self.entry_by_label[self.label[child]] = self.entry[child]
        with k.loop(0, self.blank) as label:
            own = self.entry_by_label[label]
            self.entry_by_label[label] = -1
            with k.if_(any_of(own < 0, equal(self.total[maximum(own, 0)], self.never))):
                total = k.cell(log_probability(label) + self._before(i, label)).get()
                with k.if_(total > self._threshold()):
                    last = self.width - 1
                    with k.if_(self.leaves.get() > last), k.if_(self.leaf_label[last] < 0):
                        self.total[self.leaf_entry[last]] = self.never
                    self._push(total, i, label)
                with k.else_(), k.if_(own >= 0):
                    self.old_total[own] = self.old_blank[own] = self.never

    def _adopt_leaves(self) -> None:
        k, leaves = self.k, self.leaves.get()
        with k.loop(0, leaves) as j:  # the old scores are free to hold the new ones for now
            i, label = self.leaf_entry[j], self.leaf_label[j]
            self.old_blank[j] = select(label < 0, self.ends_blank[i], self.never)
            self.old_total[j] = select(label < 0, self.ends_label[i], self.leaf_total[j])
            self.leaf_node[j] = parent = self.node[i]
            with k.if_(label >= 0):
                found = k.cell(-1)
                with self._children(parent) as child:
                    found.set(select(equal(self.label[child], label), child, found.get()))
                with k.if_(found.get() < 0):
                    found.set(self._new_node(parent, label))
                    self.sibling[found.get()], self.child[parent] = self.child[parent], found.get()
                self.leaf_node[j] = found.get()
        with k.loop(0, self.size.get()) as i:
            self.entry[self.node[i]] = -1
        with k.loop(0, leaves) as j:
            self.node[j], self.total[j] = self.leaf_node[j], self.leaf_total[j]
            self.ends_blank[j], self.ends_label[j] = self.old_blank[j], self.old_total[j]
            self.entry[self.node[j]] = j
        self.size.set(leaves)

    def spell(self, entry: Expr, merges: bool, labels: _Row) -> Expr:
        """Writes the labels of an entry, and gives their number."""
        k = self.k
        node, count, previous = k.cell(self.node[entry]), k.cell(0), k.cell(-1)
        with k.while_(node.peek() > 0):
            labels[count.get()] = label = self.label[node.get()]
            count.add(select(all_of(merges, equal(label, previous.get())), 0, 1))
            previous.set(label)
            node.set(self.parent[node.get()])
        last = count.get() - 1
        with k.loop(0, count.get() >> 1) as i:
            labels[i], labels[last - i] = labels[last - i], labels[i]
        return count.get()


def ctc_beam_search(
    log_probabilities: te.Tensor,
    lengths: te.Tensor,
    width: int,
    paths: int,
    merges: bool,
    node: str = "",
) -> list[te.Tensor]:
    """The likeliest `paths` in a beam of `width`. The last class is the blank."""
    (steps, batch, classes), dtype = log_probabilities.shape, str(log_probabilities.dtype)

    def body(
        k: Primitives,
        inputs: Buffer,
        lengths: Buffer,
        labels: Buffer,
        counts: Buffer,
        scores: Buffer,
    ) -> None:
        tree = [batch, 5, steps * width + 1]
        k.require(fits_in(tree, "int32", 2**33), OUT_OF_MEMORY)
        shapes = tree, [batch, 4, width], [batch, 6, width], [batch, classes]
        scratch = list(map(k.scratch, shapes, ("int32", "int32", dtype, "int32")))

        def decode(row: Expr) -> None:
            search = _BeamSearch(k, row, width, *scratch)
            with k.loop(0, as_index(lengths[row])) as step:
                search.step(lambda label: inputs[step, row, label])
            with k.loop(0, paths) as path:
                k.store(counts, [path, row], -1)
                with k.if_(path < search.size.get()):
                    k.store(
                        counts, [path, row], search.spell(path, merges, _Row(k, labels, path, row))
                    )
                    k.store(scores, [row, path], search.total[path])

        k.map([batch], decode, steps * classes * width)
        [short] = k.find(batch, lambda row: counts[paths - 1, row] < 0)
        k.require(short >= batch, "sequence ", short, f" has fewer than {paths} paths")

    outputs = _outputs(log_probabilities, paths)
    return opaque("ctc_beam_search", [log_probabilities, lengths], outputs, body, node)
