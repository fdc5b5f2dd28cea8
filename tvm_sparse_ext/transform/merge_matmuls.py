"""Multiplies one input by several narrow matrices at once."""

import itertools

import numpy as np
import tvm

from .. import op
from ..ir.scalars import Expr
from ..ir.values import constant, constant_array, is_constant, shape_of
from ..op.matmul import MATMUL
from .dense_forms import has_named_sizes
from .rewriting import Block, block_pass

#: A wider product fills its vectors, and loses more by having to be cut out of a joint one. That
#: of a single column is a sum along the rows, which fuses.
_NARROW = range(2, 8)


def MergeMatmuls() -> tvm.transform.Pass:
    """Merges narrow products of one input, such as the gates of a mixture of experts, each of which
    would leave most of a vector idle. `StackColumns` merges those whose results are concatenated,
    of any width.

    Before::

        a = matmul(x, first); b = matmul(x, second)

    After::

        both = matmul(x, concat([first, second])); a = both[:, :3]; b = both[:, 3:]
    """
    return block_pass("MergeMatmuls", _merge)


def _weights(block: Block, value: Expr) -> np.ndarray | None:
    if not MATMUL.matches(value) or not is_constant(right := block.origin(value.args[1])):
        return None
    is_narrow = right.ty.ndim == 2 and shape_of(right)[1] in _NARROW and has_named_sizes(value)
    return constant_array(right) if is_narrow else None


def _merge(block: Block) -> None:
    siblings: dict[Expr, dict[Expr, np.ndarray]] = {}
    for value in (binding.value for binding in block.bindings):
        if (weights := _weights(block, value)) is not None:
            siblings.setdefault(block.unaliased(value.args[0]), {})[value] = weights
    joint: dict[Expr, Expr] = {}

    def cut(block: Block, value: Expr) -> Expr | None:
        left = block.unaliased(value.args[0]) if MATMUL.matches(value) else None
        if value not in (group := siblings.get(left, {})) or len(group) < 2:
            return None
        if left not in joint:
            joint[left] = block.emit(
                op.matmul(left, constant(np.concatenate([*group.values()], 1)))
            )
        earlier = itertools.takewhile(lambda other: not other.same_as(value), group)
        shape = shape_of(value)
        begin = [0] * (len(shape) - 1) + [sum(group[other].shape[1] for other in earlier)]
        return op.window(joint[left], begin, shape, [1] * len(shape))

    if any(len(group) > 1 for group in siblings.values()):
        block.apply(cut)
