"""The hashes of strings other than FarmHash."""

import functools
import operator
import struct
from collections.abc import Sequence

from tvm import te, tirx

from ...ir.scalars import Buffer, Expr
from ..language.builder import Builder
from ..language.primitives import Primitives
from .farmhash import MURMUR, Hasher, uint64
from .spans import String
from .stages import for_each_string
from .strings import in_buckets

_SIP_CONSTANTS = b"somepseudorandomlygeneratedbytes"
_MURMUR_SEED = 0xDECAFCAFFE


def _tail(k: Builder, text: String) -> Expr:
    """The bytes after the last whole word, as one word."""
    word, whole = k.cell(uint64(0)), k.let(text.length & -8)
    with k.loop(0, text.length - whole) as i:
        word.set(word.get() | text.word(whole + i, 1) << (8 * i).astype("uint64"))
    return word.get()


def _sip_hash(k: Primitives, text: String, key: Sequence[int]) -> Expr:
    """SipHash-2-4."""
    h, starts = Hasher(k), struct.unpack(">4Q", _SIP_CONSTANTS)
    v = [k.cell(uint64(start ^ key[i % 2])) for i, start in enumerate(starts)]

    def mix(rounds: int) -> None:
        with k.loop(0, rounds):
            for a, b, turn in ((0, 1, 13), (2, 3, 16), (0, 3, 21), (2, 1, 17)):
                total = h.keep(v[a].get() + v[b].get())
                v[b].set(h.rotate(v[b].get(), 64 - turn) ^ total)
                v[a].set(h.rotate(total, 32) if b == 1 else total)

    words = k.let(text.length >> 3)
    last = _tail(k, text) | text.length.astype("uint64") << uint64(56)
    with k.loop(0, words + 1) as i:
        word = k.cell(tirx.if_then_else(i < words, text.word(8 * i), last)).get()
        v[3].set(v[3].get() ^ word)
        mix(2)
        v[0].set(v[0].get() ^ word)
    v[2].set(v[2].get() ^ uint64(0xFF))
    mix(4)
    return functools.reduce(operator.xor, (part.get() for part in v))


def _murmur_hash(k: Primitives, text: String) -> Expr:
    """MurmurHash64A, with TensorFlow's seed."""
    h, factor = Hasher(k), uint64(MURMUR)
    state = k.cell(uint64(_MURMUR_SEED) ^ h.keep(text.length.astype("uint64") * factor))
    with k.loop(0, text.length >> 3) as i:
        state.set(
            h.keep((state.get() ^ h.keep(h.fold(text.word(8 * i) * factor) * factor)) * factor)
        )
    with k.if_((text.length & 7) > 0):
        state.set(h.keep((state.get() ^ _tail(k, text)) * factor))
    return h.fold(h.fold(state.get()) * factor)


def other_hash(
    data: te.Tensor, spans: te.Tensor, buckets: int = 0, key: Sequence[int] = ()
) -> te.Tensor:
    """SipHash with a key of two words, else Murmur's, modulo `buckets` unless that is zero."""

    def visit(k: Primitives, i: Expr, text: String, out: Buffer) -> None:
        hashed = _sip_hash(k, text, key) if key else _murmur_hash(k, text)
        k.store(out, i, in_buckets(k.cell(hashed).get(), buckets))

    return for_each_string("other_hash", [data, spans], [(spans.shape, "int64")], visit, 3)[0]
