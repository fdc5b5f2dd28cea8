"""FarmHash's Fingerprint64, and TensorFlow's way to combine fingerprints. All are uint64."""

from tvm import tirx

from ...ir.scalars import Expr, const
from ..language.primitives import Primitives
from .spans import String


def uint64(value: int) -> Expr:
    """A uint64 constant, modulo 2^64."""
    value %= 2**64
    if value < 2**31:
        return const(value, "uint64")
    as_signed = value - 2**64 if value >= 2**63 else value
    return tirx.reinterpret("uint64", const(as_signed))


_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
MURMUR = 0xC6A4A7935BD1E995
_SEED = 81


class Hasher:
    def __init__(self, k: Primitives) -> None:
        self.k, self.keep = k, k.wrapped

    def rotate(self, value: Expr, right: int) -> Expr:
        value = self.keep(value)
        return value >> uint64(right) | value << uint64(64 - right)

    def fold(self, value: Expr) -> Expr:
        value = self.keep(value)
        return value ^ value >> uint64(47)

    def pair(self, first: Expr, second: Expr, factor: Expr) -> Expr:
        second = self.keep(second)
        mixed = self.fold((first ^ second) * factor)
        return self.keep(self.fold((second ^ mixed) * factor) * factor)

    def combine(self, first: Expr, second: Expr) -> Expr:
        """FingerprintCat64."""
        factor = uint64(MURMUR)
        mixed = (first ^ factor ^ self.fold(second * factor) * factor) * factor
        return self.fold(self.fold(mixed) * factor)

    def fingerprint(self, text: String) -> Expr:
        k, size = self.k, text.length
        result = k.cell(uint64(_K2))
        factor = self.keep(uint64(_K2) + size.astype("uint64") * uint64(2))
        for least, most, method in (
            (1, 3, self._tiny),
            (4, 7, self._half_words),
            (8, 16, self._two_words),
            (17, 64, self._quarters),
            (65, 2**62, self._blocks),
        ):
            with k.if_(tirx.all(size >= least, size <= most)):
                result.set(self.keep(method(text, factor)))
        return result.get()

    def _tiny(self, text: String, _factor: Expr) -> Expr:
        size = text.length
        low = self.keep(text.word(0, 1) + (text.word(size >> 1, 1) << uint64(8)))
        high = self.keep(size.astype("uint64") + (text.word(size - 1, 1) << uint64(2)))
        return self.fold(low * uint64(_K2) ^ high * uint64(_K0)) * uint64(_K2)

    def _half_words(self, text: String, factor: Expr) -> Expr:
        first = text.length.astype("uint64") + (text.word(0, 4) << uint64(3))
        return self.pair(first, text.word(text.length - 4, 4), factor)

    def _two_words(self, text: String, factor: Expr) -> Expr:
        head, tail = self.keep(text.word(0) + uint64(_K2)), self.keep(text.word(text.length - 8))
        return self.pair(
            self.rotate(tail, 37) * factor + head, (self.rotate(head, 25) + tail) * factor, factor
        )

    def _quarters(self, text: String, factor: Expr) -> Expr:
        """One round on the first and last 16 bytes, and past 32 bytes a second on the next."""

        def mix(words: list[Expr], added: Expr) -> tuple[Expr, Expr]:
            a, b, c, d = map(self.keep, words)
            left = self.keep(self.rotate(a + b, 43) + self.rotate(c, 30) + d)
            return left, self.pair(left, a + self.rotate(b + added, 18) + c, factor)

        size = text.length
        head = self.keep(text.word(0) * self.keep(tirx.Select(size > 32, uint64(_K2), uint64(_K1))))
        last = [text.word(size - 8) * factor, text.word(size - 16) * uint64(_K2)]
        left, mixed = mix([head, text.word(8), *last], uint64(_K2))
        result = self.k.cell(mixed)
        with self.k.if_(size > 32):
            inner = [
                (left + text.word(size - 32)) * factor,
                (mixed + text.word(size - 24)) * factor,
            ]
            result.set(mix([text.word(16) * factor, text.word(24), *inner], head)[1])
        return result.get()

    def _blocks(self, text: String, _factor: Expr) -> Expr:
        """Rounds of 64 bytes. The last ends with the string, so it may overlap the one before."""
        k, size = self.k, text.length
        y = k.cell(uint64(_SEED * _K1 + 113))
        z = k.cell(self.keep(self.fold(y.get() * uint64(_K2) + uint64(113)) * uint64(_K2)))
        x = k.cell(self.keep(uint64(_SEED * _K2) + text.word(0)))
        v0, v1, w0, w1 = (k.cell(uint64(0)) for _ in range(4))
        factor, boost = k.cell(uint64(_K1)), k.cell(uint64(1))
        whole = k.let((size - 1) >> 6)
        with k.loop(0, whole + 1) as block:
            with k.if_(block >= whole):
                factor.set(uint64(_K1) + ((z.get() & uint64(255)) << uint64(1)))
                boost.set(uint64(9))
                tail = self.keep(w0.get() + ((size - 1) & 63).astype("uint64"))
                v0.set(self.keep(v0.get() + tail))
                w0.set(self.keep(tail + v0.get()))
            start = k.let(tirx.min(block * 64, size - 64))
            words = [self.keep(text.word(start + 8 * i)) for i in range(8)]
            m, nine = factor.get(), boost.get()
            x.set(
                self.keep(
                    self.rotate(x.get() + y.get() + v0.get() + words[1], 37) * m ^ w1.get() * nine
                )
            )
            y.set(
                self.keep(
                    self.rotate(y.get() + v1.get() + words[6], 42) * m + v0.get() * nine + words[5]
                )
            )
            turned, mixed = self.keep(self.rotate(z.get() + w0.get(), 33) * m), x.get()
            halves = (
                *self._half_block(words[:4], v1.get() * m, mixed + w0.get()),
                *self._half_block(words[4:], turned + w1.get(), y.get() + words[2]),
            )
            for cell, value in zip((v0, v1, w0, w1, x, z), (*halves, turned, mixed), strict=True):
                cell.set(value)
        m = factor.get()
        first = self.pair(v0.get(), w0.get(), m) + self.fold(y.get()) * uint64(_K0) + z.get()
        return self.pair(first, self.pair(v1.get(), w1.get(), m) + x.get(), m)

    def _half_block(self, words: list[Expr], first: Expr, second: Expr) -> tuple[Expr, Expr]:
        started = self.keep(first + words[0])
        total = self.keep(started + words[1] + words[2])
        turned = self.rotate(second + started + words[3], 21) + self.rotate(total, 44)
        return self.keep(total + words[3]), self.keep(turned + started)
