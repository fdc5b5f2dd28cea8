"""A whole function as one program: in an artefact, and wrapped for the VM."""

import gc
import re

import numpy as np
import pytest
import tensorflow as tf
import tvm
from c_calls import CModel
from cases.table import normal
from harness import (
    assert_agrees,
    assert_outputs,
    edit_manifest,
    named,
    oracle,
    relax_module,
    stock,
    trace,
    tuned,
)
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext import api
from tvm_sparse_ext.backend import build, pipeline, targets
from tvm_sparse_ext.backend.program.frame import MemoryPlan, Tensor
from tvm_sparse_ext.runtime.vm.model import VmModel


def wrapped(mod):
    assert "external_mods" in pipeline.get_pipeline()(mod).attrs
    return stock(mod, targets.host_target(), relax_pipeline="tvm_sparse")


BOTH = pytest.mark.parametrize("compiled", [tuned, wrapped])
VECTOR = [None], "int64"


def filtered(x):
    for bound in range(3):
        x = tf.unique(tf.boolean_mask(x, x > bound)).y
    return [x, tf.reduce_sum(x), x, tf.gather(tf.range(5), x)]


def branches(x):
    early = tf.cumsum(x)

    def inner():
        kept = tf.boolean_mask(early, x > 1)
        return tf.cond(
            tf.size(kept) > 2, lambda: tf.gather(tf.range(50, dtype="int64"), kept), lambda: kept
        )

    chosen = tf.cond(tf.reduce_sum(x) > 3, inner, lambda: tf.gather(early, x))
    later = tf.cumsum(tf.cumsum(tf.cumsum(x)))  # these take the slots that the branches have left
    return [tf.cumsum(chosen), chosen, later + early]


def long(x):
    kept = tf.boolean_mask(x, x > 0)
    for _ in range(160):
        x = tf.cumsum(x) % 1000
    return tf.reduce_sum(kept) + x


@BOTH
@pytest.mark.parametrize("function", [filtered, branches, long])
def test_sizes_branches_and_long_chains(compiled, function):
    run = compiled(tse.from_tensorflow(trace(function, VECTOR)))
    rng = np.random.default_rng(0)
    rows = [[], [0], [2, 0, 1], [4, 4, 3], [2, 3, 2, 2], [99], [30, 30, 30], [-1], [0] * 5000]
    for row in [*rows, rng.integers(0, 5, 100_000), *rows]:
        x = np.array(row, "int64")
        assert_agrees(run, named(x), oracle(function, x))


@BOTH
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_a_kernel_with_more_operands_than_registers(compiled, dtype):
    def function(x):
        return tf.concat([x[:, i % 7 : i % 7 + 1 + i // 60] for i in range(70)] + [x], 1)

    x = normal(5, 9).astype(dtype)
    run = compiled(tse.from_tensorflow(trace(function, ([None, 9], dtype))))
    assert_outputs(run(named(x)), oracle(function, x))


def test_a_chain_takes_turns_in_a_few_slots():
    mod, target = tse.from_tensorflow(trace(long, VECTOR)), targets.host_target()
    program, _ = build.lower_to_program(
        pipeline.optimize(target)(mod), api.signature_of(mod), target
    )
    assert program.slot_count <= 6 and len(program.kernels) < 12 < len(program.functions)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.integers(0, 9)), max_size=40))
def test_tensors_that_live_together_never_share_a_slot(steps):
    plan, live, results = MemoryPlan(), [], []
    for size, is_result, ending in steps:
        slot = plan.take(size, is_result)
        assert slot not in results and not any(slot in tensor.slots for tensor in live)
        results += [slot] * is_result
        live.append(
            Tensor(None, [], "int8", frozenset([slot, *(live[0].slots if size and live else ())]))
        )
        plan.hold(live[-1])
        if ending < len(live):
            plan.let_go(live.pop(ending))


@BOTH
def test_the_checks_of_a_hand_written_module(compiled):
    n, m = (tvm.tirx.Var(name, "int64") for name in "nm")

    def main(bb, x, y, z):
        x = bb.match_cast(bb.emit(x + y), relax.TensorType([m], "float32"))
        return relax.op.exp(bb.emit(relax.op.reshape(bb.emit(x * z), [2, 2])))

    run = compiled(relax_module(main, *(relax.TensorType([k], "float32") for k in (n, n, m))))
    assert run(named(*np.zeros((3, 4))))["output_0"].tolist() == [[1, 1], [1, 1]]
    for lengths in ((4, 3, 4), (4, 4, 5), (3, 3, 3)):
        with pytest.raises(tse.InvalidInputError, match="a size is . where . is expected"):
            run(named(*map(np.zeros, lengths)))


