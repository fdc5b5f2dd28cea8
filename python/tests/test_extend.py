"""Converters and operators from outside. docs/extending.md adds both, and is run too."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tvm
from harness import relax_module, save, trace
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext.frontend.registry import CONVERTERS
from tvm_sparse_ext.op.definition import SCRIPT_NAMESPACE
from tvm_sparse_ext.tools import cli


def test_a_converter_is_replaced_only_on_request(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Abs", CONVERTERS["Abs"])
    with pytest.raises(ValueError, match="override=True"):
        tse.extend.converter("Abs")(lambda c, x: x)
    tse.extend.converter("Abs", override=True)(lambda c, x: c.apply(relax.op.add, x, x))
    assert tse.compile(trace(tf.abs, ([None], "float32")))(x0=[-2])["output_0"] == -4


def test_a_legalization_is_replaced_by_a_later_one():
    scale = tse.extend.Operator("test_scale", "data: Tensor")
    scale.relation(lambda data: data.ty)
    mod = relax_module(lambda bb, x: scale(x), relax.TensorType([2], "float32"))
    for factor in (2, 3):

        def scaled(x, factor=factor):
            return tse.extend.injective("scaled", x.shape, lambda i: x[i] * factor)

        tse.extend.find_operator("test_scale").is_kernel(scaled)
        assert tse.compile(mod)(x0=[1, 2])["output_0"].tolist() == [factor, 2 * factor]
    with pytest.raises(ValueError, match="already"):
        tse.extend.Operator("test_scale", "data: Tensor")


def test_the_command_imports_an_extension(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CONVERTERS, "Abs", CONVERTERS["Abs"])
    (tmp_path / "no_abs.py").write_text(
        "import tvm_sparse_ext as tse\ntse.extend.converter('Abs', override=True)(lambda c, x: x)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    folder = save(tmp_path / "saved", lambda x: {"y": tf.abs(x)}, tf.TensorSpec([None]))
    command = ["compile", str(folder), "-o", str(tmp_path / "model.tvm"), "--extension"]
    assert (
        cli.main([*command, "no_abs"]) == 0 and tse.load(tmp_path / "model.tvm")(x=[-1])["y"] == -1
    )
    assert cli.main([*command, "absent"]) == 1 and "extension absent" in capsys.readouterr().err


def test_every_operator_declares_its_arguments():
    for name in vars(SCRIPT_NAMESPACE):
        operator = tvm.ir.Op.get(f"relax.sparse.{name}")
        assert operator.arguments and operator.num_inputs in (-1, len(operator.arguments))
    names = [argument.name for argument in tvm.ir.Op.get("relax.sparse.sparse_reshape").arguments]
    assert names == ["sparse_indices", "prev_shape", "new_shape"]


@pytest.mark.parametrize(
    ("operands", "message"),
    [(1, "it takes left, right"), (3, "it takes left, right"), (None, "right must be a tensor")],
)
def test_a_call_is_checked_against_them(operands, message):
    x = relax.const(np.eye(2, dtype="float32"))
    arguments = [x] * operands if operands else [x, relax.ShapeExpr([2, 2])]
    with pytest.raises(tse.InvalidInputError, match=message):
        relax.BlockBuilder().normalize(relax.Call(tvm.ir.Op.get("relax.sparse.matmul"), arguments))


def test_importing_the_operators_registers_the_pipeline():
    code = "import tvm_sparse_ext.op, tvm; print(tvm.relax.get_pipeline('tvm_sparse').info.name)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tvm_sparse\n"
