"""Models from other people's libraries and bug reports, against TensorFlow's recorded answers."""

import os

import numpy as np
import pytest
from recorded_models import VARIABLE, arrays, folders, read

import tvm_sparse_ext as tse


def recorded_folders():
    if VARIABLE not in os.environ:
        reason = f"set {VARIABLE} to the folder of recorded models"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    assert folders(), f"{VARIABLE} holds no recorded model"
    return [pytest.param(folder, id=folder.name) for folder in folders()]


@pytest.mark.parametrize("folder", recorded_folders())
def test_recorded_answers(folder):
    path, case = read(folder)
    model = tse.compile(path, **case["options"])
    for feed in case["feeds"]:
        if feed["outputs"] is None:
            with pytest.raises(tse.InvalidInputError):
                model(arrays(feed["inputs"]))
            continue
        outputs = model(arrays(feed["inputs"]))
        for name, want in arrays(feed["outputs"]).items():
            got = np.asarray(outputs[name])
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            if want.dtype.kind == "f":
                tolerance = case["tolerance"]
                np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)
