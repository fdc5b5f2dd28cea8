"""What the importer knows about one tensor of the graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ..ir.scalars import Dim, Expr, dtype_of, is_expr, plain, product, static
from ..ir.values import shape_of

HOST_DTYPES = ("int32", "int64", "bool")
HOST_SIZE = 64
"""Integer tensors up to this size can be worked out during import, on symbolic sizes."""


class Kind(Enum):
    """What a value is. A converter gets only the kinds that it declares, and tensors."""

    TENSOR = "tensors"
    STRING = "strings"
    LIST = "lists"
    TABLE = "tables"
    #: Formatted text, which only an assertion may read.
    MESSAGE = "formatted text"


_KINDS = {
    "string": Kind.STRING,
    "variant": Kind.LIST,
    "resource": Kind.TABLE,
    "message": Kind.MESSAGE,
}


@dataclass(eq=False)
class Value:
    """A Relax tensor, or elements known during import, or both.

    `elements` is a typed array for a constant. For shape arithmetic it is an object array of
    numbers and TIR expressions. Such a value costs a kernel only if it is ever used as a tensor.
    """

    dtype: str
    shape: tuple[Dim, ...]
    expr: Expr | None = None
    elements: np.ndarray | None = None
    #: For strings that are not constant, the bytes and the spans that stand for `expr`.
    parts: "tuple[Value, Value] | None" = None
    #: Set when the first column is sorted and holds every row below this number and no other.
    covered_rows: Dim | None = None
    #: Set when these vectors, this one among them, together hold each number below a size once.
    covers: "tuple[list[Value], Dim] | None" = None
    #: The open axes that TensorFlow's tensor lacks when their size is 1. See `squeezes`.
    squeezable: tuple[int, ...] = ()

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.dtype, Kind.TENSOR)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return plain(product(self.shape))

    @property
    def is_constant(self) -> bool:
        return self.elements is not None and (
            self.elements.dtype != object or self.dtype == "string"
        )

    @property
    def fits_on_host(self) -> bool:
        sizes = [static(size) for size in self.shape]
        return self.dtype in HOST_DTYPES and None not in sizes and self.size <= HOST_SIZE

    @classmethod
    def of_tensor(cls, expr: Expr) -> "Value":
        return cls(dtype_of(expr), tuple(shape_of(expr)), expr)

    @classmethod
    def of_array(cls, array: np.ndarray) -> "Value":
        dtype = "string" if array.dtype == object else array.dtype.name
        return cls(dtype, array.shape, elements=array)

    @classmethod
    def of_elements(cls, elements: np.ndarray | Sequence[Dim] | Dim, dtype: str) -> "Value":
        """A value from numbers or symbolic sizes. It is a constant if they all are static."""
        array = object_array(elements)
        if array.dtype == object and dtype != "string":
            numbers = [static(item) if is_expr(item) else item for item in array.flat]
            if None not in numbers:
                array = np.array(numbers).reshape(array.shape)
        if array.dtype != object:
            array = array.astype(dtype, copy=False)
        return cls(dtype, array.shape, elements=array)


@dataclass(eq=False)
class TensorList(Value):
    """A list of tensors. Writing one gives a new list; the backend finds where that may be done
    in place. With a shape of `[length]` it stands for the encoded rows of a ragged tensor."""

    length: Dim = 0
    item_dtype: str = ""
    #: The shape that the model declares for an item, with None for what it leaves open.
    declared: tuple[Dim | None, ...] | None = None
    #: The first items, stacked. Those that are missing or were never written are zero.
    items: Value | None = None
    #: For items that differ in shape, their elements. A row of `items` is then 1 + the item's
    #: start in here, or 0 if it was never written, and its sizes.
    heap: Value | None = None


@dataclass(eq=False)
class Table(Value):
    """A hash table: its distinct keys, and a value or a row of values for each."""

    contents: Sequence[np.ndarray] = ()
    #: Keys that may not be looked up.
    reserved: Sequence[Value] = ()


@dataclass(eq=False)
class Message(Value):
    """What StringFormat gives: its template, since no tensor is ever formatted."""

    text: str = ""


def object_array(elements: np.ndarray | Sequence[Dim] | Dim) -> np.ndarray:
    """The elements as an array. `np.asarray` would take a TIR expression for a sequence."""
    if isinstance(elements, np.ndarray | np.generic):
        return np.asarray(elements)
    if isinstance(elements, list | tuple):
        return np.fromiter(elements, object, len(elements))
    return np.fromiter([elements], object, 1).reshape(())


Guard = tuple[tuple[Value, bool], ...]
"""The predicates that a tensor exists under, each with the value that it must have."""
