"""A static hash table: built with NumPy, searched in kernels."""

from collections.abc import Sequence

import numpy as np
from tvm import te

from ...ir.scalars import Buffer, Expr, all_of, bit_length, const, equal, minimum, negate, select
from ...ir.workarounds import signed
from ..language.primitives import FIBONACCI, Primitives
from ..language.stage import opaque
from .spans import String, are_equal, first_bytes, for_each_word
from .strings import HASH_COST

_PROBES = 2  # so many keys of a bucket are compared without a branch
_WORD = 8


def build_index(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order to store int64 keys in, and where each `Primitives.bucket` then starts."""
    bits, mixed = len(keys).bit_length() + 1, keys.view(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(FIBONACCI % 2**64)
    buckets = (mixed >> np.uint64(64 - bits)).view(np.int64)
    starts = np.concatenate([[0], np.bincount(buckets, minlength=1 << bits).cumsum()])
    return np.argsort(buckets, kind="stable"), starts.astype(np.int32)


def _bucket_of(k: Primitives, starts: Buffer, key: Expr) -> list[Expr]:
    """The first place and the end of the keys that may equal this one."""
    bucket = k.bucket(key, k.let(bit_length(starts.shape[0] - 1) - 1))
    return [k.let(starts[bucket + i].astype("int64")) for i in (0, 1)]


def find_key(k: Primitives, starts: Buffer, keys: Buffer, key: Expr) -> Expr:
    """The last place of the key, or -1."""
    key, found = k.cell(key).get(), k.cell(-1)
    first, end = _bucket_of(k, starts, key)

    def probe(place: Expr) -> None:
        found.set(select(k.let(equal(k.let(keys[place]), key)), place, found.get()))

    with k.if_(keys.shape[0] > 0):
        for step in range(_PROBES):  # a key from another bucket is not equal
            probe(k.let(minimum(first + step, keys.shape[0] - 1)))
        rest = k.cell(first + _PROBES)
        with k.while_(rest.peek() < end):
            probe(rest.get())
            rest.add(1)
    return found.get()


def string_key(k: Primitives, text: String) -> Expr:
    """An int64 for a string. That of a short one is its bytes and its length, and so no other's."""
    key = k.cell(const(0, "uint64"))
    with k.if_(text.length < _WORD):
        key.set(first_bytes(k, text) | (text.length << 56).astype("uint64"))
    with k.else_():
        key.set(text.length.astype("uint64"))
        for_each_word(k, text.length, lambda at: key.set(k.mixed(key.get() ^ text.word(at))))
        key.set(key.get() | const(1 << 62).astype("uint64"))
    return k.let(signed(key.get()))


def string_keys(data: te.Tensor, spans: te.Tensor) -> te.Tensor:
    """The `string_key` of each string, computed on one thread."""

    def body(k: Primitives, data: Buffer, spans: Buffer, out: Buffer) -> None:
        with k.loop(0, spans.shape[0]) as i:
            k.store(out, i, string_key(k, String.at(k, data, spans[i])))

    return opaque("string_keys", [data, spans], [(spans.shape, "int64")], body)[0]


def find_string(k: Primitives, table: Sequence[Buffer], text: String) -> Expr:
    """The place of a string in a table, or -1. `table` is the starts, the `string_key`s, and the
    bytes and the spans of the strings."""
    starts, keys, data, spans = table
    key = string_key(k, text)
    found = k.cell(find_key(k, starts, keys, key))
    with k.if_(text.length >= _WORD):  # then other strings may have this key, in this bucket
        first, is_unsure = _bucket_of(k, starts, key)[0], k.cell(found.get() >= 0)
        with k.while_(is_unsure.peek()):
            place = found.get()
            is_same = are_equal(k, text, String.at(k, data, spans[place]))
            found.set(select(is_same, place, select(place > first, place - 1, -1)))
            is_unsure.set(all_of(negate(is_same), place > first))
    return found.get()


def find_keys(table: Sequence[te.Tensor], wanted: Sequence[te.Tensor]) -> te.Tensor:
    """The place of each key in a table, or -1. `wanted` is integers, or bytes and spans."""

    def body(k: Primitives, *buffers: Buffer) -> None:
        index, (*data, keys, out) = buffers[: len(table)], buffers[len(table) :]
        keys, out = k.flat(keys), k.flat(out)

        def find(i: Expr) -> Expr:
            if data:
                return find_string(k, index, String.at(k, data[0], keys[i]))
            return find_key(k, index[0], index[1], keys[i].astype("int64"))

        k.map(out.shape, lambda i: k.store(out, i, find(i)), 2 * HASH_COST)

    return opaque("find_keys", [*table, *wanted], [(wanted[-1].shape, "int64")], body)[0]
