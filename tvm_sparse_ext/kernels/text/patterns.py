"""Parses a regular expression in RE2's syntax into a graph of states.

RE2 itself says whether the pattern is valid, and which characters each class or escape stands for.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import lark
import numpy as np
import re2

from ...errors import InvalidInputError, UnsupportedOpError
from .unicode import CODE_POINTS

#: Two stand-ins after the last code point. RE2's `.` takes some sequences that are no character.
LOOSE, INVALID = CODE_POINTS, CODE_POINTS + 1
MOST_CHARACTERS = 2**13 - 1

_GRAMMAR = r"""
choice: sequence ("|" sequence)*
sequence: (item | FLAGS)*
item: (group | CHARACTER | CLASS | ESCAPE | QUOTED) REPEAT?
group: OPEN choice ")"
FLAGS.3: /\(\?[imsU-]*\)/
OPEN.2: /\((\?P?<[^>]*>|\?[imsU-]*:)?/
REPEAT.2: /([*+?]|\{(0|[1-9][0-9]*)(,(0|[1-9][0-9]*)?)?\})\??/
QUOTED.2: /\\Q.*?(\\E|\Z)/s
CLASS: /\[\^?\]?(\[:\^?[a-z]+:\]|\\.|[^\]\\])*\]/s
ESCAPE: /\\([pPx]\{[^}]*\}|[pP].|x..|[0-7]{1,3}|.)/s
CHARACTER: /[^|()\[\\]/
"""

Ranges = tuple[int, ...]
"""Where a set of code points starts and stops, in turn."""


@dataclass(eq=False)
class State:
    """Reads a character, tests its surroundings, notes its position, or only chooses."""

    #: What may come next, the preferred first. The state that ends a match has nothing.
    following: list["State"] = field(default_factory=list)
    characters: Ranges | None = None
    #: One of `A`, `z`, `b` and `B` as in the escapes, or `^` or `$` for the ends of a line.
    test: str = ""
    #: Twice the number of a group where that opens, and one more where it closes.
    mark: int | None = None


Part = Callable[[State], State]
"""Makes new states for a piece of the pattern, given what follows it, and gives the first."""


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="choice", parser="lalr")


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    return re2.compile(pattern.encode(errors="surrogateescape"), options)


@functools.cache
def _all_characters() -> tuple[bytes, np.ndarray]:
    """Every code point in UTF-8, then a sequence for `LOOSE`, and the offset of each."""
    text = np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    data = text.encode(errors="surrogatepass") + b"\xe0\x80\x80"
    return data, np.flatnonzero(np.frombuffer(data, np.uint8) >> 6 != 2)


@functools.lru_cache(1024)
def characters_of(atom: str, flags: str = "") -> Ranges:
    if len(atom) == 1 and atom != "." and "i" not in flags:
        return ord(atom), ord(atom) + 1
    data, offsets = _all_characters()
    atom = atom if len(atom) > 1 or atom == "." else f"\\x{{{ord(atom):x}}}"
    runs = _compiled(f"(?{flags}:{atom})+").finditer(data)
    return tuple(np.searchsorted(offsets, [end for run in runs for end in run.span()]).tolist())


def _with_flags(flags: frozenset[str], setting: str) -> frozenset[str]:
    added, _, removed = setting.strip("(?:)").partition("-")
    return flags.union(added).difference(removed)


def _sequence(parts: Sequence[Part]) -> Part:
    return lambda end: functools.reduce(lambda state, part: part(state), reversed(parts), end)


def _reaches(start: State, end: State) -> bool:
    """Whether one state leads to another without reading."""
    seen, pending = set(), [start]
    while pending:
        if (state := pending.pop()) not in seen and state.characters is None:
            seen.add(state)
            pending += [] if state is end else state.following
    return end in seen


def _repeated(part: Part, least: int, most: int | None, is_lazy: bool) -> Part:
    def either(again: State, done: State) -> list[State]:
        return [done, again] if is_lazy else [again, done]

    def bounded(end: State) -> State:
        rest = end
        for _ in range((most or 0) - least):
            rest = State(either(part(rest), end))
        return _sequence([part] * least)(rest)

    def endless(end: State) -> State:
        first = part(loop := State())
        loop.following = either(first, end)
        if least:
            return _sequence([part] * (least - 1))(first)
        # As RE2 does, so that a round that reads nothing keeps its priority.
        return State(either(first, end)) if _reaches(first, loop) else loop

    return endless if most is None else bounded


class Pattern:
    """A pattern's graph: `start` is the first state, and `readers` each read a character."""

    def __init__(self, pattern: str, is_whole: bool = False) -> None:
        try:
            self.groups = _compiled(pattern).groups
        except re2.error as error:
            raise InvalidInputError(
                f"the pattern {pattern[:200]!r} is not valid: {error.args[0]!r}"
            ) from None
        self.readers: list[State] = []
        self.has_tests, self._opened = is_whole, 0
        try:
            whole = self._choice(_parser().parse(pattern), frozenset())
            self.start = whole(State([State()], test="z") if is_whole else State())
        except (lark.LarkError, RecursionError):
            raise UnsupportedOpError(f"with the form or the nesting of {pattern[:60]!r}") from None

    def _choice(self, tree: Any, flags: frozenset[str]) -> Part:
        options = []
        for sequence in tree.children:
            parts: list[Part] = []
            for child in sequence.children:
                if isinstance(child, lark.Token):
                    flags = _with_flags(flags, child)
                else:
                    parts += self._item(flags, *child.children)
            options.append(_sequence(parts))
        return lambda end: State([option(end) for option in options])

    def _item(self, flags: frozenset[str], atom: Any, repeat: str = "") -> list[Part]:
        if not isinstance(atom, lark.Token):
            parts = [self._group(flags, *atom.children)]
        elif atom.type == "QUOTED":
            quoted = atom[2:].removesuffix("\\E")
            parts = [self._atom(flags, f"\\x{{{ord(letter):x}}}") for letter in quoted]
        else:
            parts = [self._atom(flags, str(atom))]
        if repeat:
            if not parts:
                raise UnsupportedOpError("with a pattern that repeats an empty quotation")
            is_lazy = (len(repeat) > 1 and repeat.endswith("?")) != ("U" in flags)
            shorthands = {"*": "0,", "+": "1,", "?": "0,1"}
            counts = shorthands.get(repeat[0], repeat.strip("{}?")).split(",")
            parts[-1] = _repeated(
                parts[-1], int(counts[0]), int(counts[-1]) if counts[-1] else None, is_lazy
            )
        return parts

    def _group(self, flags: frozenset[str], opening: str, tree: Any) -> Part:
        if opening.endswith(":"):
            return self._choice(tree, _with_flags(flags, opening))
        self._opened += 1
        mark, inner = 2 * self._opened, self._choice(tree, flags)
        return lambda end: State([inner(State([end], mark=mark + 1))], mark=mark)

    def _atom(self, flags: frozenset[str], atom: str) -> Part:
        if atom == r"\C":
            raise UnsupportedOpError("with a pattern that matches single bytes")
        if atom in ("^", "$", r"\A", r"\z", r"\b", r"\B"):
            test = atom[-1] if "m" in flags else {"^": "A", "$": "z"}.get(atom, atom[-1])
            self.has_tests = True
            return lambda end: State([end], test=test)
        characters = characters_of(atom, "".join(sorted(flags & {"i", "s"})))

        def read(end: State) -> State:
            if len(self.readers) >= MOST_CHARACTERS:
                raise UnsupportedOpError(f"with a pattern of over {MOST_CHARACTERS} characters")
            self.readers.append(State([end], characters))
            return self.readers[-1]

        return read
