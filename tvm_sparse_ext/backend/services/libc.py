"""Shorthand for libc's strings and files."""

from typing import Any

from ...ir.scalars import Expr, equal, select
from ...runtime.native.abi import Word
from ..code import Code


def formatted(c: Code, template: str, *arguments: Any) -> Expr:
    """A new C string from one of printf's templates, or null."""
    text = c.new(Word)
    length = c.invoke("asprintf", text, template, *arguments, result="int32")
    return c.let(select(length < 0, 0, text[0]))


def open_file(c: Code, folder: Expr, name: Expr) -> Expr:
    """A stream to read a file from. Without one the routine gives 0."""
    path = formatted(c, "%s/%s", folder, name)
    c.give_unless(path)
    stream = c.invoke("fopen", path, "re")
    c.invoke("free", path)
    c.give_unless(stream)
    return stream


def same_text(c: Code, left: Any, right: Any) -> Expr:
    return equal(c.invoke("strcmp", left, right, result="int32"), 0)
