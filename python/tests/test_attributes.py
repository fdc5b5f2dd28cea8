"""No attribute of a node is overlooked: each is used, has no effect, or is refused."""

import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from cases.table import normal
from harness import assert_outputs, served, trace
from tensorflow.python.framework import op_def_registry

import tvm_sparse_ext as tse
from tvm_sparse_ext.frontend.analysis import require_known
from tvm_sparse_ext.frontend.convert import CONVERTERS
from tvm_sparse_ext.frontend.graph import CASES, IFS, LOOPS, Node
from tvm_sparse_ext.frontend.readers.graph_def import VARIABLE_OPS
from tvm_sparse_ext.frontend.readers.protobuf import attributes, stated_attributes
from tvm_sparse_ext.frontend.readers.tables import INITIALIZERS

OPERATORS = sorted(
    op for op in CONVERTERS if not op.startswith("TFLite") and op not in (*IFS, *CASES, *LOOPS)
)
#: All that no converter takes or ignores. A new release of TensorFlow may add to these.
REFUSED = {
    "AsString": {"precision", "scientific", "shortest"},
    "DecodeProtoV2": {"message_format", "sanitize"},
}


def own_attributes(op):
    """Those that say more than the types and the number of the operands."""
    definition = op_def_registry.get(op)
    implied = {
        name
        for x in definition.input_arg
        for name in (x.type_attr, x.type_list_attr, x.number_attr)
    }
    return {
        attribute.name: attribute for attribute in definition.attr if attribute.name not in implied
    }


def test_every_attribute_is_used_or_ignored_or_refused():
    left = {
        op: names
        for op in OPERATORS
        if (names := own_attributes(op).keys() - CONVERTERS[op].attributes - CONVERTERS[op].ignores)
    }
    assert left == REFUSED


def test_the_readers_know_every_attribute_of_the_operators_that_they_resolve():
    used = """f then_branch else_branch branches cond body dtype shape key_index value_index
    vocab_size delimiter offset"""
    no_effect = """Tout output_shapes config config_proto executor_type container shared_name
    debug_name allowed_devices validate_shape use_locking parallel_iterations"""
    ops = ["Placeholder", *IFS, *CASES, *LOOPS, "PartitionedCall", "StatefulPartitionedCall"]
    ops += ["Assign", "AssignVariableOp", *VARIABLE_OPS, *INITIALIZERS]
    assert {name for op in ops for name in own_attributes(op)} == {
        *used.split(),
        *no_effect.split(),
    }


def test_a_converter_reads_the_attributes_that_it_takes():
    for op in OPERATORS:
        source = inspect.getsource(CONVERTERS[op].function)
        unread = [x for x in CONVERTERS[op].attributes if len(re.findall(rf"\b{x}\b", source)) < 2]
        assert (op, unread) == (op, [])


def test_what_a_converter_ignores_exists():
    declared = {}
    for op in OPERATORS:
        declared.setdefault(CONVERTERS[op].function, set()).update(own_attributes(op))
    assert [
        op for op in OPERATORS if CONVERTERS[op].ignores - declared[CONVERTERS[op].function]
    ] == []


@pytest.mark.parametrize(("op", "name"), [(op, x) for op in REFUSED for x in sorted(REFUSED[op])])
def test_the_rest_is_refused_unless_at_its_default(op, name):
    definition = tf.compat.v1.NodeDef(op=op)
    definition.attr[name].CopyFrom(own_attributes(op)[name].default_value)

    def check():
        require_known(
            Node("n", op, [], attributes(definition), stated=stated_attributes(definition))
        )

    check()
    kind = definition.attr[name].WhichOneof("value")
    setattr(definition.attr[name], kind, {"b": True, "i": 3, "s": b"text"}[kind])
    with pytest.raises(tse.UnsupportedOpError, match=f"with {name}="):
        check()


def test_an_attribute_from_a_later_tensorflow_is_refused():
    graph = trace(lambda x: tf.exp(x, "power"), ([2], "float32")).graph.as_graph_def()
    next(node for node in graph.node if node.op == "Exp").attr["base"].i = 2
    with pytest.raises(tse.UnsupportedOpError, match=r"Exp with base=2 \(1x\): 'power'"):
        tse.from_tensorflow(graph)


def test_a_keras_model_quantised_to_int8(tmp_path):
    keras.utils.set_random_seed(0)
    ids = keras.Input((3,), dtype="int32", name="ids")
    hidden = keras.layers.Embedding(50, 16)(ids)
    hidden = keras.layers.EinsumDense("abc,cd->abd", (3, 8), "relu")(hidden)
    model = keras.Model(ids, keras.layers.Dense(4)(keras.layers.Flatten()(hidden)))
    model.set_weights([normal(*weight.shape) for weight in model.get_weights()])
    model.quantize("int8")
    model.export(tmp_path, format="tf_saved_model", verbose=False)
    inputs = {"ids": np.arange(48, dtype="int32").reshape(16, 3)}
    assert_outputs(tse.compile(tmp_path)(inputs), served(tmp_path)(**inputs))
