"""Checks and times the bundle that it lies in. It needs only NumPy, and compares with PyTorch
where that is installed.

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

torch = importlib.util.find_spec("torch") and importlib.import_module("torch")


@functools.lru_cache(8)
def model(name):
    return tse.load(HERE / "models" / name)


def strings(marked):
    return np.array([x[:-1] for x in marked.ravel().tolist()], object).reshape(marked.shape)


def arrays(names):
    loaded = {key: np.load(HERE / "arrays" / f"{name}.npy") for key, name in names.items()}
    return {key: strings(x) if x.dtype.kind == "S" else x for key, x in loaded.items()}


def is_on_gpu(name):
    return model(name)._artefact.platform.device == "cuda"


def has_torch(name):
    return bool(torch) and (not is_on_gpu(name) or torch.cuda.is_available())


def resident(name, inputs):
    """The inputs with their numbers on the model's device, by PyTorch where that can."""

    def placed(array):
        if not is_on_gpu(name) or array.dtype == object:
            return array
        if has_torch(name) and array.dtype.name in ("float32", "int64") and array.ndim:
            return torch.from_numpy(array).cuda()
        return tvm_runtime.to_tensor(array, tvm_runtime.cuda_device(0))

    return {key: placed(array) for key, array in inputs.items()}


def on_host(output):
    if isinstance(output, np.ndarray):
        return output
    tvm_runtime.load_cuda_runtime()
    return tvm_runtime.to_array(output)


def fault(check, is_resident):
    inputs = arrays(check["inputs"])
    try:
        outputs = model(check["model"])(resident(check["model"], inputs) if is_resident else inputs)
    except tse.InvalidInputError as error:
        return check["outputs"] is not None and f"raised {error}"
    except tse.Error as error:
        return f"failed: {error}"
    if check["outputs"] is None:
        return "did not raise"
    expected = arrays(check["outputs"])
    verdicts = {name: compare(on_host(outputs[name]), x) for name, x in expected.items()}
    return "; ".join(
        f"{name} {detail}" for name, (matches, detail) in verdicts.items() if not matches
    )


def faults_of(check):
    can_move = is_on_gpu(check["model"]) and not model(check["model"]).signature.shaped_like
    return fault(check, False) or (can_move and fault(check, True))


def seconds(function):
    for _ in range(3):  # a model's memory settles in its first calls
        function()
    return statistics.median(timing.time_block(lambda _: function(), [None, None], 0.3))


def report(title, name, inputs, sizes, peer):
    """Times a model, and then `peer`, which gives a function that does the same in PyTorch."""
    given = resident(name, inputs) | sizes
    taken = seconds(lambda: model(name)(given))
    print(f"{title}: {timing.show(taken)}")
    if has_torch(name):
        device = "cuda" if is_on_gpu(name) else "cpu"
        run = peer(lambda array: torch.from_numpy(array).to(device))
        with torch.inference_mode():
            theirs = seconds(lambda: (run(), getattr(torch, device).synchronize()))
            detail = compare(on_host(model(name)(given)["y"]), run().cpu().numpy())[1]
        print(f"  PyTorch: {timing.show(theirs)}, {theirs / taken:.2f} times as long; {detail}")


def columns_of(name, batch):
    """The inputs of a model's lookups, their sizes, and the same as `embedding_bag` takes them."""
    rng, signature = np.random.default_rng(0), model(name).signature
    tables = [spec for spec in signature.inputs if spec.name.startswith("table")]
    inputs, sizes, columns = {}, {}, []
    for spec, sparse in zip(tables, signature.composites, strict=True):
        lengths = rng.integers(1, 21, batch)
        indices = np.argwhere(np.arange(20) < lengths[:, None]).copy()
        table = (rng.random(spec.shape, np.float32) - 0.5) / 8
        ids = rng.integers(spec.shape[0], size=len(indices))
        inputs |= {spec.name: table, sparse.parts[0]: indices, sparse.parts[1]: ids}
        sizes[sparse.parts[2]] = np.array([batch, 20])
        columns.append((ids, table, np.cumsum(lengths) - lengths))
    return inputs, sizes, columns


def time_lookup(batch):
    inputs, sizes, [column] = columns_of("lookup", batch)

    def peer(place):
        return functools.partial(torch.nn.functional.embedding_bag, *map(place, column), mode="sum")

    report(f"one large table, batch {batch}", "lookup", inputs, sizes, peer)


def time_dlrm(batch):
    inputs, sizes, columns = columns_of("dlrm", batch)
    inputs["dense"] = np.random.default_rng(0).random([batch, 13], np.float32)

    def peer(place):
        weights = list(map(place, np.load(HERE / "dlrm.npz").values()))
        layers = list(zip(weights[::2], weights[1::2], strict=True))
        placed, dense = [list(map(place, column)) for column in columns], place(inputs["dense"])
        pairs = place(np.flatnonzero(np.tri(len(columns) + 1, k=-1)))

        def run(x=dense):
            for kernel, bias in layers[:3]:
                x = torch.addmm(bias, x, kernel).relu_()
            bags = (torch.nn.functional.embedding_bag(*column, mode="sum") for column in placed)
            z = torch.stack([x, *bags], 1)
            x = torch.cat([x, torch.bmm(z, z.mT).flatten(1)[:, pairs]], 1)
            for kernel, bias in layers[3:-1]:
                x = torch.addmm(bias, x, kernel).relu_()
            return torch.addmm(layers[-1][1], x, layers[-1][0]).sigmoid_()

        return run

    report(f"DLRM of {len(columns)} columns, batch {batch}", "dlrm", inputs, sizes, peer)


def time_operators(entries):
    cells = np.cumsum(np.random.default_rng(0).integers(1, 16, entries))
    cells += cells // 448 * 64  # leaves every eighth row empty
    rows, columns = np.divmod(cells, 64)
    bags = rows[-1] + 1
    cases = {
        "reshape": (
            {"i": np.stack([rows, *np.divmod(columns, 8)], 1)},
            {"s": np.array([bags, 8, 8]), "n": np.array([-1, 4])},
        ),
        "fill": (
            {"i": np.stack([rows, columns], 1), "v": np.ones(entries, "float32")},
            {"s": np.array([bags, 64])},
        ),
    }
    for name, (inputs, sizes) in cases.items():
        moved = sum(x.nbytes for x in [*inputs.values(), *model(name)(inputs | sizes).values()])
        taken = seconds(functools.partial(model(name), resident(name, inputs) | sizes))
        print(f"{name}: {timing.show(taken)}, {moved / taken / 1e9:.0f} GB/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=50_000_000, help="to time with, or 0 not to")
    parser.add_argument("--batches", type=int, nargs="+", default=[512, 8192])
    options = parser.parse_args()
    checks = json.loads((HERE / "checks.json").read_text())
    faults = [f"FAILED {check['title']}: {why}" for check in checks if (why := faults_of(check))]
    print(
        *faults,
        f"{len(checks) - len(faults)} of {len(checks)} checks agree with TensorFlow",
        sep="\n",
        flush=True,
    )
    if options.entries:
        time_operators(options.entries)
        for batch in options.batches:
            time_lookup(batch)
            time_dlrm(batch)
    return int(bool(faults))


if __name__ == "__main__":
    status = main()
    model.cache_clear()  # a model that is open at exit would look like a leak to Valgrind
    sys.exit(status)
