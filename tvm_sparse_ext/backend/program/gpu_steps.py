"""The steps of a program whose tensors lie on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

import tvm

from ...ir.scalars import Dim, Expr, is_float
from ...runtime.native import abi
from ..code import Code
from .frame import Tensor
from .kernels import NeedsTheVm
from .steps import Steps


class GpuSteps(Steps):
    holds_tensors_in_frame = False

    def copy_bytes(self, c: Code, target: Expr, source: Expr, size: Expr) -> None:
        c.invoke(abi.COPY, target, source, size, result="int32")

    def clear_bytes(self, c: Code, target: Expr, size: Expr) -> None:
        c.invoke(abi.COPY, target, 0, size, result="int32")

    def elements(self, tensor: Tensor, count: int) -> list[Expr]:
        if tensor.values is not None:
            return [self.load(value) for value in tensor.values]
        c, size = self.c, count * tvm.DataType(tensor.dtype).itemsize
        copy = self.frame.reserve(-(-size // 8))
        c.pass_on_error(
            c.invoke(abi.DOWNLOAD, copy, self.load(tensor.address), size, result="int32")
        )
        return super().elements(replace(tensor, address=copy), count)

    def fill(self, tensor: Tensor, values: Sequence[Dim]) -> Tensor:
        """Sets the elements of a tensor of integers or bools, which the host then still knows."""
        if is_float(tensor.dtype):
            raise NeedsTheVm("it makes floats of sizes")
        c, step = self.c, tvm.DataType(tensor.dtype).itemsize
        copy = self.frame.reserve(-(-len(values) * step // 8))
        for place, value in enumerate(map(self.load, values)):
            if tensor.dtype == "bool":
                c.write(copy + place, c.is_set(value), "uint8")
            else:
                c.write(copy + place * step, value, tensor.dtype)
        c.invoke(abi.UPLOAD, self.load(tensor.address), copy, len(values) * step, result="int32")
        stored = super().elements(replace(tensor, address=copy), len(values))
        return replace(tensor, values=tuple(self.kept(value) for value in stored))
