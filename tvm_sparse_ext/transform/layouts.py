"""What any chain of reshapes and transposes comes to."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax

from ..ir.factors import quotient
from ..ir.scalars import Dim, Expr, simplify, static
from ..ir.values import shape_of
from .rewriting import Block


@dataclass(eq=False)
class Part:
    """A factor of an axis, which is never 1."""

    size: Dim


@dataclass
class Layout:
    """The elements of `source` in another order."""

    source: Expr
    #: The parts as they lie in the source, and as they make up each axis here.
    stored: list[Part]
    axes: list[list[Part]]
    #: The transposes that it stands for.
    transposes: int = 0

    @classmethod
    def plain(cls, tensor: Expr) -> "Layout":
        axes = [[] if static(size) == 1 else [Part(size)] for size in shape_of(tensor)]
        return cls(tensor, [part for axis in axes for part in axis], axes)

    @property
    def parts(self) -> list[Part]:
        return [part for axis in self.axes for part in axis]

    @property
    def is_plain(self) -> bool:
        return self.parts == self.stored

    def transposed(self, order: Sequence[int]) -> "Layout":
        axes = [self.axes[axis] for axis in order]
        return Layout(self.source, self.stored, axes, self.transposes + 1)

    def reshaped(self, shape: Sequence[Dim]) -> "Layout | None":
        """The layout after a reshape, or None if an axis would cut across parts."""
        flat = Layout(self.source, self.stored, [self.parts]).merged()
        stored, rest, axes = flat.stored, flat.parts, []
        for size in shape:
            axis: list[Part] = []
            while static(size) != 1:
                if not rest:
                    return None
                part = rest.pop(0)
                if (missing := quotient(size, part.size)) is None:
                    if (extra := quotient(part.size, size)) is None:
                        return None
                    place = stored.index(part)
                    part, second = Part(size), Part(extra)
                    stored[place : place + 1] = part, second
                    rest.insert(0, second)
                axis.append(part)
                size = 1 if missing is None else missing
            axes.append(axis)
        return None if rest else Layout(self.source, stored, axes, self.transposes)

    def merged(self) -> "Layout":
        """The layout with one part for those that are neighbours in an axis and in the source."""
        stored, axes = list(self.stored), []
        for axis in self.axes:
            own = axis[:1]
            for part in axis[1:]:
                if stored.index(part) == (place := stored.index(own[-1])) + 1:
                    own[-1] = Part(simplify(own[-1].size * part.size))
                    stored[place : place + 2] = [own[-1]]
                else:
                    own.append(part)
            axes.append(own)
        return Layout(self.source, stored, axes, self.transposes)


def order_of(transpose: relax.Call) -> list[int]:
    """The axes of a `permute_dims`."""
    rank, axes = transpose.ty.ndim, transpose.attrs.axes
    return list(reversed(range(rank))) if axes is None else [int(axis) % rank for axis in axes]


def layout_of(block: Block, value: Expr) -> Layout:
    if (call := block.maker(value, "permute_dims")) is not None:
        return layout_of(block, call.args[0]).transposed(order_of(call))
    if (call := block.maker(value, "reshape")) is not None:
        if (layout := layout_of(block, call.args[0]).reshaped(shape_of(value))) is not None:
            return layout
    return Layout.plain(value)
