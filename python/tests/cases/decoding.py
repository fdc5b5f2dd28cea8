"""CTC decoders, set operations and scatters into a tensor."""

import numpy as np

from .strings import WORDS
from .table import (
    LARGE,
    NAN,
    bad,
    case,
    changed,
    coo,
    f32,
    fixed,
    i32,
    i64,
    integers,
    normal,
    raw,
    sizes,
)

LOGITS = normal(12, 3, 5) * 2
BAD_SEQUENCES = bad(LOGITS, i32([13, 0, 0])), bad(LOGITS, i32([1])), bad(LOGITS[:0], i32([0] * 3))


def greedy(x, lengths):
    ways = {"merge_repeated": True}, {"blank_index": 1}
    return [raw.CTCGreedyDecoder(inputs=x, sequence_length=lengths, **way) for way in ways]


def beam_search(x, lengths):
    ways = (
        {"beam_width": 4, "top_paths": 3},
        {"beam_width": 30, "top_paths": 1, "merge_repeated": False},
    )
    return [raw.CTCBeamSearchDecoder(inputs=x, sequence_length=lengths, **way) for way in ways]


MANY = normal(30, 40, 9) * 3, integers(1, 31, 40, dtype="int32")
case(
    "CTCGreedyDecoder",
    greedy,
    (LOGITS, i32([12, 0, 5])),
    (LOGITS.round(), i32([9, -1, 12])),
    MANY,
    *BAD_SEQUENCES,
)
case(
    "CTCBeamSearchDecoder",
    beam_search,
    (LOGITS, i32([12, 1, 5])),
    MANY,
    bad(LOGITS, i32([12, 0, 5])),
    *BAD_SEQUENCES,
)


def dense_sets(a, b):
    ways = "a-b", "b-a", "intersection", "union"
    return [raw.DenseToDenseSetOperation(set1=a, set2=b, set_operation=way) for way in ways]


case(
    "DenseToDenseSetOperation",
    dense_sets,
    (integers(-4, 4, 2, 3, 6), integers(-3, 9, 2, 3, 4)),
    (integers(0, 4, 2, 1, 0), integers(0, 4, 2, 1, 3)),
    (integers(0, 4, 0, 1, 2), integers(0, 4, 0, 1, 3)),
    (integers(0, 900, 40, 2, 500), integers(0, 800, 40, 2, 300)),
    bad(integers(0, 4, 2, 1, 3), integers(0, 4, 1, 2, 3)),
)


def sparse_sets(dense, indices, values, shape):
    def operand(name):
        return {f"{name}_indices": indices, f"{name}_values": values, f"{name}_shape": shape}

    other = operand("set2") | {"set2_values": values[::-1]}
    return [
        raw.DenseToSparseSetOperation(set1=dense, set_operation="union", **operand("set2")),
        raw.SparseToSparseSetOperation(set_operation="a-b", **operand("set1"), **other),
        raw.SetSize(**operand("set")),
    ]


INDICES, DENSE = coo(6, 3, 4), WORDS.reshape(3, 2)
case(
    "sparse sets",
    sparse_sets,
    (DENSE, INDICES, WORDS[[0, 0, 2, 1, 5, 3]], sizes(3, 4)),
    (DENSE, INDICES[:0], WORDS[:0], sizes(3, 0)),
    (integers(0, 5, 3, 2, dtype="int8"), INDICES, integers(0, 5, 6, dtype="int8"), sizes(3, 4)),
    bad(DENSE, INDICES[::-1], WORDS, sizes(3, 4)),
    bad(DENSE, changed(INDICES, (5, 1), 4), WORDS, sizes(3, 4)),
    bad(DENSE, INDICES, WORDS, sizes(4, 4)),
)


def scatters(x, indices, updates):
    names = "Update", "Add", "Sub", "Max", "Min"
    operands = {"tensor": x, "indices": indices, "updates": updates}
    return [getattr(raw, f"TensorScatter{name}")(**operands) for name in names]


case(
    "TensorScatter",
    scatters,
    (normal(4, 3), i32([[3], [0], [1]]), normal(3, 3)),
    (normal(4, 3), i32([], 0, 1), normal(0, 3)),
    (normal(9, 600), i32([[3], [8]]), normal(2, 600)),
    (integers(0, 9, 4, 3), i64([[[3, 2], [0, 0]]]), i64([[7, -7]])),
    (normal(LARGE), np.random.default_rng(0).permutation(LARGE)[:, None], -normal(LARGE)),
    *(bad(normal(4, 3), i32([[n]]), normal(1, 3)) for n in (4, -1)),
    bad(normal(4, 3), i32([[1]]), normal(1, 2)),
)
case(
    "TensorScatter/repeats and bad indices",
    lambda x, words, at: [
        raw.TensorScatterAdd(tensor=x, indices=at, updates=x, bad_indices_policy="IGNORE"),
        raw.TensorScatterUpdate(tensor=words, indices=at % 3, updates=words[::-1]),
    ],
    (f32([1, 2, NAN]), WORDS[:3], fixed(i32([[1], [7], [1]]))),
)
