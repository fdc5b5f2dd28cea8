"""The data that a model's library exports, as LLVM IR: see `abi.Description`."""

from collections.abc import Sequence
from typing import Any

from ..runtime import artefact
from ..runtime.native import abi
from ..runtime.signature import Signature, TensorSpec, numpy_dtype
from .codegen import THREADS, escaped
from .gpu_code import DEVICE_CODE
from .program import Program
from .program.steps import GROW
from .weights import Weights

# The functions that kernels and the program call by name: the hook behind each, and its parameters.
_FORWARDED = {
    "TVMFFIErrorSetRaisedFromCStrParts": ("tse_hook_raise", "ptr %kind, ptr %parts, i32 %count"),
    THREADS: ("tse_hook_threads", ""),
    GROW: ("tse_hook_grow", "i64 %slot, i64 %size, i64 %is_result"),
}
_GPU_FORWARDED = {
    name: (name.replace("tse_", "tse_hook_"), ", ".join(f"i64 %a{i}" for i in range(count)))
    for name, count in zip(abi.GPU_SERVICES, (1, 3, 3, 3, 0, 1), strict=True)
}


class _Symbol(str):
    """The address of a global, where a plain `str` is that of its text."""


class _Data:
    """Writes nested lists of integers and strings as constant arrays of words."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def define(self, name: str, words: Sequence[Any], linkage: str = "private") -> str:
        items = ", ".join(map(self._word, words))
        kinds = ", ".join("i64" if isinstance(word, int) else "ptr" for word in words)
        self.lines.append(f"@{name} = {linkage} constant {{{kinds}}} {{{items}}}, align 8")
        return name

    def _word(self, value: Any) -> str:
        if isinstance(value, int):
            return f"i64 {value}"
        if isinstance(value, _Symbol):
            return f"ptr @{value}"
        self.lines.append("")  # so that no other gets this name
        name = f"data.{len(self.lines)}"
        if isinstance(value, str):
            text = value.encode() + b"\0"
            self.lines.append(f'@{name} = private constant [{len(text)} x i8] c"{escaped(text)}"')
            return f"ptr @{name}"
        return f"ptr @{self.define(name, value or [0])}"


def _record(structure: Any, **values: Any) -> list[Any]:
    return [values[name] for name, _ in structure._fields_]


def _specs(
    signature: Signature, specs: Sequence[TensorSpec], places: list[int], are_inputs: bool
) -> list[Any]:
    wholes = {p: (c.name, i) for c in signature.composites for i, p in enumerate(c.parts)}
    words, rest = [], iter(places)
    for spec in specs:
        whole, part = wholes.get(spec.name, (0, 0)) if are_inputs else (0, 0)
        squeezed = () if are_inputs else signature.squeezed.get(spec.name, ())
        is_text = spec.dtype == "string"
        words += _record(
            abi.Spec,
            name=spec.name,
            type=abi.TYPES.index(spec.dtype),
            rank=len(spec.shape),
            shape=[-1 if size is None else size for size in spec.shape],
            whole=whole,
            part=part,
            item_bytes=8 if is_text else numpy_dtype(spec.dtype).itemsize,
            place=next(rest),
            squeezed=sum(1 << axis for axis in squeezed if axis < 63),
        )
        if is_text:
            next(rest)  # its text, whose words follow those of its ends
    return words


def describe_model(
    program: Program, signature: Signature, weights: Weights, toolkit: int = 0
) -> str:
    """The description and the hooks of a model's library. `toolkit` is the version of CUDA that has
    compiled the kernels, if they are for a GPU."""
    offsets, weight_bytes = artefact.own_layout(*weights)
    more = _GPU_FORWARDED if toolkit else {}
    hook_names = [*abi.HOOKS, *(hook for hook, _ in more.values())]
    description = _record(
        abi.GpuDescription if toolkit else abi.Description,
        version=abi.GPU_VERSION if toolkit else abi.VERSION,
        main=_Symbol(program.name),
        frame_words=program.frame_words,
        slot_count=program.slot_count,
        result_slot_count=len(program.result_slots),
        result_slots=program.result_slots,
        input_count=len(signature.used_inputs),
        inputs=_specs(signature, signature.used_inputs, program.input_places, True),
        output_count=len(signature.outputs),
        outputs=_specs(signature, signature.outputs, program.output_places, False),
        unused_count=len(signature.unused),
        unused_names=list(signature.unused),
        weight_count=len(offsets),
        weight_bytes=weight_bytes,
        weight_offsets=offsets,
        hooks=list(map(_Symbol, hook_names)),
        device_code=_Symbol(DEVICE_CODE),
        toolkit=toolkit,
        weight_sizes=[weights.arrays[number].nbytes for number in weights.uses],
    )
    data = _Data()
    data.define(abi.DESCRIPTION, description, linkage="")
    forwarders = (
        f"define i32 @{name}({parameters}) {{\n%f = load ptr, ptr @{hook}\n"
        f"%v = tail call i32 %f({parameters})\nret i32 %v\n}}"
        for name, (hook, parameters) in (_FORWARDED | more).items()
    )
    hooks = (f"@{hook} = global ptr null" for hook in hook_names)
    declared = f"declare void @{program.name}()", f"@{DEVICE_CODE} = external global i8"
    return "\n".join([*declared, *hooks, *forwarders, *data.lines])
