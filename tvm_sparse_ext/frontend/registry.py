"""The table of converters."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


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
    #: Whether each element of the result depends on that of each operand alone, as they broadcast.
    elementwise: bool


CONVERTERS: dict[str, Converter] = {}


def converter(
    *ops: str,
    ignores: Collection[str] = (),
    sizes: Collection[int] = (),
    folds: bool = False,
    total: bool = False,
    ranks: Mapping[int, int] | None = None,
    strings: bool = False,
    elementwise: bool = False,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        attributes = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        for op in ops:
            if op in CONVERTERS:
                raise ValueError(f"{op} already has a converter")
            CONVERTERS[op] = Converter(
                function,
                attributes,
                frozenset(ignores),
                sizes,
                folds,
                total,
                ranks or {},
                strings,
                elementwise,
            )
        return function

    return register
