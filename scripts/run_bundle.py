"""Checks and times the bundle that it lies in. It needs only NumPy, and uses PyTorch if it can.

To check for bad accesses: `compute-sanitizer python run_bundle.py --entries 0`.
"""

import argparse
import ctypes
import functools
import importlib.util
import json
import statistics
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "site"))
for library in HERE.glob("site/tvm/lib/libcudart*"):
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

import numpy as np

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.vm import tvm_runtime
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.comparison import compare


@functools.cache
def model(name):
    return tse.load(HERE / "models" / name)


def strings(marked):
    return np.array([x[:-1] for x in marked.ravel().tolist()], object).reshape(marked.shape)


def arrays(names):
    loaded = {key: np.load(HERE / "arrays" / f"{name}.npy") for key, name in names.items()}
    return {key: strings(x) if x.dtype.kind == "S" else x for key, x in loaded.items()}


def fault(check):
    try:
        outputs = model(check["model"])(arrays(check["inputs"]))
    except tse.InvalidInputError as error:
        return check["outputs"] is not None and f"raised {error}"
    if check["outputs"] is None:
        return "did not raise"
    verdicts = {name: compare(outputs[name], x) for name, x in arrays(check["outputs"]).items()}
    return "; ".join(
        f"{name} {detail}" for name, (matches, detail) in verdicts.items() if not matches
    )


def seconds(function):
    return statistics.median(timing.time_block(lambda _: function(), [None, None], 0.3))


def resident(name, inputs):
    """A call on inputs that are on the device already, but for sizes."""
    run = model(name)
    on_host = run._artefact.platform.host_inputs if run._artefact.kernels else inputs
    placed = {
        k: x if k in on_host else tvm_runtime.to_tensor(x, run._device) for k, x in inputs.items()
    }
    return functools.partial(run, placed)


def time_operators(entries, copy_rate):
    cells = np.cumsum(np.random.default_rng(0).integers(1, 16, entries))
    cells += cells // 448 * 64  # leaves every eighth row empty
    rows, columns = np.divmod(cells, 64)
    bags = rows[-1] + 1
    cases = {
        "reshape": {
            "i": np.stack([rows, *np.divmod(columns, 8)], 1),
            "s": np.array([bags, 8, 8]),
            "n": np.array([-1, 4]),
        },
        "fill": {
            "i": np.stack([rows, columns], 1),
            "v": np.ones(entries, "float32"),
            "s": np.array([bags, 64]),
        },
    }
    for name, inputs in cases.items():
        moved = sum(x.nbytes for x in [*inputs.values(), *model(name)(inputs).values()])
        taken = seconds(resident(name, inputs))
        share = f", {moved / taken / copy_rate:.0%} of a copy" if copy_rate else ""
        print(f"{name}: {timing.show(taken)}, {moved / taken / 1e9:.0f} GB/s{share}")


def time_lookups(torch, device, batch):
    rng, inputs, columns = np.random.default_rng(0), {}, []
    signature = model("lookups").signature
    tables = [spec for spec in signature.inputs if spec.dtype == "float32"]
    for spec, sparse in zip(tables, signature.composites, strict=True):
        lengths = rng.integers(1, 21, batch)
        indices = np.argwhere(np.arange(20) < lengths[:, None]).copy()
        table, ids = (
            rng.random(spec.shape, np.float32),
            rng.integers(spec.shape[0], size=len(indices)),
        )
        inputs |= {
            spec.name: table,
            **dict(zip(sparse.parts, (indices, ids, np.array([batch, 20])), strict=True)),
        }
        columns.append((ids, table, np.cumsum(lengths) - lengths))
    taken = seconds(resident("lookups", inputs))
    print(f"{len(columns)} lookups, batch {batch}: {timing.show(taken)}")
    if torch:
        columns = [[torch.from_numpy(x).to(device) for x in column] for column in columns]

        def per_column():
            pooled = torch.cat(
                [torch.nn.functional.embedding_bag(*c, mode="sum") for c in columns], 1
            )
            getattr(torch, device).synchronize()
            return pooled

        assert compare(model("lookups")(inputs)["y"], per_column().cpu().numpy())[0]
        print(f"  PyTorch, a call for each column: {timing.show(seconds(per_column))}")


def time_all(entries):
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    device, copy_rate = model("reshape")._artefact.platform.device, None
    if torch:
        source = torch.ones(entries * 20, dtype=torch.uint8, device=device)
        target = torch.empty_like(source)
        copy_rate = (
            2
            * source.numel()
            / seconds(lambda: (target.copy_(source), getattr(torch, device).synchronize()))
        )
        print(f"copy: {copy_rate / 1e9:.0f} GB/s")
    time_operators(entries, copy_rate)
    for batch in (512, 8192):
        time_lookups(torch, device, batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=50_000_000, help="to time with, or 0 not to")
    entries = parser.parse_args().entries
    checks = json.loads((HERE / "checks.json").read_text())
    faults = [f"FAILED {check['title']}: {why}" for check in checks if (why := fault(check))]
    print(
        *faults,
        f"{len(checks) - len(faults)} of {len(checks)} checks agree with TensorFlow",
        sep="\n",
    )
    if entries:
        time_all(entries)
    return int(bool(faults))


if __name__ == "__main__":
    status = main()
    model.cache_clear()  # a model that is open at exit would look like a leak to Valgrind
    sys.exit(status)
