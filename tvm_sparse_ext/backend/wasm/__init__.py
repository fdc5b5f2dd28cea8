"""From a program to WebAssembly, with no linker: see `runtime/wasm/tvm-sparse.mjs` for its user."""

from .modules import libraries

__all__ = ["libraries"]
