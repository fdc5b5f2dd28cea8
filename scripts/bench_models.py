"""Times whole models beside TensorFlow's cheapest call, TFLite Flex and ONNX Runtime."""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import sequence_models
import wide_models
import workloads
from bench_support import Peer, check, print_table
from chart import speedup_chart

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.inputs.records import read_records
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

BATCHES = [1, 32, 512, 8192]
PEERS = ["TFLite Flex", "ONNX Runtime"]
WORKLOADS = """safe_mean safe_weighted safe_rank3 plain_lookup sharded dlrm keras_sparse gcn gat
ragged_text ctc_roundtrip contrastive_diag wide_deep keras_prep tf_example""".split()
MODELS = {**{name: workloads.MODELS[name] for name in WORKLOADS}, **wide_models.MODELS}
SECONDS = 0.15


def sparrow_inputs(folder):
    ids = np.loadtxt(folder / "inputs.csv", np.int32, delimiter=",", skiprows=1)

    def inputs(batch, seed):
        rows = ids[np.random.default_rng(seed).integers(len(ids), size=batch)]
        return {"movieId": rows[:, 0].copy(), "userId": rows[:, 1].copy()}

    return inputs


def taxi_inputs(folder):
    records = np.array(read_records(folder / "eval.tfrecord.gz"), object)
    return lambda batch, seed: {"inputs": np.random.default_rng(seed).choice(records, batch)}


REAL_MODELS = {"sparrow-neuralcf": sparrow_inputs, "tfx-taxi-widedeep": taxi_inputs}


def exported(name, folder):
    """The SavedModel's path, and a function from a batch size and a seed to inputs."""
    if make := (MODELS | sequence_models.MODELS).get(name):
        model = make()
        model.export(str(folder / name))
        return folder / name, model.inputs
    path = Path(os.environ["TVM_SPARSE_MODEL_DIR"], name)
    (folder / name).symlink_to(path.resolve())
    return folder / name, REAL_MODELS[name](path)


def measure(name, batches, peer_names):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path, make_inputs = exported(name, Path(folder))
        start = time.perf_counter()
        model = tse.compile(path)
        compile_seconds = time.perf_counter() - start
        reference = reference_model(path, model.signature)
        peers = {peer: stack.enter_context(Peer(peer, path, folder)) for peer in peer_names}
        for batch in batches:
            count = 16 if batch <= 512 else 4
            inputs = [
                {k: np.array(v) for k, v in make_inputs(batch, seed).items()}
                for seed in range(count)
            ]
            expected = check(model, reference, inputs[0])
            engines = {"tvm-sparse": model, "TensorFlow": reference}
            blocks = {
                k: functools.partial(timing.time_block, f, inputs, SECONDS)
                for k, f in engines.items()
            }
            blocks |= {
                k: b for k, peer in peers.items() if (b := peer.block(inputs, expected, SECONDS))
            }
            yield {
                "model": name,
                "batch": batch,
                "compile": compile_seconds,
                **timing.time_in_turns(blocks),
            }


def row(cell):
    ours, peers = cell["tvm-sparse"], [cell[peer] for peer in PEERS if peer in cell]
    times = [
        timing.show(cell[k]) if k in cell else "-" for k in ["tvm-sparse", "TensorFlow", *PEERS]
    ]
    ratios = [f"{cell['TensorFlow'] / ours:.1f}x", f"{min(peers) / ours:.1f}x" if peers else "-"]
    return [cell["model"], str(cell["batch"]), *times, *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="model names")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--sequences", action="store_true", help="the text and recurrent models")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the cells here")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups in this SVG file")
    options = parser.parse_args()
    real = list(REAL_MODELS) if "TVM_SPARSE_MODEL_DIR" in os.environ else []
    cells = []

    def rows():
        for name in options.only or (
            sequence_models.MODELS if options.sequences else [*MODELS, *real]
        ):
            for cell in measure(name, options.batches, [] if options.no_peers else PEERS):
                cells.append(cell)
                yield row(cell)

    print_table(
        ["model", "batch", "tvm-sparse", "TensorFlow", *PEERS, "vs TensorFlow", "vs best peer"],
        rows(),
    )
    mean = statistics.geometric_mean(cell["TensorFlow"] / cell["tvm-sparse"] for cell in cells)
    print(f"\nGeometric mean against TensorFlow: {mean:.1f}x")
    print("Compile time:", ", ".join({f"{c['model']} {c['compile']:.0f} s": 0 for c in cells}))
    if options.chart:
        options.chart.write_text(speedup_chart(cells))
    if options.json:
        options.json.write_text(json.dumps(cells))


if __name__ == "__main__":
    main()
