"""The parameters of an imported `main`, and its signature."""

import dataclasses
import re
from typing import Any

from tvm import relax

from .. import op
from ..errors import InvalidModelError
from ..ir.scalars import Expr, dtype_of, static
from ..ir.values import shape_of, tensor_type
from ..runtime.signature import TensorSpec
from .context import Context
from .graph import Graph
from .string_values import from_spans
from .values import Value


def specs_of(groups: dict[str, list[Any]]) -> tuple[TensorSpec, ...]:
    """The spec of each input or output, from its tensors. One that has two holds strings."""
    specs = []
    for name, group in groups.items():
        spec = tensor_spec(name, group[0])
        specs.append(dataclasses.replace(spec, dtype="string") if len(group) > 1 else spec)
    return tuple(specs)


def parameters_of(c: Context, graph: Graph, unused: list[str]) -> dict[str, list[relax.Var]]:
    """The parameters of each input that Relax can take. Strings have two: ends and bytes."""
    parameters = {}
    for name, node in graph.inputs.items():
        dtype, shape = node.attrs["dtype"], node.attrs["shape"]
        is_text = dtype == "string" and name not in unused
        if not is_text and not re.fullmatch(r"bool|(u?int|b?float)(8|16|32|64)", dtype):
            continue
        if shape is not None:
            sizes = [c.new_size("n") if size is None else size for size in shape]
            parameters[name] = [relax.Var(name, tensor_type(sizes, "int64" if is_text else dtype))]
            if is_text:
                data = tensor_type([c.new_size("bytes")], "uint8")
                parameters[name].append(relax.Var(f"{name}.bytes", data))
        elif name not in unused:
            raise InvalidModelError(
                f"input {name!r} has no known rank; give one, as in shape={{{name!r}: [None, 2]}}"
            )
    return parameters


def input_value(c: Context, name: str, group: list[relax.Var]) -> Value:
    # Kernels name their buffers after their operands, and a model's names are not code.
    value, *data = (
        c.adopt(x if re.fullmatch(r"[A-Za-z]\w*", x.name, re.ASCII) else c.bb.emit(x))
        for x in group
    )
    if not data:
        return value
    return from_spans(c, data[0], c.apply(op.string_spans, data[0], value, node=f"input {name!r}"))


def tensor_spec(name: str, tensor: Expr) -> TensorSpec:
    return TensorSpec(name, dtype_of(tensor), tuple(map(static, shape_of(tensor))))
