"""Writes TFLite files, and runs them in TFLite's interpreter."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tflite
from flatbuffers import Builder, flexbuffers
from harness import trace
from tensorflow.lite.python import schema_py_generated as schema


def lite(function, *specs, **settings):
    """With builtins alone."""
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [trace(function, *specs)], tf.Module()
    )
    vars(converter).update(settings)
    return converter.convert()


def operator_names(model):
    root = tflite.Model.GetRootAs(model)
    codes = [root.OperatorCodes(i) for i in range(root.OperatorCodesLength())]
    return {
        (code.CustomCode() or b"").decode() or tflite.opcode2name(code.BuiltinCode())
        for code in codes
    }


def interpreted(model, inputs):
    plain = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter(model_content=model, experimental_op_resolver_type=plain)
    if interpreter.get_signature_list():
        return interpreter.get_signature_runner()(**inputs)
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], inputs[details["name"]])
    interpreter.invoke()
    return {x["name"]: interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()}


class Constant(NamedTuple):
    array: np.ndarray


class State:
    def __init__(self, *shape):
        self.array = np.zeros(shape, "float32")


def _table(kind, **values):
    made = getattr(schema, f"{kind}T")()
    assert values.keys() <= vars(made).keys()
    vars(made).update(values)
    return made


def packed(model):
    builder = Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def one_operator(kind, operands, options_table="", outputs=("float32",), **options):
    """A file whose inputs x0, x1, ... are the operands that are arrays, with outputs y0, y1, ...
    A kind that is no builtin is a custom operator."""
    tensors, buffers, fed, indices = [], [schema.BufferT()], [], []

    def add(name, dtype, shape, **fields):
        code = getattr(schema.TensorType, dtype.upper())
        tensors.append(_table("Tensor", name=name, shape=shape, type=code, **fields))
        return len(tensors) - 1

    for x in operands:
        if isinstance(x, np.ndarray):
            fed.append(add(f"x{len(fed)}", x.dtype.name, x.shape))
        elif isinstance(x, State):
            add(f"state{len(tensors)}", "float32", x.array.shape, isVariable=True)
        elif x is not None:
            add(f"constant{len(tensors)}", x.array.dtype.name, x.array.shape, buffer=len(buffers))
            buffers.append(_table("Buffer", data=np.frombuffer(x.array.tobytes(), "uint8")))
        indices.append(-1 if x is None else len(tensors) - 1)
    results = [add(f"y{i}", dtype, [1]) for i, dtype in enumerate(outputs)]
    operator = _table("Operator", inputs=indices, outputs=results)
    number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
    code = _table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127))
    if number == schema.BuiltinOperator.CUSTOM:
        code.customCode, operator.customOptions = kind, list(flexbuffers.Dumps(options))
    elif options_table:
        operator.builtinOptions = _table(f"{options_table}Options", **options)
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options_table}Options")
    subgraph = _table(
        "SubGraph", tensors=tensors, operators=[operator], inputs=fed, outputs=results
    )
    return packed(
        _table("Model", version=3, subgraphs=[subgraph], buffers=buffers, operatorCodes=[code])
    )
