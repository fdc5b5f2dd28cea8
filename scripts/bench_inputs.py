"""Times models with their inputs in each form that callers have."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse
from bench_models import exported
from bench_support import check, print_table

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

MODELS, BATCHES = ["safe_mean", "dlrm", "wide_deep"], [1, 512]
SECONDS = 0.05


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def other_width(array):
    others = {"int64": "int32", "float32": "float64", "object": "U"}
    return array.astype(others.get(array.dtype.name, array.dtype))


ARRAY_FORMS = {
    "clean arrays": lambda x: x,
    "read-only": read_only,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "Fortran order": np.asfortranarray,
    "every other element": lambda x: np.stack([x, x], -1)[..., 0],
    "int32, float64, NumPy text": other_width,
    "lists": np.ndarray.tolist,
}


def arrow_rows(indices, values, shape):
    splits = np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
    return pa.LargeListArray.from_arrays(splits, pa.array(values))


WHOLE_FORMS = {
    "sparse as lists of lists": lambda *parts: arrow_rows(*parts).to_pylist(),
    "sparse as Arrow lists": arrow_rows,
    "sparse as pandas lists": lambda *parts: arrow_rows(*parts).to_pandas(),
    "sparse as SciPy": lambda indices, values, shape: (
        scipy.sparse.csr_array((values, tuple(indices.T)), tuple(shape))
        if values.dtype != object
        else (indices, values, shape)
    ),
}


def forms(signature, flat):
    given = {name: {k: form(x) for k, x in flat.items()} for name, form in ARRAY_FORMS.items()}
    for name, form in WHOLE_FORMS.items():
        given[name] = dict(flat)
        for composite in signature.composites:
            given[name][composite.name] = form(*map(given[name].pop, composite.parts))
    return given


def measure(model, reference, flat):
    """The seconds for TensorFlow on clean arrays, and for each form."""
    blocks = {"TensorFlow, clean arrays": lambda: timing.time_block(reference, [flat], SECONDS)}
    for name, inputs in forms(model.signature, flat).items():
        check(lambda _, inputs=inputs: model(inputs), reference, flat)
        blocks[name] = lambda inputs=inputs: timing.time_block(model, [inputs], SECONDS)
    return timing.time_in_turns(blocks)


def columns():
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            path, make_inputs = exported(name, Path(folder))
            model = tse.compile(path)
            reference = reference_model(path, model.signature)
            for batch in BATCHES:
                flat = {k: np.array(x) for k, x in make_inputs(batch, 0).items()}
                yield f"{name}, {batch}", measure(model, reference, flat)


if __name__ == "__main__":
    cells = dict(columns())
    names = next(iter(cells.values()))
    print_table(
        "Each form of input",
        ["form", *cells],
        ([n, *(timing.show(c[n]) for c in cells.values())] for n in names),
    )
