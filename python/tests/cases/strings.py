"""Strings, hashing, vocabularies and tf.Example."""

import numpy as np
import tensorflow as tf

from .table import DEEP, LARGE, bad, case, changed, fixed, i32, i64, integers, raw, sizes


def text(*values):
    return np.array(values, object)


WORDS = text(b"a", b"", b"a\0", b"\xff\xfe", "é".encode(), b"longer than sixteen bytes")
NO_WORDS = WORDS[:0]
EVERY_LENGTH = text(*(np.random.default_rng(n).bytes(n) for n in range(300)))
MANY = text(*(b"%d" % n for n in integers(0, 5000, LARGE)))
SPARSE = i64([[0, 0], [0, 2], [2, 0], [2, 1], [2, 2], [3, 1]]), WORDS, sizes(5, 3)


def moved(x, y):
    table = tf.reshape(x, [2, -1])
    return [
        x,
        tf.transpose(table),
        tf.gather(x, [5, 0, 0]),
        tf.concat([x, ["constant"], y], 0),
        tf.tile(table[:, ::2], [2, 2]),
        tf.where(x == "a", "was a", x),
        tf.stack([x[0], y[-1]]),
        tf.boolean_mask(x, x != ""),
        tf.equal(x[:, None], y),
        x[3],
        tf.gather(["no", "yes"], tf.cast(x == y[0], tf.int32)),
        tf.constant(["only", "constant"]),
    ]


def sparse(indices, values, shape):
    x = tf.SparseTensor(indices, values, shape)
    return [
        tf.sparse.to_dense(x),
        tf.sparse.to_dense(x, "none"),
        tf.sparse.fill_empty_rows(x, "empty")[0].values,
        tf.sparse.transpose(x, [1, 0]).values,
        tf.sparse.concat(1, [x, x]).values,
        tf.sparse.slice(x, [1, 1], [2, 2]).values,
        *(part.values for part in tf.sparse.split(x, 2, 0)),
    ]


case("strings/moved", moved, (WORDS, text(b"a\0", b"b")), bad(WORDS[:4], WORDS))
case("strings/sparse", sparse, SPARSE, (i64([], 0, 2), NO_WORDS, sizes(3, 3)))
case(
    "StringToHashBucketFast",
    lambda x: [tf.strings.to_hash_bucket_fast(x, n) for n in (7, 2**63 - 1)],
    *(EVERY_LENGTH, NO_WORDS, MANY),
)
case(
    "AsString",
    tf.strings.as_string,
    i64([[0, -1, 10], [2**63 - 1, -(2**63), 12345]]),
    i32([-(2**31), 9]),
    i32([]),
    np.uint64([2**64 - 1]),
)


def cross(indices, words, shape, numbers):
    features = [tf.SparseTensor(indices, words, shape), numbers]
    features.append(features[0].with_values(indices[:, 1] - 1))
    crosses = [tf.sparse.cross_hashed(features, 1000), tf.sparse.cross_hashed(features[:2], 0, 5)]
    return tf.nest.flatten(crosses, expand_composites=True)


case(
    "SparseCross",
    cross,
    (*SPARSE, integers(-9, 9, 5, 2)),
    (*SPARSE, integers(-9, 9, 5, 0)),
    (changed(SPARSE[0], (3, 0), 1), *SPARSE[1:], integers(-9, 9, 5, 1)),
    bad(*SPARSE, integers(-9, 9, 4, 2)),
)


def table(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


IDS = table([*WORDS[1:], *(b"%d" % n for n in range(0, 5000, 3))], np.arange(1672), -1)
WITH_BUCKETS = tf.lookup.StaticVocabularyTable(
    tf.lookup.KeyValueTensorInitializer(["a", ""], i64([0, 1])), 5
)
NAMES = table(i64([-(2**63), 0, 7]), ["least", "", "seven"], "other")
case(
    "LookupTableFindV2/strings",
    lambda x: [IDS[x], IDS.size(), WITH_BUCKETS[x]],
    WORDS,
    NO_WORDS,
    MANY,
)
case("LookupTableFindV2/integers", lambda x: NAMES[x], i64([[7, 0], [1, -(2**63)]]), i64([], 0, 2))


def example(**features):
    record = tf.train.Example()
    for name, values in features.items():
        feature = record.features.feature[name]
        for value in values:
            kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(value)]
            getattr(feature, kind).value.append(value)
    return record.SerializeToString(deterministic=True)


FEATURES = {
    "ids": tf.io.VarLenFeature(tf.int64),
    "tags": tf.io.VarLenFeature(tf.string),
    "pair": tf.io.FixedLenFeature([2], tf.float32, [0.5, 1.5]),
    "city": tf.io.FixedLenFeature([], tf.string, "nowhere"),
    "label": tf.io.FixedLenFeature([1], tf.int64),
    "steps": tf.io.FixedLenSequenceFeature([2], tf.int64, True, -7),
    "scores": tf.io.RaggedFeature(tf.float32),
}
RECORDS = text(
    example(ids=[1, -1, 2**62], tags=[b"x", b""], pair=[1.0, 2.0], city=[b"\0"], label=[1]),
    example(label=[0], ids=[], steps=[1, 2, 3, 4], scores=[0.25], other=[b"ignored"]),
    example(label=[5], ids=[1], city=[b"a"]) + example(ids=[2, 3], city=[], steps=[8, 9]),
)


def parse(records):
    return tf.nest.flatten(tf.io.parse_example(records, FEATURES), expand_composites=True)


def parse_v1(records):
    return tf.nest.flatten(
        raw.ParseExample(
            serialized=records,
            names=[],
            sparse_keys=["ids"],
            dense_keys=["pair"],
            dense_defaults=[[0.5, 1.5]],
            sparse_types=[tf.int64],
            dense_shapes=[[2]],
        )
    )


def parse_single(record):
    features = {name: FEATURES[name] for name in ("ids", "pair", "city")}
    return tf.nest.flatten(tf.io.parse_single_example(record, features), expand_composites=True)


MANY_RECORDS = np.tile(RECORDS, 1000)
case(
    "ParseExampleV2",
    parse,
    *(RECORDS, RECORDS[:0], MANY_RECORDS),
    bad(changed(MANY_RECORDS, DEEP % 3000, RECORDS[0][:-1])),
    bad(text(example(ids=[1]))),
    bad(text(example(label=[1, 2]))),
    bad(text(example(label=[1], ids=[1.0]))),
    bad(text(example(label=[1], steps=[1, 2, 3]))),
)
WHOLE, EMPTY, CUT_OFF = (fixed(np.array(x, object)) for x in (RECORDS[0], b"", RECORDS[0][:-1]))
case("ParseExampleV2/single", parse_single, WHOLE, EMPTY, bad(CUT_OFF))
case("ParseExample", parse_v1, RECORDS, RECORDS[:0], bad(text(example(pair=[1.0]))))
