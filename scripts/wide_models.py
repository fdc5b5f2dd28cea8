"""Ranking models with many sparse columns, beside those in `workloads`."""

import itertools

import numpy as np
import tensorflow as tf
from workloads import Model, bags, floats, saver, sp_spec


def weights(*shape, scale):
    rng = np.random.default_rng(shape)
    return tf.Variable(rng.standard_normal(shape, np.float32) * np.float32(scale))


def ranker(vocabularies, widths):
    """Mean-pooled columns and 13 dense features, into an MLP of 512, 256 and 128 units."""
    tables = [
        weights(rows, width, scale=0.3) for rows, width in zip(vocabularies, widths, strict=True)
    ]
    sizes = [13 + sum(widths), 512, 256, 128, 1]
    layers = [
        (weights(a, b, scale=a**-0.5), weights(b, scale=0.1)) for a, b in itertools.pairwise(sizes)
    ]
    names = [f"c{i:02}x" for i in range(len(tables))]

    def serve(dense, features):
        pooled = [
            tf.nn.safe_embedding_lookup_sparse(t, features[n])
            for t, n in zip(tables, names, strict=True)
        ]
        x = tf.concat([dense, *pooled], 1)
        for kernel, bias in layers[:-1]:
            x = tf.nn.relu(x @ kernel + bias)
        return {"ctr": tf.sigmoid(x @ layers[-1][0] + layers[-1][1])}

    def args(rng, batch):
        features = {
            n: bags(rng, batch, vocab=rows, low=-1)
            for n, rows in zip(names, vocabularies, strict=True)
        }
        return {"dense": floats(rng, batch, 13), "features": features}

    specs = [tf.TensorSpec([None, 13]), {name: sp_spec() for name in names}]
    model = Model(saver(serve, specs, tables, layers), args)
    model.flops_per_row = 2 * sum(a * b for a, b in itertools.pairwise(sizes))
    return model


def spread(columns, largest):
    """Vocabularies from 1,000 rows up, evenly on a log scale."""
    return np.geomspace(1000, largest, columns).astype(int).tolist()


def cycle(widths, columns):
    return [widths[i % len(widths)] for i in range(columns)]


MODELS = {
    "wide_1": lambda: ranker([5_000_000], [32]),
    "wide_26": lambda: ranker(spread(26, 1_000_000), cycle([4, 8, 13, 16, 32, 64, 128], 26)[::-1]),
    "wide_80": lambda: ranker(spread(80, 200_000), cycle([4, 7, 8, 10, 16, 24, 33, 48], 80)),
}
