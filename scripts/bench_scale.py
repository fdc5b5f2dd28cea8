"""Compiles and loads a 4 GB table and a vocabulary of 5M words, each step in its own process."""

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
from bench_support import print_table

import tvm_sparse_ext as tse

WIDTH, ROWS, WORDS = 64, 2**24, 5_000_000


def export(kind, folder):
    import tensorflow as tf

    root = tf.Module()
    if kind.startswith("table"):
        root.table = tf.Variable(tf.ones([ROWS, WIDTH]))
        spec = tf.SparseTensorSpec([None, None], tf.int64)
        serve = tf.function(lambda x: tf.nn.safe_embedding_lookup_sparse(root.table, x), [spec])
    else:
        with open(f"{folder}/words.txt", "w") as file:
            file.writelines(f"word number {n}\n" for n in range(WORDS))
        words = tf.lookup.TextFileInitializer(file.name, tf.string, -2, tf.int64, -1)
        root.table = tf.lookup.StaticHashTable(words, -1)
        serve = tf.function(lambda x: root.table[x], [tf.TensorSpec([None], tf.string)])
    tf.saved_model.save(root, f"{folder}/saved", serve)


def compile_and_save(kind, folder):
    tables = "int8" if "int8" in kind else "float32"
    tse.compile(f"{folder}/saved", tables=tables).save(f"{folder}/model.tvm")


def load_and_call(kind, folder, verify=True):
    given, expected = ([[ROWS - 1]], 1) if "table" in kind else (["word number 4321"], 4321)
    assert np.allclose(
        tse.load(f"{folder}/model.tvm", verify=verify)(x=given)["output_0"], expected, 0, 1e-5
    )


def load_unverified(kind, folder):
    load_and_call(kind, folder, verify=False)


def rows():
    for kind in ("table", "table as int8", "vocabulary"):
        with tempfile.TemporaryDirectory() as folder:
            printed = [
                subprocess.check_output([sys.executable, __file__, step, kind, folder], text=True)
                for step in ("export", "compile_and_save", "load_and_call", "load_unverified")
            ]
        yield [kind, *(line.strip() for line in printed[1:])]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        start = time.perf_counter()
        globals()[sys.argv[1]](*sys.argv[2:])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{time.perf_counter() - start:.2f} s, {peak:.1f} GiB")
    else:
        header = ["model", "compile and save: time, peak memory", "load and call"]
        print_table("Large models", [*header, "with `verify=False`"], rows())
