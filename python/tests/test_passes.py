"""Each pass is an ordinary TVM pass that works alone."""

import re

import numpy as np
import pytest
import tensorflow as tf
import tvm
from cases.table import normal
from harness import assert_outputs, named, operators_in, oracle, relax_module, stock, trace
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext import transform
from tvm_sparse_ext.backend import pipeline, targets

GRAPH_PASSES = [
    "SimplifySparse",
    "FoldConstants",
    "FuseLookups",
    "GroupLookups",
    "PackMatmuls",
    "MergeChecks",
]
TABLES = [normal(9, 4), normal(8, 4), normal(7, 4)]


def model(indices, ids, shape):
    sparse = tf.SparseTensor(indices, ids, shape)
    pooled = [tf.nn.safe_embedding_lookup_sparse(tf.constant(table), sparse) for table in TABLES]
    return tf.nn.relu(tf.concat(pooled, 1) @ normal(12, 3) + normal(3))


@pytest.fixture(scope="module")
def mod():
    return tse.from_tensorflow(
        trace(model, ([None, 2], "int64"), ([None], "int64"), ([2], "int64"))
    )


INPUTS = named([[0, 0], [0, 1], [2, 0]], [1, 6, 3], [3, 2])


@pytest.mark.parametrize("name", GRAPH_PASSES)
def test_a_pass_alone_keeps_types_and_results(mod, name):
    with targets.host_target():
        result = getattr(transform, name)()(mod)
    assert relax.analysis.check_well_formed(result)
    tvm.ir.assert_structural_equal(result["main"].ty, mod["main"].ty)
    assert_outputs(stock(result)(INPUTS), oracle(model, *INPUTS.values()))


@pytest.mark.parametrize("name", transform.__all__)
def test_docstrings_show_the_change(name):
    text = getattr(transform, name).__doc__
    assert ("Before::" in text and "After" in text) or "` into `" in text


def test_the_model_becomes_three_kernels(mod):
    with targets.host_target():
        optimized = pipeline.optimize()(mod)
        kernels = pipeline.write_kernels()(optimized)
    assert [
        k
        for k in operators_in(kernels)
        if k not in ("after", "call_pure_packed", "tensor_to_shape")
    ] == [
        "check",
        "embedding_bags",
        "packed_matmul",
    ]
    parsed = tvm.script.from_source(optimized.script(show_meta=True))
    assert_outputs(stock(parsed)(INPUTS), oracle(model, *INPUTS.values()))


def test_the_named_pipeline_works_with_stock_build(mod):
    run = stock(mod, targets.host_target(), relax_pipeline="tvm_sparse")
    assert_outputs(run(INPUTS), oracle(model, *INPUTS.values()))


def test_identical_kernels_are_compiled_once():
    def layers(x):
        for i in range(4):
            x = tf.nn.relu(x @ (normal(8, 8) + i))
        return x

    with targets.host_target():
        kernels = pipeline.write_kernels()(
            pipeline.optimize()(tse.from_tensorflow(trace(layers, ([None, 8], "float32"))))
        )
    assert operators_in(kernels) == ["packed_matmul"] * 4


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (
            {"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"},
            r"vfmadd\d+ps\s+%ymm\d+, %ymm\d+, %ymm",
        ),
        (
            {"mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"},
            r"vfmadd\d+ps\s+%zmm\d+, %zmm\d+, %zmm",
        ),
        ({"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}, r"fmla\s+v\d+\.4s"),
    ],
)
def test_vector_width_comes_from_the_target(target, instruction):
    mod = tse.from_tensorflow(trace(lambda x: x @ normal(64, 128), ([None, 64], "float32")))
    executable = relax.build(
        mod, tvm.target.Target({"kind": "llvm", **target}), relax_pipeline="tvm_sparse"
    )
    assert len(re.findall(instruction, executable.mod.imports[0].inspect_source("asm"))) >= 12


def test_no_python_callback_reaches_an_executable(mod):
    for name in ("default", "tvm_sparse"):
        text = relax.build(mod, "llvm", relax_pipeline=name).as_text()
        assert "vm.builtin" in text and "relax.run" not in text and "py_func" not in text


def test_results_of_a_hand_written_module_do_not_share_memory():
    x = relax.Var("x", relax.TensorType([4], "float32"))
    bb = relax.BlockBuilder()
    with bb.function("main", [x]):
        doubled = bb.emit(x + x)
        bb.emit_func_output(
            [x, bb.emit(relax.op.reshape(x, (2, 2))), doubled, doubled, relax.const([1, 2])]
        )
    given = np.arange(4, dtype="float32")
    results = list(tse.compile(bb.get())(x=given).values())
    assert [r.tolist() for r in results] == [
        [0, 1, 2, 3],
        [[0, 1], [2, 3]],
        [0, 2, 4, 6],
        [0, 2, 4, 6],
        [1, 2],
    ]
    arrays = [given, *results]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def drivers_in(function, *specs):
    lowered = tse.api.lower(tse.from_tensorflow(trace(function, *specs)), targets.host_target())
    values = (b.value for block in lowered.mod["main"].body.blocks for b in block.bindings)
    callees = [getattr(getattr(value, "op", None), "name_hint", "") for value in values]
    return sum(name.startswith("driver") for name in callees)


def test_only_the_size_of_a_result_takes_a_further_driver():
    def filtered(x):
        for bound in range(4):
            x = tf.unique(tf.boolean_mask(x, x > bound)).y
        return x

    vector = [None], "int64"
    assert drivers_in(lambda x: tf.reduce_sum(filtered(x)), vector) == 1
    assert drivers_in(lambda x: [tf.unique(x).y, tf.reduce_sum(filtered(x))], vector) == 2


def test_a_driver_keeps_the_checks_of_a_hand_written_module():
    n, m = (tvm.tirx.Var(name, "int64") for name in "nm")

    def main(bb, x, y, z):
        x = bb.match_cast(bb.emit(x + y), relax.TensorType([m], "float32"))
        return relax.op.exp(bb.emit(relax.op.reshape(bb.emit(x * z), [2, 2])))

    model = tse.compile(relax_module(main, *(relax.TensorType([k], "float32") for k in (n, n, m))))
    assert model(named(*np.zeros((3, 4))))["output_0"].tolist() == [[1, 1], [1, 1]]
    for lengths in ((4, 3, 4), (4, 4, 5), (3, 3, 3)):
        with pytest.raises(tse.Error):
            model(named(*map(np.zeros, lengths)))


def test_more_kernels_than_one_driver_takes():
    def long(x):
        kept = tf.boolean_mask(x, x > 0)
        for _ in range(160):
            x = tf.cumsum(x)
        return tf.reduce_sum(kept) + x

    model, x = tse.compile(trace(long, ([None], "int32"))), np.int32([3, -1, 2])
    assert_outputs(model(x0=x), oracle(long, x))
