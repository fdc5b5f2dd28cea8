"""Models from other people's libraries and bug reports, against TensorFlow's recorded answers."""

import os

import cuda_standin
import numpy as np
import pytest
from harness import needs_cuda, needs_node, tuned
from recorded_models import VARIABLE, arrays, folders, read, sampler

import tvm_sparse_ext as tse


def recorded_folders(within=""):
    if VARIABLE not in os.environ:
        reason = f"set {VARIABLE} to the folder of recorded models"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    assert folders(), f"{VARIABLE} holds no recorded model"
    return [pytest.param(folder, id=folder.name) for folder in folders(within)]


@pytest.mark.parametrize("folder", recorded_folders())
def test_recorded_answers(folder):
    path, case = read(folder)
    assert_recorded_answers(tse.compile(path, **case["options"]), case)


@needs_node
@pytest.mark.parametrize("folder", recorded_folders())
def test_recorded_answers_in_wasm(folder):
    path, case = read(folder)
    assert_recorded_answers(tse.compile(path, "wasm", **case["options"]), case)


@needs_cuda
@pytest.mark.parametrize("folder", recorded_folders("zoo"))
def test_the_zoo_on_cuda(folder):
    path, case = read(folder)
    model = tuned(path, "cuda", **case["options"])
    assert_recorded_answers(model, case)
    has_strings = any(
        x.dtype == "string" for x in (*model.signature.inputs, *model.signature.outputs)
    )
    if cuda_standin.is_active() and not has_strings:
        counts = cuda_standin.counts_of_a_call(model.model, sampler(case)(3, 0))
        assert (counts["allocations"], counts["waits"]) == (0, 1)


def assert_recorded_answers(model, case):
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
