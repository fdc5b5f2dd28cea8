"""Systems code in TIR: routines on 64-bit words that call libc and each other.

Kernels go through TVM's passes, which assume that no two buffers overlap and that nothing else
changes memory. Routines go straight to LLVM, so they mean what they say. Each thing that TIR has
no word for (an atomic, a call through a pointer, a variable) is a line or two of LLVM IR here.
"""

import ctypes
import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import tvm
from tvm import tirx

from ..ir.scalars import Expr, as_expr, const, dtype_of, equal, negate, symbol
from ..kernels.language.builder import Builder

Record = TypeVar("Record")

#: How many arguments each of libc's variadic functions takes before the variable ones.
_FIXED_ARGUMENTS = {"asprintf": 2, "sscanf": 2, "fscanf": 2, "mremap": 4}
_LLVM_TYPES = {"float16": "half", "float32": "float", "float64": "double"}
_FIELD_TYPES = {ctypes.c_int32: "int32", ctypes.c_uint8: "uint8"}


class At(Generic[Record]):
    """A pointer to a ctypes type. Reading a field or an element emits a load there and then, and
    assigning one emits a store."""

    pointer: Expr
    _code: "Code"
    _type: Any

    def __init__(self, code: "Code", type: type[Record], address: Any) -> None:
        vars(self).update(pointer=code.let(code.word(address)), _code=code, _type=type)

    def field(self, name: str) -> Expr:
        """The address of a field."""
        return self.pointer + getattr(self._type, name).offset

    def __getattr__(self, name: str) -> Any:
        return self._load(dict(self._type._fields_)[name], self.field(name))

    def __setattr__(self, name: str, value: Any) -> None:
        dtype = _FIELD_TYPES.get(dict(self._type._fields_)[name], "int64")
        self._code.write(self.field(name), value, dtype)

    def __getitem__(self, index: Any) -> Any:
        return self._load(self._type, self.pointer + index * ctypes.sizeof(self._type))

    def __setitem__(self, index: Any, value: Any) -> None:
        dtype = _FIELD_TYPES.get(self._type, "int64")
        self._code.write(self.pointer + index * ctypes.sizeof(self._type), value, dtype)

    def _load(self, type: Any, address: Expr) -> Any:
        if issubclass(type, ctypes.Structure):
            return At(self._code, type, address)
        if issubclass(type, ctypes.Array):
            return At(self._code, type._type_, address)
        value = self._code.read(address, _FIELD_TYPES.get(type, "int64")).astype("int64")
        return At(self._code, type._type_, value) if issubclass(type, ctypes._Pointer) else value


