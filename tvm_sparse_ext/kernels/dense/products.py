"""What a matrix product computes, apart from how a device does it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from ...ir.scalars import Buffer, Dim, Expr, const, same, static, unravel
from ..language import scalar
from ..language.vector_math import VECTOR_FORMS, Keep

ACTIVATIONS = {"relu": scalar.relu, "relu6": scalar.relu6, **VECTOR_FORMS}


def _offset(position: Expr, shape: Sequence[Dim], strides: Sequence[Dim]) -> Expr:
    """Where the element at a row-major position lies, without dividing for axes that are dense."""
    axes: list[tuple[Dim, Dim]] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and same(axes[-1][1], size * stride):
            axes[-1] = axes[-1][0] * size, stride
        elif static(size) != 1:
            axes.append((size, stride))
    index = unravel(position, [size for size, _ in axes])
    return sum((i * stride for i, (_, stride) in zip(index, axes, strict=True)), const(0))


@dataclass
class Product:
    """A product whose result has the `lead` axes and then `columns`. The row of `left` for an index
    of those axes starts at that index times `strides`, and its elements lie `step` apart."""

    left: te.Tensor
    lead: Sequence[Dim]
    strides: Sequence[Dim]
    step: Dim
    panels: te.Tensor
    columns: Dim
    bias: te.Tensor | None
    activation: str

    @property
    def inputs(self) -> list[te.Tensor]:
        return [self.left, self.panels] + ([] if self.bias is None else [self.bias])

    def row_start(self, batch: Expr, row: Expr) -> Expr:
        """Where a row of one of the matrices starts in `left`."""
        axes = len(self.panels.shape) - 3
        first = _offset(batch, self.lead[:axes], self.strides[:axes])
        return first + _offset(row, self.lead[axes:], self.strides[axes:])

    def finished(self, total: Expr, bias: Buffer | None, column: Dim, *keep: Keep) -> Expr:
        """A sum with the bias and the activation."""
        value = total if bias is None else total + bias[column]
        if self.activation in VECTOR_FORMS:
            return VECTOR_FORMS[self.activation](value, *keep)
        return ACTIVATIONS[self.activation](value) if self.activation else value
