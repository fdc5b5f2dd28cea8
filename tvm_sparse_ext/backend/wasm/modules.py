"""The two modules of a wasm artefact: the model's own, and one that computes checksums."""

import json
import re
from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ...errors import Error, UnsupportedOpError
from ...ir.scalars import Expr
from ...kernels.language.builder import ALLOCATE, FREE, RAISE
from ...limits import WASM_MEMORY
from ...runtime import artefact
from ...runtime.signature import Signature
from .. import cache, codegen
from ..code import module_of
from ..program import Program
from ..program.steps import GROW
from ..services.checksum import xxh64
from ..weights import Weights
from .objects import imports_of, link

VERSION = 1
"""Of a module's description and imports, which are part of the artefact's format."""

# Programs pass everything as 64-bit words, which JavaScript would get as slow BigInts. So these
# stand between them and the loader's functions, which are the ones that are only declared.
_SERVICES = {
    "memcpy": """i64 @NAME(i64 %a, i64 %b, i64 %n) {
        %to = inttoptr i64 %a to ptr
        %from = inttoptr i64 %b to ptr
        %size = trunc i64 %n to i32
        call void @llvm.memcpy.p0.p0.i32(ptr %to, ptr %from, i32 %size, i1 false)
        ret i64 %a }""",
    "memset": """i64 @NAME(i64 %a, i64 %b, i64 %n) {
        %to = inttoptr i64 %a to ptr
        %byte = trunc i64 %b to i8
        %size = trunc i64 %n to i32
        call void @llvm.memset.p0.i32(ptr %to, i8 %byte, i32 %size, i1 false)
        ret i64 %a }""",
    GROW: """i32 @NAME(i64 %a, i64 %n, i64 %is_result) {
        %slot = trunc i64 %a to i32
        %size = sitofp i64 %n to double
        %status = call i32 @grow(i32 %slot, double %size)
        ret i32 %status }
        declare i32 @grow(i32, double)""",
    ALLOCATE: """ptr @NAME(i32 %kind, i32 %device, i64 %n, i32 %code, i32 %bits) {
        %size = uitofp i64 %n to double
        %block = call ptr @takeScratch(double %size)
        ret ptr %block }
        declare ptr @takeScratch(double)""",
    FREE: """i32 @NAME(i32 %kind, i32 %device, ptr %block) {
        call void @freeScratch(ptr %block)
        ret i32 0 }
        declare void @freeScratch(ptr)""",
    RAISE: """void @NAME(ptr %kind, ptr %parts, i32 %count) {
        call void @raise(ptr %parts, i32 %count)
        ret void }
        declare void @raise(ptr, i32)""",
    codegen.THREADS: "i32 @NAME() { ret i32 1 }",
    # Kernels probe for memory with these, and also test what they then allocate.
    "posix_memalign": "i32 @NAME(ptr %block, i64 %alignment, i64 %size) { ret i32 0 }",
    "free": "void @NAME(ptr %block) { ret void }",
}
_LLVM = "\n".join(f"define {x.replace('NAME', f'wasm.{name}')}" for name, x in _SERVICES.items())

_MATHS = """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp expm1 fmod log log10 log1p
    log2 pow sin sinh tan tanh""".split()
_IN_THE_LOADER = {
    *("__linear_memory", "__stack_pointer", "__memory_base", "__truncdfhf2"),
    *("grow", "takeScratch", "freeScratch", "raise"),
    *(name + suffix for name in _MATHS for suffix in ("", "f")),
}
_HALF_COMPARISON = re.compile(
    r"^ *(%\S+) = fcmp ([a-z ]+) <(\d+) x half> (<.*?>|[^,<]+), (.+)$", re.MULTILINE
)


def _calling_services(call: Expr) -> Expr:
    is_extern = getattr(call.op, "name", "") == "tirx.call_extern"
    if not is_extern or (name := call.args[0].value) not in _SERVICES:
        return call
    return tvm.ir.Call(call.op, [tvm.ir.StringImm(f"wasm.{name}"), *call.args[1:]], ret_ty=call.ty)


def _in_float32(comparison: re.Match[str]) -> str:
    """LLVM never finishes on a comparison of vectors of float16, and undoes a mere cast. This comes
    after its optimiser, which makes such comparisons of others."""
    result, test, lanes, *operands = comparison.groups()
    name, narrow, wide = f"%wide{comparison.start()}", f"<{lanes} x half>", f"<{lanes} x float>"
    lines = []
    for side, operand in zip("ab", operands, strict=True):
        lines.append(f"{name}{side} = fpext {narrow} {operand} to {wide}")
        lines.append(f"{name}{side}2 = fadd {wide} {name}{side}, {name}{side}")
    return "\n".join([*lines, f"{result} = fcmp {test} {wide} {name}a2, {name}b2"])


def _object(program: Program, target: Target) -> bytes:
    """All in one, since there is no linker."""
    mod = codegen.lower_kernels(program.kernels, target, is_native=True)
    mod.update(codegen.lower_routines(program.module, target))
    rewrites = (tvm.ir.Call, _calling_services)
    functions = {
        name.name_hint: function.with_body(tvm_ffi.structural_map(function.body, rewrites))
        for name, function in mod.functions_items()
    }
    main = functions[program.name]
    functions[program.name] = main.with_body(
        tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_LLVM), main.body)
    )
    text = codegen.llvm_text(tvm.IRModule(dict(sorted(functions.items()))), target)
    return codegen.text_code(_HALF_COMPARISON.sub(_in_float32, text))


def _description(program: Program, signature: Signature, weights: Weights) -> Mapping[str, Any]:
    """What `abi.Description` is to a native library."""
    offsets, size = artefact.own_layout(*weights)
    if size > WASM_MEMORY:
        raise Error(
            f"the weights have {size:,} bytes, and wasm has room for {WASM_MEMORY:,}; "
            'tables="int8" makes embedding tables smaller'
        )
    return {
        "version": VERSION,
        "signature": json.loads(signature.to_json()),
        "frame_words": program.frame_words,
        "slot_count": program.slot_count,
        "input_places": program.input_places,
        "output_places": program.output_places,
        "weight_offsets": offsets,
        "weight_bytes": size,
    }


def _checksum_module(target: Target) -> bytes:
    code = codegen.routine_code(module_of([], [xxh64]), target)
    return link(code, {"xxh64": xxh64.name}, {"version": VERSION})


def libraries(
    program: Program, signature: Signature, weights: Weights, target: Target
) -> tuple[bytes, bytes]:
    """As `native.libraries` gives them."""
    for spec in (*signature.used_inputs, *signature.outputs):
        if spec.dtype.startswith("float8"):
            raise UnsupportedOpError(f"{spec.name!r} is {spec.dtype}, which JavaScript lacks")
    description = _description(program, signature, weights)
    parts = [tvm.ir.save_json(program.module), *(kernel.digest for kernel in program.kernels)]
    code = cache.cached([str(target), *parts], lambda: _object(program, target))
    cache.trim()
    if lacking := sorted(set(imports_of(code)) - _IN_THE_LOADER):
        raise UnsupportedOpError(f"the model's kernels call {', '.join(lacking)}, which wasm lacks")
    runtime = cache.cached([str(target), "checksum"], lambda: _checksum_module(target))
    return link(code, {"main": program.name}, description), runtime
