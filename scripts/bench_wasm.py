"""Times wasm artefacts in Node, beside our native code on one thread and TensorFlow.js.

`make peers` installs TensorFlow.js and its converter.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from bench_models import exported, names_in
from bench_support import check, print_table

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.any_rank import plain_inputs
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

PEER = Path(__file__).parents[1] / ".venv-tfjs"
BATCHES = 1, 128
WORKLOADS = ["plain_lookup", "safe_mean", "dlrm", "gcn", "lstm"]
# Its imports of these two fail on protobuf's version, and it does not need them.
CONVERT = """
import sys
from unittest import mock
sys.modules["tensorflow_decision_forests"] = sys.modules["tensorflow_hub"] = mock.MagicMock()
from tensorflowjs.converters.tf_saved_model_conversion_v2 import convert_tf_saved_model
convert_tf_saved_model(*sys.argv[1:])
"""


def converted(path, folder):
    command = [PEER / "bin/python", "-c", CONVERT, path, folder]
    works = PEER.exists() and subprocess.run(command, capture_output=True).returncode == 0
    return str(folder) if works else None


def as_json(array):
    values = array.ravel().tolist()
    values = [x.decode("latin-1") for x in values] if array.dtype == object else values
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values}


def rows(name, folder, ratios):
    path, make_inputs = exported(name, folder)
    mod = tse.from_tensorflow(path)
    model, native = tse.compile(mod, "wasm"), tse.compile(mod, threads=1)
    model.save(folder / "wasm")
    reference = reference_model(path, model.signature)
    batches = [
        [plain_inputs(model.signature, make_inputs(size, seed)) for seed in range(4)]
        for size in BATCHES
    ]
    for inputs in batches:
        check(model, reference, inputs[0])
    job = {
        "folder": str(folder / "wasm"),
        "tfjs": converted(path, folder / "tfjs"),
        "packages": str(PEER),
        "batches": [[{k: as_json(x) for k, x in each.items()} for each in xs] for xs in batches],
    }
    (folder / "job.json").write_text(json.dumps(job))
    command = ["node", Path(__file__).with_name("time_wasm.mjs"), folder / "job.json"]
    report = json.loads(subprocess.check_output(command).splitlines()[-1])
    sizes = len(model._artefact.library), sum(x.nbytes for x in model._artefact.weights)
    for size, inputs, times in zip(BATCHES, batches, report["times"], strict=True):
        ours, own = times["typed"], statistics.median(timing.time_block(native, inputs, 0.3))
        peers = [times.get(backend) for backend in ("wasm", "cpu")]
        ratios["native"].append(ours / own)
        ratios["peer"] += [min(filter(None, peers)) / ours] if any(peers) else []
        yield [
            *(name, str(size), *map(timing.show, (ours, times["nested"], own))),
            f"{ours / own:.1f}x",
            *(timing.show(seconds) if seconds else "-" for seconds in peers),
            f"{ratios['peer'][-1]:.1f}x" if any(peers) else "-",
            *(f"{count / 1024:,.0f}" if size == 1 else "" for count in sizes),
            f"{report['ready'] * 1e3:.0f} ms" if size == 1 else "",
        ]


def main():
    ratios = {"native": [], "peer": []}

    def all_rows():
        for name in sys.argv[1:] or [*WORKLOADS, *names_in("zoo")]:
            with tempfile.TemporaryDirectory() as folder:
                yield from rows(name, Path(folder), ratios)

    def summary():
        native, peer = (np.exp(np.mean(np.log(x or [np.nan]))) for x in ratios.values())
        return (
            f"Geometric means: {native:.1f}x the native time, and {peer:.1f}x as fast as "
            f"TensorFlow.js in the {len(ratios['peer'])} cells that it runs."
        )

    header = "model, batch, typed arrays, nested arrays, native, of native, TensorFlow.js on wasm, "
    header += "on JavaScript, speed-up, module KiB, weights KiB, first result"
    print_table("WebAssembly", header.split(", "), all_rows(), summary)


if __name__ == "__main__":
    main()
