"""Error messages, which are C strings from malloc."""

from typing import Any

from ...errors import ON_CONSTANTS, InvalidInputError
from ...ir.scalars import Expr, select
from ...runtime.native.abi import Status, Word
from ..code import At, Code, Routine
from .libc import formatted, same_text
from .records import current


def refuse(c: Code, error: At[Word], status: Status, template: str, *arguments: Any) -> None:
    """Ends a routine that gives a status, with a message for a caller that wants one."""
    with c.if_(error):
        error[0] = formatted(c, template, *arguments)
    c.give(int(status))


@Routine
def raise_parts(c: Code, kind: Expr, parts: At[Word], count: Expr) -> None:
    """Notes the error that a kernel is about to leave with."""
    work, count = current(c), count & 0x7FFFFFFF  # an int32
    length = c.cell(1)
    with c.loop(0, count) as i:
        length.add(c.invoke("strlen", parts[i]))
    c.invoke("free", work.message)
    work.message = message = c.invoke("calloc", length.get(), 1)
    c.give_unless(message)
    with c.loop(0, count) as i:
        c.invoke("strcat", message, parts[i])
    on_constants = c.is_set(c.invoke("strstr", message, ON_CONSTANTS))
    refusal = select(on_constants, int(Status.INVALID_MODEL), int(Status.INVALID_INPUT))
    is_refusal = same_text(c, kind, InvalidInputError.__name__)
    work.status = select(is_refusal, refusal, int(Status.FAILED))


@Routine
def raise_text(c: Code, kind: Expr, text: Expr) -> None:
    parts = c.new(Word)
    parts[0] = text
    raise_parts(c, kind, parts, 1)
