"""TFLite's fused LSTM, RNN and SVDF. Each call starts from the state that the file describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import UnsupportedOpError
from ...op.operands import expect
from ..context import Context
from ..library import lists
from ..library.arithmetic import Term, compute
from ..library.control_flow import Body, Loop
from ..library.reductions import matrix_product, reduce
from ..library.shapes import concatenate, insert_axis, permute, window
from ..registry import converter
from ..values import TensorList, Value

_NORM_EPSILON = 1e-8
_LIMITS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


def _activated(x: Term, activation: str) -> Term:
    if activation in _LIMITS:
        return x.clip(*_LIMITS[activation])
    if activation not in ("NONE", "TANH"):
        raise UnsupportedOpError(f"with the activation {activation}")
    return x.apply("Tanh") if activation == "TANH" else x


def _times(c: Context, x: Value, weights: Value) -> Term:
    """The product of `x` and weights that have a row for each output."""
    return Term(c, matrix_product(c, x, weights, False, True))


@dataclass
class _Cell:
    """One direction of an LSTM. An RNN is one with only the gate `c`, and no cell state."""

    c: Context
    operands: dict[str, Value]
    activation: str
    clips: Sequence[float]

    @property
    def _gates(self) -> list[str]:
        return [gate for gate in "ifco" if f"input_{gate}" in self.operands]

    def _stacked(self, part: str) -> Value:
        return concatenate(self.c, [self.operands[f"{part}_{gate}"] for gate in self._gates], 0)

    def run(self, steps: Value) -> list[Value]:
        """The output of each step of `[time, batch, features]`, and then the last state."""
        c, (count, batch, _) = self.c, steps.shape
        inputs, recurrent = _times(c, steps, self._stacked("input")), self._stacked("recurrent")
        if "norm_c" not in self.operands:
            inputs += self._stacked("bias")
        sequence = lists.list_of(c, inputs.value)
        fresh = (self.operands[name] for name in ("output", "cell") if name in self.operands)
        state = [c.broadcast_to(x, c.common_shape(x.shape, [batch, 1])) for x in fresh]
        state = [c.with_shape(x, [batch, x.shape[1]], "the state") for x in state]

        def body(variables: Sequence[Any]) -> list[Value]:
            step, outputs, *state = variables
            sums = _times(c, state[0], recurrent) + lists.read(c, sequence, c.size(step))
            state = self._step(sums.value, *state[1:])
            return [
                step,
                lists.write(c, outputs, c.size(step), insert_axis(c, state[0], 0)),
                *state,
            ]

        goes_on = Body(lambda variables: [(Term(c, variables[0]) < count).value])
        initial = [
            c.scalar(0, "int64"),
            lists.new_list(c, steps.dtype, count, state[0].shape),
            *state,
        ]
        _, outputs, *state = Loop(c, goes_on, Body(body, strides={0: 1}), initial).results()
        assert isinstance(outputs, TensorList)
        return [lists.stacked(c, outputs), *state]

    def _step(self, sums: Value, cell: Value | None = None) -> list[Value]:
        c, own = self.c, self.operands
        if cell is None:
            return [_activated(Term(c, sums), self.activation).value]

        def gate(name: str, seen: Value) -> Term:
            x = Term(c, window(c, sums, [0, self._gates.index(name) * seen.shape[1]], seen.shape))
            if f"peephole_{name}" in own:
                x += Term(c, seen) * own[f"peephole_{name}"]
            if f"norm_{name}" in own:
                x = _normalized(x) * own[f"norm_{name}"] + own[f"bias_{name}"]
            return _activated(x, self.activation) if name == "c" else x.apply("Sigmoid")

        forget = gate("f", cell)
        admit = gate("i", cell) if "i" in self._gates else -forget + 1
        new = _clipped(forget * cell + admit * gate("c", cell), self.clips[0])
        output = gate("o", new.value) * _activated(new, self.activation)
        if "projection" in own:
            output = _times(c, output.value, own["projection"]) + own.get("projection_bias", 0)
            output = _clipped(output, self.clips[1])
        return [output.value, new.value]


def _clipped(x: Term, limit: float) -> Term:
    return x.clip(-limit, limit) if limit > 0 else x


def _normalized(x: Term) -> Term:
    centred = x - reduce(x.c, x.value, "mean", [1], keep=True)
    variance = Term(x.c, reduce(x.c, centred.apply("Square").value, "mean", [1], keep=True))
    return centred * (variance + _NORM_EPSILON).apply("Rsqrt")


@converter("TFLiteRecurrent")
def recurrent(
    c: Context,
    x: Value,
    *operands: Value,
    names: Sequence[str],
    activation: str,
    time_major: bool,
    clips: Sequence[float],
    merges: bool,
) -> list[Value]:
    """An LSTM or an RNN, in one direction or both. An input that is a matrix is one step."""

    def by_time(steps: Value) -> Value:
        return steps if time_major else permute(c, steps, [1, 0, 2])

    def backwards(steps: Value) -> Value:
        return window(c, steps, [steps.shape[0] - 1, 0, 0], steps.shape, [-1, 1, 1])

    steps = by_time(x) if x.rank == 3 else insert_axis(c, x, 0)
    given = dict(zip(names, operands, strict=True))
    first, *states = _Cell(c, given, activation, clips).run(steps)
    outputs = [first]
    second = {name.removeprefix("back_"): given[name] for name in given if name.startswith("back_")}
    if second:
        last, *more = _Cell(c, second, activation, clips).run(backwards(steps))
        outputs, states = [first, backwards(last)], states + more
    outputs = [concatenate(c, outputs, 2)] if merges else outputs
    return [*(by_time(y) if x.rank == 3 else c.reshape(y, y.shape[1:]) for y in outputs), *states]


@converter("TFLiteSvdf")
def svdf(
    c: Context,
    x: Value,
    features: Value,
    times: Value,
    bias: Value,
    state: Value,
    *,
    rank: int,
    activation: str,
) -> list[Value]:
    batch, (filters, memory) = x.shape[0], times.shape
    state = c.broadcast_to(state, c.common_shape(state.shape, [batch, filters * memory]))
    older = c.reshape(
        c.with_shape(state, [batch, filters * memory], "the state"), [batch, filters, memory]
    )
    newest = insert_axis(c, _times(c, x, features).value, 2)
    state = concatenate(c, [window(c, older, [0, 0, 1], [batch, filters, memory - 1]), newest], 2)
    expect(rank > 0 and filters % rank == 0, "the rank must divide the filters")
    terms = c.reshape(compute(c, "Mul", state, times), [batch, filters // rank, rank * memory])
    output = _activated(Term(c, reduce(c, terms, "sum", [2])) + bias, activation)
    return [output.value, c.reshape(state, [batch, filters * memory])]
