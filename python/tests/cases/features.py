"""Crosses, SequenceExample, other protocol buffers and mutable tables."""

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from .strings import NO_WORDS, RECORDS, SPARSE, example, text
from .table import bad, case, f32, fixed, i64, integers, raw, sizes


def crosses(indices, words, shape, numbers):
    sparse = tf.SparseTensor(indices, words, shape)
    integral = sparse.with_values(indices[:, 1] * 2**31 - 1)
    ragged = tf.RaggedTensor.from_tensor(numbers, lengths=tf.range(tf.shape(numbers)[0]) % 3)
    parts = {"indices": [indices] * 2, "values": [words, integral.values], "shapes": [shape] * 2}
    hashing = {"num_buckets": 1000, "salt": [3, -4], **parts}
    made = [
        tf.sparse.cross([sparse, numbers, integral], separator="+"),
        raw.SparseCross(
            dense_inputs=[numbers],
            hashed_output=False,
            num_buckets=0,
            hash_key=0,
            out_type="string",
            internal_type="int64",
            **parts,
        ),
        raw.SparseCrossHashed(dense_inputs=[numbers], strong_hash=False, **hashing),
        raw.SparseCrossHashed(
            dense_inputs=[tf.strings.as_string(numbers)], strong_hash=True, **hashing
        ),
        tf.ragged.cross([numbers, ragged, sparse]),
        tf.ragged.cross_hashed([sparse, ragged, numbers], 0, 9),
    ]
    return tf.nest.flatten(made, expand_composites=True)


case(
    "crosses",
    crosses,
    (*SPARSE, integers(-9, 9, 5, 2)),
    (i64([], 0, 2), NO_WORDS, sizes(2, 1), integers(-9, 9, 2, 2)),
    bad(*SPARSE, integers(-9, 9, 4, 2)),
)


def sequence(context=b"", **lists):
    record = tf.train.SequenceExample()
    for name, steps in lists.items():
        own = record.feature_lists.feature_list[name]
        for step in steps:
            own.feature.add().CopyFrom(
                tf.train.Example.FromString(example(x=step)).features.feature["x"]
            )
    return context + record.SerializeToString(deterministic=True)


CONTEXT = {
    "ids": tf.io.VarLenFeature(tf.int64),
    "pair": tf.io.FixedLenFeature([2], tf.float32, [0.5, 1.5]),
    "tags": tf.io.RaggedFeature(tf.string),
}
LISTS = {
    "clicks": tf.io.FixedLenSequenceFeature([2], tf.int64),
    "words": tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True),
    "scores": tf.io.VarLenFeature(tf.float32),
    "bags": tf.io.RaggedFeature(tf.int64),
}
SEQUENCES = text(
    sequence(
        RECORDS[0], clicks=[[1, 2], [3, -4]], words=[[b"a"], [b""]], scores=[[1.0], [], [2.0, 3.0]]
    ),
    sequence(clicks=[], bags=[[1, 2, 3], [], [4]], other=[[b"ignored"]]),
    sequence(example(ids=[7]), clicks=[[0, 0]]) + sequence(clicks=[[5, 6]] * 3),
)


def flat(results):
    return tf.nest.flatten(results, expand_composites=True)


def parse_sequences(records):
    return flat(tf.io.parse_sequence_example(records, CONTEXT, LISTS))


case(
    "ParseSequenceExampleV2",
    parse_sequences,
    *(SEQUENCES, SEQUENCES[:0], np.tile(SEQUENCES, 500)),
    *(
        bad(text(sequence(**lists)))
        for lists in ({}, {"clicks": [[1]]}, {"clicks": [[]]}, {"clicks": [], "scores": [[1]]})
    ),
    *(bad(text(sequence(example(pair=pair), clicks=[]))) for pair in ([], [1.0])),
    bad(text(SEQUENCES[0][:-1])),
)
OLD_TYPES = {
    "context_sparse_keys": ["ids"],
    "context_sparse_types": [tf.int64],
    "context_dense_keys": ["pair"],
    "context_dense_defaults": [f32([0.5, 1.5])],
    "context_dense_shapes": [[2]],
    "feature_list_sparse_keys": ["scores"],
    "feature_list_sparse_types": [tf.float32],
    "feature_list_dense_keys": ["words"],
    "feature_list_dense_types": [tf.string],
    "feature_list_dense_shapes": [[]],
    "feature_list_dense_missing_assumed_empty": ["words"],
}


