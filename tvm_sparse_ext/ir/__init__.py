"""Shorthand for TVM's scalars, sizes and Relax values, and the workarounds for its bugs."""
