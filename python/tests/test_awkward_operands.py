"""Every element-wise operator on negative, zero, tiny, huge and non-finite operands, in every
floating-point type. Each element is held to the tolerance of its own size."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from cases.dense import each
from harness import BUILDS, TARGETS, TOLERANCES, WASM, assert_outputs, named, oracle, trace, tuned
from tensorflow.python.framework import op_def_registry

import tvm_sparse_ext as tse
from tvm_sparse_ext.frontend.convert import CONVERTERS

SIZES = [0, 1e-20, 1e-7, 1e-3, 0.1, 0.3, 0.5, 0.9, 1, 1.5, 2, 2.5, 3, 9, 15, 20, 80, 88.5, 100, 1e4]
#: TensorFlow computes these from `exp(x) - 1` or `1 + exp(x)`, so only to the last bit of 1.
CANCELLING = ("Elu", "Selu", "Softplus")
OTHER_OPERANDS = {
    "AccumulateNV2",
    "AddN",
    "Cast",
    "SelectV2",
    "LogicalAnd",
    "LogicalOr",
    "LogicalNot",
}
OTHER_OPERANDS |= {"BitwiseAnd", "BitwiseOr", "BitwiseXor"}
OPERATORS = sorted({op for op, c in CONVERTERS.items() if c.elementwise} - OTHER_OPERANDS)


def operands(dtype, target):
    """Every pair of awkward numbers, and ones. Whole vectors, as Eigen treats a rest apart."""
    limits = ml_dtypes.finfo(dtype)
    tiny, sizes = float(limits.tiny), [*SIZES, 1e10, 1e30, np.inf, np.nan]
    keeps_denormals = target == "wasm" or (dtype, target) == ("float64", "cuda")
    if not keeps_denormals:  # which these lead to
        # TensorFlow's own bfloat16 kernels disagree on denormal operands.
        sizes += [tiny * 2, float(limits.max), *([4, 5] if dtype == "bfloat16" else [tiny / 4] * 2)]
    with np.errstate(over="ignore"):
        numbers = np.array([*sizes, *(-size for size in sizes)]).astype(dtype)
    x, y = (grid.ravel().copy() for grid in np.meshgrid(numbers, numbers))
    return x, y, np.ones_like(x)


def apply(op, *xs):
    return each(op)(*xs[: len(op_def_registry.get(op).input_arg)])[0]


def has_kernel(op, xs):
    try:
        apply(op, *xs)
    except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
        return False
    return True


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("target", [*TARGETS, WASM])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_every_operator(dtype, target):
    xs = operands(dtype, target)
    ops = [op for op in OPERATORS if has_kernel(op, xs)]
    assert len(ops) > 50

    def function(*xs):
        return {op: apply(op, *xs) for op in ops}

    actual = tuned(trace(function, *[([None], dtype)] * 3), target)(named(*xs))
    for op, expected in oracle(function, *xs).items():
        assert actual[op].dtype == expected.dtype
        ours, theirs = actual[op].astype("float64"), expected.astype("float64")
        if op == "Erf":  # for a huge float64 some releases of TensorFlow give NaN
            theirs = np.where(np.isnan(theirs), np.sign(xs[0].astype("float64")), theirs)
        limits = ml_dtypes.finfo(dtype)
        least = limits.eps if op in CANCELLING else limits.tiny * (dtype != "float16")
        np.testing.assert_allclose(ours, theirs, TOLERANCES[dtype], float(least), err_msg=op)


@pytest.mark.parametrize("build", ["tuned", "stock"])
def test_an_operand_with_itself(build):
    def function(x):
        ops = "Sub RealDiv SquaredDifference Equal NotEqual LessEqual GreaterEqual Less".split()
        return {op: tf.cast(apply(op, x, x), "float64") for op in ops}

    x = np.float32([np.nan, np.inf, -np.inf, 0, 2])
    model = BUILDS[build](tse.from_tensorflow(trace(function, ([None], "float32"))))
    assert_outputs(model(named(x)), oracle(function, x))
