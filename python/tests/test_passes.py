"""Each pass is an ordinary TVM pass that works alone."""

import re

import pytest
import tensorflow as tf
import tvm
import tvm_ffi
from cases.table import normal
from harness import assembly, assert_outputs, named, operators_in, oracle, stock, trace
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext import transform
from tvm_sparse_ext.backend import pipeline, targets

PASSES = {name: getattr(transform, name) for name in transform.__all__}
PASSES["WholeProgram"] = tse.backend.WholeProgram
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


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_alone_and_without_a_target_keeps_types_and_results(mod, name):
    result = PASSES[name]()(mod)
    assert relax.analysis.check_well_formed(result)
    tvm.ir.assert_structural_equal(result["main"].ty, mod["main"].ty)
    if not tvm_ffi.structural_equal(result, mod):
        assert_outputs(stock(result)(INPUTS), oracle(model, *INPUTS.values()))


@pytest.mark.parametrize("name", ["ScheduleKernels", "FlushDenormals", "WholeProgram"])
def test_a_pass_on_kernels_works_after_stock_legalization(name):
    def function(x):
        return tf.reduce_sum(tf.exp(tf.boolean_mask(x, x > 0)))

    mod = relax.transform.LegalizeOps()(tse.from_tensorflow(trace(function, ([None], "float32"))))
    result, x = PASSES[name]()(mod), normal(99)
    assert result.script() != mod.script()
    assert_outputs(stock(result)(named(x)), oracle(function, x))


@pytest.mark.parametrize("name", PASSES)
def test_docstrings_show_the_change(name):
    text = PASSES[name].__doc__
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
    code = assembly(mod, tvm.target.Target({"kind": "llvm", **target}))
    assert len(re.findall(instruction, code)) >= 12


def test_no_python_callback_reaches_an_executable(mod):
    for name in ("default", "tvm_sparse"):
        text = relax.build(mod, "llvm", relax_pipeline=name).as_text()
        assert "call" in text and "relax.run" not in text and "py_func" not in text
