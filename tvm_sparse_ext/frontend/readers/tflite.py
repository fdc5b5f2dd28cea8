"""Reads TFLite models. Builtins become their TensorFlow twins, and Flex operators carry theirs."""

import itertools
import math
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
import tflite
import tvm
from flatbuffers import flexbuffers
from tvm import relax
from tvm.relax.frontend.tflite import tflite_frontend as stock

from ...errors import InvalidModelError, UnsupportedOpError
from ...limits import implied_elements
from ...runtime.signature import ATTRIBUTE, Signature
from ..graph import Graph, Node, Tensor, constant_node, placeholder
from ..interface import tensor_spec
from .files import choose_signature, is_tflite, read_model_file
from .protobuf import attributes, stated_attributes, tensorflow
from .tflite_builtins import BUILTINS, Builtin, enum_names

_WHOLE_MODEL_KINDS = ("IF", "WHILE", "CALL", "VAR_HANDLE", "HASHTABLE_", "STABLEHLO_")
_OPERATORS = enum_names(tflite.BuiltinOperator)
_OPTIONS = enum_names(tflite.BuiltinOptions)
_DTYPES = {code: name.lower() for code, name in enum_names(tflite.TensorType).items()}


def read_tflite(source: Any, signature: str | None = None) -> Graph | tvm.IRModule:
    """A model with subgraphs or state is TVM's to import whole, and comes back as a module."""
    if isinstance(source, str | os.PathLike):
        what, source = str(source), read_model_file(Path(source))
    else:
        what = "the model"
    try:
        if not isinstance(source, tflite.Model):
            if not isinstance(source, bytes | bytearray | memoryview) or not is_tflite(source):
                raise InvalidModelError(f"{what} is not a TFLite model")
            source = tflite.Model.GetRootAs(bytes(source))
        reader = _Reader(source, signature)
        return reader.whole_by_tvm() if reader.has_control_flow() else reader.graph()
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
        self._signature_name = choose_signature(list(offered), signature) if chosen else None
        self.signature = offered.get(self._signature_name)
        self.subgraph = model.Subgraphs(self.signature.SubgraphIndex() if self.signature else 0)
        self.specs = _items(self.subgraph, "Tensors")
        self.tensors: dict[int, Tensor] = {}
        self._implied = implied_elements()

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
        return Graph(inputs, outputs, signature_name=self._signature_name)

    def _kind(self, operator: Any) -> str:
        code = self.model.OperatorCodes(operator.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        return _OPERATORS.get(number, f"builtin {number}")

    def has_control_flow(self) -> bool:
        kinds = map(self._kind, _items(self.subgraph, "Operators"))
        return any(kind.startswith(_WHOLE_MODEL_KINDS) for kind in kinds)

    def whole_by_tvm(self) -> tvm.IRModule:
        try:
            if self.signature and self.signature.SubgraphIndex():
                raise NotImplementedError("only the first signature can be imported")
            mod = stock.from_tflite(self.model)
        except Exception as error:
            reason = str(error).strip()[:500]
            raise UnsupportedOpError(
                f"a TFLite model with control flow or state may use only what "
                f"TVM's own importer supports: {reason!r}"
            ) from None
        main = mod["main"].without_attr("params").without_attr("num_input")
        results = getattr(main.ret_ty, "fields", [main.ret_ty])
        ends = []
        for side, types in (
            ("Inputs", [parameter.ty for parameter in main.params]),
            ("Outputs", results),
        ):
            names = {index: name for name, index in self._ends(side).items()}
            pairs = zip(_items(self.subgraph, side), types, strict=True)
            ends.append(
                tuple(tensor_spec(names[index], relax.Var("end", ty)) for index, ty in pairs)
            )
        signature = Signature(ends[0], ends[1], name=self._signature_name)
        mod["main"] = main.with_attr(ATTRIBUTE, signature.to_json())
        return mod

    def _ends(self, side: str) -> dict[str, int]:
        if self.signature is None:
            indices = list(dict.fromkeys(_items(self.subgraph, side)))
            named = {self._name(index): index for index in indices}
            if len(named) < len(indices):
                raise InvalidModelError(f"two of the model's {side.lower()} have the same name")
            return named
        ends = {end.Name().decode(): end.TensorIndex() for end in _items(self.signature, side)}
        return dict(sorted(ends.items()))

    def _name(self, index: int) -> str:
        return (self.specs[index].Name() or b"").decode(errors="replace") or f"tensor_{index}"

    def _tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            self.tensors[index] = constant_node(self._constant(index), name=self._name(index))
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
        if spec.Sparsity() is not None:
            stored = np.frombuffer(data, dtype)
            self._implied.take(math.prod(_items(spec, "Shape")) - stored.size)
            return stock.prepare_dense_matrix_from_sparse(spec, stored, dtype)[1]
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
        kind = self._kind(operator)
        inputs, outputs = _items(operator, "Inputs"), _items(operator, "Outputs")
        name = self._name(outputs[0]) if outputs else kind
        operands = [self._real(index) if index >= 0 else None for index in inputs]
        if kind == "CUSTOM" and code.CustomCode() != b"TFLite_Detection_PostProcess":
            result = _custom(name, code.CustomCode().decode(errors="replace"), operator, operands)
        elif kind in BUILTINS:
            dtypes = [_DTYPES[self.specs[index].Type()] for index in outputs]
            result = BUILTINS[kind](Builtin(kind, name, _options(operator), dtypes), *operands).node
        else:
            self._leave_to_tvm(name, kind, operator)
            return
        for port, index in enumerate(outputs):
            tensor, parameters = result[port], self._quantization(index)
            # Every operator works on real numbers, so operands of different scales come out right.
            quantized = parameters and Node(name, "TFLiteQuantize", [tensor], parameters)[0]
            self.tensors[index] = quantized or tensor

    def _leave_to_tvm(self, name: str, kind: str, operator: Any) -> None:
        """Convolutions and the like, quantised or not. Constants are read by TVM itself."""
        fed = [i for i in _items(operator, "Inputs") if i >= 0 and self._is_computed(i)]

        def emit(bb: Any, tensors: list[Any]) -> Any:
            table = stock.ExprTable()
            for index, tensor in zip(fed, tensors, strict=True):
                table.set_expr(stock.get_tensor_name(self.subgraph, index), tensor)
            converter = stock.OperatorConverter(
                self.model, _OneOperator(self.subgraph, operator), table, bb
            )
            converter.check_unsupported_ops()
            return converter.convert_map[converter.get_op_code_str(operator)](op=operator)

        attrs = {
            "kind": kind,
            "shapes": [_items(self.specs[i], "Shape") for i in fed],
            "emit": emit,
        }
        node = Node(name, "TFLiteBuiltin", [self._tensor(index) for index in fed], attrs)
        self.tensors.update(
            {index: node[port] for port, index in enumerate(_items(operator, "Outputs"))}
        )

    def _is_computed(self, index: int) -> bool:
        return index in self.tensors and self.tensors[index].node.op != "Const"


class _OneOperator:
    """A subgraph that shows TVM's importer only one of its operators."""

    def __init__(self, subgraph: Any, operator: Any) -> None:
        self._subgraph, self.Operators, self.OperatorsLength = (
            subgraph,
            lambda _: operator,
            lambda: 1,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._subgraph, name)


def _options(operator: Any) -> Any:
    table = operator.BuiltinOptions()
    if table is None or not operator.BuiltinOptionsType():
        return None
    options = getattr(tflite, _OPTIONS[operator.BuiltinOptionsType()])()
    options.Init(table.Bytes, table.Pos)
    return options


def _custom(name: str, code: str, operator: Any, operands: list[Tensor | None]) -> Node:
    inputs = [x for x in operands if x]
    definition = tensorflow().compat.v1.NodeDef()
    if not code.startswith("Flex"):
        # Without the prefix, the options are a map from attribute names to plain values.
        encoded = (
            operator.CustomOptionsAsNumpy().tobytes() if operator.CustomOptionsLength() else b""
        )
        given = flexbuffers.Loads(encoded) if encoded else {}
        definition.op = code
        defaults = attributes(definition)
        plain = given if isinstance(given, dict) else {}
        # Types are there as TFLite's numbers, and the converters take them from the operands.
        kept = {
            key: value
            for key, value in plain.items()
            if not key.startswith("T") and "type" not in key and key != "out_idx"
        }
        return Node(name, code, inputs, {**defaults, **kept})
    encoded = flexbuffers.GetRoot(operator.CustomOptionsAsNumpy().tobytes()).AsVector[1]
    try:
        definition.ParseFromString(bytes(encoded.AsStringBytes))
    except Exception as error:
        raise InvalidModelError(f"the options of {code!r} are damaged") from error
    return Node(
        name, definition.op, inputs, attributes(definition), stated=stated_attributes(definition)
    )
