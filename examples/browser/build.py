"""Builds a page that searches this project's manual in the browser: `python build.py FOLDER`."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import tvm_sparse_ext as tse

HERE = Path(__file__).resolve().parent


def sections():
    for page in sorted((HERE.parents[1] / "docs").glob("*.md")):
        first, *others = re.split(r"^## ", page.read_text("utf-8"), flags=re.MULTILINE)
        title = first.partition("\n")[0].removeprefix("# ")
        if page.stem != "benchmarks":
            yield title, first
            yield from ((f"{title}: {text.splitlines()[0]}", text) for text in others)


def words_of(texts):
    return tf.strings.split(tf.strings.regex_replace(tf.strings.lower(texts), "[^a-z0-9]+", " "))


def search_function():
    """Scores each section by the TF-IDF weights of a query's words."""
    titles, texts = zip(*sections(), strict=True)
    words = words_of(texts)
    vocabulary, ids = np.unique(words.flat_values.numpy(), return_inverse=True)
    counts = np.zeros([len(vocabulary) + 1, len(titles)])  # the last row is for unknown words
    np.add.at(counts, (ids, words.value_rowids().numpy()), 1)
    rarity = np.log((1 + len(titles)) / (1 + np.count_nonzero(counts, axis=1, keepdims=True)))
    weights = np.log1p(counts) * rarity
    weights = tf.constant(weights / np.linalg.norm(weights, axis=0), tf.float32)
    numbers = tf.lookup.KeyValueTensorInitializer(vocabulary, np.arange(len(vocabulary)))
    table = tf.lookup.StaticHashTable(numbers, len(vocabulary))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "query")])
    def search(query):
        ids = tf.ragged.map_flat_values(table.lookup, words_of(query))
        scores, best = tf.math.top_k(tf.reduce_sum(tf.gather(weights, ids), axis=1), 8)
        return {"scores": scores, "titles": tf.gather(titles, best)}

    return search


if __name__ == "__main__":
    folder, search = Path(sys.argv[1]), search_function()
    tse.compile(search.get_concrete_function(), "wasm").save(folder / "model")
    shutil.copy(HERE / "index.html", folder)