class Code(Builder):
    """A `Builder` whose values are int64 words, addresses among them."""

    def __init__(self) -> None:
        super().__init__()
        self.llvm: set[str] = set()
        self.callees: set[Routine] = set()
        self.result = symbol("result")

    def word(self, value: Any) -> Expr:
        """Anything as an int64. A `str` is the address of a C string."""
        if isinstance(value, At):
            return value.pointer
        if isinstance(value, str):
            value = tirx.reinterpret("handle", tvm.ir.StringImm(value))
        value = as_expr(value)
        if not tvm.ir.is_prim_expr(value):
            value = tirx.reinterpret("uint64", value)
        return value.astype("int64")

    def read(self, address: Any, dtype: str = "int64") -> Expr:
        kind = _llvm_type(dtype)
        body = f"%v = load {kind}, ptr %p, align 1\nret {kind} %v"
        return self._inline(f"read.{dtype}", dtype, [address], _POINTER + body)

    def write(self, address: Any, value: Any, dtype: str = "int64") -> None:
        value = value if "float" in dtype else self.word(value).astype(dtype)
        kind, name = _llvm_type(dtype), f"write.{dtype}"
        body = f"{_POINTER}store {kind} %a1, ptr %p, align 1\nret void"
        self.llvm.add(f"define void @{name}(i64 %a0, {kind} %a1) {{\n{body}\n}}")
        self.run(tirx.call_extern("void", name, self.word(address), value))

    def invoke(self, function: Any, *arguments: Any, result: str = "int64") -> Expr:
        """Calls a C function by its name or its address. `result` is the type that it gives."""
        kind, words = _llvm_type(result), list(map(self.word, arguments))
        is_named = isinstance(function, str)
        if is_named and function not in _FIXED_ARGUMENTS:
            return self.let(tirx.call_extern(result, function, *words)).astype("int64")
        fixed = _FIXED_ARGUMENTS.get(function, 0) if is_named else 0
        signature = f"({'i64, ' * fixed}...)" if fixed else ""
        passed = ", ".join(f"i64 %a{i + 1}" for i in range(len(words)))
        body = f"{_POINTER}%v = call {kind} {signature} %p({passed})\nret {kind} %v"
        callee = self.function_address(function) if is_named else function
        name = f"invoke.{result}.{fixed}.{len(words)}"
        return self._inline(name, result, [callee, *words], body).astype("int64")

    def function_address(self, name: str) -> Expr:
        self.llvm.add(f"declare void @{name}()")
        return self._address_of(name)

    def variable(self, variable: "Variable") -> At[Any]:
        self.llvm.add(f"@{variable.name} = external {variable.qualifier} global i8")
        return At(self, variable.type, self._address_of(variable.name))

    def atomic(self, operation: str, address: Any, value: Any) -> Expr:
        """Applies LLVM's atomic `add`, `xchg` or the like to a word, and gives its earlier
        value."""
        body = f"%v = atomicrmw {operation} ptr %p, i64 %a1 seq_cst\nret i64 %v"
        return self._inline(f"atomic.{operation}", "int64", [address, value], _POINTER + body)

    def atomic_read(self, address: Any) -> Expr:
        body = "%v = load atomic i64, ptr %p acquire, align 8\nret i64 %v"
        return self._inline("atomic.read", "int64", [address], _POINTER + body)

    def atomic_write(self, address: Any, value: Any) -> None:
        body = "store atomic i64 %a1, ptr %p release, align 8\nret i64 0"
        self._inline("atomic.write", "int64", [address, value], _POINTER + body)

    def swap_if_equal(self, address: Any, expected: Any, value: Any) -> Expr:
        """Atomically stores `value` if the word is `expected`, and gives whether it did."""
        body = "%r = cmpxchg ptr %p, i64 %a1, i64 %a2 seq_cst seq_cst\n"
        body += "%v = extractvalue {i64, i1} %r, 1\n%w = zext i1 %v to i64\nret i64 %w"
        return self._inline("atomic.swap", "int64", [address, expected, value], _POINTER + body) > 0

    def unset(self, words: int) -> At[Any]:
        """Uninitialised words on the stack, which last until the routine ends."""
        return At(self, ctypes.c_int64, tirx.tvm_stack_alloca("shape", words))

    def new(self, type: Any, count: int = 1) -> At[Any]:
        """Zeroed memory on the stack."""
        length = (ctypes.sizeof(type) * count + 7) // 8
        words = self.unset(length)
        for place in range(length):
            words[place] = 0
        return At(self, type, words)

    def if_(self, condition: Any) -> AbstractContextManager[None]:
        """A branch in which a word counts as true unless it is zero."""
        return super().if_(self.is_set(condition))

    def unless(self, condition: Any) -> AbstractContextManager[None]:
        return super().if_(negate(self.is_set(condition)))

    def is_set(self, value: Any) -> Expr:
        value = value.pointer if isinstance(value, At) else as_expr(value)
        return value if dtype_of(value) == "bool" else negate(equal(value, 0))

    @contextmanager
    def repeat(self, condition: Callable[[], Any] = lambda: True) -> Iterator[None]:
        """A loop whose condition may read memory and call functions."""
        with self.while_(self.cell(True).get()):
            with self.unless(condition()):
                self.leave_loop()
            yield

    def leave_loop(self) -> None:
        self.run(tirx.break_loop())

    def give(self, value: Any = 0) -> None:
        """Ends the routine with this result."""
        self.write(self.result, value)
        self.emit(tirx.Return(const(0, "int32")))

    def give_if(self, condition: Any, value: Any = 0) -> None:
        with self.if_(condition):
            self.give(value)

    def give_unless(self, condition: Any, value: Any = 0) -> None:
        with self.unless(condition):
            self.give(value)

    def _address_of(self, name: str) -> Expr:
        body = f"%v = ptrtoint ptr @{name} to i64\nret i64 %v"
        return self._inline(f"address.{name}", "int64", [], body)

    def _inline(self, name: str, result: str, arguments: Sequence[Any], body: str) -> Expr:
        parameters = ", ".join(f"i64 %a{i}" for i in range(len(arguments)))
        self.llvm.add(f"define {_llvm_type(result)} @{name}({parameters}) {{\n{body}\n}}")
        return self.let(tirx.call_extern(result, name, *map(self.word, arguments)))


