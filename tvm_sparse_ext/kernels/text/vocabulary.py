"""A static hash table: built with NumPy, searched in kernels."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import te

from ...ir.scalars import Buffer, Expr, equal, select
from ..language.primitives import FIBONACCI, Primitives
from ..language.stage import opaque
from .farmhash import Hasher
from .spans import String, are_equal
from .strings import HASH_COST, in_buckets


def build_index(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order to store int64 keys in, and where each bucket then starts."""
    bits = len(keys).bit_length() + 1
    buckets = ((keys * FIBONACCI).view(np.uint64) >> np.uint64(64 - bits)).view(np.int64)
    starts = np.concatenate([[0], np.bincount(buckets, minlength=1 << bits).cumsum()])
    return np.argsort(buckets, kind="stable"), starts.astype(np.int32)


def find_key(
    k: Primitives, starts: Buffer, keys: Buffer, key: Expr, confirm: Callable[[Expr], Expr] | None
) -> Expr:
    """The key's place, or -1."""
    key, bits = k.cell(key).get(), (int(starts.shape[0]) - 1).bit_length() - 1
    bucket, found = k.bucket(key, bits), k.cell(-1)
    with k.loop(starts[bucket].astype("int64"), starts[bucket + 1].astype("int64")) as place:
        with k.if_(equal(keys[place], key)):
            found.set(place if confirm is None else select(confirm(place), place, found.get()))
    return found.get()


def find_string(k: Primitives, table: Sequence[Buffer], text: String) -> Expr:
    """`table` is the starts, the keys' fingerprints, their bytes and their spans."""
    starts, hashes, data, spans = table
    hashed = in_buckets(Hasher(k).fingerprint(text), 0)
    return find_key(
        k, starts, hashes, hashed, lambda i: are_equal(k, text, String.at(k, data, spans[i]))
    )


def find_keys(table: Sequence[te.Tensor], wanted: Sequence[te.Tensor]) -> te.Tensor:
    """`wanted` is one tensor of integers, or bytes and spans."""

    def body(k: Primitives, *buffers: Buffer) -> None:
        index, (*data, keys, out) = buffers[: len(table)], buffers[len(table) :]
        keys, out = k.flat(keys), k.flat(out)

        def find(i: Expr) -> Expr:
            if data:
                return find_string(k, index, String.at(k, data[0], keys[i]))
            return find_key(k, index[0], index[1], keys[i].astype("int64"), None)

        k.map(out.shape, lambda i: k.store(out, i, find(i)), 2 * HASH_COST)

    return opaque("find_keys", [*table, *wanted], [(wanted[-1].shape, "int64")], body)[0]
