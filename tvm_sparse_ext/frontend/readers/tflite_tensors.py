"""The tensors of a TFLite subgraph: their types, constants and quantisation."""

import itertools
import math
import struct
from typing import Any

import numpy as np
import tflite
from tvm.relax.frontend.tflite.tflite_frontend import prepare_dense_matrix_from_sparse

from ...errors import UnsupportedOpError
from ...limits import Allowance
from ...runtime.signature import numpy_dtype

_OPERATORS = {code: name for name, code in vars(tflite.BuiltinOperator).items() if name.isupper()}
DTYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}


def items(table: Any, field: str) -> list[Any]:
    """A vector of a flatbuffer as a list."""
    return [getattr(table, field)(i) for i in range(getattr(table, field + "Length")())]


def kind_of(model: Any, operator: Any) -> str:
    code = model.OperatorCodes(operator.OpcodeIndex())
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    return _OPERATORS.get(number, f"builtin {number}")


def buffer_bytes(model: Any, number: int) -> memoryview:
    buffer = model.Buffers(number)
    if buffer.Offset() > 1:  # large models keep their weights after the flatbuffer
        return memoryview(model._tab.Bytes)[buffer.Offset() :][: buffer.Size()]
    return memoryview(buffer.DataAsNumpy() if buffer.DataLength() else b"")


def is_quantized(model: Any) -> bool:
    specs = (spec for subgraph in items(model, "Subgraphs") for spec in items(subgraph, "Tensors"))
    return any(map(_has_scales, specs))


def _has_scales(spec: Any) -> bool:
    parameters = spec.Quantization()
    return bool(parameters and parameters.ScaleLength() and "int" in DTYPES.get(spec.Type(), ""))


def _strings(data: memoryview) -> list[bytes]:
    """The strings in a buffer, which starts with their count and the offsets around them."""
    if not data:
        return []
    [count] = struct.unpack_from("<i", data)
    offsets = np.frombuffer(data, "<i4", 2 + count)[1:]
    return [bytes(data[start:end]) for start, end in itertools.pairwise(offsets)]


class Tensors:
    def __init__(self, model: Any, subgraph: Any, implied: Allowance) -> None:
        self._model, self._implied = model, implied
        self.specs = items(subgraph, "Tensors")

    def name(self, index: int) -> str:
        return (self.specs[index].Name() or b"").decode(errors="replace") or f"tensor_{index}"

    def dtype(self, index: int) -> str:
        """A tensor's dtype as it is held here, where four bits take a byte."""
        if (code := self.specs[index].Type()) not in DTYPES:
            raise UnsupportedOpError(f"the tensor {self.name(index)!r} has type number {code}")
        return DTYPES[code].replace("int4", "int8")

    def shape(self, index: int) -> list[int | None] | None:
        spec = self.specs[index]
        sizes = items(spec, "ShapeSignature") or items(spec, "Shape")
        # Older files say of no tensor that it has a rank.
        if not sizes and not spec.HasRank() and any(other.HasRank() for other in self.specs):
            return None
        return [None if size < 0 else size for size in sizes]

    def constant(self, index: int) -> np.ndarray:
        """The elements of a constant, or those that a state tensor starts with."""
        spec, dtype = self.specs[index], self.dtype(index)
        data, shape = buffer_bytes(self._model, spec.Buffer()), items(spec, "Shape")
        if dtype == "string":
            return np.array(_strings(data), object).reshape(shape)
        if dtype in ("resource", "variant"):
            raise UnsupportedOpError(f"the constant {self.name(index)!r} has the type {dtype}")
        if spec.IsVariable():
            zero = np.ravel((self.quantization(index) or {}).get("zero_point", 0))[0]
            return np.broadcast_to(np.array(zero, dtype), shape)
        stored = np.frombuffer(data, numpy_dtype(dtype))
        if spec.Type() == tflite.TensorType.INT4:  # the low half of a byte comes first
            stored = (np.stack([stored << 4, stored], 1) >> 4).ravel()[: math.prod(shape)]
        if spec.Sparsity() is not None:
            self._implied.take(math.prod(shape) - stored.size)
            return prepare_dense_matrix_from_sparse(spec, stored, dtype)[1]
        return stored.reshape(shape)

    def quantization(self, index: int) -> dict[str, Any] | None:
        spec = self.specs[index]
        parameters = spec.Quantization()
        if parameters and parameters.DetailsType():
            raise UnsupportedOpError(f"the tensor {self.name(index)!r} is quantised in blocks")
        if not _has_scales(spec):
            return None
        shape = [-1] + [1] * (spec.ShapeLength() - 1 - parameters.QuantizedDimension())
        scales, zeros = parameters.ScaleAsNumpy(), np.array(items(parameters, "ZeroPoint") or [0])
        scale, zero = (x.reshape(shape if x.size > 1 else []).tolist() for x in (scales, zeros))
        return {"scale": scale, "zero_point": zero, "dtype": self.dtype(index)}
