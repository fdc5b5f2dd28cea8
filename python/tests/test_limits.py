"""Small files that stand for huge models, each imported under a cap on memory and CPU time."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from harness import named, operators_in, trace

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import targets

FLOAT, INT32 = tf.float32.as_datatype_enum, tf.int32.as_datatype_enum


def add_node(nodes, name, op, *inputs, **attributes):
    node = nodes.add(name=name, op=op, input=inputs)
    for key, value in attributes.items():
        node.attr[key].CopyFrom(tf.compat.v1.AttrValue(**value))
    return name


def add_constant(graph, name, values, shape=None):
    """The last value fills the shape."""
    tensor = tf.make_tensor_proto(values)
    if shape is not None:
        tensor = tf.make_tensor_proto(values[0])
        tensor.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
        tensor.float_val.extend(values[1:])
    return add_node(graph.node, name, "Const", value={"tensor": tensor})


def with_input():
    graph = tf.compat.v1.GraphDef()
    vector = tf.TensorShape([None]).as_proto()
    add_node(graph.node, "x", "Placeholder", dtype={"type": FLOAT}, shape={"shape": vector})
    return graph


def calls(depth, width, last="Neg"):
    """Each function calls the next `width` times."""
    graph = with_input()
    for level in range(depth):
        function = graph.library.function.add()
        function.signature.name = f"f{level}"
        function.signature.input_arg.add(name="x", type=FLOAT)
        function.signature.output_arg.add(name="y", type=FLOAT)
        callee, value = f"f{level + 1}" if level + 1 < depth else last, "x"
        for number in range(width):
            value = add_node(function.node_def, f"n{number}", callee, value) + ":y:0"
        function.ret["y"] = value
    add_node(graph.node, "y", "f0", "x")
    return graph


def with_first_element(graph, value):
    """`y` is `x` plus the element of `value` at 0, which is found only at run time."""
    zero = add_node(graph.node, "zero", "Cast", "x", DstT={"type": INT32})
    add_node(graph.node, "y", "Gather", value, zero)
    return graph


def doubled(first):
    graph = with_input()
    value, axis = add_constant(graph, "c", first), add_constant(graph, "axis", 0)
    for number in range(40):
        value = add_node(graph.node, f"c{number}", "ConcatV2", value, value, axis)
    return with_first_element(graph, value)


def outer_sum():
    graph, steps = with_input(), np.arange(100_000, dtype="float32")
    column, row = add_constant(graph, "a", steps[:, None]), add_constant(graph, "b", steps[None])
    return with_first_element(graph, add_node(graph.node, "sum", "AddV2", column, row))


def filled(values):
    graph = with_input()
    return with_first_element(graph, add_constant(graph, "c", values, [2**40]))


def split(parts):
    graph = with_input()
    axis = add_constant(graph, "axis", 0)
    add_node(graph.node, "y", "Split", axis, "x", num_split={"i": parts})
    return graph


def pruned_tflite():
    """A pruned matrix whose shape has been changed to 2^60 elements."""
    weights = np.zeros((31, 29), "float32")
    weights[::7, ::5] = 1
    function = trace(lambda x: x @ weights, ([1, 31], "float32"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    return converter.convert().replace(
        np.int32([2, 29, 31]).tobytes(), np.int32([2, 2**30, 2**30]).tobytes()
    )


MODELS = {
    "calls that double": (lambda: calls(60, 2), "InvalidModelError.*1,000,000 nodes"),
    "deep calls": (lambda: calls(101, 1), "InvalidModelError.*deeper than 100"),
    "the deepest calls": (lambda: calls(100, 1), r"\[-0.\]"),
    "recursion": (lambda: calls(3, 2, last="f0"), "InvalidModelError.*deeper than 100"),
    "doubled numbers": (lambda: doubled([1.0, 2.0]), "InvalidInputError.*memory limit"),
    "doubled strings": (lambda: doubled([b"a" * 1000, b""]), "InvalidInputError.*memory limit"),
    "an outer sum": (outer_sum, r"\[\[0.0000e\+00 1.0000e\+00 .* 9.9999e\+04\]\]"),
    "one value": (lambda: filled([7.0]), r"\[7.\]"),
    "two values": (lambda: filled([7.0, 8.0]), "InvalidModelError.*constant elements"),
    "many outputs": (lambda: split(2**31 - 1), "InvalidModelError.*10,000 outputs"),
    "a pruned matrix": (pruned_tflite, "InvalidModelError.*constant elements"),
}
CAPPED = """
import json, resource, sys, time
import tvm_sparse_ext as tse
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        outcome = str(tse.compile(path)(x=[0])["y"])
    except tse.Error as error:
        outcome = repr(error)
    print(json.dumps(outcome), flush=True)
"""


def test_each_limit_under_a_cap(tmp_path):
    paths = []
    for name, (make, _) in MODELS.items():
        model = make()
        paths.append(tmp_path / f"{name}.{'tflite' if isinstance(model, bytes) else 'pb'}")
        paths[-1].write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    result = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    outcomes = dict(zip(MODELS, map(json.loads, result.stdout.splitlines()), strict=False))
    wrong = {
        name: outcomes.get(name)
        for name, (_, expected) in MODELS.items()
        if not re.match(expected, outcomes.get(name, ""), re.DOTALL)
    }
    assert not wrong, result.stderr[-1000:]


def test_constants_are_folded_up_to_the_limit():
    def operators(size):
        steps = np.arange(size, dtype="float32")
        function = trace(lambda i: tf.gather(tf.add(steps[:, None], steps), i), ([], "int32"))
        with targets.host_target():
            return operators_in(tse.transform.FoldConstants()(tse.from_tensorflow(function)))

    assert operators(100) == ["gather"] and operators(10_000) == ["add", "gather"]


def test_the_calls_of_a_function_share_its_constants(tmp_path):
    table = np.arange(50_000, dtype="float32")
    look_up = tf.function(lambda ids: tf.gather(table, ids))
    model = tse.compile(trace(lambda x: [look_up(x + i) for i in range(3)], ([None], "int32")))
    assert [y.tolist() for y in model(x0=[5]).values()] == [[5], [6], [7]]
    model.save(tmp_path / "model.tvm")
    assert next(tmp_path.glob("*/weights-*")).stat().st_size < table.nbytes + 1000


@pytest.mark.parametrize(
    "function",
    [
        lambda n: tf.range(n),
        lambda n: tf.cumsum(tf.range(n))[-1],
        lambda n: tf.gather(tf.pad(tf.range(n - 2), [[1, 1]]), 1),
    ],
    ids=["an output", "between kernels", "inside a kernel"],
)
def test_the_memory_limit_can_be_set(function):
    model = tse.compile(trace(function, ([], "int32")), memory_limit=4000)
    with pytest.raises(tse.InvalidInputError, match="memory limit"):
        model(x0=1001)
    assert model(named(np.int32(1000)))["output_0"].tolist() == function(1000).numpy().tolist()
