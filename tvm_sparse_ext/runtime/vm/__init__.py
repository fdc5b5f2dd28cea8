"""Models that run on TVM's VM: those that cannot be one program, and those of artefact format 1."""
