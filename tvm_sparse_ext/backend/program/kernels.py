"""Kernels as the program calls them: with bare pointers and sizes instead of tensors."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...ir.functions import kernel_function, pointer_variable
from ...ir.scalars import (
    Dim,
    Expr,
    as_expr,
    dtype_of,
    is_float,
    loads_in,
    nodes_in,
    same,
    static,
    substitute,
    symbols_in,
    tensor_buffer,
)
from ...kernels.language.builder import Builder
from ...kernels.language.cpu_loops import on_one_thread

THREAD_COUNT = "runtime.NumThreads"
"""The one function of TVM's that a kernel may call by name."""

_MOST_ARGUMENTS = 48  # more go through a table, since LLVM is slow on long parameter lists


class NeedsTheVm(Exception):
    """The function does something that only TVM's VM can, such as calling a packed function."""


class Kernel:
    """A scheduled kernel as a subroutine. Equal kernels have equal symbols."""

    def __init__(self, name: str, source: tirx.PrimFunc, is_serial: bool = False) -> None:
        _require_plain(name, source)
        # Without the numbers that TVM adds to tell names apart, so that equal kernels meet.
        self.name = re.sub(r"\d+(?=_|$)", "", re.sub(r"\W", "_", name, flags=re.ASCII))[:60]
        self._order = _fixed_order(source)
        self._parameters = self.in_order(list(source.params))
        self._size_places = _size_places(self._parameters)
        self.takes_table = len(self._parameters) + len(self._size_places) > _MOST_ARGUMENTS
        self.function = self._as_subroutine(
            on_one_thread(source.body) if is_serial else source.body
        )
        text = tvm.ir.save_json(self.function)
        self.counts_threads = THREAD_COUNT in text
        if "_packed" in text or "ir.GlobalVar" in text:
            _require_no_calls(name, source)
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self.symbol = f"kernel.{self.name}.{self.digest[:16]}"

    def in_order(self, operands: list[Any]) -> list[Any]:
        """The operands and results of a call, in the order that the other methods take them."""
        if len(operands) != len(self._order):
            return []
        return [operands[place] for place in self._order]

    def accepts(self, operands: Sequence[tuple[str, int | None]]) -> bool:
        """Whether the kernel takes operands and results of these dtypes and ranks. A scalar has no
        rank."""
        own = [
            (str(x.dtype), len(x.shape)) if tirx.is_buffer_var(x) else (dtype_of(x), None)
            for x in self._parameters
        ]
        return own == list(operands)

    def sizes_for(self, shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
        """The last arguments: what the kernel would have read from tensors of these shapes."""
        return [shapes[place][axis] for place, axis in self._size_places.values()]

    def unproven_sizes(self, shapes: Sequence[Sequence[Dim]]) -> list[tuple[Dim, Dim]]:
        """The given and the expected sizes that the kernel would have compared, and that may
        differ. The shape of a scalar is its value."""
        values = dict(zip(self._size_places, map(as_expr, self.sizes_for(shapes)), strict=True))
        pairs = list(zip(self._parameters, shapes, strict=True))
        values |= {x: as_expr(shape[0]) for x, shape in pairs if not tirx.is_buffer_var(x)}
        sizes = (
            (given, values[own] if own in values else substitute(own, values))
            for x, shape in pairs
            if tirx.is_buffer_var(x)
            for given, own in zip(shape, x.shape, strict=True)
        )
        return [(given, expected) for given, expected in sizes if not same(given, expected)]

    def _as_subroutine(self, body: tirx.Stmt) -> tirx.PrimFunc:
        k, buffers = Builder(), {}
        arguments = [
            pointer_variable(str(x.dtype)) if tirx.is_buffer_var(x) else x
            for x in [*self._parameters, *self._size_places]
        ]
        table = pointer_variable("uint64")
        if self.takes_table:
            words = k.view(table, [len(arguments)], "uint64")
            values = [_from_word(words[place], x) for place, x in enumerate(arguments)]
            for argument, value in zip(arguments, values, strict=True):
                k.emit(tirx.Bind(argument, value))
            names = [*self._parameters, *self._size_places]
            body = _reading_late(body, dict(zip(names, values, strict=True)))
        for parameter, pointer in zip(self._parameters, arguments, strict=False):
            if tirx.is_buffer_var(parameter):
                buffers[parameter] = tensor_buffer(parameter.shape, str(parameter.dtype), "tensor")
                k.emit(tirx.DeclBuffer(buffers[parameter], data=pointer))
        k.emit(substitute(body, buffers))
        parameters = [table] if self.takes_table else arguments
        return kernel_function(parameters, k.finish(), tvm.ir.PrimType("int32"))


def _reading_late(body: tirx.Stmt, values: Mapping[Expr, Expr]) -> tirx.Stmt:
    """Makes statements that only copy sizes and addresses read them from the table there and then.
    LLVM takes quadratic time to find registers for thousands that are all read at the start."""
    sizes = {name: value for name, value in values.items() if tvm.ir.is_prim_var(name)}

    def store(statement: tirx.BufferStore) -> tirx.Stmt:
        if loads_in(statement.value):
            return statement
        return tirx.BufferStore(
            statement.buffer, substitute(statement.value, sizes), statement.indices
        )

    def address(call: Expr) -> Expr:
        return values.get(call.args[0], call) if call.op.name == "tirx.buffer_data" else call

    def evaluate(statement: tirx.Evaluate) -> tirx.Stmt:
        return tvm_ffi.structural_map(statement, (tvm.ir.Call, address))

    return tvm_ffi.structural_map(body, [(tirx.BufferStore, store), (tirx.Evaluate, evaluate)])


def _from_word(word: Expr, argument: Expr) -> Expr:
    if tvm.ir.is_prim_var(argument):
        return tirx.reinterpret("int64", word).astype(dtype_of(argument))
    return tirx.reinterpret(argument.ty, tirx.reinterpret("handle", word))


def _fixed_order(kernel: tirx.PrimFunc) -> list[int]:
    """The places of the tensors, and then of the scalars as they are first used. TVM orders those
    by their addresses, and the same model must give the same library in every process."""
    places = {x: place for place, x in enumerate(kernel.params)}
    tensors = list(filter(tirx.is_buffer_var, places))
    scalars = [x for x in places if not tirx.is_buffer_var(x)]
    if len(scalars) > 1:
        used = symbols_in([*(x.shape for x in tensors), kernel.body, *scalars])
        scalars = [x for x in used if x in places]
    return [places[x] for x in [*tensors, *scalars]]


def _size_places(parameters: Sequence[Expr]) -> dict[Expr, tuple[int, int]]:
    """For each symbol that only the shapes name, a parameter and an axis that has it."""
    given = set(parameters)
    return {
        size: (place, axis)
        for place, parameter in enumerate(parameters)
        if tirx.is_buffer_var(parameter)
        for axis, size in enumerate(parameter.shape)
        if tvm.ir.is_prim_var(size) and size not in given
    }


def _require_plain(name: str, kernel: tvm_ffi.Object) -> None:
    def is_plain(x: Expr) -> bool:
        if tirx.is_buffer_var(x):
            return not x.strides and static(x.elem_offset) == 0
        return tvm.ir.is_prim_var(x) and not is_float(dtype_of(x))

    is_ours = isinstance(kernel, tirx.PrimFunc) and kernel.attrs.get("s_tir")
    if not is_ours or not all(map(is_plain, kernel.params)):
        raise NeedsTheVm(f"the kernel {name} takes more than compact tensors and integers")


def _require_no_calls(name: str, kernel: tirx.PrimFunc) -> None:
    for call in nodes_in(kernel.body, tvm.ir.Call):
        is_packed = "packed" in getattr(call.op, "name", "packed")
        if is_packed and not (call.args and getattr(call.args[0], "value", "") == THREAD_COUNT):
            raise NeedsTheVm(f"the kernel {name} calls another function")
