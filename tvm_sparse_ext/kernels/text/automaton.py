"""Turns a pattern into the tables of a matcher that takes linear time.

The matcher reads a string backwards, and notes at each position which readers of the pattern can
still lead to a match from there. Going forwards it then never has to try or undo anything: of the
ways on that the pattern offers, it takes the first that can. That is RE2's choice, groups included.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ...errors import UnsupportedOpError
from .patterns import INVALID, MOST_CHARACTERS, Pattern, State, characters_of
from .unicode import character_table

_MOST_CELLS, _MOST_STATES = 1 << 24, 1 << 14
READER_BITS = MOST_CHARACTERS.bit_length()


class Beside(IntEnum):
    """What stands on one side of a position."""

    OTHER = 0
    WORD = 1
    LINE_BREAK = 2
    EDGE = 3


_INSIDE = len(Beside)  # what follows a position in the middle of a character


class Automaton(NamedTuple):
    #: A `character_table` of symbols. Characters that the pattern cannot tell apart share one.
    symbols: np.ndarray
    #: What each byte is as the one before a position.
    sides: np.ndarray
    #: `[state, symbol]`: the state one byte earlier. State 0 is that at the end of the string, and
    #: the last symbol is a byte that continues a character.
    backward: np.ndarray
    #: `[state, side, reader]`: -1 for no match, else the next reader, or 0 where the match ends,
    #: under a bit for each of the marks that is set here. Reader 0 is the start.
    forward: np.ndarray


def _holds(test: str, before: int, after: int) -> bool:
    if test in "bB":
        return ((before == Beside.WORD) != (after == Beside.WORD)) == (test == "b")
    side = before if test in "A^" else after
    return side == Beside.EDGE or (test in "^$" and side == Beside.LINE_BREAK)


class _Construction:
    def __init__(self, pattern: Pattern, marks: Sequence[int]) -> None:
        self._pattern, self._marks = pattern, marks
        self._numbers = {reader: number for number, reader in enumerate(pattern.readers, 1)}
        self._origins = [pattern.start, *(reader.following[0] for reader in pattern.readers)]
        self._ways = functools.cache(self._all_ways)

    def _ways_from(self, origin: State, before: int, after: int) -> Iterator[int]:
        """The entries of `forward` that could apply, the preferred first."""
        seen, pending = set(), [(origin, 0)]
        while pending:
            state, marked = pending.pop()
            if state in seen or (state.test and not _holds(state.test, before, after)):
                continue
            seen.add(state)
            if state.mark in self._marks:
                marked |= 1 << self._marks.index(state.mark)
            if state.characters is not None or not state.following:
                yield marked << READER_BITS | self._numbers.get(state, 0)
            else:
                pending += ((following, marked) for following in reversed(state.following))

    def _all_ways(self, before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        """The ways on from all readers, in order, and the reader that each is from."""
        ways = [list(self._ways_from(origin, before, after)) for origin in self._origins]
        origins = np.repeat(np.arange(len(ways)), list(map(len, ways)))
        return np.fromiter(itertools.chain(*ways), np.int32), origins

    def _row(self, viable: np.ndarray, before: int, after: int) -> np.ndarray:
        """A row of `forward`, given which readers can go on at a position. Number 0, the end of a
        match, always can."""
        ways, origins = self._ways(before, Beside.OTHER if after == _INSIDE else after)
        is_open = (
            viable[ways & MOST_CHARACTERS] if after != _INSIDE else ways & MOST_CHARACTERS == 0
        )
        found, firsts = np.unique(origins[is_open], return_index=True)
        row = np.full(len(viable), -1, np.int32)
        row[found] = ways[is_open][firsts]
        if after == _INSIDE:  # a reader stays until its character is over
            row[1:] = np.where(viable, np.arange(len(viable)), -1)[1:]
        return row

    def _alphabet(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The symbol of each code point, and for each symbol who reads it and what side it is."""
        sets = [reader.characters or () for reader in self._pattern.readers]
        sets = [(0, INVALID + 1), *sets, characters_of(r"\w"), characters_of("\n")]
        edges = np.unique(np.concatenate([np.array(own, int) for own in dict.fromkeys(sets)]))
        inside = {
            own: np.searchsorted(own, edges[:-1], "right") % 2 == 1 for own in dict.fromkeys(sets)
        }
        kinds, symbols = np.unique(
            np.array([inside[own] for own in sets]).T, axis=0, return_inverse=True
        )
        sides = kinds[:, -2] * Beside.WORD + kinds[:, -1] * Beside.LINE_BREAK
        return (
            np.repeat(symbols.ravel(), np.diff(edges)),
            kinds[:, :-2],
            (sides * self._pattern.has_tests).tolist(),
        )

    def automaton(self) -> Automaton:
        symbols, takers, sides = self._alphabet()
        side_count = len(Beside) if self._pattern.has_tests else 1
        at_end = np.arange(len(self._origins)) == 0
        states, numbers = [(at_end, int(Beside.EDGE))], {(at_end.tobytes(), int(Beside.EDGE)): 0}
        backward, forward = [], []
        for viable, after in states:  # which grows on the way
            if len(states) > min(
                _MOST_STATES, _MOST_CELLS // (side_count * len(viable) + len(sides))
            ):
                raise UnsupportedOpError("with a pattern whose automaton is too large")
            forward.append([self._row(viable, before, after) for before in range(side_count)])
            goes_on = [(row >= 0) | at_end for row in forward[-1]]
            earlier = [
                (goes_on[side] & taken, side) for taken, side in zip(takers, sides, strict=True)
            ]
            row = []
            for state in [*earlier, (goes_on[Beside.OTHER], _INSIDE)]:
                row.append(numbers.setdefault((state[0].tobytes(), state[1]), len(states)))
                if row[-1] == len(states):
                    states.append(state)
            backward.append(row)
        byte_sides = np.pad(np.array(sides, np.int32)[symbols[:128]], (0, 128))
        return Automaton(
            character_table(symbols), byte_sides, np.array(backward, np.int32), np.array(forward)
        )


def automaton_of(pattern: Pattern, groups: Sequence[int] = ()) -> Automaton:
    """The tables for a pattern. Its marks are the starts and the ends of `groups`, in turn."""
    marks = [2 * group + end for group in groups for end in (0, 1)]
    return _Construction(pattern, marks).automaton()
