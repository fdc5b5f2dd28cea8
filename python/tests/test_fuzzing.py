"""Seeded fuzzing of model files."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf
from harness import to_tflite, trace

import tvm_sparse_ext as tse

SPECS = ([None, 2], "int64"), ([None], "float32"), ([2], "int64")


def victim(indices, values, shape):
    sparse = tf.sparse.fill_empty_rows(tf.SparseTensor(indices, values, shape), 1.0)[0]
    dense = tf.sparse.to_dense(tf.sparse.reshape(sparse, [-1, 2]))
    picked = tf.gather(dense, tf.where(dense[:, 0] > 0)[:, 0])
    return tf.nn.relu(tf.concat([picked, picked * 2], 1) @ tf.ones([4, 3]))


@functools.cache
def files():
    function = trace(victim, *SPECS)
    return {
        ".pb": function.graph.as_graph_def().SerializeToString(deterministic=True),
        ".tflite": to_tflite(function),
    }


def with_changed_bytes(rng, data):
    data = bytearray(data)
    for place in rng.integers(len(data), size=rng.integers(1, 4)):
        data[place] = rng.choice([0, 1, 2, 255, data[place] ^ 1, rng.integers(256)])
    return data


def with_changed_node(rng, data):
    graph = tf.compat.v1.GraphDef.FromString(data)
    node, other = (graph.node[i] for i in rng.integers(len(graph.node), size=2))
    change = rng.integers(4)
    if change == 0:
        node.op = other.op
    elif change == 1 and node.input:
        node.input[rng.integers(len(node.input))] = f"{other.name}:{rng.integers(2)}"
    elif change == 2 and node.attr and other.attr:
        own, theirs = (rng.choice(sorted(x.attr)) for x in (node, other))
        node.attr[own].CopyFrom(other.attr[theirs])
    else:
        del node.input[-1:]
    return graph.SerializeToString()


@pytest.mark.parametrize(
    ("suffix", "mutate"),
    [(".pb", with_changed_bytes), (".pb", with_changed_node), (".tflite", with_changed_bytes)],
)
def test_a_damaged_file_gives_a_result_or_an_error(tmp_path, suffix, mutate):
    path, imported = tmp_path / f"model{suffix}", []
    # Few GraphDefs survive a changed byte, since a damaged attribute's name is refused too.
    seeds = 1600 if (suffix, mutate) == (".pb", with_changed_bytes) else 400
    for seed in range(seeds):
        print("seed", seed)
        path.write_bytes(mutate(np.random.default_rng(seed), files()[suffix]))
        with contextlib.suppress(tse.Error):
            imported.append(tse.api.import_model(path))
    assert 10 < len(imported) < seeds - 10
    for mod in imported[:4]:
        with contextlib.suppress(tse.Error):
            model = tse.compile(mod)
            inputs = [[0, 1]], [2.0], [2, 2]
            model({spec.name: x for spec, x in zip(model.signature.inputs, inputs, strict=False)})
