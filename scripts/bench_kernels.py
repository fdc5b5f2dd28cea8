"""Times the lookup beside PyTorch's, retrieval beside TensorFlow's, and the matmul beside NumPy."""

import argparse
import functools
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tensorflow as tf
from bench_support import Peer, check, print_table
from workloads import bags, sp_spec

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

SECONDS = 0.2


BAG_PEERS = {"float32": "PyTorch", "int8": "PyTorch, 8 bits"}


def lookup_rows():
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        peers = {kind: stack.enter_context(Peer(x, folder)) for kind, x in BAG_PEERS.items()}
        for rows, width in [(2_000_000, 64), (8_000_000, 16), (1_000_000, 128)]:
            table = np.random.default_rng(0).random((rows, width), np.float32) - 0.5
            np.save(Path(folder, "sum"), table)
            lookup = functools.partial(
                tf.nn.safe_embedding_lookup_sparse, tf.Variable(table), combiner="sum"
            )
            serve = tf.function(lambda ids, lookup=lookup: {"y": lookup(ids)})
            mod = tse.from_tensorflow(serve.get_concrete_function(sp_spec()))
            models = {
                kind: tse.compile(mod, tables=kind) for kind in ("float32", "float16", "int8")
            }
            for peer in peers.values():
                peer.open(Path(folder, "sum.npy"))
            for batch in (512, 8192):
                yield [f"{rows:,} x {width}", str(batch), *time_lookup(models, peers, rows, batch)]


def time_lookup(models, peers, rows, batch):
    # Enough sets of ids that the rows they touch do not fit in any cache.
    sparse = [
        bags(np.random.default_rng(seed), batch, width=40, vocab=rows, empty=0)
        for seed in range(2**17 // batch)
    ]
    inputs = [
        {"ids": np.array(s.indices), "ids_1": np.array(s.values), "ids_2": np.array(s.dense_shape)}
        for s in sparse
    ]
    offsets = [
        {"ids_1": x["ids_1"], "offsets": np.searchsorted(x["ids"][:, 0], np.arange(batch))}
        for x in inputs
    ]
    blocks = {
        kind: functools.partial(timing.time_block, x, inputs, SECONDS) for kind, x in models.items()
    }
    exact = models["float32"](inputs[0])
    np.testing.assert_allclose(models["int8"](inputs[0])["y"], exact["y"], atol=0.05)
    for kind, peer in peers.items():
        if block := peer.block(offsets, exact, SECONDS, 1e-4 if kind == "float32" else 0.05):
            blocks[peer.engine] = block
    times = timing.time_in_turns(blocks)
    return [timing.show(times[x]) if x in times else "-" for x in [*models, *BAG_PEERS.values()]]


def retrieval_rows():
    rng = np.random.default_rng(0)
    for candidates, count in [(100_000, 10), (1_000_000, 100)]:
        items = rng.standard_normal((candidates, 32), np.float32)
        with tempfile.TemporaryDirectory() as folder:
            root = tf.Module()
            root.items = tf.Variable(items)

            def best(x, root=root, count=count):
                return {
                    "y": tf.math.top_k(tf.matmul(x, root.items, transpose_b=True), count).values
                }

            tf.saved_model.save(root, folder, tf.function(best, [tf.TensorSpec([None, 32])]))
            model = tse.compile(folder)
            reference = reference_model(folder, model.signature)
        for batch in (1, 32, 256):
            inputs = [{"x": rng.standard_normal((batch, 32), np.float32)} for _ in range(2)]
            check(model, reference, inputs[0])
            ours, theirs = timing.time_engines({"ours": model, "tf": reference}, inputs).values()
            cells = [f"{count} of {candidates:,} x 32", str(batch)]
            yield [*cells, timing.show(ours), timing.show(theirs), f"{theirs / ours:.1f}x"]


def matmul_rows():
    rng = np.random.default_rng(0)
    for depth, units in [(1024, 512), (512, 256), (77, 129)]:
        weights = rng.standard_normal((depth, units), np.float32)
        serve = tf.function(functools.partial(lambda b, a: a @ b, tf.constant(weights)))
        model = tse.compile(serve.get_concrete_function(tf.TensorSpec([None, depth])))
        for batch in (1, 32, 512, 8192):
            inputs = [{"a": rng.standard_normal((batch, depth), np.float32)} for _ in range(4)]
            np.testing.assert_allclose(
                model(inputs[0])["output_0"], inputs[0]["a"] @ weights, atol=1e-3
            )
            times = timing.time_engines(
                {"ours": model, "blas": lambda x, w=weights: x["a"] @ w}, inputs
            )
            rate = f"{2e-9 * batch * depth * units / times['ours']:.0f}"
            yield [
                f"{batch} x {depth} x {units}",
                *map(timing.show, times.values()),
                rate,
                f"{times['blas'] / times['ours']:.1f}x",
            ]


TABLES = {
    "lookup": (
        "The lookup alone",
        ["table", "bags", "float32", "float16", "int8", *BAG_PEERS.values()],
        lookup_rows,
    ),
    "retrieval": (
        "Retrieval",
        ["top", "queries", "tvm-sparse", "TensorFlow", "speed-up"],
        retrieval_rows,
    ),
    "matmul": (
        "The matmul alone",
        ["rows x depth x units", "tvm-sparse", "NumPy", "our GFLOPS", "speed-up"],
        matmul_rows,
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=" or ".join(TABLES))
    for name in parser.parse_args().only or TABLES:
        title, header, rows = TABLES[name]
        print_table(title, header, rows())
