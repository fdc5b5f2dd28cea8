"""Whole models: the workloads, and model files that other people made."""

import numpy as np
import pytest
from harness import TARGETS, assert_close, assert_outputs, operators_in, stock, to_tflite, tuned

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import pipeline, targets
from tvm_sparse_ext.tools import inspection
from tvm_sparse_ext.tools.reference import reference_model

WORKLOADS = """safe_mean safe_weighted safe_rank3 plain_lookup dlrm keras_sparse sharded gcn gat
ragged_text ctc_roundtrip contrastive_diag wide_deep keras_prep tf_example""".split()
AS_TFLITE = [
    name for name in WORKLOADS if name not in ("gcn", "gat", "ctc_roundtrip", *WORKLOADS[-3:])
]


def assert_workload_matches(run, signature, folder, workload):
    reference = reference_model(folder, signature)
    for batch in (1, 7, 600):
        inputs = workload.inputs(batch, seed=batch)
        assert_outputs(run(inputs), reference(inputs))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(exported, name, target):
    folder, workload = exported(name)
    model = tuned(folder, target)
    assert_workload_matches(model, model.signature, folder, workload)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_under_stock_build(exported, name):
    folder, workload = exported(name)
    mod = tse.from_tensorflow(folder)
    assert_workload_matches(stock(mod), tse.api.signature_of(mod), folder, workload)


@pytest.mark.parametrize("name", AS_TFLITE)
def test_workload_as_flex_tflite(exported, name):
    folder, workload = exported(name)
    model = tse.compile(to_tflite(folder))
    assert_workload_matches(model, model.signature, folder, workload)


def test_shape_arithmetic_costs_no_kernels(exported):
    operators = operators_in(tse.from_tensorflow(exported("safe_rank3")[0]))
    assert not {"from_scalars", "concat", "astype"}.intersection(operators)


def test_sparrow_neuralcf(model_dir, tmp_path):
    folder = model_dir / "sparrow-neuralcf"
    mod = tse.from_tensorflow(folder)
    with targets.host_target():
        assert "nonzero" not in operators_in(pipeline.optimize()(mod))
    tse.compile(mod).save(tmp_path / "model.tvm")
    model = tse.load(tmp_path / "model.tvm")
    reference = reference_model(folder, model.signature)
    movies, users = np.loadtxt(folder / "inputs.csv", np.int32, delimiter=",", skiprows=1).T
    for rows in (1, 1000):
        inputs = {"movieId": movies[:rows], "userId": users[:rows]}
        assert_outputs(model(inputs), reference({k: v.copy() for k, v in inputs.items()}))
    with pytest.raises(tse.InvalidInputError, match="movieId"):
        model(movieId=[1001], userId=[1])
    with pytest.raises(tse.InvalidInputError, match="userId"):
        model(movieId=[1], userId=[-2])


@pytest.mark.parametrize("file", ["frozen_model.pb", "frozen_graph.pbtxt"])
def test_dl4j_matrix_set_diag(model_dir, file):
    folders = sorted((model_dir / "dl4j-matrix-set-diag").glob("rank*"))
    assert len(folders) == 6
    for folder in folders:
        shape = np.loadtxt(folder / "set_diag.prediction.shape", int, delimiter=",")
        expected = np.loadtxt(folder / "set_diag.prediction.csv", np.float32).reshape(shape)
        assert_close(tse.compile(folder / file)()["set_diag"], expected)


@pytest.mark.parametrize(
    ("path", "inputs"),
    [
        ("half-plus-two-tf1", {"x": np.float32([[1], [-4]])}),
        ("half-plus-two-tf2", {"x": np.float32([3])}),
        ("half-plus-two-tflite/model.tflite", {"tflite_input": np.float32([[3]])}),
        (
            "mindspore-sparse-to-dense-tflite/sparse_to_dense.tflite",
            {"input1": np.int32([[0, 1], [4, 4], [2, 0], [0, 1], [3, 2]])},
        ),
    ],
)
def test_small_public_models(model_dir, path, inputs):
    model = tse.compile(model_dir / path)
    assert_outputs(model(inputs), reference_model(model_dir / path, model.signature)(inputs))


def test_gp_jitter_is_refused_whole(exported):
    with pytest.raises(
        tse.UnsupportedOpError, match=r"(?s)Cholesky \(1x\).*MatrixTriangularSolve \(2x\)"
    ):
        tse.compile(exported("gp_jitter")[0])


@pytest.mark.parametrize(
    ("name", "lookups"), [("sharded", 1), ("gcn", 2), ("gat", 2), ("ragged_text", 2)]
)
def test_gathers_fuse_with_their_reductions(exported, name, lookups):
    lines = inspection.describe_kernels(
        tse.from_tensorflow(exported(name)[0]), targets.host_target()
    )
    assert len(lines["fused lookups"]) == lookups and not lines["not fused"]
    assert not any(
        line.startswith(("unique", "fill_rows", "group_labels")) for line in lines["kernels"]
    )
