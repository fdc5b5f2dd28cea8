"""Times each core operator beside TensorFlow's cheapest call and a plain copy."""

import argparse

import numpy as np
import tensorflow as tf
from bench_support import check, print_table

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

SIZES = [100, 10_000, 1_000_000, 10_000_000]
WIDTH = 64


def spec(*shape, dtype=tf.int64):
    return tf.TensorSpec(shape, dtype)


def entries(rng, count, per_row=8):
    """Sorted, distinct indices, with about one row in seven empty."""
    rows = np.sort(rng.choice(count // per_row * 7 // 6 + 1, count // per_row + 1, replace=False))
    cells = np.sort(rng.choice(len(rows) * WIDTH, count, replace=False))
    indices = np.stack([rows[cells // WIDTH], cells % WIDTH], axis=1)
    return indices, rng.random(count, np.float32), np.array([rows[-1] + 2, WIDTH])


def reshape():
    def inputs(rng, count):
        indices, _, shape = entries(rng, count)
        indices = np.stack([indices[:, 0], indices[:, 1] // 8, indices[:, 1] % 8], axis=1)
        return {"i": indices, "s": np.array([shape[0], 8, 8]), "n": np.array([-1, 4])}

    def function(i, s, n):
        return tuple(tf.raw_ops.SparseReshape(input_indices=i, input_shape=s, new_shape=n))

    return function, [spec(None, 3), spec(3), spec(2)], inputs


def fill_empty_rows(shuffled):
    def inputs(rng, count):
        indices, values, shape = entries(rng, count)
        order = rng.permutation(count) if shuffled else np.arange(count)
        return {"i": indices[order], "v": values, "s": shape}

    def function(i, v, s):
        return tuple(
            tf.raw_ops.SparseFillEmptyRows(indices=i, values=v, dense_shape=s, default_value=0.0)
        )

    return function, [spec(None, 2), spec(None, dtype=tf.float32), spec(2)], inputs


def to_dense():
    def inputs(rng, count):
        return dict(zip("ivs", entries(rng, count), strict=True))

    def function(i, v, s):
        return tf.sparse.to_dense(tf.SparseTensor(i, v, s))

    return function, [spec(None, 2), spec(None, dtype=tf.float32), spec(2)], inputs


def set_diag_chain():
    def inputs(rng, count):
        side = min(int(count**0.5), 100)
        x = rng.standard_normal((count // side**2, side, side), np.float32)
        return {"x": x, "d": x[:, 0].copy()}

    def function(x, d):
        return tf.nn.relu(tf.linalg.set_diag(x * 2.0, d) + 0.5)

    return (
        function,
        [spec(None, None, None, dtype=tf.float32), spec(None, None, dtype=tf.float32)],
        inputs,
    )


OPERATORS = {
    "SparseReshape": reshape(),
    "SparseFillEmptyRows, sorted": fill_empty_rows(False),
    "SparseFillEmptyRows, shuffled": fill_empty_rows(True),
    "SparseToDense": to_dense(),
    "mul, set_diag, add, relu": set_diag_chain(),
}


def measure(name, sizes):
    function, specs, make_inputs = OPERATORS[name]
    concrete = tf.function(function).get_concrete_function(*specs)
    model = tse.compile(concrete)
    reference = reference_model(concrete, model.signature)
    for size in sizes:
        rng = np.random.default_rng(size)
        inputs = [make_inputs(rng, size) for _ in range(2 if size > 1e6 else 4)]
        outputs = check(model, reference, inputs[0])
        moved = sum(array.nbytes for array in [*inputs[0].values(), *outputs.values()])
        source, target = np.ones(moved // 2, np.uint8), np.ones(moved // 2, np.uint8)
        engines = {
            "ours": model,
            "tf": reference,
            "copy": lambda _, a=target, b=source: np.copyto(a, b),
        }
        times = timing.time_engines(engines, inputs)
        yield [
            name,
            f"{size:,}",
            *map(timing.show, times.values()),
            f"{times['tf'] / times['ours']:.1f}x",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of operator names")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    options = parser.parse_args()
    names = [name for name in OPERATORS if any(part in name for part in options.only or [""])]
    header = ["operator", "entries", "tvm-sparse", "TensorFlow", "copy", "speed-up"]
    print_table(
        "The core operators",
        header,
        (row for name in names for row in measure(name, options.sizes)),
    )


if __name__ == "__main__":
    main()
