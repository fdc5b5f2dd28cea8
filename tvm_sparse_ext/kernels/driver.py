"""A CPU kernel that calls other kernels in turn, and owns the tensors that pass between them."""

from collections.abc import Sequence

import tvm
from tvm import tirx

from ..errors import OUT_OF_MEMORY
from ..tir_utils import (
    Buffer,
    Dim,
    Expr,
    as_expr,
    as_index,
    const,
    equal,
    kernel_function,
    pointer_variable,
    product,
    same,
    select,
    static,
    subroutine,
    substitute,
    symbol,
    symbols_in,
    tensor_buffer,
)
from .builder import Builder
from .memory import byte_count, fits_in

_STACK_BYTES = 64  # tokens and sizes
_HUGE_PAGES_BYTES = 1 << 22
_MADV_HUGEPAGE = 14


def as_subroutine(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """The kernel with pointers for tensors, and then the sizes that `sizes_for` gives."""
    k, parameters, buffers = Builder(), [], {}
    for parameter in kernel.params:
        if tirx.is_buffer_var(parameter):
            shape, dtype = parameter.shape, str(parameter.dtype)
            parameters.append(pointer_variable(dtype))
            buffers[parameter] = tensor_buffer(shape, dtype, parameter.name)
            k.emit(tirx.DeclBuffer(buffers[parameter], data=parameters[-1]))
        else:
            parameters.append(parameter)
    k.emit(substitute(kernel.body, buffers))
    return subroutine([*parameters, *_size_places(kernel)], k.finish())


def sizes_for(kernel: tirx.PrimFunc, shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """The sizes that the kernel would have read from tensors of these shapes."""
    return [shapes[place][axis] for place, axis in _size_places(kernel).values()]


def unproven_sizes(kernel: tirx.PrimFunc, shapes: Sequence[Sequence[Dim]]) -> list[tuple[Dim, Dim]]:
    """The given and the expected sizes that the kernel would have compared, and that may differ.
    The shape of a scalar is its value."""
    values = dict(zip(_size_places(kernel), map(as_expr, sizes_for(kernel, shapes)), strict=True))
    pairs = list(zip(kernel.params, shapes, strict=True))
    values |= {x: as_expr(shape[0]) for x, shape in pairs if not tirx.is_buffer_var(x)}
    sizes = (
        (given, substitute(own, values))
        for x, shape in pairs
        if tirx.is_buffer_var(x)
        for given, own in zip(shape, x.shape, strict=True)
    )
    return [(given, expected) for given, expected in sizes if not same(given, expected)]


def _size_places(kernel: tirx.PrimFunc) -> dict[Expr, tuple[int, int]]:
    given = set(kernel.params)
    return {
        size: (place, axis)
        for place, parameter in enumerate(kernel.params)
        if tirx.is_buffer_var(parameter)
        for axis, size in enumerate(parameter.shape)
        if tvm.ir.is_prim_var(size) and size not in given
    }


def _ask_for_huge_pages(k: Builder, address: Expr, size: Expr) -> None:
    """As NumPy does. A system that does not know the advice ignores it."""
    with k.if_(size >= _HUGE_PAGES_BYTES):
        page = tirx.reinterpret("handle", (address | const(4095, "uint64")) + const(1, "uint64"))
        k.run(
            tirx.call_extern("int32", "madvise", page, size - 4096, const(_MADV_HUGEPAGE, "int32"))
        )


def allocator() -> tirx.PrimFunc:
    """A subroutine that sets `slot[0]` to the address of `size` bytes from TVM's pool."""
    k, slot, size = Builder(), pointer_variable("uint64"), symbol("size")
    slots = k.view(slot, [1], "uint64")
    k.require(size >= 0, OUT_OF_MEMORY)
    k.require_memory(size)
    k.store(slots, 0, k.address(k.allocate(size)))
    _ask_for_huge_pages(k, slots[0], size)
    return subroutine([slot, size], k.finish())


class Driver:
    """Writes the kernel. Sizes are expressions of the caller's symbols, and tensors pointers."""

    def __init__(self, allocate: tvm.ir.GlobalVar, memory_limit: int) -> None:
        self._k, self._allocate, self._limit = Builder(), allocate, memory_limit
        self._values: dict[Expr, Expr] = {}
        self._defined: set[Expr] = set()
        self._slot_data = pointer_variable("uint64")
        self._slots = self._k.view(self._slot_data, [2**31], "uint64")
        self._slot_of: dict[Expr, int] = {}
        self._inputs: dict[Expr, Buffer] = {}
        self._outputs: dict[Expr, Buffer] = {}
        #: The caller's symbols that no input's shape gives. They are passed after the inputs.
        self.scalars: list[Expr] = []

    def value(self, size: Dim) -> Expr:
        for name in symbols_in([size]):
            if name not in self._values:
                self._values[name] = symbol(name.name)
                self.scalars.append(name)
        return substitute(as_expr(size), self._values)

    def define(self, name: Expr, value: Expr) -> None:
        # Through memory, or TVM would expand each size into all those before it.
        self._values[name] = self._k.cell(value).get()
        self._defined.add(name)

    def defines(self, name: Expr) -> bool:
        return name in self._defined

    def require_equal(self, left: Expr, right: Expr) -> None:
        self._k.require(equal(left, right), "a size is ", left, " where ", right, " is expected")

    def add_input(self, shape: Sequence[Dim], dtype: str) -> Expr:
        own = [symbol("size") if static(size) is None else size for size in shape]
        for size, name in zip(shape, own, strict=True):
            if tvm.ir.is_prim_var(size):
                self._values.setdefault(size, name)
        pointer = pointer_variable(dtype)
        self._inputs[pointer] = tensor_buffer(own, dtype, "input")
        return pointer

    def add_output(self, shape: Sequence[Dim], dtype: str) -> Expr:
        """The caller allocates it with `output_shape`."""
        size = self._k.let(self._bytes(shape, dtype))
        self._k.require(size >= 0, OUT_OF_MEMORY)
        own = [
            symbol("size") if static(size) is None else size
            for size in self.output_shape(shape, dtype)
        ]
        pointer = pointer_variable(dtype)
        self._outputs[pointer] = tensor_buffer(own, dtype, "output")
        _ask_for_huge_pages(self._k, self._k.address(pointer), size)
        return pointer

    def output_shape(self, shape: Sequence[Dim], dtype: str) -> list[Dim]:
        """An output is allocated before the checks of its sizes run, so it is flat, and empty
        where one of those, or else that of the memory limit, is going to fail."""
        fits = fits_in(shape, dtype, self._limit)
        if static(fits) is not None:
            return list(shape) if static(fits) and None not in map(static, shape) else [0]
        return [select(fits, product(shape), 0)]

    def allocate(self, shape: Sequence[Dim], dtype: str) -> Expr:
        k, size = self._k, self._bytes(shape, dtype)
        if 0 < (static(size) or 0) <= _STACK_BYTES:
            return k.stack([int(product(shape))], dtype).data
        slot = len(self._slot_of)
        self.call(self._allocate, [tirx.address_of(self._slots[slot]), as_expr(size)])
        pointer = k.view(k.let(self._slots[slot]), [1], dtype).data
        self._slot_of[pointer] = slot
        return pointer

    def release(self, pointer: Expr) -> None:
        if pointer in self._slot_of:
            self._k.free(pointer)
            self._k.store(self._slots, self._slot_of[pointer], 0)

    def read(self, pointer: Expr, count: int, dtype: str) -> list[Expr]:
        vector = self._k.view(pointer, [count], dtype)
        return [self._k.let(as_index(vector[i])) for i in range(count)]

    def call(self, callee: tvm.ir.GlobalVar, arguments: Sequence[Expr]) -> None:
        self._k.pass_on_error(self._k.call(callee, arguments))

    def body(self) -> tirx.PrimFunc:
        """A subroutine that does all the work. An error leaves its tensors in their slots."""
        return subroutine(
            [self._slot_data, *self._inputs, *self._outputs, *self._sizes()], self._k.finish()
        )

    def entry(self, body: tvm.ir.GlobalVar) -> tirx.PrimFunc:
        """The kernel that the VM calls."""
        k, count = Builder(), len(self._slot_of)
        slots = k.stack([count + 1], "uint64")
        with k.loop(0, count) as slot:
            k.store(slots, slot, 0)
        tensors = [*self._inputs.values(), *self._outputs.values()]
        status = k.call(body, [slots.data, *(x.data for x in tensors), *self._sizes()])
        with k.if_(status < 0), k.loop(0, count) as slot:
            with k.if_(slots[slot] > const(0, "uint64")):
                k.free(tirx.reinterpret("handle", slots[slot]))
        k.pass_on_error(status)
        scalars = [self._values[name] for name in self.scalars]
        return kernel_function(
            [*self._inputs.values(), *scalars, *self._outputs.values()], k.finish()
        )

    def _sizes(self) -> list[Expr]:
        from_shapes = symbols_in([x.shape for x in self._inputs.values()])
        return [*from_shapes, *(self._values[name] for name in self.scalars)]

    def _bytes(self, shape: Sequence[Dim], dtype: str) -> Dim:
        """Negative if that is over the limit."""
        sizes = list(map(self.value, shape))
        fits, size = fits_in(sizes, dtype, self._limit), byte_count(sizes, dtype)
        return select(fits, size, -1) if static(fits) is None else size if static(fits) else -1
