"""Kernels on strings and serialized records."""
