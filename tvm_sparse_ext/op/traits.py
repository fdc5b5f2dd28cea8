"""What passes may assume of an operator: ours say so where they are defined, TVM's own here."""

from enum import Flag, auto

import tvm
from tvm import relax

from ..ir.scalars import Expr


class Trait(Flag):
    NONE = 0
    #: Each element of the result depends on that of each operand alone, as they broadcast.
    ELEMENTWISE = auto()
    #: It cannot fail, so `FoldConstants` may compute it while compiling.
    FOLDS = auto()
    #: The result is the memory of its first operand.
    VIEW = auto()


_TRAITS: dict[str, Trait] = {}


def declare(name: str, traits: Trait) -> None:
    _TRAITS[name] = _TRAITS.get(name, Trait.NONE) | traits


def has_trait(value: Expr, trait: Trait) -> bool:
    """Whether the value is a call of an operator with this trait."""
    is_operator = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return is_operator and trait in _TRAITS.get(value.op.name, Trait.NONE)


_STOCK = {
    Trait.ELEMENTWISE | Trait.FOLDS: """abs add astype divide equal exp greater greater_equal less
    less_equal log logical_and logical_not logical_or multiply negative not_equal power rsqrt
    sigmoid sqrt subtract tanh trunc floor ceil sin cos where maximum minimum nn.relu""",
    Trait.FOLDS: "reshape permute_dims concat",
    Trait.VIEW: "reshape expand_dims squeeze flatten",
}
for _traits, _names in _STOCK.items():
    for _name in _names.split():
        declare(f"relax.{_name}", _traits)
