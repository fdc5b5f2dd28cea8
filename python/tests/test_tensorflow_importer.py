"""The forms that TensorFlow models come in, the importer's options, and its refusals."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from cases import CASES
from cases.neighbours import conditional
from harness import TARGETS, assert_agrees, assert_close, named, oracle, save, stock, trace, tuned
from tensorflow.python.ops import control_flow_util
from test_conformance import expected_rows

import tvm_sparse_ext as tse

v1 = tf.compat.v1
X = np.float32([[1, -2], [3, 4]])


def small_graph():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        hidden = tf.nn.relu(tf.add(x, x, "doubled"), "hidden")
        tf.identity(hidden + 1, "y")
    return graph.as_graph_def(add_shapes=True)


@pytest.mark.parametrize("form", ["GraphDef", "pb", "pbtxt", "pbtxt from Windows"])
def test_frozen_graphs(tmp_path, form):
    graph, path = small_graph(), tmp_path / f"graph.{form.split()[0]}"
    text = "\ufeff" + str(graph).replace("\n", "\r\n") if "Windows" in form else str(graph)
    path.write_bytes(graph.SerializeToString() if form == "pb" else text.encode())
    model = tse.compile(graph if form == "GraphDef" else path)
    assert model(x=X)["y"].tolist() == model({"x:0": X})["y"].tolist() == [[3, 1], [7, 9]]


def test_cutting_at_named_tensors():
    model = tse.compile(small_graph(), inputs=["doubled:0"], outputs=["hidden", "y:0"])
    results = model(doubled=X)
    assert {k: v.tolist() for k, v in results.items()} == {
        "hidden": [[1, 0], [3, 4]],
        "y:0": [[2, 1], [4, 5]],
    }
    with pytest.raises(tse.InvalidModelError, match="'nothing' is not in the graph"):
        tse.from_tensorflow(small_graph(), outputs=["nothing"])


def test_cutting_inside_a_function(tmp_path):
    folder = save(tmp_path, lambda x: {"y": tf.nn.relu(x, "hidden") + 1}, tf.TensorSpec([None, 2]))
    assert tse.compile(folder, outputs=["hidden"])(x=X)["hidden"].tolist() == [[1, 0], [3, 4]]
    model = tse.compile(folder, inputs=["hidden"], shape={"hidden": [None, 2]})
    assert model(hidden=X)["y"].tolist() == (X + 1).tolist()


def test_shape_supplies_a_rank_or_pins_a_size():
    function = trace(lambda x: x + 1, (None, "float32"))
    with pytest.raises(tse.InvalidModelError, match="'x0' has no known rank.*shape="):
        tse.from_tensorflow(function)
    assert str(tse.compile(function, shape={"x0": [-1, 2]}).signature.outputs[0]) == "float32[?, 2]"
    assert (
        str(tse.compile(small_graph(), shape={"x:0": [5, None]}).signature.outputs[0])
        == "float32[5, 2]"
    )
    for shape in ({"x": [5, 3]}, {"x": [5]}, {"z": [5, 2]}):
        with pytest.raises(tse.InvalidModelError, match="shape="):
            tse.from_tensorflow(small_graph(), shape=shape)


def test_parameters_have_the_flat_names_and_outputs_are_sorted(tmp_path):
    def serve(ids, x):
        return {"b": x + 1, "a": ids.values}

    mod = tse.from_tensorflow(
        save(tmp_path, serve, tf.SparseTensorSpec([None, 3], tf.int64), tf.TensorSpec([2]))
    )
    assert [parameter.name for parameter in mod["main"].params] == ["ids", "ids_1", "ids_2", "x"]
    assert [str(field.dtype.dtype) for field in mod["main"].ret_ty.fields] == ["int64", "float32"]


def test_a_concrete_function_with_variables_calls_and_captures():
    scale, offset = tf.Variable(2.0), tf.constant(np.arange(2000, dtype="float32"))
    inner = tf.function(lambda x: (x * scale, x + offset[1]))
    function = tf.function(lambda x: {"sum": tf.add(*inner(x))}).get_concrete_function(
        tf.TensorSpec([None, 2])
    )
    assert_close(stock(tse.from_tensorflow(function))({"x": X})["sum"], X * 3 + 1)


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("control_flow_v2", [False, True])
def test_tf1_saved_model_with_variables_and_an_assertion(
    tmp_path, monkeypatch, resource, control_flow_v2
):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", control_flow_v2)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        weight = v1.get_variable("weight", initializer=[10.0, 100.0], use_resource=resource)
        with tf.control_dependencies([v1.assert_less(x, 5.0, message="too big")]):
            y = x * weight
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"in": x}, {"out": y})
    model = tse.compile(tmp_path / "model")
    assert model({"in": X})["out"].tolist() == [[10, -200], [30, 400]]
    with pytest.raises(tse.InvalidInputError, match="fed by 'in'.*too big"):
        model({"in": X + 1})


def test_signatures(tmp_path):
    root, spec = tf.Module(), tf.TensorSpec([None, 2])
    signatures = {
        name: tf.function(lambda x, k=k: x * k, input_signature=[spec])
        for name, k in (("a", 2), ("b", 3))
    }
    tf.saved_model.save(
        root,
        str(tmp_path),
        signatures={k: f.get_concrete_function() for k, f in signatures.items()},
    )
    assert_close(tse.compile(tmp_path, signature="b")(x=X)["output_0"], X * 3)
    for signature in (None, "c"):
        with pytest.raises(tse.InvalidModelError, match=r"choose one of \['a', 'b'\]"):
            tse.from_tensorflow(tmp_path, signature=signature)


def test_sparse_inputs_are_grouped_by_their_structure_not_their_suffixes(tmp_path):
    def serve(cat, cat_1):
        return {"y": tf.sparse.to_dense(cat) - tf.sparse.to_dense(cat_1)}

    model = tse.compile(save(tmp_path, serve, *[tf.SparseTensorSpec([None, None], tf.int64)] * 2))
    groups = {composite.name: composite.parts for composite in model.signature.composites}
    assert groups == {"cat": ("cat", "cat_1", "cat_2"), "cat_1": ("cat_1_1", "cat_1_2", "cat_1_3")}
    assert model(cat=[[5, 7]], cat_1=[[1, 2]])["y"].tolist() == [[4, 5]]
    flat = {
        "cat": [[0, 1]],
        "cat_1": [5],
        "cat_2": [1, 2],
        "cat_1_1": [[0, 0]],
        "cat_1_2": [1],
        "cat_1_3": [1, 2],
    }
    assert model(flat)["y"].tolist() == [[-1, 5]]


def test_one_error_lists_every_unsupported_operator():
    def function(x, axis):
        return (
            tf.linalg.cholesky(tf.linalg.cholesky(x, "first"), "second"),
            tf.linalg.det(x),
            tf.reduce_sum(x, axis),
        )

    with pytest.raises(tse.UnsupportedOpError) as error:
        tse.from_tensorflow(trace(function, ([2, 2], "float32"), ([], "int32")))
    assert str(error.value).splitlines()[1:] == [
        "  Cholesky (2x): 'first', 'second'",
        "  MatrixDeterminant (1x): 'MatrixDeterminant'",
        "  Sum with axes known only at run time (1x): 'Sum'",
    ]


def test_nothing_of_a_model_is_executed(tmp_path):
    counter, calls = tf.Variable(0.0), []

    def function(x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        counter.assign_add(1.0)
        return x + tf.numpy_function(lambda y: calls.append(y) or y, [x], tf.float32)

    with pytest.raises(tse.UnsupportedOpError, match="(?s)AssignAddVariableOp.*PyFunc.*WriteFile"):
        tse.from_tensorflow(trace(function, ([2], "float32")))
    assert not calls and not (tmp_path / "written").exists() and counter.numpy() == 0


def test_names_stay_text():
    name = 'a"b\\c\n{}%s\x1b[31m'
    graph = small_graph()
    graph.node[0].name, graph.node[1].input[:] = name, [name, name]
    assert tse.compile(graph)({name: X})["y"].shape == (2, 2)
    graph.node[2].op = name
    with pytest.raises(tse.UnsupportedOpError) as error:
        tse.from_tensorflow(graph)
    assert "\x1b" not in str(error.value)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.pb", b"", "is empty"),
        ("model.pb", small_graph().SerializeToString()[:-9], "cut off or is not a GraphDef"),
        ("model.pbtxt", b"node { nam", "cut off or is not a GraphDef"),
        (
            "model.pb",
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0",
            "Git LFS pointer",
        ),
        ("model.keras", b"PK", r"Keras file.*\.export\("),
        ("model.h5", b"\x89HDF", r"Keras file.*\.export\("),
        ("model.tflite", small_graph().SerializeToString(), "not a TFLite model"),
        ("missing.pb", None, "No such file"),
    ],
    ids=range(8),
)
def test_files_that_are_not_models(tmp_path, file, content, message):
    if content is not None:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(tse.InvalidModelError, match=message):
        tse.compile(tmp_path / file)


def test_damaged_saved_models(tmp_path):
    with pytest.raises(tse.InvalidModelError, match="not a SavedModel"):
        tse.compile(tmp_path)
    weight = tf.Variable([1.0, 2.0])
    save(tmp_path, lambda x: x * weight, tf.TensorSpec([2]), weight=weight)
    next((tmp_path / "variables").glob("*.data-*")).unlink()
    with pytest.raises(tse.InvalidModelError, match="cannot read the variable.*data-00000"):
        tse.compile(tmp_path)
    shutil.rmtree(tmp_path / "variables")
    with pytest.raises(tse.InvalidModelError, match="cannot read the variable"):
        tse.compile(tmp_path)


def test_a_cycle_is_refused():
    graph = small_graph()
    graph.node[1].input[0] = "hidden"
    with pytest.raises(tse.InvalidModelError, match="cycle"):
        tse.from_tensorflow(graph)


def test_a_branch_on_a_constant_is_left_out():
    def function(x):
        return tf.cond(tf.size(x) > 100, lambda: tf.random.uniform([2]), lambda: x + 1)

    graph = trace(function, ([None], "float32"))
    assert tse.compile(graph, shape={"x0": [2]})(named(X[0]))["output_0"].tolist() == [2, -1]


def test_an_old_model_with_partitioned_variables_and_sparse_ends(tmp_path):
    table = np.arange(14, dtype="float32").reshape(7, 2)
    with tf.Graph().as_default(), v1.Session() as session:
        ids, _unused = (
            v1.sparse_placeholder(tf.int64, name="ids"),
            v1.placeholder(tf.string, name="unused"),
        )

        def initializer(shape, dtype, partition_info):
            return table[partition_info.var_offset[0] :][: shape[0]]

        parts = v1.get_variable(
            "table",
            [7, 2],
            initializer=initializer,
            partitioner=v1.fixed_size_partitioner(3),
            use_resource=False,
        )
        pooled = v1.nn.embedding_lookup_sparse(parts, ids, None, "div", combiner="sum")
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def(
            {"ids": ids, "key": _unused}, {"y": pooled, "twice": ids.with_values(ids.values * 2)}
        )
        builder = v1.saved_model.Builder(str(tmp_path / "12"))
        builder.add_meta_graph_and_variables(session, ["train"])
        builder.add_meta_graph(["serve"], {"predict": signature}, strip_default_attrs=True)
        builder.save(as_text=True)
    (tmp_path / "3").mkdir()
    results = tse.compile(tmp_path)(ids=[[6, 2], [3]], key="ignored")
    assert results["y"].tolist() == [[16, 18], [6, 7]] and results["twice_1"].tolist() == [12, 4, 6]


def test_ranks_are_inferred_from_the_operators_that_read_them():
    function = trace(
        lambda x, y: tf.raw_ops.MatMul(a=tf.identity(x), b=y), (None, "float32"), (None, "float32")
    )
    assert_close(tse.compile(function)(named(X, X))["output_0"], X @ X)


def test_a_ragged_input(tmp_path):
    folder = save(
        tmp_path,
        lambda tokens: {"y": tokens.to_tensor(-1)},
        tf.RaggedTensorSpec([None, None], tf.int64),
    )
    model = tse.compile(folder)
    for tokens in ([[4, 5], []], tf.ragged.constant([[4, 5], []], tf.int64)):
        assert model(tokens=tokens)["y"].tolist() == [[4, 5], [-1, -1]]


def test_gathers_from_a_variable():
    table = tf.Variable(X)
    function = trace(lambda i: [table.gather_nd(i), table.sparse_read(i[0])], ([1, 2], "int32"))
    assert [x.tolist() for x in tse.compile(function)(x0=[[1, 0]]).values()] == [
        [3],
        [[3, 4], [1, -2]],
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_switch_and_merge(monkeypatch, target):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    with tf.Graph().as_default() as graph:
        x, ids = v1.placeholder(tf.float32, [None], "x"), v1.placeholder(tf.int32, [None], "ids")
        picked, size = conditional(x, ids)
        tf.identity(picked, "picked"), tf.identity(size, "size")
    assert "Switch" in {operation.type for operation in graph.get_operations()}
    model = tuned(graph.as_graph_def(), target, outputs=["picked", "size"])
    for row, expected in zip(CASES["If"].rows, expected_rows("If"), strict=True):
        assert_agrees(
            model,
            {"x": row[0], "ids": row[1]},
            expected and dict(zip(["picked", "size"], expected.values(), strict=True)),
        )


def test_int32_arithmetic_on_sizes_wraps_or_is_refused():
    def function(x):
        large = tf.shape(x)[0] * 2**30
        return large, large + tf.cast(x, tf.int32)

    x = np.zeros(3, "float32")
    assert_agrees(tse.compile(trace(function, ([None], "float32"))), named(x), oracle(function, x))
    model = tse.compile(trace(lambda x: tf.shape(x)[0] * 2**30 // 7, ([None], "float32")))
    assert model(x0=x[:1])["output_0"] == 2**30 // 7
    with pytest.raises(tse.InvalidInputError, match="FloorDiv.*3221225472 has overflowed int32"):
        model(x0=x)


def test_a_sparse_reduction_refuses_an_index_that_falls_on_another_cell():
    def function(indices):
        return tf.sparse.reduce_sum(tf.SparseTensor(indices, [1.0, 2.0], [2, 2, 2]), 2)

    model = tse.compile(trace(function, ([2, 3], "int64")))
    indices = np.int64([[0, 1, 9], [1, 0, 0]])
    assert_agrees(model, named(indices), oracle(function, indices))
    with pytest.raises(tse.InvalidInputError, match="is not in"):
        model(x0=[[0, 2, 0], [1, 0, 0]])


def test_a_single_index_with_a_negative_stride_is_refused():
    graph = tf.Graph()
    with graph.as_default():
        x = tf.compat.v1.placeholder("float32", None, "x")
        tf.raw_ops.StridedSlice(input=x, begin=[1], end=[0], strides=[-1], shrink_axis_mask=1)
    with pytest.raises(tse.InvalidModelError, match="stride of a single index"):
        tse.from_tensorflow(graph.as_graph_def(), shape={"x": [None]})


@pytest.mark.parametrize("tables", ["float32", "int8"])
def test_a_table_that_two_branches_read_is_stored_once(tables):
    table = tf.Variable(np.arange(16_000, dtype="float32").reshape(1000, 16) % 2)

    def function(ids):
        return tf.cond(
            tf.size(ids) > 1, lambda: tf.gather(table, ids), lambda: tf.gather(table, ids + 1)
        )

    model = tse.compile(trace(function, ([None], "int64")), tables=tables)
    assert sum(len(x) == 1000 for x in model._artefact.weights if x.ndim) == 1
    for ids in ([3], [3, 999]):
        assert_close(model(x0=ids)["output_0"], function(tf.constant(ids)).numpy())
