"""Every row of the conformance table, compiled, run and compared with TensorFlow."""

import functools
import os

import pytest
import tensorflow as tf
from cases import CASES
from cases.table import Bad, Fixed
from harness import BUILDS, assert_agrees, named, needs_cuda, needs_node, oracle, trace

import tvm_sparse_ext as tse
from tvm_sparse_ext.frontend.convert import CONVERTERS


@functools.cache
def expected_rows(name):
    case = CASES[name]
    expected = [oracle(case.function, *named(*row).values()) for row in case.rows]
    assert [result is None for result in expected] == [isinstance(row, Bad) for row in case.rows]
    return expected


@functools.cache
def traced(name, ranks, dtypes):
    """Sizes are left open, and ranks too where TensorFlow would refuse them while tracing."""
    try:
        return trace(
            CASES[name].function, *(([None] * r, d) for r, d in zip(ranks, dtypes, strict=True))
        )
    except ValueError:
        return trace(CASES[name].function, *((None, dtype) for dtype in dtypes))


def row_types(row, shapes):
    def shape(x):
        return x.shape if shapes == "static" or isinstance(x, Fixed) else (None,) * x.ndim

    return tuple(map(shape, row)), tuple(tf.as_dtype(x.dtype).name for x in row)


def imported(name, shapes, dtypes):
    function = traced(name, tuple(map(len, shapes)), dtypes)
    return tse.from_tensorflow(function, shape={f"x{i}": shape for i, shape in enumerate(shapes)})


ALL_ROWS = bool(os.environ.get("TVM_SPARSE_ALL_ROWS"))
CORE = ("SparseReshape", "SparseFillEmptyRows", "MatrixSetDiag", "SparseToDense", "chain")


def is_chosen(name, row, shapes, build, target):
    """Every row runs tuned on each target, and those of the core operators in each way on llvm.
    Builds take the time, so by default the rest runs the rows that share the first row's build."""
    on_llvm = name.startswith(CORE) or (shapes, build) == ("dynamic", "tuned")
    shares_build = row_types(row, shapes) == row_types(CASES[name].rows[0], shapes)
    return ALL_ROWS or target != "llvm" or on_llvm or shares_build


CUDA_SHAPES = ("dynamic", "static") if ALL_ROWS else ("dynamic",)
WAYS = [
    ("dynamic", "stock", "llvm"),
    ("static", "tuned", "llvm"),
    ("dynamic", "tuned", "llvm"),
    pytest.param("dynamic", "tuned", "wasm", marks=needs_node),
    *(pytest.param(shapes, "tuned", "cuda", marks=needs_cuda) for shapes in CUDA_SHAPES),
]


@pytest.mark.parametrize(("shapes", "build", "target"), WAYS)
@pytest.mark.parametrize("name", CASES)
def test_case(name, shapes, build, target):
    @functools.cache
    def compiled(*types):
        return BUILDS[build](imported(name, *types), target)

    for number, (row, expected) in enumerate(
        zip(CASES[name].rows, expected_rows(name), strict=True)
    ):
        if not is_chosen(name, row, shapes, build, target):
            continue
        print("row", number)
        try:
            model = compiled(*row_types(row, shapes))
        except tse.InvalidModelError:
            assert expected is None  # no input of these shapes could be valid
            continue
        assert_agrees(model, named(*row), expected)


# These have tests of their own, with the importers.
ELSEWHERE = {"Switch", "RefSwitch", "ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
ELSEWHERE |= {"HashTable", "HashTableV2", "LookupTableFind", "LookupTableSize"}
ELSEWHERE |= {op for op in CONVERTERS if op.startswith("Mutable")} | {"BoostedTreesBucketize"}


def test_every_operator_has_a_case():
    used = set()
    for name, case in CASES.items():
        for row in case.rows:
            function = traced(name, tuple(x.ndim for x in row), row_types(row, "static")[1])
            used |= operators_of(function.graph.as_graph_def())
    supported = {op for op in CONVERTERS if not op.startswith("TFLite")} - {"ControlTrigger"}
    assert supported - used - ELSEWHERE == set()


def operators_of(graph):
    return {
        node.op for node in [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    }
