"""What a package outside needs to add or override a converter or an operator.

See docs/extending.md.
"""

from .frontend import converters as _converters  # noqa: F401  (ours first, so that they can be replaced)
from .frontend.context import Context
from .frontend.registry import converter
from .frontend.values import Kind, Value
from .ir.scalars import dtype_of
from .ir.values import shape_of, tensor_type
from .kernels.language.stage import injective, opaque
from .op.checks import with_sizes
from .op.definition import Operator, find_operator
from .op.kernel_calls import call_kernel
from .op.operands import expect, tensor_shape
from .op.traits import Trait

__all__ = [
    "Context",
    "Kind",
    "Operator",
    "Trait",
    "Value",
    "call_kernel",
    "converter",
    "dtype_of",
    "expect",
    "find_operator",
    "injective",
    "opaque",
    "shape_of",
    "tensor_shape",
    "tensor_type",
    "with_sizes",
]
