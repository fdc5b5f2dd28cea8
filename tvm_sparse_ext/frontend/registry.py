"""The table of converters."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .values import Kind

Function = TypeVar("Function", bound=Callable[..., Any])

Moved = slice | Callable[[Mapping[str, Any]], slice]
"""Some outputs of a node, perhaps as a function of its attributes."""

EVERY, SECOND, LAST = slice(None), slice(1, 2), slice(-1, None)


@dataclass(frozen=True)
class Converter:
    """`function(context, *operands, **attributes)` gives a node's output or outputs."""

    function: Callable[..., Any]
    #: The attributes that the function takes.
    attributes: frozenset[str]
    #: The attributes that have no effect on the result. Any other is refused unless at its default.
    ignores: frozenset[str]
    #: Operands that hold sizes, and so are wanted on the host.
    sizes: Collection[int]
    #: Whether it can work on the host, given small integer operands that are there.
    folds: bool
    #: Whether it never fails, and so may run although its branch is not taken.
    total: bool
    #: The rank that some operands must have, for inputs whose rank the model does not say.
    ranks: Mapping[int, int]
    #: Whether it takes strings as they are. Others get spans, if they only move elements.
    strings: bool
    #: The other kinds of value that it takes, beside tensors.
    kinds: Collection[Kind]
    #: Whether each element of the result depends on that of each operand alone, as they broadcast.
    elementwise: bool
    #: The outputs that hold strings, if it only moves elements and so can take those as spans.
    moves: Moved | None
    #: Whether the result has the shape of its operand, if it is not `elementwise`.
    keeps_shape: bool
    #: Whether its results are its operands.
    passes_on: bool


CONVERTERS: dict[str, Converter] = {}


def converter(
    *ops: str,
    ignores: Collection[str] = (),
    sizes: Collection[int] = (),
    folds: bool = False,
    total: bool = False,
    ranks: Mapping[int, int] | None = None,
    strings: bool = False,
    kinds: Collection[Kind] = (),
    elementwise: bool = False,
    moves: Moved | None = None,
    keeps_shape: bool = False,
    passes_on: bool = False,
    override: bool = False,
) -> Callable[[Function], Function]:
    """Registers a function as the converter of these operators; `Converter` explains the options.
    An operator that has one already is an error, unless `override` is set."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        attributes = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        for op in ops:
            if op in CONVERTERS and not override:
                raise ValueError(f"{op} already has a converter; pass override=True to replace it")
            CONVERTERS[op] = Converter(
                function,
                attributes,
                frozenset(ignores),
                sizes,
                folds,
                total,
                ranks or {},
                strings,
                tuple(Kind) if passes_on else kinds,
                elementwise,
                moves,
                keeps_shape,
                passes_on,
            )
        return function

    return register
