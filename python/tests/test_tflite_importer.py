"""TFLite builtins, Flex operators, dynamic sizes and quantisation."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
import tflite
from cases import CASES, core, strings
from cases.strings import FEATURES, RECORDS
from cases.table import Bad, Fixed, i32, integers, normal
from harness import BUILDS, assert_agrees, assert_close, named, oracle, save, to_tflite, trace
from lite_files import Constant, State, interpreted, lite, one_operator, operator_names, packed
from tensorflow.lite.python import schema_py_generated as schema

import tvm_sparse_ext as tse
from tvm_sparse_ext.frontend.readers.tflite_stock import LEFT_TO_TVM
from tvm_sparse_ext.tools import cli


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
    with pytest.raises(tse.InvalidModelError, match="'inputs' does not apply"):
        tse.compile(converted, inputs=["y"])
    with pytest.raises(tse.InvalidModelError, match="0 tensors named 'y'"):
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


@pytest.mark.parametrize("combiner", range(3))
def test_embedding_lookup_sparse(combiner):
    inputs = [
        np.int32([1, 3, 0]),
        np.int32([[0, 0], [0, 1], [2, 0]]),
        np.int32([3, 2]),
        np.float32([1, 2, 4]),
        normal(4, 2, 3),
    ]
    converted = one_operator(
        "EMBEDDING_LOOKUP_SPARSE", inputs, "EmbeddingLookupSparse", combiner=combiner
    )
    assert_agrees(tse.compile(converted), named(*inputs), interpreted(converted, named(*inputs)))


def test_a_custom_operator_without_the_flex_prefix():
    inputs = [np.int64([[1], [0]]), np.int64([3]), np.float32([7, 8]), np.array(1, "float32")]
    converted = one_operator("SparseToDense", inputs, validate_indices=False, T=0, Tindices=4)
    assert tse.compile(converted)(named(*inputs))["y0"].tolist() == [8, 7, 1]
    with pytest.raises(tse.UnsupportedOpError, match="Mystery"):
        tse.compile(one_operator("Mystery", inputs))


def test_a_custom_parser_gets_its_types_from_its_outputs():
    features = {name: FEATURES[name] for name in ("ids", "pair", "city")}

    def parse(records):
        return tf.nest.flatten(tf.io.parse_example(records, features), expand_composites=True)

    converted = lite(parse, ([None], "string"), allow_custom_ops=True)
    assert "ParseExampleV2" in operator_names(converted)
    assert_agrees(tse.compile(converted), named(RECORDS), oracle(parse, RECORDS))


def assert_as_interpreted(converted, *rows):
    model = tse.compile(converted)
    for row in [*rows, rows[0]]:  # a call leaves no state behind
        assert_agrees(model, named(*row), interpreted(converted, named(*row)))


IMAGE = normal(2, 6, 8, 4)
v1 = tf.compat.v1
LAYERS = {
    "GELU": lambda x: tf.nn.gelu(x, approximate=True),
    "HARD_SWISH": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "DEPTHWISE_CONV_2D": lambda x: tf.nn.depthwise_conv2d(x, normal(2, 3, 4, 2), [1] * 4, "SAME"),
    "AVERAGE_POOL_2D": lambda x: tf.nn.relu(tf.nn.avg_pool2d(x, [3, 2], [1, 2], "SAME")),
    "SPACE_TO_BATCH_ND": lambda x: tf.space_to_batch(x, [2, 2], [[1, 1], [0, 2]]),
    "BATCH_TO_SPACE_ND": lambda x: tf.batch_to_space(x, [2, 1], [[1, 0], [0, 2]]),
    "MIRROR_PAD": lambda x: [tf.pad(x, [[1, 1]] * 4, mode) for mode in ("REFLECT", "SYMMETRIC")],
    "REVERSE_SEQUENCE": lambda x: tf.reverse_sequence(x, [3, 8], 2, 0),
    "ATAN2": lambda x: tf.atan2(x, x[::-1]),
    "RIGHT_SHIFT": lambda x: tf.bitwise.right_shift(tf.bitcast(x, "int32") ^ 5, 3),
    "RESIZE_NEAREST_NEIGHBOR": lambda x: [
        v1.image.resize_nearest_neighbor(x, [11, 3], **options)
        for options in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ],
    "RESIZE_BILINEAR": lambda x: [
        v1.image.resize_bilinear(x, [11, 3], **options)
        for options in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ],
    "CONV_3D": lambda x: tf.nn.conv3d(x[None], normal(2, 3, 2, 4, 3), [1, 1, 2, 1, 1], "SAME"),
    "DEPTH_TO_SPACE": lambda x: tf.nn.depth_to_space(x, 2),
    "SPACE_TO_DEPTH": lambda x: tf.nn.space_to_depth(x, 2),
    "LOCAL_RESPONSE_NORMALIZATION": lambda x: tf.nn.local_response_normalization(x, 1, 2.0, 0.3),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_layers(kind):
    converted = lite(LAYERS[kind], (IMAGE.shape, "float32"), _experimental_use_buffer_offset=True)
    assert kind in operator_names(converted)
    assert_as_interpreted(converted, [IMAGE])


def test_all_that_is_left_to_tvm_is_tested():
    assert set(LEFT_TO_TVM) <= LAYERS.keys()


def test_a_convolution_of_any_length():
    def text_cnn(x):
        return tf.nn.max_pool1d(tf.nn.conv1d(x, normal(3, 4, 5), 1, "SAME"), 2, 2, "VALID")

    converted = lite(text_cnn, ([None, None, 4], "float32"))
    assert_as_interpreted(converted, [normal(2, 9, 4)], [normal(1, 2, 4)])


def weights(*shape):
    return Constant(normal(*shape) / 2)


def lstm(has_input_gate=True, extras=False, seed=0):
    """The weights of 4 cells on 3 features. The extras are peepholes and a projection to 2."""
    rng = np.random.default_rng(seed)

    def gates(*shape, count=4):
        own = [Constant(rng.normal(size=shape).astype("float32")) for _ in range(count)]
        return [own[0] if has_input_gate else None, *own[1:]]

    peepholes = gates(4, count=3) if extras else [None] * 3
    projection = [weights(2, 4), weights(2)] if extras else [None] * 2
    return [*gates(4, 3), *gates(4, 2 if extras else 4), *peepholes, *gates(4), *projection]


STEPS, TANH, RELU = normal(2, 5, 3), {"fusedActivationFunction": 4}, {"fusedActivationFunction": 1}
RNN = [weights(4, 3), weights(4, 4), weights(4), State(2, 4)]
OPERATORS = {
    "LSTM": ("LSTM", [STEPS[:, 0], *lstm(), State(2, 4), State(2, 4)], "LSTM", TANH),
    "LSTM with everything": (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [STEPS, *lstm(extras=True), State(2, 2), State(2, 4), *[weights(4)] * 4],
        "UnidirectionalSequenceLSTM",
        {**TANH, "cellClip": 0.5, "projClip": 0.4},
    ),
    "LSTM without an input gate": (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [STEPS, *lstm(False), State(5, 4), State(5, 4)],
        "UnidirectionalSequenceLSTM",
        {**RELU, "timeMajor": True},
    ),
    "LSTM both ways": (
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        [STEPS, *lstm(), *lstm(seed=1), *[State(5, 4)] * 4, *[None] * 9],
        "BidirectionalSequenceLSTM",
        {**TANH, "timeMajor": True, "mergeOutputs": True},
    ),
    "RNN": ("RNN", [STEPS[:, 0], *RNN], "RNN", RELU),
    "RNN both ways": (
        "BIDIRECTIONAL_SEQUENCE_RNN",
        [STEPS, *RNN, *RNN, None, None, None],
        "BidirectionalSequenceRNN",
        {**TANH, "outputs": ["float32"] * 2},
    ),
    "SVDF": (
        "SVDF",
        [STEPS[:, 0], weights(4, 3), weights(4, 5), weights(2), State(2, 20)],
        "SVDF",
        {"rank": 2},
    ),
    "L2_POOL_2D": (
        "L2_POOL_2D",
        [IMAGE],
        "Pool2D",
        dict.fromkeys(("strideW", "strideH", "filterWidth", "filterHeight"), 3),
    ),
    "FAKE_QUANT": ("FAKE_QUANT", [IMAGE], "FakeQuant", {"min": -1, "max": 2, "numBits": 4}),
    "GELU": ("GELU", [IMAGE], "Gelu", {}),
    "PRELU": ("PRELU", [IMAGE, weights(4)], "", {}),
    "RELU_0_TO_1": ("RELU_0_TO_1", [IMAGE], "", {}),
    "HASHTABLE_LOOKUP": (
        "HASHTABLE_LOOKUP",
        [i32([9, 4, -2]), i32([-2, 3, 9]), normal(3, 2)],
        "",
        {"outputs": ["float32", "uint8"]},
    ),
    "rows updated": ("DYNAMIC_UPDATE_SLICE", [normal(4, 3), normal(2, 3), i32([7, 1])], "", {}),
    "window updated": ("DYNAMIC_UPDATE_SLICE", [normal(4, 3), normal(2, 2), i32([-1, 1])], "", {}),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_that_the_converter_does_not_write(name):
    kind, operands, table, options = OPERATORS[name]
    fed = [x for x in operands if isinstance(x, np.ndarray)]
    assert_as_interpreted(one_operator(kind, operands, table, **options), fed)


TABLE = normal(9, 4)


def summed_rows(ids):
    def add(i, total):
        row = tf.gather(TABLE, ids[i])
        return i + 1, tf.cond(row[0] > 0, lambda: total + row, lambda: total * row)

    return tf.while_loop(lambda i, _: i < tf.size(ids), add, (0, tf.ones(4)))[1]


def test_loops_and_conditionals_check_their_indices():
    converted = lite(summed_rows, ([None], "int32"))
    assert {"WHILE", "IF"} <= operator_names(converted)
    model = tse.compile(converted)
    for ids in ([0, 8, 3], [], [1, 9], [-1], [2**31 - 1]):
        assert_agrees(model, named(i32(ids)), oracle(summed_rows, i32(ids)))


def test_variables_start_afresh_and_tables_are_filled(tmp_path):
    total, table = tf.Variable([1.0, 2.0]), strings.table(["a", "b"], np.int64([3, 5]), -1)

    def serve(x0):
        def add(i):
            total.assign_add(tf.fill([2], tf.cast(table[x0][i], "float32")))
            return [i + 1]

        tf.while_loop(lambda i: i < tf.size(x0), add, [0])
        return {"total": total * 1, "size": table.size()[None]}

    converted = to_tflite(
        save(tmp_path, serve, tf.TensorSpec([None], "string"), total=total, table=table)
    )
    assert {"CALL_ONCE", "ASSIGN_VARIABLE", "READ_VARIABLE"} <= operator_names(converted)
    model = tse.compile(converted)
    for _ in range(2):
        outputs = model(x0=["b", "c", "a"])
        assert (outputs["total"].tolist(), outputs["size"].tolist()) == ([8, 9], [2])


WEIGHTS = normal(64, 32)


def dense_file(**settings):
    options = {"optimizations": [tf.lite.Optimize.DEFAULT], **settings}
    return lite(lambda x: x @ WEIGHTS, ([None, 64], "float32"), **options)


@pytest.mark.parametrize("stored", ["INT8", "UINT8", "INT4"])
def test_narrow_weights(stored):
    file = schema.ModelT.InitFromPackedBuf(
        dense_file(_experimental_disable_per_channel_quantization_for_dense_layers=True)
    )
    [tensor] = (x for x in file.subgraphs[0].tensors if x.type == schema.TensorType.INT8)
    tensor.type, buffer = getattr(schema.TensorType, stored), file.buffers[tensor.buffer]
    if stored == "INT4":
        halves = integers(-7, 8, len(buffer.data) // 2, 2)  # TFLite's range, which is symmetric
        buffer.data = (halves[:, 0] & 15 | halves[:, 1] << 4).astype("uint8")
    # TFLite rounds the input to 8 bits, which leaves these rows as they are.
    assert_as_interpreted(packed(file), [np.eye(64, dtype="float32")])


def test_verify_says_why_it_allows_more_for_a_quantised_file(tmp_path, capsys):
    (tmp_path / "model.tflite").write_bytes(dense_file())
    np.savez(tmp_path / "inputs.npz", x0=normal(2, 64))
    assert (
        cli.main(
            ["verify", str(tmp_path / "model.tflite"), "--inputs", str(tmp_path / "inputs.npz")]
        )
        == 0
    )
    assert "TFLite also rounds" in capsys.readouterr().out


def test_an_input_of_unknown_rank(tmp_path):
    tse.compile(lite(lambda x: tf.tanh(x * 2), (None, "float32"))).save(tmp_path)
    model = pickle.loads(pickle.dumps(tse.load(tmp_path)))
    for x in (normal(2, 3), np.float32(1), normal(0, 2, 1), [[1.0], [2.0]]):
        assert_close(model(x0=x)["output_0"], np.tanh(np.float32(x) * 2))
    summed = lite(lambda x: tf.reduce_sum(x, 0), (None, "float32"))
    with pytest.raises(tse.InvalidModelError, match="no known rank"):
        tse.compile(summed)
    assert tse.compile(summed, shape={"x0": [None, 2]})(x0=[[1, 2], [3, 4]])[
        "output_0"
    ].tolist() == [4, 6]