_POINTER = "%p = inttoptr i64 %a0 to ptr\n"


def _llvm_type(dtype: str) -> str:
    return _LLVM_TYPES.get(dtype) or f"i{tvm.DataType(dtype).bits}"


class Variable(NamedTuple):
    """A global variable, zero at first."""

    name: str
    type: Any
    qualifier: str = ""

    def definition(self) -> str:
        kind = f"[{ctypes.sizeof(self.type)} x i8]"
        return f"@{self.name} = {self.qualifier} global {kind} zeroinitializer, align 64"


class Routine:
    """A Python function `(code, *words)` that writes a native one. Calling it emits a call.

    A parameter that is annotated `At[Type]` arrives as such a pointer. TVM's functions return only
    a status, so the result, which is 0 unless the body gives another, goes through a hidden
    pointer; `c_function` hides that from C.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        family = "gpu_" if ".gpu." in write.__module__ else ""
        self._write, self.name = write, f"tse.{family}{write.__name__.strip('_')}"
        self._parameters = list(inspect.signature(write).parameters.values())[1:]
        self.__doc__ = write.__doc__

    def __call__(self, c: Code, *arguments: Any) -> Expr:
        assert len(arguments) == len(self._parameters), self.name
        c.callees.add(self)
        result = c.new(ctypes.c_int64)
        c.invoke(self.name, result, *arguments, result="int32")
        return result[0]

    @property
    def c_name(self) -> str:
        return self.name.replace(".", "_")

    def address(self, c: Code) -> Expr:
        """The routine's address, for C to call. The library must hold its `c_function`."""
        c.callees.add(self)
        return c.function_address(self.c_name)

    def c_function(self) -> str:
        """LLVM IR for the same routine with an ordinary result."""
        words = "".join(f", i64 %a{i}" for i in range(len(self._parameters)))
        return (
            f"declare i32 @{self.name}(ptr{words})\n"
            f"define i64 @{self.c_name}({words[2:]}) {{\n"
            f"%r = alloca i64\nstore i64 0, ptr %r\ncall i32 @{self.name}(ptr %r{words})\n"
            "%v = load i64, ptr %r\nret i64 %v\n}"
        )

    def written(self) -> "Function":
        c, words = Code(), [symbol(parameter.name) for parameter in self._parameters]
        types = (typing.get_args(parameter.annotation) for parameter in self._parameters)
        self._write(c, *(At(c, t[0], x) if t else x for x, t in zip(words, types, strict=True)))
        return Function(self.name, [c.result, *words], c.finish(), c)


class Function(NamedTuple):
    """A native function that gives 0, or -1 where it throws."""

    name: str
    parameters: list[Expr]
    body: tirx.Stmt
    code: Code


def module_of(functions: Iterable[Function], routines: Iterable[Routine] = ()) -> tvm.IRModule:
    """These functions and routines, and all the routines that they call."""
    written = list(functions)
    pending = {*routines, *(callee for function in written for callee in function.code.callees)}
    done: set[Routine] = set()
    while pending:
        routine = pending.pop()
        done.add(routine)
        written.append(routine.written())
        pending |= written[-1].code.callees - done
    written.sort(key=lambda function: function.name)
    llvm = "\n".join(sorted(set().union(*(function.code.llvm for function in written))))
    mod = tvm.IRModule()
    for name, parameters, body, _ in written:
        assert name not in mod, f"two routines are named {name}"
        if llvm and not mod.functions:
            body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(llvm), body)
        function = tirx.PrimFunc(parameters, body, tvm.ir.PrimType("int32"))
        mod[name] = function.with_attr("global_symbol", name)
    return mod
