"""Times compiling wide and long models at two sizes, from nothing and after retraining."""

import argparse
import os
import tempfile
import time

import tensorflow as tf
import wide_models
from bench_support import print_table
from workloads import Model, floats, saver

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import cache


def columns(count):
    widths = wide_models.cycle([4, 7, 8, 10, 16, 24, 33, 48], count)
    return wide_models.ranker(wide_models.spread(count, 200_000 * 80 // count), widths)


def dense_model(function):
    return Model(
        saver(lambda x: {"y": function(x)}, [tf.TensorSpec([None, 64])]),
        lambda rng, batch: {"x": floats(rng, batch, 64)},
    )


def scalar_features(count):
    def feature(x, i):
        value = tf.math.log1p(tf.abs(x[:, i % 64 : i % 64 + 1]))
        return tf.clip_by_value((value - i * 0.01) / (1 + i * 0.01), -3.0, 3.0)

    return dense_model(lambda x: tf.concat([feature(x, i) for i in range(count)], 1))


def where_chain(count):
    def chain(x):
        for i in range(count):
            x = tf.where(x > i * 0.01, x, -x)
        return x

    return dense_model(chain)


MODELS = {
    "sparse columns": (columns, [80, 300]),
    "scalar features": (scalar_features, [150, 600]),
    "chained `where`": (where_chain, [1250, 5000]),
}


def seconds_to_compile(path):
    start = time.perf_counter()
    tse.compile(path)
    return f"{time.perf_counter() - start:.1f} s"


def rows(words):
    for name, (make, sizes) in MODELS.items():
        for size in sizes if any(word in name for word in words) else ():
            with tempfile.TemporaryDirectory() as folder:
                os.environ[cache.FOLDER_VARIABLE] = f"{folder}/cache"
                make(size).export(path := f"{folder}/saved")
                yield [f"{size:,} {name}", seconds_to_compile(path), seconds_to_compile(path)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words of the models' names")
    print_table(
        "Compiling", ["model", "empty cache", "again"], rows(parser.parse_args().only or [""])
    )
