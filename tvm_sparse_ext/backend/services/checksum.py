"""XXH64 with seed 0, for the lengths that an artefact's files have: multiples of 32 bytes."""

from tvm import tirx

from ...ir.scalars import Expr, const
from ...ir.workarounds import wrapping
from ..code import Code, Routine

_PRIMES = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63


def _unsigned(number: int) -> Expr:
    return tirx.reinterpret("uint64", const((number + 2**63) % 2**64 - 2**63))


@Routine
def xxh64(c: Code, data: Expr, size: Expr) -> None:
    first, second, third, fourth = (c.let(_unsigned(prime)) for prime in _PRIMES)

    def named(value: Expr) -> Expr:
        return c.let(wrapping(value))

    def rotated(value: Expr, bits: int) -> Expr:
        value = named(value)
        return c.let(value << const(bits, "uint64") | value >> const(64 - bits, "uint64"))

    def mixed(lane: Expr, word: Expr) -> Expr:
        return named(rotated(lane + word * second, 31) * first)

    starts = _unsigned(_PRIMES[0] + _PRIMES[1]), second, const(0, "uint64"), _unsigned(-_PRIMES[0])
    lanes = [c.cell(start) for start in starts]
    with c.loop(0, size >> 5) as stripe:
        for place, lane in enumerate(lanes):
            lane.set(mixed(lane.get(), c.read(data + 32 * stripe + 8 * place, "uint64")))
    turned = [rotated(lane.get(), bits) for lane, bits in zip(lanes, (1, 7, 12, 18), strict=True)]
    digest = named(turned[0] + turned[1] + turned[2] + turned[3])
    for lane in lanes:
        digest = named((digest ^ mixed(const(0, "uint64"), lane.get())) * first + fourth)
    digest = named(digest + size.astype("uint64"))
    for shift, factor in ((33, second), (29, third)):
        digest = named((digest ^ digest >> const(shift, "uint64")) * factor)
    c.give(digest ^ digest >> const(32, "uint64"))
