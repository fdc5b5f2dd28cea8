"""TFLite builtins, Flex operators, dynamic sizes and quantisation."""

import numpy as np
import pytest
import tensorflow as tf
import tflite
from cases import CASES, core
from cases.table import Bad, Fixed, normal
from flatbuffers import Builder, flexbuffers
from harness import BUILDS, assert_agrees, named, oracle, to_tflite, trace
from tensorflow.lite.python import schema_py_generated as schema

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
        ("Where", {"WHERE"}),
        ("Unique", {"UNIQUE"}),
        ("SegmentSum/large", {"SEGMENT_SUM"}),
        ("UnsortedSegment", {"UNSORTED_SEGMENT_SUM", "UNSORTED_SEGMENT_MAX"}),
        ("TopKV2", {"TOPK_V2"}),
        ("Cumsum", {"CUMSUM"}),
        ("Bucketize", {"BUCKETIZE"}),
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
    converted = to_tflite(trace(lambda *xs: tf.nest.flatten(case.function(*xs)), *specs))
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


def interpreted(converted, *arrays):
    interpreter = tf.lite.Interpreter(model_content=converted)
    for details, array in zip(
        sorted(interpreter.get_input_details(), key=lambda d: d["name"]), arrays, strict=True
    ):
        interpreter.resize_tensor_input(details["index"], array.shape)
        interpreter.allocate_tensors()
    for details, array in zip(
        sorted(interpreter.get_input_details(), key=lambda d: d["name"]), arrays, strict=True
    ):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def network(image):
    """Convolutions on both sides of one of our operators."""
    features = tf.nn.relu(tf.nn.conv2d(image, normal(3, 3, 2, 4), 1, "SAME") + normal(4))
    pooled = tf.nn.max_pool2d(features, 2, 2, "VALID")
    return tf.nn.conv2d(tf.linalg.set_diag(pooled, pooled[..., 0]), normal(2, 2, 4, 3), 1, "VALID")


@pytest.mark.parametrize("build", BUILDS)
def test_a_convolutional_network_with_an_open_batch(build):
    converted = to_tflite(trace(network, ([None, 8, 8, 2], "float32")))
    assert {"CONV_2D", "MAX_POOL_2D", "MATRIX_SET_DIAG"} <= operator_names(converted)
    image = normal(3, 8, 8, 2)
    assert_agrees(BUILDS[build](tse.from_tflite(converted)), named(image), oracle(network, image))


def test_a_quantized_convolutional_network():
    image = normal(1, 8, 8, 2)
    expected = oracle(network, image)["output_0"]
    actual = tse.compile(quantized(network, [(image,), (-image,)]))(named(image))["output_0"]
    # Five roundings to 8 bits lie between the two.
    np.testing.assert_allclose(actual, expected, atol=5 * np.ptp(expected) / 255)


def test_matrix_diag_and_pruned_weights():
    weights = normal(32, 16) * (normal(32, 16, 1)[..., 0] > 1)
    function = trace(lambda x: tf.linalg.diag(x @ weights), ([2, 32], "float32"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    converted, x = converter.convert(), normal(2, 32)
    assert {"MATRIX_DIAG", "DENSIFY"} <= operator_names(converted)
    assert_agrees(tse.compile(converted), named(x), oracle(function, x))


def test_a_loop_is_left_to_tvm():
    def halve(x):
        return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 0.5), (0, x))[1]

    converted = to_tflite(trace(halve, ([2], "float32")))
    assert "WHILE" in operator_names(converted)
    assert tse.compile(converted)(x0=[8, 4])["output_0"].tolist() == [1, 0.5]


def one_operator(code, inputs, output_type, output_rank, **fields):
    """A model that the converter cannot be made to write."""

    def table(kind, **values):
        made = kind()
        vars(made).update(values)
        return made

    types = {"float32": 0, "int32": 2, "int64": 4}
    tensors = [
        table(schema.TensorT, name=f"x{i}", shape=x.shape, type=types[x.dtype.name])
        for i, x in enumerate(inputs)
    ]
    tensors.append(
        table(schema.TensorT, name="y", shape=[1] * output_rank, type=types[output_type])
    )
    ends = {"inputs": list(range(len(inputs))), "outputs": [len(inputs)]}
    subgraph = table(
        schema.SubGraphT,
        tensors=tensors,
        operators=[table(schema.OperatorT, **ends, **fields)],
        **ends,
    )
    model = table(
        schema.ModelT,
        version=3,
        subgraphs=[subgraph],
        buffers=[schema.BufferT()],
        operatorCodes=[table(schema.OperatorCodeT, **code)],
    )
    builder = Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.mark.parametrize("combiner", range(3))
def test_embedding_lookup_sparse(combiner):
    inputs = [
        np.int32([1, 3, 0]),
        np.int32([[0, 0], [0, 1], [2, 0]]),
        np.int32([3, 2]),
        np.float32([1, 2, 4]),
        normal(4, 2, 3),
    ]
    options = schema.EmbeddingLookupSparseOptionsT()
    options.combiner = combiner
    kind = schema.BuiltinOptions.EmbeddingLookupSparseOptions
    code = {
        "builtinCode": schema.BuiltinOperator.EMBEDDING_LOOKUP_SPARSE,
        "deprecatedBuiltinCode": 33,
    }
    converted = one_operator(
        code, inputs, "float32", 3, builtinOptions=options, builtinOptionsType=kind
    )
    assert_agrees(tse.compile(converted), named(*inputs), {"y": interpreted(converted, *inputs)})


def test_a_custom_operator_without_the_flex_prefix():
    inputs = [np.int64([[1], [0]]), np.int64([3]), np.float32([7, 8]), np.array(1, "float32")]
    options = list(flexbuffers.Dumps({"validate_indices": False, "T": 0, "Tindices": 4}))
    code = {"builtinCode": 32, "deprecatedBuiltinCode": 32, "customCode": "SparseToDense"}
    converted = one_operator(code, inputs, "float32", 1, customOptions=options)
    assert tse.compile(converted)(named(*inputs))["y"].tolist() == [8, 7, 1]
    with pytest.raises(tse.UnsupportedOpError, match="Mystery"):
        tse.compile(one_operator({**code, "customCode": "Mystery"}, inputs, "float32", 1))
