"""TFLite builtins, Flex operators, dynamic sizes and quantisation."""

import numpy as np
import pytest
import tensorflow as tf
import tflite
from cases import CASES, core
from cases.table import Bad, Fixed, normal
from harness import assert_agrees, named, oracle, to_tflite, trace

import tvm_sparse_ext as tse


def operator_names(model):
    root = tflite.Model.GetRootAs(model)
    codes = [root.OperatorCodes(i) for i in range(root.OperatorCodesLength())]
    return {
        (code.CustomCode() or b"").decode() or tflite.opcode2name(code.BuiltinCode())
        for code in codes
    }


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        (
            "chain",
            {"FlexSparseReshape", "FlexSparseFillEmptyRows", "SPARSE_TO_DENSE", "MATRIX_SET_DIAG"},
        ),
        ("SparseToDense/validate=False", {"SPARSE_TO_DENSE"}),
        ("dtypes/float64", {"FlexSparseToDense", "FlexMatrixSetDiagV3"}),
        ("MatrixSetDiagV2", {"FlexMatrixSetDiagV3"}),
        ("MatrixSetDiagV3/LEFT_RIGHT", {"FlexMatrixSetDiagV3"}),
        ("StridedSlice", {"STRIDED_SLICE"}),
        ("Split", {"SPLIT", "FlexSplitV"}),
        ("Pack", {"PACK", "UNPACK"}),
        ("comparisons", {"LESS", "NOT_EQUAL"}),
        ("reductions/[-1]", {"SUM", "MEAN", "REDUCE_MAX"}),
        ("dense layer/17", {"FULLY_CONNECTED"}),
    ],
)
def test_rows_of_the_conformance_table(name, operators):
    case = CASES[name]
    first = case.rows[0]
    is_band = name.startswith("MatrixSetDiagV")  # which TensorFlow cannot trace with open sizes
    specs = [
        (x.shape if is_band or isinstance(x, Fixed) else [None] * x.ndim, x.dtype.name)
        for x in first
    ]
    converted = to_tflite(trace(case.function, *specs))
    assert operators <= operator_names(converted)
    model = tse.compile(converted)
    for row in [first] if is_band else case.rows:
        # The converter drops `validate_indices`, so some bad rows become valid.
        if [(x.ndim, x.dtype) for x in row] == [(x.ndim, x.dtype) for x in first]:
            if not isinstance(row, Bad) or name != "chain":
                assert_agrees(model, named(*row), oracle(case.function, *named(*row).values()))


def test_takes_a_path_bytes_or_a_model(tmp_path):
    converted = to_tflite(trace(lambda x: x + 1, ([None], "float32")))
    (tmp_path / "model.bin").write_bytes(converted)
    for source in (tmp_path / "model.bin", converted, tflite.Model.GetRootAs(converted)):
        assert tse.compile(source)(x0=[1, 2, 3])["output_0"].tolist() == [2, 3, 4]
    assert str(tse.compile(converted, shape={"x0": [4]}).signature.outputs[0]) == "float32[4]"
    with pytest.raises(tse.InvalidModelError, match="cut off or damaged"):
        tse.from_tflite(converted[: len(converted) // 2])
    with pytest.raises(tse.InvalidModelError, match="'outputs' does not apply"):
        tse.compile(converted, outputs=["y"])


def quantized(function, samples):
    concrete = trace(function, *((x.shape, x.dtype.name) for x in samples[0]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (named(*sample) for sample in samples)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter.convert()


INDICES = np.int32([[0, 1], [2, 2]])
QUANTIZED = {
    "MATRIX_SET_DIAG": (
        tf.linalg.set_diag,
        [(normal(3, 3) * s, normal(3) * 40 * s) for s in (1, -1)],
    ),
    "SPARSE_TO_DENSE": (
        lambda values, default: core.to_dense(False)(INDICES, np.int32([3, 3]), values, default[0]),
        [(np.float32([9, -4]) * s, np.float32([1.0]) * s) for s in (1, -1)],
    ),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_operands_of_different_scales_are_rescaled(name):
    function, samples = QUANTIZED[name]
    converted = quantized(function, samples)
    assert {name, "QUANTIZE"} <= operator_names(converted)
    expected = oracle(function, *samples[0])["output_0"]
    step = np.abs(expected).max() * 2 / 255
    actual = tse.compile(converted)(named(*samples[0]))["output_0"]
    np.testing.assert_allclose(actual, expected, atol=step)
