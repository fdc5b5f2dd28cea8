"""Memory from the system, and the blocks that hold results, which outlive their call.

Fresh pages cost as much as a small kernel does, and whether `malloc` reuses them depends on all
else that the process has done. So a large result has a mapping of its own, and a few that have been
freed are kept for the next.
"""

import mmap
from ctypes import Structure

from tvm import tirx

from ...ir.scalars import Expr, all_of, any_of, const, equal
from ...runtime.native.abi import Word, fields
from ..code import Code, Routine, Variable

MAPPED_BYTES = 1 << 17
ALIGNMENT = 64

_SPARE_COUNT, _SPARE_PAGES = 8, 8192  # 32 MiB in all
_PAGE_BITS, _COUNT_BITS = 12, 14
_HUGE_PAGES_BYTES, _MADV_HUGEPAGE, _PAGE, _MAY_MOVE = 1 << 22, 14, 1 << _PAGE_BITS, 1
_READ_WRITE, _ANONYMOUS = mmap.PROT_READ | mmap.PROT_WRITE, 0x22  # Linux's, and private


class _Spares(Structure):
    """The mappings that are kept for reuse. Each word has the number of one's first page, and below
    that its number of pages."""

    _fields_ = fields("pages", mappings=Word * _SPARE_COUNT)


SPARES = Variable("tse.spares", _Spares)


def aligned(address: Expr, alignment: int) -> Expr:
    return (address + (alignment - 1)) & const(-alignment)


def ask_for_huge_pages(c: Code, address: Expr, size: Expr) -> None:
    """Advises huge pages for a large block, as NumPy does. A system may ignore that."""
    with c.if_(size >= _HUGE_PAGES_BYTES):
        c.invoke("madvise", aligned(address, _PAGE), size - _PAGE, _MADV_HUGEPAGE)


@Routine
def map_memory(c: Code, size: Expr) -> None:
    """Pages that `munmap` really gives back, which `free` may not. Null if there are none."""
    address = c.invoke("mmap", 0, size, _READ_WRITE, _ANONYMOUS, -1, 0)
    c.give_if(equal(address, -1))
    ask_for_huge_pages(c, address, size)
    c.give(address)


def _pages_of(spare: Expr) -> Expr:
    return spare & ((1 << _COUNT_BITS) - 1)


def _claimed(c: Code, spare: Expr) -> Expr:
    """The address of a spare that has just been taken from its place."""
    c.atomic("sub", c.variable(SPARES).field("pages"), _pages_of(spare))
    return c.let(spare >> _COUNT_BITS << _PAGE_BITS)


@Routine
def _reused_mapping(c: Code, pages: Expr) -> None:
    """The spare that is nearest in size, made to fit, or null."""
    places, best, place = c.variable(SPARES).field("mappings"), c.cell(0), c.cell(0)

    def distance(spare: Expr) -> Expr:
        return tirx.abs(_pages_of(spare) - pages)

    with c.loop(0, _SPARE_COUNT) as i:
        spare = c.atomic_read(places + 8 * i)
        with c.if_(
            all_of(spare > 0, any_of(equal(best.get(), 0), distance(spare) < distance(best.get())))
        ):
            best.set(spare)
            place.set(places + 8 * i)
    c.give_unless(best.get())
    c.give_unless(c.swap_if_equal(place.get(), best.get(), 0))
    block, size = _claimed(c, best.get()), c.let(_pages_of(best.get()) << _PAGE_BITS)
    wanted = c.let(pages << _PAGE_BITS)
    c.give_if(all_of(size >= wanted, size <= wanted + (wanted >> 4)), block)
    moved = c.invoke("mremap", block, size, wanted, _MAY_MOVE)
    with c.if_(equal(moved, -1)):
        c.invoke("munmap", block, size)
        c.give()
    c.write(moved, wanted)
    c.give(moved)


@Routine
def new_block(c: Code, size: Expr) -> None:
    """A block with room for `size` bytes at its `contents`, or null. Its first word is its length
    if it is a mapping, and else zero."""
    with c.if_(size < MAPPED_BYTES):
        block = c.invoke("malloc", size + (8 + ALIGNMENT - 1))
        with c.if_(block):
            c.write(block, 0)
        c.give(block)
    length = c.let(aligned(size + ALIGNMENT, _PAGE))
    with c.if_(length >> _PAGE_BITS <= _SPARE_PAGES):
        reused = _reused_mapping(c, length >> _PAGE_BITS)
        c.give_if(reused, reused)
    block = map_memory(c, length)
    with c.if_(block):
        c.write(block, length)
    c.give(block)


def contents(block: Expr) -> Expr:
    return aligned(block + 8, ALIGNMENT)


@Routine
def free_block(c: Code, block: Expr) -> None:
    c.give_unless(block)
    spares, length = c.variable(SPARES), c.read(block)
    with c.unless(length):
        c.invoke("free", block)
        c.give()
    pages = c.let(length >> _PAGE_BITS)
    with c.if_(c.atomic("add", spares.field("pages"), pages) + pages <= _SPARE_PAGES):
        spare = c.let(block >> _PAGE_BITS << _COUNT_BITS | pages)
        with c.loop(0, _SPARE_COUNT) as i:
            c.give_if(c.swap_if_equal(spares.field("mappings") + 8 * i, 0, spare))
    c.atomic("sub", spares.field("pages"), pages)
    c.invoke("munmap", block, length)


@Routine
def free_spares(c: Code) -> None:
    with c.loop(0, _SPARE_COUNT) as i:
        spare = c.atomic("xchg", c.variable(SPARES).field("mappings") + 8 * i, 0)
        with c.if_(spare):
            c.invoke("munmap", _claimed(c, spare), _pages_of(spare) << _PAGE_BITS)
