"""Times the rest of the operators alone beside TensorFlow, and sparse matmul beside SciPy."""

import argparse

import numpy as np
import scipy.sparse
import sequence_models
import tensorflow as tf
from bench_operators import WIDTH, entries
from bench_support import check, print_table

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

raw, sparse = tf.raw_ops, tf.sparse


def operands(rng, count):
    """Each benchmark takes those of these that its parameters name."""
    i, v, s = entries(rng, count)
    lines = sequence_models.sentences(rng, count // 20)["x"].numpy()  # of about 20 words
    numbers = rng.normal(size=count).round(4).astype("S").astype(object)
    tokens = rng.choice(sequence_models.WORDS, count).astype("S").astype(object)
    step = tf.train.Feature(int64_list={"value": [7, 300]})
    record = tf.train.SequenceExample(
        feature_lists={"feature_list": {"a": {"feature": [step] * 10}}}
    )
    return {
        "i": i,
        "v": v,
        "s": s,
        "shuffled": rng.permutation(i),
        "rows": i[:, 0].astype(np.int32),
        "ids": rng.integers(1000, size=count, dtype=np.int32),
        "order": rng.permutation(count).astype(np.int32),
        "splits": np.searchsorted(i[:, 0], np.arange(s[0] + 1)),
        "data": rng.random((count, 16), np.float32),
        "table": rng.random((1000, 16), np.float32),
        "dense": rng.random(s, np.float32) + 1,
        "matrix": rng.random((count // 100, 100), np.float32),
        "lines": lines,
        "numbers": numbers,
        "tokens": tokens,
        "csv": tokens[::2] + b"," + numbers[::2],
        "codes": rng.integers(32, 2000, count, np.int32),
        "records": np.array([record.SerializeToString()] * (count // 20), object),
        "logits": rng.normal(size=(50, count // 1000, 20)).astype(np.float32),
        "images": rng.random((count // 1600, 10, 10, 16), np.float32),
        "labels": rng.integers(100, size=count // 100, dtype=np.int32),
        "squares": rng.random((count // 100, 10, 10), np.float32),
    }


def coo(i, v, s):
    return tf.SparseTensor(i, v, s)


def ragged(v, splits):
    return tf.RaggedTensor.from_row_splits(v, splits, validate=False)


def rows_of(x):
    return tf.reshape(x, [-1, 10])


def lengths(logits):
    return tf.fill(tf.shape(logits)[1:2], 50)


def counted(strings):
    """Making Python objects of a result would take longer than the operator."""
    return tf.strings.length(strings)


def splits_of(x):
    return tf.range(0, tf.size(x, "int64") + 1, 10)


strings, FILTERS = tf.strings, np.random.default_rng(0).random((3, 3, 16, 16), np.float32)
STEPS = {"a": tf.io.FixedLenSequenceFeature([2], "int64")}
KERNEL = np.random.default_rng(0).random((WIDTH, 32), np.float32)
OPERATORS = {
    "SparseSegmentMean": lambda table, ids, rows: sparse.segment_mean(table, ids, rows),
    "SegmentSum": lambda data, rows: tf.math.segment_sum(data, rows),
    "SegmentMax": lambda data, rows: tf.math.segment_max(data, rows),
    "UnsortedSegmentSum": lambda data, ids: tf.math.unsorted_segment_sum(data, ids, 1000),
    "SparseTensorDenseMatMul": lambda i, v, s: sparse.sparse_dense_matmul(coo(i, v, s), KERNEL),
    "SparseTensorDenseAdd": lambda i, v, s, dense: sparse.add(coo(i, v, s), dense),
    "SparseAdd": lambda i, v, s: sparse.add(coo(i, v, s), coo(i[::2], v[::2], s)),
    "SparseDenseCwiseMul": lambda i, v, s, dense: (coo(i, v, s) * dense).values,
    "SparseReduceSum": lambda i, v, s: sparse.reduce_sum(coo(i, v, s), 1),
    "SparseSoftmax": lambda i, v, s: sparse.softmax(coo(i, v, s)).values,
    "SparseReorder": lambda shuffled, v, s: sparse.reorder(coo(shuffled, v, s)),
    "SparseConcat": lambda i, v, s: sparse.concat(1, [coo(i, v, s), coo(i, -v, s)]),
    "SparseSlice": lambda i, v, s: sparse.slice(coo(i, v, s), [0, 8], [1 << 30, 32]),
    "SparseSplit": lambda i, v, s: sparse.split(coo(i, v, s), 2, 1),
    "MatrixDiag": lambda squares: tf.linalg.diag(squares),
    "MatrixDiagPart": lambda squares: tf.linalg.diag_part(squares),
    "MatrixBandPart": lambda squares: tf.linalg.band_part(squares, 2, 1),
    "RaggedTensorToSparse": lambda v, splits: ragged(v, splits).to_sparse(),
    "RaggedTensorToTensor": lambda v, splits: ragged(v, splits).to_tensor(),
    "RaggedRange": lambda splits: tf.ragged.range(splits[:-1], splits[1:]).values,
    "RaggedGather": lambda v, splits, ids: tf.gather(ragged(v, splits), ids).values,
    "UniqueWithCounts": lambda ids: tuple(tf.unique_with_counts(ids)),
    "ListDiff": lambda order, ids: tuple(raw.ListDiff(x=order, y=ids)),
    "DynamicPartition": lambda data, ids: tf.dynamic_partition(data, ids % 4, 4),
    "DynamicStitch": lambda order, data: tf.dynamic_stitch([order], [data]),
    "Bucketize": lambda v: raw.Bucketize(input=v, boundaries=[n / 32 for n in range(32)]),
    "UpperBound": lambda rows, order: tf.searchsorted(rows[None], order[None] // 8, "right"),
    "OneHot": lambda ids: tf.one_hot(ids, 32),
    "Bincount": lambda ids: tf.math.bincount(ids),
    "Cumsum": lambda v: tf.cumsum(v),
    "ScatterNd": lambda i, v, s: tf.scatter_nd(i, v, s),
    "TopKV2": lambda matrix: tuple(tf.math.top_k(matrix, 10)),
    "While": lambda data: tf.scan(tf.add, tf.reshape(data, [-1, 160])),
    "StringSplitV2": lambda lines: counted(raw.StringSplitV2(input=lines, sep="").values),
    "StringLower": lambda tokens: counted(strings.lower(tokens)),
    "StringUpper, UTF-8": lambda lines: counted(strings.upper(lines, "utf-8")),
    "StringStrip": lambda tokens: counted(strings.strip(tokens)),
    "StringJoin": lambda tokens, numbers: counted(strings.join([tokens, numbers], " ")),
    "ReduceJoin": lambda tokens: counted(strings.reduce_join(rows_of(tokens), 1)),
    "UnsortedSegmentJoin": lambda tokens, ids: counted(
        strings.unsorted_segment_join(tokens, ids, 1000)
    ),
    "StringNGrams": lambda tokens: counted(
        strings.ngrams(
            tf.RaggedTensor.from_row_splits(tokens, splits_of(tokens), validate=False), [1, 2]
        ).values
    ),
    "Substr": lambda tokens: counted(strings.substr(tokens, 1, 3)),
    "StringLength": lambda tokens: strings.length(tokens, "UTF8_CHAR"),
    "StringToNumber": lambda numbers: strings.to_number(numbers),
    "UnicodeDecode": lambda lines: tuple(raw.UnicodeDecode(input=lines, input_encoding="UTF-8")),
    "UnicodeEncode": lambda codes: counted(
        raw.UnicodeEncode(
            input_values=codes, input_splits=splits_of(codes), output_encoding="UTF-8"
        )
    ),
    "DecodeRaw": lambda records: tf.io.decode_raw(records, "uint8"),
    "DecodePaddedRaw": lambda tokens: tf.io.decode_raw(tokens, "int16", fixed_length=8),
    "DecodeCSV": lambda csv: tf.io.decode_csv(csv, [[""], [0.0]])[1],
    "Unique, strings": lambda tokens: tf.unique(tokens).idx,
    "StaticRegexReplace": lambda lines: counted(strings.regex_replace(lines, "[[:punct:]]", "")),
    "StaticRegexReplace, groups": lambda lines: counted(
        strings.regex_replace(lines, r"(\w+), (\w+)", r"\2 \1")
    ),
    "StaticRegexFullMatch": lambda tokens: strings.regex_full_match(tokens, "[a-m]+.*s"),
    "StringToHashBucketStrong": lambda tokens: strings.to_hash_bucket_strong(tokens, 999, [1, 2]),
    "SparseCrossV2": lambda tokens, numbers: counted(
        sparse.cross([tokens[:, None], numbers[:, None]]).values
    ),
    "RaggedCross": lambda tokens, numbers: tf.ragged.cross_hashed(
        [tokens[:, None], numbers[:, None]]
    ),
    "ParseSequenceExample": lambda records: tf.io.parse_sequence_example(records, None, STEPS)[1][
        "a"
    ],
    "DecodeProtoV2": lambda records: (
        tf.io.decode_proto(
            records, "tensorflow.SequenceExample", ["feature_lists"], [tf.string]
        ).sizes
    ),
    "CTCGreedyDecoder": lambda logits: tf.nn.ctc_greedy_decoder(logits, lengths(logits))[0],
    "CTCBeamSearchDecoder": lambda logits: tf.nn.ctc_beam_search_decoder(logits, lengths(logits))[
        0
    ],
    "SetOperation": lambda ids, order: tf.sets.union(rows_of(ids), rows_of(order)),
    "TensorScatterAdd": lambda dense, i, v: tf.tensor_scatter_nd_add(dense, i, v),
    "Diag": lambda v: raw.Diag(diagonal=v[:316]),
    "ReverseSequence": lambda matrix, labels: tf.reverse_sequence(matrix, labels, 1),
    "Conv2D": lambda images: tf.nn.conv2d(images, FILTERS, 1, "SAME"),
    "DepthwiseConv2dNative": lambda images: tf.nn.depthwise_conv2d(
        images, FILTERS[..., :1], [1] * 4, "SAME"
    ),
    "MaxPool": lambda images: tf.nn.max_pool2d(images, 3, 2, "SAME"),
    "AvgPool": lambda images: tf.nn.avg_pool2d(images, 3, 2, "SAME"),
    "SpaceToBatchND": lambda images: tf.space_to_batch(images, [2, 2], [[1, 1]] * 2),
    "MirrorPad": lambda matrix: tf.pad(matrix, [[2, 2]] * 2, "REFLECT"),
    "Roll": lambda matrix: tf.roll(matrix, 7, 1),
    "Bitcast": lambda v: tf.bitcast(v, "uint8") + 1,
    "LeftShift": lambda order, ids: tf.bitwise.left_shift(order, ids),
    "Cumprod": lambda matrix: tf.math.cumprod(matrix + 0.6, 1),
    "Asin": lambda v: tf.asin(v),
    "Atan2": lambda v, matrix: tf.atan2(v, tf.reshape(matrix, [-1])),
    "Sinh": lambda v: tf.sinh(v),
    "Asinh": lambda v: tf.asinh(v),
    "Atanh": lambda v: tf.atanh(v * 0.9),
    "Dequantize": lambda ids: raw.Dequantize(
        input=tf.bitcast(tf.cast(ids, "uint8"), tf.quint8), min_range=-1, max_range=2
    ),
    "FakeQuant": lambda v: tf.quantization.fake_quant_with_min_max_args(v),
    "CheckNumerics": lambda v: tf.debugging.check_numerics(v, "v"),
    "SparseSoftmaxCrossEntropy": lambda labels, matrix: (
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels, matrix)
    ),
    "L2Loss": lambda v: tf.nn.l2_loss(v),
    "InTopK": lambda labels, matrix: tf.math.in_top_k(labels, matrix, 5),
    "LinSpace": lambda order: raw.LinSpace(start=0.0, stop=1.0, num=tf.size(order)),
    "InvertPermutation": lambda order: tf.math.invert_permutation(order),
}


def compiled(function, example):
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    # Only the first axis is left open, and not that of a shape.
    specs = [
        tf.TensorSpec([2] if n == "s" else [None, *example[n].shape[1:]], example[n].dtype, n)
        for n in names
    ]
    flat = tf.function(lambda *xs: tf.nest.flatten(function(*xs), True), autograph=False)
    concrete = flat.get_concrete_function(*specs)
    model = tse.compile(concrete)
    return model, reference_model(concrete, model.signature), names


def row(name, count, engines, inputs):
    ours, theirs = timing.time_engines(engines, inputs).values()
    return [name, f"{count:,}", timing.show(ours), timing.show(theirs), f"{theirs / ours:.1f}x"]


def against_tensorflow(names, count):
    pool = [operands(np.random.default_rng(seed), count) for seed in range(4)]
    for name in names:
        model, reference, keys = compiled(OPERATORS[name], pool[0])
        inputs = [{key: arrays[key] for key in keys} for arrays in pool]
        check(model, reference, inputs[0])
        yield row(name, count, {"ours": model, "tf": reference}, inputs)


def against_scipy(count):
    inputs = [
        dict(zip("ivs", entries(np.random.default_rng(n), count), strict=True)) for n in range(4)
    ]
    model, reference, _ = compiled(OPERATORS["SparseTensorDenseMatMul"], inputs[0])
    check(model, reference, inputs[0])

    def scipy_product(x):
        return scipy.sparse.csr_array((x["v"], x["i"].T), tuple(x["s"])) @ KERNEL

    engines = {"ours": model, "scipy": scipy_product}
    yield row("SparseTensorDenseMatMul", count, engines, inputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="operator names")
    chosen = parser.parse_args().only
    header = ["operator", "entries", "tvm-sparse"]
    print_table(
        "The other operators",
        [*header, "TensorFlow", "speed-up"],
        against_tensorflow(chosen or OPERATORS, 100_000),
    )
    if not chosen:
        print_table("Beside SciPy", [*header, "SciPy", "speed-up"], against_scipy(1_000_000))
