"""Kernels on indices, segments and embedding bags."""
