"""The four core operators as Relax operators: builders, types, printing and fusion."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tvm
from harness import BUILDS, assert_close, named, operators_in, relax_module, stock
from tvm import relax, te, tirx

import tvm_sparse_ext as tse
from tvm_sparse_ext import op
from tvm_sparse_ext.backend import pipeline
from tvm_sparse_ext.ir.values import constant, known_shape

n, m = tirx.Var("n", "int64"), tirx.Var("m", "int64")


def tensor(*shape, dtype="int64"):
    return relax.TensorType(list(shape), dtype)


def floats(*shape):
    return tensor(*shape, dtype="float32")


def unknown(rank, dtype="int64"):
    return relax.TensorType(None, dtype, ndim=rank)


def infer(builder, *types):
    ty = relax.BlockBuilder().normalize(builder(*(relax.Var("x", ty) for ty in types))).ty
    return [known_shape(t) or t.ndim for t in getattr(ty, "fields", [ty])]


CALLS = {
    "sparse_reshape": (op.sparse_reshape, tensor(n, 3), tensor(3), tensor(2)),
    "sparse_fill_empty_rows": (
        lambda i, v: op.sparse_fill_empty_rows(i, v, [4, 3], -1.5, node='it\'s "odd"\n'),
        tensor(n, 2),
        floats(n),
    ),
    "matrix_set_diag": (
        lambda x, d: op.matrix_set_diag(x, d, (-1, 2), "LEFT_RIGHT"),
        floats(n, m),
        unknown(2, "float32"),
    ),
    "sparse_to_dense": (
        lambda i, s, v: op.sparse_to_dense(i, s, v, 2, False),
        tensor(n, 2),
        tensor(2),
        floats(n),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_survives_printing_and_json(name):
    builder, *types = CALLS[name]
    mod = relax_module(lambda bb, *xs: op.emit(bb, builder(*xs)), *types)
    assert relax.analysis.check_well_formed(mod)
    assert f"R.sparse.{name}(" in mod.script()
    tvm.ir.assert_structural_equal(tvm.script.from_source(mod.script(show_meta=True)), mod)
    # This crashes with some releases of tvm-ffi, which is why the pair is pinned.
    tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(mod)), mod)


def test_importing_the_op_package_registers_the_operators():
    code = "import tvm, tvm_sparse_ext.op; tvm.ir.Op.get('relax.sparse.sparse_reshape')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_known_sizes_are_kept():
    def same(actual, expected):
        assert str(actual) == str(expected)

    same(infer(op.sparse_reshape, tensor(n, 3), tensor(3), tensor(2)), [[n, 2], [2]])
    same(infer(op.sparse_reshape, unknown(2), unknown(1), unknown(1)), [2, 1])
    fill = op.sparse_fill_empty_rows
    same(infer(lambda i, v: fill(i, v, [m, 5], 0), tensor(n, 2), floats(n)), [2, 1, [m], [n]])
    same(infer(lambda i, v, s: fill(i, v, s, 0), unknown(2), floats(7), tensor(2)), [2, 1, 1, [7]])
    same(infer(op.matrix_set_diag, floats(n, 3, m), unknown(2, "float32")), [[n, 3, m]])
    same(infer(lambda i, v: op.sparse_to_dense(i, [m, 4], v), tensor(n, 2), floats()), [[m, 4]])
    same(
        infer(
            lambda i, v: op.sparse_to_dense(i, relax.const([3, 4], "int64"), v),
            unknown(2),
            floats(),
        ),
        [[3, 4]],
    )
    same(infer(op.sparse_to_dense, tensor(n, 3), unknown(1), floats(n)), [3])


def test_a_data_dependent_size_is_one_fresh_symbol():
    def fill(bb, indices, values, shape):
        new_indices, new_values, empty, _ = op.emit(
            bb, op.sparse_fill_empty_rows(indices, values, shape, 0)
        )
        (filled, width), [count], [rows] = map(
            known_shape, (new_indices.ty, new_values.ty, empty.ty)
        )
        assert (
            filled.same_as(count)
            and not filled.same_as(n)
            and not rows.same_as(filled)
            and width == 2
        )
        return relax.op.exp(new_values)

    run = stock(relax_module(fill, tensor(n, 2), floats(n), tensor(2)))
    assert_close(
        run(named([[1, 0]], np.float32([1]), [2, 2]))["output_0"], np.exp(np.float32([0, 1]))
    )


@pytest.mark.parametrize(
    ("builder", "types", "message"),
    [
        (
            op.sparse_reshape,
            [tensor(4), tensor(1), tensor(2)],
            r"rank 2.*int64\[4\], int64\[1\], int64\[2\]",
        ),
        (
            op.sparse_reshape,
            [tensor(n, 2, dtype="int32"), tensor(2), tensor(2)],
            r"must be int64.*int32\[n, 2\]",
        ),
        (op.sparse_reshape, [tensor(n, 2), tensor(3), tensor(2)], "a column for each size"),
        (
            op.sparse_fill_empty_rows,
            [tensor(4, 2), floats(3), tensor(2), floats()],
            r"one value.*\[4, 2\].*\[3\]",
        ),
        (
            op.sparse_fill_empty_rows,
            [tensor(4, 2), floats(4), tensor(2), tensor()],
            "default_value must be float32",
        ),
        (op.matrix_set_diag, [floats(3), floats(3)], "rank 2 or more"),
        (
            op.matrix_set_diag,
            [floats(n, 3, 3), floats(3)],
            r"rank 2.*float32\[n, 3, 3\], float32\[3\]",
        ),
        (op.matrix_set_diag, [floats(3, 3), tensor(3)], "diagonal must be float32"),
        (
            lambda x, d: op.matrix_set_diag(x, d, (1, 0)),
            [floats(3, 3), floats(3)],
            "lowest diagonal first",
        ),
        (lambda x, d: op.matrix_set_diag(x, d, []), [floats(3, 3), floats(3)], "k must be"),
        (lambda x, d: op.matrix_set_diag(x, d, [0, 0, 0]), [floats(3, 3), floats(3)], "k must be"),
        (lambda x, d: op.matrix_set_diag(x, d, [[0]]), [floats(3, 3), floats(3)], "k must be"),
        (
            lambda x, d: op.matrix_set_diag(x, d, 0, "right_left"),
            [floats(3, 3), floats(3)],
            "align must be",
        ),
        (op.sparse_to_dense, [floats(n, 2), tensor(2), floats(n)], "must be int32 or int64"),
        (op.sparse_to_dense, [unknown(2), unknown(1), floats(n)], "fix the rank"),
        (op.sparse_to_dense, [unknown(-1), tensor(2), floats(n)], "known rank"),
    ],
)
def test_wrong_operands_are_refused_with_their_shapes(builder, types, message):
    with pytest.raises(tse.InvalidInputError, match=message):
        infer(builder, *types)


def fused(mod):
    passes = [
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
    ]
    return tvm.transform.Sequential([*passes, relax.transform.FuseTIR()])(mod)


@pytest.mark.parametrize("shapes", [[(3, 4), (3,)], [(n, n), (n,)], [(n, m), (3,)]], ids=str)
def test_set_diag_fuses_with_its_neighbours(shapes):
    mod = fused(
        relax_module(
            lambda _, x, d: relax.op.exp(op.matrix_set_diag(x + x, d)),
            *(floats(*s) for s in shapes),
        )
    )
    not_compute = ("check", "call_pure_packed", "shape_of")
    kernels = [name for name in operators_in(mod) if name not in not_compute]
    assert kernels == ["fused_add_matrix_set_diag_tir_exp"]
    x = np.ones((3, 3 if shapes[0][0] is shapes[0][1] else 4), "float32")
    expected = np.exp(np.where(np.eye(*x.shape), 0, 2)).astype("float32")
    assert_close(stock(mod)(named(x, np.zeros(3, "float32")))["output_0"], expected)


def test_the_index_stage_of_reshape_fuses_with_its_neighbours():
    def reshape(bb, indices, shape, new_shape):
        reshaped, _ = op.emit(
            bb, op.sparse_reshape(indices + relax.const(1, "int64"), shape, new_shape)
        )
        return reshaped * relax.const(10, "int64")

    mod = relax_module(reshape, tensor(n, 2), tensor(2), tensor(2))
    assert "fused_add_reshape_indices" in operators_in(fused(mod))
    # FuseOps does not look into the tuple of results itself.
    mod = fused(tse.transform.ForwardAliases()(relax.transform.LegalizeOps()(mod)))
    assert operators_in(mod) == ["reshape_plan", "fused_add_reshape_indices_multiply"]
    assert stock(mod)(named([[0, 1]], [2, 3], [3, 2]))["output_0"].tolist() == [[20, 10]]


def chain(bb, indices, values, shape):
    indices, shape = op.emit(bb, op.sparse_reshape(indices, shape, [3, -1]))
    indices, values, _, _ = op.emit(bb, op.sparse_fill_empty_rows(indices, values, shape, 1))
    dense = op.emit(bb, op.sparse_to_dense(indices, shape, values))
    return op.matrix_set_diag(dense, constant(np.full(2, 8).astype(values.ty.dtype.dtype)))


CHAINED = [[8, 2], [1, 8], [0, 3]]


@pytest.mark.parametrize(
    "build",
    [
        lambda mod: stock(mod, exec_mode="compiled"),
        lambda mod: stock(
            mod, relax_pipeline=relax.get_default_pipeline(tvm.target.Target("llvm"))
        ),
        lambda mod: stock(mod, relax_pipeline=pipeline.NAME),
        tse.compile,
    ],
    ids=["compiled", "fusing pipeline", "our pipeline", "tse.compile"],
)
def test_every_way_to_build_takes_unknown_sizes(build):
    run = build(relax_module(chain, unknown(2), unknown(1), tensor(2)))
    assert run(named([[0, 1], [1, 2]], [2, 3], [2, 3]))["output_0"].tolist() == CHAINED
    with pytest.raises(tse.InvalidInputError, match="row 3 is not in"):
        run(named([[0, 1], [2, 1]], [2, 3], [2, 3]))


def test_tvm_compile():
    machine = relax.VirtualMachine(
        tvm.compile(relax_module(chain, tensor(n, 2), tensor(n), tensor(2)), "llvm"), tvm.cpu()
    )
    inputs = named([[0, 1], [1, 2]], [2, 3], [2, 3]).values()
    assert machine["main"](*map(tvm.runtime.tensor, inputs)).numpy().tolist() == CHAINED


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_types_that_tensorflow_lacks(dtype, build):
    run = BUILDS[build](relax_module(chain, tensor(n, 2), tensor(n, dtype=dtype), tensor(2)))
    result = run(named([[0, 1], [1, 2]], np.array([2, 3], getattr(ml_dtypes, dtype)), [2, 3]))[
        "output_0"
    ]
    assert result.dtype == dtype and result.astype(int).tolist() == CHAINED


def test_kernels_work_on_their_own():
    indices, values = te.placeholder((n, 2), "int64"), te.placeholder((n,), "float32")
    old, new = te.placeholder((2,), "int64"), te.placeholder((2,), "int64")
    default, ones = te.placeholder((), "float32"), te.placeholder((2,), "float32")
    reshaped, _ = tse.kernels.sparse_reshape(indices, old, new)
    result = tse.kernels.matrix_set_diag(
        tse.kernels.sparse_to_dense(reshaped, [3, 2], values, default), ones
    )
    assert reshaped.op.tag == result.op.tag == "injective"
    kernel = tvm.compile(
        te.create_prim_func([indices, old, new, values, default, ones, result]), "llvm"
    )
    arrays = [
        [[0, 1], [1, 2]],
        [2, 3],
        [3, -1],
        *map(np.float32, ([2, 3], 0, [8, 8], np.zeros((3, 2)))),
    ]
    tensors = [tvm.runtime.tensor(np.array(array)) for array in arrays]
    kernel(*tensors)
    assert tensors[-1].numpy().tolist() == [[8, 2], [0, 8], [0, 3]]
