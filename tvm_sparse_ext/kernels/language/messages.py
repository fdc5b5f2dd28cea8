"""The error messages that kernels raise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ...ir.scalars import Dim, Expr, static


@dataclass(frozen=True)
class Text:
    """A C string that is chosen at run time."""

    address: Expr


Piece: TypeAlias = str | Text | Dim
"""Part of a message. An integer expression is printed when the kernel runs."""


class Requirement(NamedTuple):
    """A condition on scalars, and the message for when it fails."""

    condition: Expr
    message: Sequence[Piece]


def split_message(message: Sequence[Piece]) -> tuple[list[str | Text], list[Dim]]:
    """Texts, and the numbers between them. A `Text` must come first or follow a number."""
    texts: list[str | Text] = [""]
    numbers: list[Dim] = []
    for piece in message:
        if isinstance(piece, Text):
            assert texts[-1] == ""
            texts[-1] = piece
        elif isinstance(piece, str) or (static(piece) is not None and isinstance(texts[-1], str)):
            assert isinstance(texts[-1], str)
            texts[-1] += piece if isinstance(piece, str) else str(static(piece))
        else:
            numbers.append(piece)
            texts.append("")
    return texts, numbers


def index_message(index: Dim, size: Dim) -> list[Piece]:
    return ["index ", index, " is not in [0, ", size, ")"]


def row_message(row: Dim, rows: Dim) -> list[Piece]:
    return ["row ", row, " is not in [0, ", rows, ")"]


def segment_message(segment: Dim, segments: Dim) -> list[Piece]:
    return ["segment id ", segment, " is not in [0, ", segments, ")"]


def unsorted_message(position: Dim) -> list[Piece]:
    return ["segment ids are not sorted at position ", position]
