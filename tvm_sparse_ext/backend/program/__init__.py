"""Lowers a Relax function to one native program: checks, branches, sizes, memory and outputs."""

from .kernels import Kernel, NeedsTheVm
from .writer import Program, write_program

__all__ = ["Kernel", "NeedsTheVm", "Program", "write_program"]
