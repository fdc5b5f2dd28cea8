"""Each TFLite builtin as TensorFlow nodes."""

import math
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

    @property
    def activation(self) -> str:
        return _ACTIVATIONS[self.option("FusedActivationFunction")]

    def node(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        return Node(self.name, op, list(inputs), attrs)[0]

    def activated(self, tensor: Tensor) -> Tensor:
        activation = self.activation
        if activation == "NONE":
            return tensor
        if activation not in BUILTINS:
            return self.node(self.kind, tensor, reason=f"with the activation {activation}")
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
    ATAN2 BITWISE_XOR BROADCAST_ARGS RIGHT_SHIFT TAN
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM
"""
BUILTINS.update({kind: _twin(kind.title().replace("_", "")) for kind in _SAME_NAME.split()})
BUILTINS.update(
    {f"REDUCE_{op.upper()}": _twin(op, "KeepDims") for op in ("Max", "Min", "Prod", "All", "Any")}
)
BUILTINS.update(
    BATCH_MATMUL=_twin("BatchMatMulV2", "AdjX", "AdjY"),
    BATCH_TO_SPACE_ND=_twin("BatchToSpaceND"),
    DYNAMIC_UPDATE_SLICE=_twin("TFLiteUpdateSlice"),
    FAKE_QUANT=_twin("FakeQuantWithMinMaxArgs", "Min", "Max", "NumBits", "NarrowRange"),
    HASHTABLE_FIND=_twin("LookupTableFindV2"),
    HASHTABLE_IMPORT=_twin("LookupTableImportV2"),
    HASHTABLE_LOOKUP=_twin("TFLiteSortedLookup"),
    RESIZE_NEAREST_NEIGHBOR=_twin("TFLiteResizeNearest", "AlignCorners", "HalfPixelCenters"),
    REVERSE_SEQUENCE=_twin("ReverseSequence", "SeqDim", "BatchDim"),
    SPACE_TO_BATCH_ND=_twin("SpaceToBatchND"),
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


def _number(value: float) -> Tensor:
    return constant_node(value, "float32")


@_builtin("RELU_N1_TO_1", "RELU_0_TO_1")
def _relu_to_1(b: Builtin, x: Tensor) -> Tensor:
    return b.node("ClipByValue", x, _number(-1 if "N1" in b.kind else 0), _number(1))


@_builtin("PRELU")
def _prelu(b: Builtin, x: Tensor, alpha: Tensor) -> Tensor:
    return b.node("SelectV2", b.node("GreaterEqual", x, _number(0)), x, b.node("Mul", x, alpha))


@_builtin("HARD_SWISH")
def _hard_swish(b: Builtin, x: Tensor) -> Tensor:
    return b.node(
        "RealDiv", b.node("Mul", x, b.node("Relu6", b.node("AddV2", x, _number(3)))), _number(6)
    )


@_builtin("GELU")
def _gelu(b: Builtin, x: Tensor) -> Tensor:
    if b.option("Approximate"):
        cubic = b.node(
            "AddV2", x, b.node("Mul", b.node("Mul", b.node("Square", x), x), _number(0.044715))
        )
        step = b.node("Tanh", b.node("Mul", cubic, _number(math.sqrt(2 / math.pi))))
        step = b.node("AddV2", step, _number(1))
    else:
        step = b.node("Erfc", b.node("Mul", x, _number(-math.sqrt(0.5))))
    return b.node("Mul", b.node("Mul", x, _number(0.5)), step)


@_builtin("FULLY_CONNECTED")
def _fully_connected(b: Builtin, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    if b.option("WeightsFormat"):
        return b.node(b.kind, x, reason="with shuffled weights")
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


@_builtin("BITCAST")
def _bitcast(b: Builtin, x: Tensor) -> Tensor:
    return b.node("Bitcast", x, type=b.output_dtypes[0])


@_builtin("MIRROR_PAD")
def _mirror_pad(b: Builtin, x: Tensor, paddings: Tensor) -> Tensor:
    return b.node("MirrorPad", x, paddings, mode=enum_names(tflite.MirrorPadMode)[b.option("Mode")])


@_builtin("HASHTABLE")
def _hash_table(b: Builtin) -> Tensor:
    return b.node("HashTableV2", shared_name=f"table {b.option('TableId')}")


@_builtin("HASHTABLE_SIZE")
def _hash_table_size(b: Builtin, table: Tensor) -> Tensor:
    return b.node("Reshape", b.node("LookupTableSizeV2", table), constant_node([1], "int32"))


def _sliding(b: Builtin) -> dict[str, Any]:
    return {
        "strides": [1, b.option("StrideH"), b.option("StrideW"), 1],
        "padding": enum_names(tflite.Padding)[b.option("Padding")],
    }


@_builtin("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(b: Builtin, x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    if b.kind == "CONV_2D":
        op, filters = "Conv2D", b.node("Transpose", filters, constant_node([1, 2, 3, 0], "int32"))
    else:
        op, filters = "DepthwiseConv2dNative", b.node("TFLiteDepthwiseFilters", filters, x)
    dilations = [1, b.option("DilationHFactor", 1), b.option("DilationWFactor", 1), 1]
    sums = b.node(op, x, filters, dilations=dilations, **_sliding(b))
    return b.activated(b.node("AddV2", sums, bias) if bias else sums)


@_builtin("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(b: Builtin, x: Tensor) -> Tensor:
    attrs = {"ksize": [1, b.option("FilterHeight"), b.option("FilterWidth"), 1], **_sliding(b)}
    if b.kind == "L2_POOL_2D":
        return b.activated(b.node("Sqrt", b.node("AvgPool", b.node("Square", x), **attrs)))
    return b.activated(b.node("MaxPool" if b.kind == "MAX_POOL_2D" else "AvgPool", x, **attrs))


STATEFUL = ("TFLiteRecurrent", "TFLiteSvdf")
"""These operators give, after their outputs, the new values of their state tensors."""

_GATES = [f"{part}_{gate}" for part in ("input", "recurrent") for gate in "ifco"]
_GATES += ["peephole_i", "peephole_f", "peephole_o", *(f"bias_{gate}" for gate in "ifco")]
_LSTM = [*_GATES, "projection", "projection_bias"]
_RNN = ["input_c", "recurrent_c", "bias_c"]
#: The operands of each recurrent operator after its input. Those of a second direction start with
#: `back_`. Any operands beyond these are for an auxiliary input.
_RECURRENT = {
    "LSTM": [*_LSTM, "output", "cell", *(f"norm_{gate}" for gate in "ifco")],
    "RNN": [*_RNN, "output"],
    "BIDIRECTIONAL_SEQUENCE_LSTM": [
        *(*_LSTM, *(f"back_{name}" for name in _LSTM)),
        *("output", "cell", "back_output", "back_cell"),
    ],
    "BIDIRECTIONAL_SEQUENCE_RNN": [
        *_RNN,
        "output",
        *(f"back_{name}" for name in (*_RNN, "output")),
    ],
}
_RECURRENT |= {f"UNIDIRECTIONAL_SEQUENCE_{kind}": _RECURRENT[kind] for kind in ("LSTM", "RNN")}


@_builtin(*_RECURRENT)
def _recurrent(b: Builtin, x: Tensor, *operands: Tensor | None) -> Tensor:
    names = _RECURRENT[b.kind]
    if (
        any(operands[len(names) :])
        or b.option("KernelType")
        or b.option("DiagonalRecurrentTensors")
    ):
        return b.node(
            b.kind, x, reason="with an auxiliary input, a basic kernel or diagonal weights"
        )
    given = {name: operand for name, operand in zip(names, operands, strict=False) if operand}
    return b.node(
        "TFLiteRecurrent",
        x,
        *given.values(),
        names=list(given),
        activation=b.activation,
        time_major=b.option("TimeMajor", True),
        clips=[b.option("CellClip"), b.option("ProjClip")],
        merges=b.option("MergeOutputs"),
    )


@_builtin("SVDF")
def _svdf(
    b: Builtin, x: Tensor, features: Tensor, times: Tensor, bias: Tensor | None, state: Tensor
) -> Tensor:
    inputs = x, features, times, bias or _number(0), state
    return b.node("TFLiteSvdf", *inputs, rank=b.option("Rank"), activation=b.activation)
