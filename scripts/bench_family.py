"""Times the rest of the operators alone beside TensorFlow, and sparse matmul beside SciPy."""

import argparse

import numpy as np
import scipy.sparse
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
        "squares": rng.random((count // 100, 10, 10), np.float32),
    }


def coo(i, v, s):
    return tf.SparseTensor(i, v, s)


def ragged(v, splits):
    return tf.RaggedTensor.from_row_splits(v, splits, validate=False)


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
        [*header, "TensorFlow", "speed-up"], against_tensorflow(chosen or OPERATORS, 100_000)
    )
    if not chosen:
        print_table([*header, "SciPy", "speed-up"], against_scipy(1_000_000))
