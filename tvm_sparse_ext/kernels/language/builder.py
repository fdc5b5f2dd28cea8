"""Writes the statements of a TIR kernel from ordinary Python.

It stands in for TVM's script builder, which keeps its state in a stack for each thread and cannot
free a kernel's scratch memory where that raises.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import tvm
import tvm_ffi
from tvm import tirx

from ...errors import OUT_OF_MEMORY, InvalidInputError, register_with_tvm
from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    as_expr,
    as_index,
    const,
    dtype_of,
    equal,
    is_true,
    loads_in,
    negate,
    product,
    static,
    tensor_buffer,
)
from ...ir.workarounds import signed
from .messages import Piece, Requirement, split_message

ALLOCATE, FREE = "TVMBackendAllocWorkspace", "TVMBackendFreeWorkspace"
_HOST = const(1, "int32"), const(0, "int32")
_Workspace = tuple[Expr, Sequence[Expr]]
RAISE = "TVMFFIErrorSetRaisedFromCStrParts"
_LONGEST_NUMBER = 21  # with its sign and its NUL
_STACK_BYTES = 1024
_PROBED_BYTES = 1 << 26
_UNION_VALUE = 15  # kTVMFFIAnyUnionValue

register_with_tvm(tvm_ffi)


class Cell:
    """A mutable scalar or vector that lives in a register."""

    def __init__(self, builder: "Builder", initial: Expr, name: str) -> None:
        self._builder = builder
        self.buffer = builder.local([1], str(initial.ty.dtype), name)
        self.set(initial)

    def get(self) -> Expr:
        # Named, because TVM's simplifier keeps facts about a load after the next store.
        return self._builder.let(self.buffer[0])

    def peek(self) -> Expr:
        """The value as a plain load, for the condition of a `while_` loop."""
        return self.buffer[0]

    def set(self, value: Dim) -> None:
        self._builder.store(self.buffer, 0, value)

    def add(self, value: Dim) -> None:
        self.set(self.peek() + value)


class Builder:
    """Collects statements. `node` names the model's node in the errors that the kernel raises."""

    def __init__(self, node: str = "") -> None:
        self.node = node
        #: Whether `let` goes through memory. TVM takes minutes to relate a parser's positions.
        self.hides_values = False
        #: Whether a tensor is bfloat16. In a `let`, TVM would read such an element as an integer.
        self.has_bfloat16 = False
        self._scopes: list[list[tirx.Stmt]] = [[]]
        self._workspaces: list[list[_Workspace]] = [[]]

    def finish(self) -> tirx.Stmt:
        return self._close()

    def emit(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].append(statement)

    def let(self, value: Dim, name: str = "v") -> Expr:
        """Computes a value here, and gives what stands for it."""
        value = as_expr(value)
        if isinstance(value, tirx.IntImm | tirx.Var):
            return value
        if self.hides_values and not isinstance(value, tvm.ir.TensorLoad):
            if str(getattr(value.ty, "dtype", "")) in ("int64", "bool"):
                return self.cell(value).get()
        if self.has_bfloat16 and not isinstance(value, tvm.ir.TensorLoad):
            if "bfloat16" in map(dtype_of, loads_in(value)):
                return self.cell(value).get()
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def cell(self, initial: Dim, name: str = "cell") -> Cell:
        return Cell(self, as_expr(initial), name)

    def store(self, buffer: Buffer, index: Dim | Sequence[Dim], value: Dim) -> None:
        indices = index if isinstance(index, list | tuple) else [index]
        if isinstance(value, int):
            value = const(value, str(buffer.dtype))
        self.emit(tirx.BufferStore(buffer, value, [as_expr(i) for i in indices]))

    def local(self, shape: Sequence[int], dtype: str, name: str = "local") -> Buffer:
        """A small array, in registers where it can be."""
        # On a CPU, TVM takes anything larger, and anything of scope "local", from the heap.
        if int(product(shape)) * tvm.DataType(dtype).itemsize >= _STACK_BYTES:
            return self.workspace(shape, dtype, name)
        buffer = tirx.decl_buffer(shape, dtype, name, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def workspace(
        self,
        shape: Sequence[Dim],
        dtype: str,
        name: str = "scratch",
        device: Sequence[Expr] = _HOST,
    ) -> Buffer:
        """An array that lasts until the enclosing scope ends or the kernel raises.

        TVM's own allocations leak when a kernel raises, and are hoisted above their sizes.
        """
        size = self.let(as_expr(product(shape)) * tvm.DataType(dtype).itemsize)
        if device is _HOST and (static(size) is None or size >= _PROBED_BYTES):
            self.require_memory(size)
        pointer = self.allocate(size, device)
        with self.if_(tirx.isnullptr(pointer)):  # a native model's runtime is out of memory
            self.throw()
        self._workspaces[-1].append((pointer, device))
        return self.view(pointer, shape, dtype, name)

    def require_memory(self, size: Expr) -> None:
        """Raises if the host has not this many bytes to give. TVM's pool would throw instead, past
        the code that frees tensors and restores the floating-point mode."""
        with self.if_(size >= _PROBED_BYTES):
            slot = self.stack([1], "uint64")
            status = self.let(
                tirx.call_extern("int32", "posix_memalign", slot.data, const(64), size)
            )
            self.require(equal(status, 0), OUT_OF_MEMORY)
            self.run(tirx.call_extern("void", "free", tirx.reinterpret("handle", slot[0])))

    def allocate(self, size: Expr, device: Sequence[Expr] = _HOST) -> Expr:
        """Bytes from this thread's pool, for the caller to `free`."""
        arguments = [*device, size.astype("uint64"), const(1, "int32"), const(8, "int32")]
        return self.let(tirx.call_extern("handle", ALLOCATE, *arguments))

    def free(self, pointer: Expr, device: Sequence[Expr] = _HOST) -> None:
        self.run(tirx.call_extern("int32", FREE, *device, pointer))

    def view(self, pointer: Expr, shape: Sequence[Dim], dtype: str, name: str = "view") -> Buffer:
        """The memory at `pointer`, a handle or an address, as an array."""
        buffer = tensor_buffer(shape, dtype, name)
        if pointer.ty == tvm.ir.PrimType("uint64"):
            pointer = tirx.reinterpret("handle", pointer)
        typed = tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype)), pointer)
        self.emit(tirx.DeclBuffer(buffer, data=self.let(typed, name + "_data")))
        return buffer

    def flat(self, buffer: Buffer, shape: Sequence[Dim] | None = None) -> Buffer:
        """`buffer` under another shape, by default with one axis."""
        shape = [product(buffer.shape)] if shape is None else shape
        alias = tensor_buffer(shape, str(buffer.dtype), buffer.name + "_flat")
        self.emit(tirx.DeclBuffer(alias, data=buffer.data))
        return alias

    @contextmanager
    def loop(
        self, begin: Dim, end: Dim, kind: tirx.ForKind = tirx.ForKind.SERIAL
    ) -> Iterator[Expr]:
        begin = self.let(begin)
        extent = self.let(as_expr(end) - begin)
        index = tirx.Var("i", "int64")
        with self._scope(lambda body: tirx.For(index, const(0), extent, kind, body)):
            yield begin + index

    def lanes(self, count: Dim) -> AbstractContextManager[Expr]:
        """A loop that becomes vector instructions when its length is static."""
        kind = tirx.ForKind.VECTORIZED if (static(count) or 0) > 1 else tirx.ForKind.SERIAL
        return self.loop(0, count, kind)

    def while_(self, condition: Expr) -> AbstractContextManager[None]:
        return self._scope(lambda body: tirx.While(condition, body))

    def if_(self, condition: Expr | bool) -> AbstractContextManager[None]:
        return self._scope(lambda body: tirx.IfThenElse(as_expr(condition), body, None))

    def else_(self) -> AbstractContextManager[None]:
        branch = self._scopes[-1].pop()
        return self._scope(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))

    def require(self, condition: Expr | bool, *message: Piece) -> None:
        """Raises InvalidInputError unless `condition` holds. Not for use in a parallel loop."""
        self.require_all([Requirement(as_expr(condition), message)])

    def fail(self, *message: Piece) -> None:
        self.require(False, *message)

    def require_all(self, requirements: Sequence[Requirement]) -> None:
        """Raises for the first that fails. They share the code that formats a message."""
        prefix = [f"{self.node}: "] if self.node else []
        failures = [
            (negate(condition), *split_message([*prefix, *message]))
            for condition, message in requirements
            if not is_true(condition)
        ]
        if not failures:
            return
        slots = max(len(numbers) for _, _, numbers in failures)
        # Texts are at even places. Numbers wait at odd ones until they become texts too.
        parts = self.stack([2 * slots + 1], "uint64")
        used = self.cell(0)
        for failed, texts, numbers in reversed(failures):
            with self.if_(failed):
                for place, text in enumerate(texts):
                    self.store(
                        parts, 2 * place, self.text(text) if isinstance(text, str) else text.address
                    )
                for place, number in enumerate(numbers):
                    self.store(parts, 2 * place + 1, as_index(number).astype("uint64"))
                used.set(len(texts) + len(numbers))
        with self.if_(used.get() > 0):
            if slots:
                self._format_numbers(parts, slots, used.get())
            kind, count = tvm.ir.StringImm(InvalidInputError.__name__), used.get().astype("int32")
            self.run(tirx.call_extern("void", RAISE, kind, parts.data, count))
            self.throw()

    def throw(self) -> None:
        """Leaves the kernel with the error that has been raised."""
        self._free([workspace for scope in self._workspaces for workspace in scope])
        self.run(tirx.tvm_throw_last_error())

    def run(self, call: Expr) -> None:
        self.emit(tirx.Evaluate(call))

    def pass_on_error(self, status: Expr) -> None:
        with self.if_(status < 0):
            self.throw()

    def address(self, pointer: Expr) -> Expr:
        """A pointer as a uint64, on the host."""
        # Through a union, because TVM's bfloat16 pass fails on a reinterpreted pointer.
        union = self.let(tirx.tvm_stack_alloca("tvm_ffi_any", 1))
        self.run(tirx.tvm_struct_set(union, 0, _UNION_VALUE, pointer))
        return self.let(tirx.tvm_struct_get(union, 0, _UNION_VALUE, "int64").astype("uint64"))

    def text(self, text: str) -> Expr:
        """The address of a C string."""
        return self.address(tirx.reinterpret("handle", tvm.ir.StringImm(text)))

    def stack(self, shape: Sequence[int], dtype: str) -> Buffer:
        """An array on the host's stack. Unlike a `local`, its address may be passed on."""
        words = -(-int(product(shape)) * tvm.DataType(dtype).itemsize // 8)
        return self.view(self.let(tirx.tvm_stack_alloca("shape", words)), shape, dtype, "host")

    def prepend_number(self, text: Buffer, start: Cell, bits: Expr, is_signed: bool = True) -> None:
        """Writes a uint64 in decimal before `start`, and moves that to its first character."""

        def prepend(character: Expr) -> None:
            start.add(-1)
            self.store(text, start.get(), character.astype("uint8"))

        bits, ten = self.let(bits), const(10, "uint64")
        negative = signed(bits) < 0 if is_signed else as_expr(False)
        rest = self.cell(tirx.Select(negative, ~bits + const(1, "uint64"), bits))
        more = self.cell(True)
        with self.while_(more.peek()):
            prepend(rest.get() % ten + ord("0"))
            rest.set(rest.get() // ten)
            more.set(rest.get() > const(0, "uint64"))
        with self.if_(negative):
            prepend(const(ord("-")))

    def _format_numbers(self, parts: Buffer, slots: int, used: Expr) -> None:
        digits = self.stack([_LONGEST_NUMBER * slots], "uint8")
        start, place = self.cell(_LONGEST_NUMBER * slots), self.cell(1)
        with self.while_(place.peek() < used):
            start.add(-1)
            self.store(digits, start.get(), 0)
            self.prepend_number(digits, start, parts[place.get()])
            self.store(parts, place.get(), self.address(digits.data) + start.get().astype("uint64"))
            place.add(2)

    def _free(self, workspaces: Sequence[_Workspace]) -> None:
        for pointer, device in reversed(workspaces):
            self.free(pointer, device)

    @contextmanager
    def _scope(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        self._scopes.append([])
        self._workspaces.append([])
        yield
        self.emit(wrap(self._close()))

    def _close(self) -> tirx.Stmt:
        self._free(self._workspaces.pop())
        return tirx.stmt_seq(*(self._scopes.pop() or [0]))