@pytest.mark.parametrize("size", [4, 40_000])
def test_results_of_a_hand_written_module_do_not_share_memory(size):
    def main(bb, x):
        doubled = bb.emit(x + x)
        views = [bb.emit(relax.op.reshape(y, (2, size // 2))) for y in (x, doubled)]
        return relax.Tuple(
            [x, doubled, doubled, *views, relax.const(np.arange(size, dtype="float32"))]
        )

    x = np.arange(size, dtype="float32")
    results = list(tuned(relax_module(main, relax.TensorType([size], "float32")))(x0=x).values())
    assert [y.ravel()[1] for y in results] == [1, 2, 2, 1, 2, 1]
    arrays = [x, *results]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_on_the_vm_tuples_nest_operands_are_checked_and_results_outlive_the_code(tmp_path):
    def main(bb, x):
        return relax.Tuple([relax.Tuple([bb.emit(x + x)]), relax.Tuple([x, bb.emit(x * x)])])

    mod = relax_module(main, relax.TensorType([2, 2], "float32"))
    relax.build(mod, "llvm", relax_pipeline="tvm_sparse").export_library(tmp_path / "model.so")
    run = relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "model.so"), tvm.cpu())["main"]
    x = np.float32([[1, 2], [3, 4]])
    for wrong in (x.astype("float64"), x[0], x[:1], 3):
        with pytest.raises(tse.InvalidInputError, match="'x0' must be"):
            run(wrong if isinstance(wrong, int) else tvm.runtime.tensor(wrong))
    with pytest.raises(tse.InvalidInputError, match="must be a compact"):
        run(x.T)
    [doubled], [same, squared] = run(tvm.runtime.tensor(x))
    del run
    gc.collect()
    assert [y.numpy()[1, 1] for y in (doubled, same, squared)] == [8, 4, 16]


def test_a_module_that_needs_the_vm_still_runs_there(tmp_path):
    def main(bb, x):
        same = relax.call_pure_packed("vm.builtin.reshape", x, relax.ShapeExpr([2]), ty_args=x.ty)
        return bb.emit(same) + x

    mod = relax_module(main, relax.TensorType([2], "float32"))
    tse.compile(mod).save(tmp_path)
    model = tse.load(tmp_path, threads=1)
    assert isinstance(model, VmModel) and not (tmp_path / "tvm_sparse.h").exists()
    for run in (model, stock(mod, relax_pipeline="tvm_sparse")):
        assert run(named([1, 2]))["output_0"].tolist() == [2, 4]


def test_names_stay_text_in_generated_code(tmp_path):
    names = ['a", !dbg !7 %s %n \\00', "@__tvm_parallel_lambda\ndefine private é", "weights"]
    parameters = [relax.Var(name, relax.TensorType([2], "int64")) for name in names]
    bb = relax.BlockBuilder()
    with bb.function("main", parameters):
        data, indices, _ = map(bb.emit, parameters)
        bb.emit_func_output(bb.emit(tse.op.gather(data, indices, node=" ".join(names))))
    tuned(bb.get()).save(tmp_path)
    edit_manifest(lambda m: m.update(weights=m.pop("weights")))(tmp_path)  # now after the names
    for run in (tse.load(tmp_path), CModel(tmp_path)):
        assert run(dict.fromkeys(names, np.array([1, 0])))["output_0"].tolist() == [0, 1]
        with pytest.raises(Exception, match=re.escape(" ".join(names))):
            run(dict.fromkeys(names, np.array([1, 2])))
        with pytest.raises(Exception, match=re.escape(f"input {names[0]!r} must be int64[2]")):
            run(dict.fromkeys(names, np.array([1])))


def test_the_vm_sees_each_kernel_without_the_pass():
    mod = tse.from_tensorflow(trace(filtered, VECTOR))
    with tvm.transform.PassContext(disabled_pass=["WholeProgram"]):
        assert "external_mods" not in pipeline.get_pipeline()(mod).attrs
