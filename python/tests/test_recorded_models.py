"""Models from other people's libraries and bug reports, against TensorFlow's recorded answers.

Each is a folder with `model/` or `model.tflite`, and `feeds.json.gz`. In that, null outputs mean
that the inputs must be refused, and strings are Latin-1, a character for each byte.
"""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

import tvm_sparse_ext as tse


def recorded_folders():
    if "TVM_SPARSE_CASES_DIR" not in os.environ:
        reason = "set TVM_SPARSE_CASES_DIR to the folder of recorded models"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    files = sorted(Path(os.environ["TVM_SPARSE_CASES_DIR"]).rglob("feeds.json.gz"))
    assert files, "TVM_SPARSE_CASES_DIR holds no recorded model"
    return [pytest.param(file.parent, id=file.parent.name) for file in files]


def array(dtype, shape, values):
    values = [x.encode("latin-1") for x in values] if dtype == "object" else values
    return np.array(values, dtype).reshape(shape)


@pytest.mark.parametrize("folder", recorded_folders())
def test_recorded_answers(folder):
    case = json.loads(gzip.decompress((folder / "feeds.json.gz").read_bytes()))
    model = tse.compile(next(folder.glob("model*")), **case["options"])
    for feed in case["feeds"]:
        inputs = {name: array(**tensor) for name, tensor in feed["inputs"].items()}
        if feed["outputs"] is None:
            with pytest.raises(tse.InvalidInputError):
                model(inputs)
            continue
        outputs = model(inputs)
        for name, tensor in feed["outputs"].items():
            got, want = np.asarray(outputs[name]), array(**tensor)
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            if want.dtype.kind == "f":
                tolerance = case["tolerance"]
                np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)
