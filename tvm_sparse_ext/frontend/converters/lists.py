"""TensorList, and the TensorArray of TensorFlow 1."""

import dataclasses
import functools
from collections.abc import Sequence

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, all_of, any_of, as_expr, equal, maximum, static
from ...op.operands import best_known
from ..context import Context
from ..library import lists
from ..library.arithmetic import cast, choose, compute, with_number
from ..library.indexing import gather, require_counts
from ..library.lists import declared_shape
from ..library.ragged import rows_of_lengths
from ..library.reductions import reduce
from ..library.shapes import flatten, iota
from ..registry import converter
from ..string_values import moved
from ..values import Kind, TensorList, Value

_list_converter = functools.partial(converter, strings=True, kinds=[Kind.LIST])
_TYPES = ["element_dtype"]  # the list knows its own


def _length(c: Context, length: Value) -> Dim:
    return c.new_shape([c.size(length)])[0]


def _as_row(c: Context, item: Value) -> Value:
    if item.kind is Kind.LIST:
        raise UnsupportedOpError("with a list as an item")
    return moved(c, item, lambda x: c.reshape(x, [1, *x.shape]))


@_list_converter("TensorListReserve", sizes=[0, 1])
def reserve(c: Context, shape: Value, length: Value, *, element_dtype: str) -> Value:
    declared = None if element_dtype == "variant" else declared_shape(c, shape)
    return lists.new_list(c, element_dtype, _length(c, length), declared)


@_list_converter("EmptyTensorList", sizes=[0, 1])
def empty(c: Context, shape: Value, most: Value, *, element_dtype: str) -> Value:
    if static(c.size(most)) != -1:
        raise UnsupportedOpError("with a largest length")
    return reserve(c, shape, c.scalar(0, "int32"), element_dtype=element_dtype)


@_list_converter("TensorListFromTensor", sizes=[1])
def from_tensor(c: Context, rows: Value, shape: Value) -> Value:
    if isinstance(rows, TensorList):
        return dataclasses.replace(rows, shape=())
    return lists.list_of(c, rows, declared_shape(c, shape))


@_list_converter("TensorListGetItem", sizes=[1, 2])
def get_item(c: Context, x: TensorList, index: Value, shape: Value, *, element_dtype: str) -> Value:
    declared = None if element_dtype == "variant" else declared_shape(c, shape)
    return lists.read(c, x, c.size(index), declared)


