"""Times whole models beside TensorFlow's cheapest call, TFLite Flex, ONNX Runtime and OpenVINO."""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import recorded_models
import sequence_models
import wide_models
import workloads
from bench_support import Peer, check, print_table
from chart import speedup_chart

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.inputs.records import read_records
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

PEERS = ["TFLite Flex", "ONNX Runtime", "OpenVINO"]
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
    if name in REAL_MODELS:
        path = Path(os.environ["TVM_SPARSE_MODEL_DIR"], name)
        return path, REAL_MODELS[name](path)
    path, case = recorded_models.read(next(x for x in recorded_models.folders() if x.name == name))
    return path, recorded_models.sampler(case)


def names_in(suite):
    if suite == "zoo":
        has_zoo = recorded_models.VARIABLE in os.environ
        return [folder.name for folder in recorded_models.folders("zoo")] if has_zoo else []
    if suite == "sequences":
        return list(sequence_models.MODELS)
    return [*MODELS, *(REAL_MODELS if "TVM_SPARSE_MODEL_DIR" in os.environ else ())]


#: The title and the batch sizes of each.
SUITES = {
    "zoo": ("Other people's models", [1, 32, 512]),
    "sequences": ("Text and recurrent models", [1, 32, 512]),
    "sparse": ("Sparse models", [1, 32, 512, 8192]),
}


def measure(name, batches, peers):
    with tempfile.TemporaryDirectory() as folder:
        path, make_inputs = exported(name, Path(folder))
        start = time.perf_counter()
        model = tse.compile(path)
        compile_seconds = time.perf_counter() - start
        reference = reference_model(path, model.signature)
        with ThreadPoolExecutor() as converters:
            list(converters.map(lambda peer: peer.open(path), peers.values()))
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


def best_peer(cell):
    return min((cell[peer] for peer in PEERS if peer in cell), default=None)


def row(cell, peers):
    ours, best = cell["tvm-sparse"], best_peer(cell)
    times = [
        timing.show(cell[k]) if k in cell else "-" for k in ["tvm-sparse", "TensorFlow", *peers]
    ]
    ratios = [f"{cell['TensorFlow'] / ours:.1f}x", f"{best / ours:.1f}x" if best else "-"]
    return [cell["model"], str(cell["batch"]), *times, *ratios[: 1 + bool(peers)]]


def summary(cells):
    def means(what, time_of):
        ratios = [(c["batch"], time / c["tvm-sparse"]) for c in cells if (time := time_of(c))]
        if not ratios:
            return []
        each = (
            f"{statistics.geometric_mean(r for own, r in ratios if own == n):.1f}x at batch {n}"
            for n in dict(ratios)
        )
        whole = statistics.geometric_mean(ratio for _, ratio in ratios)
        return [f"- Geometric mean against {what}: {whole:.1f}x; {', '.join(each)}."]

    compiling = ", ".join({f"{c['model']} {c['compile']:.0f} s": 0 for c in cells})
    lines = [*means("TensorFlow", lambda c: c["TensorFlow"]), *means("the best peer", best_peer)]
    return "\n".join([*lines, f"- Compiling: {compiling}."])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("only", nargs="*", help="model names")
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the cells here")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups in this SVG file")
    options = parser.parse_args()
    (title, batches), cells = SUITES[options.suite], []
    if not (names := options.only or names_in(options.suite)):
        return print(f"set {recorded_models.VARIABLE} to time the zoo")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        engines = [] if options.no_peers else PEERS
        peers = {engine: stack.enter_context(Peer(engine, folder)) for engine in engines}

        def rows():
            for name in names:
                for cell in measure(name, options.batches or batches, peers):
                    cells.append(cell)
                    yield row(cell, engines)

        header = ["model", "batch", "tvm-sparse", "TensorFlow", *engines, "vs TensorFlow"]
        print_table(
            title, header + ["vs best peer"] * bool(engines), rows(), lambda: summary(cells)
        )
    if options.chart:
        options.chart.write_text(speedup_chart(cells))
    if options.json:
        options.json.write_text(json.dumps(cells))


if __name__ == "__main__":
    main()
