"""Each TFLite builtin as TensorFlow nodes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tflite

from ..graph import Node, Tensor, constant_node


def enum_names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


_ACTIVATIONS = enum_names(tflite.ActivationFunctionType)


@dataclass
class Builtin:
    """One operator of the model."""

    kind: str
    name: str
    options: Any
    output_dtypes: list[str]

    def option(self, field: str, default: Any = 0) -> Any:
        return getattr(self.options, field)() if hasattr(self.options, field) else default

    def node(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        return Node(self.name, op, list(inputs), attrs)[0]

    def activated(self, tensor: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.option("FusedActivationFunction")]
        if activation == "NONE":
            return tensor
        return BUILTINS[activation](
            Builtin(activation, self.name, None, self.output_dtypes), tensor
        )


BUILTINS: dict[str, Callable[..., Tensor]] = {}


def _builtin(*kinds: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        BUILTINS.update(dict.fromkeys(kinds, function))
        return function

    return register


def _twin(op: str, *options: str, **renamed: str) -> Callable[..., Tensor]:
    """A builtin with the same operands as `op`. Attributes come from the options of their name."""
    fields = {re.sub(r"(?<!^)(?=[A-Z])", "_", field).lower(): field for field in options} | renamed

    def convert(b: Builtin, *inputs: Tensor) -> Tensor:
        attrs = {key: b.option(field) for key, field in fields.items()}
        return b.activated(b.node(op, *inputs, **attrs))

    return convert


_SAME_NAME = """
    ABS ADD ADD_N BROADCAST_TO DIV EQUAL EXP EXPAND_DIMS FILL FLOOR_DIV FLOOR_MOD GATHER_ND GREATER
    GREATER_EQUAL LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR MATRIX_SET_DIAG MAXIMUM
    MINIMUM MUL NEG NOT_EQUAL POW RANK RELU RELU6 RSQRT SEGMENT_SUM SELECT SELECT_V2 SLICE SQRT
    SQUARE SQUARED_DIFFERENCE SUB TANH TILE TRANSPOSE WHERE ZEROS_LIKE SPLIT_V
    CEIL COS ELU FLOOR LOG_SOFTMAX MATRIX_DIAG PAD RANGE REVERSE_V2 ROUND SCATTER_ND SIGN SIN
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM
"""
BUILTINS.update({kind: _twin(kind.title().replace("_", "")) for kind in _SAME_NAME.split()})
BUILTINS.update(
    {f"REDUCE_{op.upper()}": _twin(op, "KeepDims") for op in ("Max", "Min", "Prod", "All", "Any")}
)
BUILTINS.update(
    BATCH_MATMUL=_twin("BatchMatMulV2", "AdjX", "AdjY"),
    CUMSUM=_twin("Cumsum", "Exclusive", "Reverse"),
    LEAKY_RELU=_twin("LeakyRelu", "Alpha"),
    ONE_HOT=_twin("OneHot", "Axis"),
    PADV2=_twin("PadV2"),
    TOPK_V2=_twin("TopKV2"),
    LOGISTIC=_twin("Sigmoid"),
    MEAN=_twin("Mean", "KeepDims"),
    PACK=_twin("Pack", "Axis"),
    QUANTIZE=_twin("Identity"),
    SPLIT=_twin("Split", num_split="NumSplits"),
    SUM=_twin("Sum", "KeepDims"),
    UNPACK=_twin("Unpack", "Num", "Axis"),
)


@_builtin("STRIDED_SLICE")
def _strided_slice(b: Builtin, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    end = b.node("AddV2", begin, end) if b.option("Offset") else end
    masks = "BeginMask", "EndMask", "EllipsisMask", "NewAxisMask", "ShrinkAxisMask"
    return _twin("StridedSlice", *masks)(b, x, begin, end, strides)


@_builtin("SPARSE_TO_DENSE")
def _sparse_to_dense(b: Builtin, *inputs: Tensor) -> Tensor:
    # TFLite ignores `validate_indices`, and takes a default of shape [1].
    default = b.node("Reshape", inputs[3], constant_node([], "int32"))
    return b.node("SparseToDense", *inputs[:3], default, validate_indices=False)


@_builtin("CAST")
def _cast(b: Builtin, x: Tensor) -> Tensor:
    return b.node("Cast", x, DstT=b.output_dtypes[0])


@_builtin("DEQUANTIZE")
def _dequantize(b: Builtin, x: Tensor) -> Tensor:
    return b.node("Cast", x, DstT="float32")  # the reader has scaled integers; float16 is left


@_builtin("SHAPE")
def _shape(b: Builtin, x: Tensor) -> Tensor:
    return b.node("Shape", x, out_type=b.output_dtypes[0])


@_builtin("UNIQUE")
def _unique(b: Builtin, x: Tensor) -> Tensor:
    return b.node("Unique", x, out_idx=b.output_dtypes[1])


@_builtin("RESHAPE")
def _reshape(b: Builtin, x: Tensor, shape: Tensor | None = None) -> Tensor:
    sizes = [b.options.NewShape(i) for i in range(b.option("NewShapeLength"))]
    return b.node("Reshape", x, shape or constant_node(sizes, "int32"))


@_builtin("SQUEEZE")
def _squeeze(b: Builtin, x: Tensor) -> Tensor:
    axes = [b.options.SqueezeDims(i) for i in range(b.option("SqueezeDimsLength"))]
    return b.node("Squeeze", x, squeeze_dims=axes)


@_builtin("CONCATENATION")
def _concatenation(b: Builtin, *inputs: Tensor) -> Tensor:
    return b.activated(b.node("ConcatV2", *inputs, constant_node(b.option("Axis"), "int32")))


@_builtin("GATHER")
def _gather(b: Builtin, x: Tensor, indices: Tensor) -> Tensor:
    axis = constant_node(b.option("Axis"), "int32")
    return b.node("GatherV2", x, indices, axis, batch_dims=b.option("BatchDims"))


@_builtin("SOFTMAX")
def _softmax(b: Builtin, x: Tensor) -> Tensor:
    beta = b.option("Beta", 1.0)
    return b.node("Softmax", x if beta == 1 else b.node("Mul", x, constant_node(beta, "float32")))


@_builtin("RELU_N1_TO_1")
def _relu_n1_to_1(b: Builtin, x: Tensor) -> Tensor:
    return b.node(
        "Minimum", b.node("Maximum", x, constant_node(-1, "float32")), constant_node(1, "float32")
    )


@_builtin("FULLY_CONNECTED")
def _fully_connected(b: Builtin, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    if not b.option("KeepNumDims"):
        depth = b.node("Gather", b.node("Shape", weights), constant_node(1, "int32"))
        x = b.node("Reshape", x, b.node("Pack", constant_node(-1, "int32"), depth))
    product = b.node("BatchMatMulV2", x, weights, adj_y=True)
    return b.activated(b.node("AddV2", product, bias) if bias else product)


@_builtin("DENSIFY")
def _densify(_b: Builtin, x: Tensor) -> Tensor:
    return x  # the reader expands pruned constants


@_builtin("ARG_MAX", "ARG_MIN")
def _arg_extreme(b: Builtin, x: Tensor, axis: Tensor) -> Tensor:
    return b.node(b.kind.title().replace("_", ""), x, axis, output_type=b.output_dtypes[0])


@_builtin("BUCKETIZE")
def _bucketize(b: Builtin, x: Tensor) -> Tensor:
    return b.node(
        "Bucketize",
        x,
        boundaries=[b.options.Boundaries(i) for i in range(b.option("BoundariesLength"))],
    )


@_builtin("EMBEDDING_LOOKUP")
def _embedding_lookup(b: Builtin, ids: Tensor, table: Tensor) -> Tensor:
    return b.node("Gather", table, ids)


@_builtin("EMBEDDING_LOOKUP_SPARSE")
def _embedding_lookup_sparse(b: Builtin, *inputs: Tensor) -> Tensor:
    combiner = enum_names(tflite.CombinerType)[b.option("Combiner")]
    return b.node("TFLiteEmbeddingLookupSparse", *inputs, combiner=combiner)


@_builtin("L2_NORMALIZATION")
def _l2_normalization(b: Builtin, x: Tensor) -> Tensor:
    norm = b.node(
        "Sqrt", b.node("Sum", b.node("Square", x), constant_node(-1, "int32"), keep_dims=True)
    )
    return b.activated(
        b.node("RealDiv", x, b.node("Maximum", norm, constant_node(1e-6, "float32")))
    )