@_list_converter("TensorListSetItem", sizes=[1])
def set_item(
    c: Context,
    x: TensorList,
    index: Value,
    item: Value,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    place = c.size(index)
    fits = all_of(as_expr(place) >= 0, resize_if_index_out_of_bounds or as_expr(place) < x.length)
    c.require(fits, ["item ", place, " is not in a list of ", x.length])
    if not c.is_made_of_sizes(place):
        place = c.name_size(place)
    x = lists.write(c, x, place, _as_row(c, item))
    if resize_if_index_out_of_bounds:
        x.length = c.name_size(maximum(x.length, place + 1))
    return x


@_list_converter("TensorListPushBack")
def push_back(c: Context, x: TensorList, item: Value) -> Value:
    x = lists.write(c, x, x.length, _as_row(c, item))
    return dataclasses.replace(x, length=c.name_size(x.length + 1))


@_list_converter("TensorListPopBack", ignores=_TYPES, sizes=[1])
def pop_back(c: Context, x: TensorList, shape: Value) -> list[Value]:
    item = lists.read(c, x, x.length - 1, declared_shape(c, shape))
    return [lists.resized(c, x, c.name_size(x.length - 1)), item]


@_list_converter("TensorListLength")
def length(_c: Context, x: TensorList) -> Value:
    return Value.of_elements(x.length, "int32")


@_list_converter("TensorListElementShape")
def element_shape(_c: Context, x: TensorList, *, shape_type: str) -> Value:
    if x.declared is None:
        return Value.of_elements(-1, shape_type)
    return Value.of_elements([-1 if size is None else size for size in x.declared], shape_type)


@_list_converter("TensorListResize", sizes=[1])
def resize(c: Context, x: TensorList, length: Value) -> Value:
    return lists.resized(c, x, _length(c, length))


@_list_converter("TensorListStack", sizes=[1])
def stack(
    c: Context, x: TensorList, shape: Value, *, element_dtype: str, num_elements: int = -1
) -> Value:
    if num_elements >= 0:
        c.require(
            equal(x.length, num_elements),
            ["the list has ", x.length, f" items, not {num_elements}"],
        )
        x = dataclasses.replace(x, length=num_elements)
    if element_dtype == "variant":
        return dataclasses.replace(x, shape=(x.length,))
    return lists.stacked(c, x, declared_shape(c, shape))


@_list_converter("TensorListGather", ignores=_TYPES, sizes=[2])
def gather_items(c: Context, x: TensorList, indices: Value, shape: Value) -> Value:
    return lists.stacked(c, x, declared_shape(c, shape), flatten(c, indices, indices.rank))


@_list_converter("TensorListConcatV2", ignores=_TYPES, sizes=[1])
def concat_v2(c: Context, x: TensorList, shape: Value, _leading_dims: Value) -> list[Value]:
    return lists.concatenated(c, x, declared_shape(c, shape))


@_list_converter("TensorListConcat", ignores=_TYPES)
def concat(
    c: Context, x: TensorList, *, element_shape: Sequence[int | None] | None = None
) -> list[Value]:
    return lists.concatenated(c, x, None if element_shape is None else tuple(element_shape))


@_list_converter("TensorListSplit")
def split(c: Context, values: Value, _shape: Value, lengths: Value) -> Value:
    require_counts(c, lengths)
    return lists.split(c, values, rows_of_lengths(c, cast(c, lengths, DstT="int64")).splits)


@_list_converter("TensorListScatterIntoExistingList")
def scatter_into(c: Context, x: TensorList, rows: Value, indices: Value) -> TensorList:
    """Writes each row at its index. The list grows to hold the highest."""
    count = best_known(indices.size, rows.shape[0])
    indices = c.with_shape(indices, [count], "the indices")
    rows = moved(c, rows, lambda own: c.with_shape(own, [count, *own.shape[1:]], "the items"))
    if indices.covers is not None and indices.covers[0] == [indices]:
        end, x = indices.shape[0], lists.write(c, x, 0, rows)
    else:
        require_counts(c, indices)
        highest = with_number(c, "Maximum", reduce(c, indices, "max", [0]), -1)
        end = c.name_size(c.size(highest) + 1)
        x = _scattered(c, x, rows, indices, c.name_size(maximum(x.length, end)))
    return dataclasses.replace(x, length=c.name_size(maximum(x.length, end)))


def _scattered(c: Context, x: TensorList, rows: Value, indices: Value, length: Dim) -> TensorList:
    """Writes the rows behind the list, and then picks each item from its place or from there."""
    longer = lists.write(c, x, length, rows)
    assert longer.items is not None
    behind = compute(c, "AddV2", iota(c, rows.shape[0]), Value.of_elements(length, "int64"))
    places = c.reshape(cast(c, indices, DstT="int64"), [*indices.shape, 1])
    sources = c.apply(op.sparse_to_dense, places, [length], behind, -1, False, node=c.node)
    sources = choose(c, "Less", sources, 0, iota(c, length), sources)
    return dataclasses.replace(
        longer, items=moved(c, longer.items, lambda own: gather(c, own, sources))
    )


@_list_converter("TensorListScatter", "TensorListScatterV2", sizes=[2, 3])
def scatter_items(
    c: Context, rows: Value, indices: Value, shape: Value, length: Value | None = None
) -> Value:
    wanted = -1 if length is None else c.size(length)
    c.require(as_expr(wanted) >= -1, ["a list cannot have ", wanted, " items"])
    x = lists.new_list(c, rows.dtype, c.name_size(maximum(wanted, 0)), declared_shape(c, shape))
    x = scatter_into(c, x, rows, indices)
    c.require(
        any_of(as_expr(wanted) < 0, equal(x.length, wanted)), ["an index is not below ", wanted]
    )
    return x


# A vector of encoded rows is a list here, and one encoded row is just that row. So `map_fn` takes
# and gives ragged tensors.


@_list_converter("RaggedTensorToVariant")
def encode_rows(c: Context, *operands: Value, batched_input: bool) -> Value:
    *splits, values = operands
    if len(splits) != int(batched_input):
        raise UnsupportedOpError("whose rows are ragged themselves")
    if not batched_input:
        return values
    rows = lists.split(c, values, splits[0])
    return dataclasses.replace(rows, shape=(rows.length,))


@_list_converter("RaggedTensorFromVariant", ignores=["input_ragged_rank", "Tvalues"])
def decode_rows(
    c: Context, x: Value, *, output_ragged_rank: int, Tsplits: str = "int64"
) -> list[Value]:
    if output_ragged_rank != int(isinstance(x, TensorList)):
        raise UnsupportedOpError("whose rows are ragged themselves")
    if not isinstance(x, TensorList):
        return [x]
    values, lengths = lists.concatenated(c, x)
    return [cast(c, rows_of_lengths(c, lengths).splits, DstT=Tsplits), values]


# In TensorFlow 1 an array has a handle, and a float that orders its reads and writes. Here that
# "flow" is the list, and the handle only says whether the array may grow.


@_list_converter(
    "TensorArrayV3",
    # They allow TensorFlow to save memory, or to refuse what has one clear result.
    ignores=["clear_after_read", "identical_element_shapes", "tensor_array_name"],
    sizes=[0],
)
def array(
    c: Context,
    size: Value,
    *,
    dtype: str,
    element_shape: Sequence[int | None] | None,
    dynamic_size: bool,
) -> list[Value]:
    declared = None if element_shape is None else tuple(element_shape)
    return [c.scalar(dynamic_size, "bool"), lists.new_list(c, dtype, _length(c, size), declared)]


@_list_converter("TensorArrayWriteV3", sizes=[1])
def array_write(c: Context, grows: Value, index: Value, item: Value, x: TensorList) -> Value:
    return set_item(c, x, index, item, resize_if_index_out_of_bounds=bool(grows.elements))


@_list_converter("TensorArrayReadV3", ignores=["dtype"], sizes=[1])
def array_read(c: Context, _grows: Value, index: Value, x: TensorList) -> Value:
    return lists.read(c, x, c.size(index))


@_list_converter("TensorArraySizeV3")
def array_size(c: Context, _grows: Value, x: TensorList) -> Value:
    return length(c, x)


@_list_converter("TensorArrayGatherV3", ignores=["dtype"])
def array_gather(
    c: Context,
    _grows: Value,
    indices: Value,
    x: TensorList,
    *,
    element_shape: Sequence[int | None] | None,
) -> Value:
    is_all = indices.covers is not None and c.same_shape(indices.shape, [x.length])
    declared = None if element_shape is None else tuple(element_shape)
    return lists.stacked(c, x, declared, None if is_all else indices)


@_list_converter("TensorArrayScatterV3")
def array_scatter(c: Context, grows: Value, indices: Value, rows: Value, x: TensorList) -> Value:
    made = scatter_into(c, x, rows, indices)
    if grows.elements:
        return made
    c.require(equal(made.length, x.length), ["an index is not below ", x.length])
    return dataclasses.replace(made, length=x.length)


@_list_converter("TensorArrayConcatV3", ignores=["dtype"])
def array_concat(
    c: Context, _grows: Value, x: TensorList, *, element_shape_except0: Sequence[int | None] | None
) -> list[Value]:
    rest = element_shape_except0
    return lists.concatenated(c, x, None if rest is None else (None, *rest))


@_list_converter("TensorArraySplitV3")
def array_split(c: Context, grows: Value, values: Value, lengths: Value, x: TensorList) -> Value:
    fits = as_expr(lengths.size) >= x.length if grows.elements else equal(lengths.size, x.length)
    c.require(fits, ["there are ", lengths.size, " lengths for ", x.length, " items"])
    return split(c, values, lengths, lengths)


@_list_converter("TensorArrayCloseV3")
def array_close(_c: Context, _grows: Value) -> list[Value]:
    return []