def parse_one(record):
    counts = dict.fromkeys(
        ("Ncontext_sparse", "Ncontext_dense", "Nfeature_list_sparse", "Nfeature_list_dense"), 1
    )
    keys = {"sparse_keys": ["ids"], "dense_keys": ["pair"], "dense_shapes": [[2]]}
    return flat(
        [
            tf.io.parse_single_sequence_example(record, CONTEXT, LISTS),
            raw.ParseSequenceExample(serialized=[record], debug_name=[], **counts, **OLD_TYPES),
            raw.ParseSingleSequenceExample(serialized=record, debug_name="", **OLD_TYPES),
            raw.ParseSingleExample(
                serialized=record,
                dense_defaults=[f32([0, 1])],
                num_sparse=1,
                sparse_types=[tf.int64],
                **keys,
            ),
        ]
    )


case(
    "ParseSequenceExample/single",
    parse_one,
    *(fixed(np.array(x, object)) for x in SEQUENCES),
    bad(fixed(np.array(b"", object))),
)

FIELD_TYPES = {
    **{"double": "float64", "float": "float32", "int64": "int64", "uint64": "uint64"},
    **{"int32": "int64", "fixed32": "uint32", "sfixed64": "int64", "bool": "bool"},
    **{"sint32": "int32", "sint64": "int64", "bytes": "string", "string": "string"},
}
SINGLE = {"int32": "-5", "string": "nobody", "double": "2.5"}


def every_type():
    file = descriptor_pb2.FileDescriptorProto(name="test.proto")
    fields = file.message_type.add(name="Every").field
    for number, name in enumerate(FIELD_TYPES, 12):
        kind = descriptor_pb2.FieldDescriptorProto.Type.Value(f"TYPE_{name.upper()}")
        field = fields.add(name=name, number=number, type=kind, label=1 if name in SINGLE else 3)
        if name in SINGLE:
            field.default_value = SINGLE[name]
        elif name in ("float", "sint64"):
            field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    source = b"bytes://" + descriptor_pb2.FileDescriptorSet(file=[file]).SerializeToString()
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Every")), source


Every, DESCRIPTORS = every_type()
FULL = Every(
    double=-1e300,
    float=[1, -2.5],
    int64=[-1],
    uint64=[2**64 - 1, 0, 5],
    int32=-7,
    fixed32=[2**32 - 1],
    sfixed64=[-9],
    bool=[True, False],
    sint32=[-(2**31), 3],
    sint64=[-1, 2**62],
    bytes=[b"", b"\xff"],
    string="é",
).SerializeToString()
MESSAGES = text(
    FULL, b"", FULL + Every(int32=4, float=[9]).SerializeToString(), b"\x1b\x78\x05\x1c\x08\x01"
)


def decode_every(messages):
    return tf.io.decode_proto(
        messages, "Every", list(FIELD_TYPES), list(FIELD_TYPES.values()), DESCRIPTORS
    )


case(
    "DecodeProtoV2",
    decode_every,
    *(MESSAGES, bad(MESSAGES[:0]), np.tile(MESSAGES, 500)),
    *(bad(text(x)) for x in (FULL[:-1], b"\0\0", b"\x1c", b"\x1b", b"\x1e", b"\x70")),
)
case(
    "DecodeProtoV2/known type",
    lambda x: tf.io.decode_proto(x, "tensorflow.Example", ["features"], [tf.string]),
    RECORDS[None],
)
