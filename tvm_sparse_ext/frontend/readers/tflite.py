"""Reads TFLite models. Builtins become their TensorFlow twins, and Flex operators carry theirs."""

import itertools
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

from ...errors import InvalidModelError, UnsupportedOpError
from ..graph import Graph, Node, Tensor, constant, placeholder
from .files import choose_signature, is_tflite, read_model_file
from .protobuf import attributes, tensorflow
from .tflite_builtins import BUILTINS, Builtin, enum_names

_OPERATORS = enum_names(tflite.BuiltinOperator)
_OPTIONS = enum_names(tflite.BuiltinOptions)
_DTYPES = {code: name.lower() for code, name in enum_names(tflite.TensorType).items()}


def read_tflite(source: Any, signature: str | None = None) -> Graph:
    if isinstance(source, str | os.PathLike):
        what, source = str(source), read_model_file(Path(source))
    else:
        what = "the model"
    try:
        if not isinstance(source, tflite.Model):
            if not isinstance(source, bytes | bytearray | memoryview) or not is_tflite(source):
                raise InvalidModelError(f"{what} is not a TFLite model")
            source = tflite.Model.GetRootAs(bytes(source))
        return _Reader(source, signature).graph()
    except (struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError) as error:
        # A flatbuffer is read lazily, so damage shows as any of these.
        raise InvalidModelError(f"{what} is cut off or damaged: {error}") from error


def _items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, field + "Length")())]


class _Reader:
    def __init__(self, model: Any, signature: str | None) -> None:
        self.model = model
        offered = {s.SignatureKey().decode(): s for s in _items(model, "SignatureDefs")}
        chosen = offered or signature is not None
        self.signature = offered[choose_signature(list(offered), signature)] if chosen else None
        self.subgraph = model.Subgraphs(self.signature.SubgraphIndex() if self.signature else 0)
        self.specs = _items(self.subgraph, "Tensors")
        self.tensors: dict[int, Tensor] = {}

    def graph(self) -> Graph:
        inputs = {}
        for name, index in self._ends("Inputs").items():
            spec = self.specs[index]
            sizes = _items(spec, "ShapeSignature") or _items(spec, "Shape")
            shape = [None if size < 0 else size for size in sizes]
            inputs[name] = placeholder(name, _DTYPES[spec.Type()], shape)
            self.tensors[index] = inputs[name][0]
        for operator in _items(self.subgraph, "Operators"):
            self._read_operator(operator)
        outputs = {name: self._tensor(index) for name, index in self._ends("Outputs").items()}
        return Graph(inputs, outputs)

    def _ends(self, side: str) -> dict[str, int]:
        if self.signature is None:
            return {self._name(index): index for index in _items(self.subgraph, side)}
        ends = {end.Name().decode(): end.TensorIndex() for end in _items(self.signature, side)}
        return dict(sorted(ends.items()))

    def _name(self, index: int) -> str:
        return (self.specs[index].Name() or b"").decode(errors="replace") or f"tensor_{index}"

    def _tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            self.tensors[index] = constant(self._constant(index), name=self._name(index))
        return self.tensors[index]

    def _constant(self, index: int) -> np.ndarray:
        spec = self.specs[index]
        buffer, dtype = self.model.Buffers(spec.Buffer()), _DTYPES[spec.Type()]
        if buffer.Offset() > 1:  # large models keep their weights after the flatbuffer
            data = memoryview(self.model._tab.Bytes)[buffer.Offset() :][: buffer.Size()]
        else:
            data = memoryview(buffer.DataAsNumpy() if buffer.DataLength() else b"")
        if dtype == "string":
            ends = np.frombuffer(data, "<i4", 2 + struct.unpack_from("<i", data)[0])[1:]
            strings = [bytes(data[a:b]) for a, b in itertools.pairwise(ends)]
            return np.array(strings, object).reshape(_items(spec, "Shape"))
        if dtype not in np.sctypeDict:
            raise UnsupportedOpError(f"the constant {self._name(index)!r} has the type {dtype}")
        return np.frombuffer(data, dtype).reshape(_items(spec, "Shape"))

    def _quantization(self, index: int) -> dict[str, Any] | None:
        spec = self.specs[index]
        parameters = spec.Quantization()
        if not (parameters and parameters.ScaleLength() and "int" in _DTYPES[spec.Type()]):
            return None
        shape = [-1] + [1] * (spec.ShapeLength() - 1 - parameters.QuantizedDimension())
        shape = shape if parameters.ScaleLength() > 1 else []
        return {
            "scale": parameters.ScaleAsNumpy().reshape(shape).tolist(),
            "zero_point": np.reshape(_items(parameters, "ZeroPoint") or [0], shape).tolist(),
            "dtype": _DTYPES[spec.Type()],
        }

    def _real(self, index: int) -> Tensor:
        """The numbers that a tensor stands for."""
        parameters = self._quantization(index)
        if parameters is None:
            return self._tensor(index)
        return Node(self._name(index), "TFLiteDequantize", [self._tensor(index)], parameters)[0]

    def _read_operator(self, operator: Any) -> None:
        code = self.model.OperatorCodes(operator.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = _OPERATORS.get(number, f"builtin {number}")
        inputs, outputs = _items(operator, "Inputs"), _items(operator, "Outputs")
        name = self._name(outputs[0]) if outputs else kind
        operands = [self._real(index) if index >= 0 else None for index in inputs]
        if kind == "CUSTOM":
            result = _custom(name, code.CustomCode().decode(errors="replace"), operator, operands)
        elif kind in BUILTINS:
            dtypes = [_DTYPES[self.specs[index].Type()] for index in outputs]
            result = BUILTINS[kind](Builtin(name, _options(operator), dtypes), *operands).node
        else:
            result = Node(name, kind, [x for x in operands if x])
        for port, index in enumerate(outputs):
            tensor, parameters = result[port], self._quantization(index)
            # Every operator works on real numbers, so operands of different scales come out right.
            quantized = parameters and Node(name, "TFLiteQuantize", [tensor], parameters)[0]
            self.tensors[index] = quantized or tensor


def _options(operator: Any) -> Any:
    table = operator.BuiltinOptions()
    if table is None or not operator.BuiltinOptionsType():
        return None
    options = getattr(tflite, _OPTIONS[operator.BuiltinOptionsType()])()
    options.Init(table.Bytes, table.Pos)
    return options


def _custom(name: str, code: str, operator: Any, operands: list[Tensor | None]) -> Node:
    inputs = [x for x in operands if x]
    if not code.startswith("Flex"):
        return Node(name, f"custom operator {code}", inputs)
    definition = tensorflow().compat.v1.NodeDef()
    encoded = flexbuffers.GetRoot(operator.CustomOptionsAsNumpy().tobytes()).AsVector[1]
    try:
        definition.ParseFromString(bytes(encoded.AsStringBytes))
    except Exception as error:
        raise InvalidModelError(f"the options of {code!r} are damaged") from error
    return Node(name, definition.op, inputs, attributes(definition))
