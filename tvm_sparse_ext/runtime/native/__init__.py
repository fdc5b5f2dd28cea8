"""Models that are one native program, and need nothing of TVM."""
