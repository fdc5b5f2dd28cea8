"""Nothing in a SavedModel is overlooked: tags, the init op, tables, names, versions and links."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, assert_outputs, save, served, trace
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.ops import control_flow_util

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools.cli import main

v1 = tf.compat.v1
X = np.float32([[1, 2, 3], [4, 5, 6]])


def signature(x, y):
    return {"serving_default": v1.saved_model.predict_signature_def({"x": x}, y)}


def with_graphs(folder, *tag_sets):
    """The graph number i multiplies by i."""
    builder = v1.saved_model.Builder(str(folder))
    for number, tags in enumerate(tag_sets):
        with v1.Session(graph=tf.Graph()) as session:
            x = v1.placeholder(tf.float32, [None])
            if number:
                builder.add_meta_graph(tags, signature(x, {"y": x * number}))
            else:
                builder.add_meta_graph_and_variables(session, tags, signature(x, {"y": x * 0}))
    builder.save()
    return folder


@pytest.mark.parametrize(
    ("tag_sets", "tags", "chosen"),
    [
        ([["train"], ["serve", "gpu"]], None, 1),
        ([["serve", "gpu"], ["serve"], ["eval"]], None, 1),
        ([["train"], []], None, 1),
        ([["serve"], ["serve", "gpu"]], ["gpu", "serve"], 1),
        ([["serve"], ["serve", "gpu"]], "serve, gpu", 1),
        ([["serve"], ["eval"], ["train"]], "train", 2),
        ([["train"]], None, r"no graph for serving; choose with tags=\['train'\]"),
        ([["serve", "gpu"], ["serve", "tpu"]], None, "several graphs for serving"),
        ([["serve", "gpu"]], "serve", r"no graph with the tags \['serve'\]"),
    ],
)
def test_tags(tmp_path, tag_sets, tags, chosen):
    folder = with_graphs(tmp_path / "model", *tag_sets)
    if isinstance(chosen, str):
        with pytest.raises(tse.InvalidModelError, match=chosen):
            tse.compile(folder, tags=tags)
    else:
        assert tse.compile(folder, tags=tags)(x=[1])["y"].tolist() == [chosen]


def test_verify_compares_with_the_graph_of_the_same_tags(tmp_path):
    folder = with_graphs(tmp_path / "model", ["serve"], ["eval"])
    (tmp_path / "in.json").write_text('{"x": [1]}')
    assert (
        main(["verify", str(folder), "--tags", "eval", "--inputs", str(tmp_path / "in.json")]) == 0
    )


def with_init_op(folder, init, resource):
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [None, 3])
        weight, average, unused = (
            v1.get_variable(name, initializer=[value] * 3, use_resource=resource)
            for name, value in (("weight", 1.0), ("average", 0.1), ("unused", 5.0))
        )
        local = v1.get_variable(
            "local",
            initializer=7.0,
            use_resource=resource,
            collections=[v1.GraphKeys.LOCAL_VARIABLES],
        )
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            signature(x, {"y": x / weight + local}),
            main_op=tf.group(local.initializer, init(weight, average, unused)),
        )
        builder.save()
    return folder


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    "init",
    [
        lambda weight, average, unused: weight.assign(average * 3),
        lambda weight, average, unused: unused.assign_add(weight),
    ],
)
def test_the_init_op_assigns_variables(tmp_path, init, resource):
    folder = with_init_op(tmp_path / "model", init, resource)
    np.testing.assert_array_equal(tse.compile(folder)(x=X)["y"], served(folder)(x=X)["y"])


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    "init",
    [
        lambda weight, average, unused: weight.assign_add(average),
        lambda weight, average, unused: v1.scatter_update(weight, [0], [2.0]),
        lambda weight, average, unused: weight.assign(weight * 2),
        lambda weight, average, unused: [weight.assign(average), weight.assign(unused)],
        lambda weight, average, unused: [weight.assign(average), average.assign(unused)],
        lambda weight, average, unused: tf.cond(
            unused[0] < 0, lambda: v1.assign(weight, average) * 1, lambda: X[0]
        ),
    ],
)
def test_other_changes_by_the_init_op_are_refused(tmp_path, monkeypatch, init, resource):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", resource)
    with pytest.raises(tse.UnsupportedOpError, match="Variable that the init op changes.*'weight'"):
        tse.from_tensorflow(with_init_op(tmp_path / "model", init, resource))


def with_table(folder, key_dtype="string", key=-2, value_dtype="int64", value=-1, **options):
    (folder / "words.txt").write_text("5,1\n6,2\n")
    initializer = tf.lookup.TextFileInitializer(
        str(folder / "words.txt"), key_dtype, key, value_dtype, value, delimiter=",", **options
    )
    table = tf.lookup.StaticHashTable(initializer, -1)
    spec = tf.TensorSpec([None], key_dtype, "x")
    return save(folder / "model", lambda x: {"y": table.lookup(x)}, spec, table=table)


@pytest.mark.parametrize(
    "columns",
    [
        ("string", 0, "int32", 1),
        ("string", 0, "int64", 1),
        ("string", 0, "float32", 1),
        ("string", 0, "int64", -1),
        ("int32", 0, "int32", 1),
        ("int64", -1, "int64", 1),
    ],
)
def test_the_offset_of_a_table(tmp_path, columns):
    folder = with_table(tmp_path, *columns, value_index_offset=10)
    keys = (
        np.array([b"5", b"6"], object)
        if columns[0] == "string"
        else np.arange(20, dtype=columns[0])
    )
    assert_outputs(tse.compile(folder)(x=keys), served(folder)(x=keys))


def move_to_store(files, store):
    store.mkdir(exist_ok=True)
    for file in files:
        file.symlink_to(file.rename(store / f"blob-{file.name}"))


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_model_whose_files_are_links_into_one_store(tmp_path):
    folder, mirror = with_table(tmp_path), tmp_path / "mirror"
    for file in files_of(folder):  # as `cp -rs` makes it
        (link := mirror / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    assert tse.compile(mirror)(x=["6,2"])["y"].tolist() == [1]
    move_to_store(files_of(folder), tmp_path / "blobs")
    assert tse.compile(folder)(x=["6,2"])["y"].tolist() == [1]


@pytest.mark.parametrize("linked", ["the asset", "all, in two stores", "all, one below", "not all"])
def test_any_other_link_out_of_the_folder_is_refused(tmp_path, linked):
    folder = with_table(tmp_path)
    [asset], store = files_of(folder / "assets"), tmp_path / "blobs"
    others = [file for file in files_of(folder) if file != asset]
    move_to_store(
        {"the asset": [], "not all": [folder / "saved_model.pb"]}.get(linked, others), store
    )
    places = {"all, in two stores": tmp_path / "private", "all, one below": store / "private"}
    move_to_store([asset], places.get(linked, store))
    with pytest.raises(tse.InvalidModelError, match="leads outside"):
        tse.compile(folder)


def test_a_part_of_a_sparse_output_gives_way_to_a_key(tmp_path):
    def outputs(x):
        return {"y": tf.sparse.from_dense(x), "y_1": x * 100}

    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [None, 3])
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x0": x}, outputs(x))
    for source in (tmp_path / "model", trace(outputs, ([None, 3], "float32"))):
        results = {name: y.tolist() for name, y in tse.compile(source)(x0=[[0, 7, 0]]).items()}
        assert results == {"y": [[0, 1]], "y_1_1": [7], "y_2": [1, 3], "y_1": [[0, 700, 0]]}


def test_a_part_of_a_sparse_input_gives_way_to_a_key(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        ids, scale = v1.sparse_placeholder(tf.int64), v1.placeholder(tf.int64, [])
        outputs = {"y": tf.sparse.to_dense(ids) * scale}
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": ids, "x_1": scale}, outputs)
    model = tse.compile(tmp_path / "m", shape={"x_2": [2]})
    assert model(x=[[3, 4]], x_1=2)["y"].tolist() == [[6, 8]]


def old_graph(producer, function):
    """Its placeholder has the empty shape, which meant any shape before version 22."""
    with tf.Graph().as_default() as graph:
        tf.identity(function(v1.placeholder(tf.float32, [], "x")), "y")
    graph = graph.as_graph_def()
    graph.versions.producer = producer
    return graph


def test_an_empty_shape_in_an_old_graph_is_unknown():
    with pytest.raises(tse.InvalidModelError, match="'x' has no known rank"):
        tse.from_tensorflow(old_graph(21, tf.negative))
    for producer in (0, 21):
        assert_close(
            tse.compile(old_graph(producer, tf.negative), shape={"x": [None, 3]})(x=X)["y"], -X
        )
    for producer in (0, 22):  # freezing drops the version
        assert tse.compile(old_graph(producer, tf.negative))(x=2)["y"].tolist() == -2


def test_a_saved_model_from_tensorflow_1_1(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": x + 1})
    path = tmp_path / "model/saved_model.pb"
    saved = SavedModel.FromString(path.read_bytes())
    graph = saved.meta_graphs[0].graph_def
    graph.versions.producer = 21
    graph.node[0].attr["shape"].shape.Clear()
    path.write_bytes(saved.SerializeToString())
    assert_close(tse.compile(path)(x=X)["y"], X + 1)


def test_a_cut_in_a_keras_model_leaves_the_tokenizer_out(tmp_path):
    words = keras.layers.TextVectorization(
        vocabulary=["boat", "rain"], output_sequence_length=3, name="words"
    )
    pooling = [keras.layers.Embedding(4, 2), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential(
        [keras.Input((1,), dtype="string", name="x"), words, *pooling], name="m"
    )
    model.export(tmp_path, format="tf_saved_model", verbose=False)
    cut = "m/words/RaggedToTensor/RaggedTensorToTensor"
    compiled = tse.compile(tmp_path, inputs=[cut])
    assert [spec.name for spec in compiled.signature.inputs] == [cut]
    expected = served(tmp_path)(x=np.array([[b"rain boat"]], object))
    assert_outputs(compiled({cut: [[3, 2, 0]]}), expected)


def test_a_cut_keeps_only_the_assertions_that_are_not_before_it(tmp_path):
    def function(text, limit):
        number = tf.strings.to_number(text)
        tf.debugging.assert_positive(number + 1, message="before")
        hidden = tf.abs(number, "hidden")
        tf.debugging.assert_less(hidden, 10.0, message="after")
        tf.debugging.assert_positive(limit, message="beside")
        return {"y": hidden + 1}

    folder = save(tmp_path, function, tf.TensorSpec([None], tf.string), tf.TensorSpec([]))
    model = tse.compile(folder, inputs=["hidden"])
    assert model(hidden=[-5], limit=1)["y"].tolist() == [-4]
    for inputs, message in (
        ({"hidden": [11], "limit": 1}, "after"),
        ({"hidden": [1], "limit": 0}, "beside"),
    ):
        with pytest.raises(tse.InvalidInputError, match=message):
            model(inputs)


def test_a_model_without_a_signature_says_how_to_name_a_function(tmp_path):
    root = tf.Module()
    root.weight = tf.Variable(3.0)
    root.score, root.other = (tf.function(lambda x, k=k: x * root.weight * k) for k in (2, 1))
    root.score(X)
    tf.saved_model.save(root, str(tmp_path))
    for signature in (None, "serving_default"):
        with pytest.raises(tse.InvalidModelError, match=r"no signature.*\['score'\]") as error:
            tse.compile(tmp_path, signature=signature)
    names = {"tf": tf, "tse": tse}
    exec(re.search("model = .*", str(error.value))[0].replace("; ", "; compiled = "), names)
    assert_close(names["compiled"](x=X)["output_0"], X * 6)


def test_a_problem_in_the_model_is_not_one_of_the_inputs():
    graph = trace(lambda x: tf.reshape(x, [-1, 3]), (None, "float32"))
    with pytest.raises(tse.InvalidModelError, match="Reshape node.*cannot reshape"):
        tse.from_tensorflow(graph, shape={"x0": [4]})
    model = tse.compile(trace(lambda x: x + tf.gather(tf.constant(X), [5]), ([3], "float32")))
    with pytest.raises(tse.InvalidModelError, match="index 5 is not in"):
        model(x0=X[0])


def test_an_assertion_on_constants_in_a_branch_is_up_to_the_inputs():
    def refuse():
        with tf.control_dependencies([tf.Assert(False, ["negative"])]):
            return tf.constant(0.0)

    model = tse.compile(trace(lambda x: tf.cond(x < 0, refuse, lambda: x), ([], "float32")))
    assert model(x0=2)["output_0"] == 2
    with pytest.raises(tse.InvalidInputError, match="negative"):
        model(x0=-2)


def test_a_constant_that_the_inputs_choose_is_up_to_them():
    def function(x):
        return tf.gather(tf.constant(X), tf.cond(x < 0, lambda: [tf.constant(5)], lambda: [0]))

    with pytest.raises(tse.InvalidInputError, match="index 5 is not in"):
        tse.compile(trace(function, ([], "float32")))(x0=-2)
