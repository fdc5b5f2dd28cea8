"""Models that run on TVM's VM: those for cuda, and those of artefact format 1."""
