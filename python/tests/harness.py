"""Compiles a model in one of the ways that users do, and compares it with TensorFlow."""

import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import textwrap

import cuda_standin
import numpy as np
import pytest
import tensorflow as tf
import tvm
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext.api import signature_of
from tvm_sparse_ext.backend import pipeline
from tvm_sparse_ext.runtime import strings
from tvm_sparse_ext.runtime.inputs.arrays import as_arguments
from tvm_sparse_ext.runtime.native.model import NativeModel
from tvm_sparse_ext.runtime.vm import threads
from tvm_sparse_ext.runtime.vm.tvm_runtime import to_array

needs_cuda = pytest.mark.skipif(not tvm.cuda().exist, reason="no CUDA device, and no stand-in")
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="wasm needs Node.js to run")
CUDA = pytest.param("cuda", marks=needs_cuda)
WASM = pytest.param("wasm", marks=needs_node)
TARGETS = ["llvm", CUDA]
TENSORFLOW_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.InternalError,
    tf.errors.FailedPreconditionError,
    tf.errors.DataLossError,
    tf.errors.OutOfRangeError,
)
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def stock(mod, target="llvm", **options):
    """The module under stock `relax.build` and the VM, called like a `tse.Model`."""
    threads.prepare()
    return on_the_vm(relax.build(mod, target, **options), mod, tvm.device_from_target(target))


def on_the_vm(executable, mod, device):
    main = relax.VirtualMachine(executable, device)["main"]
    signature = signature_of(mod)

    def run(inputs):
        arrays = (x for s in signature.inputs for x in as_arguments(s, inputs[s.name]))
        results = main(*(tvm.runtime.tensor(np.array(x), device) for x in arrays))
        rest = (
            x.numpy() for x in ([results] if isinstance(results, tvm.runtime.Tensor) else results)
        )
        outputs = {
            s.name: strings.unpack(next(rest), next(rest)) if s.dtype == "string" else next(rest)
            for s in signature.outputs
        }
        assert next(rest, None) is None
        return outputs

    return run


def tuned(source, target="llvm", **options):
    model = tse.compile(source, target, **options)
    assert target == "wasm" or isinstance(model, NativeModel)
    return in_every_way(model) if target == "cuda" else model


def on_gpu(array, device=0):
    return tvm.runtime.tensor(np.array(array), tvm.cuda(device))


def on_host(outputs):
    return {k: x if isinstance(x, np.ndarray) else to_array(x) for k, x in outputs.items()}


def in_every_way(model):
    """Calls a cuda model with its inputs on the host and on the device, and on the stand-in with
    its threads in each order. All must give the same bits, or the same error."""

    def outcome(inputs, order):
        with cuda_standin.in_order(order):
            try:
                return on_host(model(inputs))
            except tse.InvalidInputError as error:
                return error

    def moved(inputs):
        numbers = {s.name: s for s in model.signature.used_inputs if s.dtype != "string"}
        fit = (k for k, x in inputs.items() if k in numbers and isinstance(x, np.ndarray))
        fit = (k for k in fit if inputs[k].dtype == numbers[k].dtype)
        return inputs | {k: on_gpu(inputs[k]) for k in fit if not model.signature.shaped_like}

    def comparable(result):
        if isinstance(result, Exception):
            return str(result)
        return {
            k: x.tolist() if x.dtype == object else (x.shape, x.tobytes())
            for k, x in result.items()
        }

    def run(inputs=None, **named):
        inputs = {**(inputs or {}), **named}
        first = outcome(inputs, cuda_standin.FORWARD)
        assert comparable(outcome(moved(inputs), cuda_standin.BACKWARD)) == comparable(first)
        assert comparable(outcome(inputs, cuda_standin.SCRAMBLED)) == comparable(first)
        if isinstance(first, Exception):
            raise first
        return first

    run.signature, run.model = model.signature, model
    return run


BUILDS = {"stock": stock, "tuned": tuned}


def assembly(mod, target):
    """Of the program that the tuned pipeline makes."""
    [code] = pipeline.get_pipeline(target)(mod).attrs["external_mods"]
    return code.inspect_source("asm")


