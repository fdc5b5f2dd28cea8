"""Times the lookup alone beside PyTorch's EmbeddingBag, and the matmul beside NumPy's BLAS."""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from bench_support import Peer, print_table
from workloads import bags, sp_spec

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools import timing

SECONDS = 0.2


def lookup_rows():
    for rows, width in [(1_000_000, 64), (5_000_000, 16), (1_000_000, 128)]:
        table = np.random.default_rng(0).standard_normal((rows, width), np.float32)
        variable = tf.Variable(table)
        for combiner in ("sum", "mean"):
            lookup = functools.partial(
                tf.nn.safe_embedding_lookup_sparse, variable, combiner=combiner
            )
            serve = tf.function(lambda ids, lookup=lookup: {"y": lookup(ids)})
            model = tse.compile(serve.get_concrete_function(sp_spec()))
            with tempfile.TemporaryDirectory() as folder:
                np.save(Path(folder, combiner), table)
                with Peer("PyTorch", Path(folder, f"{combiner}.npy"), folder) as peer:
                    for batch in (512, 8192):
                        yield [
                            f"{rows:,} x {width}",
                            combiner,
                            str(batch),
                            *time_lookup(model, peer, rows, batch),
                        ]


def time_lookup(model, peer, rows, batch):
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
    blocks = {"ours": functools.partial(timing.time_block, model, inputs, SECONDS)}
    if block := peer.block(offsets, model(inputs[0]), SECONDS):
        blocks["peer"] = block
    times = timing.time_in_turns(blocks)
    compared = (
        [timing.show(times["peer"]), f"{times['peer'] / times['ours']:.1f}x"]
        if block
        else ["-", "-"]
    )
    return [timing.show(times["ours"]), *compared]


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
    "lookup": (["table", "combiner", "bags", "tvm-sparse", "PyTorch", "speed-up"], lookup_rows),
    "matmul": (
        ["rows x depth x units", "tvm-sparse", "NumPy", "our GFLOPS", "speed-up"],
        matmul_rows,
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=" or ".join(TABLES))
    for name in parser.parse_args().only or TABLES:
        print_table(TABLES[name][0], TABLES[name][1]())
