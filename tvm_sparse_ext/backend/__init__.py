"""From operators to a library: the pipeline, targets, the whole program and what it runs on."""