def assert_close(actual, expected):
    """Exact, but for floating-point rounding. The absolute part allows for sums that cancel."""
    expected = np.asarray(expected, object if isinstance(expected, bytes) else None)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if tolerance := TOLERANCES.get(expected.dtype.name):
        actual, expected = actual.astype("float64"), expected.astype("float64")
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale / 10)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_outputs(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name])


def oracle(function, *arrays):
    """TensorFlow's outputs under the names that the importer gives them, or None if it raises."""
    try:
        results = function(*map(tf.constant, arrays))
    except TENSORFLOW_ERRORS:
        return None
    if isinstance(results, dict):
        return {name: value.numpy() for name, value in results.items()}
    return {
        f"output_{i}": tf.convert_to_tensor(x).numpy()
        for i, x in enumerate(tf.nest.flatten(results))
    }


def assert_agrees(run, inputs, expected):
    """`expected` is None where TensorFlow raises."""
    if expected is None:
        with pytest.raises(tse.InvalidInputError):
            run(inputs)
    else:
        assert_outputs(run(inputs), expected)


def forked_exit_code(function, *arguments):
    """Of a child that calls `function`, or None if it still runs after a minute."""
    child = multiprocessing.get_context("fork").Process(
        target=function, args=arguments, daemon=True
    )
    child.start()
    child.join(60)
    return child.exitcode


def run_script(saved, *parts, launcher=(), **environment):
    """In a fresh process, with `model` loaded."""
    prelude = f"import os, numpy as np, tvm_sparse_ext as tse; model = tse.load({str(saved)!r})"
    return subprocess.run(
        [*launcher, sys.executable, "-c", "\n".join([prelude, *map(textwrap.dedent, parts)])],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


def edit_manifest(change):
    def edit(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return edit


def trace(function, *specs):
    """A concrete function whose inputs are named x0, x1, ..."""
    named = [tf.TensorSpec(shape, dtype, f"x{i}") for i, (shape, dtype) in enumerate(specs)]
    return tf.function(lambda *xs: function(*xs), autograph=False).get_concrete_function(*named)


def save(folder, function, *specs, **attributes):
    root = tf.Module()
    root.__dict__.update(attributes)
    root.tracked = list(attributes.values())
    root.serve = tf.function(function, autograph=False, input_signature=specs)
    tf.saved_model.save(root, str(folder), signatures=root.serve)
    return folder


def served(folder):
    """A function from keywords to what TensorFlow serves, its graph optimiser included."""
    session = tf.compat.v1.Session(graph=tf.Graph())
    graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(folder))
    signature = graph.signature_def["serving_default"]
    fetches = {key: info.name for key, info in signature.outputs.items()}
    return lambda **inputs: session.run(
        fetches, {signature.inputs[k].name: x for k, x in inputs.items()}
    )


def named(*arrays):
    return {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}


def relax_module(function, *types):
    """A module whose main is `function(bb, x0, x1, ...)`."""
    parameters = [relax.Var(f"x{i}", ty) for i, ty in enumerate(types)]
    bb = relax.BlockBuilder()
    with bb.function("main", parameters):
        with bb.dataflow():
            result = bb.emit_output(function(bb, *parameters))
        bb.emit_func_output(result)
    return bb.get()


def operators_in(mod):
    """The names of the operators and kernels that main calls, in order."""
    values = (b.value for block in mod["main"].body.blocks for b in block.bindings)
    calls = [value for value in values if isinstance(value, relax.Call)]
    return [
        call.args[0].name_hint
        if call.op.name == "relax.call_tir"
        else call.op.name.rpartition(".")[2]
        for call in calls
    ]


def to_tflite(source):
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        converter = tf.lite.TFLiteConverter.from_concrete_functions([source], tf.Module())
    else:
        converter = tf.lite.TFLiteConverter.from_saved_model(str(source), ["serving_default"])
    converter.target_spec.supported_ops = [
        tf.lite.OpsSet.TFLITE_BUILTINS,
        tf.lite.OpsSet.SELECT_TF_OPS,
    ]
    return converter.convert()
