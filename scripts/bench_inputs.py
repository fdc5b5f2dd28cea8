"""Times one sparse lookup with its input in each form that callers have."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse
from bench_interfaces import BATCHES
from bench_models import exported
from bench_support import check, print_table

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model


def forms(flat):
    indices, values, shape = (flat[key] for key in ("ids", "ids_1", "ids_2"))
    splits = np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
    column = pa.LargeListArray.from_arrays(splits, values)
    return {
        "flat arrays": flat,
        "Arrow lists": {"ids": column},
        "SciPy": {"ids": scipy.sparse.csr_array((values, indices[:, 1], splits), tuple(shape))},
        "lists": {"ids": column.to_pylist()},
        "pandas": {"ids": column.to_pandas()},
    }


def measure(model, reference, flat):
    """The seconds for TensorFlow on flat arrays, and for each form."""
    engines = {"TensorFlow": reference}
    for name, inputs in forms(flat).items():
        engines[name] = lambda _, inputs=inputs: model(inputs)
        check(engines[name], reference, flat)
    return timing.time_engines(engines, [flat])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path, make_inputs = exported("safe_mean", Path(folder))
        model = tse.compile(path)
        reference = reference_model(path, model.signature)
        cells = {
            batch: measure(
                model, reference, {k: np.array(x) for k, x in make_inputs(batch, 0).items()}
            )
            for batch in BATCHES
        }
    rows = ([str(batch), *map(timing.show, times.values())] for batch, times in cells.items())
    print_table(["batch", *cells[BATCHES[0]]], rows)
