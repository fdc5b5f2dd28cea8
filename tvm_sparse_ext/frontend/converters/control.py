"""Constants, operators that pass values on, assertions, conditionals and loops."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from ...op.operands import expect
from ..context import Context
from ..graph import CASES, IFS, LOOPS
from ..library.arithmetic import choose, with_number
from ..library.control_flow import Body, Loop, conditional, truth
from ..library.shapes import fill
from ..registry import converter
from ..string_values import as_spans, from_spans
from ..values import Guard, Kind, Message, Value

_LONGEST_MESSAGE = 500
_LARGEST_STORED_FILL = 4096


@converter("Const", ignores=["dtype"], total=True)  # the value has its type
def const(c: Context, *, value: Callable[[], np.ndarray]) -> Value:
    array = value()
    if array.size > _LARGEST_STORED_FILL and not any(array.strides):
        shape, scalar = np.array(array.shape), np.array(array.flat[0], array.dtype)
        if array.dtype != object:
            return fill(c, Value.of_array(shape), Value.of_array(scalar))
        data, span = as_spans(c, Value.of_array(scalar))
        return from_spans(c, data, fill(c, Value.of_array(shape), span))
    c.folding.note_constant(array.nbytes if any(array.strides) else 0)
    return Value.of_array(array)


@converter(
    *("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "ReadVariableOp"),
    *("PlaceholderWithDefault", "NoOp", "ControlTrigger", "DeepCopy"),
    ignores=["dtype", "shape", "message"],  # they describe the value, or a missing gradient
    folds=True,
    total=True,
    strings=True,
    passes_on=True,
)
def identity(_c: Context, *values: Value) -> list[Value]:
    return list(values)


@converter("Switch", "RefSwitch", strings=True, passes_on=True)
def switch(_c: Context, value: Value, predicate: Value) -> list[Value | None]:
    """A Switch on a constant. The reader has made an `If` of those that a Merge follows."""
    expect(predicate.is_constant, "what it gives exists in only one branch of a conditional")
    return [None, value] if predicate.elements else [value, None]


@converter(*IFS, total=True, strings=True, kinds=list(Kind))
def if_(
    c: Context, test: Value, *operands: Value, then_branch: Body, else_branch: Body
) -> list[Value]:
    return conditional(c, truth(c, test), [then_branch, else_branch], operands)


@converter(*CASES, strings=True, kinds=list(Kind))
def case(c: Context, index: Value, *operands: Value, branches: Sequence[Body]) -> list[Value]:
    """A Case as a tree of conditionals. An index that is out of range takes the last branch."""
    expect(index.rank == 0, "the index must be a scalar")
    last = len(branches) - 1
    valid = choose(c, "Less", index, 0, c.scalar(last, index.dtype), index)

    def among(first: int, end: int, values: Sequence[Value]) -> list[Value]:
        if (middle := (first + end) // 2) == first:
            return branches[first].run(values)
        halves = [
            Body(functools.partial(among, *ends)) for ends in ((first, middle), (middle, end))
        ]
        return conditional(c, with_number(c, "Less", valid, middle), halves, values)

    return among(0, last + 1, operands)


@converter(*LOOPS, strings=True, kinds=list(Kind))
def while_(c: Context, *initial: Value, cond: Body, body: Body) -> list[Value]:
    return Loop(c, cond, body, initial).results()


@converter("StringFormat", ignores=["summarize", "placeholder"], total=True, strings=True)
def string_format(_c: Context, *_tensors: Value, template: str) -> Value:
    return Message("message", (), text=template)


def _holds(c: Context, guard: Guard) -> Value:
    terms = [value if side else c.apply(relax.op.logical_not, value) for value, side in guard]
    return functools.reduce(functools.partial(c.apply, relax.op.logical_and), terms)


@converter("Assert", ignores=["summarize"], total=True, strings=True, kinds=[Kind.MESSAGE])
def assertion(c: Context, holds: Value, *data: Value) -> list[Value]:
    expect(holds.dtype == "bool", "the condition must be bool")
    texts = [x.elements.flat for x in data if x.dtype == "string" and x.elements is not None]
    text = " ".join(word.decode(errors="replace") for words in texts for word in words)
    text += "".join(x.text for x in data if isinstance(x, Message))
    message = f"assertion failed: {text[:_LONGEST_MESSAGE]!r}" if text else "assertion failed"
    # `if not p: assert p` is how TensorFlow spares the cost of a message.
    guard = tuple(term for term in c.guard if term != (holds, False))
    if guard:
        holds = c.apply(relax.op.logical_or, holds, c.apply(relax.op.logical_not, _holds(c, guard)))
    c.require_all(holds, message)
    return []
